/* Chooses each record's row, and the lane inside it. */
#include "plugin/sinks/rows.h"

#include "proto/util/buffer.h"
#include "proto/util/table.h"
#include "proto/util/text.h"

/* These bound the time for each record, and the depth that a viewer must draw. */
#define MAX_LANES 256
#define MAX_DEPTH 128

/* A kind that this file does not know gets a row of its own: ROW_THREAD_KIND + the kind. */
enum row_type {
    ROW_LOSSES,
    ROW_PROFILER,
    ROW_COLLECTIVES,
    ROW_STREAM,
    ROW_STREAM_MARKERS,
    ROW_CORE,
    ROW_OTHER_WAKERS,
    ROW_THREAD,
    ROW_SUMS,
    ROW_WAKES,
    ROW_THREAD_KIND,
};

/* A row's sort_index is in its section's range, with room after each thread for its other rows. */
#define INDEXES_PER_THREAD (ROW_THREAD_KIND + KIND_COUNT)
#define INDEXES_PER_SECTION 100000000

struct row_key {
    uint32_t group, type, first, second;
};

struct lane_state {
    struct lane lane;
    struct buffer ends; /* of int64_t: a stack of the open spans' ends, outermost first */
};

struct row {
    struct entry entry;
    struct lane prototype; /* each new lane is a copy of it */
    struct buffer lanes;   /* of struct lane_state */
};

struct rows {
    const struct rankscope_trainer *trainers;
    lane_fn on_lane;
    void *context;
    struct table by_key;
    uint32_t lane_count;
    uint32_t group_with_main; /* the last group that was given its main lane */
};

struct rows *rows_new(const struct rankscope_trainer *trainers, lane_fn on_lane, void *context)
{
    struct rows *rows = malloc(sizeof(*rows));

    if (rows)
        *rows = (struct rows){.trainers = trainers, .on_lane = on_lane, .context = context};
    return rows;
}

uint32_t rows_next_lane_number(struct rows *rows)
{
    return ++rows->lane_count;
}

bool activity_is_on_stream(const activity_t *activity)
{
    return activity->kind == RANKSCOPE_KERNEL || activity->kind == RANKSCOPE_DEVICE_TASK ||
           (activity->kind == RANKSCOPE_COMMUNICATION && !activity->pid && !activity->tid);
}

static struct row_key key_of(uint32_t group, const activity_t *activity)
{
    if (activity_is_on_stream(activity))
        return (struct row_key){group, ROW_STREAM, activity->device_id, activity->stream_id};
    if (activity->source_kind == RANKSCOPE_DEVICE)
        return (struct row_key){group, ROW_STREAM_MARKERS, activity->device_id,
                                activity->stream_id};
    /* It need not nest in the steps and ranges of any thread. */
    if (activity->kind == RANKSCOPE_MARKER && !strcmp(activity->domain, DOMAIN_PROFILER))
        return (struct row_key){group, ROW_PROFILER, 0, 0};
    switch (activity->kind) {
    case RANKSCOPE_GAP:
    case RANKSCOPE_EXIT:
    case RANKSCOPE_EXCEPTION:
        return (struct row_key){group, ROW_LOSSES, 0, 0};
    case RANKSCOPE_DEVICE_BLOCK:
        return (struct row_key){group, ROW_CORE, activity->device_id, activity->core_id};
    case RANKSCOPE_GROUP:
    case RANKSCOPE_COMMUNICATION: /* it may be asynchronous, and so no part of its thread's stack */
        return (struct row_key){group, ROW_COLLECTIVES, 0, 0};
    case RANKSCOPE_SUM:
        return (struct row_key){group, ROW_SUMS, activity->tid, 0};
    case RANKSCOPE_API:
    case RANKSCOPE_MARKER:
        return (struct row_key){group, ROW_THREAD, activity->tid, 0};
    default:
        if (KIND_BIT(activity->kind) & (SCHEDULER_KINDS | MEMORY_KINDS))
            return (struct row_key){group, ROW_THREAD, activity->tid, 0};
        return (struct row_key){group, ROW_THREAD_KIND + activity->kind, activity->tid, 0};
    }
}

static void name_row(const struct row_key *key, const char *comm, error_text *name)
{
    static const char *const labels[] = {
        [ROW_LOSSES] = "losses and exits",
        [ROW_PROFILER] = "profiler",
        [ROW_COLLECTIVES] = "collectives",
        [ROW_STREAM] = "stream",
        [ROW_STREAM_MARKERS] = "markers of stream",
        [ROW_CORE] = "core",
        [ROW_OTHER_WAKERS] = "wake-ups by other processes",
        [ROW_SUMS] = "short stalls, summed",
        [ROW_WAKES] = "wake-ups",
    };

    if (key->type == ROW_THREAD)
        error_format(name, comm && *comm ? "thread %u %.64s" : "thread %u", key->first, comm);
    else if (key->type > ROW_THREAD)
        error_format(name, "thread %u: %s", key->first,
                     key->type < ROW_THREAD_KIND ? labels[key->type]
                                                 : kind_name(key->type - ROW_THREAD_KIND));
    else if (key->type >= ROW_STREAM && key->type <= ROW_CORE)
        error_format(name, "device %u %s %u", key->first, labels[key->type], key->second);
    else
        error_format(name, "%s", labels[key->type]);
}

static struct row *get_row(struct rows *rows, const struct row_key *key, bool has_steps)
{
    static const enum section sections[] = {
        [ROW_LOSSES] = SECTION_LOSSES,  [ROW_COLLECTIVES] = SECTION_COLLECTIVES,
        [ROW_STREAM] = SECTION_STREAMS, [ROW_STREAM_MARKERS] = SECTION_STREAMS,
        [ROW_CORE] = SECTION_CORES,     [ROW_OTHER_WAKERS] = SECTION_THREADS,
        [ROW_THREAD] = SECTION_THREADS, [ROW_PROFILER] = SECTION_LOSSES,
    };
    struct row *row = table_get(&rows->by_key, key, sizeof(*key), sizeof(*row), SIZE_MAX);
    uint32_t sort_index = (uint32_t)(table_count(&rows->by_key) * INDEXES_PER_THREAD);

    if (!row || row->prototype.group)
        return row;
    row->prototype.group = key->group;
    row->prototype.section = sections[MIN(key->type, ROW_THREAD)];
    if (key->type == ROW_THREAD && (has_steps || key->first == rows->trainers[key->group - 1].pid))
        row->prototype.section = SECTION_TRAINING;
    if (row->prototype.section == SECTION_STREAMS || row->prototype.section == SECTION_CORES)
        sort_index = key->first << 18 | key->second << 1 | (key->type == ROW_STREAM_MARKERS);
    row->prototype.sort_index =
        row->prototype.section * INDEXES_PER_SECTION + sort_index % INDEXES_PER_SECTION;
    return row;
}

/* A thread's other rows sort after its ROW_THREAD row, which is created even if it stays empty. */
static struct row *row_of(struct rows *rows, const struct row_key *key, bool has_steps)
{
    const struct row_key thread_key = {key->group, ROW_THREAD, key->first, 0};

    if (key->type <= ROW_THREAD)
        return get_row(rows, key, has_steps);
    struct row *thread = get_row(rows, &thread_key, false);
    struct row *row = thread ? get_row(rows, key, false) : NULL;
    if (row) {
        row->prototype = thread->prototype;
        row->prototype.sort_index += key->type - ROW_THREAD;
    }
    return row;
}

/* Adds the lane if `index` is one past the last. */
static struct lane_state *lane_at(struct rows *rows, struct row *row, size_t index,
                                  const char *comm)
{
    const struct row_key *key = table_key(row);
    error_text name, repaired;

    if (index < BUFFER_COUNT(&row->lanes, struct lane_state))
        return (struct lane_state *)row->lanes.data + index;
    struct lane_state *state = buffer_grow(&row->lanes, sizeof(*state));
    if (!state)
        return NULL;
    *state = (struct lane_state){.lane = row->prototype};
    state->lane.number = rows_next_lane_number(rows);
    if (key->type == ROW_THREAD && row->prototype.section == SECTION_TRAINING &&
        rows->group_with_main != key->group) {
        rows->group_with_main = key->group;
        state->lane.is_main = true;
    }
    name_row(key, comm, &name);
    rows->on_lane(rows->context, &state->lane,
                  text_repair(repaired.text, sizeof(repaired.text), name.text));
    return state;
}

/* Whether the record nests in the lane's open spans. First pops the spans that have ended. */
static bool can_nest(struct lane_state *state, const activity_t *activity)
{
    const int64_t *ends = state->ends.data;
    size_t depth = BUFFER_COUNT(&state->ends, int64_t);

    while (depth && ends[depth - 1] <= activity->start_ns)
        depth--;
    state->ends.size = depth * sizeof(*ends);
    return !depth || (activity->end_ns <= ends[depth - 1] && depth < MAX_DEPTH);
}

int rows_find_lane(struct rows *rows, uint32_t group, const activity_t *activity, struct lane *lane)
{
    const struct row_key key = key_of(group, activity);
    struct row *row = row_of(rows, &key, activity_is_step(activity));

    for (size_t index = 0; index < MAX_LANES; index++) {
        struct lane_state *state = row ? lane_at(rows, row, index, activity->comm) : NULL;

        if (!state)
            return -ENOMEM;
        *lane = state->lane;
        if (can_nest(state, activity))
            return buffer_append(&state->ends, &activity->end_ns, sizeof(int64_t)) ? 0 : -ENOMEM;
    }
    return 1;
}

int rows_find_waker_lane(struct rows *rows, uint32_t group, const activity_t *woken,
                         struct lane *lane)
{
    struct row_key key = {group, ROW_THREAD, woken->waker_tid, 0};

    if (woken->waker_pid == rows->trainers[group - 1].pid ||
        table_find(&rows->by_key, &key, sizeof(key)))
        key.type = ROW_WAKES;
    else
        key = (struct row_key){group, ROW_OTHER_WAKERS, 0, 0};
    struct row *row = row_of(rows, &key, false);
    const struct lane_state *state = row ? lane_at(rows, row, 0, NULL) : NULL;
    if (!state)
        return -ENOMEM;
    *lane = state->lane;
    return 0;
}

void rows_free(struct rows *rows)
{
    if (!rows)
        return;
    TABLE_EACH(row, row, &rows->by_key) {
        BUFFER_EACH(struct lane_state, state, &row->lanes)
            buffer_free(&state->ends);
        buffer_free(&row->lanes);
    }
    table_clear(&rows->by_key);
    free(rows);
}
