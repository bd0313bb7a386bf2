/* One config for one process: what becomes of Kineto's file, and our own trace beside it. */
#pragma once

#include "plugin/frontends/dynolog/kineto/kineto_config.h"
#include "plugin/frontends/dynolog/kineto/kineto_file.h"
#include "plugin/frontends/dynolog/kineto/pollers.h"

enum delivery_state {
    DELIVERY_WAITING, /* for the next poll */
    DELIVERY_DELIVERED,
    /* These are final. */
    DELIVERY_ARRIVED,
    DELIVERY_DIED,
    DELIVERY_TOO_LATE,
    DELIVERY_NEVER_POLLED,
    DELIVERY_NO_FILE,
    DELIVERY_UNSEEN,
};

struct delivery {
    struct delivery *prev, *next;
    struct service *service;
    enum delivery_state state;
    uint64_t start_ticks;
    int64_t job_id;
    uint32_t rank;
    struct kineto_request request; /* without its log_file */
    struct kineto_file file;       /* and the process's pid and uid */
    error_text note;               /* what there is to say about the state */

    /* Takes back the config of one that waits. False if a poll has just had it. */
    bool (*withdraw)(void *context, const struct delivery *delivery);
    void *withdraw_context;
    int64_t shared_start_ns;  /* Unix time; what the other ranks get, or 0 */
    int64_t since_ns, end_ns; /* when it got its state; when Kineto's window ends at the latest */
    int64_t former_change_ns; /* of an older file of that name; -1 until that is known */
    bool has_died;
    bool may_yet_write; /* Kineto is still busy when we give up, so the name stays reserved */
    struct event *timer;
    struct errand *look;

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
int deliveries_on_config(struct service *service, pid_t pid, const char *text, size_t size,
                         int64_t unix_ns, error_text *error);

/* The two halves of that. It is the service's, and stays in `service->deliveries` for a while. */
int delivery_new(struct delivery **delivery, struct poller *poller,
                 const struct kineto_request *request, const struct kineto_file *file,
                 error_text *error);
void delivery_begin(struct delivery *delivery, int64_t unix_ns);
void delivery_end(struct delivery *delivery, enum delivery_state state, const char *note);
/* The poller's latest, or NULL. */
struct delivery *delivery_of(const struct poller *poller);
/* A word for replies, such as "never-polled". */
const char *delivery_state_name(enum delivery_state state);
/* Before the recorder goes. */
void deliveries_free(struct service *service);
