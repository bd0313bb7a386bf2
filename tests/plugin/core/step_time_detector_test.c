/* When a trainer's steps ask for a verdict. */
#include "plugin/core/step_time_detector.h"
#include "tests/support/check.h"

/* Returns how many checks those steps asked for. */
static unsigned run(struct step_time_detector *detector, unsigned steps, int64_t length_ms)
{
    unsigned checks = 0;

    while (steps--) {
        step_time_detector_add_step(detector, detector->stepped_ns,
                                    detector->stepped_ns + length_ms * MS_NS);
        if (step_time_detector_is_slow(detector)) {
            step_time_detector_note_check(detector, detector->stepped_ns);
            checks++;
        }
    }
    return checks;
}

static unsigned run_unevenly(struct step_time_detector *detector, unsigned rounds)
{
    unsigned checks = 0;

    while (rounds--)
        checks += run(detector, 2, 160) + run(detector, 48, 100);
    return checks;
}

static void even_steps_get_one_check_and_a_slowdown_gets_one_within_six_steps(void **state)
{
    struct step_time_detector detector = {0};

    assert_int_equal(run(&detector, 1000, 100), 1);
    assert_int_equal(run(&detector, 6, 117), 1);
}

static void uneven_steps_get_few_checks_and_a_slowdown_among_them_still_gets_one(void **state)
{
    struct step_time_detector detector = {0};

    run(&detector, 100, 100);
    assert_in_range(run_unevenly(&detector, 200), 50, 6 + 200 * 50 / 200);
    while (!run_unevenly(&detector, 1))
        continue;
    assert_int_equal(run(&detector, 25, 117), 1);
    run(&detector, 1200, 100);
    assert_int_equal(run(&detector, 6, 117), 1);
}

static void a_long_pause_is_checked_again_soon_and_a_long_hang_is_not(void **state)
{
    struct step_time_detector detector = {0};
    int64_t now_ns;

    run(&detector, 100, 100);
    now_ns = detector.stepped_ns + 300 * SECOND_NS;
    step_time_detector_note_check(&detector, now_ns);
    assert_false(step_time_detector_is_stalled(&detector, now_ns + 100 * SECOND_NS));
    step_time_detector_recheck_within(&detector, now_ns, 2 * SECOND_NS);
    assert_false(step_time_detector_is_stalled(&detector, now_ns + SECOND_NS));
    assert_true(step_time_detector_is_stalled(&detector, now_ns + 2 * SECOND_NS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(even_steps_get_one_check_and_a_slowdown_gets_one_within_six_steps),
        cmocka_unit_test(uneven_steps_get_few_checks_and_a_slowdown_among_them_still_gets_one),
        cmocka_unit_test(a_long_pause_is_checked_again_soon_and_a_long_hang_is_not),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
