/* msMonitor's `dyno npu-monitor`, `nputrace` and `status`, for the trainers that have an agent. */
#pragma once

#include "plugin/frontends/dynolog/msmonitor/request.h"
#include "plugin/frontends/dynolog/recording/recording.h"
#include "plugin/frontends/dynolog/rpc.h"

/* Set the first two members. The lists are private to this folder. */
struct msmonitor {
    struct service *service;
    struct recorder *recorder;
    struct session *running, *ended;
    struct pending_reply *replies;
};

/* Call it before recorder_free(), which finishes the files. Waiting calls get no reply. */
void msmonitor_close(struct msmonitor *msmonitor);

/* Handles a config for which msmonitor_is_request() is true. Replies once the files have been made
 * or, for a request to stop, finished. */
void msmonitor_handle(struct msmonitor *msmonitor, struct rpc_call *call, json_object *request,
                      const struct kineto_config *config);
/* Adds msMonitor's members to the reply of getStatus. */
void msmonitor_add_status(const struct msmonitor *msmonitor, const struct viewer *viewer,
                          json_object *reply);
