/* One config for one process: tracks Kineto's file, and records a rankscope trace beside it. */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"
#include "plugin/frontends/dynolog/kineto/output_file.h"
#include "plugin/frontends/dynolog/kineto/pollers.h"
#include "plugin/frontends/dynolog/recording/recording.h"

struct kineto_request;

/* Set the first three members. Only request.c uses the list. */
struct kineto_requests {
    struct service *service;
    struct pollers *pollers;
    struct recorder *recorder;
    struct kineto_request *list; /* oldest first */
};

struct kineto_request_params {
    const struct poller *poller;
    const struct kineto_options *options;
    const struct kineto_output *file;
    int64_t shared_start_ns; /* the Unix time at which all ranks should start, or 0 */
    const char *note;        /* for the user; may be NULL */
    /* Takes back a config that is still waiting. -ENOENT if a poll has just taken it. */
    int (*withdraw)(void *context, const struct kineto_request *request);
    void *context;
};

/* Call it before the recorder is freed. */
void kineto_requests_close(struct kineto_requests *requests);
/* Whether the process's profiler is busy, going by its last poll and its latest request. */
bool kineto_requests_is_busy(const struct kineto_requests *requests, const struct poller *poller);
/* Adds "outcomes" to the reply of getStatus, unless the viewer has none. */
void kineto_requests_add_status(const struct kineto_requests *requests, const struct viewer *viewer,
                                json_object *reply);

/* The new request waits for a poll. `requests` owns it, and keeps it for a while after it ends. */
int kineto_request_new(struct kineto_request **request, struct kineto_requests *requests,
                       const struct kineto_request_params *params, error_text *error);
/* A poll took the config at `unix_ns`, with that start time. `note` may be NULL. */
void kineto_request_on_delivered(struct kineto_request *request, int64_t unix_ns,
                                 int64_t start_unix_ns, const char *note);
/* The process polled too late for the start time. */
void kineto_request_on_too_late(struct kineto_request *request);

/* These build an element of "outcomes": from a request, or for a process that got no request. */
json_object *kineto_request_outcome(const struct kineto_request *request);
json_object *kineto_outcome_new(pid_t pid, uint32_t rank, const char *state, const char *note);
