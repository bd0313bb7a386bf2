/* Reads one trainer's records in a trace's window from the store, and encodes them as chunks. */
#include "plugin/service/private.h"

/* Copying a trainer's rows is about as much work as reading so many records. */
#define ROWS_BUDGET 4096

/* Turns on (`change` is 1) or off (-1) what the trace needs from this trainer's sources. */
static void change_demand(const struct trace_stream *stream, int change)
{
    const struct trace *trace = stream->trace;
    struct service *service = trace->service;

    /* A full-detail trace reads the detail log in place of a Sum, so the log must have all of a
     * Sum's spans or none. Hence finish the growing Sums before the log is turned on or off. */
    collector_flush_sums(service->collector, stream->trainer);
    trainer_want_detail(stream->trainer, trace->demand.full_detail * change);
    kernel_want_stacks(service->kernel, stream->trainer, trace->demand.stacks * change);
    if (trace->with_samples) {
        control_of(service, stream->trainer)->sample_windows += (unsigned)change;
        service_notify_agents(service);
        collector_want_samples(service->collector, stream->trainer, change);
    }
    devices_want(service, stream->trainer, trace->device_source, change);
}

void trace_add_stream(struct trace *trace, struct trainer *trainer)
{
    const struct service *service = trace->service;
    const uint32_t *ranks = trace->selection.ranks.data;
    bool in_full = trace->demand.full_detail;
    struct trace_stream *stream = malloc(sizeof(*stream));
    struct store_log *detail = stream && in_full ? trainer_open_detail(trainer) : NULL;
    int64_t followed_ns = collector_coverage(service->collector, trainer)->followed_ns;
    int64_t now_ns = monotonic_ns();

    if (!stream || (in_full && !detail)) {
        free(stream);
        trace->out_of_memory++;
        return;
    }
    *stream = (struct trace_stream){
        .trace = trace,
        .trainer = trainer,
        .device = devices_of(service, trainer),
        .from_ns = trace->steps && !trainer->is_attached ? NOT_YET : trace->from_ns,
        .to_ns = trace->to_ns,
    };
    for (int i = 0; i < CLASS_COUNT; i++)
        if (followed_ns && kernel_on_since_ns(service->kernel, i))
            stream->since_ns[i] = MAX(followed_ns, kernel_on_since_ns(service->kernel, i));
    trainer_ref(trainer);
    change_demand(stream, 1);
    stream->device_serial = stream->device->serial;
    if (in_full)
        store_cursor_open(&stream->detail, detail, now_ns);
    if (!trace->is_past)
        store_cursor_open(&stream->records, trainer->log, now_ns);
    else if (!trace->without_records)
        store_cursor_open_past(&stream->records, trainer->log, stream->from_ns);
    if (!trace->without_records)
        store_cursor_open_past(&stream->groups, trainer->groups, 0);

    DL_APPEND(trace->streams, stream);
    trace->trainers++;
    trace->unfollowed += !followed_ns;
    for (size_t i = 0; i < trace->ranks_found.size; i++)
        ((bool *)trace->ranks_found.data)[i] |= ranks[i] == trainer->identity.rank;
}

void trace_stream_free(struct trace_stream *stream)
{
    if (!stream->is_closed)
        change_demand(stream, -1);
    if (stream->trace->demand.full_detail)
        trainer_close_detail(stream->trainer);
    store_log_free(stream->unfinished.log);
    buffer_free(&stream->rows);
    trainer_unref(stream->trainer);
    free(stream);
}

bool trace_stream_awaits_device(const struct trace_stream *stream)
{
    return stream->device->has_agent && stream->device->requested && !stream->trainer->exited_ns &&
           stream->device->answered_serial < stream->device_serial;
}

/* Copies a span that is not in the store to the stream's `unfinished` log. If there is no room,
 * counts the span as lost in the stream's next Gap. */
static void keep(struct trace_stream *stream, const activity_t *span, int64_t at_ns)
{
    if (!stream->unfinished.log || !store_append(stream->unfinished.log, span, at_ns, false))
        stream->records.gap = activity_gap("store", stream->records.gap.lost + 1,
                                           at_ns - (span->end_ns - span->start_ns), at_ns);
}

static void keep_unfinished(void *stream, const activity_t *span)
{
    keep(stream, span, span->unix_time ? monotonic_ns() : span->end_ns);
}

struct closing {
    struct trace_stream *stream;
    int64_t clock_offset_ns;
};

/* Keeps a device task that still waits for its name, unless the task began after the window. */
static void keep_waiting(void *context, const activity_t *task)
{
    const struct closing *closing = context;

    if (task->start_ns - closing->clock_offset_ns < closing->stream->to_ns)
        keep(closing->stream, task, MIN(task->end_ns - closing->clock_offset_ns, monotonic_ns()));
}

static void keep_open_spans(struct trace_stream *stream)
{
    const struct service *service = stream->trace->service;
    struct store_log *log = store_log_new(&service->registry->scratch, stream->trainer->tenant);
    struct closing closing = {stream, registry_clock_offset_ns(service->registry)};

    if (log)
        store_cursor_open(&stream->unfinished, log, MIN(stream->from_ns, monotonic_ns()));
    collector_each_waiting(service->collector, stream->trainer, keep_waiting, &closing);
    collector_each_open(service->collector, stream->trainer, keep_unfinished, stream);
}

void trace_stream_close(struct trace_stream *stream)
{
    const struct trace *trace = stream->trace;
    const struct row_source *rows = &trace->service->rows;

    trace_note_device(stream->trace, stream);
    if (!trace->without_records)
        keep_open_spans(stream);
    /* The step table takes the stacks of open spans now, while the probes still give them. */
    if (trace->with_rows || (trace->demand.stacks && rows->mark && !stream->trainer->retired_ns))
        rows->mark(rows->context, stream->trainer);
    stream->owes_rows = trace->with_rows && !trace->is_monitors_own;
    change_demand(stream, -1);
    stream->is_closed = true;
    store_cursor_close(&stream->records);
    store_cursor_close(&stream->detail);
    store_cursor_close(&stream->groups);
}

/* Earlier groups are moved to the window's start, so they wait until that is known. */
static uint64_t groups_backlog(const struct trace_stream *stream)
{
    bool has_start = stream->trace->state != WINDOW_OPENING && stream->from_ns != NOT_YET;

    return has_start ? store_cursor_backlog(&stream->groups) : 0;
}

uint64_t trace_stream_backlog(const struct trace_stream *stream)
{
    return store_cursor_backlog(&stream->records) + store_cursor_backlog(&stream->detail) +
           store_cursor_backlog(&stream->unfinished) + groups_backlog(stream) + stream->owes_rows;
}

/* A span that only touches an edge of the window, such as the preceding step, is outside it. */
static bool is_in_window(const struct trace_stream *stream, const struct stored *record)
{
    int64_t start_ns = record->at_ns - (record->activity.end_ns - record->activity.start_ns);
    /* A device source may learn of the window's losses only in the flush that follows its end. */
    bool may_be_late = stream->to_ns && record->activity.kind == RANKSCOPE_GAP &&
                       !strcmp(record->activity.source ?: "", "device");

    return (record->at_ns > stream->from_ns || start_ns >= stream->from_ns) &&
           (start_ns < stream->to_ns || may_be_late);
}

static int finish_chunk(struct trace_stream *stream, struct chunk_builder *builder,
                        struct buffer *page)
{
    const struct trace *trace = stream->trace;
    struct rankscope_trainer trainer = trainer_describe(stream->trainer);
    int64_t *since_ns[CLASS_COUNT] = {&trainer.scheduler_since_ns, &trainer.memory_since_ns};

    for (int i = 0; i < CLASS_COUNT && stream->from_ns != NOT_YET; i++)
        if (stream->since_ns[i] && selection_wants_all_of(&trace->selection, i))
            *since_ns[i] = MAX(stream->since_ns[i], stream->from_ns) + trace->clock_offset_ns;
    stream->has_chunk = true;
    return chunk_builder_finish(builder, &trainer, trace->clock_offset_ns, page);
}

static bool next_group(struct trace_stream *stream, struct stored *record)
{
    if (!groups_backlog(stream) || !store_cursor_next(&stream->groups, record))
        return false;
    record->at_ns = MAX(record->at_ns, stream->from_ns);
    record->activity.start_ns = record->activity.end_ns = record->at_ns;
    return true;
}

/* Reads from whichever of `records` and `detail` has more unread, so that neither is evicted while
 * it waits. The unfinished spans come last. */
static bool next_record(struct trace_stream *stream, struct stored *record)
{
    bool detail_first =
        store_cursor_backlog(&stream->detail) > store_cursor_backlog(&stream->records);

    if (store_cursor_next(detail_first ? &stream->detail : &stream->records, record))
        return true;
    return store_cursor_next(&stream->unfinished, record);
}

int trace_stream_read(struct trace_stream *stream, struct chunk_builder *builder, size_t *budget,
                      struct buffer *page)
{
    struct trace *trace = stream->trace;
    struct stored record;

    /* The trainer's job or rank may have changed since the trace selected it. If it no longer
     * matches, empty its window so that its records are skipped, and send no empty chunk for it. */
    if (!selection_has_trainer(&trace->selection, stream->trainer)) {
        stream->to_ns = 0;
        stream->has_chunk = true;
        stream->owes_rows = false;
        buffer_free(&stream->rows);
    }
    if (stream->owes_rows) {
        *budget -= MIN(*budget, ROWS_BUDGET);
        stream->has_chunk = true;
        return trace_stream_read_rows(stream, page);
    }
    while (*budget && !chunk_builder_is_full(builder)) {
        bool is_from_groups = next_group(stream, &record);

        if (!is_from_groups && !next_record(stream, &record))
            break;
        --*budget;
        if (activity_stays_valid(&record.activity) && !is_from_groups)
            continue;
        if (record.has_detail && trace->demand.full_detail)
            continue;
        if (!is_in_window(stream, &record) ||
            !selection_has_record(&trace->selection, &record.activity))
            continue;
        if (record.activity.kind == RANKSCOPE_SAMPLE)
            stream->has_sample = true;
        else if (record.activity.kind == RANKSCOPE_OFF_CPU && !trace->demand.stacks)
            record.activity.user_stack = record.activity.kernel_stack = NULL;
        if (trace->without_records)
            continue;
        selection_redact(&trace->selection, &record);
        activity_to_unix_time(&record.activity, trace->clock_offset_ns);
        if (chunk_builder_add(builder, &record.activity))
            return -ENOMEM;
        trace->records += record.activity.kind != RANKSCOPE_GAP;
        trace->lost += record.activity.lost;
    }
    /* A trainer with no records still gets an empty chunk, so that the trace lists the trainer. */
    bool needs_chunk = stream->is_closed && !stream->has_chunk && !trace_stream_backlog(stream);
    if (chunk_builder_count(builder) || needs_chunk)
        return finish_chunk(stream, builder, page);
    return 0;
}
