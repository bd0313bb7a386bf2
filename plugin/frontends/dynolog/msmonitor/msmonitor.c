/* Carries a request out on each trainer that it matches, and gathers their outcomes in one reply.
 */
#include "plugin/frontends/dynolog/msmonitor/private.h"

#include <inttypes.h>

#define MAX_ENDED 256
#define MAX_ENDED_OF_USER 64
#define DEFAULT_INTERVAL_S 60

struct answer {
    struct answer *prev, *next;
    struct msmonitor *msmonitor;
    struct rpc_call *call;
    json_object *ranks, *effective; /* arrays: of every match's outcome, and of pids */
    unsigned awaited, busy;
    error_text reason; /* the first that any rank had */
};

/* dyno prints the whole reply, and then promises a file for each of processesMatched. */
static void send_answer(struct answer *answer)
{
    json_object *reply = json_object_new_object();
    bool is_effective = json_object_array_length(answer->effective);

    rpc_add_text(reply, "commandStatus", is_effective ? "effective" : "ineffective");
    if (*answer->reason.text) {
        rpc_add_text(reply, "reason", answer->reason.text);
        log_warning_for(answer->msmonitor->service->registry->log,
                        viewer_tenant(&rpc_call_caller(answer->call)->viewer),
                        "msMonitor's request was %s: %s", is_effective ? "met in part" : "refused",
                        answer->reason.text);
    }
    if (is_effective && reply) {
        json_object_object_add(reply, "processesMatched", json_object_get(answer->effective));
        json_object_object_add(reply, "activityProfilersTriggered",
                               json_object_get(answer->effective));
        rpc_add_number(reply, "activityProfilersBusy", answer->busy);
        rpc_add_array(reply, "eventProfilersTriggered");
        rpc_add_number(reply, "eventProfilersBusy", 0);
    }
    if (json_object_array_length(answer->ranks) && reply)
        json_object_object_add(reply, "ranks", json_object_get(answer->ranks));
    rpc_reply(answer->call, reply);
}

static void free_answer(struct answer *answer)
{
    DL_DELETE(answer->msmonitor->answers, answer);
    json_object_put(answer->ranks);
    json_object_put(answer->effective);
    free(answer);
}

static void release_answer(struct answer *answer)
{
    if (--answer->awaited)
        return;
    send_answer(answer);
    free_answer(answer);
}

static void note_reason(struct answer *answer, uint32_t rank, const char *text)
{
    if (!*answer->reason.text)
        error_format(&answer->reason, "rank %u: %s", rank, text);
}

static void decline(struct answer *answer, const struct trainer *trainer, const char *outcome,
                    const char *text)
{
    rpc_add_text(msmonitor_add_rank(answer->ranks, trainer->identity.job, trainer->identity.rank,
                                    trainer->pid, outcome),
                 "detail", text);
    answer->busy += !strcmp(outcome, "busy");
    note_reason(answer, trainer->identity.rank, text);
}

static void accept_session(struct answer *answer, const struct session *session,
                           const char *outcome)
{
    msmonitor_add_session(answer->ranks, session, outcome);
    rpc_append(answer->effective, json_object_new_int(session->pid));
}

static void on_ready(void *context, const char *path)
{
    struct session *session = context;
    struct answer *answer = session->answer;

    snprintf(session->path, sizeof(session->path), "%s", path);
    session->answer = NULL;
    accept_session(answer, session, "started");
    release_answer(answer);
}

static void keep_ended(struct msmonitor *msmonitor, struct session *session)
{
    tenant_id tenant = tenant_of(session->uid, &session->container);
    struct session *each, *own_oldest = NULL;
    size_t all = 0, own = 0;

    DL_DELETE(msmonitor->running, session);
    DL_APPEND(msmonitor->ended, session);
    DL_FOREACH(msmonitor->ended, each) {
        all++;
        if (tenant_of(each->uid, &each->container) == tenant && !own++)
            own_oldest = each;
    }
    each = own > MAX_ENDED_OF_USER ? own_oldest : all > MAX_ENDED ? msmonitor->ended : NULL;
    if (each)
        DL_DELETE(msmonitor->ended, each);
    free(each);
}

static void on_done(void *context, const struct recording_outcome *outcome)
{
    struct session *session = context;
    struct answer *answer = session->answer;

    session->recording = NULL;
    session->trainer = NULL;
    session->answer = NULL;
    session->end = outcome->end;
    error_format(&session->outcome, "%s", outcome->text);
    if (answer) {
        if (session->is_stopping)
            accept_session(answer, session, recording_end_name(outcome->end));
        else
            msmonitor_add_session(answer->ranks, session, recording_end_name(outcome->end));
        if (outcome->end != RECORDING_DONE)
            note_reason(answer, session->rank, outcome->text);
        release_answer(answer);
    }
    keep_ended(session->msmonitor, session);
}

static int start_session(struct answer *answer, struct session *session,
                         const struct msmonitor_request *request, error_text *error)
{
    struct msmonitor_output output = request->output;
    char path[PATH_MAX + NAME_MAX + 1];
    struct recording_request order = {
        .trainer = session->trainer,
        .path = path,
        .makes_directories = true,
        .msmonitor = session->is_trace ? NULL : &output,
        .start_unix_ns = request->start_unix_ns,
        .duration_ns = request->duration_ns,
        .steps = session->steps,
        .first_step = (uint64_t)MAX(request->start_step, 0),
        .kinds = request->kinds,
        .device = !session->is_trace || request->with_device ? "auto" : "off",
        .stacks = request->with_stacks,
        .on_ready = on_ready,
        .on_done = on_done,
        .context = session,
    };
    int result = recording_locate(session->trainer->registry->config, session->pid,
                                  request->directory, session->directory, error);

    if (result)
        return result;
    output.rule.interval_s = session->interval_s;
    snprintf(path, sizeof(path), "%s/%s", session->directory,
             session->is_trace
                 ? msmonitor_name("rankscope", session->pid, clock_ns(CLOCK_REALTIME) / MS_NS,
                                  session->rank, "pb")
                       .text
                 : "");
    return recording_start(answer->msmonitor->recorder, &order, &session->recording, error);
}

static void start(struct answer *answer, struct trainer *trainer,
                  const struct msmonitor_request *request)
{
    struct session *session = calloc(1, sizeof(*session));
    error_text error;
    int result;

    if (!session) {
        decline(answer, trainer, "failed", "out of memory");
        return;
    }
    *session = (struct session){
        .msmonitor = answer->msmonitor,
        .trainer = trainer,
        .answer = answer,
        .uid = trainer->uid,
        .container = trainer->container,
        .pid = trainer->pid,
        .rank = trainer->identity.rank,
        .is_trace = request->verb == MSMONITOR_TRACE,
        .duration_ns = request->duration_ns,
        .start_unix_ns = request->start_unix_ns,
        .steps = (uint64_t)request->iterations,
        .is_database = request->output.is_database,
        .lines_a_file = request->output.lines_a_file,
        .kept_files = request->output.kept_files,
        .interval_s = request->output.rule.interval_s ?: DEFAULT_INTERVAL_S,
    };
    memcpy(session->job, trainer->identity.job, sizeof(session->job));
    if (!*request->directory)
        result = fail(&error, -EINVAL,
                      "--log-file is empty, and rankscope sends no summaries to TensorBoard; name "
                      "a directory under %.300s",
                      trainer->registry->config->dynolog_dir);
    else if (session->steps && request->start_step >= 0 &&
             trainer->step >= (uint64_t)request->start_step)
        result = fail(&error, -ERANGE,
                      "--start-step %" PRId64 " has begun, as this is step %" PRIu64
                      "; give a later one, or -1 for the next",
                      request->start_step, trainer->step);
    else
        result = start_session(answer, session, request, &error);
    if (result) {
        decline(answer, trainer, result == -EDQUOT ? "too-many" : "refused", error.text);
        free(session);
        return;
    }
    DL_APPEND(answer->msmonitor->running, session);
    answer->awaited++;
}

/* The flag that asks for what cannot change, or NULL. An absent one comes as its default. */
static const char *fixed_flag(const struct session *session,
                              const struct msmonitor_request *request)
{
    char directory[PATH_MAX];

    if (request->duration_ns && request->duration_ns != session->duration_ns)
        return "duration";
    if (request->output.lines_a_file != MSMONITOR_DEFAULT_LINES &&
        request->output.lines_a_file != session->lines_a_file)
        return "json-rotate-log-lines";
    if (request->output.kept_files && request->output.kept_files != session->kept_files)
        return "json-rotate-log-files";
    if (!*request->directory)
        return NULL;
    if (recording_locate(session->trainer->registry->config, session->pid, request->directory,
                         directory, NULL) ||
        strcmp(directory, session->directory) != 0)
        return "log-file";
    return request->output.is_database == session->is_database ? NULL : "export-type";
}

static void change(struct answer *answer, struct session *session,
                   const struct msmonitor_request *request)
{
    const char *flag = fixed_flag(session, request);
    struct msmonitor_rule rule = request->output.rule;
    error_text error;

    rule.interval_s = rule.interval_s ?: session->interval_s;
    if (flag)
        error_format(&error, "--%s cannot change while npu-monitor runs; stop it first", flag);
    if (flag || recording_change(session->recording, &rule, &error)) {
        decline(answer, session->trainer, "refused", error.text);
        return;
    }
    session->interval_s = rule.interval_s;
    accept_session(answer, session, "changed");
}

static struct session *session_of(const struct msmonitor *msmonitor, const struct trainer *trainer,
                                  bool is_trace)
{
    struct session *session;

    DL_FOREACH(msmonitor->running, session)
        if (session->trainer == trainer && session->is_trace == is_trace && !session->is_stopping)
            break;
    return session;
}

/* False if the request does not concern it. */
static bool carry_out(struct answer *answer, struct trainer *trainer,
                      const struct msmonitor_request *request)
{
    bool is_trace = request->verb == MSMONITOR_TRACE;
    struct session *session = session_of(answer->msmonitor, trainer, is_trace);

    if (!session && !is_trace && request->verb != MSMONITOR_START)
        return false;
    if (!session) {
        start(answer, trainer, request);
    } else if (is_trace || session->answer) {
        decline(answer, trainer, "busy",
                is_trace ? "an earlier nputrace has yet to end" : "npu-monitor is still starting");
    } else if (request->verb == MSMONITOR_STOP) {
        session->is_stopping = true;
        session->answer = answer;
        answer->awaited++;
        recording_stop(session->recording);
    } else {
        change(answer, session, request);
    }
    return true;
}

static void carry_out_on_all(struct answer *answer, const struct matching *matching,
                             const struct msmonitor_request *request)
{
    struct service *service = answer->msmonitor->service;
    int64_t matched = 0, concerned = 0;
    struct trainer *trainer;

    collector_drain(service->collector, DRAIN_NOW);
    /* Starting a trace may drop trainers from the list, but never one that lives. */
    DL_FOREACH(service->registry->trainers, trainer) {
        if (!msmonitor_matches(matching, trainer))
            continue;
        matched++;
        if (concerned < matching->limit)
            concerned += carry_out(answer, trainer, request);
        else
            decline(answer, trainer, "over-limit", "--process-limit left it out");
    }
    if (!matched)
        error_format(&answer->reason,
                     "no running trainer %swith rankscope's agent matches%s; see `rankscope ps`",
                     matching->viewer->sees_all ? "" : "of yours ",
                     request->verb == MSMONITOR_TRACE ? " --job-id, --pids and --rank-list" : "");
    else if (!concerned && matching->limit)
        error_format(&answer->reason, "npu-monitor is not running; --npu-monitor-start starts it");
}

void msmonitor_handle(struct msmonitor *msmonitor, struct rpc_call *call, json_object *json,
                      const struct kineto_config *config)
{
    struct answer *answer = calloc(1, sizeof(*answer));
    struct msmonitor_request request = {0};
    struct matching matching = {.viewer = &rpc_call_caller(call)->viewer, .ranks = &request.ranks};

    if (answer) {
        *answer = (struct answer){.msmonitor = msmonitor,
                                  .call = call,
                                  .ranks = json_object_new_array(),
                                  .effective = json_object_new_array(),
                                  .awaited = 1};
        DL_APPEND(msmonitor->answers, answer);
    }
    if (!answer || !answer->ranks || !answer->effective) {
        if (answer)
            free_answer(answer);
        rpc_fail(call, "out of memory");
        return;
    }
    if (strchr(json_object_get_string(json_object_object_get(json, "config")), '#'))
        error_format(&answer->reason, "--log-file and --filter cannot hold #, which ends a line");
    else if (!msmonitor_request_read(&request, config, &answer->reason) &&
             !msmonitor_read_matching(&matching, json, &answer->reason))
        carry_out_on_all(answer, &matching, &request);
    buffer_free(&request.ranks);
    release_answer(answer);
}

struct msmonitor *msmonitor_new(struct service *service, struct recorder *recorder)
{
    struct msmonitor *msmonitor = malloc(sizeof(*msmonitor));

    if (msmonitor)
        *msmonitor = (struct msmonitor){.service = service, .recorder = recorder};
    return msmonitor;
}

void msmonitor_free(struct msmonitor *msmonitor)
{
    struct session *session, *next_session;
    struct answer *answer, *next_answer;

    if (!msmonitor)
        return;
    DL_CONCAT(msmonitor->ended, msmonitor->running);
    DL_FOREACH_SAFE(msmonitor->ended, session, next_session) {
        if (session->recording)
            recording_detach(session->recording);
        free(session);
    }
    DL_FOREACH_SAFE(msmonitor->answers, answer, next_answer)
        free_answer(answer);
    free(msmonitor);
}
