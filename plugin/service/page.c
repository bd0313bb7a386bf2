/* Builds the pages of a trace, and the notes on its last one. */
#include "plugin/service/trace_private.h"
#include "proto/codec/trace_file.h"

#include <stdarg.h>
#include <stdio.h>

#define PAGE_BYTES (512 * KIB)
/* So many records are looked at for one page, which keeps the thread from its rings for about 10
 * ms. */
#define PAGE_BUDGET 32768
/* The monitor's own pages cost no round trip, and a busy agent fills its ring in that time. */
#define OWN_PAGE_BUDGET 4096
#define READY_RECORDS 8192
#define MAX_NOTES (15 + HOOK_COUNT)

bool trace_is_ready(const struct trace *trace)
{
    const struct part *part;
    uint64_t backlog = 0;

    DL_FOREACH(trace->parts, part)
        backlog += part_backlog(part);
    return trace->is_closed || backlog >= READY_RECORDS;
}

static uint64_t bytes_up_to(const struct trace *trace, uint64_t share)
{
    const struct part *part;
    uint64_t bytes = 0;

    DL_FOREACH(trace->parts, part)
        bytes += MIN(store_cursor_backlog_bytes(&part->records), share);
    return bytes;
}

void trace_shorten(struct trace *trace, uint64_t bytes)
{
    uint64_t share = bytes;
    struct part *part;

    while (bytes_up_to(trace, share) > bytes)
        share -= share / 32 + 1;
    DL_FOREACH(trace->parts, part)
        store_cursor_shorten(&part->records, share);
}

static uint32_t percent_done(const struct trace *trace)
{
    const struct part *part;
    uint64_t least = 99;

    if (trace->is_ended || trace->is_opening)
        return trace->is_ended ? 100 : 0;
    if (!trace->steps)
        return trace->to_ns == NOT_YET ? 0
                                       : (uint32_t)MIN(99, (monotonic_ns() - trace->from_ns) * 100 /
                                                               (trace->to_ns - trace->from_ns));
    DL_FOREACH(trace->parts, part)
        least = MIN(least, (MAX(part->trainer->step, part->first_step) - part->first_step) * 100 /
                               trace->steps);
    return (uint32_t)least;
}

PRINTF_LIKE(3, 4)
static void add_note(Rankscope__V1__TracePage *page, struct arena *arena, const char *format, ...)
{
    va_list arguments;
    char text[768];

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    page->notes[page->n_notes++] = arena_text(arena, text);
}

static void note_kernel(const struct trace *trace, Rankscope__V1__TracePage *page,
                        struct arena *arena)
{
    static const char *const names[CLASS_COUNT] = {"scheduler", "memory"};
    const struct kernel_source *kernel = trace->service->kernel;
    const struct config *config = trace->service->registry->config;
    const char *why_missing = kernel_why_missing(kernel);
    bool wanted = false;

    for (int i = 0; i < CLASS_COUNT; i++) {
        bool configured = i == CLASS_SCHEDULER ? config->scheduler : config->memory;

        if (!selection_wants_any_of(&trace->selection, i))
            continue;
        wanted = true;
        if (!why_missing && trace->is_past && !configured)
            add_note(page, arena,
                     "%s events are missing: the monitor has them on only while a trace asks",
                     names[i]);
    }
    if (wanted && why_missing)
        add_note(page, arena, "kernel events (BPF) are missing: %s", why_missing);
    if (!wanted || why_missing)
        return;
    if (trace->unfollowed)
        add_note(page, arena, "%u trainer(s) have no kernel events; see the monitor's log",
                 trace->unfollowed);
    for (const struct hook *hook = kernel_hooks(kernel); hook < kernel_hooks(kernel) + HOOK_COUNT;
         hook++)
        if (!hook->works)
            add_note(page, arena, "events of %s are missing: %s", hook->name, hook->reason);
}

static void note_absent_ranks(const struct trace *trace, Rankscope__V1__TracePage *page,
                              struct arena *arena)
{
    const uint32_t *ranks = trace->selection.ranks.data;
    char list[256] = "";
    size_t used = 0;

    for (size_t i = 0; i < trace->ranks_found.size && used < sizeof(list) - 32; i++)
        if (!((const bool *)trace->ranks_found.data)[i])
            used += (size_t)snprintf(list + used, sizeof(list) - used, "%s%u", used ? ", " : "",
                                     ranks[i]);
    if (used)
        add_note(page, arena, "no trainer on this node has rank %s%s", list,
                 used < sizeof(list) - 32 ? "" : ", ...");
}

static void note_devices(const struct device_note *note, Rankscope__V1__TracePage *page,
                         struct arena *arena)
{
    if (note->trainers > 1)
        add_note(page, arena, "%s (likewise %u more trainer(s))", note->text.text,
                 note->trainers - 1);
    else if (note->trainers)
        add_note(page, arena, "%s", note->text.text);
}

static bool finish(const struct trace *trace, struct buffer *data, struct arena *arena,
                   Rankscope__V1__TracePage *page)
{
    page->notes = arena_alloc(arena, MAX_NOTES * sizeof(char *));
    if (!page->notes)
        return false;
    note_kernel(trace, page, arena);
    note_devices(&trace->device_notes.missing, page, arena);
    note_devices(&trace->device_notes.late, page, arena);
    note_devices(&trace->device_notes.unflushed, page, arena);
    if (trace->trainers)
        note_absent_ranks(trace, page, arena);
    if (trace->short_of_steps)
        add_note(page, arena, "%u of %u trainer(s) did not finish the steps that were asked for",
                 trace->short_of_steps, trace->trainers);
    if (trace->is_past && trace->service->registry->expired_until_ns > trace->from_ns)
        add_note(page, arena,
                 "trainers that exited in this window may be missing; see keep_exited");
    if (trace->is_past && collector_follows_another(trace->service->collector) &&
        trace->service->started_ns > trace->from_ns)
        add_note(
            page, arena,
            "the monitor was restarted in this window; trainers that exited before are missing");
    if (trace->stepping_worker)
        add_note(page, arena,
                 "the steps of process %d are left out, as it is a worker; if it is the trainer, "
                 "have it call register()",
                 trace->stepping_worker);
    if (trace->ringless)
        add_note(page, arena,
                 "the steps, markers and device records of process %d are missing; see the "
                 "monitor's log",
                 trace->ringless);
    if (trace->unsampled)
        add_note(page, arena,
                 "%u trainer(s) gave no Python stack: they are not Python, are a free-threaded "
                 "build, are stopped, or have a thread that keeps the GIL",
                 trace->unsampled);
    if (trace->out_of_memory)
        add_note(page, arena, "%u trainer(s) are missing: the monitor ran out of memory",
                 trace->out_of_memory);
    if (trace->turned_away)
        add_note(page, arena,
                 "%u trainer(s) are missing: they came while the trace was not read for too long",
                 trace->turned_away);
    return trace_append_end(data, page->notes, page->n_notes);
}

static void note_oddities(struct trace *trace, const struct trainer *trainer)
{
    const struct trainer_coverage *coverage =
        collector_coverage(trace->service->collector, trainer);

    if (coverage->ringless)
        trace->ringless = coverage->ringless;
    /* Beside a trainer that steps, a worker that calls the same code is no surprise. */
    if (coverage->stepping_worker && !trainer->has_stepped &&
        (trace->is_closed || trainer->exited_ns))
        trace->stepping_worker = coverage->stepping_worker;
}

/* Each part in turn gives a chunk and goes to the back, so that a busy one does not starve the
 * rest. */
static int read_parts(struct trace *trace, struct chunk_builder *builder, struct buffer *data)
{
    size_t budget = trace->is_monitors_own ? OWN_PAGE_BUDGET : PAGE_BUDGET, count, idle = 0;
    struct part *part;

    DL_COUNT(trace->parts, part, count);
    while (trace->parts && idle < count && budget && data->size < PAGE_BYTES) {
        int result;

        part = trace->parts;
        /* A long run may see many trainers come and go. */
        if (!part->is_closed && part->trainer->retired_ns && !trace->steps)
            trace_close_part(trace, part);
        result = part_read(part, &trace->selection, trace->clock_offset_ns, builder, &budget, data,
                           &trace->totals);
        if (result)
            return result;
        idle = part_backlog(part) ? 0 : idle + 1;
        DL_DELETE(trace->parts, part);
        note_oddities(trace, part->trainer);
        if (part_is_spent(part)) {
            trace->unsampled += part->with_samples && !part->has_sample;
            part_free(part);
        } else {
            DL_APPEND(trace->parts, part);
        }
    }
    return 0;
}

int trace_read(struct trace *trace, struct buffer *data, struct arena *arena,
               Rankscope__V1__TracePage *page, error_text *error)
{
    struct chunk_builder *builder = chunk_builder_new();
    bool built;

    /* Otherwise a client that keeps up gets its next page before a ring that is filling is read. */
    if (!trace->is_monitors_own)
        collector_drain_if_woken(trace->service->collector);
    built = builder && (trace->is_started || trace_append_version(data)) &&
            !read_parts(trace, builder, data);
    chunk_builder_free(builder);
    trace->is_started = true;
    page->last = trace->is_closed && !trace->parts;
    built = built && (!page->last || finish(trace, data, arena, page));
    page->data = (ProtobufCBinaryData){data->size, data->data};
    page->records = trace->totals.records;
    page->lost = trace->totals.lost;
    page->trainers = trace->trainers;
    page->percent = percent_done(trace);
    if (page->last || !built)
        trace_free(trace);
    return built ? 0 : fail_memory(error);
}
