/* Selects the pollers that a `dyno gputrace` request names. */
#pragma once

#include "plugin/frontends/dynolog/kineto/pollers.h"

struct selection {
    struct viewer viewer;
    int64_t job_id, limit;
    struct buffer pids; /* of pid_t; empty for the whole job */
};

struct candidate {
    pid_t pid, own_pid;
    uint32_t rank;
    enum poller_role role;
    bool is_counted; /* it counts against process_limit */
};

/* Reads job_id, pids and process_limit from `request`. Free `selection->pids` even on failure. */
int selection_read(struct selection *selection, const struct rpc_caller *caller,
                   json_object *request, error_text *error);
/* Whether no poller of the job is still POLLER_UNREAD. */
bool selection_is_ready(const struct selection *selection, const struct pollers *pollers);
/* Appends each struct candidate, ranks first and in order. Fails, with advice, if there is none. */
int selection_list(const struct selection *selection, const struct pollers *pollers,
                   struct buffer *candidates, error_text *error);
