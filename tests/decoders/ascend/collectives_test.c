/* Communication records, from a launch's HCCL calls and their tasks. */
#include "tests/support/ascend.h"

enum {
    MASTER = 4,
    SLAVE = 5
};
enum {
    DP = 3,
    TP = 4
};
enum {
    CALLS,
    REPORTS,
    GRAPH,
    DEVICE,
    LOGS
};

/* The stream of each of a collective's tasks. */
static const unsigned streams[] = {MASTER, SLAVE, MASTER, SLAVE};
#define PARTS ((unsigned)COUNT_OF(streams))
#define ALL ((1U << PARTS) - 1)

struct fixture {
    struct records out;
    struct decoder *decoder;
    struct log logs[LOGS];
};

static void begin(struct fixture *fixture)
{
    *fixture = (struct fixture){0};
    fixture->decoder = test_decoder(&fixture->out);
    feed_text(fixture->decoder, RANKSCOPE_CHANNEL_HASH_NAMES,
              "1:hcom_allReduce_\n2:MESH-RING\n3:dp\n4:tp\n");
}

static void feed(struct fixture *fixture, size_t first)
{
    static const uint32_t channels[] = {RANKSCOPE_CHANNEL_API, RANKSCOPE_CHANNEL_COMPACT,
                                        RANKSCOPE_CHANNEL_COMPACT_UNAGING, RANKSCOPE_CHANNEL_STARS};

    for (size_t i = first; i < first + LOGS; i++)
        feed_log(fixture->decoder, channels[i % LOGS], &fixture->logs[i % LOGS]);
}

static void finish(struct fixture *fixture, size_t first)
{
    feed(fixture, first);
    end_decoder(fixture->decoder);
}

/* Collective n has the count 1000 + n, and the task ids from PARTS * n. */
static void add_launch(struct fixture *fixture, unsigned n, unsigned group, size_t reports,
                       unsigned parts, unsigned type)
{
    uint64_t at = 100 + UINT64_C(100) * n;
    uint8_t *info;

    for (unsigned i = 0; i < parts; i++) {
        add_track(&fixture->logs[reports], streams[i], PARTS * n + i, type, at + 15 + 10 * i, 0);
        add_api(&fixture->logs[CALLS], 5500, streams[i] == MASTER ? 0x10001 : 0x10002,
                at + 10 + 10 * i, at + 20 + 10 * i, 0);
    }
    info = add_host(&fixture->logs[reports], 64, 10000, 10, at + 80);
    put(info, 25, 1, 11);
    put(info, 26, 8, 2);
    put(info, 34, 8, 1000 + n);
    put(info, 42, 8, group);
    add_api(&fixture->logs[CALLS], 10000, 5, at, at + 90, 1);
}

static void launch(struct fixture *fixture, unsigned n, unsigned group)
{
    add_launch(fixture, n, group, REPORTS, PARTS, 66);
}

/* Task i lasts from `ticks` + 10 i for 5 ticks. The masks say which start, and which end. */
static void run(struct fixture *fixture, unsigned n, uint64_t ticks, unsigned starts, unsigned ends)
{
    for (unsigned i = 0; i < PARTS; i++) {
        if (starts & 1U << i)
            add_stars(&fixture->logs[DEVICE], 0, 0, streams[i], PARTS * n + i, ticks + 10 * i);
        if (ends & 1U << i)
            add_stars(&fixture->logs[DEVICE], 1, 0, streams[i], PARTS * n + i, ticks + 10 * i + 5);
    }
}

static const activity_t *expect(const struct records *out, size_t index, unsigned n, uint64_t seq,
                                int64_t start_ticks, int64_t end_ticks, bool unfinished)
{
    const activity_t *found = records_at(out, RANKSCOPE_COMMUNICATION, index);

    assert_int_equal(found->count, 1000 + n);
    assert_int_equal(found->seq, seq);
    assert_int_equal(found->start_ns, EPOCH_NS + 10 * start_ticks);
    assert_int_equal(found->end_ns, EPOCH_NS + 10 * end_ticks);
    assert_int_equal(found->unfinished, unfinished);
    assert_int_equal(found->stream_id, MASTER);
    return found;
}

static void assert_totals(struct records *out, size_t collectives, uint64_t lost)
{
    assert_int_equal(records_count(out, RANKSCOPE_COMMUNICATION), collectives);
    assert_int_equal(records_lost(out), lost);
    records_free(out);
}

static void a_collective_spans_its_master_tasks_in_any_order_of_arrival(void **state)
{
    for (size_t first = 0; first < LOGS; first++) {
        const activity_t *found;
        struct fixture fixture;

        begin(&fixture);
        for (unsigned n = 0; n < 3; n++) {
            launch(&fixture, n, n == 1 ? TP : DP);
            run(&fixture, n, 1000 + 100 * n, ALL, ALL);
        }
        finish(&fixture, first);
        found = expect(&fixture.out, 0, 0, 0, 1000, 1025, false);
        assert_string_equal(found->name, "hcom_allReduce_");
        assert_string_equal(found->comm_name, "dp");
        assert_string_equal(found->alg_type, "MESH-RING");
        assert_string_equal(found->data_type, "BFP16");
        assert_int_equal(found->pid | found->tid, 0);
        assert_int_equal(found->correlation_id,
                         records_at(&fixture.out, RANKSCOPE_API, PARTS)->correlation_id);
        assert_string_equal(expect(&fixture.out, 1, 1, 0, 1100, 1125, false)->comm_name, "tp");
        expect(&fixture.out, 2, 2, 1, 1200, 1225, false);
        assert_int_equal(records_count(&fixture.out, RANKSCOPE_KERNEL), 0);
        assert_int_equal(records_count(&fixture.out, RANKSCOPE_DEVICE_TASK), 3 * PARTS);
        assert_totals(&fixture.out, 3, 0);
    }
}

static void an_ffts_collective_spans_its_subtasks(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_launch(&fixture, 0, DP, REPORTS, 1, 52);
    add_stars(&fixture.logs[DEVICE], 0, 0, MASTER, 0, 1000);
    for (unsigned i = 0; i < 4; i++)
        put(add_stars(&fixture.logs[DEVICE], 34 + i % 2, 0, MASTER, 0, 1010 + i), 18, 2, i / 2);
    add_stars(&fixture.logs[DEVICE], 1, 0, MASTER, 0, 1100);
    finish(&fixture, 0);
    expect(&fixture.out, 0, 0, 0, 1010, 1013, false);
    assert_int_equal(records_count(&fixture.out, RANKSCOPE_KERNEL), 0);
    assert_totals(&fixture.out, 1, 0);
}

static void each_replay_is_a_record_numbered_among_the_launches(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_launch(&fixture, 0, DP, GRAPH, PARTS, 66);
    launch(&fixture, 1, DP);
    launch(&fixture, 2, DP);
    run(&fixture, 1, 1000, ALL, ALL);
    run(&fixture, 0, 1100, 7, 7); /* without its last slave task */
    run(&fixture, 0, 1200, ALL, ALL);
    run(&fixture, 2, 1300, ALL, ALL);
    run(&fixture, 0, 1400, 7, 3);
    finish(&fixture, 0);
    expect(&fixture.out, 0, 1, 0, 1000, 1025, false);
    expect(&fixture.out, 1, 0, 1, 1100, 1125, false);
    expect(&fixture.out, 2, 0, 2, 1200, 1225, false);
    expect(&fixture.out, 3, 2, 3, 1300, 1325, false);
    expect(&fixture.out, 4, 0, 4, 1400, 1420, true);
    assert_totals(&fixture.out, 5, 0);
}

static void lost_tasks_neither_shorten_a_collective_nor_shift_the_next(void **state)
{
    static const unsigned kept[] = {0, ALL & ~1U, ALL & ~4U, ALL & ~2U, ALL};
    struct fixture fixture;

    begin(&fixture);
    for (unsigned n = 0; n < COUNT_OF(kept); n++) {
        launch(&fixture, n, DP);
        run(&fixture, n, 1000 + 100 * n, kept[n], kept[n]);
    }
    finish(&fixture, 0);
    expect(&fixture.out, 0, 3, 3, 1300, 1325, false);
    expect(&fixture.out, 1, 4, 4, 1400, 1425, false);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_GAP, 0)->source, "collectives");
    assert_totals(&fixture.out, 2, 2);
}

static void a_collective_that_hangs_is_unfinished_live_and_at_the_end(void **state)
{
    static const struct {
        unsigned starts, ends;
        int64_t end_ticks;
    } cases[] = {{1, 0, 1100}, {3, 3, 1105}, {7, 3, 1120}, {ALL, 7, 1130}};

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct records open = {0};
        struct fixture fixture;

        begin(&fixture);
        for (unsigned n = 0; n < 3; n++)
            launch(&fixture, n, DP);
        run(&fixture, 0, 1000, ALL, ALL);
        run(&fixture, 1, 1100, cases[i].starts, cases[i].ends);
        feed(&fixture, 0);
        decoder_tick(fixture.decoder);
        decoder_tick(fixture.decoder);
        assert_int_equal(records_count(&fixture.out, RANKSCOPE_COMMUNICATION), 1);
        for (size_t visit = 0; visit < 2; visit++) {
            decoder_each_open(fixture.decoder, records_add, &open);
            expect(&open, visit, 1, 1, 1100, cases[i].end_ticks, true);
        }
        finish(&fixture, 0);
        expect(&fixture.out, 1, 1, 1, 1100, cases[i].end_ticks, true);
        assert_totals(&open, 2, 0);
        assert_totals(&fixture.out, 2, 0);
    }
}

static void visiting_an_open_collective_does_not_change_its_record(void **state)
{
    struct records open = {0};
    struct fixture fixture;

    begin(&fixture);
    add_launch(&fixture, 0, DP, GRAPH, PARTS, 66);
    run(&fixture, 0, 1000, 1, 0);
    feed(&fixture, 0);
    decoder_tick(fixture.decoder);
    decoder_each_open(fixture.decoder, records_add, &open);
    expect(&open, 0, 0, 0, 1000, 1000, true);
    run(&fixture, 0, 1000, ALL & ~1U, ALL);
    finish(&fixture, 0);
    expect(&fixture.out, 0, 0, 0, 1000, 1025, false);
    assert_totals(&open, 1, 0);
    assert_totals(&fixture.out, 1, 0);
}

static void a_collective_whose_end_may_be_lost_is_a_gap_and_no_hang(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    launch(&fixture, 0, DP);
    run(&fixture, 0, 1000, 3, 3);
    fixture.logs[DEVICE].counter += 4;
    run(&fixture, 9, 2000, 1, 1);
    finish(&fixture, 0);
    assert_totals(&fixture.out, 0, 4 + 1);
}

static void keep_collectives_and_gaps(void *context, const activity_t *record)
{
    if (record->kind == RANKSCOPE_COMMUNICATION || record->kind == RANKSCOPE_GAP)
        records_add(context, record);
}

static void an_evicted_launch_is_a_gap_if_it_runs_and_a_graph_is_not_evicted(void **state)
{
    struct fixture fixture = {0};

    fixture.decoder = clocked_decoder(keep_collectives_and_gaps, &fixture.out);
    add_launch(&fixture, 0, DP, GRAPH, PARTS, 66);
    launch(&fixture, 1, TP);
    run(&fixture, 0, 1000, ALL, ALL);
    feed(&fixture, 0);
    decoder_tick(fixture.decoder);
    decoder_tick(fixture.decoder);
    for (unsigned n = 2; n < 30000; n++)
        launch(&fixture, n, TP);
    fixture.logs[REPORTS].bytes.size = 0;
    run(&fixture, 0, 2000000, ALL, ALL);
    run(&fixture, 1, 2000100, ALL, ALL);
    finish(&fixture, 0);
    expect(&fixture.out, 1, 0, 1, 2000000, 2000025, false);
    assert_totals(&fixture.out, 2, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_collective_spans_its_master_tasks_in_any_order_of_arrival),
        cmocka_unit_test(an_ffts_collective_spans_its_subtasks),
        cmocka_unit_test(each_replay_is_a_record_numbered_among_the_launches),
        cmocka_unit_test(lost_tasks_neither_shorten_a_collective_nor_shift_the_next),
        cmocka_unit_test(a_collective_that_hangs_is_unfinished_live_and_at_the_end),
        cmocka_unit_test(visiting_an_open_collective_does_not_change_its_record),
        cmocka_unit_test(a_collective_whose_end_may_be_lost_is_a_gap_and_no_hang),
        cmocka_unit_test(an_evicted_launch_is_a_gap_if_it_runs_and_a_graph_is_not_evicted),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
