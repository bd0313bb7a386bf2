/*
 * The REP end of nng's request/reply protocol, built on nng's IPC or TLS streams.
 *
 * It does not use nng's own REP socket, because before nng 1.6 one peer that hangs up during the
 * greeting ends that socket's listener for good, and any other failed greeting pauses it. Here the
 * accept loop is ours, so neither can happen, and nothing in the host process is interposed.
 *
 * All calls and callbacks belong to one thread. nng's threads only report finished I/O.
 */
#pragma once

#include "ipc/transport/sp.h"
#include "proto/util/tenant.h"

#include <sys/types.h>

#define MAX_HOPS 8

struct server;
struct connection;
struct tls_files;

/* A client's identity as Linux reported it at connection time, in the monitor's namespaces. */
struct peer {
    pid_t pid; /* 0 if it is outside our PID namespace */
    uid_t uid;
    gid_t gid;
    struct container container;
    uint64_t start_ticks; /* of the process that had the pid then; 0 if unknown */
};

/* Stands for every TLS client. It matches no process and no user of this host. */
#define REMOTE_PEER ((struct peer){.pid = INT32_MIN, .uid = (uid_t)-1, .gid = (gid_t)-1})

static inline bool peer_is_remote(const struct peer *peer)
{
    return peer->pid == REMOTE_PEER.pid;
}

static inline tenant_id peer_tenant(const struct peer *peer)
{
    return tenant_of(peer->uid, &peer->container);
}

static inline bool peer_is_root(const struct peer *peer)
{
    return tenant_is_root(peer_tenant(peer));
}

/* A request to answer. A copy may be answered later, until on_close for its connection. */
struct call {
    struct connection *connection;
    uint8_t hops[MAX_HOPS * SP_HOP_BYTES];
    size_t hops_size;
};

struct server_options {
    const char *path;                  /* after socket_claim(); or with `tls`, a tls+tcp:// URL */
    const struct tls_files *tls;       /* from tls_load(); used only during server_new() */
    unsigned max_connections_per_user; /* remote peers are one user */
    int timeout_ms; /* for a greeting, and for a reply that the peer does not read */
    /* Finds a local peer's container, which stays held until its connection has gone. */
    void (*hold_container)(void *context, struct peer *peer);
    void (*release_container)(void *context, const struct peer *peer);
    /* The request is borrowed. */
    void (*on_request)(void *context, const struct call *call,
                       const Rankscope__V1__Request *request);
    void (*on_close)(void *context, struct connection *connection);
    /* With `tls`: a peer has left, or was dropped, before its greeting. */
    void (*on_refusal)(void *context, const char *address, const char *why);
    /* The server has stopped accepting because descriptors are short, or has resumed. */
    void (*on_shortage)(void *context, bool is_short);
    void *context;
};

int server_new(struct server **server, const struct server_options *options, error_text *error);
void server_free(struct server *server);
/* Call server_run() whenever this descriptor is readable. */
int server_fd(const struct server *server);
void server_run(struct server *server);

const struct peer *call_peer(const struct call *call);
/* Never waits or runs a callback. `result` is the message for the oneof member `which`. */
void call_reply(const struct call *call, Rankscope__V1__Response__ResultCase which, void *result);
/* Like call_reply(), but replies with an error. `code` is a negative errno. */
void call_fail(const struct call *call, int code, const char *message);
