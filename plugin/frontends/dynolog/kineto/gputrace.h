/* `dyno gputrace`: checks a config against each selected process, and queues it for its poll. */
#pragma once

#include "plugin/frontends/dynolog/kineto/fabric.h"

/* Set the first two members. Only gputrace.c uses the list. */
struct gputraces {
    struct kineto_requests *requests;
    struct fabric *fabric;
    struct gputrace *pending;
};

/* Pending calls get no reply. */
void gputraces_close(struct gputraces *gputraces);
/* Replies to the call in a later turn of the loop, unless it is invalid. `config` is not kept. */
void gputrace_start(struct gputraces *gputraces, struct rpc_call *call, json_object *request,
                    const struct kineto_config *config);
