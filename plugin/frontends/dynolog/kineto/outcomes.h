/* The members that our replies have beyond dynolog's. dyno prints them. */
#pragma once

#include "plugin/frontends/dynolog/kineto/request.h"
#include "plugin/frontends/dynolog/rpc.h"

json_object *outcome_new(pid_t pid, uint32_t rank, const char *state, const char *note);
json_object *outcome_of(const struct kineto_request *kineto_request);
/* Adds "jobs" and "outcomes", unless the viewer has none. */
void outcomes_add_status(json_object *reply, const struct kineto_requests *requests,
                         const struct viewer *viewer);
