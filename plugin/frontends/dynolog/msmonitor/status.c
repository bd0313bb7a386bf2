/* msMonitor's part of getStatus: the node's state as msMonitor reports it, then each recording. */
#include "plugin/frontends/dynolog/msmonitor/private.h"
#include "plugin/service/devices.h"

json_object *msmonitor_add_rank(json_object *reply, const char *name, const char *job,
                                uint32_t rank, pid_t pid, const char *outcome)
{
    json_object *entry = json_object_new_object();

    rpc_add_text(entry, "job", job);
    rpc_add_number(entry, "rank", rank);
    rpc_add_number(entry, "pid", pid);
    rpc_add_text(entry, "outcome", outcome);
    /* The extra reference keeps the entry valid if the array cannot take it. */
    rpc_append(reply, name, json_object_get(entry));
    return json_object_put(entry) ? NULL : entry;
}

json_object *msmonitor_add_session(json_object *reply, const char *name,
                                   const struct session *session, const char *outcome)
{
    json_object *entry =
        msmonitor_add_rank(reply, name, session->job, session->rank, session->pid, outcome);

    if (!session->recording) {
        rpc_add_text(entry, "detail", session->outcome.text);
        return entry;
    }
    if (*session->path)
        rpc_add_text(entry, "path", session->path);
    if (session->steps)
        rpc_add_number(entry, "start_step", (int64_t)recording_first_step(session->recording));
    const struct trainer_device *device = devices_of(session->msmonitor->service, session->trainer);
    if (device->state != LIVE_ON && *device->reason)
        rpc_add_text(entry, "noDeviceRecords", device->reason);
    return entry;
}

static bool is_waiting(const struct session *session)
{
    return session->steps ? session->trainer->step < recording_first_step(session->recording)
                          : clock_ns(CLOCK_REALTIME) < session->start_unix_ns;
}

static void list_session(json_object *reply, const struct viewer *viewer,
                         const struct session *session, const char *outcome)
{
    if (viewer_sees_user(viewer, session->uid, &session->container))
        rpc_add_text(msmonitor_add_session(reply, "npuRanks", session, outcome), "command",
                     session->is_trace ? "nputrace" : "npu-monitor");
}

void msmonitor_add_status(const struct msmonitor *msmonitor, const struct viewer *viewer,
                          json_object *reply)
{
    const struct session *session, *traced = NULL;
    const struct trainer *trainer, *latest = NULL;
    bool is_monitoring = false;

    DL_FOREACH(msmonitor->service->registry->trainers, trainer)
        if (has_living_agent(trainer) && viewer_sees(viewer, trainer) &&
            (!latest || trainer->step_times.stepped_ns > latest->step_times.stepped_ns))
            latest = trainer;
    DL_FOREACH(msmonitor->running, session) {
        if (!viewer_sees(viewer, session->trainer))
            continue;
        is_monitoring |= !session->is_trace;
        if (session->is_trace && (!traced || is_waiting(traced)))
            traced = session;
    }
    const char *idle = latest ? "Idle" : "Uninitialized";
    latest = traced ? traced->trainer : latest;
    if (traced)
        rpc_add_text(reply, "nputrace", is_waiting(traced) ? "Ready" : "Running");
    else
        rpc_add_text(reply, "nputrace", idle);
    rpc_add_text(reply, "npumonitor", is_monitoring ? "Running" : idle);
    rpc_add_number(reply, "current_step", latest ? (int64_t)latest->step : -1);
    if (traced) {
        int64_t first = traced->steps ? (int64_t)recording_first_step(traced->recording) : -1;

        rpc_add_number(reply, "start_step", first);
        rpc_add_number(reply, "stop_step", first + (int64_t)traced->steps);
    }
    DL_FOREACH(msmonitor->ended, session)
        list_session(reply, viewer, session, recording_end_name(session->end));
    DL_FOREACH(msmonitor->running, session)
        list_session(reply, viewer, session, is_waiting(session) ? "waiting" : "recording");
}
