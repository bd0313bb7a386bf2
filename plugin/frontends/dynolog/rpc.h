/* dynolog's TCP RPC. A connection carries one JSON request, named by "fn", and one reply. */
#pragma once

#include "plugin/service/service.h"

#include <json-c/json.h>

struct rpc_server;
struct rpc_call;

struct rpc_caller {
    bool is_known;        /* false if unidentified or remote; a remote one sees all trainers */
    struct peer peer;     /* valid only if `is_known` */
    struct viewer viewer; /* whose trainers the caller may see */
};

struct rpc_handler {
    const char *fn; /* NULL ends a table */
    /* Must lead to one rpc_reply(), now or later. `request` is borrowed until then. */
    void (*handle)(void *context, struct rpc_call *call, json_object *request);
};

/* Listens on `dynolog_address`, or else on loopback. Free `*server` even on failure. */
int rpc_server_new(struct rpc_server **server, struct service *service,
                   const struct rpc_handler *handlers, void *context, error_text *error);
uint16_t rpc_server_port(const struct rpc_server *server);
/* Pending calls are closed without a reply. The loop must have stopped for good. */
void rpc_server_free(struct rpc_server *server);

const struct rpc_caller *rpc_call_caller(const struct rpc_call *call);
/* Sends and frees `reply`. The call must not be used afterwards. */
void rpc_reply(struct rpc_call *call, json_object *reply);
/* Replies with "status": "failed" and the "reason". It adds an empty "processesMatched", without
 * which `dyno gputrace` panics. */
void rpc_fail(struct rpc_call *call, const char *reason);

/* Each adds a member to `object`, which may be NULL. rpc_add() takes ownership of `value`, and
 * rpc_add_text() repairs invalid UTF-8. */
void rpc_add(json_object *object, const char *name, json_object *value);
void rpc_add_text(json_object *object, const char *name, const char *text);
void rpc_add_number(json_object *object, const char *name, int64_t number);
/* Appends to the array `name`, which it adds if need be. */
void rpc_append(json_object *object, const char *name, json_object *item);
