/* When a trainer's steps ask for a verdict. */
#include "plugin/core/step_time_detector.h"
#include "tests/support/check.h"

/* Returns how many looks those steps asked for. */
static unsigned run(struct step_time_detector *step_times, unsigned steps, int64_t length_ms)
{
    unsigned looks = 0;

    while (steps--) {
        step_time_detector_add_step(step_times, step_times->stepped_ns,
                                    step_times->stepped_ns + length_ms * MS_NS);
        if (step_time_detector_is_slow(step_times)) {
            step_time_detector_note_look(step_times, step_times->stepped_ns);
            looks++;
        }
    }
    return looks;
}

static unsigned run_unevenly(struct step_time_detector *step_times, unsigned rounds)
{
    unsigned looks = 0;

    while (rounds--)
        looks += run(step_times, 2, 160) + run(step_times, 48, 100);
    return looks;
}

static void even_steps_get_one_look_and_a_slowdown_gets_one_within_six_steps(void **state)
{
    struct step_time_detector step_times = {0};

    assert_int_equal(run(&step_times, 1000, 100), 1);
    assert_int_equal(run(&step_times, 6, 117), 1);
}

static void uneven_steps_get_few_looks_and_a_slowdown_among_them_still_gets_one(void **state)
{
    struct step_time_detector step_times = {0};

    run(&step_times, 100, 100);
    assert_in_range(run_unevenly(&step_times, 200), 50, 6 + 200 * 50 / 200);
    while (!run_unevenly(&step_times, 1))
        continue;
    assert_int_equal(run(&step_times, 25, 117), 1);
    run(&step_times, 1200, 100);
    assert_int_equal(run(&step_times, 6, 117), 1);
}

static void a_long_pause_is_looked_at_again_soon_and_a_long_hang_is_not(void **state)
{
    struct step_time_detector step_times = {0};
    int64_t now_ns;

    run(&step_times, 100, 100);
    now_ns = step_times.stepped_ns + 300 * SECOND_NS;
    step_time_detector_note_look(&step_times, now_ns);
    assert_false(step_time_detector_stands_still(&step_times, now_ns + 100 * SECOND_NS));
    step_time_detector_look_again(&step_times, now_ns, 2 * SECOND_NS);
    assert_false(step_time_detector_stands_still(&step_times, now_ns + SECOND_NS));
    assert_true(step_time_detector_stands_still(&step_times, now_ns + 2 * SECOND_NS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(even_steps_get_one_look_and_a_slowdown_gets_one_within_six_steps),
        cmocka_unit_test(uneven_steps_get_few_looks_and_a_slowdown_among_them_still_gets_one),
        cmocka_unit_test(a_long_pause_is_looked_at_again_soon_and_a_long_hang_is_not),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
