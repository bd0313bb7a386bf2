/*
 * Reads the spans between a stream's timing events, and ends each step when the device has ended
 * it. The spans follow each other without gaps. A step's last is the last that was queued in it.
 */
#include "plugin/analysis/stream_span.h"
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/util/text.h"

/* The hook's events run out before a host is so many steps ahead. */
#define MAX_PENDING_ROWS 512
/* A device stands still once it has had the same work for this long, as seen this recently. */
#define STANDSTILL_NS (200 * MS_NS)
#define STANDSTILL_SEEN_NS (1500 * MS_NS)

struct pending_row {
    int64_t host_end_ns;
    int64_t hidden_ns[PART_COUNT];
    bool has_segments;
};

size_t stream_pending_rows(const struct rank_steps_builder *builder)
{
    return BUFFER_COUNT(&builder->stream.pending, struct pending_row);
}

struct step_row *stream_oldest_row(const struct rank_steps_builder *builder)
{
    size_t count = stream_pending_rows(builder);

    return count ? rank_steps_at(builder->rank, rank_steps_count(builder->rank) - count) : NULL;
}

/* What the thread did beside a busy device is scaled, so that the parts add up to the new length.
 */
static void fit_parts(struct step_row *row, const int64_t hidden_ns[PART_COUNT])
{
    double all_ns = 0, all_hidden_ns = 0;
    int64_t left_ns = row->wall_ns;
    int largest = PART_UNKNOWN;

    for (int part = 0; part < PART_COUNT; part++) {
        all_ns += (double)row->parts[part];
        all_hidden_ns += (double)MIN(MAX(hidden_ns[part], 0), row->parts[part]);
    }
    double growth_ns = (double)row->wall_ns - all_ns;
    bool scales_all = all_hidden_ns < MAX(1, -growth_ns);
    for (int part = 0; part < PART_COUNT; part++) {
        int64_t *ns = &row->parts[part];
        double weight = scales_all ? (double)*ns / MAX(all_ns, 1)
                                   : (double)MIN(MAX(hidden_ns[part], 0), *ns) / all_hidden_ns;

        *ns = (int64_t)MIN(MAX(0, (double)*ns + weight * growth_ns), (double)left_ns);
        *ns = MIN(*ns, left_ns);
        left_ns -= *ns;
        largest = *ns > row->parts[largest] ? part : largest;
    }
    row->parts[largest] += left_ns;
}

/* Whatever the thread did, short of a stall, may have been a wait for the device or a peer. */
static void leave_untimed(struct step_row *row)
{
    double known_ns = 0;

    for (int share = 0; share <= SHARE_KERNELS; share++)
        row->shares[share] = 0;
    row->shares[SHARE_JOB_CPU] = row->shares[SHARE_UNTIMED] = 0;
    for (int share = 0; share < SHARE_COUNT; share++)
        known_ns += row->shares[share];
    row->shares[SHARE_UNTIMED] = (float)MAX(1, (double)row->wall_ns - known_ns);
}

static void add_to_phase(struct stream_view *stream, const activity_t *span)
{
    for (size_t i = 0; i < COUNT_OF(stream->phases); i++) {
        if (!stream->phases[i].name[0])
            text_repair(stream->phases[i].name, sizeof(stream->phases[i].name), span->name);
        if (stream_span_is(span, stream->phases[i].name)) {
            stream->phases[i].ns += span->end_ns - MAX(span->start_ns, stream->end_ns);
            return;
        }
    }
}

/* An evaluation is brief on the host, so only these ranges can show that it was a pause. */
static void fill_phases(struct rank_steps_builder *builder, const struct step_row *row)
{
    struct stream_view *stream = &builder->stream;

    for (uint32_t at = 0; at < row->contribution_count; at++) {
        struct contribution *item =
            (struct contribution *)builder->rank->contributions.data + row->first_contribution + at;
        const struct contributor *range = item->contributor;

        for (size_t i = 0; item->type == CONTRIBUTION_RANGE && i < COUNT_OF(stream->phases); i++)
            if (!strcmp(range->name, stream->phases[i].name) &&
                !strcmp(range->domain, DOMAIN_STREAM))
                item->ns = (float)stream->phases[i].ns;
    }
    memset(stream->phases, 0, sizeof(stream->phases));
}

static void end_oldest_row(struct rank_steps_builder *builder, int64_t device_end_ns,
                           bool is_watched)
{
    struct stream_view *stream = &builder->stream;
    const struct pending_row *pending = stream->pending.data;
    struct step_row *row = stream_oldest_row(builder);
    int64_t start_ns = MAX(row->start_ns, stream->step_start_ns);
    int64_t end_ns = MIN(MAX(MAX(pending->host_end_ns, device_end_ns), start_ns + 1), MAX_TIME_NS);
    const struct device_work work = device_end_work(builder, end_ns);

    row->start_ns = start_ns;
    row->wall_ns = end_ns - start_ns;
    fit_parts(row, pending->hidden_ns);
    /* Kernel records have taken the place of the spans, and then stopped. */
    is_watched &= !stream->is_partly_unwatched && (work.kernels || !stream->has_kernels);
    if (is_watched) {
        shares_add_device_work(row, &work);
        row->shares[SHARE_KERNELS] = MAX(1, row->shares[SHARE_KERNELS]);
    } else {
        leave_untimed(row);
    }
    if (!pending->has_segments)
        segments_close(builder, row);
    fill_phases(builder, row);
    stream->has_kernels = work.kernels;
    stream->is_partly_unwatched = false;
    stream->step_start_ns = end_ns;
    stream->wait_end_ns = stream->waited_before_ns = 0;
    buffer_drop_front(&stream->pending, sizeof(*pending));
}

static void lose_track(struct rank_steps_builder *builder)
{
    while (stream_pending_rows(builder))
        end_oldest_row(builder, 0, false);
    builder->stream.is_partly_unwatched = true;
}

static void give_up(struct rank_steps_builder *builder)
{
    struct stream_view *stream = &builder->stream;

    lose_track(builder);
    stream->state = STREAM_IS_UNWATCHED;
    stream->open = (struct open_stream_span){0};
    if (stream->has_collectives)
        segments_discard(builder);
    stream->has_collectives = false;
}

void stream_end_host_step(struct rank_steps_builder *builder, struct step_row *row,
                          const int64_t hidden_ns[PART_COUNT])
{
    struct stream_view *stream = &builder->stream;
    struct pending_row pending = {row->start_ns + row->wall_ns,
                                  .has_segments = !stream->has_collectives};

    memcpy(pending.hidden_ns, hidden_ns, sizeof(pending.hidden_ns));
    if (pending.has_segments)
        segments_close(builder, row);
    if (!buffer_append(&stream->pending, &pending, sizeof(pending))) {
        builder->is_out_of_memory = true;
        return;
    }
    if (stream->state == STREAM_IS_UNWATCHED || stream_pending_rows(builder) > MAX_PENDING_ROWS)
        lose_track(builder);
    else if (stream->queued_until_ns > pending.host_end_ns && stream_pending_rows(builder) == 1)
        end_oldest_row(builder, 0, true);
    stream->is_partly_unwatched |= stream->is_in_unwatched_span;
}

static void note_open_span(struct rank_steps_builder *builder, const activity_t *span)
{
    struct open_stream_span *open = &builder->stream.open;

    if (span->start_ns < builder->stream.end_ns)
        return;
    *open = (struct open_stream_span){.is_wait = stream_span_is(span, STREAM_WAIT)};
    open->kernel = (struct running_kernel){
        .since_ns =
            span->end_ns - (int64_t)MIN(span->queued_ns, (uint64_t)(span->end_ns - span->start_ns)),
        .until_ns = span->end_ns,
        .device_id = span->device_id,
        .stream_id = span->stream_id,
        .is_span = true,
        .may_be_wait = span->count && !open->is_wait,
    };
    text_repair(open->kernel.name, sizeof(open->kernel.name), span->name);
}

void stream_add_span(struct rank_steps_builder *builder, const activity_t *span)
{
    struct stream_view *stream = &builder->stream;
    bool is_unwatched = stream_span_is(span, STREAM_UNWATCHED);
    int64_t start_lead_ns = stream->end_ns - stream->queued_until_ns;

    if (span->unfinished && is_unwatched)
        give_up(builder);
    else if (span->unfinished)
        note_open_span(builder, span);
    /* Another trace has had it. */
    if (span->unfinished || span->end_ns <= stream->end_ns)
        return;
    if (stream->state != STREAM_IS_TIMED || span->start_ns > stream->end_ns + MS_NS) {
        lose_track(builder);
        start_lead_ns = 0;
    }
    stream->state = STREAM_IS_TIMED;
    stream->open = (struct open_stream_span){0};
    stream->queued_until_ns = stream_span_queued_at_ns(span);
    device_count_until(builder, span->start_ns);
    for (bool is_first = true; stream_pending_rows(builder); is_first = false) {
        if (((const struct pending_row *)stream->pending.data)->host_end_ns >=
            stream->queued_until_ns)
            break;
        end_oldest_row(builder, span->start_ns, is_first);
    }
    if (!is_unwatched && !stream_span_is(span, STREAM_WAIT) && !stream_span_is(span, STREAM_OTHER))
        add_to_phase(stream, span);
    stream->end_ns = span->end_ns;
    stream->is_in_unwatched_span = is_unwatched;
    stream->is_partly_unwatched |= is_unwatched;
    if (is_unwatched)
        return;
    if (stream_span_is(span, STREAM_WAIT)) {
        if (span->start_ns > stream->wait_end_ns + SAME_INSTANT_NS)
            stream->waited_before_ns = device_waited_ns(builder, span->start_ns);
        stream->wait_end_ns = span->end_ns;
        device_add_timed_wait(builder, span);
    } else if (!stream->has_kernels) {
        device_add_timed_work(builder, span, stream->queued_until_ns,
                              stream_span_seems_busy(span, start_lead_ns));
    }
}

/* Those of the steps that the device has yet to end, which will get its own. */
static void drop_host_segments(struct rank_steps_builder *builder)
{
    struct step_row *row = stream_oldest_row(builder);

    segments_discard(builder);
    BUFFER_EACH(struct pending_row, pending, &builder->stream.pending) {
        builder->rank->segments.size -= row->segment_count * sizeof(struct segment);
        row++->segment_count = 0;
        pending->has_segments = false;
    }
}

void stream_add_collective(struct rank_steps_builder *builder, const activity_t *record)
{
    struct stream_view *stream = &builder->stream;
    struct communicator *group = rank_steps_get_communicator(builder->rank, record->comm_name);

    if (!group || stream->state == STREAM_IS_UNWATCHED)
        return;
    uint64_t begun = group->on_device.begun;
    if (!communicator_note_on_device(group, record) || stream->state != STREAM_IS_TIMED)
        return;
    if (!stream->has_collectives)
        drop_host_segments(builder);
    stream->has_collectives = true;
    segments_add(builder, record, group, record->seq > begun ? record->seq - begun : 0);
}

/* Whatever the thread did in that time, it did not hold the device up. */
static void charge_tail(struct step_row *tail, enum share to, double ns)
{
    double all_ns = 0;

    for (int share = 0; share < SHARE_COUNT; share++)
        all_ns += share == SHARE_STOPPED ? 0 : tail->shares[share];
    double kept = MAX(0, 1 - ns / MAX(all_ns, 1));
    for (int share = 0; share < SHARE_COUNT; share++)
        tail->shares[share] *= share == SHARE_STOPPED ? 1 : (float)kept;
    tail->shares[to] += (float)(all_ns * (1 - kept));
}

/* The host has gone on queueing, so it is the device that shows where the rank stands. */
static void take_standstill(struct rank_steps_builder *builder, uint64_t step)
{
    const struct open_stream_span *open = &builder->stream.open;
    struct rank_steps *rank = builder->rank;
    struct running_kernel kernel = open->kernel;

    if (kernel.until_ns - kernel.since_ns < STANDSTILL_NS ||
        kernel.until_ns < rank_steps_end_ns(rank) - STANDSTILL_SEEN_NS)
        return;
    rank->tail.number = step;
    kernel.until_ns = MAX(kernel.until_ns, rank_steps_end_ns(rank));
    charge_tail(&rank->tail, open->is_wait || kernel.may_be_wait ? SHARE_PEERS : SHARE_KERNELS,
                (double)(kernel.until_ns - kernel.since_ns));
    /* A kernel's own record says more. */
    if (!open->is_wait && !rank->running_kernel.since_ns)
        rank->running_kernel = kernel;
    if (kernel.may_be_wait)
        return;
    TABLE_EACH(communicator, group, &rank->communicators)
        communicator_follow_device(group, open->is_wait, kernel.until_ns);
}

/* A host that waits for its queue to drain begins nothing, but its device goes on ending steps. */
static void move_tail_to_device(struct rank_steps_builder *builder)
{
    const struct stream_view *stream = &builder->stream;
    struct rank_steps *rank = builder->rank;
    struct step_row *tail = &rank->tail;
    int64_t end_ns = rank_steps_end_ns(rank);

    if (stream->end_ns > stream->queued_until_ns)
        rank->began_ns = MAX(rank->began_ns, MIN(stream->end_ns, end_ns));
    if (stream->step_start_ns <= tail->start_ns || !tail->wall_ns)
        return;
    int64_t wall_ns = MAX(1, end_ns - stream->step_start_ns);
    for (int share = 0; share < SHARE_COUNT; share++)
        tail->shares[share] = MIN(tail->shares[share], (float)wall_ns);
    tail->start_ns = end_ns - wall_ns;
    tail->wall_ns = wall_ns;
    fit_parts(tail, (const int64_t[PART_COUNT]){0});
}

void stream_finish(struct rank_steps_builder *builder)
{
    struct rank_steps *rank = builder->rank;

    if (builder->stream.state != STREAM_IS_TIMED)
        return;
    const struct step_row *oldest = stream_oldest_row(builder);
    uint64_t step = oldest ? oldest->number : rank->tail.number;
    /* The device has not ended these steps, or the hook has yet to say so. */
    rank->tail.follows_dropped |= stream_pending_rows(builder) > 0;
    rank->steps.size -= stream_pending_rows(builder) * sizeof(struct step_row);
    builder->stream.pending.size = 0;
    move_tail_to_device(builder);
    take_standstill(builder, step);
}
