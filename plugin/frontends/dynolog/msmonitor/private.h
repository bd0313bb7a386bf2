/* What the requests and the status of msMonitor's front end share. */
#pragma once

#include "plugin/frontends/dynolog/msmonitor/msmonitor.h"

/* One trainer's npu-monitor or nputrace recording. Some that have ended are kept for getStatus. */
struct session {
    struct session *prev, *next;
    struct msmonitor *msmonitor;
    struct recording *recording; /* this and `trainer` are NULL once the recording has ended */
    struct trainer *trainer;
    struct pending_reply *reply; /* waits for the recording to be ready or, if stopping, to end */
    uid_t uid;
    struct container container;
    pid_t pid;
    uint32_t rank;
    char job[MAX_JOB_BYTES + 1];
    bool is_trace, is_stopping;

    char directory[PATH_MAX], path[PATH_MAX];
    int64_t duration_ns, start_unix_ns;
    uint64_t steps;
    bool is_database;
    uint32_t interval_s, lines_per_file, kept_files;

    enum recording_end end;
    error_text outcome;
};

struct msmonitor_selection {
    const struct viewer *viewer;
    const struct buffer *ranks;
    json_object *pids;
    int64_t job_id, limit;
};

static inline bool has_living_agent(const struct trainer *trainer)
{
    return !trainer->is_attached && !trainer->exited_ns;
}

/* Set `viewer` and `ranks` first. Reads the other members from `request`, and borrows `pids`. */
int msmonitor_selection_read(struct msmonitor_selection *selection, json_object *request,
                             error_text *error);
bool msmonitor_selects(const struct msmonitor_selection *selection, const struct trainer *trainer);

/* Appends an object that names the trainer to the array `name` of `reply`, and returns it. */
json_object *msmonitor_add_rank(json_object *reply, const char *name, const char *job,
                                uint32_t rank, pid_t pid, const char *outcome);
json_object *msmonitor_add_session(json_object *reply, const char *name,
                                   const struct session *session, const char *outcome);
