/* Makes task, kernel, block, step and phase records of device spans, named from host reports. */
#pragma once

#include "decoders/ascend/host_reports.h"

/* Set `host`, and zero the rest. */
struct device_records {
    struct host_reports *host;
    struct device_state {
        bool has_task_log, has_training_steps, has_step, has_forward;
        struct device_span step;    /* the latest finished step */
        struct device_span forward; /* a forward start that waits for its backward end */
    } devices[RANKSCOPE_MAX_DEVICES];
    activity_t task; /* reused, because zeroing a record costs more than filling it */
};

/* Call the next two as events and spans arrive: what they note changes how held spans are read. */
static inline void device_records_note_event(struct device_records *records,
                                             const struct event_key *key)
{
    if (key->subject == SUBJECT_KEYPOINT && key->task_id == TAG_STEP)
        records->devices[key->device_id].has_training_steps = true;
}

static inline void device_records_note_span(struct device_records *records,
                                            const struct event_key *key)
{
    records->devices[key->device_id].has_task_log |= key->subject == SUBJECT_TASK;
}

/* Emits a span's record. An unfinished span does not use up its track, so may be passed again. */
void device_records_emit(struct device_records *records, const struct device_span *span,
                         const struct output *output);
/* Emits a task with the names known so far, without using its track up or updating a collective. */
void device_records_preview(struct device_records *records, const struct device_span *span,
                            const struct output *output);
/* Whether the host's reports about the span have arrived. */
bool device_records_is_ready(struct device_records *records, const struct device_span *span);
/* Emits each forward start that still waits for its backward end. */
void device_records_finish(struct device_records *records);
