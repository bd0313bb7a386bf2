/* `dyno gputrace`: checks a config against each selected process, and queues it for its poll. */
#pragma once

#include "plugin/frontends/dynolog/kineto/fabric.h"

struct gputraces;

/* NULL when out of memory. */
struct gputraces *gputraces_new(struct service *service, struct pollers *pollers,
                                struct kineto_requests *requests, struct fabric *fabric);
/* Pending calls get no reply. */
void gputraces_free(struct gputraces *gputraces);
/* Replies to the call in a later turn of the loop, unless it is invalid. `config` is not kept. */
void gputrace_start(struct gputraces *gputraces, struct rpc_call *call, json_object *request,
                    const struct kineto_config *config);
