/* Gives a trace a trainer's rows from the step table, without the names that its viewer may not
 * see. */
#include "plugin/service/private.h"
#include "plugin/verdict/steps/codec.h"
#include "proto/codec/wire.h"

void service_set_row_source(struct service *service, struct row_source source)
{
    service->rows = source;
}

static void redact(struct selection *selection, struct rank_steps *rank)
{
    if (selection->viewer.sees_foreign_names)
        return;
    TABLE_EACH(contributor, thread, &rank->threads) {
        const struct contributor *process = rank_steps_thread(rank, thread->pid);
        bool is_own = thread->is_own || (process && process->is_own);

        if (!is_own && !selection_sees_process(selection, thread->pid))
            memset(thread->comm, 0, sizeof(thread->comm));
    }
}

static bool encode_rows(struct trace_stream *stream)
{
    struct trace *trace = stream->trace;
    const struct row_source *source = &trace->service->rows;
    struct rank_steps *rank = source->take(source->context, stream->trainer, trace->step_window);

    if (!rank)
        return false;
    redact(&trace->selection, rank);
    bool ok = rank_steps_append_to_trace(rank, &stream->rows);
    rank_steps_free(rank);
    return ok;
}

int trace_stream_read_rows(struct trace_stream *stream, struct buffer *page)
{
    struct buffer *rows = &stream->rows;
    struct wire_field field;

    if (!rows->size && !encode_rows(stream))
        return -ENOMEM;
    const uint8_t *begin = rows->data;
    size_t size = (size_t)(wire_get(begin, begin + rows->size, &field) - begin);
    if (!buffer_append(page, begin, size))
        return -ENOMEM;
    buffer_drop_front(rows, size);
    stream->owes_rows = rows->size;
    return 0;
}
