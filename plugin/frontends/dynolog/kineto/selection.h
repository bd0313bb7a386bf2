/* Which pollers a request is about, and why none. */
#pragma once

#include "plugin/frontends/dynolog/kineto/pollers.h"
#include "plugin/frontends/dynolog/rpc.h"

struct choice {
    struct viewer viewer;
    int64_t job_id, limit;
    struct buffer pids; /* of pid_t; empty for the whole job */
};

struct candidate {
    pid_t pid, own_pid;
    uint32_t rank;
    enum poller_role role;
    bool is_counted; /* against the limit */
};

/* Reads job_id, pids and process_limit. Free `pids` either way. */
int choice_read(struct choice *choice, const struct rpc_caller *caller, json_object *request,
                error_text *error);
/* Whether every process of the job has a role. */
bool choice_is_ready(const struct choice *choice, const struct pollers *pollers);
/* Appends each struct candidate, ranks first and in order. Says why if there is none. */
int choice_list(const struct choice *choice, const struct pollers *pollers,
                struct buffer *candidates, error_text *error);
