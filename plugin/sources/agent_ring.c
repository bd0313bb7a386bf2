/* Opens and drains an agent's ring, and stores its spans. agent_devices.c reads the rest. */
#include "plugin/core/proc.h"
#include "plugin/sources/private.h"
#include "proto/record/rank_runs.h"

#include <sys/stat.h>

#define MAX_RING_BYTES_PER_TENANT (4096 * MIB)
#define DRAIN_QUOTA_BYTES (64 * MIB)

static void list_threads(struct agent_source *source)
{
    struct buffer tids = {0};

    source->threads_listed = true;
    proc_list(source->pid, &tids);
    BUFFER_EACH(const pid_t, tid, &tids) {
        pid_t own_tid = proc_own_thread_id(source->pid, *tid);

        if (own_tid)
            thread_ids_add(source->owner, source->pid, *tid, own_tid);
    }
    buffer_free(&tids);
}

uint32_t agent_source_host_tid(struct agent_source *source, uint32_t own_tid)
{
    if (!source->in_container)
        return own_tid;
    pid_t tid = thread_ids_find(source->owner, source->pid, (pid_t)own_tid);
    if (tid < 0 && !source->threads_listed) {
        list_threads(source);
        tid = thread_ids_find(source->owner, source->pid, (pid_t)own_tid);
        if (tid < 0)
            thread_ids_add(source->owner, source->pid, 0, (pid_t)own_tid);
    }
    return (uint32_t)MAX(tid, 0);
}

/* Returns whether the time is plausible. */
static bool to_host_time(const struct agent_source *source, int64_t ns, int64_t *host_ns)
{
    return !__builtin_sub_overflow(ns, source->clock_offset_ns, host_ns) && *host_ns >= 0 &&
           *host_ns <= source->drain_began_ns + MAX_FUTURE_NS;
}

static bool is_from_timing_events(const struct ring_span *span)
{
    return span->type == RING_STREAM_SPAN || span->type == RING_TIMED_COLLECTIVE;
}

static size_t max_span_bytes(const struct ring_span *span)
{
    bool has_stack = span->type == RING_SAMPLE || span->type == RING_EXCEPTION;

    return sizeof(struct ring_slot) + (has_stack ? RING_MESSAGE_BYTES + RING_STACK_BYTES : 0);
}

/* Sets all but the end time. `activity` must be all zeros, or from a span of the same type. */
static int parse_span(struct agent_source *source, const struct ring_span *span, size_t size,
                      activity_t *activity)
{
    const char *at = (const char *)(span + 1), *end = (const char *)span + size;
    struct ring_collective numbers;
    struct ring_stream_span stream;

    if (size < sizeof(*span) || size > max_span_bytes(span))
        return -EINVAL;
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
        /* Only RING_STEP makes a step, so a user's range in that domain gets another domain. */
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
    case RING_EXCEPTION:
        activity->kind = RANKSCOPE_EXCEPTION;
        activity->name = ring_next_text(&at, end);
        activity->text = ring_next_text(&at, end);
        activity->source = ring_next_text(&at, end);
        activity->user_stack = ring_next_text(&at, end);
        break;
    case RING_FACT:
        activity->kind = RANKSCOPE_FACT;
        activity->name = ring_next_text(&at, end);
        activity->text = ring_next_text(&at, end);
        break;
    case RING_STREAM_SPAN:
        if (size < sizeof(*span) + sizeof(stream))
            return -EINVAL;
        memcpy(&stream, at, sizeof(stream));
        at += sizeof(stream);
        activity->name = ring_next_text(&at, end);
        activity->domain = DOMAIN_STREAM;
        activity->source_kind = RANKSCOPE_DEVICE;
        activity->id = 0;
        activity->count = span->id;
        activity->queued_ns = stream.queued_ns;
        activity->device_id = stream.device_id;
        activity->stream_id = stream.stream_id;
        break;
    case RING_COLLECTIVE:
    case RING_ASYNC_COLLECTIVE:
    case RING_TIMED_COLLECTIVE:
        if (size < sizeof(*span) + sizeof(numbers))
            return -EINVAL;
        memcpy(&numbers, at, sizeof(numbers));
        at += sizeof(numbers);
        activity->kind = RANKSCOPE_COMMUNICATION;
        activity->name = ring_next_text(&at, end);
        activity->comm_name = ring_next_text(&at, end);
        activity->data_type = ring_next_text(&at, end);
        activity->alg_type = ring_next_text(&at, end);
        activity->has_peer = end - at >= (ptrdiff_t)sizeof(activity->peer);
        activity->peer = 0;
        if (activity->has_peer)
            memcpy(&activity->peer, at, sizeof(activity->peer));
        activity->asynchronous = span->type != RING_COLLECTIVE;
        activity->count = numbers.count;
        activity->seq = numbers.seq;
        activity->device_id = numbers.device_id;
        activity->stream_id = numbers.stream_id;
        activity->correlation_id = span->id;
        break;
    default:
        return -EINVAL;
    }
    if (is_from_timing_events(span))
        activity->pid = 0;
    else
        activity->tid = agent_source_host_tid(source, span->tid);
    return to_host_time(source, span->start_ns, &activity->start_ns) ? 0 : -EINVAL;
}

static int read_span(struct agent_source *source, const struct ring_span *span, size_t size)
{
    struct trainer_sources *owner = source->owner;
    activity_t *activity = &source->span;

    /* Clearing `activity` for every span would take a tenth of the time that a record costs. */
    if (source->span_type != span->type)
        *activity = (activity_t){0};
    source->span_type = span->type;
    if (parse_span(source, span, size, activity))
        return -EINVAL;
    if (!to_host_time(source, span->end_ns, &activity->end_ns) ||
        activity->end_ns < activity->start_ns)
        return -EINVAL;
    if (span->type == RING_STEP && agent_source_is_worker(source)) {
        owner->coverage.stepping_worker = source->pid;
        return 0;
    }
    /* A worker's stream is not the one that the trainer's steps run on. */
    if (is_from_timing_events(span) && agent_source_is_worker(source))
        return 0;
    if (span->type == RING_FACT) {
        if (!agent_source_is_worker(source))
            facts_add(owner, activity);
        return 0;
    }
    if (span->type == RING_STEP) {
        trainer_note_step_ended(owner->trainer, span->id);
        lost_steps_on_step(source, span);
    }
    if (owner->lease != NO_LEASE && activity_is_sum_boundary(activity)) {
        span_aggregator_add_boundary(&owner->aggregator, activity->start_ns);
        span_aggregator_add_boundary(&owner->aggregator, activity->end_ns);
    }
    owner->coverage.last_agent_record_ns =
        MAX(owner->coverage.last_agent_record_ns, activity->end_ns);
    trainer_add(owner->trainer, activity);
    return 0;
}

static bool on_record(void *source, void *payload, size_t size)
{
    switch (*(const uint16_t *)payload) {
    case RING_RAW:
    case RING_REPORT:
        return !agent_devices_read_raw(source, payload, size);
    case RING_ACTIVITY:
        return !agent_devices_read_activity(source, payload, size);
    case RING_CLOCK:
        return !agent_devices_read_clock(source, payload, size);
    default:
        return !read_span(source, payload, size);
    }
}

static int read_group(struct agent_source *source, const struct ring_group *group, size_t size)
{
    const char *at = (const char *)(group + 1), *end = (const char *)group + size;
    struct trainer_sources *owner = source->owner;
    activity_t activity = {.kind = RANKSCOPE_GROUP};

    /* A worker's communicators are its own, even if they have the names of its trainer's. */
    if (agent_source_is_worker(source))
        return 0;
    if (size < sizeof(*group) || !group->rank_count || group->rank_count > MAX_GROUP_RANKS ||
        owner->declared_ranks + group->rank_count > RING_MAX_DECLARED_RANKS)
        return -EINVAL;
    activity.comm_name = ring_next_text(&at, end);
    activity.description = ring_next_text(&at, end);
    if (at > end || !to_host_time(source, group->declared_ns, &activity.start_ns))
        return -EINVAL;
    /* A few bytes can stand for many ranks, so the limits count the ranks, even if it fails. */
    owner->declared_ranks += group->rank_count;
    source->tenant->quota.used_bytes += group->rank_count * sizeof(uint32_t);
    uint32_t *ranks = malloc(group->rank_count * sizeof(*ranks));
    bool is_valid = ranks && rank_runs_decode((const uint8_t *)at, (size_t)(end - at), ranks,
                                              group->rank_count);
    activity.end_ns = activity.start_ns;
    activity.ranks = ranks;
    activity.rank_count = group->rank_count;
    if (is_valid)
        trainer_add_lasting(owner->trainer, &activity);
    free(ranks);
    return is_valid ? 0 : -EINVAL;
}

static bool on_log_entry(void *source, const struct kept_entry *entry, bool is_repeat)
{
    if (entry->channel == RING_GROUP_CHANNEL)
        return !read_group(source, (const struct ring_group *)(entry + 1), entry->size);
    return agent_devices_on_replay(source, entry, is_repeat);
}

void agent_source_repeat_groups(struct agent_source *source)
{
    struct ring_drain result = {.on_log_entry = on_log_entry, .context = source};

    if (source->reader.ring)
        ring_reader_repeat_groups(&source->reader, &result);
    trainer_add_gap_now(source->owner->trainer, "agent-damaged", result.damaged);
}

static void each_open_span(struct agent_source *source, int64_t end_ns, activity_sink sink,
                           void *context)
{
    const struct ring_span *span;

    for (size_t index = 0; (span = ring_reader_next_open(&source->reader, &index));) {
        activity_t activity = {0};

        if (parse_span(source, span, span->size, &activity))
            continue;
        if ((span->type == RING_STEP || is_from_timing_events(span)) &&
            agent_source_is_worker(source))
            continue;
        activity.unfinished = true;
        activity.end_ns = end_ns;
        if (is_from_timing_events(span) && span->end_ns &&
            !to_host_time(source, span->end_ns, &activity.end_ns))
            continue;
        activity.end_ns = MAX(activity.end_ns, activity.start_ns);
        uint64_t length_ns = (uint64_t)(activity.end_ns - activity.start_ns);
        /* With no end, the agent gives the time from the start until the device had all of it. */
        if (span->type == RING_STREAM_SPAN && !span->end_ns && activity.queued_ns)
            activity.queued_ns = length_ns - MIN(activity.queued_ns, length_ns);
        sink(context, &activity);
    }
}

void agent_source_each_open(struct agent_source *source, activity_sink sink, void *context)
{
    const activity_t unread = activity_gap("behind", 1, source->drained_ns, monotonic_ns());

    /* Report a skipped ring even if it looks empty: a span that is still open adds no record. */
    if (source->was_skipped)
        sink(context, &unread);
    each_open_span(source, source->drained_ns, sink, context);
    agent_devices_each_open(source, sink, context);
}

static void note_open_span(void *context, const activity_t *span)
{
    struct trainer_sources *owner = context;

    if (activity_is_step(span)) {
        trainer_note_step_open(owner->trainer, span->id);
        owner->coverage.step_tid = (pid_t)span->tid;
    }
    if (owner->lease != NO_LEASE && activity_is_sum_boundary(span))
        span_aggregator_add_boundary(&owner->aggregator, span->start_ns);
}

static void drain(struct agent_source *source, bool writer_is_gone)
{
    struct ring_drain result = {.on_record = on_record,
                                .on_log_entry = on_log_entry,
                                .context = source,
                                .writer_is_gone = writer_is_gone};
    struct trainer_sources *owner = source->owner;
    int64_t before_ns = source->drained_ns, now_ns;

    source->drain_began_ns = monotonic_ns();
    source->threads_listed = false;
    ring_reader_drain(&source->reader, &result);
    lost_steps_after_drain(source, &result);
    source->drained_ns = now_ns = monotonic_ns();
    each_open_span(source, now_ns, note_open_span, owner);
    if (owner->coverage.followed_ns && !agent_source_is_worker(source))
        source->reader.ring->kernel_taken = source->kernel_taken_before + owner->kernel_records + 1;
    if (result.lost)
        agent_devices_read_clocks(source, false);
    owner->may_lack_boundary |= result.half_written;
    trainer_add_gap(owner->trainer, "agent", result.lost, before_ns, now_ns);
    trainer_add_gap(owner->trainer, "device", result.lost_at_source, before_ns, now_ns);
    trainer_add_gap(owner->trainer, "names", source->stale_reports, before_ns, now_ns);
    source->stale_reports = 0;
    trainer_add_gap(owner->trainer, "agent-damaged", result.damaged, before_ns, now_ns);
}

static bool quota_admits(struct read_quota *quota, uint64_t last_round, int64_t began_ns)
{
    if (quota->drain_began_ns != began_ns)
        *quota = (struct read_quota){began_ns, .round = quota->round + !quota->is_exhausted};
    if (last_round == quota->round)
        return false;
    quota->is_exhausted = quota->used_bytes >= DRAIN_QUOTA_BYTES;
    return !quota->is_exhausted;
}

void agent_source_drain(struct agent_source *source, int64_t began_ns)
{
    const struct ring_reader *reader = &source->reader;
    uint64_t tail = reader->tail, replayed = reader->replay_log_next;
    struct tenant_usage *tenant = source->tenant;

    if (!reader->ring)
        return;
    source->was_skipped =
        !tenant->is_trusted && !quota_admits(&tenant->quota, source->round, began_ns);
    source->was_skipped |= source->owner->collector->agents_are_paused;
    if (source->was_skipped) {
        source->owner->may_lack_boundary = true;
        return;
    }
    drain(source, false);
    source->round = tenant->quota.round;
    tenant->quota.used_bytes += MIN(reader->tail - tail, reader->capacity) +
                                (reader->replay_log_next - replayed) + reader->open.size;
}

/* What an earlier monitor read from this ring was lost with that monitor's store. */
static void add_restart_gaps(struct agent_source *source)
{
    const struct ring *ring = source->reader.ring;
    struct trainer_sources *owner = source->owner;
    int64_t created_ns, until_ns, followed_ns = owner->coverage.followed_ns;

    source->drained_ns = source->drain_began_ns = monotonic_ns();
    if (!to_host_time(source, ring->created_ns, &created_ns))
        return;
    until_ns = MAX(created_ns, MIN(ring->taken_until_ns, source->drained_ns));
    source->drained_ns = MIN(source->drained_ns, until_ns);
    owner->collector->follows_another |= ring->taken || ring->kernel_taken;
    trainer_add_gap(owner->trainer, "restart", ring->taken + source->reader.lost_reported,
                    created_ns, until_ns);
    /* Kernel events between two monitors are uncounted; `kernel_taken` includes 1 for them. */
    source->kernel_taken_before = ring->kernel_taken;
    if (!agent_source_is_worker(source) && followed_ns > created_ns)
        trainer_add_gap(owner->trainer, "kernel", ring->kernel_taken, created_ns, followed_ns);
}

int agent_source_open(struct agent_source *source, int ring_fd, error_text *error)
{
    struct stat status;

    if (source->reader.ring && !fstat(ring_fd, &status) && status.st_ino == source->reader.inode)
        return 0;
    /* A second ring means that the process has called exec. */
    agent_source_finish(source, monotonic_ns());
    int result = ring_reader_open(&source->reader, ring_fd, error);
    if (result)
        return result;
    source->tenant = source->owner->tenant;
    source->tenant->ring_bytes += source->reader.capacity;
    if (source->tenant->ring_bytes > MAX_RING_BYTES_PER_TENANT && !source->tenant->is_trusted) {
        agent_source_close(source);
        return fail(error, -EDQUOT, "the rings of one user's processes may have 4 GiB together");
    }
    source->in_container = proc_own_thread_id(source->pid, 0);
    source->clock_offset_ns = proc_clock_offset_ns(source->pid);
    if (source->in_container)
        list_threads(source);
    add_restart_gaps(source);
    lost_steps_resume(source);

    /* The names that did not fit in the replay log went to an earlier monitor, or to none. */
    uint64_t reports = load_acquire(&source->reader.ring->kept.unkept_reports);
    uint64_t definitions = load_acquire(&source->reader.ring->kept.unkept_definitions);
    source->has_stale_graphs = reports;
    trainer_add_gap_now(source->owner->trainer, "names", definitions + reports);
    agent_devices_read_clocks(source, true);
    return 0;
}

/* After a normal exit, the step left open is not a real one. The agent drops it itself, except when
 * the process calls _exit(), as multiprocessing does. */
static void store_unfinished(void *context, const activity_t *span)
{
    struct trainer *trainer = context;
    bool exited_normally = trainer->exit.kind && !trainer->exit.status && !trainer->exit.signal;

    if (!activity_is_step(span) || !exited_normally)
        trainer_add(trainer, span);
}

void agent_source_finish(struct agent_source *source, int64_t end_ns)
{
    if (source->reader.ring)
        drain(source, true);
    each_open_span(source, end_ns, store_unfinished, source->owner->trainer);
    if (source->decoder && source->device_is_live)
        decoder_advance(source->decoder, end_ns + source->unix_offset_ns);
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
