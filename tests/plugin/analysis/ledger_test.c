/* The ledger's rules, on records whose answers are known. */
#include "plugin/analysis/ledger.h"
#include "tests/support/check.h"

#define TID 7
#define SPAN(what, from, to) .kind = RANKSCOPE_##what, .start_ns = (from), .end_ns = (to)
#define OWN(what, from, to) SPAN(what, from, to), .tid = TID
#define STEP(number, from, to) OWN(MARKER, from, to), .domain = DOMAIN_STEP, .id = (number)
#define OFF(why, from, to) OWN(OFF_CPU, from, to), .state = RANKSCOPE_##why
#define GAP(name, from, to) SPAN(GAP, from, to), .source = (name), .lost = 1

typedef int64_t parts_t[PART_COUNT];

static void keep_step(void *steps, const struct ledger_step *step)
{
    int64_t sum_ns = 0;

    for (int part = 0; part < PART_COUNT; part++) {
        assert_true(step->parts[part] >= 0);
        sum_ns += step->parts[part];
    }
    assert_int_equal(sum_ns, step->end_ns - step->start_ns);
    assert_true(buffer_append(steps, step, sizeof(*step)));
}

static struct buffer divide(int64_t since_ns, const activity_t *records, size_t count)
{
    const struct rankscope_trainer trainer = {.scheduler_since_ns = since_ns};
    struct buffer steps = {0};
    struct ledger ledger = {.on_step = keep_step, .context = &steps};

    for (size_t i = 0; i < count; i++)
        assert_int_equal(ledger_add(&ledger, &trainer, &records[i]), 0);
    ledger_finish_step(&ledger, INT64_MAX);
    ledger_free(&ledger);
    return steps;
}

static void check(int64_t since_ns, const activity_t *records, size_t count,
                  const parts_t *expected, size_t step_count)
{
    struct buffer steps = divide(since_ns, records, count);

    assert_int_equal(BUFFER_COUNT(&steps, struct ledger_step), step_count);
    for (size_t i = 0; i < step_count; i++)
        for (int part = 0; part < PART_COUNT; part++)
            assert_int_equal(((struct ledger_step *)steps.data)[i].parts[part], expected[i][part]);
    buffer_free(&steps);
}

#define CHECK(since_ns, records, expected)                                                         \
    check(since_ns, records, COUNT_OF(records), expected, COUNT_OF(expected))

static void the_lead_of_a_preemption_moves_from_running_to_the_run_queue(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 200)},
        {OFF(PREEMPTED, 120, 150), .run_delay_ns = 30, .lead_ns = 5},
        {STEP(1, 200, 300)},
        {OFF(PREEMPTED, 210, 300), .run_delay_ns = 90, .lead_ns = 50},
    };
    const parts_t expected[] = {{[PART_RUNNING] = 65, [PART_RUN_QUEUE] = 35},
                                {[PART_RUN_QUEUE] = 100}};

    CHECK(1, records, expected);
}

static void an_asynchronous_collective_gets_only_sleeps_and_ranks_below_other_ranges(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 200)},
        {OWN(MARKER, 110, 130), .domain = DOMAIN_LOADER},
        {OWN(COMMUNICATION, 115, 190), .asynchronous = true},
        {OFF(SLEEPING, 120, 130)},
        {OFF(SLEEPING, 160, 195), .on_lock = true},
    };
    const parts_t expected[] = {
        {[PART_RUNNING] = 45, [PART_DATA_WAIT] = 20, [PART_PEER_WAIT] = 30, [PART_LOCK_WAIT] = 5}};

    CHECK(1, records, expected);
}

static void a_sleep_that_a_prefetching_thread_ends_is_a_wait_for_data(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 200)},
        {SPAN(MARKER, 105, 150), .tid = TID + 1, .domain = DOMAIN_LOADER},
        {OFF(SLEEPING, 110, 120)},
        {OFF(SLEEPING, 125, 155), .on_lock = true, .waker_tid = TID + 1},
    };
    const parts_t expected[] = {{[PART_RUNNING] = 60, [PART_DATA_WAIT] = 30, [PART_SLEEP] = 10}};

    CHECK(1, records, expected);
}

static void each_linux_record_of_the_training_thread_has_its_part(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 2100)},
        {SPAN(OFF_CPU, 100, 2000), .tid = TID + 1, .state = RANKSCOPE_IO},
        {OFF(SLEEPING, 200, 300), .run_delay_ns = 10, .throttled_ns = 20},
        {OFF(SLEEPING, 300, 340), .on_lock = true},
        {OFF(BLOCKED, 400, 405)},
        {OFF(IO, 500, 550)},
        {OFF(STOPPED, 600, 660)},
        {OFF(THROTTLED, 700, 800), .run_delay_ns = 1, .throttled_ns = 99},
        {OWN(SWAP, 900, 1000), .own_ns = 77},
        {OWN(RECLAIM, 910, 930), .own_ns = 20},
        {OFF(IO, 940, 990), .nested = true, .run_delay_ns = 3},
        {OWN(SUM, 1100, 1900), .of = RANKSCOPE_PAGE_FAULT, .total_ns = 33, .own_ns = 31},
        {OWN(SUM, 1105, 1950), .of = RANKSCOPE_IRQ, .total_ns = 2, .own_ns = 2},
        {OWN(SUM, 1110, 1800), .of = RANKSCOPE_OFF_CPU, .state = RANKSCOPE_SLEEPING, .total_ns = 17,
         .run_delay_ns = 4},
        {OWN(COMPACTION, 1200, 1209), .own_ns = 9},
        {STEP(1, 2100, 2200), .unfinished = true},
    };
    const parts_t expected[] = {{
        [PART_RUNNING] = 1486,
        [PART_RUN_QUEUE] = 18,
        [PART_THROTTLED] = 119,
        [PART_SLEEP] = 83,
        [PART_LOCK_WAIT] = 45,
        [PART_IO_WAIT] = 50,
        [PART_STOPPED] = 60,
        [PART_SWAP] = 77,
        [PART_RECLAIM] = 20,
        [PART_PAGE_FAULT] = 31,
        [PART_IRQ] = 2,
        [PART_COMPACTION] = 9,
    }};

    CHECK(1, records, expected);
}

static void the_innermost_range_gets_all_but_the_delays_that_linux_caused(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 1100)},
        {OWN(MARKER, 200, 600), .domain = DOMAIN_LOADER},
        {OFF(SLEEPING, 210, 300), .on_lock = true, .run_delay_ns = 30},
        {OWN(MARKER, 400, 500), .domain = DOMAIN_GC},
        {OWN(PAGE_FAULT, 410, 420), .own_ns = 10},
        {OFF(IO, 510, 530)},
        {OWN(MARKER, 600, 700), .domain = "model"},
        {SPAN(COMMUNICATION, 650, 1000)},
        {SPAN(MARKER, 660, 690), .tid = TID + 1, .domain = DOMAIN_GC},
        {OWN(COMMUNICATION, 1000, 1150)},
        {OFF(SLEEPING, 1010, 1090)},
        {STEP(1, 1100, 1200)},
    };
    const parts_t expected[] = {
        {[PART_RUNNING] = 500,
         [PART_DATA_WAIT] = 250,
         [PART_RUN_QUEUE] = 30,
         [PART_GC] = 90,
         [PART_PAGE_FAULT] = 10,
         [PART_IO_WAIT] = 20,
         [PART_PEER_WAIT] = 100},
        {[PART_PEER_WAIT] = 50, [PART_RUNNING] = 50},
    };

    CHECK(1, records, expected);
}

static void time_without_scheduler_events_is_unknown_unless_a_range_explains_it(void **state)
{
    const activity_t records[] = {{STEP(0, 100, 200)}, {OWN(COMMUNICATION, 110, 120)}};
    const parts_t never[] = {{[PART_UNKNOWN] = 90, [PART_PEER_WAIT] = 10}};
    const parts_t late[] = {{[PART_UNKNOWN] = 40, [PART_PEER_WAIT] = 10, [PART_RUNNING] = 50}};

    CHECK(0, records, never);
    CHECK(150, records, late);
}

static void a_gap_in_linux_events_reaches_back_to_the_last_record_of_the_thread(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 200)},       {GAP("stars", 110, 190)},  {STEP(1, 200, 300)},
        {OFF(SLEEPING, 220, 230)}, {GAP("kernel", 280, 450)}, {STEP(2, 300, 400)},
        {STEP(3, 400, 500)},
    };
    const parts_t expected[] = {
        {[PART_RUNNING] = 100},
        {[PART_RUNNING] = 20, [PART_SLEEP] = 10, [PART_UNKNOWN] = 70},
        {[PART_UNKNOWN] = 100},
        {[PART_UNKNOWN] = 50, [PART_RUNNING] = 50},
    };

    CHECK(1, records, expected);
}

static void a_step_belongs_to_the_thread_that_ended_it(void **state)
{
    const activity_t records[] = {
        {SPAN(MARKER, 100, 200), .tid = TID + 1, .domain = DOMAIN_STEP},
        {OFF(SLEEPING, 150, 260), .run_delay_ns = 20},
        {STEP(1, 200, 300)},
        {SPAN(OFF_CPU, 210, 400), .tid = TID + 1, .state = RANKSCOPE_IO},
    };
    const parts_t expected[] = {
        {[PART_RUNNING] = 100},
        {[PART_SLEEP] = 40, [PART_RUN_QUEUE] = 20, [PART_RUNNING] = 40},
    };

    CHECK(1, records, expected);
}

static void a_nested_wait_whose_stall_is_missing_is_not_running(void **state)
{
    const activity_t records[] = {{STEP(0, 100, 200)}, {OFF(IO, 110, 180), .nested = true}};
    const parts_t expected[] = {{[PART_IO_WAIT] = 70, [PART_RUNNING] = 30}};

    CHECK(1, records, expected);
}

static void records_that_add_up_to_more_than_the_step_make_it_unknown(void **state)
{
    const activity_t records[] = {
        {STEP(0, 100, 200)}, {OFF(IO, 110, 190)}, {OFF(STOPPED, 120, 195)}, {STEP(1, 200, 300)}};
    const parts_t expected[] = {{[PART_UNKNOWN] = 100}, {[PART_RUNNING] = 100}};

    CHECK(1, records, expected);
}

static void parts_sum_to_the_step_for_any_records(void **state)
{
    static const char *const domains[] = {DOMAIN_STEP, DOMAIN_STEP, DOMAIN_GC, DOMAIN_LOADER};
    static activity_t records[20000];
    uint64_t seed = 3;

    for (int64_t scale = 1; scale < MAX_TIME_NS >> 22; scale <<= 13) {
        struct buffer steps;

        for (size_t i = 0; i < COUNT_OF(records); i++) {
            activity_t *record = &records[i];

            *record = random_record(&seed);
            record->start_ns = (int64_t)i * 100 * scale;
            record->end_ns = record->start_ns + (int64_t)(next_random(&seed) % 3000) * scale;
            record->tid = next_random(&seed) % 3;
            record->of = next_random(&seed) % KIND_COUNT;
            record->state = next_random(&seed) % 8;
            record->source_kind = RANKSCOPE_HOST;
            record->domain = domains[next_random(&seed) % COUNT_OF(domains)];
            record->source = "kernel";
        }
        steps = divide(1, records, COUNT_OF(records));
        assert_true(BUFFER_COUNT(&steps, struct ledger_step) > 100);
        buffer_free(&steps);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lead_of_a_preemption_moves_from_running_to_the_run_queue),
        cmocka_unit_test(an_asynchronous_collective_gets_only_sleeps_and_ranks_below_other_ranges),
        cmocka_unit_test(a_sleep_that_a_prefetching_thread_ends_is_a_wait_for_data),
        cmocka_unit_test(each_linux_record_of_the_training_thread_has_its_part),
        cmocka_unit_test(the_innermost_range_gets_all_but_the_delays_that_linux_caused),
        cmocka_unit_test(time_without_scheduler_events_is_unknown_unless_a_range_explains_it),
        cmocka_unit_test(a_gap_in_linux_events_reaches_back_to_the_last_record_of_the_thread),
        cmocka_unit_test(a_step_belongs_to_the_thread_that_ended_it),
        cmocka_unit_test(a_nested_wait_whose_stall_is_missing_is_not_running),
        cmocka_unit_test(records_that_add_up_to_more_than_the_step_make_it_unknown),
        cmocka_unit_test(parts_sum_to_the_step_for_any_records),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
