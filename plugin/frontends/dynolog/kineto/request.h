/* One config for one process: what becomes of Kineto's file, and our own trace beside it. */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"
#include "plugin/frontends/dynolog/kineto/output_file.h"
#include "plugin/frontends/dynolog/kineto/pollers.h"

enum kineto_request_state {
    KINETO_REQUEST_WAITING, /* for the next poll */
    KINETO_REQUEST_DELIVERED,
    /* These are final. */
    KINETO_REQUEST_ARRIVED,
    KINETO_REQUEST_DIED,
    KINETO_REQUEST_TOO_LATE,
    KINETO_REQUEST_NEVER_POLLED,
    KINETO_REQUEST_NO_FILE,
    KINETO_REQUEST_UNSEEN,
};

struct kineto_requests {
    struct pollers *pollers;
    struct recorder *recorder;
    struct kineto_request *list;
};

struct kineto_request {
    struct kineto_request *prev, *next;
    struct kineto_requests *requests;
    struct service *service;
    enum kineto_request_state state;
    uint64_t start_ticks;
    int64_t job_id;
    uint32_t rank;
    struct kineto_options request; /* without its log_file */
    struct kineto_file file;       /* and the process's pid and uid */
    error_text note;               /* what there is to say about the state */

    /* Takes back the config of one that waits. False if a poll has just had it. */
    bool (*withdraw)(void *context, const struct kineto_request *kineto_request);
    void *withdraw_context;
    int64_t shared_start_ns;  /* Unix time; what the other ranks get, or 0 */
    int64_t since_ns, end_ns; /* when it got its state; when Kineto's window ends at the latest */
    int64_t former_change_ns; /* of an older file of that name; -1 until that is known */
    bool has_died;
    bool may_yet_write; /* Kineto is still busy when we give up, so the name stays reserved */
    struct event *timer;
    struct background_task *look;

    struct recording *recording;
    pid_t recorded_pid;
    char trace_path[PATH_MAX];
    bool has_trace_file;
    const char *trace_state; /* "none", "planned", "recording" or a recording_end_name() */
    error_text trace_note;
};

/*
 * "A dynolog has given this config text to this process", at that Unix time. Records the same
 * window beside Kineto's file, and logs what comes of both. Call pollers_on_poll() first.
 */
int kineto_requests_on_config(struct kineto_requests *requests, pid_t pid, const char *text,
                              size_t size, int64_t unix_ns, error_text *error);

/* The two halves of that. It stays in `requests` for a while. */
int kineto_request_new(struct kineto_request **kineto_request, struct kineto_requests *requests,
                       struct poller *poller, const struct kineto_options *request,
                       const struct kineto_file *file, error_text *error);
void kineto_request_begin(struct kineto_request *kineto_request, int64_t unix_ns);
void kineto_request_end(struct kineto_request *kineto_request, enum kineto_request_state state,
                        const char *note);
/* The poller's latest, or NULL. */
struct kineto_request *kineto_request_of(const struct kineto_requests *requests,
                                         const struct poller *poller);
/* A word for replies, such as "never-polled". */
const char *kineto_request_state_name(enum kineto_request_state state);
/* Before the recorder goes. */
void kineto_requests_free(struct kineto_requests *requests);
