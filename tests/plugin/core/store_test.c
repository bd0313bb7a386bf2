/* The flight recorder's bound, its fairness, and its count of what it has dropped. */
#include "plugin/core/store.h"
#include "tests/support/check.h"

static void append_markers(struct store_log *log, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++) {
        const activity_t marker = {
            .kind = RANKSCOPE_MARKER, .name = "work", .id = id, .end_ns = (int64_t)id * 1000};

        assert_true(store_append(log, &marker, marker.end_ns, false));
    }
}

static void read_all(struct store_cursor *cursor, struct records *out)
{
    struct stored record;

    while (store_cursor_next(cursor, &record))
        records_add(out, &record.activity);
}

static void every_field_of_every_kind_survives(void **state)
{
    struct store store = {.limit_bytes = 16 * MIB};
    struct store_log *log = store_log_new(&store, 0);
    struct records written = {0}, read = {0};
    struct store_cursor cursor;
    uint64_t seed = 3;

    store_cursor_open(&cursor, log, 0);
    for (int i = 0; i < 20000; i++) {
        const activity_t activity = random_record(&seed);

        records_add(&written, &activity);
        assert_true(store_append(log, &activity, i, false));
        if (next_random(&seed) % 100 == 0)
            read_all(&cursor, &read);
    }
    read_all(&cursor, &read);
    assert_same_records(&written, &read);
    records_free(&written);
    records_free(&read);
    store_log_free(log);
    assert_int_equal(store.used_bytes, 0);
}

static void an_evicted_cursor_reports_a_gap_of_the_exact_count(void **state)
{
    struct store store = {.limit_bytes = 256 * KIB};
    struct store_log *log = store_log_new(&store, 0);
    struct store_cursor cursor;
    struct records read = {0};

    store_cursor_open(&cursor, log, 0);
    append_markers(log, 0, 10);
    read_all(&cursor, &read);
    append_markers(log, 10, 199990);
    assert_in_range(store.used_bytes, 0, 256 * KIB);
    store_cursor_close(&cursor);
    append_markers(log, 200000, 5);
    read_all(&cursor, &read);

    assert_int_equal(records_count(&read, RANKSCOPE_GAP), 1);
    assert_int_equal(records_count(&read, RANKSCOPE_MARKER) + records_lost(&read), 200000);
    assert_int_equal(records_at(&read, RANKSCOPE_MARKER, 10)->id, 10 + records_lost(&read));
    records_free(&read);
    store_log_free(log);
}

static void an_evicted_gap_passes_its_count_on(void **state)
{
    struct store store = {.limit_bytes = 256 * KIB};
    struct store_log *log = store_log_new(&store, 0);
    const activity_t gap = activity_gap("agent", 5000, 0, 0);
    struct store_cursor closed, open, past;
    struct records read[3] = {0};

    store_cursor_open(&closed, log, 0);
    store_cursor_open(&open, log, 0);
    assert_true(store_append(log, &gap, 0, false));
    read_all(&open, &read[1]);
    assert_true(store_append(log, &gap, 0, false));
    store_cursor_close(&closed);
    assert_true(store_append(log, &gap, 0, false));
    append_markers(log, 0, 200000);
    store_cursor_open_past(&past, log, 0);
    read_all(&closed, &read[0]);
    read_all(&open, &read[1]);
    read_all(&past, &read[2]);

    for (size_t i = 0; i < COUNT_OF(read); i++) {
        assert_int_equal(records_count(&read[i], RANKSCOPE_MARKER) + records_lost(&read[i]),
                         i ? 215000 : 10000);
        records_free(&read[i]);
    }
    store_log_free(log);
}

static void a_shortened_cursor_gives_the_newest_records_and_counts_the_rest(void **state)
{
    static const size_t limits[] = {256 * KIB, 16 * MIB};

    for (size_t i = 0; i < 2 * COUNT_OF(limits); i++) {
        struct store store = {.limit_bytes = limits[i / 2]};
        struct store_log *log = store_log_new(&store, 0);
        struct store_cursor cursor;
        struct records read = {0};
        size_t kept;

        append_markers(log, 0, 10);
        store_cursor_open(&cursor, log, 0);
        append_markers(log, 10, 10);
        read_all(&cursor, &read);
        append_markers(log, 20, 99990);
        store_cursor_close(&cursor);
        store_cursor_shorten(&cursor, i % 2 * 512 * KIB);
        assert_in_range(store_cursor_backlog_bytes(&cursor), i % 2 * 256 * KIB + 1, 512 * KIB);
        read_all(&cursor, &read);

        kept = records_count(&read, RANKSCOPE_MARKER);
        assert_int_equal(records_count(&read, RANKSCOPE_GAP), 1);
        assert_int_equal(kept + records_lost(&read), 100000);
        assert_int_equal(records_at(&read, RANKSCOPE_MARKER, kept - 1)->id, 100009);
        assert_int_equal(records_at(&read, RANKSCOPE_GAP, 0)->end_ns + 1000,
                         records_at(&read, RANKSCOPE_MARKER, 10)->end_ns);
        records_free(&read);
        store_log_free(log);
    }
}

static void a_flood_does_not_push_out_a_quiet_neighbour(void **state)
{
    struct store store = {.limit_bytes = MIB};
    struct store_log *quiet = store_log_new(&store, 0), *loud = store_log_new(&store, 0);
    struct store_cursor cursor;
    struct records read = {0};

    append_markers(quiet, 0, 10000);
    append_markers(loud, 0, 1000000);
    store_cursor_open_past(&cursor, quiet, 0);
    read_all(&cursor, &read);
    assert_int_equal(records_count(&read, 0), 10000);
    assert_int_equal(records_lost(&read), 0);
    records_free(&read);
    store_log_free(quiet);
    store_log_free(loud);
}

static void the_past_has_a_gap_only_where_it_reaches_evicted_records(void **state)
{
    static const uint64_t reaches[] = {1000, 100000, 2000000};
    struct store store = {.limit_bytes = 256 * KIB};
    struct store_log *log = store_log_new(&store, 0);

    append_markers(log, 0, 2000000);
    for (size_t i = 0; i < COUNT_OF(reaches); i++) {
        struct store_cursor cursor;
        struct records read = {0};

        store_cursor_open_past(&cursor, log, (int64_t)(2000000 - reaches[i]) * 1000);
        read_all(&cursor, &read);
        assert_int_equal(records_count(&read, RANKSCOPE_GAP), i > 0);
        assert_in_range(records_count(&read, RANKSCOPE_MARKER) + records_lost(&read), reaches[i],
                        MIN(reaches[i] * 3 / 2 + 3000, 2000000));
        records_free(&read);
    }
    store_log_free(log);
}

static void a_record_larger_than_a_block_is_refused_and_harms_no_other(void **state)
{
    struct store store = {.limit_bytes = MIB};
    struct store_log *log = store_log_new(&store, 0);
    char *huge = memset(calloc(1, 40001), 'x', 40000);
    struct store_cursor cursor;
    struct records read = {0};

    store_cursor_open(&cursor, log, 0);
    for (uint64_t i = 0; i < 3; i++) {
        assert_false(store_append(
            log, &(activity_t){.kind = RANKSCOPE_MARKER, .name = "work", .domain = huge}, 0,
            false));
        append_markers(log, i, 1);
    }
    read_all(&cursor, &read);
    assert_int_equal(records_count(&read, 0), 3);
    assert_string_equal(records_at(&read, 0, 2)->name, "work");
    records_free(&read);
    store_log_free(log);
    free(huge);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_field_of_every_kind_survives),
        cmocka_unit_test(an_evicted_cursor_reports_a_gap_of_the_exact_count),
        cmocka_unit_test(an_evicted_gap_passes_its_count_on),
        cmocka_unit_test(a_shortened_cursor_gives_the_newest_records_and_counts_the_rest),
        cmocka_unit_test(a_flood_does_not_push_out_a_quiet_neighbour),
        cmocka_unit_test(the_past_has_a_gap_only_where_it_reaches_evicted_records),
        cmocka_unit_test(a_record_larger_than_a_block_is_refused_and_harms_no_other),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
