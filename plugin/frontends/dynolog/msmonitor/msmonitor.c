/* Applies a request to each trainer that it selects, and gathers their outcomes in one reply. */
#include "plugin/frontends/dynolog/msmonitor/private.h"

#include <inttypes.h>

#define MAX_ENDED 256
#define MAX_ENDED_OF_USER 64
#define DEFAULT_INTERVAL_S 60

struct pending_reply {
    struct pending_reply *prev, *next;
    struct msmonitor *msmonitor;
    struct rpc_call *call;
    json_object *lists;        /* "ranks": each match's outcome; "effective": accepted pids */
    unsigned references, busy; /* the reply is sent when `references` drops to 0 */
    error_text reason;         /* the first problem that any rank had */
};

/* dyno prints the whole reply, and then promises a file for each of processesMatched. */
static void send_reply(struct pending_reply *reply)
{
    json_object *json = json_object_new_object();
    json_object *effective = json_object_object_get(reply->lists, "effective");
    json_object *ranks = json_object_object_get(reply->lists, "ranks");

    rpc_add_text(json, "commandStatus", effective ? "effective" : "ineffective");
    if (*reply->reason.text) {
        rpc_add_text(json, "reason", reply->reason.text);
        log_warning_for(reply->msmonitor->service->registry->log,
                        viewer_tenant(&rpc_call_caller(reply->call)->viewer),
                        "msMonitor's request was %s: %s", effective ? "met in part" : "refused",
                        reply->reason.text);
    }
    if (effective) {
        rpc_add(json, "processesMatched", json_object_get(effective));
        rpc_add(json, "activityProfilersTriggered", json_object_get(effective));
        rpc_add_number(json, "activityProfilersBusy", reply->busy);
        rpc_add(json, "eventProfilersTriggered", json_object_new_array());
        rpc_add_number(json, "eventProfilersBusy", 0);
    }
    if (ranks)
        rpc_add(json, "ranks", json_object_get(ranks));
    rpc_reply(reply->call, json);
}

static void free_reply(struct pending_reply *reply)
{
    DL_DELETE(reply->msmonitor->replies, reply);
    json_object_put(reply->lists);
    free(reply);
}

static void unref_reply(struct pending_reply *reply)
{
    if (--reply->references)
        return;
    send_reply(reply);
    free_reply(reply);
}

static void note_reason(struct pending_reply *reply, uint32_t rank, const char *text)
{
    if (!*reply->reason.text)
        error_format(&reply->reason, "rank %u: %s", rank, text);
}

static void decline(struct pending_reply *reply, const struct trainer *trainer, const char *outcome,
                    const char *text)
{
    rpc_add_text(msmonitor_add_rank(reply->lists, "ranks", trainer->identity.job,
                                    trainer->identity.rank, trainer->pid, outcome),
                 "detail", text);
    reply->busy += !strcmp(outcome, "busy");
    note_reason(reply, trainer->identity.rank, text);
}

static void accept_session(struct pending_reply *reply, const struct session *session,
                           const char *outcome)
{
    msmonitor_add_session(reply->lists, "ranks", session, outcome);
    rpc_append(reply->lists, "effective", json_object_new_int(session->pid));
}

static void on_ready(void *context, const char *path)
{
    struct session *session = context;
    struct pending_reply *reply = session->reply;

    snprintf(session->path, sizeof(session->path), "%s", path);
    session->reply = NULL;
    accept_session(reply, session, "started");
    unref_reply(reply);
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
    if (own <= MAX_ENDED_OF_USER && all <= MAX_ENDED)
        return;
    each = own > MAX_ENDED_OF_USER ? own_oldest : msmonitor->ended;
    DL_DELETE(msmonitor->ended, each);
    free(each);
}

static void on_done(void *context, const struct recording_outcome *outcome)
{
    struct session *session = context;
    struct pending_reply *reply = session->reply;

    session->recording = NULL;
    session->trainer = NULL;
    session->reply = NULL;
    session->end = outcome->end;
    error_format(&session->outcome, "%s", outcome->text);
    if (reply) {
        if (session->is_stopping)
            accept_session(reply, session, recording_end_name(outcome->end));
        else
            msmonitor_add_session(reply->lists, "ranks", session, recording_end_name(outcome->end));
        if (outcome->end != RECORDING_DONE)
            note_reason(reply, session->rank, outcome->text);
        unref_reply(reply);
    }
    keep_ended(session->msmonitor, session);
}

static int start_session(struct pending_reply *reply, struct session *session,
                         const struct msmonitor_request *request, error_text *error)
{
    struct msmonitor_output output = request->output;
    struct msmonitor_name name = {""};
    char path[PATH_MAX + NAME_MAX + 1];
    struct recording_request recording = {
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
        /* npu-monitor may run for the job's whole life, and must not excuse every slowdown. */
        .profiler = session->is_trace ? "nputrace" : NULL,
        .on_ready = on_ready,
        .on_done = on_done,
        .context = session,
    };
    int result = recording_locate(session->trainer->registry->config, session->pid,
                                  request->directory, session->directory, error);

    if (result)
        return result;
    output.rule.interval_s = session->interval_s;
    if (session->is_trace)
        name = msmonitor_name("rankscope", session->pid, clock_ns(CLOCK_REALTIME) / MS_NS,
                              session->rank, "pb");
    snprintf(path, sizeof(path), "%s/%s", session->directory, name.text);
    return recording_start(reply->msmonitor->recorder, &recording, &session->recording, error);
}

static void start(struct pending_reply *reply, struct trainer *trainer,
                  const struct msmonitor_request *request)
{
    struct session *session = calloc(1, sizeof(*session));
    error_text error;
    int result;

    if (!session) {
        decline(reply, trainer, "failed", "out of memory");
        return;
    }
    *session = (struct session){
        .msmonitor = reply->msmonitor,
        .trainer = trainer,
        .reply = reply,
        .uid = trainer->uid,
        .container = trainer->container,
        .pid = trainer->pid,
        .rank = trainer->identity.rank,
        .is_trace = request->verb == MSMONITOR_TRACE,
        .duration_ns = request->duration_ns,
        .start_unix_ns = request->start_unix_ns,
        .steps = (uint64_t)request->iterations,
        .is_database = request->output.is_database,
        .lines_per_file = request->output.lines_per_file,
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
        result = start_session(reply, session, request, &error);
    if (result) {
        decline(reply, trainer, result == -EDQUOT ? "too-many" : "refused", error.text);
        free(session);
        return;
    }
    DL_APPEND(reply->msmonitor->running, session);
    reply->references++;
}

/* Returns the name of a flag that asks for a change that a running session cannot make, or NULL.
 * dyno sends an omitted flag as its default, so a default does not count as a change. */
static const char *fixed_flag(const struct session *session,
                              const struct msmonitor_request *request)
{
    char directory[PATH_MAX];

    if (request->duration_ns && request->duration_ns != session->duration_ns)
        return "duration";
    if (request->output.lines_per_file != MSMONITOR_DEFAULT_LINES &&
        request->output.lines_per_file != session->lines_per_file)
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

static void change(struct pending_reply *reply, struct session *session,
                   const struct msmonitor_request *request)
{
    const char *flag = fixed_flag(session, request);
    struct msmonitor_rule rule = request->output.rule;
    error_text error;

    rule.interval_s = rule.interval_s ?: session->interval_s;
    if (flag)
        error_format(&error, "--%s cannot change while npu-monitor runs; stop it first", flag);
    if (flag || recording_change(session->recording, &rule, &error)) {
        decline(reply, session->trainer, "refused", error.text);
        return;
    }
    session->interval_s = rule.interval_s;
    accept_session(reply, session, "changed");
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

/* Returns whether the request applies to this trainer. */
static bool apply(struct pending_reply *reply, struct trainer *trainer,
                  const struct msmonitor_request *request)
{
    bool is_trace = request->verb == MSMONITOR_TRACE;
    struct session *session = session_of(reply->msmonitor, trainer, is_trace);

    if (!session && !is_trace && request->verb != MSMONITOR_START)
        return false;
    if (!session) {
        start(reply, trainer, request);
    } else if (is_trace || session->reply) {
        decline(reply, trainer, "busy",
                is_trace ? "an earlier nputrace has yet to end" : "npu-monitor is still starting");
    } else if (request->verb == MSMONITOR_STOP) {
        session->is_stopping = true;
        session->reply = reply;
        reply->references++;
        recording_stop(session->recording);
    } else {
        change(reply, session, request);
    }
    return true;
}

static void apply_to_selected(struct pending_reply *reply,
                              const struct msmonitor_selection *selection,
                              const struct msmonitor_request *request)
{
    struct service *service = reply->msmonitor->service;
    int64_t matched = 0, applied = 0;
    struct trainer *trainer;

    collector_drain(service->collector, DRAIN_NOW);
    /* Starting a trace may remove exited trainers from the list, but never this live one. */
    DL_FOREACH(service->registry->trainers, trainer) {
        if (!msmonitor_selects(selection, trainer))
            continue;
        matched++;
        if (applied < selection->limit)
            applied += apply(reply, trainer, request);
        else
            decline(reply, trainer, "over-limit", "--process-limit left it out");
    }
    if (!matched)
        error_format(&reply->reason,
                     "no running trainer %swith rankscope's agent matches%s; see `rankscope ps`",
                     selection->viewer->sees_all ? "" : "of yours ",
                     request->verb == MSMONITOR_TRACE ? " --job-id, --pids and --rank-list" : "");
    else if (!applied && selection->limit)
        error_format(&reply->reason, "npu-monitor is not running; --npu-monitor-start starts it");
}

void msmonitor_handle(struct msmonitor *msmonitor, struct rpc_call *call, json_object *json,
                      const struct kineto_config *config)
{
    struct pending_reply *reply = malloc(sizeof(*reply));
    json_object *lists = reply ? json_object_new_object() : NULL;
    struct msmonitor_request request = {0};
    struct msmonitor_selection selection = {.viewer = &rpc_call_caller(call)->viewer,
                                            .ranks = &request.ranks};

    if (!lists) {
        free(reply);
        rpc_fail(call, "out of memory");
        return;
    }
    *reply = (struct pending_reply){
        .msmonitor = msmonitor, .call = call, .lists = lists, .references = 1};
    DL_APPEND(msmonitor->replies, reply);
    if (strchr(json_object_get_string(json_object_object_get(json, "config")), '#'))
        error_format(&reply->reason, "--log-file and --filter cannot hold #, which ends a line");
    else if (!msmonitor_request_read(&request, config, &reply->reason) &&
             !msmonitor_selection_read(&selection, json, &reply->reason))
        apply_to_selected(reply, &selection, &request);
    buffer_free(&request.ranks);
    unref_reply(reply);
}

void msmonitor_close(struct msmonitor *msmonitor)
{
    struct session *session, *next_session;
    struct pending_reply *reply, *next_reply;

    DL_CONCAT(msmonitor->ended, msmonitor->running);
    DL_FOREACH_SAFE(msmonitor->ended, session, next_session) {
        if (session->recording)
            recording_detach(session->recording);
        free(session);
    }
    DL_FOREACH_SAFE(msmonitor->replies, reply, next_reply)
        free_reply(reply);
}
