/* Names each device span from the host's reports, and emits its record. Terms: decoder.h. */
#include "decoders/ascend/device_records.h"

/* How many of a launch's operators are searched for the operator with the launch's name. */
#define MAX_OPS_OF_LAUNCH 8
/* The stream id of a trackless task on a v6 chip (15 or 16), as in the vendor's tools. */
#define NO_STREAM UINT16_MAX
#define DOMAIN_PHASE "phase"
#define DOMAIN_KEYPOINT "keypoint"

static bool is_task(const struct event_key *key)
{
    return key->subject == SUBJECT_TASK || key->subject == SUBJECT_TIMELINE_TASK;
}

static bool is_marker_tag(unsigned tag)
{
    return tag == TAG_MARK || tag == TAG_RANGE;
}

static const char *op_type_of(struct host_reports *host, const struct track *track)
{
    const struct call *launch = &track->call;

    for (size_t set = 0; launch->is_launch && set < COUNT_OF(host->ops); set++) {
        if (!host->ops[set].count)
            continue;
        struct report_range ops =
            report_index_find(&host->ops[set], track->tid, launch->begin_ns, launch->end_ns);
        size_t chosen = 0;
        for (size_t i = MIN(ops.count, MAX_OPS_OF_LAUNCH); i--;)
            if (ops.first[i].op.name_hash == launch->op_hash)
                chosen = i;
        if (ops.count)
            return dictionary_by_hash(&host->dictionary, ops.first[chosen].op.type_hash);
    }
    return NULL;
}

/* Only the track's task type tells whether a task is a kernel. The device's own type does not. */
static void name_by_track(struct host_reports *host, const struct track *track, activity_t *task)
{
    const struct cached_type *type = host_reports_type(host, LEVEL_RUNTIME, track->type);

    if (type->name)
        task->name = task->type = type->name;
    task->correlation_id = track->call.correlation_id;
    if (track->kernel_hash)
        task->kernel_name = dictionary_by_hash(&host->dictionary, track->kernel_hash);
    if (!type->is_kernel || track->call.is_collective)
        return;
    uint64_t op_hash = track->call.op_hash;
    const char *op = op_hash ? dictionary_by_hash(&host->dictionary, op_hash) : NULL;
    if (!op)
        op = task->kernel_name;
    task->kind = RANKSCOPE_KERNEL;
    task->name = op ? op : task->type;
    task->op_type = op_type_of(host, track);
}

/* Whether the task has a track. On a v6 chip this also sets the task's stream. */
static bool find_track(struct host_reports *host, const struct device_span *span, bool consume,
                       activity_t *task, struct track *track)
{
    struct task_key key = {span->key.device_id, span->key.stream_id, span->key.task_id};

    if (key.stream_id == UNKNOWN_STREAM) {
        task->stream_id = NO_STREAM;
        if (!track_matcher_find_v6_key(&host->tracks, &key))
            return false;
        task->stream_id = key.stream_id;
    }
    return track_matcher_find(&host->tracks, &key, span->start_ns, consume, track);
}

static void name_task(struct host_reports *host, const struct device_span *span, bool is_preview,
                      activity_t *task)
{
    struct track track;

    task->type = span->label;
    if (find_track(host, span, !span->unfinished && !is_preview, task, &track)) {
        name_by_track(host, &track, task);
        if (track.call.is_collective && !is_preview)
            collectives_add_task(&host->collectives, &track, task);
        return;
    }
    const char *op = dictionary_by_task(&host->dictionary, span->key.task_id);
    if (op)
        task->name = op;
    /* Unlike a task log, a timeline has the host's task type, which identifies kernels. */
    bool is_timeline = span->key.subject == SUBJECT_TIMELINE_TASK;
    if (op || (is_timeline && !strncmp(span->label, "KERNEL", strlen("KERNEL"))))
        task->kind = RANKSCOPE_KERNEL;
}

/* Sets every field that a task or a block may have. */
static void fill_task(activity_t *task, const struct device_span *span)
{
    bool is_block = span->key.subject == SUBJECT_BLOCK;

    task->kind = is_block ? RANKSCOPE_DEVICE_BLOCK : RANKSCOPE_DEVICE_TASK;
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

static inline void emit_task(struct device_records *records, const struct device_span *span,
                             bool is_preview, const struct output *output)
{
    const struct event_key *key = &span->key;

    /* Where a chip has both, the timeline repeats the task log. */
    if (key->subject == SUBJECT_TIMELINE_TASK && records->devices[key->device_id].has_task_log)
        return;
    fill_task(&records->task, span);
    if (is_task(key))
        name_task(records->host, span, is_preview, &records->task);
    output_record(output, &records->task);
}

static void emit_marker(const struct output *output, const struct device_span *span,
                        const char *domain, const char *name)
{
    activity_t activity = {
        .kind = RANKSCOPE_MARKER,
        .source_kind = RANKSCOPE_DEVICE,
        .unfinished = span->unfinished,
        .start_ns = span->start_ns,
        .end_ns = span->end_ns,
        .name = name,
        .domain = domain,
        .id = span->key.keypoint.index_id,
        .device_id = span->key.device_id,
        .stream_id = span->stream_id,
    };

    output_record(output, &activity);
}

/*
 * Model iterations count as steps on a device that reports no training steps. Several models may
 * run, but steps must not overlap, nor alternate between the numberings of two models.
 */
static bool is_step(const struct device_state *device, const struct device_span *span)
{
    const struct device_span *last = &device->step;

    if (span->key.task_id != TAG_ITERATION || device->has_training_steps)
        return span->key.task_id == TAG_STEP;
    if (!device->has_step)
        return true;
    if (span->start_ns < last->end_ns)
        return false;
    return span->key.keypoint.model_id == last->key.keypoint.model_id ||
           span->key.keypoint.index_id > last->key.keypoint.index_id;
}

static bool follows_forward(const struct device_state *device, const struct device_span *span)
{
    const struct device_span *forward = &device->forward;

    return device->has_forward && span->end_ns >= forward->start_ns &&
           span->key.keypoint.model_id == forward->key.keypoint.model_id &&
           span->key.keypoint.index_id == forward->key.keypoint.index_id;
}

/* Emits a forward start with no backward end as an instant: it is an evaluation, not a hang. */
static void emit_lone_forward(struct device_state *device, const struct output *output)
{
    if (device->has_forward)
        emit_marker(output, &device->forward, DOMAIN_KEYPOINT, device->forward.label);
    device->has_forward = false;
}

static void emit_keypoint(struct device_state *device, const struct device_span *span,
                          const struct output *output)
{
    unsigned tag = span->key.task_id;
    bool is_phase = tag >= TAG_ALL_REDUCE && tag < TAG_STEP;

    if (tag == TAG_FORWARD_START) {
        emit_lone_forward(device, output);
        device->forward = *span;
        device->has_forward = true;
    } else if (tag == TAG_BACKWARD_END && follows_forward(device, span)) {
        device->forward.end_ns = span->end_ns;
        device->has_forward = false;
        emit_marker(output, &device->forward, DOMAIN_PHASE, "forward-backward");
    } else if (is_step(device, span)) {
        if (!span->unfinished) {
            device->step = *span;
            device->has_step = true;
        }
        emit_marker(output, span, DOMAIN_STEP, DOMAIN_STEP);
    } else {
        emit_marker(output, span, is_phase ? DOMAIN_PHASE : DOMAIN_KEYPOINT, span->label);
    }
}

void device_records_emit(struct device_records *records, const struct device_span *span,
                         const struct output *output)
{
    if (span->key.subject != SUBJECT_KEYPOINT)
        emit_task(records, span, false, output);
    else if (is_marker_tag(span->key.task_id))
        markers_add_keypoint(&records->host->markers, span);
    else
        emit_keypoint(&records->devices[span->key.device_id], span, output);
}

void device_records_preview(struct device_records *records, const struct device_span *span,
                            const struct output *output)
{
    if (span->key.subject != SUBJECT_KEYPOINT)
        emit_task(records, span, true, output);
}

bool device_records_is_ready(struct device_records *records, const struct device_span *span)
{
    struct track track;

    if (span->key.subject == SUBJECT_KEYPOINT)
        return !is_marker_tag(span->key.task_id);
    /* Without the host's clock there are no reports to wait for. */
    if (!is_task(&span->key) || !records->host->clock->frequency_hz)
        return true;
    bool has_track = find_track(records->host, span, false, &records->task, &track);
    /* Wait for the call too: only that says whether the task is part of a collective. */
    return has_track && track.call.correlation_id;
}

void device_records_finish(struct device_records *records)
{
    for (size_t i = 0; i < COUNT_OF(records->devices); i++)
        emit_lone_forward(&records->devices[i], &records->host->output);
}
