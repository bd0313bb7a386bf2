/* Where sums begin and end. */
#include "plugin/sources/span_aggregator.h"
#include "tests/support/check.h"

static void add_wait(struct span_aggregator *aggregator, int64_t start_ns, uint32_t tid,
                     uint32_t holder_pid)
{
    const struct rankscope_holder holder = {"hog", 4, holder_pid};
    const activity_t span = {
        .kind = RANKSCOPE_OFF_CPU,
        .start_ns = start_ns,
        .end_ns = start_ns + 10,
        .tid = tid,
        .comm = "trainer",
        .state = RANKSCOPE_SLEEPING,
        .run_delay_ns = 4,
        .holders = &holder,
        .holder_count = 1,
    };

    span_aggregator_add_span(aggregator, &span);
}

static void
sums_end_at_a_boundary_that_is_read_later_and_a_span_across_one_stays_whole(void **state)
{
    struct records out = {0};
    struct span_aggregator aggregator = {.sink = records_add, .context = &out};
    const activity_t *first;

    add_wait(&aggregator, 100, 1, 50);
    add_wait(&aggregator, 200, 1, 60);
    span_aggregator_process(&aggregator, 300);
    add_wait(&aggregator, 300, 1, 60);
    add_wait(&aggregator, 395, 2, 60);
    add_wait(&aggregator, 400, 1, 60);
    span_aggregator_add_boundary(&aggregator, 900);
    span_aggregator_add_boundary(&aggregator, 400);
    span_aggregator_process(&aggregator, 500);
    span_aggregator_flush(&aggregator);

    assert_int_equal(records_count(&out, 0), 3);
    first = records_at(&out, RANKSCOPE_SUM, 0);
    assert_int_equal(first->start_ns, 100);
    assert_int_equal(first->end_ns, 310);
    assert_int_equal(first->count, 3);
    assert_int_equal(first->total_ns, 30);
    assert_int_equal(first->run_delay_ns, 12);
    assert_int_equal(first->holder_count, 2);
    assert_int_equal(first->holders[0].pid, 60);
    assert_int_equal(first->holders[0].held_ns, 8);
    assert_int_equal(records_at(&out, RANKSCOPE_SUM, 1)->start_ns, 400);
    assert_string_equal(records_at(&out, RANKSCOPE_OFF_CPU, 0)->comm, "trainer");
    assert_int_equal(records_at(&out, RANKSCOPE_OFF_CPU, 0)->start_ns, 395);
    span_aggregator_free(&aggregator);
    records_free(&out);
}

static void a_sum_is_emitted_after_a_second_and_a_late_span_is_not_summed(void **state)
{
    struct records out = {0};
    struct span_aggregator aggregator = {.sink = records_add, .context = &out};

    add_wait(&aggregator, 100, 1, 50);
    span_aggregator_process(&aggregator, SECOND_NS / 2);
    assert_int_equal(records_count(&out, 0), 0);
    span_aggregator_process(&aggregator, 2 * SECOND_NS);
    assert_int_equal(records_count(&out, RANKSCOPE_SUM), 1);
    add_wait(&aggregator, 200, 1, 50);
    span_aggregator_process(&aggregator, 2 * SECOND_NS);
    assert_int_equal(records_count(&out, RANKSCOPE_OFF_CPU), 1);
    span_aggregator_free(&aggregator);
    records_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            sums_end_at_a_boundary_that_is_read_later_and_a_span_across_one_stays_whole),
        cmocka_unit_test(a_sum_is_emitted_after_a_second_and_a_late_span_is_not_summed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
