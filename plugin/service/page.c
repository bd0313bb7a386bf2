/* Builds the pages of a trace from its streams. */
#include "plugin/service/private.h"
#include "proto/codec/trace_file.h"

#define PAGE_BYTES (512 * KIB)
/* The most records read for one page. Reading them keeps the loop from the rings for 10 ms. */
#define PAGE_BUDGET 32768
/* Smaller: the monitor's own pages cost no round trip, and a busy agent's ring fills in 10 ms. */
#define OWN_PAGE_BUDGET 4096
#define READY_RECORDS 8192

bool trace_is_ready(const struct trace *trace)
{
    uint64_t backlog = 0;

    LIST_EACH(const struct trace_stream, stream, trace->streams)
        backlog += trace_stream_backlog(stream);
    return trace->state == WINDOW_CLOSED || backlog >= READY_RECORDS;
}

static uint64_t bytes_up_to(const struct trace *trace, uint64_t share)
{
    uint64_t bytes = 0;

    LIST_EACH(const struct trace_stream, stream, trace->streams)
        bytes += MIN(store_cursor_backlog_bytes(&stream->records), share);
    return bytes;
}

void trace_shorten(struct trace *trace, uint64_t bytes)
{
    uint64_t share = bytes;

    while (bytes_up_to(trace, share) > bytes)
        share -= share / 32 + 1;
    LIST_EACH(struct trace_stream, stream, trace->streams)
        store_cursor_shorten(&stream->records, share);
}

static uint32_t percent_done(const struct trace *trace)
{
    uint64_t least = 99;

    if (trace_has_ended(trace))
        return 100;
    if (trace->state == WINDOW_OPENING || (!trace->steps && trace->to_ns == NOT_YET))
        return 0;
    if (!trace->steps)
        return (uint32_t)MIN(99, (monotonic_ns() - trace->from_ns) * 100 / trace->length_ns);
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        uint64_t done = MAX(stream->trainer->step, stream->first_step) - stream->first_step;

        least = MIN(least, done * 100 / trace->steps);
    }
    return (uint32_t)least;
}

static void note_coverage(struct trace *trace, const struct trainer *trainer)
{
    const struct trainer_coverage *coverage =
        collector_coverage(trace->service->collector, trainer);

    if (coverage->ringless_pid)
        trace->ringless_pid = coverage->ringless_pid;
    /* A worker's ignored steps deserve a note only if the trainer itself never stepped. */
    if (coverage->stepping_worker && !trainer->has_stepped &&
        (trace->state == WINDOW_CLOSED || trainer->exited_ns))
        trace->stepping_worker = coverage->stepping_worker;
}

bool trace_list_trainers(struct trace *trace, struct buffer *trainers, struct arena *arena,
                         Rankscope__V1__TracePage *page)
{
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        note_coverage(trace, stream->trainer);
        if (selection_has_trainer(&trace->selection, stream->trainer) &&
            !buffer_append(trainers, &stream->trainer, sizeof(void *)))
            return false;
    }
    return trace_add_notes(trace, arena, page);
}

/* Round-robin, a chunk at a time, so that a busy trainer does not starve the rest. */
static int read_streams(struct trace *trace, struct chunk_builder *builder, struct buffer *data)
{
    size_t budget = trace->is_monitors_own ? OWN_PAGE_BUDGET : PAGE_BUDGET, count, idle = 0;
    struct trace_stream *stream;

    DL_COUNT(trace->streams, stream, count);
    while (trace->streams && idle < count && budget && data->size < PAGE_BYTES) {
        stream = trace->streams;
        /* Close a retired trainer's stream early, or a long trace would hold every one. */
        if (!stream->is_closed && stream->trainer->retired_ns && !trace->steps)
            trace_stream_close(stream);
        int result = trace_stream_read(stream, builder, &budget, data);
        if (result)
            return result;
        idle = trace_stream_backlog(stream) ? 0 : idle + 1;
        DL_DELETE(trace->streams, stream);
        note_coverage(trace, stream->trainer);
        if (stream->is_closed && stream->has_chunk && !trace_stream_backlog(stream)) {
            trace->unsampled += trace->with_samples && !stream->has_sample;
            trace_stream_free(stream);
        } else if (stream->rows.size) {
            /* So that a slow client holds only one trainer's encoded rows. */
            DL_PREPEND(trace->streams, stream);
        } else {
            DL_APPEND(trace->streams, stream);
        }
    }
    return 0;
}

/* False when out of memory. */
static bool build_page(struct trace *trace, struct chunk_builder *builder, struct buffer *data,
                       struct arena *arena, Rankscope__V1__TracePage *page)
{
    if (!trace->has_given_page && !trace_append_version(data))
        return false;
    trace->has_given_page = true;
    if (read_streams(trace, builder, data))
        return false;
    page->last = trace->state == WINDOW_CLOSED && !trace->streams;
    if (!page->last)
        return true;
    return trace_add_notes(trace, arena, page) &&
           trace_append_end(data, page->notes, page->n_notes);
}

int trace_read(struct trace *trace, struct buffer *data, struct arena *arena,
               Rankscope__V1__TracePage *page, error_text *error)
{
    struct chunk_builder *builder = chunk_builder_new();

    /* Read a filling ring first, or a fast client's requests for pages would keep delaying it. */
    if (!trace->is_monitors_own)
        collector_drain_if_woken(trace->service->collector);
    bool ok = builder && build_page(trace, builder, data, arena, page);
    chunk_builder_free(builder);
    page->data = (ProtobufCBinaryData){data->size, data->data};
    page->records = trace->records;
    page->lost = trace->lost;
    page->trainers = trace->trainers;
    page->percent = percent_done(trace);
    if (page->last || !ok)
        trace_free(trace);
    return ok ? 0 : fail_memory(error);
}
