/* Takes from a finished activity only the fields of its kind. */
#include "plugin/sources/ring_activity.h"

#include "decoders/ascend/clock.h"

bool ring_activity_read(const struct ring_activity *given, size_t size, activity_t *out)
{
    const char *at = (const char *)(given + 1), *end = (const char *)given + size;
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    activity_t activity = {.unix_time = true};
    const char *texts[RING_ACTIVITY_TEXTS];
    bool on_host = false;

    if (size < sizeof(*given) || size > RING_ACTIVITY_BYTES || given->start_ns <= 0 ||
        !span_is_plausible(given->start_ns, given->end_ns) ||
        given->end_ns > now_ns + 3600 * SECOND_NS)
        return false;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        texts[i] = ring_next_text(&at, end);
    activity.kind = given->kind;
    activity.name = texts[0];
    activity.start_ns = given->start_ns;
    activity.end_ns = given->end_ns;
    activity.unfinished = given->unfinished;
    activity.correlation_id = given->correlation_id;
    switch (given->kind) {
    case RANKSCOPE_API:
        activity.layer = texts[2];
        on_host = true;
        break;
    case RANKSCOPE_KERNEL:
        activity.type = texts[1];
        activity.task_id = given->task_id;
        break;
    case RANKSCOPE_COMMUNICATION:
        activity.data_type = texts[4];
        activity.comm_name = texts[5];
        activity.alg_type = texts[6];
        activity.count = given->count;
        activity.seq = given->seq;
        break;
    case RANKSCOPE_MARKER:
        activity.domain = strcmp(texts[3], DOMAIN_STEP) != 0 ? texts[3] : "user." DOMAIN_STEP;
        activity.id = given->id;
        on_host = !given->on_device;
        activity.source_kind = on_host ? RANKSCOPE_HOST : RANKSCOPE_DEVICE;
        break;
    default:
        return false;
    }
    if (on_host) {
        activity.tid = given->tid;
    } else {
        activity.device_id = given->device_id;
        activity.stream_id = given->stream_id;
    }
    *out = activity;
    return true;
}
