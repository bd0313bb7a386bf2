/* `dyno gputrace`: checks a config against each chosen process, and leaves it for the next poll. */
#pragma once

#include "plugin/frontends/dynolog/kineto/config.h"
#include "plugin/frontends/dynolog/kineto/fabric.h"
#include "plugin/frontends/dynolog/rpc.h"

struct gputraces {
    struct service *service;
    struct kineto_requests *requests;
    struct fabric *fabric;
    struct gputrace *open; /* those that have no reply yet */
};

/* Replies to the call, soon. `config` is not kept. */
void gputrace_start(struct gputraces *gputraces, struct rpc_call *call, json_object *request,
                    const struct kineto_config *config);
/* Gives them up without a reply. */
void gputraces_close(struct gputraces *gputraces);
