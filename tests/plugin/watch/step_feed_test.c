/* Rows that are built while a rank runs: that they equal those of a trace, and which are kept. */
#include "plugin/watch/step_feed.h"
#include "tests/support/rank_records.h"

#define SETTLE_NS (100 * MS_NS)

/* Plays records to a feed as the sources would: each once it has ended, and until then as open. */
struct player {
    struct step_feed feed;
    struct records records;
    size_t first_unended;
    int64_t now_ns, end_ns;
};

static void player_open(struct player *player, unsigned steps, int64_t step_ns, int64_t hang_ns)
{
    *player = (struct player){.now_ns = RANK_START_NS};
    rank_records_make(&player->records, 7, steps, step_ns, hang_ns);
    player->end_ns =
        records_at(&player->records, 0, records_count(&player->records, 0) - 1)->end_ns;
}

static void player_close(struct player *player)
{
    step_feed_free(&player->feed);
    records_free(&player->records);
}

static activity_t open_part(const activity_t *record, int64_t now_ns)
{
    activity_t open = *record;

    open.unfinished = true;
    open.end_ns = now_ns;
    open.run_delay_ns = MIN(open.run_delay_ns, (uint64_t)(now_ns - open.start_ns));
    open.holder_count = open.waker_pid = open.waker_tid = 0;
    return open;
}

static bool has_ended(const activity_t *record, int64_t by_ns)
{
    return !record->unfinished && record->end_ns <= by_ns;
}

static void play_until(struct player *player, int64_t now_ns)
{
    const activity_t *records = player->records.list.data;
    size_t count = records_count(&player->records, 0), end;

    /* A step's marker is the last of its records. */
    for (end = player->first_unended; end < count; end++) {
        if (has_ended(&records[end], now_ns) && !has_ended(&records[end], player->now_ns))
            assert_true(record_queue_add(&player->feed.queue, &records[end], 0));
        if (activity_is_step(&records[end]) && !has_ended(&records[end], now_ns))
            break;
        if (activity_is_step(&records[end]))
            player->first_unended = end + 1;
    }
    step_feed_mark(&player->feed);
    for (size_t i = player->first_unended; i < MIN(end + 1, count); i++) {
        const activity_t open = open_part(&records[i], now_ns);

        if (open.start_ns <= now_ns && !has_ended(&records[i], now_ns))
            assert_true(record_queue_add(&player->feed.open, &open, 0));
    }
    player->now_ns = now_ns;
}

static void run_round(struct player *player, int64_t horizon_ns)
{
    step_feed_begin_round(&player->feed, horizon_ns);
    while (player->feed.horizon_ns)
        assert_int_equal(step_feed_work(&player->feed, &sample_trainer, &(size_t){5}), 0);
}

static void play_with_rounds(struct player *player, int64_t until_ns, int64_t tick_ns)
{
    while (player->now_ns + tick_ns < until_ns) {
        play_until(player, player->now_ns + tick_ns);
        run_round(player, player->now_ns - SETTLE_NS);
    }
    play_until(player, until_ns);
}

static void assert_equals_trace(struct player *player)
{
    struct rank_steps *live = step_feed_take(&player->feed, &sample_trainer);
    struct rank_steps *traced = rank_records_build(&player->records);

    assert_same_steps(traced, live);
    rank_steps_free(traced);
    rank_steps_free(live);
}

static void rounds_that_cut_through_steps_and_waits_change_no_row(void **state)
{
    static const int64_t steps_ns[] = {20 * MS_NS, 300 * MS_NS, 10 * SECOND_NS};

    for (size_t i = 0; i < COUNT_OF(steps_ns); i++) {
        struct player player;

        player_open(&player, 40, steps_ns[i], steps_ns[i]);
        play_with_rounds(&player, player.end_ns, 251 * MS_NS);
        assert_equals_trace(&player);
        player_close(&player);
    }
}

static void rounds_that_stop_at_the_ends_of_steps_change_no_row(void **state)
{
    struct player player;

    player_open(&player, 20, SECOND_NS, SECOND_NS);
    BUFFER_EACH(const activity_t, record, &player.records.list) {
        if (!activity_is_step(record) || record->unfinished)
            continue;
        play_until(&player, record->end_ns + SETTLE_NS);
        run_round(&player, record->end_ns);
        assert_int_equal(rank_steps_count(live_builder_steps(player.feed.builder)), record->id + 1);
    }
    play_until(&player, player.end_ns);
    assert_equals_trace(&player);
    player_close(&player);
}

static void a_hang_of_an_hour_keeps_its_start_and_holds_no_record(void **state)
{
    struct player player;

    player_open(&player, 10, SECOND_NS, 3600 * SECOND_NS);
    play_with_rounds(&player, player.end_ns, SECOND_NS);
    assert_int_equal(record_queue_count(&player.feed.queue), 0);
    assert_equals_trace(&player);
    /* Taking the rows leaves the feed as it was. */
    assert_equals_trace(&player);
    player_close(&player);
}

static const struct step_row *find_row(const struct rank_steps *rank, uint64_t number)
{
    BUFFER_EACH(const struct step_row, row, &rank->steps)
        if (row->number == number)
            return row;
    return NULL;
}

static void assert_has_steps(const struct rank_steps *rank, uint64_t first, uint64_t last)
{
    for (uint64_t number = first; number <= last; number++)
        assert_non_null(find_row(rank, number));
}

static void a_long_job_keeps_its_first_and_latest_steps_a_sample_and_an_onset(void **state)
{
    struct player player;

    player_open(&player, 5000, 20 * MS_NS, SECOND_NS);
    retention_keep_onset(&player.feed.retention, 1500);
    play_with_rounds(&player, player.end_ns, 251 * MS_NS);

    struct rank_steps *live = step_feed_take(&player.feed, &sample_trainer);
    struct rank_steps *traced = rank_records_build(&player.records);
    uint64_t next = 0;

    assert_in_range(rank_steps_count(live), 1200, 1600);
    assert_has_steps(live, 0, 63);
    assert_has_steps(live, 1460, 1540);
    assert_has_steps(live, 4000, 4999);
    BUFFER_EACH(const struct step_row, row, &live->steps) {
        assert_same_row(traced, rank_steps_at(traced, row->number), live, row);
        assert_int_equal(row->follows_dropped, row->number != next);
        assert_in_range(row->number - next, 0, 250);
        next = row->number + 1;
    }
    assert_same_row(traced, &traced->tail, live, &live->tail);
    rank_steps_free(traced);
    rank_steps_free(live);
    player_close(&player);
}

static void unpublished_rows_stay_until_memory_is_short(void **state)
{
    struct player player;

    player_open(&player, 2000, 20 * MS_NS, 0);
    player.feed.retention.unpublished_from_ns = 1;
    play_with_rounds(&player, player.end_ns + SECOND_NS, 251 * MS_NS);

    const struct rank_steps *rank = live_builder_steps(player.feed.builder);
    size_t bytes = live_builder_bytes(player.feed.builder);

    assert_int_equal(rank_steps_count(rank), 2000);
    assert_true(retention_halve(&player.feed.retention, player.feed.builder));
    assert_in_range(live_builder_bytes(player.feed.builder), bytes * 2 / 5, bytes * 3 / 5);
    while (retention_halve(&player.feed.retention, player.feed.builder))
        continue;
    assert_has_steps(rank, 1968, 1999);
    player_close(&player);
}

static void a_queue_gives_back_each_kind_of_record(void **state)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    struct record_queue queue = {0};
    uint64_t seed = 3;

    for (int i = 0; i < 2000; i++) {
        activity_t record = random_record(&seed), back;

        record.unix_time = true;
        assert_true(record_queue_add(&queue, &record, 0));
        record_queue_drop_front(&queue, record_queue_count(&queue) > 3 ? 2 : 0);
        record_queue_get(&queue, BUFFER_LAST(&queue.keys, struct record_key), &back, holders);
        assert_same_record(&record, &back);
    }
    record_queue_free(&queue);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounds_that_cut_through_steps_and_waits_change_no_row),
        cmocka_unit_test(rounds_that_stop_at_the_ends_of_steps_change_no_row),
        cmocka_unit_test(a_hang_of_an_hour_keeps_its_start_and_holds_no_record),
        cmocka_unit_test(a_long_job_keeps_its_first_and_latest_steps_a_sample_and_an_onset),
        cmocka_unit_test(unpublished_rows_stay_until_memory_is_short),
        cmocka_unit_test(a_queue_gives_back_each_kind_of_record),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
