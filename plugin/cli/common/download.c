/* The loop over a trace's pages. */
#include "plugin/cli/common/download.h"

#include "plugin/cli/common/cli.h"
#include "proto/codec/trace_file.h"
#include "proto/util/text.h"

#include <inttypes.h>

/* Ends the file after its last whole page, in place of an earlier such ending. */
static bool write_ending(struct download *download, bool with_gaps)
{
    struct output *output = &download->output;
    char note[sizeof(error_text)];
    struct buffer ending = {0};
    error_text text;
    bool ok = true;

    if (output->size > download->pages_size && !output_truncate(output, download->pages_size))
        return false;
    error_format(&text, "the trace ends early: %s", download->write_error.text);
    text_repair(note, sizeof(note), text.text);
    if (!output->size)
        ok = trace_append_version(&ending);
    if (ok && with_gaps)
        ok = unwritten_append(&download->unwritten, &ending);
    if (ok)
        ok = trace_append_end(&ending, (char *[]){note}, 1);
    if (ok)
        ok = !output_write(output, ending.data, ending.size, NULL);
    buffer_free(&ending);
    return ok;
}

static void write_page(struct download *download, const struct rankscope_page *page)
{
    struct output *output = &download->output;
    error_text *error = &download->write_error;
    int result = output_write_if_room(output, download->held.data, download->held.size, error);

    buffer_free(&download->held);
    if (!result)
        result = output_write_if_room(output, page->data, page->size, error);
    download->write_result = result;
    download->pages_size = output->size;
    if (!result)
        return;
    /* At once, as this process may be killed long before the Gaps are known. */
    if (output->is_regular)
        write_ending(download, false);
    if (download->on_write_failure)
        download->on_write_failure(error);
}

static int take_page(struct download *download)
{
    const struct rankscope_page *page;
    int result = rankscope_trace_next(download->client, &page, &download->error);

    if (result)
        return result;
    download->last = page;
    if (download->shows_progress)
        cli_progress("tracing: %u%%, %u trainer(s), %" PRIu64 " records", page->percent,
                     page->trainers, page->records);
    if (download->needs_trainer && !page->trainers) {
        if (page->last)
            return -ESRCH;
        return buffer_append(&download->held, page->data, page->size)
                   ? 0
                   : fail_memory(&download->error);
    }
    if (!download->write_result)
        write_page(download, page);
    if (download->write_result)
        result = unwritten_add(&download->unwritten, page, &download->error);
    if (!result && download->visit)
        result = rankscope_page_read(page, download->visit, download->context, &download->error);
    return result;
}

static bool must_stop(const struct download *download)
{
    if (download->write_result && !download->on_write_failure)
        return true;
    return __atomic_load_n(download->stop, __ATOMIC_ACQUIRE);
}

static void close_output(struct download *download)
{
    struct output *output = &download->output;

    if (download->write_result) {
        if (output->is_regular && !write_ending(download, true))
            write_ending(download, false);
        output_close(output, NULL);
        return;
    }
    /* NFS may report a full disk only now. */
    download->write_result = output_close(output, &download->write_error);
    if (download->write_result && download->on_write_failure)
        download->on_write_failure(&download->write_error);
}

int download_run(struct download *download)
{
    bool stopped = false;
    int result = 0;

    while (!result && !(download->last && download->last->last)) {
        if (!stopped && must_stop(download)) {
            stopped = true;
            result = rankscope_trace_stop(download->client, &download->error);
        }
        if (!result)
            result = take_page(download);
    }
    close_output(download);
    output_abandon(&download->output);
    buffer_free(&download->held);
    unwritten_free(&download->unwritten);
    if (result || !download->write_result || download->on_write_failure)
        return result;
    download->error = download->write_error;
    return download->write_result;
}

void download_report(const struct download *download)
{
    const struct rankscope_page *last = download->last;
    uint64_t lost = last->lost + download->unwritten.records;

    for (size_t i = 0; i < last->note_count; i++)
        cli_say("%s", last->notes[i]);
    if (!download->output.size) {
        cli_say("%s is not written", download->output.path);
        return;
    }
    cli_say("wrote %s (%s): %" PRIu64 " records of %u trainer%s, %" PRIu64 " lost%s",
            download->output.path, text_of_size(download->output.size).text,
            last->records - download->unwritten.records, last->trainers,
            last->trainers == 1 ? "" : "s", lost, lost ? "; its Gap records say where" : "");
}
