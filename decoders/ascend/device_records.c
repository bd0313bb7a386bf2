/* Names device tasks, tells kernels from other work, and links them to their calls. */
#include "decoders/ascend/device_records.h"

/* How many of a launch's operators are searched for the one that it is named after. */
#define MAX_OPS_OF_LAUNCH 8
/* For a task of a v6 chip that has no track; the vendor's tools say the same. */
#define NO_STREAM UINT16_MAX

static const char *op_type_of(struct host_reports *host, const struct track *track)
{
    const struct call *launch = &track->call;

    for (size_t set = 0; launch->is_launch && set < COUNT_OF(host->ops); set++) {
        struct note_range ops;
        size_t chosen = 0;

        if (!host->ops[set].count)
            continue;
        ops = notes_between(&host->ops[set], track->tid, launch->begin_ns, launch->end_ns);
        for (size_t i = MIN(ops.count, MAX_OPS_OF_LAUNCH); i--;)
            if (ops.first[i].op.name_hash == launch->op_hash)
                chosen = i;
        if (ops.count)
            return names_by_hash(&host->names, ops.first[chosen].op.type_hash);
    }
    return NULL;
}

/* The device's own type does not say what is a kernel: only the host's does. */
static void name_by_track(struct host_reports *host, const struct track *track, activity_t *task)
{
    const struct known_type *type = host_type(host, LEVEL_RUNTIME, track->type);
    const char *op;

    if (type->name)
        task->name = task->type = type->name;
    task->correlation_id = track->call.correlation_id;
    if (track->kernel_hash)
        task->kernel_name = names_by_hash(&host->names, track->kernel_hash);
    if (type->is_kernel && !track->call.is_collective) {
        op = track->call.op_hash ? names_by_hash(&host->names, track->call.op_hash) : NULL;
        task->kind = RANKSCOPE_KERNEL;
        task->name = op ? op : task->kernel_name ? task->kernel_name : task->type;
        task->op_type = op_type_of(host, track);
    }
}

static bool find_track(struct host_reports *host, const struct device_span *span, activity_t *task,
                       struct track *track)
{
    struct task_key key = {.device_id = span->key.device_id,
                           .stream_id = span->key.stream_id,
                           .task_id = span->key.task_id};

    if (key.stream_id == UNKNOWN_STREAM) {
        task->stream_id = NO_STREAM;
        if (!task_streams_find(&host->task_streams, key.device_id, key.task_id, &key))
            return false;
        task->stream_id = key.stream_id;
    }
    return span->unfinished ? launches_peek(&host->launches, &key, span->start_ns, track)
                            : launches_take(&host->launches, &key, span->start_ns, track);
}

static void name_task(struct host_reports *host, const struct device_span *span, bool is_preview,
                      activity_t *task)
{
    struct track track;
    const char *op;

    task->type = span->label;
    if (find_track(host, span, task, &track)) {
        name_by_track(host, &track, task);
        if (track.call.is_collective && !is_preview)
            collectives_take_task(&host->collectives, &track, task);
        return;
    }
    op = names_by_task(&host->names, span->key.task_id);
    if (op)
        task->name = op;
    /* A timeline has the host's type. */
    if (op || (span->key.subject == SUBJECT_TIMELINE_TASK &&
               !strncmp(span->label, "KERNEL", strlen("KERNEL"))))
        task->kind = RANKSCOPE_KERNEL;
}

/* Sets every field that a task or a block may have. */
static void fill_task(activity_t *task, const struct device_span *span)
{
    bool is_block = span->key.subject == SUBJECT_BLOCK;

    task->kind = is_block ? RANKSCOPE_DEVICE_BLOCK : RANKSCOPE_DEVICE_TASK;
    task->unix_time = true;
    task->unfinished = span->unfinished;
    task->start_ns = span->start_ns;
    task->end_ns = span->end_ns;
    task->core_start_ns = span->core_start_ns;
    task->core_end_ns = span->core_end_ns;
    task->device_id = span->key.device_id;
    task->stream_id = span->stream_id;
    task->task_id = span->key.task_id;
    task->name = span->label;
    task->type = span->key.subject == SUBJECT_SUBTASK ? "FFTS_SUBTASK" : NULL;
    task->kernel_name = task->op_type = NULL;
    task->correlation_id = 0;
    task->core_id = is_block ? (uint32_t)span->key.block.core_id : 0;
    task->block_id = is_block ? (uint32_t)span->key.block.block_id : 0;
    task->warn_status = is_block ? span->warn_status : 0;
}

static inline bool make_task(struct join *join, const struct device_span *span, bool is_preview)
{
    const struct event_key *key = &span->key;

    /* Where a chip has both, the timeline repeats the task log. */
    if (key->subject == SUBJECT_TIMELINE_TASK && join->has_task_log[key->device_id])
        return false;
    fill_task(&join->task, span);
    if (key->subject == SUBJECT_TASK || key->subject == SUBJECT_TIMELINE_TASK)
        name_task(join->host, span, is_preview, &join->task);
    return true;
}

void join_span(struct join *join, const struct device_span *span, const struct output *output)
{
    const struct event_key *key = &span->key;

    if (key->subject == SUBJECT_KEYPOINT) {
        if (key->task_id == TAG_MARK || key->task_id == TAG_RANGE)
            markers_take_keypoint(&join->host->markers, span);
        else
            keypoints_take(&join->keypoints[key->device_id], span, output);
        return;
    }
    if (make_task(join, span, false))
        output_record(output, &join->task);
}

void join_preview(struct join *join, const struct device_span *span, const struct output *output)
{
    struct device_span peek = *span;

    peek.unfinished = true;
    if (span->key.subject == SUBJECT_KEYPOINT || !make_task(join, &peek, true))
        return;
    join->task.unfinished = span->unfinished;
    output_record(output, &join->task);
}

bool join_is_ready(struct join *join, const struct device_span *span)
{
    struct host_reports *host = join->host;
    struct device_span peek = *span;
    struct track track;

    if (span->key.subject == SUBJECT_KEYPOINT)
        return span->key.task_id != TAG_MARK && span->key.task_id != TAG_RANGE;
    /* Without the host's clock there are no reports to wait for. */
    if ((span->key.subject != SUBJECT_TASK && span->key.subject != SUBJECT_TIMELINE_TASK) ||
        !host->clock.frequency_hz)
        return true;
    peek.unfinished = true;
    if (!find_track(host, &peek, &join->task, &track))
        return false;
    /* Any task may be a collective's, which only its call says. */
    return track.call.correlation_id;
}

void join_finish(struct join *join)
{
    for (size_t i = 0; i < COUNT_OF(join->keypoints); i++)
        keypoints_finish(&join->keypoints[i], &join->host->output);
    host_finish(join->host);
}
