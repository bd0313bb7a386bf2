/* Who polls, and what came of each config. */
#include "plugin/frontends/dynolog/kineto/outcomes.h"

#define MAX_JOBS_SHOWN 256
#define MAX_OUTCOMES_SHOWN 256

json_object *outcome_new(pid_t pid, uint32_t rank, const char *state, const char *note)
{
    json_object *outcome = json_object_new_object();

    rpc_add_number(outcome, "rank", rank);
    rpc_add_number(outcome, "pid", pid);
    rpc_add_text(outcome, "state", state);
    if (*note)
        rpc_add_text(outcome, "note", note);
    return outcome;
}

json_object *outcome_of(const struct kineto_request *kineto_request)
{
    json_object *outcome =
        outcome_new(kineto_request->file.pid, kineto_request->rank,
                    kineto_request_state_name(kineto_request->state), kineto_request->note.text);
    int64_t start_ns = kineto_request->request.start_unix_ns ?: kineto_request->shared_start_ns;

    rpc_add_number(outcome, "jobId", kineto_request->job_id);
    if (start_ns)
        rpc_add_number(outcome, "startMs", start_ns / MS_NS);
    if (kineto_request->state <= KINETO_REQUEST_ARRIVED ||
        kineto_request->state == KINETO_REQUEST_UNSEEN)
        rpc_add_text(outcome, "file", kineto_request->file.path);
    rpc_add_text(outcome, "traceState", kineto_request->trace_state);
    if (*kineto_request->trace_note.text)
        rpc_add_text(outcome, "traceNote", kineto_request->trace_note.text);
    if (kineto_request->has_trace_file)
        rpc_add_text(outcome, "trace", kineto_request->trace_path);
    return outcome;
}

static void add_jobs(json_object *reply, const struct pollers *pollers, const struct viewer *viewer)
{
    struct job {
        struct entry entry;
        int64_t id, ranks, others;
    } * job;
    struct table jobs = {0};
    json_object *array;

    TABLE_EACH(poller, poller, &pollers->table) {
        if (poller->role == POLLER_UNREAD ||
            !viewer_sees_user(viewer, poller->ancestry.uid, &poller->ancestry.container))
            continue;
        job = table_get(&jobs, &poller->job_id, sizeof(int64_t), sizeof(*job), MAX_JOBS_SHOWN);
        if (!job)
            continue;
        job->id = poller->job_id;
        ++*(poller->role == POLLER_RANK ? &job->ranks : &job->others);
    }
    array = table_count(&jobs) ? rpc_add_array(reply, "jobs") : NULL;
    TABLE_EACH(job, each, &jobs) {
        json_object *object = json_object_new_object();

        rpc_add_number(object, "jobId", each->id);
        rpc_add_number(object, "ranks", each->ranks);
        rpc_add_number(object, "otherProcesses", each->others);
        rpc_append(array, object);
    }
    table_clear(&jobs);
}

void outcomes_add_status(json_object *reply, const struct kineto_requests *requests,
                         const struct viewer *viewer)
{
    const struct kineto_request *kineto_request;
    json_object *array;
    size_t left = 0;

    add_jobs(reply, requests->pollers, viewer);
    DL_FOREACH(requests->list, kineto_request)
        left += viewer_sees_user(viewer, kineto_request->file.uid, &kineto_request->file.container);
    array = left ? rpc_add_array(reply, "outcomes") : NULL;
    DL_FOREACH(requests->list, kineto_request)
        if (viewer_sees_user(viewer, kineto_request->file.uid, &kineto_request->file.container) &&
            left-- <= MAX_OUTCOMES_SHOWN)
            rpc_append(array, outcome_of(kineto_request));
}
