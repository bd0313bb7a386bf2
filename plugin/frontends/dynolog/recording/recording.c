/* Moves the pages of a trace to its file writer, and reports the outcome. */
#include "plugin/core/events.h"
#include "plugin/core/helper.h"
#include "plugin/frontends/dynolog/recording/private.h"
#include "plugin/service/trace.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>

#define TICK_NS (200 * MS_NS)
#define REAP_NS (20 * MS_NS)
#define CLOSE_TIMEOUT_NS (5 * SECOND_NS)
#define MAX_STEPS UINT64_C(1000000000000)
#define MAX_UNSENT_BYTES (2 * MIB)
#define NOTES_ARENA_BYTES MIB

const char *recording_end_name(enum recording_end end)
{
    static const char *const names[] = {
        [RECORDING_DONE] = "done",
        [RECORDING_SHORT] = "short",
        [RECORDING_TRAINER_GONE] = "trainer-gone",
        [RECORDING_REFUSED] = "refused",
        [RECORDING_DISK_FULL] = "disk-full",
        [RECORDING_WRITER_STALLED] = "writer-stalled",
        [RECORDING_WRITER_KILLED] = "writer-killed",
        [RECORDING_FAILED] = "failed",
    };

    return names[end];
}

void recording_wake(void *recording)
{
    timer_add(((struct recording *)recording)->timer, 0);
}

static void on_reap(evutil_socket_t fd, short what, void *context)
{
    struct recorder *recorder = context;

    helpers_reap(&recorder->killed, 0);
    if (recorder->killed.size)
        timer_add(recorder->on_reap, TICK_NS);
}

static void drop_trace(struct recording *recording)
{
    if (recording->is_profiling)
        trainer_end_profiling(recording->request.trainer);
    recording->is_profiling = false;
    traces_drop(recording->recorder->service, recording);
    recording->trace = NULL;
}

static void free_recording(struct recording *recording)
{
    struct recorder *recorder = recording->recorder;

    drop_trace(recording);
    file_writer_close(&recording->writer, &recorder->killed);
    timer_add(recorder->on_reap, REAP_NS);
    event_destroy(recording->timer);
    trainer_unref(recording->request.trainer);
    free(recording);
}

static void log_about(const struct recording *recording, enum rankscope_log_level level,
                      const char *what, const char *text)
{
    const struct trainer *trainer = recording->request.trainer;

    log_for(trainer->registry->log, trainer->tenant, level,
            "recording of job %s rank %u (pid %d): %s: %s", trainer->identity.job,
            trainer->identity.rank, trainer->pid, what, text);
}

static void finish(struct recording *recording, enum recording_end end, const char *text)
{
    const struct recording_outcome outcome = {end, text, recording->records, recording->lost};

    /* Unlist it first, so that it does not count against a recording that on_done starts. */
    DL_DELETE(recording->recorder->recordings, recording);
    drop_trace(recording);
    log_about(recording, end == RECORDING_DONE ? RANKSCOPE_LOG_INFO : RANKSCOPE_LOG_WARNING,
              recording_end_name(end), text);
    if (recording->request.on_done)
        recording->request.on_done(recording->request.context, &outcome);
    free_recording(recording);
}

static void finish_written(struct recording *recording)
{
    enum recording_end end = RECORDING_DONE;
    const char *remark = "";
    error_text text;

    if (*recording->failure.text) {
        finish(recording, recording->lost_trainer ? RECORDING_TRAINER_GONE : RECORDING_FAILED,
               recording->failure.text);
        return;
    }
    if (recording->lost_trainer) {
        end = RECORDING_TRAINER_GONE;
        remark = "; the trainer ended first";
    } else if (recording->is_short || recording->began_late) {
        end = RECORDING_SHORT;
        remark = "; it lacks some of the steps";
    }
    recording->records -= recording->writer.report.filtered_out;
    error_format(&text, "wrote %.300s: %" PRIu64 " records, %" PRIu64 " lost%s", recording->path,
                 recording->records, recording->lost, remark);
    finish(recording, end, text.text);
}

static enum recording_end end_of_failure(const struct file_writer *writer,
                                         enum file_writer_event event)
{
    if (event != FILE_WRITER_FAILED)
        return event == FILE_WRITER_STALLED ? RECORDING_WRITER_STALLED : RECORDING_WRITER_KILLED;
    if (writer->report.result == -ENOSPC || writer->report.result == -EDQUOT)
        return RECORDING_DISK_FULL;
    return writer->is_ready ? RECORDING_FAILED : RECORDING_REFUSED;
}

static int move_page(struct recording *recording, error_text *error)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct buffer data = {0};
    struct arena arena;

    arena_init(&arena, NOTES_ARENA_BYTES);
    int result = trace_read(recording->trace, &data, &arena, &page, error);
    recording->records = page.records;
    recording->lost = page.lost;
    for (size_t i = 0; i < page.n_notes; i++)
        log_about(recording, RANKSCOPE_LOG_INFO, "note", page.notes[i]);
    /* A monitor that is stopping cannot wait for device sources, so the trace ends incomplete. */
    if (result || page.last || (recording->recorder->is_closing && !data.size))
        drop_trace(recording);
    if (!result && data.size)
        result =
            file_writer_send(&recording->writer, FILE_WRITER_PAGE, data.data, data.size, error);
    if (!result && !recording->trace)
        result = file_writer_send(&recording->writer, FILE_WRITER_END, NULL, 0, error);
    buffer_free(&data);
    arena_release(&arena);
    return result;
}

static void cancel_file(struct recording *recording)
{
    drop_trace(recording);
    if (!recording->writer.is_ending)
        file_writer_send(&recording->writer, FILE_WRITER_CANCEL, NULL, 0, NULL);
}

/* Whether the trace waits for a device source to start: its own, or that of another rank with which
 * it must agree on a first step. */
static bool is_opening(const struct recording *recording)
{
    bool awaits_first_step = recording->request.steps && !recording->first_step;

    return recording->trace && (trace_is_opening(recording->trace) || awaits_first_step);
}

static void announce(struct recording *recording)
{
    if (recording->is_announced || !recording->writer.is_ready || recording->writer.is_ending)
        return;
    if (is_opening(recording) && !recording->recorder->is_closing)
        return;
    recording->is_announced = true;
    if (recording->request.on_ready)
        recording->request.on_ready(recording->request.context, recording->path);
}

static bool can_send_page(const struct recording *recording)
{
    return recording->trace && recording->is_announced;
}

/* Sends one page at a time. If the disk is slow, the other records wait in the store, and any that
 * the store evicts meanwhile become a Gap. */
static void pump(struct recording *recording)
{
    int64_t now_ns = monotonic_ns(), delay_ns = TICK_NS;
    bool has_room = recording->writer.is_ready && !recording->writer.unsent.size;
    bool is_due = now_ns >= recording->next_page_ns || recording->recorder->is_closing;
    int result = 0;

    if (!recording->writer.is_ending)
        result = recording_update_window(recording, &recording->failure);
    if (!result)
        announce(recording);
    if (!result && has_room && can_send_page(recording) &&
        (trace_is_ready(recording->trace) || is_due)) {
        recording->next_page_ns = now_ns + TICK_NS / 2;
        result = move_page(recording, &recording->failure);
    }
    if (result)
        cancel_file(recording);
    if (has_room && can_send_page(recording) && trace_is_ready(recording->trace))
        delay_ns = 0;
    else if (now_ns < recording->start_ns)
        delay_ns = MIN(delay_ns, recording->start_ns - now_ns);
    timer_add(recording->timer, delay_ns);
}

static void advance(evutil_socket_t fd, short what, void *context)
{
    struct recording *recording = context;
    struct file_writer *writer = &recording->writer;
    enum file_writer_event event = file_writer_poll(writer);

    if (event == FILE_WRITER_FINISHED) {
        finish_written(recording);
    } else if (event > FILE_WRITER_FINISHED) {
        finish(recording, end_of_failure(writer, event), writer->report.error.text);
    } else {
        if (event == FILE_WRITER_READY)
            memcpy(recording->path, writer->report.path, sizeof(recording->path));
        pump(recording);
    }
}

static int check_request(const struct recorder *recorder, const struct recording_request *request,
                         error_text *error)
{
    const struct trainer *trainer = request->trainer;
    size_t all = BUFFER_COUNT(&recorder->killed, pid_t), own = 0;
    const struct recording *other;

    DL_FOREACH(recorder->recordings, other) {
        all++;
        own += other->request.trainer->tenant == trainer->tenant;
    }
    if (own >= MAX_RECORDINGS_OF_USER || all >= MAX_RECORDINGS)
        return fail(error, -EDQUOT,
                    "too many recordings at once; the limit is %d for a user and %d in all",
                    MAX_RECORDINGS_OF_USER, MAX_RECORDINGS);
    if (request->steps && trainer->is_attached)
        return fail(error, -ENOTSUP,
                    "process %d has no agent, so its steps cannot be counted; ask for a duration",
                    trainer->pid);
    if (MAX(request->steps, request->first_step) > MAX_STEPS)
        return fail(error, -EINVAL, "a step's number may be at most %" PRIu64, MAX_STEPS);
    if (request->duration_ns < 0 || request->duration_ns > YEAR_NS ||
        request->start_unix_ns > clock_ns(CLOCK_REALTIME) + YEAR_NS)
        return fail(error, -EINVAL, "the window must begin within a year, and last at most one");
    return 0;
}

int recording_start(struct recorder *recorder, const struct recording_request *request,
                    struct recording **out, error_text *error)
{
    struct file_writer_request message = {.makes_directories = request->makes_directories};
    struct event_base *events = recorder->service->events;
    struct trainer *trainer = request->trainer;
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    int result = check_request(recorder, request, error);

    if (!result)
        result = recording_locate(trainer->registry->config, trainer->pid, request->path,
                                  message.path, error);
    if (result)
        return result;
    struct recording *recording = calloc(1, sizeof(*recording));
    if (!recording)
        return fail_memory(error);
    recording->recorder = recorder;
    recording->request = *request;
    recording->start_ns = monotonic_ns() + (MAX(request->start_unix_ns, now_ns) - now_ns);
    memcpy(recording->path, message.path, sizeof(message.path));
    snprintf(recording->device, sizeof(recording->device), "%s", request->device ?: "");
    if (request->msmonitor) {
        message.is_msmonitor = true;
        message.msmonitor = *request->msmonitor;
        message.pid = trainer->pid;
        message.rank = trainer->identity.rank;
        text_repair(message.host, sizeof(message.host), trainer->registry->host);
        snprintf(message.time_zone, sizeof(message.time_zone), "%s", getenv("TZ") ?: "");
        recording->request.kinds = msmonitor_rule_record_kinds(&message.msmonitor.rule);
    }
    if (request->steps && request->first_step > trainer->step)
        recording->named_step = recording_first_step(recording);
    trainer_ref(request->trainer);
    recording->timer = evtimer_new(events, advance, recording);
    result = recording->timer ? recording_update_window(recording, error) : fail_memory(error);
    if (!result)
        result = file_writer_open(&recording->writer, trainer, events, advance, recording, error);
    if (!result)
        result = file_writer_send(&recording->writer, FILE_WRITER_REQUEST, &message,
                                  sizeof(message), error);
    if (result) {
        free_recording(recording);
        return result;
    }
    DL_APPEND(recorder->recordings, recording);
    *out = recording;
    return 0;
}

int recording_change(struct recording *recording, const struct msmonitor_rule *rule,
                     error_text *error)
{
    if (recording->writer.unsent.size > MAX_UNSENT_BYTES)
        return fail(error, -EAGAIN, "its file is behind with writing; try again");
    /* Send the records so far first, so that the old rule applies to them. */
    collector_drain(recording->recorder->service->collector, DRAIN_NOW);
    if (can_send_page(recording) && move_page(recording, &recording->failure))
        cancel_file(recording);
    if (recording->writer.is_ending)
        return fail(error, -ESRCH, "its recording has just ended");
    if (file_writer_send(&recording->writer, FILE_WRITER_CHANGE, rule, sizeof(*rule), error))
        return -ENOMEM;
    recording->request.kinds = msmonitor_rule_record_kinds(rule);
    if (recording->trace)
        trace_set_kinds(recording->trace, recording->request.kinds);
    return 0;
}

void recording_stop(struct recording *recording)
{
    recording->is_stopped = true;
    recording->start_ns = MIN(recording->start_ns, monotonic_ns());
    recording_wake(recording);
}

void recording_detach(struct recording *recording)
{
    recording->request.on_ready = NULL;
    recording->request.on_done = NULL;
}

struct recorder *recorder_new(struct service *service)
{
    struct recorder *recorder = calloc(1, sizeof(*recorder));

    if (!recorder)
        return NULL;
    recorder->service = service;
    recorder->on_reap = evtimer_new(service->events, on_reap, recorder);
    if (recorder->on_reap)
        return recorder;
    free(recorder);
    return NULL;
}

void recorder_free(struct recorder *recorder)
{
    int64_t deadline_ns = monotonic_ns() + CLOSE_TIMEOUT_NS;
    struct recording *recording, *next;

    if (!recorder)
        return;
    recorder->is_closing = true;
    DL_FOREACH(recorder->recordings, recording) {
        recording_detach(recording);
        recording_stop(recording);
        if (!recording->has_begun && !*recording->failure.text) {
            error_format(&recording->failure, "the monitor stopped before the window began");
            cancel_file(recording);
        }
    }
    /* NOLINTBEGIN(clang-analyzer-unix.Malloc): finish() takes a recording out of this list. */
    while (recorder->recordings && monotonic_ns() < deadline_ns) {
        DL_FOREACH_SAFE(recorder->recordings, recording, next)
            advance(-1, 0, recording);
        poll(NULL, 0, 1);
    }
    DL_FOREACH_SAFE(recorder->recordings, recording, next)
        finish(recording, RECORDING_WRITER_STALLED,
               "the monitor stopped before the file was whole");
    /* NOLINTEND(clang-analyzer-unix.Malloc) */
    helpers_reap(&recorder->killed, 500);
    buffer_free(&recorder->killed);
    event_free(recorder->on_reap);
    free(recorder);
}
