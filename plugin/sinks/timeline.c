/* Turns records into slices, with arrows from calls to device kernels and for wake-ups. */
#include "plugin/sinks/timeline.h"

#include "proto/util/table.h"
#include "proto/util/text.h"

#include <inttypes.h>

/* How many API calls are remembered. A device kernel whose call is older gets no arrow. */
#define MAX_CALLS 65536
/* Notes belong to no trainer, so they have their own group, which the first note creates. */
#define NOTES_GROUP 0

struct timeline {
    const struct sink_setup *setup;
    const struct timeline_ops *ops;
    void *context;
    struct rows *rows;
    struct table groups; /* by process */
    struct table calls;  /* the current trainer's latest API calls, by correlation id */
    uint32_t group;      /* the current trainer's group */
    uint64_t arrow_count;
    struct lane notes;
};

struct group {
    struct entry entry;
    uint32_t number;
};

struct call {
    struct entry entry;
    struct arrow_start start; /* its arrow is 0 once a device task has used it */
};

/* Text that was cut to fit may end inside a character. */
static const char *repaired(error_text *text)
{
    const error_text raw = *text;

    return text_repair(text->text, sizeof(text->text), raw.text);
}

/* Tells a process from those on other hosts, and from one that had its pid in another attempt. */
static size_t process_key(const struct rankscope_trainer *trainer, uint32_t pid, error_text *key)
{
    error_format(key, "%u %u %s %s", pid, trainer->attempt, trainer->host, trainer->job);
    return strlen(key->text);
}

static bool draw_groups(struct timeline *timeline)
{
    const struct sink_setup *setup = timeline->setup;
    uint32_t last_rank = 0;

    /* Perfetto sorts groups by name, so ranks are padded to one width. */
    for (size_t i = 0; i < setup->trainer_count; i++)
        last_rank = MAX(last_rank, setup->trainers[i].rank);
    int digits = snprintf(NULL, 0, "%u", last_rank);
    for (uint32_t i = 0; i < setup->trainer_count; i++) {
        const struct rankscope_trainer *trainer = &setup->trainers[i];
        error_text text;
        size_t size = process_key(trainer, trainer->pid, &text);
        struct group *group =
            table_get(&timeline->groups, text.text, size, sizeof(*group), SIZE_MAX);

        if (!group)
            return false;
        group->number = i + 1;
        error_format(&text, "rank %0*u of %s, attempt %u (%s, pid %u)", digits, trainer->rank,
                     trainer->job, trainer->attempt, trainer->host, trainer->pid);
        timeline->ops->group(timeline->context, i + 1, repaired(&text));
    }
    return true;
}

int timeline_open(const struct sink_setup *setup, const struct timeline_ops *ops, void *context,
                  void **sink)
{
    struct timeline *timeline = malloc(sizeof(*timeline));

    if (!timeline) {
        ops->close(context);
        return -ENOMEM;
    }
    *timeline = (struct timeline){setup, ops, context,
                                  .rows = rows_new(setup->trainers, ops->lane, context)};
    *sink = timeline;
    if (timeline->rows && draw_groups(timeline))
        return 0;
    timeline_close(timeline);
    return -ENOMEM;
}

int timeline_close(void *sink)
{
    struct timeline *timeline = sink;
    int result = timeline->ops->close(timeline->context);

    rows_free(timeline->rows);
    table_clear(&timeline->groups);
    table_clear(&timeline->calls);
    free(timeline);
    return result;
}

static const char *title_of(const activity_t *activity, error_text *storage)
{
    if (activity_is_step(activity))
        error_format(storage, "step %" PRIu64, activity->id);
    else if (activity->kind == RANKSCOPE_OFF_CPU)
        error_format(storage, "OffCpu: %s", thread_state_name(activity->state));
    else if (activity->kind == RANKSCOPE_SUM)
        error_format(storage, "Sum of %s", kind_name(activity->of));
    else if (activity->kind == RANKSCOPE_GAP)
        error_format(storage, "Gap: %" PRIu64 " lost (%s)", activity->lost, activity->source);
    else if (activity->kind == RANKSCOPE_GROUP)
        error_format(storage, "Group %s", activity->comm_name);
    else
        return activity->name && *activity->name ? activity->name : kind_name(activity->kind);
    bool has_users_text = activity->kind == RANKSCOPE_GAP || activity->kind == RANKSCOPE_GROUP;
    return has_users_text ? repaired(storage) : storage->text;
}

static struct slice instant(const char *title, const char *category, struct lane lane,
                            int64_t at_ns)
{
    return (struct slice){
        .title = title, .category = category, .lane = lane, .start_ns = at_ns, .end_ns = at_ns};
}

static struct arrow_start begin_arrow(struct timeline *timeline, struct slice *from)
{
    from->arrow_out = ++timeline->arrow_count;
    return (struct arrow_start){from->arrow_out, from->lane, from->start_ns};
}

static int remember_call(struct timeline *timeline, struct slice *slice)
{
    const uint64_t *id = &slice->activity->correlation_id;
    struct call *call = table_find(&timeline->calls, id, sizeof(*id));

    if (call)
        table_remove(&timeline->calls, call);
    if (table_count(&timeline->calls) == MAX_CALLS)
        table_remove(&timeline->calls, table_oldest(&timeline->calls));
    call = table_add(&timeline->calls, id, sizeof(*id), sizeof(*call));
    if (!call)
        return -ENOMEM;
    call->start = begin_arrow(timeline, slice);
    return 0;
}

static void link_to_call(struct timeline *timeline, struct slice *slice)
{
    const uint64_t *id = &slice->activity->correlation_id;
    struct call *call = table_find(&timeline->calls, id, sizeof(*id));

    if (!call)
        return;
    slice->arrow_in = call->start;
    call->start.arrow = 0;
    /* A slice starts only one arrow, so each further arrow starts at an instant inside the call. */
    if (!slice->arrow_in.arrow) {
        struct slice again = instant("launches", "launch", call->start.lane, call->start.at_ns);

        slice->arrow_in = begin_arrow(timeline, &again);
        timeline->ops->slice(timeline->context, &again);
    }
}

static uint32_t group_of_waker(const struct timeline *timeline, uint32_t pid)
{
    const struct rankscope_trainer *trainer = &timeline->setup->trainers[timeline->group - 1];
    const struct group *group = NULL;
    error_text key;

    if (pid != trainer->pid)
        group = table_find(&timeline->groups, key.text, process_key(trainer, pid, &key));
    return group ? group->number : timeline->group;
}

/* Draws an arrow at the end of the sleep, before the thread's wait for a CPU quota or a CPU. */
static int draw_wake_up(struct timeline *timeline, const struct slice *sleep)
{
    const activity_t *woken = sleep->activity;
    uint64_t length_ns = (uint64_t)(sleep->end_ns - sleep->start_ns);
    uint64_t awake_ns = MIN(woken->run_delay_ns, length_ns) + MIN(woken->throttled_ns, length_ns);
    int64_t at_ns = sleep->end_ns - (int64_t)MIN(MAX(awake_ns, 1), length_ns);
    struct slice to = instant("woken", "wakeup", sleep->lane, at_ns), from = to;
    int result = rows_find_waker_lane(timeline->rows, group_of_waker(timeline, woken->waker_pid),
                                      woken, &from.lane);
    error_text title;

    if (result)
        return result;
    error_format(&title, "%s wakes %s", woken->waker_comm, woken->comm);
    from.title = repaired(&title);
    to.arrow_in = begin_arrow(timeline, &from);
    timeline->ops->slice(timeline->context, &from);
    timeline->ops->slice(timeline->context, &to);
    return 0;
}

static void draw_note(struct timeline *timeline, const char *text, int64_t at_ns)
{
    if (!timeline->notes.number) {
        timeline->notes =
            (struct lane){NOTES_GROUP, rows_next_lane_number(timeline->rows), .is_main = true};
        timeline->ops->group(timeline->context, NOTES_GROUP, "notes: what this trace lacks");
        timeline->ops->lane(timeline->context, &timeline->notes, "notes");
    }
    struct slice slice = instant(text, "Note", timeline->notes, at_ns);
    timeline->ops->slice(timeline->context, &slice);
}

int timeline_write(void *sink, const struct rankscope_trainer *trainer, const activity_t *activity)
{
    struct timeline *timeline = sink;
    uint32_t group = (uint32_t)(trainer - timeline->setup->trainers) + 1;
    struct slice slice = {
        .activity = activity, .rank = trainer->rank, .start_ns = activity->start_ns};
    int result = rows_find_lane(timeline->rows, group, activity, &slice.lane);
    error_text title;

    if (result < 0)
        return result;
    if (timeline->group != group)
        table_clear(&timeline->calls);
    timeline->group = group;
    slice.title = title_of(activity, &title);
    slice.category = kind_name(activity->kind);
    slice.is_collapsed = result;
    slice.end_ns = slice.is_collapsed ? activity->start_ns : activity->end_ns;
    if (activity->correlation_id && activity_is_on_stream(activity))
        link_to_call(timeline, &slice);
    else if (activity->correlation_id && remember_call(timeline, &slice))
        return -ENOMEM;
    timeline->ops->slice(timeline->context, &slice);
    /* A viewer may hide the group's rows, and the Gap would then look like a quiet time. */
    if (activity->kind == RANKSCOPE_GAP) {
        error_format(&title, "rank %u lost %" PRIu64 " record(s)", trainer->rank, activity->lost);
        draw_note(timeline, title.text, activity->start_ns);
    }
    return activity->waker_tid ? draw_wake_up(timeline, &slice) : 0;
}

int timeline_note(void *sink, const char *text)
{
    struct timeline *timeline = sink;

    draw_note(timeline, text, timeline->setup->start_ns);
    return 0;
}
