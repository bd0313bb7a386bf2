/* Writes decoded device activities into the ring. */
#include "ipc/agent/devices/activity.h"

#include "ipc/agent/agent.h"

void device_count_lost(uint64_t records)
{
    if (agent_is_recording())
        __atomic_fetch_add(&writer->ring->lost_at_source, records, __ATOMIC_RELAXED);
}

void device_put_activity(const struct rankscope_activity *activity)
{
    const char *texts[RING_ACTIVITY_TEXTS] = {
        activity->name,      activity->type,      activity->layer,    activity->domain,
        activity->data_type, activity->comm_name, activity->alg_type,
    };
    const struct ring_activity numbers = {
        .type = RING_ACTIVITY,
        .kind = (uint8_t)activity->kind,
        .on_device = activity->source_kind == RANKSCOPE_DEVICE,
        .unfinished = activity->unfinished,
        .tid = activity->tid,
        .device_id = activity->device_id,
        .stream_id = activity->stream_id,
        .task_id = activity->task_id,
        .start_ns = activity->start_ns,
        .end_ns = activity->end_ns,
        .correlation_id = activity->correlation_id,
        .id = activity->id,
        .count = activity->count,
        .seq = activity->seq,
    };
    char record[RING_ACTIVITY_BYTES], *end = mempcpy(record, &numbers, sizeof(numbers));

    if (activity->kind < RANKSCOPE_API || activity->kind > RANKSCOPE_MARKER) {
        device_count_lost(1);
        return;
    }
    if (!agent_is_recording())
        return;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        end = ring_put_text(end, texts[i], i ? RING_NAME_BYTES : RING_LINE_BYTES);
    ring_put(record, (size_t)(end - record), 1);
}
