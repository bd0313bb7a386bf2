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

json_object *outcome_of(const struct delivery *delivery)
{
    json_object *outcome = outcome_new(delivery->file.pid, delivery->rank,
                                       delivery_state_name(delivery->state), delivery->note.text);
    int64_t start_ns = delivery->request.start_unix_ns ?: delivery->shared_start_ns;

    rpc_add_number(outcome, "jobId", delivery->job_id);
    if (start_ns)
        rpc_add_number(outcome, "startMs", start_ns / MS_NS);
    if (delivery->state <= DELIVERY_ARRIVED || delivery->state == DELIVERY_UNSEEN)
        rpc_add_text(outcome, "file", delivery->file.path);
    rpc_add_text(outcome, "traceState", delivery->trace_state);
    if (*delivery->trace_note.text)
        rpc_add_text(outcome, "traceNote", delivery->trace_note.text);
    if (delivery->has_trace_file)
        rpc_add_text(outcome, "trace", delivery->trace_path);
    return outcome;
}

static void add_jobs(json_object *reply, const struct service *service, const struct viewer *viewer)
{
    struct job {
        struct entry entry;
        int64_t id, ranks, others;
    } * job;
    struct table jobs = {0};
    json_object *array;

    TABLE_EACH(poller, poller, &service->pollers->table) {
        if (poller->role == POLLER_UNREAD ||
            !viewer_sees_user(viewer, poller->lineage.uid, &poller->lineage.container))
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

void outcomes_add_status(json_object *reply, const struct service *service,
                         const struct viewer *viewer)
{
    const struct delivery *delivery;
    json_object *array;
    size_t left = 0;

    add_jobs(reply, service, viewer);
    DL_FOREACH(service->deliveries, delivery)
        left += viewer_sees_user(viewer, delivery->file.uid, &delivery->file.container);
    array = left ? rpc_add_array(reply, "outcomes") : NULL;
    DL_FOREACH(service->deliveries, delivery)
        if (viewer_sees_user(viewer, delivery->file.uid, &delivery->file.container) &&
            left-- <= MAX_OUTCOMES_SHOWN)
            rpc_append(array, outcome_of(delivery));
}
