/* The state that server.c and admission.c share. */
#pragma once

#include "ipc/transport/operation.h"
#include "ipc/transport/server.h"
#include "proto/util/table.h"

#include <arpa/inet.h>

/* Users are served round-robin, so one with many connections delays another by one request. */
struct user {
    struct entry entry;       /* by tenant_id */
    struct user *prev, *next; /* in the server's `ready_users`, while `ready` is not empty */
    struct connection *ready; /* the user's connections that have finished I/O to handle */
    unsigned connections;
};

struct connection {
    struct connection *prev, *next;
    struct connection *prev_ready, *next_ready; /* in its user's `ready`; or prev_ready is NULL */
    struct user *user;
    struct server *server;
    nng_stream *stream;
    struct peer peer;
    char address[INET6_ADDRSTRLEN]; /* of a remote peer */
    int64_t since_ns; /* when it was accepted; after its greeting, when its last I/O began */
    struct operation receive, send;
    bool greeted, broken;
    struct call last_call;
    bool uses_request_ids; /* the peer's requests have not all had the same id */
    struct buffer input;
    uint64_t to_discard; /* bytes still to skip of a request that is too large */
    struct buffer sending, queued;
    size_t sent; /* bytes of `sending` */
};

struct server {
    struct server_options options;
    nng_stream_listener *listener;
    struct operation accept, sweep;
    struct connection *connections;
    struct table users;
    struct user *ready_users;
    struct operation_queue queue;
    bool is_remote, lacks_descriptors;
    size_t head_bytes;
    struct table buckets; /* the rate limit on failed handshakes, by address */
    int64_t all_empty_ns; /* when the bucket that all addresses share will be empty */
};

void connection_send_more(struct connection *connection);
/* Frees it after on_close, and after on_refusal if `why` is set and a remote peer never greeted. */
void connection_drop(struct server *server, struct connection *connection, const char *why);
void connection_free(struct server *server, struct connection *connection);

/* Each handles the end of the server's `accept` or `sweep` operation, and starts the next one. */
void admission_accept(struct server *server);
void admission_sweep(struct server *server);
