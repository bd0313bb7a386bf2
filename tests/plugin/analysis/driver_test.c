/* Tests the analysis driver with fake tools. */
#include "plugin/analysis/driver.h"
#include "tests/support/check.h"

#include <inttypes.h>
#include <pthread.h>
#include <unistd.h>

#define EPOCH_NS (1700000000 * SECOND_NS)
#define RANKS 5

struct fixture {
    char path[64];
    struct chunk_builder *builder;
    struct buffer file;
    char *output;
    error_text error;
};

static int set_up(void **state)
{
    struct fixture *fixture = calloc(1, sizeof(*fixture));

    assert_non_null(fixture);
    *fixture = (struct fixture){"/tmp/rs-driver-XXXXXX", .builder = chunk_builder_new()};
    *state = fixture;
    return close(mkstemp(fixture->path)) || !trace_append_version(&fixture->file);
}

static int tear_down(void **state)
{
    struct fixture *fixture = *state;

    unlink(fixture->path);
    chunk_builder_free(fixture->builder);
    buffer_free(&fixture->file);
    free(fixture->output);
    free(fixture);
    return 0;
}

static void add_call(struct fixture *fixture, int64_t start_ns, int64_t length_ns, uint64_t id)
{
    const activity_t call = {.kind = RANKSCOPE_API,
                             .start_ns = EPOCH_NS + start_ns,
                             .end_ns = EPOCH_NS + start_ns + length_ns,
                             .correlation_id = id};

    assert_int_equal(chunk_builder_add(fixture->builder, &call), 0);
}

static void end_chunk(struct fixture *fixture, uint32_t rank)
{
    const struct rankscope_trainer trainer = {"node", "job", .rank = rank, .pid = 100 + rank};

    assert_int_equal(chunk_builder_finish(fixture->builder, &trainer, 0, &fixture->file), 0);
}

static int run(struct fixture *fixture, const struct rankscope_tool *tool, unsigned workers,
               int64_t interval_ns)
{
    const char *path = fixture->path;
    FILE *file = fopen(path, "wb");
    struct analysis_options options = {&path, 1, &tool, 1, interval_ns, .workers = workers};
    size_t size;
    int result;

    assert_int_equal(fwrite(fixture->file.data, fixture->file.size, 1, file), 1);
    assert_int_equal(fclose(file), 0);
    free(fixture->output);
    options.out = open_memstream(&fixture->output, &size);
    result = analysis_run(&options, &fixture->error);
    assert_int_equal(fclose(options.out), 0);
    return result;
}

/* The counting tool. It fails if the driver breaks its contract, as a worker cannot assert. */
struct counter {
    pthread_t thread;
    int64_t latest_ns;
    uint64_t count, ids;
};

static struct counter *all_shards(const struct rankscope_shard *shard)
{
    return shard->analysis->state;
}

static bool is_serial;

static int count_begin(struct rankscope_shard *shard)
{
    ((struct counter *)shard->state)->thread = pthread_self();
    return 0;
}

static int check_thread_and_order(struct rankscope_shard *shard, int64_t ns)
{
    struct counter *counter = shard->state, *clock = is_serial ? all_shards(shard) : counter;

    if (!pthread_equal(counter->thread, pthread_self()) || ns < clock->latest_ns)
        return -EPROTO;
    clock->latest_ns = ns;
    return 0;
}

static int count_record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    struct counter *counter = shard->state;

    counter->count++;
    counter->ids += activity->correlation_id;
    return trainer->rank == shard->trainer->rank ? check_thread_and_order(shard, activity->start_ns)
                                                 : -EPROTO;
}

static int count_snapshot(struct rankscope_shard *shard, int64_t end_ns, void *count)
{
    *(uint64_t *)count = ((struct counter *)shard->state)->count;
    return check_thread_and_order(shard, end_ns);
}

static int count_merge(struct rankscope_shard *shard)
{
    const struct counter *counter = shard->state;

    all_shards(shard)->count += counter->count;
    all_shards(shard)->ids += counter->ids;
    return 0;
}

static void add_counts(void *total, const void *count)
{
    *(uint64_t *)total += *(const uint64_t *)count;
}

static int count_interval(struct rankscope_analysis *analysis,
                          const struct rankscope_interval *interval, FILE *out)
{
    fprintf(out, "%" PRId64 ":%" PRIu64 "-%" PRIu64 "/%zu ",
            (interval->start_ns - EPOCH_NS) / analysis->interval_ns,
            *(const uint64_t *)interval->before, *(const uint64_t *)interval->total,
            interval->active_shards);
    return 0;
}

static int count_end(struct rankscope_analysis *analysis, FILE *out)
{
    const struct counter *all = analysis->state;

    fprintf(out, "%" PRIu64 " records, ids %" PRIu64, all->count, all->ids);
    return 0;
}

static const struct rankscope_tool counting = {
    .size = sizeof(struct rankscope_tool),
    .name = "counting",
    .state_size = sizeof(struct counter),
    .shard_state_size = sizeof(struct counter),
    .snapshot_size = sizeof(uint64_t),
    .shard_begin = count_begin,
    .record = count_record,
    .snapshot = count_snapshot,
    .shard_merge = count_merge,
    .snapshot_merge = add_counts,
    .interval = count_interval,
    .end = count_end,
};

/* Runs serially, which 0 workers stands for here, and with 1 and 4 workers. */
static void assert_counts(struct fixture *fixture, int64_t interval_ns, const char *expected)
{
    struct rankscope_tool tool = counting;

    for (unsigned workers = 0; workers <= 4; workers += workers ? 3 : 1) {
        is_serial = !workers;
        tool.flags = is_serial ? RANKSCOPE_TOOL_SERIAL : 0;
        assert_int_equal(run(fixture, &tool, workers, interval_ns), 0);
        assert_string_equal(fixture->output, expected);
    }
}

static void shards_that_start_late_end_early_and_pause_are_carried_forward(void **state)
{
    static const char *const calls[] = {"1111 111", "    2  1", "31", "2      4", ""};
    struct fixture *fixture = *state;

    for (uint32_t rank = 0; rank < COUNT_OF(calls); rank++) {
        for (int64_t at = 0; calls[rank][at]; at++)
            for (int i = 0; i < calls[rank][at] - '0'; i++)
                add_call(fixture, at * SECOND_NS + i, SECOND_NS - i, 1);
        end_chunk(fixture, rank);
    }
    add_call(fixture, 9 * SECOND_NS, 0, 1);
    end_chunk(fixture, 1);
    assert_counts(fixture, SECOND_NS,
                  "0:0-6/3 1:6-8/2 2:8-9/1 3:9-10/1 4:10-12/1 5:12-13/1 6:13-14/1 7:14-20/3 "
                  "8:20-20/0 9:20-21/1 21 records, ids 21");
}

static void a_span_keeps_its_shard_active_and_years_without_records_are_left_out(void **state)
{
    struct fixture *fixture = *state;

    add_call(fixture, 0, 2 * SECOND_NS + 1, 1);
    add_call(fixture, 100000000 * SECOND_NS, 1, 2);
    end_chunk(fixture, 0);
    assert_counts(fixture, SECOND_NS, "0:0-1/1 1:1-1/1 2:1-1/1 100000000:1-2/1 2 records, ids 3");
}

static void add_random_calls(struct fixture *fixture, uint32_t ranks, int chunks, int each,
                             char expected[64])
{
    uint64_t seed = 7, ids = 0;

    for (int chunk = 0; chunk < chunks; chunk++) {
        for (int i = 0; i < each; i++) {
            uint64_t id = next_random(&seed) % 1000000;
            /* Most are near their chunk's time, and some are anywhere. */
            int64_t at_ns = (int64_t)(i % 50 ? chunk * UINT64_C(1000) + id % 3000 : id);

            add_call(fixture, at_ns, (int64_t)(id % 777), id);
            ids += id;
        }
        end_chunk(fixture, (uint32_t)chunk % ranks);
    }
    snprintf(expected, 64, "%d records, ids %" PRIu64, chunks * each, ids);
}

static void records_come_in_order_of_time_however_the_chunks_hold_them(void **state)
{
    char expected[64];

    add_random_calls(*state, RANKS, 200, 60, expected);
    assert_counts(*state, 0, expected);
}

static void chunks_that_interleave_beyond_the_memory_for_them_lose_no_record(void **state)
{
    char expected[64];

    add_random_calls(*state, 1, 400, 101, expected);
    assert_counts(*state, 0, expected);
}

static int print_record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    fprintf(shard->out, "%u@%" PRId64 " ", trainer->rank, activity->start_ns - EPOCH_NS);
    return 0;
}

static void output_is_by_shard_in_parallel_and_by_time_in_serial(void **state)
{
    struct rankscope_tool tool = {sizeof(tool), "printing", .record = print_record};
    struct fixture *fixture = *state;

    for (int rank = 1; rank >= 0; rank--) {
        add_call(fixture, 20 - rank, 1, 0);
        add_call(fixture, 10, 1, 0);
        end_chunk(fixture, (uint32_t)rank);
    }
    assert_int_equal(run(fixture, &tool, 2, 0), 0);
    assert_string_equal(fixture->output, "0@10 0@20 1@10 1@19 ");
    tool.flags = RANKSCOPE_TOOL_SERIAL;
    assert_int_equal(run(fixture, &tool, 2, 0), 0);
    assert_string_equal(fixture->output, "0@10 1@10 1@19 0@20 ");
}

static int begun, freed;

static int count_shard_begin(struct rankscope_shard *shard)
{
    __atomic_fetch_add(&begun, 1, __ATOMIC_RELAXED);
    return 0;
}

static void count_shard_free(struct rankscope_shard *shard)
{
    freed++;
}

/* Rank 2 fails after rank 3 would have. */
static int fail_on_some(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    uint64_t *count = shard->state;

    fputs("half a result", shard->out);
    if (++*count < (trainer->rank == 2 ? 2000 : 1) || trainer->rank < 2)
        return 0;
    error_format(&shard->error, "no luck");
    return -EIO;
}

static void the_error_names_the_tool_and_the_first_shard_that_fails(void **state)
{
    const struct rankscope_tool tool = {sizeof(tool),
                                        "unlucky",
                                        .shard_state_size = sizeof(uint64_t),
                                        .shard_begin = count_shard_begin,
                                        .record = fail_on_some,
                                        .shard_free = count_shard_free};
    struct fixture *fixture = *state;
    char unused[64];

    add_random_calls(fixture, RANKS, RANKS, 2000, unused);
    for (unsigned workers = 1; workers <= RANKS; workers++) {
        assert_int_equal(run(fixture, &tool, workers, 0), -EIO);
        assert_string_equal(fixture->error.text,
                            "tool unlucky failed on rank 2 of job job (pid 102 on node): no luck");
        assert_string_equal(fixture->output, "");
        assert_int_equal(begun, freed);
    }
}

static void a_table_from_an_earlier_version_works_and_a_broken_one_is_refused(void **state)
{
    struct rankscope_tool tool = counting;
    struct fixture *fixture = *state;

    add_call(fixture, 0, 1, 0);
    end_chunk(fixture, 0);
    tool.size = offsetof(struct rankscope_tool, end);
    assert_int_equal(run(fixture, &tool, 1, SECOND_NS), 0);
    assert_string_equal(fixture->output, "0:0-1/1 ");
    tool.interval = NULL;
    assert_int_equal(run(fixture, &tool, 1, 0), -EINVAL);
    assert_non_null(strstr(fixture->error.text, "tool counting has a snapshot_size"));
    tool.flags = 2;
    assert_int_equal(run(fixture, &tool, 1, 0), -ENOTSUP);
    tool.size = 0;
    assert_int_equal(run(fixture, &tool, 1, 0), -EINVAL);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(shards_that_start_late_end_early_and_pause_are_carried_forward),
        TEST(a_span_keeps_its_shard_active_and_years_without_records_are_left_out),
        TEST(records_come_in_order_of_time_however_the_chunks_hold_them),
        TEST(chunks_that_interleave_beyond_the_memory_for_them_lose_no_record),
        TEST(output_is_by_shard_in_parallel_and_by_time_in_serial),
        TEST(the_error_names_the_tool_and_the_first_shard_that_fails),
        TEST(a_table_from_an_earlier_version_works_and_a_broken_one_is_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
