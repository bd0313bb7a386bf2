/* The notes that a trace ends with, which say what it lacks and why. */
#include "plugin/service/private.h"
#include "proto/util/text.h"

#include <stdarg.h>
#include <stdio.h>

#define MAX_NOTES (15 + HOOK_COUNT)
#define DEVICE_KINDS                                                                               \
    (DEVICE_ONLY_KINDS | KIND_BIT(RANKSCOPE_API) | KIND_BIT(RANKSCOPE_COMMUNICATION))

struct notes {
    Rankscope__V1__TracePage *page;
    struct arena *arena;
};

/* Counts the trainer, and keeps the text only for the first. */
static void count_trainer(struct device_note *note, const struct trainer *trainer, const char *what)
{
    if (!note->trainers++)
        error_format(&note->text, "job %s rank %u %s", trainer->identity.job,
                     trainer->identity.rank, what);
}

static void note_no_source(struct trace *trace, const struct trainer *trainer)
{
    /* No note is needed if the program hands its device's buffers to the agent itself. */
    if (collector_has_decoder(trace->service->collector, trainer))
        return;
    count_trainer(&trace->device_missing, trainer,
                  trace->is_past ? "has no live device source on; for device records of the past, "
                                   "run `rankscope serve --device auto`"
                                 : "has no live device source on; for its device records, add "
                                   "--device (in Python, device=True)");
}

void trace_note_device(struct trace *trace, const struct trace_stream *stream)
{
    const struct trainer_device *device = stream->device;
    int64_t from_ns = stream->from_ns == NOT_YET ? trace->from_ns : stream->from_ns;
    const struct short_text offset = text_of_duration(MAX(device->since_ns - from_ns, 0));
    bool is_configured = trace->service->registry->config->device != LIVE_NONE;
    enum live_source requested = trace->device_source;
    bool is_on = device->state == LIVE_ON, has_changed = device->since_ns > from_ns;
    bool has_failed = device_state_is_failure(device->state);
    bool had_failed = device_state_is_failure(device->previous_state);
    struct device_note *note = is_on ? &trace->device_late : &trace->device_missing;
    error_text what;

    if (trace->lacks_device_option && !is_configured && !is_on)
        note_no_source(trace, stream->trainer);
    if (!requested && !(is_configured && trace->selection.kinds & DEVICE_KINDS))
        return;
    if (is_on && trace_stream_awaits_device(stream)) {
        note = &trace->device_unflushed;
        error_format(&what, "did not flush its device source, so its last records may be missing");
    } else if (is_on && has_changed) {
        error_format(&what, "has had its device source (%s) on since %s into the window%s%s",
                     device_source_names[device->source], offset.text,
                     had_failed ? "; before that, " : "", had_failed ? device->reason : "");
    } else if (is_on && requested > LIVE_AUTO && requested != device->source) {
        error_format(&what, "gives its device records through %s, which was asked for first",
                     device_source_names[device->source]);
    } else if (has_failed && has_changed && device->previous_state == LIVE_ON) {
        error_format(&what, "gives no device records from %s into the window: %s", offset.text,
                     device->reason);
    } else if (has_failed || device->state == LIVE_WAITING ||
               (device->state == LIVE_ABSENT && requested)) {
        error_format(&what, "gives no device records: %s", device->reason);
    } else if (device->state == LIVE_OFF && requested) {
        error_format(&what, "gives no device records: %s",
                     device->has_agent ? "its agent did not answer" : "it has no agent");
    } else {
        return;
    }
    count_trainer(note, stream->trainer, what.text);
}

PRINTF_LIKE(2, 3)
static void add_note(const struct notes *notes, const char *format, ...)
{
    va_list arguments;
    char text[768];

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    notes->page->notes[notes->page->n_notes++] = arena_text(notes->arena, text);
}

static void note_kernel_events(const struct trace *trace, const struct notes *notes)
{
    static const char *const names[CLASS_COUNT] = {"scheduler", "memory"};
    const struct kernel_source *kernel = trace->service->kernel;
    const struct config *config = trace->service->registry->config;
    const char *why_missing = kernel_why_missing(kernel);
    const bool is_configured[CLASS_COUNT] = {config->scheduler, config->memory};
    const bool is_wanted[CLASS_COUNT] = {selection_wants_any_of(&trace->selection, CLASS_SCHEDULER),
                                         selection_wants_any_of(&trace->selection, CLASS_MEMORY)};

    if (!is_wanted[CLASS_SCHEDULER] && !is_wanted[CLASS_MEMORY])
        return;
    if (why_missing) {
        add_note(notes, "kernel events (BPF) are missing: %s", why_missing);
        return;
    }
    for (int i = 0; i < CLASS_COUNT; i++)
        if (is_wanted[i] && trace->is_past && !is_configured[i])
            add_note(notes,
                     "%s events are missing: the monitor has them on only while a trace asks",
                     names[i]);
    if (trace->unfollowed)
        add_note(notes, "%u trainer(s) have no kernel events; see the monitor's log",
                 trace->unfollowed);
    const struct hook *hooks = kernel_hooks(kernel);
    for (size_t i = 0; i < HOOK_COUNT; i++)
        if (!hooks[i].works)
            add_note(notes, "events of %s are missing: %s", hooks[i].name, hooks[i].reason);
}

static void note_absent_ranks(const struct trace *trace, const struct notes *notes)
{
    const uint32_t *ranks = trace->selection.ranks.data;
    char list[256] = "";
    size_t used = 0;

    for (size_t i = 0; i < trace->ranks_found.size && used < sizeof(list) - 32; i++)
        if (!((const bool *)trace->ranks_found.data)[i])
            used += (size_t)snprintf(list + used, sizeof(list) - used, "%s%u", used ? ", " : "",
                                     ranks[i]);
    if (used)
        add_note(notes, "no trainer on this node has rank %s%s", list,
                 used < sizeof(list) - 32 ? "" : ", ...");
}

static void note_devices(const struct device_note *note, const struct notes *notes)
{
    if (note->trainers > 1)
        add_note(notes, "%s (likewise %u more trainer(s))", note->text.text, note->trainers - 1);
    else if (note->trainers)
        add_note(notes, "%s", note->text.text);
}

bool trace_add_notes(const struct trace *trace, struct arena *arena, Rankscope__V1__TracePage *page)
{
    const struct service *service = trace->service;
    const struct notes *notes = &(struct notes){page, arena};

    page->notes = arena_alloc(arena, MAX_NOTES * sizeof(char *));
    if (!page->notes)
        return false;
    note_kernel_events(trace, notes);
    note_devices(&trace->device_missing, notes);
    note_devices(&trace->device_late, notes);
    note_devices(&trace->device_unflushed, notes);
    if (trace->trainers)
        note_absent_ranks(trace, notes);
    if (trace->short_of_steps)
        add_note(notes, "%u of %u trainer(s) did not finish the steps that were asked for",
                 trace->short_of_steps, trace->trainers);
    if (trace->is_past && service->registry->expired_until_ns > trace->from_ns)
        add_note(notes, "trainers that exited in this window may be missing; see keep_exited");
    if (trace->is_past && collector_follows_another(service->collector) &&
        service->started_ns > trace->from_ns)
        add_note(
            notes,
            "the monitor was restarted in this window; trainers that exited before are missing");
    if (trace->stepping_worker)
        add_note(notes,
                 "the steps of process %d are left out, as it is a worker; if it is the trainer, "
                 "have it call register()",
                 trace->stepping_worker);
    if (trace->ringless_pid)
        add_note(notes,
                 "the steps, markers and device records of process %d are missing; see the "
                 "monitor's log",
                 trace->ringless_pid);
    if (trace->unsampled)
        add_note(notes,
                 "%u trainer(s) gave no Python stack: they are not Python, are a free-threaded "
                 "build, are stopped, or have a thread that keeps the GIL",
                 trace->unsampled);
    if (trace->out_of_memory)
        add_note(notes, "%u trainer(s) are missing: the monitor ran out of memory",
                 trace->out_of_memory);
    if (trace->over_limit)
        add_note(notes,
                 "%u trainer(s) are missing: they came while the trace was not read for too long",
                 trace->over_limit);
    return true;
}
