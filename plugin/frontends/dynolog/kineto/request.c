/* Kineto reports no result, so a request's outcome is inferred from the file and the process. */
#include "plugin/frontends/dynolog/kineto/request.h"

#include "plugin/core/events.h"
#include "plugin/frontends/dynolog/background_task.h"

#include <stdio.h>

#define MAX_OPEN 1024
#define MAX_OPEN_OF_USER 256
#define MAX_KEPT 1024
#define MAX_KEPT_OF_USER 256
#define MAX_OUTCOMES_SHOWN 256
#define STAT_PERIOD_NS (250 * MS_NS)
#define MIN_WRITE_DELAY_NS SECOND_NS
#define MAX_STEPS_WAIT_NS (600 * SECOND_NS)
#define MAX_BUSY_WAIT_NS (60 * SECOND_NS)
#define WRITING_NS (10 * SECOND_NS)
#define MAX_WRITING_NS (900 * SECOND_NS)
#define TRACE_SUFFIX ".rankscope.pb"

enum request_state {
    STATE_WAITING, /* for the next poll */
    STATE_DELIVERED,
    /* These are final. */
    STATE_ARRIVED,
    STATE_DIED,
    STATE_TOO_LATE,
    STATE_NEVER_POLLED,
    STATE_NO_FILE,
    STATE_UNSEEN,
};

static const char *const state_names[] = {
    [STATE_WAITING] = "waiting",   [STATE_DELIVERED] = "delivered",
    [STATE_ARRIVED] = "arrived",   [STATE_DIED] = "died",
    [STATE_TOO_LATE] = "too-late", [STATE_NEVER_POLLED] = "never-polled",
    [STATE_NO_FILE] = "no-file",   [STATE_UNSEEN] = "unseen",
};

struct kineto_request {
    struct kineto_request *prev, *next;
    struct kineto_requests *requests;
    struct service *service;
    enum request_state state;
    uint64_t start_ticks;
    int64_t job_id;
    uint32_t rank;
    struct kineto_options options; /* without its log_file */
    struct kineto_output file;     /* also holds the process's pid and uid */
    error_text note;               /* explains the state */

    int (*withdraw)(void *context, const struct kineto_request *request);
    void *withdraw_context;
    int64_t shared_start_ns, state_since_ns;
    int64_t end_ns;              /* when Kineto's window ends at the latest */
    int64_t old_file_changed_ns; /* ctime of an older file there; 0 if none, -1 if unknown */
    int64_t warmup_from_ns;      /* when Kineto begins to warm up; INT64_MAX once that is past */
    struct trainer *profiled;    /* from then until Kineto is done */
    bool has_died;
    bool may_yet_write; /* Kineto is still busy when we give up, so the name stays reserved */
    struct event *timer;
    struct background_task *stat_task;

    struct recording *recording;
    pid_t recorded_pid;
    char trace_path[PATH_MAX];
    bool has_trace_file;
    const char *trace_state; /* "none", "planned", "recording" or a recording_end_name() */
    error_text trace_note;
};

static bool is_open(const struct kineto_request *request)
{
    return request->state <= STATE_DELIVERED || request->recording;
}

static void end_profiling(struct kineto_request *request)
{
    if (request->profiled)
        trainer_end_profiling(request->profiled);
    request->profiled = NULL;
}

static void free_request(struct kineto_request *request)
{
    end_profiling(request);
    DL_DELETE(request->requests->list, request);
    if (request->recording)
        recording_detach(request->recording);
    background_task_cancel(request->stat_task);
    event_destroy(request->timer);
    free(request);
}

void kineto_requests_close(struct kineto_requests *requests)
{
    struct kineto_request *request, *next;

    DL_FOREACH_SAFE(requests->list, request, next)
        free_request(request);
}

bool kineto_requests_is_busy(const struct kineto_requests *requests, const struct poller *poller)
{
    const struct kineto_request *request, *latest = NULL;

    DL_FOREACH(requests->list, request)
        if (request->file.pid == poller->ancestry.pid &&
            request->start_ticks == poller->ancestry.start_ticks)
            latest = request;
    if (!latest)
        return poller->is_busy;
    if (latest->state == STATE_WAITING)
        return true;
    /* The last poll counts only if it came after the request's last change of state. */
    if (latest->state != STATE_DELIVERED)
        return poller->is_busy && poller->polled_ns > latest->state_since_ns + SECOND_NS;
    return !latest->options.iterations || poller->is_busy ||
           poller->polled_ns <= latest->state_since_ns;
}

static void set_state(struct kineto_request *request, enum request_state state)
{
    request->state = state;
    request->state_since_ns = monotonic_ns();
    log_for(request->service->registry->log, kineto_output_tenant(&request->file),
            state <= STATE_ARRIVED ? RANKSCOPE_LOG_INFO : RANKSCOPE_LOG_WARNING,
            "Kineto trace of job id %lld rank %u (pid %d): %s: %s%s%s", (long long)request->job_id,
            request->rank, request->file.pid, state_names[state], request->file.path,
            *request->note.text ? "; " : "", request->note.text);
}

static void end_request(struct kineto_request *request, enum request_state state, const char *note)
{
    if (note)
        error_format(&request->note, "%s", note);
    if (request->state == STATE_WAITING)
        request->trace_state = "none";
    set_state(request, state);
    end_profiling(request);
    event_del(request->timer);
    background_task_cancel(request->stat_task);
    request->stat_task = NULL;
    if (!request->may_yet_write)
        kineto_output_release(&request->file, request->service->events);
    if (request->recording && request->options.iterations)
        recording_stop(request->recording);
}

void kineto_request_on_too_late(struct kineto_request *request)
{
    end_request(request, STATE_TOO_LATE,
                "it polled after the start time, or too near it for Kineto's warm-up");
}

static struct poller *poller_of(const struct kineto_request *request)
{
    struct poller *poller = pollers_find(request->requests->pollers, request->file.pid);

    return poller && poller->ancestry.start_ticks == request->start_ticks ? poller : NULL;
}

/* A request ends when its file appears. If it never does, a poll shows that Kineto is done. */
static void update_profiling(struct kineto_request *request)
{
    const struct poller *poller = poller_of(request);
    const struct kineto_options *options = &request->options;
    bool is_timed = !options->iterations && !options->is_memory_snapshot;
    int64_t busy_until_ns = is_timed ? request->end_ns : request->state_since_ns;

    if (poller && monotonic_ns() >= request->warmup_from_ns) {
        request->warmup_from_ns = INT64_MAX;
        request->profiled = poller_trainer(poller);
        if (request->profiled)
            trainer_begin_profiling(request->profiled, "Kineto");
    }
    if (!poller || (!poller->is_busy && poller->polled_ns > busy_until_ns + MIN_WRITE_DELAY_NS))
        end_profiling(request);
}

static void on_stat(void *context, const void *file)
{
    struct kineto_request *request = context;
    const struct poller *poller = poller_of(request);
    int64_t now_ns = monotonic_ns();
    bool is_idle = poller && !poller->is_busy && poller->polled_ns > request->end_ns + WRITING_NS;
    bool is_early = now_ns - request->state_since_ns < MIN_WRITE_DELAY_NS;
    bool is_overdue = is_idle || now_ns > request->end_ns + MAX_WRITING_NS;

    request->stat_task = NULL;
    request->may_yet_write = is_overdue && poller && !is_idle;
    if (file)
        request->file = *(const struct kineto_output *)file;
    /* Kineto takes at least a second, so a file that is found before then is an older one. */
    if (file && request->old_file_changed_ns < 0)
        request->old_file_changed_ns = is_early ? request->file.changed_ns : 0;
    if (request->file.changed_ns && request->file.changed_ns != request->old_file_changed_ns)
        end_request(request, STATE_ARRIVED, NULL);
    else if (request->has_died)
        end_request(request, STATE_DIED, "the process ended before its file was seen");
    else if (is_overdue && (!file || request->file.is_inaccessible))
        end_request(request, STATE_UNSEEN, "the monitor cannot look into that folder");
    else if (is_overdue)
        end_request(request, STATE_NO_FILE, "Kineto wrote nothing; the trainer's log may say why");
    /* Once the process has died, stat once more: it may have written the file since this stat. */
    request->has_died = !poller;
}

static void start_stat(struct kineto_request *request)
{
    request->stat_task = background_task_start(
        request->service->events,
        &(struct background_task_options){kineto_output_stat, &request->file, sizeof(request->file),
                                          on_stat, request, kineto_output_tenant(&request->file)});
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct kineto_request *request = context;
    const char *why = NULL;

    if (request->state == STATE_DELIVERED) {
        update_profiling(request);
        if (!request->stat_task)
            start_stat(request);
        return;
    }
    const struct poller *poller = poller_of(request);
    if (!poller)
        why = "the process ended before it polled again";
    else if (poller_is_silent(poller))
        why = "the process is stopped, or no longer polls";
    else if (monotonic_ns() - request->state_since_ns > MAX_BUSY_WAIT_NS + poller->period_ns)
        why = "its profiler stayed busy for a minute";
    if (why && !request->withdraw(request->withdraw_context, request))
        end_request(request, poller ? STATE_NEVER_POLLED : STATE_DIED, why);
}

/*
 * Chooses the trace's path, and returns the trainer to record; or NULL, with the reason in
 * `trace_note`. The name must not end in .json, which HolisticTraceAnalysis would take for a rank.
 */
static struct trainer *plan_trace(struct kineto_request *request, const struct poller *poller)
{
    struct trainer *trainer = poller ? poller_trainer(poller) : NULL;
    const char *name = basename(request->file.path), *suffix = strstr(name, ".json");
    const struct service *service = request->service;
    error_text *note = &request->trace_note;
    char path[PATH_MAX];

    int length = suffix ? (int)(suffix - request->file.path) : 4000;
    snprintf(path, sizeof(path), "%.*s" TRACE_SUFFIX, length, request->file.path);
    if (request->options.is_memory_snapshot)
        return fail(note, NULL, "a memory snapshot has no timeline");
    if (!trainer || trainer->exited_ns)
        return fail(note, NULL, "it has no agent, and %s",
                    kernel_why_missing(service->kernel) ? "the monitor has no probes"
                                                        : "is not followed as a rank");
    if (recording_locate(service->registry->config, request->file.pid, path, request->trace_path,
                         note))
        return NULL;
    *note->text = '\0';
    return trainer;
}

static void on_trace_ready(void *context, const char *path)
{
    struct kineto_request *request = context;

    request->trace_state = "recording";
}

static void on_trace_done(void *context, const struct recording_outcome *outcome)
{
    struct kineto_request *request = context;

    request->recording = NULL;
    request->trace_state = recording_end_name(outcome->end);
    request->has_trace_file = outcome->end == RECORDING_DONE ||
                              (outcome->end == RECORDING_TRAINER_GONE && outcome->records);
    if (outcome->end != RECORDING_DONE || outcome->lost)
        error_format(&request->trace_note, "%s", outcome->text);
}

/* Whether this process is a child of a trainer that another request records for the same window. */
static bool is_covered(struct kineto_request *request, const struct trainer *trainer)
{
    const struct kineto_request *other;

    DL_FOREACH(request->requests->list, other)
        if (other->recording && other->recorded_pid == trainer->pid &&
            trainer->pid != request->file.pid &&
            other->options.start_unix_ns == request->options.start_unix_ns) {
            error_format(&request->trace_note, "its records are in %.400s", other->trace_path);
            return true;
        }
    return false;
}

/* Kineto does not report its step count, so a trace by steps lasts until its file appears. */
void kineto_request_on_delivered(struct kineto_request *request, int64_t unix_ns,
                                 int64_t start_unix_ns, const char *note)
{
    const struct kineto_options *options = &request->options;
    struct recording_request trace = {
        .trainer = plan_trace(request, poller_of(request)),
        .path = request->trace_path,
        .duration_ns = options->iterations ? MAX_STEPS_WAIT_NS : MAX(options->duration_ns, MS_NS),
        .on_ready = on_trace_ready,
        .on_done = on_trace_done,
        .context = request,
    };
    int64_t now_ns = clock_ns(CLOCK_REALTIME);

    if (note)
        error_format(&request->note, "%s", note);
    request->options.start_unix_ns = start_unix_ns;
    if (!options->iterations)
        trace.start_unix_ns = start_unix_ns ?: unix_ns + options->warmup_ns + KINETO_SLACK_NS;
    request->end_ns = monotonic_ns() + MAX(trace.start_unix_ns - now_ns, 0) + trace.duration_ns;
    if (options->is_memory_snapshot)
        request->end_ns += MAX_STEPS_WAIT_NS;
    request->warmup_from_ns = monotonic_ns() + MAX(trace.start_unix_ns - now_ns, 0) -
                              options->warmup_ns - KINETO_SLACK_NS;
    set_state(request, STATE_DELIVERED);
    update_profiling(request);
    start_stat(request);
    if (!trace.trainer || is_covered(request, trace.trainer) ||
        recording_start(request->requests->recorder, &trace, &request->recording,
                        &request->trace_note)) {
        request->trace_state = "none";
        log_info_for(request->service->registry->log, kineto_output_tenant(&request->file),
                     "pid %d gets no rankscope trace: %s", request->file.pid,
                     request->trace_note.text);
        return;
    }
    request->trace_state = "planned";
    request->recorded_pid = trace.trainer->pid;
}

/* Drops the oldest ended requests: the tenant's own if it has too many, else anyone's. */
static int make_room(struct kineto_requests *requests, tenant_id tenant, error_text *error)
{
    struct kineto_request *request, *next;
    unsigned open = 0, own = 0, kept = 0, own_kept = 0;

    DL_FOREACH(requests->list, request) {
        open += is_open(request);
        own += is_open(request) && kineto_output_tenant(&request->file) == tenant;
        kept += !is_open(request);
        own_kept += !is_open(request) && kineto_output_tenant(&request->file) == tenant;
    }
    DL_FOREACH_SAFE(requests->list, request, next) {
        bool is_own = kineto_output_tenant(&request->file) == tenant;
        bool is_excess = own_kept > MAX_KEPT_OF_USER ? is_own : kept > MAX_KEPT;

        if (!is_open(request) && is_excess) {
            free_request(request);
            kept--;
            own_kept -= is_own;
        }
    }
    if (open >= MAX_OPEN || own >= MAX_OPEN_OF_USER)
        return fail(error, -EDQUOT, "at most %d Kineto traces may be under way, and %d of one user",
                    MAX_OPEN, MAX_OPEN_OF_USER);
    return 0;
}

int kineto_request_new(struct kineto_request **out, struct kineto_requests *requests,
                       const struct kineto_request_params *params, error_text *error)
{
    const struct poller *poller = params->poller;
    int result = make_room(requests, kineto_output_tenant(params->file), error);

    if (result)
        return result;
    struct kineto_request *request = malloc(sizeof(*request));
    if (!request)
        return fail_memory(error);
    *request = (struct kineto_request){
        .requests = requests,
        .service = requests->service,
        .start_ticks = poller->ancestry.start_ticks,
        .job_id = poller->job_id,
        .rank = poller->ancestry.identity.rank,
        .options = *params->options,
        .file = *params->file,
        .withdraw = params->withdraw,
        .withdraw_context = params->context,
        .shared_start_ns = params->shared_start_ns,
        .state_since_ns = monotonic_ns(),
        .old_file_changed_ns = -1,
        .timer = event_new(requests->service->events, -1, EV_PERSIST, on_timer, request),
    };
    request->options.log_file = NULL;
    error_format(&request->note, "%s", params->note ?: "");
    DL_APPEND(requests->list, request);
    if (timer_add(request->timer, STAT_PERIOD_NS)) {
        free_request(request);
        return fail_memory(error);
    }
    request->trace_state = plan_trace(request, poller) ? "planned" : "none";
    *out = request;
    return 0;
}

json_object *kineto_outcome_new(pid_t pid, uint32_t rank, const char *state, const char *note)
{
    json_object *outcome = json_object_new_object();

    rpc_add_number(outcome, "rank", rank);
    rpc_add_number(outcome, "pid", pid);
    rpc_add_text(outcome, "state", state);
    if (*note)
        rpc_add_text(outcome, "note", note);
    return outcome;
}

json_object *kineto_request_outcome(const struct kineto_request *request)
{
    json_object *outcome = kineto_outcome_new(request->file.pid, request->rank,
                                              state_names[request->state], request->note.text);
    int64_t start_ns = request->options.start_unix_ns ?: request->shared_start_ns;

    rpc_add_number(outcome, "jobId", request->job_id);
    if (start_ns)
        rpc_add_number(outcome, "startMs", start_ns / MS_NS);
    if (request->state <= STATE_ARRIVED || request->state == STATE_UNSEEN)
        rpc_add_text(outcome, "file", request->file.path);
    rpc_add_text(outcome, "traceState", request->trace_state);
    if (*request->trace_note.text)
        rpc_add_text(outcome, "traceNote", request->trace_note.text);
    if (request->has_trace_file)
        rpc_add_text(outcome, "trace", request->trace_path);
    return outcome;
}

void kineto_requests_add_status(const struct kineto_requests *requests, const struct viewer *viewer,
                                json_object *reply)
{
    const struct kineto_request *request;
    size_t left = 0;

    DL_FOREACH(requests->list, request)
        left += viewer_sees_user(viewer, request->file.uid, &request->file.container);
    DL_FOREACH(requests->list, request) {
        if (!viewer_sees_user(viewer, request->file.uid, &request->file.container))
            continue;
        if (left-- <= MAX_OUTCOMES_SHOWN)
            rpc_append(reply, "outcomes", kineto_request_outcome(request));
    }
}
