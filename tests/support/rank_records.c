/* Makes a rank's records, and compares steps. */
#include "tests/support/rank_records.h"

#include "plugin/analysis/record_order.h"

#include <math.h>

#define PID 70
#define WORKER_PID 71
#define HOG_PID 900
#define COLLECTIVES 12

const struct rankscope_trainer sample_trainer = {.host = "n1",
                                                 .job = "demo",
                                                 .rank = 3,
                                                 .pid = PID,
                                                 .world_size = 4,
                                                 .scheduler_since_ns = RANK_START_NS - 1,
                                                 .memory_since_ns = RANK_START_NS - 1};

struct maker {
    struct records *records;
    uint64_t seed, seq;
    int64_t now_ns;
    bool is_unfinished;
};

static void add(struct maker *maker, activity_t record, int64_t start_ns, int64_t end_ns)
{
    record.pid = record.pid ? record.pid : PID;
    record.tid = record.pid;
    record.start_ns = start_ns;
    record.end_ns = end_ns;
    record.unix_time = true;
    record.unfinished = maker->is_unfinished;
    records_add(maker->records, &record);
}

static int64_t about(struct maker *maker, int64_t ns)
{
    return ns / 2 + (int64_t)(next_random(&maker->seed) % (uint64_t)ns);
}

static void wait_in(struct maker *maker, activity_t range, uint32_t waker, int64_t ns)
{
    const activity_t sleep = {.kind = RANKSCOPE_OFF_CPU,
                              .state = RANKSCOPE_SLEEPING,
                              .comm = "python",
                              .waker_pid = waker,
                              .waker_tid = waker,
                              .waker_comm = "loader"};

    add(maker, range, maker->now_ns, maker->now_ns + ns);
    add(maker, sleep, maker->now_ns + 10, maker->now_ns + ns - (maker->is_unfinished ? 0 : 10));
    maker->now_ns += ns;
}

static void wait_in_collective(struct maker *maker, int64_t ns)
{
    wait_in(maker,
            (activity_t){.kind = RANKSCOPE_COMMUNICATION,
                         .name = "all_reduce",
                         .comm_name = "world",
                         .data_type = "float32",
                         .count = 1024,
                         .seq = maker->seq++},
            0, ns);
}

static void work(struct maker *maker, int64_t ns)
{
    const struct rankscope_holder hog = {"hog", (uint64_t)ns / 2, HOG_PID};

    add(maker,
        (activity_t){.kind = RANKSCOPE_OFF_CPU,
                     .state = RANKSCOPE_PREEMPTED,
                     .comm = "python",
                     .run_delay_ns = hog.held_ns,
                     .holders = &hog,
                     .holder_count = 1},
        maker->now_ns + ns / 4, maker->now_ns + ns / 4 + ns / 2);
    maker->now_ns += ns;
}

static void add_step(struct maker *maker, uint64_t number, int64_t step_ns, int64_t hang_ns)
{
    int64_t start_ns = maker->now_ns, load_ns = about(maker, step_ns / 4);

    add(maker,
        (activity_t){
            .kind = RANKSCOPE_OFF_CPU, .state = RANKSCOPE_IO, .pid = WORKER_PID, .comm = "loader"},
        start_ns + 20, start_ns + load_ns - 20);
    wait_in(maker, (activity_t){.kind = RANKSCOPE_MARKER, .name = "next", .domain = DOMAIN_LOADER},
            WORKER_PID, load_ns);
    for (int i = 0; i < COLLECTIVES; i++) {
        work(maker, about(maker, step_ns / 4 / COLLECTIVES));
        wait_in_collective(maker, about(maker, step_ns / 2 / COLLECTIVES));
    }
    work(maker, step_ns / 100);
    maker->is_unfinished = hang_ns;
    if (hang_ns)
        wait_in_collective(maker, hang_ns);
    add(maker,
        (activity_t){
            .kind = RANKSCOPE_MARKER, .name = DOMAIN_STEP, .domain = DOMAIN_STEP, .id = number},
        start_ns, maker->now_ns);
}

void rank_records_make(struct records *records, uint64_t seed, unsigned steps, int64_t step_ns,
                       int64_t hang_ns)
{
    struct maker maker = {.records = records, .seed = seed, .now_ns = RANK_START_NS};

    for (unsigned step = 0; step < steps; step++)
        add_step(&maker, step, step_ns, 0);
    if (hang_ns)
        add_step(&maker, steps, step_ns, hang_ns);
}

static int by_start(const void *left, const void *right)
{
    const activity_t *a = *(const activity_t *const *)left, *b = *(const activity_t *const *)right;

    return record_key_order(
        &(struct record_key){{.start_ns = a->start_ns, .end_ns = a->end_ns}, activity_is_step(a)},
        &(struct record_key){{.start_ns = b->start_ns, .end_ns = b->end_ns}, activity_is_step(b)});
}

struct rank_steps *rank_records_build(const struct records *records)
{
    struct rank_steps_builder *builder = rank_steps_builder_new(&sample_trainer, NULL);
    struct buffer order = {0};

    BUFFER_EACH(const activity_t, record, &records->list)
        assert_true(buffer_append(&order, &record, sizeof(void *)));
    buffer_sort(&order, sizeof(void *), by_start);
    BUFFER_EACH(const activity_t *const, record, &order)
        assert_int_equal(rank_steps_builder_add(builder, &sample_trainer, *record), 0);
    struct rank_steps *rank = rank_steps_builder_finish(builder);
    assert_non_null(rank);
    rank_steps_builder_free(builder);
    buffer_free(&order);
    return rank;
}

#define assert_near(a, b) assert_true(fabsf((a) - (b)) <= 1 + fabsf(a) * 1e-5F)

static void assert_has_contribution(const struct rank_steps *rank, const struct step_row *row,
                                    const struct contribution *wanted)
{
    const struct contributor *who = wanted->contributor;
    unsigned found = 0;

    EACH_CONTRIBUTION(item, rank, row) {
        if (item->type != wanted->type || item->contributor->tid != who->tid)
            continue;
        assert_string_equal(item->contributor->name ?: "", who->name ?: "");
        assert_string_equal(item->contributor->comm, who->comm);
        assert_int_equal(item->contributor->is_own, who->is_own);
        assert_int_equal(item->count, wanted->count);
        assert_near(item->ns, wanted->ns);
        found++;
    }
    assert_int_equal(found, 1);
}

static void assert_same_segment(const struct segment *a, const struct segment *b)
{
    assert_string_equal(communicator_name(a->communicator), communicator_name(b->communicator));
    assert_int_equal(a->peer, b->peer);
    assert_int_equal(a->count, b->count);
    assert_int_equal(a->hash, b->hash);
    assert_int_equal(a->place, b->place);
    assert_near(a->wait_ns, b->wait_ns);
    assert_near(a->start_ns, b->start_ns);
    assert_near(a->end_ns, b->end_ns);
    assert_float_equal(a->start_share, b->start_share, 1e-5);
    assert_float_equal(a->end_share, b->end_share, 1e-5);
}

void assert_same_row(const struct rank_steps *a, const struct step_row *row_a,
                     const struct rank_steps *b, const struct step_row *row_b)
{
    assert_int_equal(row_a->number, row_b->number);
    assert_int_equal(row_a->start_ns, row_b->start_ns);
    assert_int_equal(row_a->wall_ns, row_b->wall_ns);
    assert_int_equal(row_a->is_unsound, row_b->is_unsound);
    assert_memory_equal(row_a->parts, row_b->parts, sizeof(row_a->parts));
    assert_near(row_a->arrival_ns, row_b->arrival_ns);
    for (int share = 0; share < SHARE_COUNT; share++)
        assert_near(row_a->shares[share], row_b->shares[share]);
    assert_int_equal(row_a->contribution_count, row_b->contribution_count);
    EACH_CONTRIBUTION(item, a, row_a)
        assert_has_contribution(b, row_b, item);
    assert_int_equal(row_a->segment_count, row_b->segment_count);
    for (uint32_t i = 0; i < row_a->segment_count; i++)
        assert_same_segment(row_segments(a, row_a) + i, row_segments(b, row_b) + i);
}

static void assert_same_operation(const struct operation *a, const struct operation *b)
{
    assert_string_equal(a->call.name, b->call.name);
    assert_int_equal(a->seq, b->seq);
    assert_int_equal(a->step, b->step);
    assert_int_equal(a->start_ns, b->start_ns);
    assert_int_equal(a->end_ns, b->end_ns);
    assert_int_equal(a->is_open, b->is_open);
    assert_int_equal(a->usual_steps, b->usual_steps);
}

void assert_same_steps(const struct rank_steps *a, const struct rank_steps *b)
{
    const struct communicator *group_a = a->last_communicator, *group_b = b->last_communicator;

    assert_int_equal(rank_steps_count(a), rank_steps_count(b));
    for (size_t i = 0; i < rank_steps_count(a); i++)
        assert_same_row(a, rank_steps_at(a, i), b, rank_steps_at(b, i));
    assert_same_row(a, &a->tail, b, &b->tail);
    assert_int_equal(a->has_open_step, b->has_open_step);
    assert_int_equal(a->lacks_final_state, b->lacks_final_state);
    assert_int_equal(a->saw_start, b->saw_start);
    assert_int_equal(a->began_ns, b->began_ns);
    assert_int_equal(a->loaded_ns, b->loaded_ns);
    assert_int_equal(a->last_ns, b->last_ns);
    assert_int_equal(a->wait_share, b->wait_share);
    assert_int_equal(rank_steps_thread(a, PID)->wait.start_ns,
                     rank_steps_thread(b, PID)->wait.start_ns);
    assert_same_operation(&group_a->current, &group_b->current);
    assert_int_equal(group_a->departure_count, group_b->departure_count);
    assert_int_equal(group_a->operation_count, group_b->operation_count);
    for (uint32_t i = 0; i < group_a->operation_count; i++)
        assert_same_operation(&group_a->operations[i], &group_b->operations[i]);
}
