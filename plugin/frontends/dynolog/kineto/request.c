/* Kineto sends no result back, so the outcome is read from its file, its polls and its process. */
#include "plugin/frontends/dynolog/kineto/request.h"

#include "plugin/frontends/dynolog/background_task.h"
#include "plugin/frontends/dynolog/recording/recording.h"

#include <stdio.h>

#define MAX_OPEN 1024
#define MAX_OPEN_OF_USER 256
#define MAX_KEPT 1024
#define MAX_KEPT_OF_USER 256
#define LOOK_NS (250 * MS_NS)
#define FIRST_LOOKS_NS SECOND_NS
#define MAX_STEPS_WAIT_NS (600 * SECOND_NS)
#define MAX_BUSY_WAIT_NS (60 * SECOND_NS)
#define WRITING_NS (10 * SECOND_NS)
#define MAX_WRITING_NS (900 * SECOND_NS)
#define TRACE_SUFFIX ".rankscope.pb"

const char *kineto_request_state_name(enum kineto_request_state state)
{
    static const char *const names[] = {
        [KINETO_REQUEST_WAITING] = "waiting",   [KINETO_REQUEST_DELIVERED] = "delivered",
        [KINETO_REQUEST_ARRIVED] = "arrived",   [KINETO_REQUEST_DIED] = "died",
        [KINETO_REQUEST_TOO_LATE] = "too-late", [KINETO_REQUEST_NEVER_POLLED] = "never-polled",
        [KINETO_REQUEST_NO_FILE] = "no-file",   [KINETO_REQUEST_UNSEEN] = "unseen",
    };

    return names[state];
}

static bool is_open(const struct kineto_request *kineto_request)
{
    return kineto_request->state <= KINETO_REQUEST_DELIVERED || kineto_request->recording;
}

static void free_kineto_request(struct kineto_request *kineto_request)
{
    DL_DELETE(kineto_request->requests->list, kineto_request);
    if (kineto_request->recording)
        recording_detach(kineto_request->recording);
    background_task_cancel(kineto_request->look);
    if (kineto_request->timer)
        event_free(kineto_request->timer);
    free(kineto_request);
}

void kineto_requests_free(struct kineto_requests *requests)
{
    struct kineto_request *kineto_request, *next;

    DL_FOREACH_SAFE(requests->list, kineto_request, next)
        free_kineto_request(kineto_request);
}

struct kineto_request *kineto_request_of(const struct kineto_requests *requests,
                                         const struct poller *poller)
{
    struct kineto_request *kineto_request, *latest = NULL;

    if (!poller->has_requests)
        return NULL;
    DL_FOREACH(requests->list, kineto_request)
        if (kineto_request->file.pid == poller->ancestry.pid &&
            kineto_request->start_ticks == poller->ancestry.start_ticks)
            latest = kineto_request;
    return latest;
}

static void set_state(struct kineto_request *kineto_request, enum kineto_request_state state)
{
    kineto_request->state = state;
    kineto_request->since_ns = monotonic_ns();
    log_for(kineto_request->service->registry->log, kineto_file_tenant(&kineto_request->file),
            state <= KINETO_REQUEST_ARRIVED ? RANKSCOPE_LOG_INFO : RANKSCOPE_LOG_WARNING,
            "Kineto trace of job id %lld rank %u (pid %d): %s: %s%s%s",
            (long long)kineto_request->job_id, kineto_request->rank, kineto_request->file.pid,
            kineto_request_state_name(state), kineto_request->file.path,
            *kineto_request->note.text ? "; " : "", kineto_request->note.text);
}

void kineto_request_end(struct kineto_request *kineto_request, enum kineto_request_state state,
                        const char *note)
{
    if (note)
        error_format(&kineto_request->note, "%s", note);
    if (kineto_request->state == KINETO_REQUEST_WAITING)
        kineto_request->trace_state = "none";
    set_state(kineto_request, state);
    event_del(kineto_request->timer);
    background_task_cancel(kineto_request->look);
    kineto_request->look = NULL;
    if (!kineto_request->may_yet_write)
        kineto_file_release(&kineto_request->file, kineto_request->service->events);
    if (kineto_request->recording && kineto_request->request.iterations)
        recording_stop(kineto_request->recording);
}

static struct poller *poller_of(const struct kineto_request *kineto_request)
{
    struct poller *poller =
        pollers_find(kineto_request->requests->pollers, kineto_request->file.pid);

    return poller && poller->ancestry.start_ticks == kineto_request->start_ticks ? poller : NULL;
}

static void on_looked(void *context, const void *file)
{
    struct kineto_request *kineto_request = context;
    const struct poller *poller = poller_of(kineto_request);
    int64_t now_ns = monotonic_ns();
    bool is_idle =
        poller && poller->is_free && poller->polled_ns > kineto_request->end_ns + WRITING_NS;
    bool is_overdue = is_idle || now_ns > kineto_request->end_ns + MAX_WRITING_NS;

    kineto_request->look = NULL;
    kineto_request->may_yet_write = is_overdue && poller && !is_idle;
    if (file)
        kineto_request->file = *(const struct kineto_file *)file;
    /* Kineto needs a second at least, so only a late first look can have found the new file. */
    if (file && kineto_request->former_change_ns < 0)
        kineto_request->former_change_ns = now_ns - kineto_request->since_ns < FIRST_LOOKS_NS
                                               ? kineto_request->file.changed_ns
                                               : 0;
    if (kineto_request->file.changed_ns &&
        kineto_request->file.changed_ns != kineto_request->former_change_ns)
        kineto_request_end(kineto_request, KINETO_REQUEST_ARRIVED, NULL);
    else if (kineto_request->has_died)
        kineto_request_end(kineto_request, KINETO_REQUEST_DIED,
                           "the process ended before its file was seen");
    else if (is_overdue && (!file || kineto_request->file.is_unseen))
        kineto_request_end(kineto_request, KINETO_REQUEST_UNSEEN,
                           "the monitor cannot look into that folder");
    else if (is_overdue)
        kineto_request_end(kineto_request, KINETO_REQUEST_NO_FILE,
                           "Kineto wrote nothing; the trainer's log may say why");
    /* One more look, since it may have written the file after this one. */
    kineto_request->has_died = !poller;
}

static void look(struct kineto_request *kineto_request)
{
    kineto_request->look = background_task_start(
        kineto_request->service->events,
        &(struct background_task_options){kineto_file_look, &kineto_request->file,
                                          sizeof(kineto_request->file), on_looked, kineto_request,
                                          kineto_file_tenant(&kineto_request->file)});
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct kineto_request *kineto_request = context;
    const struct poller *poller;
    const char *why = NULL;

    if (kineto_request->state == KINETO_REQUEST_DELIVERED) {
        if (!kineto_request->look)
            look(kineto_request);
        return;
    }
    poller = poller_of(kineto_request);
    if (!poller)
        why = "the process ended before it polled again";
    else if (poller_is_silent(poller))
        why = "the process is stopped, or no longer polls";
    else if (monotonic_ns() - kineto_request->since_ns > MAX_BUSY_WAIT_NS + poller->period_ns)
        why = "its profiler stayed busy for a minute";
    if (why && kineto_request->withdraw(kineto_request->withdraw_context, kineto_request))
        kineto_request_end(kineto_request,
                           poller ? KINETO_REQUEST_NEVER_POLLED : KINETO_REQUEST_DIED, why);
}

static void go_without_trace(struct kineto_request *kineto_request)
{
    kineto_request->trace_state = "none";
    log_info_for(kineto_request->service->registry->log, kineto_file_tenant(&kineto_request->file),
                 "pid %d gets no rankscope trace: %s", kineto_request->file.pid,
                 kineto_request->trace_note.text);
}

/* The name must not end in .json, which HolisticTraceAnalysis would take for a rank. */
static struct trainer *plan_trace(struct kineto_request *kineto_request,
                                  const struct poller *poller)
{
    struct trainer *trainer = poller ? poller_trainer(poller) : NULL;
    const char *name = basename(kineto_request->file.path), *suffix = strstr(name, ".json");
    char path[PATH_MAX];

    if (suffix)
        snprintf(path, sizeof(path), "%.*s" TRACE_SUFFIX, (int)(suffix - kineto_request->file.path),
                 kineto_request->file.path);
    else
        snprintf(path, sizeof(path), "%.4000s" TRACE_SUFFIX, kineto_request->file.path);
    if (kineto_request->request.is_memory_snapshot)
        error_format(&kineto_request->trace_note, "a memory snapshot has no timeline");
    else if (!trainer || trainer->exited_ns)
        error_format(&kineto_request->trace_note, "it has no agent, and %s",
                     !kernel_why_missing(kineto_request->service->kernel)
                         ? "is not followed as a rank"
                         : "the monitor has no probes");
    else if (!recording_locate(kineto_request->service->registry->config, kineto_request->file.pid,
                               path, kineto_request->trace_path, &kineto_request->trace_note)) {
        *kineto_request->trace_note.text = '\0';
        return trainer;
    }
    return NULL;
}

static void on_trace_ready(void *context, const char *path)
{
    struct kineto_request *kineto_request = context;

    kineto_request->trace_state = "recording";
}

static void on_trace_done(void *context, const struct recording_outcome *outcome)
{
    struct kineto_request *kineto_request = context;

    kineto_request->recording = NULL;
    kineto_request->trace_state = recording_end_name(outcome->end);
    kineto_request->has_trace_file = outcome->end == RECORDING_DONE ||
                                     (outcome->end == RECORDING_TRAINER_GONE && outcome->records);
    if (outcome->end != RECORDING_DONE || outcome->lost)
        error_format(&kineto_request->trace_note, "%s", outcome->text);
}

/* A trainer's trace has its children too. */
static bool is_covered(struct kineto_request *kineto_request, const struct trainer *trainer)
{
    const struct kineto_request *other;

    DL_FOREACH(kineto_request->requests->list, other)
        if (other->recording && other->recorded_pid == trainer->pid &&
            trainer->pid != kineto_request->file.pid &&
            other->request.start_unix_ns == kineto_request->request.start_unix_ns) {
            error_format(&kineto_request->trace_note, "its records are in %.400s",
                         other->trace_path);
            return true;
        }
    return false;
}

/* Kineto's steps are its own count, which nobody is told. Our window lasts until its file comes. */
void kineto_request_begin(struct kineto_request *kineto_request, int64_t unix_ns)
{
    const struct kineto_options *asked = &kineto_request->request;
    struct recording_request request = {
        .trainer = plan_trace(kineto_request, poller_of(kineto_request)),
        .path = kineto_request->trace_path,
        .duration_ns = asked->iterations ? MAX_STEPS_WAIT_NS : MAX(asked->duration_ns, MS_NS),
        .on_ready = on_trace_ready,
        .on_done = on_trace_done,
        .context = kineto_request,
    };
    int64_t now_ns = clock_ns(CLOCK_REALTIME);

    if (!asked->iterations)
        request.start_unix_ns =
            asked->start_unix_ns ?: unix_ns + asked->warmup_ns + KINETO_SLACK_NS;
    kineto_request->end_ns =
        monotonic_ns() + MAX(request.start_unix_ns - now_ns, 0) + request.duration_ns;
    if (asked->is_memory_snapshot)
        kineto_request->end_ns += MAX_STEPS_WAIT_NS;
    set_state(kineto_request, KINETO_REQUEST_DELIVERED);
    look(kineto_request);
    if (!request.trainer || is_covered(kineto_request, request.trainer) ||
        recording_start(kineto_request->requests->recorder, &request, &kineto_request->recording,
                        &kineto_request->trace_note)) {
        go_without_trace(kineto_request);
        return;
    }
    kineto_request->trace_state = "planned";
    kineto_request->recorded_pid = request.trainer->pid;
}

static int make_room(struct kineto_requests *requests, tenant_id tenant, error_text *error)
{
    struct kineto_request *kineto_request, *next;
    unsigned open = 0, own = 0, kept = 0, own_kept = 0;

    DL_FOREACH(requests->list, kineto_request) {
        open += is_open(kineto_request);
        own += is_open(kineto_request) && kineto_file_tenant(&kineto_request->file) == tenant;
        kept += !is_open(kineto_request);
        own_kept += !is_open(kineto_request) && kineto_file_tenant(&kineto_request->file) == tenant;
    }
    DL_FOREACH_SAFE(requests->list, kineto_request, next) {
        bool is_own = kineto_file_tenant(&kineto_request->file) == tenant;

        if (!is_open(kineto_request) && (own_kept > MAX_KEPT_OF_USER ? is_own : kept > MAX_KEPT)) {
            free_kineto_request(kineto_request);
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
                       struct poller *poller, const struct kineto_options *request,
                       const struct kineto_file *file, error_text *error)
{
    const struct timeval period = timeval_of(LOOK_NS);
    struct service *service = poller->pollers->service;
    struct kineto_request *kineto_request;
    int result = make_room(requests, kineto_file_tenant(file), error);

    if (result)
        return result;
    kineto_request = malloc(sizeof(*kineto_request));
    if (!kineto_request)
        return fail_memory(error);
    *kineto_request = (struct kineto_request){
        .requests = requests,
        .service = service,
        .start_ticks = poller->ancestry.start_ticks,
        .job_id = poller->job_id,
        .rank = poller->ancestry.identity.rank,
        .request = *request,
        .file = *file,
        .since_ns = monotonic_ns(),
        .former_change_ns = -1,
        .timer = event_new(service->events, -1, EV_PERSIST, on_timer, kineto_request),
    };
    kineto_request->request.log_file = NULL;
    DL_APPEND(requests->list, kineto_request);
    if (!kineto_request->timer || event_add(kineto_request->timer, &period)) {
        free_kineto_request(kineto_request);
        return fail_memory(error);
    }
    kineto_request->trace_state = plan_trace(kineto_request, poller) ? "planned" : "none";
    poller->has_requests = true;
    *out = kineto_request;
    return 0;
}

int kineto_requests_on_config(struct kineto_requests *requests, pid_t pid, const char *text,
                              size_t size, int64_t unix_ns, error_text *error)
{
    struct poller *poller = pollers_find(requests->pollers, pid);
    struct kineto_options request;
    struct kineto_config config;
    struct kineto_request *kineto_request;
    int result;

    if (!poller)
        return fail(error, -ENOENT, "process %d has ended, or has not polled", pid);
    result = kineto_config_parse(&config, text, size, error);
    if (!result)
        result = kineto_options_read(&request, &config, error);
    if (!result) {
        struct kineto_file file = {
            .pid = pid, .uid = poller->ancestry.uid, .container = poller->ancestry.container};

        kineto_options_file(&request, poller->ancestry.own_pids[0], file.path);
        result = kineto_request_new(&kineto_request, requests, poller, &request, &file, error);
    }
    kineto_config_free(&config);
    if (result)
        return result;
    if (kineto_options_are_late(&request, unix_ns))
        kineto_request_end(kineto_request, KINETO_REQUEST_TOO_LATE, KINETO_TOO_LATE);
    else
        kineto_request_begin(kineto_request, unix_ns);
    return 0;
}
