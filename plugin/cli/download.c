/* The loop over a trace's pages. */
#include "plugin/cli/download.h"

#include "plugin/cli/cli.h"
#include "proto/text.h"

#include <inttypes.h>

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
    result =
        output_write(&download->output, download->held.data, download->held.size, &download->error);
    buffer_free(&download->held);
    if (!result)
        result = output_write(&download->output, page->data, page->size, &download->error);
    if (!result && download->visit)
        result = rankscope_page_read(page, download->visit, download->context, &download->error);
    return result;
}

int download_run(struct download *download)
{
    bool stopped = false;
    int result = 0, closed;

    while (!result && !(download->last && download->last->last)) {
        if (!stopped && __atomic_load_n(download->stop, __ATOMIC_ACQUIRE)) {
            stopped = true;
            result = rankscope_trace_stop(download->client, &download->error);
        }
        if (!result)
            result = take_page(download);
    }
    buffer_free(&download->held);
    if (result)
        output_abandon(&download->output);
    closed = output_close(&download->output, result ? NULL : &download->error);
    return result ? result : closed;
}

void download_report(const struct download *download)
{
    const struct rankscope_page *last = download->last;

    for (size_t i = 0; i < last->note_count; i++)
        cli_say("%s", last->notes[i]);
    cli_say("wrote %s (%s): %" PRIu64 " records of %u trainer%s, %" PRIu64 " lost%s",
            download->output.path, text_of_size(download->output.size).text, last->records,
            last->trainers, last->trainers == 1 ? "" : "s", last->lost,
            last->lost ? "; its Gap records say where" : "");
}
