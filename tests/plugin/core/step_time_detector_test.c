/* When a trainer's steps ask for a verdict. */
#include "plugin/core/step_time_detector.h"
#include "tests/support/check.h"

/* Returns how many looks those steps asked for. */
static unsigned run(struct pace *pace, unsigned steps, int64_t length_ms)
{
    unsigned looks = 0;

    while (steps--) {
        pace_add_step(pace, pace->stepped_ns, pace->stepped_ns + length_ms * MS_NS);
        if (pace_is_slow(pace)) {
            pace_note_look(pace, pace->stepped_ns);
            looks++;
        }
    }
    return looks;
}

static unsigned run_unevenly(struct pace *pace, unsigned rounds)
{
    unsigned looks = 0;

    while (rounds--)
        looks += run(pace, 2, 160) + run(pace, 48, 100);
    return looks;
}

static void even_steps_get_one_look_and_a_slowdown_gets_one_within_six_steps(void **state)
{
    struct pace pace = {0};

    assert_int_equal(run(&pace, 1000, 100), 1);
    assert_int_equal(run(&pace, 6, 117), 1);
}

static void uneven_steps_get_few_looks_and_a_slowdown_among_them_still_gets_one(void **state)
{
    struct pace pace = {0};

    run(&pace, 100, 100);
    assert_in_range(run_unevenly(&pace, 200), 50, 6 + 200 * 50 / 200);
    while (!run_unevenly(&pace, 1))
        continue;
    assert_int_equal(run(&pace, 25, 117), 1);
    run(&pace, 1200, 100);
    assert_int_equal(run(&pace, 6, 117), 1);
}

static void a_long_pause_is_looked_at_again_soon_and_a_long_hang_is_not(void **state)
{
    struct pace pace = {0};
    int64_t now_ns;

    run(&pace, 100, 100);
    now_ns = pace.stepped_ns + 300 * SECOND_NS;
    pace_note_look(&pace, now_ns);
    assert_false(pace_stands_still(&pace, now_ns + 100 * SECOND_NS));
    pace_look_again(&pace, now_ns, 2 * SECOND_NS);
    assert_false(pace_stands_still(&pace, now_ns + SECOND_NS));
    assert_true(pace_stands_still(&pace, now_ns + 2 * SECOND_NS));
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
