/* Writes a trace's pages to a file. Gap records count the records that could not be written. */
#include "plugin/cli/common/download.h"

#include "plugin/analysis/catalog.h"
#include "plugin/cli/common/cli.h"
#include "proto/util/text.h"

#include <inttypes.h>

struct download {
    const struct download_options *options;
    struct download_totals *totals;
    struct buffer held; /* the pages from before the first trainer appeared */
    bool is_stopped;

    int write_result; /* not 0 once a write has failed */
    error_text write_error;
    uint64_t pages_size;     /* the bytes of the pages written before the failure */
    struct catalog trainers; /* the trainers in the pages dropped after the failure */
    struct table gaps;       /* of struct trainer_gap, by shard */
    struct buffer trace_end; /* the TraceEnd message, if its page was dropped */
};

struct trainer_gap {
    struct entry entry;
    const struct rankscope_trainer *trainer;
    activity_t gap;
};

int download_each_page(struct rankscope_client *client, page_fn visit, void *context,
                       error_text *error)
{
    for (bool is_last = false; !is_last;) {
        const struct rankscope_page *page;
        int result = rankscope_trace_next(client, &page, error);

        if (result)
            return result;
        is_last = page->last;
        result = visit(context, page, error);
        if (result)
            return result;
    }
    return 0;
}

static int drop_record(void *context, const struct rankscope_trainer *trainer,
                       const activity_t *record)
{
    struct download *download = context;
    const struct catalog_shard *shard = catalog_shard_of(&download->trainers, trainer);
    struct trainer_gap *row =
        shard ? table_get(&download->gaps, &shard, sizeof(void *), sizeof(*row), SIZE_MAX) : NULL;

    if (!row)
        return -ENOMEM;
    if (!row->trainer) {
        row->trainer = &shard->trainer;
        row->gap = activity_gap("disk", 0, record->end_ns, record->end_ns);
        row->gap.unix_time = true;
    }
    /* The Gap spans only end times, or one long sleep would stretch it over complete steps. */
    row->gap.start_ns = MIN(row->gap.start_ns, record->end_ns);
    row->gap.end_ns = MAX(row->gap.end_ns, record->end_ns);
    row->gap.lost += record->kind == RANKSCOPE_GAP ? record->lost : 1;
    download->totals->dropped += record->kind != RANKSCOPE_GAP;
    return 0;
}

static int drop_page(struct download *download, const struct rankscope_page *page,
                     error_text *error)
{
    struct trace_reader reader;
    struct chunk chunk;
    size_t end_offset = 0;

    if (!page->size)
        return 0;
    int result = trace_reader_open_page(&reader, page->data, page->size);
    while (!result && trace_reader_next(&reader, false, &chunk, NULL) > 0) {
        result = chunk_each(&chunk, drop_record, download);
        end_offset = reader.offset;
    }
    trace_reader_close(&reader);
    if (result)
        return fail_memory(error);
    if (page->last && !buffer_append(&download->trace_end, (const char *)page->data + end_offset,
                                     page->size - end_offset))
        return fail_memory(error);
    return 0;
}

/* False when out of memory. */
static bool append_gaps(const struct download *download, struct buffer *out)
{
    struct chunk_builder *builder = chunk_builder_new();
    int result = builder ? 0 : -ENOMEM;

    TABLE_EACH(trainer_gap, row, &download->gaps) {
        if (!result)
            result = chunk_builder_add(builder, &row->gap);
        if (!result)
            result = chunk_builder_finish(builder, row->trainer, 0, out);
    }
    chunk_builder_free(builder);
    return !result && buffer_append(out, download->trace_end.data, download->trace_end.size);
}

/* Ends a regular file after its last complete page, replacing any earlier ending. */
static int write_ending(const struct download *download, bool with_gaps)
{
    struct trace_output *output = download->options->output;
    int result = trace_output_truncate(output, download->pages_size);
    char note[sizeof(error_text)];
    struct buffer ending = {0};
    error_text text;

    if (result)
        return result;
    error_format(&text, "the trace ends early: %s", download->write_error.text);
    text_repair(note, sizeof(note), text.text);
    bool ok = download->pages_size || trace_append_version(&ending);
    if (ok && with_gaps)
        ok = append_gaps(download, &ending);
    if (ok)
        ok = trace_append_end(&ending, (char *[]){note}, 1);
    result = ok ? trace_output_write(output, ending.data, ending.size, NULL) : -ENOMEM;
    buffer_free(&ending);
    return result;
}

static void write_page(struct download *download, const struct rankscope_page *page)
{
    struct trace_output *output = download->options->output;
    error_text *error = &download->write_error;
    int result =
        trace_output_write_if_room(output, download->held.data, download->held.size, error);

    buffer_free(&download->held);
    if (!result)
        result = trace_output_write_if_room(output, page->data, page->size, error);
    download->write_result = result;
    download->pages_size = trace_output_size(output);
    if (!result)
        return;
    /* End the file now, since this process may be killed long before the Gaps are known. */
    write_ending(download, false);
    if (download->options->on_write_failure)
        download->options->on_write_failure(error);
}

static int stop_if_due(struct download *download, error_text *error)
{
    const struct download_options *options = download->options;
    bool has_failed = download->write_result && !options->on_write_failure;

    if (download->is_stopped)
        return 0;
    download->is_stopped = has_failed || __atomic_load_n(options->stop, __ATOMIC_ACQUIRE);
    return download->is_stopped ? rankscope_trace_stop(options->client, error) : 0;
}

static int on_page(void *context, const struct rankscope_page *page, error_text *error)
{
    struct download *download = context;
    const struct download_options *options = download->options;
    int result = 0;

    download->totals->last = page;
    if (options->shows_progress)
        cli_progress("tracing: %u%%, %u trainer(s), %" PRIu64 " records", page->percent,
                     page->trainers, page->records);
    if (options->needs_trainer && !page->trainers) {
        if (page->last)
            return -ESRCH;
        if (!buffer_append(&download->held, page->data, page->size))
            return fail_memory(error);
        return stop_if_due(download, error);
    }
    if (!download->write_result)
        write_page(download, page);
    if (download->write_result)
        result = drop_page(download, page, error);
    if (!result && options->visit)
        result = rankscope_page_read(page, options->visit, options->context, error);
    if (result || page->last)
        return result;
    return stop_if_due(download, error);
}

static void close_output(struct download *download)
{
    const struct download_options *options = download->options;

    if (download->write_result && write_ending(download, true))
        write_ending(download, false);
    download->totals->size = trace_output_size(options->output);
    download->totals->is_named_file = trace_output_is_named_file(options->output);
    if (download->write_result) {
        trace_output_close(options->output, NULL);
        return;
    }
    /* NFS may report a full disk only now. */
    download->write_result = trace_output_close(options->output, &download->write_error);
    if (download->write_result && options->on_write_failure)
        options->on_write_failure(&download->write_error);
}

int download_to_file(const struct download_options *options, struct download_totals *totals,
                     error_text *error)
{
    struct download download = {.options = options, .totals = totals};
    int result = stop_if_due(&download, error);

    *totals = (struct download_totals){0};
    if (!result)
        result = download_each_page(options->client, on_page, &download, error);
    close_output(&download);
    totals->has_write_failure = download.write_result;
    buffer_free(&download.held);
    buffer_free(&download.trace_end);
    table_clear(&download.gaps);
    catalog_free(&download.trainers);
    if (result || !download.write_result || options->on_write_failure)
        return result;
    return fail(error, download.write_result, "%s", download.write_error.text);
}

void download_print_totals(const struct download_totals *totals, const char *path)
{
    const struct rankscope_page *last = totals->last;
    uint64_t lost = last->lost + totals->dropped;

    for (size_t i = 0; i < last->note_count; i++)
        cli_message("%s", last->notes[i]);
    if (!totals->size) {
        cli_message("%s is not written", path);
        return;
    }
    cli_message("wrote %s (%s): %" PRIu64 " records of %u trainer%s, %" PRIu64 " lost%s", path,
                text_of_size(totals->size).text, last->records - totals->dropped, last->trainers,
                last->trainers == 1 ? "" : "s", lost, lost ? "; its Gap records say where" : "");
}
