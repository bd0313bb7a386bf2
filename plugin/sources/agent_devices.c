/* Decodes the device records of an agent's ring: raw buffers, clocks, and finished activities. */
#include "decoders/ascend/clock.h"
#include "plugin/sources/private.h"

/* A device record that ended longer ago than this comes from a replay. */
#define MAX_LIVE_AGE_NS (5 * SECOND_NS)
#define MAX_DECODERS_PER_TENANT RANKSCOPE_MAX_DEVICES

/* `is_own`: the record is of the agent's own process, so its thread id is mapped to the host's. */
static void add_record(struct agent_source *source, activity_t activity, bool is_own)
{
    int64_t at_ns = activity.end_ns - source->unix_offset_ns;
    bool is_host_marker =
        activity.kind == RANKSCOPE_MARKER && activity.source_kind == RANKSCOPE_HOST;

    if (activity.kind == RANKSCOPE_GAP && !activity.end_ns) {
        activity.unix_time = false;
        activity.start_ns = activity.end_ns = source->fed_ns;
    }
    if (is_own && (activity.kind == RANKSCOPE_API || is_host_marker)) {
        activity.pid = (uint32_t)source->pid;
        activity.tid = agent_source_host_tid(source, activity.tid);
    }
    if (!activity.unfinished && activity.kind != RANKSCOPE_GAP)
        source->device_is_live = llabs(at_ns - source->fed_ns) <= MAX_LIVE_AGE_NS;
    if (at_ns > source->fed_ns || at_ns < source->fed_ns - MAX_LIVE_AGE_NS)
        at_ns = source->fed_ns;
    if (activity.kind == RANKSCOPE_KERNEL || activity.kind == RANKSCOPE_DEVICE_TASK)
        source->device_reached_ns = MAX(source->device_reached_ns, at_ns);
    trainer_add_at(source->owner->trainer, &activity, at_ns);
}

static void on_decoded(void *context, const activity_t *activity)
{
    struct agent_source *source = context;

    if (!source->is_repeating || activity->kind == RANKSCOPE_GAP)
        add_record(source, *activity, !source->reports_pid);
}

static void note_feeding(struct agent_source *source)
{
    if (source->fed_ns != source->drain_began_ns)
        source->unix_offset_ns = registry_clock_offset_ns(source->owner->trainer->registry);
    source->fed_ns = source->drain_began_ns;
}

/* NULL if the tenant has too many decoders, or memory ran out. */
static struct decoder *decoder_to_feed(struct agent_source *source)
{
    struct tenant_usage *tenant = source->tenant;

    if (!source->decoder && (tenant->is_trusted || tenant->decoders < MAX_DECODERS_PER_TENANT)) {
        source->decoder = decoder_new(on_decoded, source);
        tenant->decoders += !!source->decoder;
    }
    note_feeding(source);
    return source->decoder;
}

static int feed_report(struct agent_source *source, uint32_t channel, const void *data, size_t size)
{
    if (channel < RANKSCOPE_CHANNEL_API || !decoder_to_feed(source))
        return -EINVAL;
    if (decoder_feed(source->decoder, channel, 0, data, size))
        return -EINVAL;
    /* Without a break, the decoder would hold the last record back until it saw the next. */
    return decoder_break(source->decoder, channel, 0, false);
}

int agent_devices_read_raw(struct agent_source *source, const struct ring_raw *raw, size_t size)
{
    if (size < sizeof(*raw) || raw->size != size - sizeof(*raw) || !decoder_to_feed(source))
        return -EINVAL;
    if ((raw->after_drop || !raw->size) &&
        decoder_break(source->decoder, raw->channel, raw->device_id, raw->after_drop))
        return -EINVAL;
    if (raw->type == RING_REPORT)
        return feed_report(source, raw->channel, raw + 1, raw->size);
    return decoder_feed(source->decoder, raw->channel, raw->device_id, raw + 1, raw->size);
}

/* For an activity that the agent has already decoded. Copies only the fields of its kind. */
int agent_devices_read_activity(struct agent_source *source, const struct ring_activity *given,
                                size_t size)
{
    const char *at = (const char *)(given + 1), *end = (const char *)given + size;
    activity_t activity = {.unix_time = true};
    const char *texts[RING_ACTIVITY_TEXTS];
    bool on_host = false;

    if (size < sizeof(*given) || size > RING_ACTIVITY_BYTES || given->start_ns <= 0 ||
        !span_is_plausible(given->start_ns, given->end_ns) ||
        given->end_ns > clock_ns(CLOCK_REALTIME) + MAX_FUTURE_NS)
        return -EINVAL;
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
        return -EINVAL;
    }
    if (on_host) {
        activity.tid = given->tid;
    } else {
        activity.device_id = given->device_id;
        activity.stream_id = given->stream_id;
    }
    note_feeding(source);
    add_record(source, activity, true);
    return 0;
}

int agent_devices_read_clock(struct agent_source *source, const struct ring_clock *clock,
                             size_t size)
{
    if (size < sizeof(*clock) || clock->check != ring_clock_check(clock))
        return -EINVAL;

    const struct rankscope_clock given = {.device_id = clock->device_id,
                                          .pid = clock->pid,
                                          .frequency_hz = clock->frequency_hz,
                                          .ticks = clock->ticks,
                                          .unix_ns = clock->unix_ns};

    if (!decoder_to_feed(source) || decoder_set_clock(source->decoder, &given))
        return -EINVAL;
    if (clock->device_id == RANKSCOPE_HOST_CLOCK)
        source->reports_pid = clock->pid;
    source->reader.ring->taken_clocks[clock->device_id] = *clock;
    return 0;
}

bool agent_devices_on_replay(void *context, const struct kept_entry *entry, bool is_repeat)
{
    struct agent_source *source = context;

    /* A later graph may have reused these task ids, so skip the report rather than misname. */
    if (is_repeat && source->has_stale_graphs && !entry->is_definition) {
        source->stale_reports++;
        return true;
    }
    source->is_repeating = is_repeat;
    int result = feed_report(source, entry->channel, entry + 1, entry->size);
    source->is_repeating = false;
    return !result;
}

void agent_devices_read_clocks(struct agent_source *source, bool at_tail)
{
    const struct ring *ring = source->reader.ring;

    for (size_t i = 0; i < COUNT_OF(ring->clocks); i++) {
        const struct ring_clock taken = ring->taken_clocks[i], latest = ring->clocks[i];

        if (at_tail && taken.type && !agent_devices_read_clock(source, &taken, sizeof(taken)))
            continue;
        if (latest.type)
            agent_devices_read_clock(source, &latest, sizeof(latest));
    }
}

struct open_tasks {
    const struct agent_source *source;
    activity_sink sink;
    void *context;
};

/* A device is silent while a task runs, so extend a live device's open task to the last drain. */
static void emit_open_task(void *context, const activity_t *task)
{
    const struct open_tasks *open = context;
    const struct agent_source *source = open->source;
    activity_t activity = *task;

    if (source->device_is_live)
        activity.end_ns = MAX(activity.end_ns, source->drained_ns + source->unix_offset_ns);
    open->sink(open->context, &activity);
}

void agent_devices_each_open(struct agent_source *source, activity_sink sink, void *context)
{
    /* While a device source hangs, the ends of its open tasks may be waiting in the driver. */
    if (source->decoder && !source->owner->device_has_failed)
        decoder_each_open(source->decoder, emit_open_task,
                          &(struct open_tasks){source, sink, context});
}
