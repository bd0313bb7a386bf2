/* Between server.c and admission.c. */
#pragma once

#include "ipc/transport/handshake_limit.h"
#include "ipc/transport/operation.h"
#include "ipc/transport/server.h"
#include "proto/util/buffer.h"

/* Users take turns, so one with many connections delays another by one request at most. */
struct user {
    struct entry entry;       /* by tenant_id */
    struct user *prev, *next; /* in the server's `turns`, while it has a connection that is due */
    struct connection *due;
    unsigned connections;
};

struct connection {
    struct connection *prev, *next;
    struct connection *prev_due, *next_due; /* prev_due is NULL unless it is in its user's `due` */
    struct user *user;
    struct server *server;
    nng_stream *stream;
    struct peer peer;
    struct origin origin; /* of a remote one */
    int64_t since_ns;     /* when it came, or once it has greeted, when its last I/O began */
    struct operation receive, send;
    bool greeted, broken;
    struct call last_call;
    bool numbers_calls; /* its requests have had different ids */
    struct buffer input;
    uint64_t to_discard; /* of a request that is too large */
    struct buffer sending, queued;
    size_t sent;
};

struct server {
    struct server_options options;
    nng_stream_listener *listener;
    struct operation accept, sweep;
    struct connection *connections;
    struct table users;
    struct user *turns;
    struct operation_queue queue;
    bool is_remote, is_short;
    struct handshake_limit handshake_limit;
};

void connection_send_more(struct connection *connection);
/* Tells the server's owner, and then frees it. */
void connection_drop(struct server *server, struct connection *connection, const char *why);
void connection_free(struct server *server, struct connection *connection);

void admission_accept_next(struct server *server, bool has_failed);
/* For when the server's `accept` or `sweep` has finished. */
void admission_on_accept(struct server *server);
void admission_sweep(struct server *server);
