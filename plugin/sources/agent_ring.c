/* Checks an agent's ring records, turns them into activities, and decodes its device buffers. */
#include "plugin/sources/agent_ring.h"

#include "plugin/core/proc.h"
#include "plugin/sources/lost_steps.h"
#include "plugin/sources/ring_activity.h"

#include <sys/stat.h>

/* A device record that ended longer ago than this comes from a replay. */
#define MAX_LIVE_AGE_NS (5 * SECOND_NS)
#define MAX_RING_BYTES_OF_USER (4096 * MIB)
#define MAX_BYTES_OF_USER_A_DRAIN (64 * MIB)
#define MAX_DECODERS_OF_USER RANKSCOPE_MAX_DEVICES

static void list_threads(struct agent_source *source)
{
    struct buffer tids = {0};

    source->threads_listed = true;
    proc_list(source->pid, &tids);
    for (size_t i = 0; i < BUFFER_COUNT(&tids, pid_t); i++) {
        pid_t tid = ((pid_t *)tids.data)[i], own_tid = proc_own_thread_id(source->pid, tid);

        if (own_tid)
            thread_ids_add(source->owner, source->pid, own_tid, tid);
    }
    buffer_free(&tids);
}

/* 0 for a thread that came and went unseen: its own id would name some other thread of the host. */
static uint32_t host_thread_id(struct agent_source *source, uint32_t own_tid)
{
    pid_t tid;

    if (!source->in_container)
        return own_tid;
    tid = thread_ids_find(source->owner, source->pid, (pid_t)own_tid);
    if (tid < 0 && !source->threads_listed) {
        list_threads(source);
        tid = thread_ids_find(source->owner, source->pid, (pid_t)own_tid);
        if (tid < 0)
            thread_ids_add(source->owner, source->pid, (pid_t)own_tid, 0);
    }
    return (uint32_t)MAX(tid, 0);
}

static bool to_host_time(const struct agent_source *source, int64_t ns, int64_t *host_ns)
{
    return !__builtin_sub_overflow(ns, source->clock_offset_ns, host_ns) && *host_ns >= 0 &&
           *host_ns <= source->drain_began_ns + 3600 * SECOND_NS;
}

/* `activity` is all zeros, or is from a span of the same type. Leaves the end time alone. */
static bool read_span(struct agent_source *source, const struct ring_span *span, size_t size,
                      activity_t *activity)
{
    const char *at = (const char *)(span + 1), *end = (const char *)span + size;
    struct ring_collective numbers;

    if (size < sizeof(*span) ||
        size > sizeof(struct ring_slot) + (span->type == RING_SAMPLE ? RING_STACK_BYTES : 0))
        return false;
    activity->kind = RANKSCOPE_MARKER;
    activity->pid = (uint32_t)source->pid;
    activity->id = span->id;
    switch (span->type) {
    case RING_STEP:
        activity->name = activity->domain = DOMAIN_STEP;
        break;
    case RING_RANGE:
        activity->name = ring_next_text(&at, end);
        activity->domain = ring_next_text(&at, end);
        /* Only the agent's own counter makes steps. */
        if (activity_is_step(activity))
            activity->domain = "user." DOMAIN_STEP;
        break;
    case RING_API:
        activity->kind = RANKSCOPE_API;
        activity->name = ring_next_text(&at, end);
        activity->correlation_id = span->id;
        break;
    case RING_SAMPLE:
        activity->kind = RANKSCOPE_SAMPLE;
        activity->comm = ring_next_text(&at, end);
        activity->user_stack = ring_next_text(&at, end);
        break;
    case RING_COLLECTIVE:
    case RING_ASYNC_COLLECTIVE:
        if (size < sizeof(*span) + sizeof(numbers))
            return false;
        memcpy(&numbers, at, sizeof(numbers));
        at += sizeof(numbers);
        activity->kind = RANKSCOPE_COMMUNICATION;
        activity->name = ring_next_text(&at, end);
        activity->comm_name = ring_next_text(&at, end);
        activity->data_type = ring_next_text(&at, end);
        activity->alg_type = ring_next_text(&at, end);
        activity->asynchronous = span->type == RING_ASYNC_COLLECTIVE;
        activity->count = numbers.count;
        activity->seq = numbers.seq;
        activity->device_id = numbers.device_id;
        activity->stream_id = numbers.stream_id;
        activity->correlation_id = span->id;
        break;
    default:
        return false;
    }
    activity->tid = host_thread_id(source, span->tid);
    return to_host_time(source, span->start_ns, &activity->start_ns);
}

static bool take_span(struct agent_source *source, const struct ring_span *span, size_t size)
{
    struct trainer *trainer = source->trainer;
    activity_t *activity = &source->span;

    /* Clearing it would take a tenth of the time that a record costs. */
    if (source->span_type != span->type)
        *activity = (activity_t){0};
    source->span_type = span->type;
    if (!read_span(source, span, size, activity) ||
        !to_host_time(source, span->end_ns, &activity->end_ns) ||
        activity->end_ns < activity->start_ns)
        return false;
    if (span->type == RING_STEP && agent_source_is_worker(source)) {
        source->owner->coverage.stepping_worker = source->pid;
        return true;
    }
    if (span->type == RING_STEP) {
        trainer_note_step_ended(trainer, span->id);
        lost_steps_on_step(source, span);
    }
    if (source->owner->lease != NO_LEASE && activity_divides_time(activity)) {
        span_aggregator_add_boundary(&source->owner->aggregator, activity->start_ns);
        span_aggregator_add_boundary(&source->owner->aggregator, activity->end_ns);
    }
    source->owner->coverage.last_agent_record_ns = activity->end_ns;
    trainer_add(trainer, activity);
    return true;
}

/* `is_own`: its process is the agent's, and its thread id is as that process sees it. */
static void add_device_record(struct agent_source *source, activity_t activity, bool is_own)
{
    int64_t at_ns = activity.end_ns - source->unix_offset_ns;

    if (activity.kind == RANKSCOPE_GAP && !activity.end_ns) {
        activity.unix_time = false;
        activity.start_ns = activity.end_ns = source->fed_ns;
    }
    if (is_own && (activity.kind == RANKSCOPE_API ||
                   (activity.kind == RANKSCOPE_MARKER && activity.source_kind == RANKSCOPE_HOST))) {
        activity.pid = (uint32_t)source->pid;
        activity.tid = host_thread_id(source, activity.tid);
    }
    if (!activity.unfinished && activity.kind != RANKSCOPE_GAP)
        source->device_is_live = llabs(at_ns - source->fed_ns) <= MAX_LIVE_AGE_NS;
    if (at_ns > source->fed_ns || at_ns < source->fed_ns - MAX_LIVE_AGE_NS)
        at_ns = source->fed_ns;
    if (activity.kind == RANKSCOPE_KERNEL || activity.kind == RANKSCOPE_DEVICE_TASK)
        source->device_reached_ns = MAX(source->device_reached_ns, at_ns);
    trainer_add_at(source->trainer, &activity, at_ns);
}

static void on_decoded(void *context, const activity_t *activity)
{
    struct agent_source *source = context;

    if (!source->is_repeating || activity->kind == RANKSCOPE_GAP)
        add_device_record(source, *activity, !source->reports_pid);
}

static void note_feeding(struct agent_source *source)
{
    if (source->fed_ns != source->drain_began_ns)
        source->unix_offset_ns = registry_clock_offset_ns(source->trainer->registry);
    source->fed_ns = source->drain_began_ns;
}

static bool has_decoder(struct agent_source *source)
{
    struct tenant_usage *tenant = source->tenant;

    if (!source->decoder && (tenant->is_trusted || tenant->decoders < MAX_DECODERS_OF_USER)) {
        source->decoder = decoder_new(on_decoded, source);
        tenant->decoders += !!source->decoder;
    }
    note_feeding(source);
    return source->decoder;
}

/* The break keeps the decoder from holding the last record back until it sees the next. */
static bool feed_whole(struct agent_source *source, uint32_t channel, const void *data, size_t size)
{
    return channel >= RANKSCOPE_CHANNEL_API && has_decoder(source) &&
           !decoder_feed(source->decoder, channel, 0, data, size) &&
           !decoder_break(source->decoder, channel, 0, false);
}

static bool take_raw(struct agent_source *source, const struct ring_raw *raw, size_t size)
{
    if (size < sizeof(*raw) || raw->size != size - sizeof(*raw) || !has_decoder(source))
        return false;
    if ((raw->after_drop || !raw->size) &&
        decoder_break(source->decoder, raw->channel, raw->device_id, raw->after_drop))
        return false;
    if (raw->type == RING_REPORT)
        return feed_whole(source, raw->channel, raw + 1, raw->size);
    return !decoder_feed(source->decoder, raw->channel, raw->device_id, raw + 1, raw->size);
}

static bool on_kept(void *context, const struct kept_entry *entry, bool is_repeat)
{
    struct agent_source *source = context;
    bool is_sound;

    /* A later graph may have taken over these task ids, and no name is better than a wrong one. */
    if (is_repeat && source->has_stale_graphs && !entry->is_definition) {
        source->stale_reports++;
        return true;
    }
    source->is_repeating = is_repeat;
    is_sound = feed_whole(source, entry->channel, entry + 1, entry->size);
    source->is_repeating = false;
    return is_sound;
}

static bool take_activity(struct agent_source *source, const struct ring_activity *given,
                          size_t size)
{
    activity_t activity;

    if (!ring_activity_read(given, size, &activity))
        return false;
    note_feeding(source);
    add_device_record(source, activity, true);
    return true;
}

static bool take_clock(struct agent_source *source, const struct ring_clock *clock, size_t size)
{
    if (size < sizeof(*clock) || clock->check != ring_clock_check(clock) || !has_decoder(source) ||
        decoder_set_clock(source->decoder, &(struct rankscope_clock){
                                               .device_id = clock->device_id,
                                               .pid = clock->pid,
                                               .frequency_hz = clock->frequency_hz,
                                               .ticks = clock->ticks,
                                               .unix_ns = clock->unix_ns,
                                           }))
        return false;
    if (clock->device_id == RANKSCOPE_HOST_CLOCK)
        source->reports_pid = clock->pid;
    source->reader.ring->taken_clocks[clock->device_id] = *clock;
    return true;
}

/* `at_tail`: prefers those that the last monitor had, since the ring's records may be old. */
static void take_clocks(struct agent_source *source, bool at_tail)
{
    const struct ring *ring = source->reader.ring;

    for (size_t i = 0; i < COUNT_OF(ring->clocks); i++) {
        const struct ring_clock taken = ring->taken_clocks[i], latest = ring->clocks[i];

        if (!(at_tail && taken.type && take_clock(source, &taken, sizeof(taken))) && latest.type)
            take_clock(source, &latest, sizeof(latest));
    }
}

static bool on_record(void *source, void *payload, size_t size)
{
    switch (*(const uint16_t *)payload) {
    case RING_RAW:
    case RING_REPORT:
        return take_raw(source, payload, size);
    case RING_ACTIVITY:
        return take_activity(source, payload, size);
    case RING_CLOCK:
        return take_clock(source, payload, size);
    default:
        return take_span(source, payload, size);
    }
}

static void each_open(struct agent_source *source, int64_t end_ns, activity_sink sink,
                      void *context)
{
    const struct ring_span *span;

    for (size_t index = 0; (span = ring_reader_next_open(&source->reader, &index));) {
        activity_t activity = {0};

        if (!read_span(source, span, span->size, &activity) ||
            (span->type == RING_STEP && agent_source_is_worker(source)))
            continue;
        activity.unfinished = true;
        activity.end_ns = MAX(end_ns, activity.start_ns);
        sink(context, &activity);
    }
}

struct open_tasks {
    const struct agent_source *source;
    int64_t end_ns;
    activity_sink sink;
    void *context;
};

/* A device says nothing while a task runs, so it has run until now. One in a replay has not. */
static void show_open_task(void *context, const activity_t *task)
{
    const struct open_tasks *open = context;
    activity_t activity = *task;

    if (open->source->device_is_live)
        activity.end_ns = MAX(activity.end_ns, open->end_ns + open->source->unix_offset_ns);
    open->sink(open->context, &activity);
}

void agent_source_each_open(struct agent_source *source, activity_sink sink, void *context)
{
    const activity_t unread = activity_gap("behind", 1, source->drained_ns, monotonic_ns());

    /* Even if its ring looks empty: a span that has begun since would not show there. */
    if (source->is_behind)
        sink(context, &unread);
    each_open(source, source->drained_ns, sink, context);
    /* While a source hangs, the ends of its open tasks may be waiting in the driver. */
    if (source->decoder && !source->owner->device_has_failed)
        decoder_each_open(source->decoder, show_open_task,
                          &(struct open_tasks){source, source->drained_ns, sink, context});
}

static void note_open_span(void *context, const activity_t *span)
{
    struct agent_source *source = context;

    if (activity_is_step(span)) {
        trainer_note_step_open(source->trainer, span->id);
        source->owner->coverage.step_tid = (pid_t)span->tid;
    }
    if (source->owner->lease != NO_LEASE && activity_divides_time(span))
        span_aggregator_add_boundary(&source->owner->aggregator, span->start_ns);
}

static void drain(struct agent_source *source, bool writer_is_gone)
{
    struct ring_drain result = {.on_record = on_record,
                                .on_kept = on_kept,
                                .context = source,
                                .writer_is_gone = writer_is_gone};
    struct trainer *trainer = source->trainer;
    int64_t before_ns = source->drained_ns;

    if (!source->reader.ring)
        return;
    source->drain_began_ns = monotonic_ns();
    source->threads_listed = false;
    ring_reader_drain(&source->reader, &result);
    lost_steps_on_drain(source, &result);
    source->drained_ns = monotonic_ns();
    each_open(source, source->drained_ns, note_open_span, source);
    if (source->owner->coverage.followed_ns && !agent_source_is_worker(source))
        source->reader.ring->kernel_taken =
            source->kernel_taken_before + source->owner->kernel_records + 1;
    if (result.lost)
        take_clocks(source, false);
    source->owner->boundary_in_doubt |= result.half_written;
    trainer_add_gap(trainer, "agent", result.lost, before_ns, source->drained_ns);
    trainer_add_gap(trainer, "device", result.lost_at_source, before_ns, source->drained_ns);
    trainer_add_gap(trainer, "names", source->stale_reports, before_ns, source->drained_ns);
    source->stale_reports = 0;
    trainer_add_gap(trainer, "agent-damaged", result.damaged, before_ns, source->drained_ns);
}

static bool has_turn(struct agent_source *source, struct reading *reading, int64_t began_ns)
{
    if (reading->began_ns != began_ns)
        *reading = (struct reading){began_ns, .lap = reading->lap + !reading->is_behind};
    if (source->lap == reading->lap)
        return false;
    reading->is_behind = reading->bytes >= MAX_BYTES_OF_USER_A_DRAIN;
    return !reading->is_behind;
}

void agent_source_drain(struct agent_source *source, int64_t began_ns)
{
    const struct ring_reader *reader = &source->reader;
    uint64_t tail = reader->tail, kept = reader->kept_next;
    struct tenant_usage *tenant = source->tenant;

    if (!reader->ring)
        return;
    source->is_behind = !tenant->is_trusted && !has_turn(source, &tenant->reading, began_ns);
    source->is_behind |= source->owner->collector->agents_are_paused;
    if (source->is_behind) {
        source->owner->boundary_in_doubt = true;
        return;
    }
    drain(source, false);
    source->lap = tenant->reading.lap;
    tenant->reading.bytes +=
        MIN(reader->tail - tail, reader->capacity) + (reader->kept_next - kept) + reader->open.size;
}

/* What an earlier monitor read from this ring was lost with that monitor's store. */
static void note_restart(struct agent_source *source)
{
    const struct ring *ring = source->reader.ring;
    struct trainer *trainer = source->trainer;
    int64_t created_ns, until_ns;

    source->drained_ns = source->drain_began_ns = monotonic_ns();
    if (!to_host_time(source, ring->created_ns, &created_ns))
        return;
    until_ns = MAX(created_ns, MIN(ring->taken_until_ns, source->drained_ns));
    source->drained_ns = MIN(source->drained_ns, until_ns);
    source->owner->collector->follows_another |= ring->taken || ring->kernel_taken;
    trainer_add_gap(trainer, "restart", ring->taken + source->reader.lost_reported, created_ns,
                    until_ns);
    /* The events between the two monitors, which nobody counted, stand as one. */
    source->kernel_taken_before = ring->kernel_taken;
    if (!agent_source_is_worker(source) && source->owner->coverage.followed_ns > created_ns)
        trainer_add_gap(trainer, "kernel", ring->kernel_taken, created_ns,
                        source->owner->coverage.followed_ns);
}

/* What found no room in the log went to an earlier monitor, or to none. */
static void note_unkept(struct agent_source *source)
{
    const struct ring_kept *kept = &source->reader.ring->kept;
    uint64_t reports = load_acquire(&kept->unkept_reports);
    int64_t now_ns = monotonic_ns();

    source->has_stale_graphs = reports;
    trainer_add_gap(source->trainer, "names", load_acquire(&kept->unkept_definitions) + reports,
                    now_ns, now_ns);
}

int agent_source_open(struct agent_source *source, int ring_fd, error_text *error)
{
    struct stat status;
    int result;

    if (source->reader.ring && !fstat(ring_fd, &status) && status.st_ino == source->reader.inode)
        return 0;
    /* A second ring means that the process has called exec. */
    agent_source_finish(source, monotonic_ns());
    result = ring_reader_open(&source->reader, ring_fd, error);
    if (result)
        return result;
    source->tenant = source->owner->tenant;
    source->tenant->ring_bytes += source->reader.capacity;
    if (source->tenant->ring_bytes > MAX_RING_BYTES_OF_USER && !source->tenant->is_trusted) {
        agent_source_close(source);
        return fail(error, -EDQUOT, "the rings of one user's processes may have 4 GiB together");
    }
    source->in_container = proc_own_thread_id(source->pid, 0);
    source->clock_offset_ns = proc_clock_offset_ns(source->pid);
    if (source->in_container)
        list_threads(source);
    note_restart(source);
    lost_steps_resume(source);
    note_unkept(source);
    take_clocks(source, true);
    return 0;
}

/* The agent drops its last step at a normal exit, but cannot at _exit, which multiprocessing uses.
 */
static void keep_unfinished(void *context, const activity_t *span)
{
    struct trainer *trainer = context;

    if (!activity_is_step(span) || !trainer->exit.kind || trainer->exit.status ||
        trainer->exit.signal)
        trainer_add(trainer, span);
}

void agent_source_finish(struct agent_source *source, int64_t end_ns)
{
    drain(source, true);
    each_open(source, end_ns, keep_unfinished, source->trainer);
    if (source->decoder && source->device_is_live)
        decoder_reach(source->decoder, end_ns + source->unix_offset_ns);
    if (source->decoder)
        decoder_finish(source->decoder);
    agent_source_close(source);
}

void agent_source_close(struct agent_source *source)
{
    if (source->reader.ring) {
        source->tenant->ring_bytes -= source->reader.capacity;
        source->tenant->decoders -= !!source->decoder;
    }
    decoder_free(source->decoder);
    source->decoder = NULL;
    ring_reader_close(&source->reader);
}
