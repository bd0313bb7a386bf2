/* Chooses each record's row, and the lane inside it. */
#include "plugin/sinks/rows.h"

#include "proto/util/text.h"

/* These bound the time for each record, and the depth that a viewer must draw. */
#define MAX_LANES 256
#define MAX_DEPTH 128

/* A kind that this file does not know gets a row of its own: ROW_THREAD_KIND + the kind. */
enum row_type {
    ROW_LOSSES,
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

#define PLACES_A_THREAD (ROW_THREAD_KIND + KIND_COUNT)
#define PLACES_A_SECTION 100000000

struct row_key {
    uint32_t group, type, first, second;
};

struct stack {
    struct lane lane;
    struct buffer ends; /* of int64_t: of the spans that are open, outermost first */
};

struct row {
    struct entry entry;
    struct lane model; /* of its lanes */
    struct buffer stacks;
};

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
    switch (activity->kind) {
    case RANKSCOPE_GAP:
    case RANKSCOPE_EXIT:
        return (struct row_key){group, ROW_LOSSES, 0, 0};
    case RANKSCOPE_DEVICE_BLOCK:
        return (struct row_key){group, ROW_CORE, activity->device_id, activity->core_id};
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
        [ROW_COLLECTIVES] = "collectives",
        [ROW_STREAM] = "stream",
        [ROW_STREAM_MARKERS] = "markers of stream",
        [ROW_CORE] = "core",
        [ROW_OTHER_WAKERS] = "wake-ups by other processes",
        [ROW_SUMS] = "short stalls, summed",
        [ROW_WAKES] = "wake-ups",
    };

    if (key->type == ROW_THREAD)
        error_format(name, "thread %u%s%.64s", key->first, comm && *comm ? " " : "",
                     comm ? comm : "");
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
        [ROW_THREAD] = SECTION_THREADS,
    };
    struct row *row = table_get(&rows->by_key, key, sizeof(*key), sizeof(*row), SIZE_MAX);
    uint32_t place = (uint32_t)(table_count(&rows->by_key) * PLACES_A_THREAD);

    if (!row || row->model.group)
        return row;
    row->model.group = key->group;
    row->model.section = sections[MIN(key->type, ROW_THREAD)];
    if (key->type == ROW_THREAD && (has_steps || key->first == rows->trainers[key->group - 1].pid))
        row->model.section = SECTION_TRAINING;
    if (row->model.section == SECTION_STREAMS || row->model.section == SECTION_CORES)
        place = key->first << 18 | key->second << 1 | (key->type == ROW_STREAM_MARKERS);
    row->model.place = row->model.section * PLACES_A_SECTION + place % PLACES_A_SECTION;
    return row;
}

/* A thread's further rows follow its first, whether or not that one ever holds a span. */
static struct row *row_of(struct rows *rows, const struct row_key *key, bool has_steps)
{
    const struct row_key thread_key = {key->group, ROW_THREAD, key->first, 0};
    struct row *row, *thread;

    if (key->type <= ROW_THREAD)
        return get_row(rows, key, has_steps);
    thread = get_row(rows, &thread_key, false);
    row = thread ? get_row(rows, key, false) : NULL;
    if (row) {
        row->model = thread->model;
        row->model.place += key->type - ROW_THREAD;
    }
    return row;
}

/* `index` is at most the number of lanes so far. */
static struct stack *stack_at(struct rows *rows, struct row *row, size_t index, const char *comm)
{
    const struct row_key *key = table_key(row);
    error_text name, whole;
    struct stack *stack;

    if (index < BUFFER_COUNT(&row->stacks, struct stack))
        return (struct stack *)row->stacks.data + index;
    stack = buffer_grow(&row->stacks, sizeof(*stack));
    if (!stack)
        return NULL;
    *stack = (struct stack){.lane = row->model};
    stack->lane.number = ++rows->lane_count;
    if (key->type == ROW_THREAD && row->model.section == SECTION_TRAINING &&
        rows->led_group != key->group) {
        rows->led_group = key->group;
        stack->lane.leads = true;
    }
    name_row(key, comm, &name);
    rows->on_lane(rows->context, &stack->lane,
                  text_repair(whole.text, sizeof(whole.text), name.text));
    return stack;
}

static bool ok(struct stack *stack, const activity_t *activity)
{
    const int64_t *ends = stack->ends.data;
    size_t depth = BUFFER_COUNT(&stack->ends, int64_t);

    while (depth && ends[depth - 1] <= activity->start_ns)
        depth--;
    stack->ends.size = depth * sizeof(*ends);
    return !depth || (activity->end_ns <= ends[depth - 1] && depth < MAX_DEPTH);
}

int rows_place(struct rows *rows, uint32_t group, const activity_t *activity, struct lane *lane)
{
    const struct row_key key = key_of(group, activity);
    struct row *row = row_of(rows, &key, activity_is_step(activity));

    for (size_t index = 0; index < MAX_LANES; index++) {
        struct stack *stack = row ? stack_at(rows, row, index, activity->comm) : NULL;

        if (!stack)
            return -ENOMEM;
        *lane = stack->lane;
        if (ok(stack, activity))
            return buffer_append(&stack->ends, &activity->end_ns, sizeof(int64_t)) ? 0 : -ENOMEM;
    }
    return 1;
}

int rows_place_waker(struct rows *rows, uint32_t group, const activity_t *woken, struct lane *lane)
{
    struct row_key key = {group, ROW_THREAD, woken->waker_tid, 0};
    const struct stack *stack;
    struct row *row;

    if (woken->waker_pid == rows->trainers[group - 1].pid ||
        table_find(&rows->by_key, &key, sizeof(key)))
        key.type = ROW_WAKES;
    else
        key = (struct row_key){group, ROW_OTHER_WAKERS, 0, 0};
    row = row_of(rows, &key, false);
    stack = row ? stack_at(rows, row, 0, NULL) : NULL;
    if (!stack)
        return -ENOMEM;
    *lane = stack->lane;
    return 0;
}

void rows_free(struct rows *rows)
{
    TABLE_EACH(row, row, &rows->by_key) {
        for (size_t i = 0; i < BUFFER_COUNT(&row->stacks, struct stack); i++)
            buffer_free(&((struct stack *)row->stacks.data)[i].ends);
        buffer_free(&row->stacks);
    }
    table_clear(&rows->by_key);
}
