/* Accepts the control socket's connections, within its limits, and ends silent remote ones. */
#include "ipc/transport/descriptors.h"
#include "ipc/transport/server_private.h"

#include <stdlib.h>
#include <utlist.h>

#define ACCEPT_RETRY_MS 100
#define SWEEP_MS 500
#define MAX_HANDSHAKES 128
#define MAX_HANDSHAKES_OF_ADDRESS 16
/* A client whose host has died sends nothing, and its traces must end. */
#define REMOTE_IDLE_NS (600 * SECOND_NS)

/* NULL if the user has no room for another connection. */
static struct user *admit_user(struct server *server, tenant_id tenant)
{
    struct user *user = table_get(&server->users, &tenant, sizeof(tenant), sizeof(*user), SIZE_MAX);

    if (!user || tenant_is_root(tenant))
        return user;
    return user->connections < server->options.max_connections_per_user ? user : NULL;
}

/* Peers that never finish their handshakes make room, first for others of their own address. */
static void make_room_for(struct server *server, const struct origin *origin)
{
    struct connection *connection, *oldest = NULL, *oldest_own = NULL;
    unsigned all = 0, own = 0;

    DL_FOREACH(server->connections, connection) {
        if (connection->greeted)
            continue;
        oldest = all++ ? oldest : connection;
        if (!strcmp(connection->origin.text, origin->text))
            oldest_own = own++ ? oldest_own : connection;
    }
    if (own >= MAX_HANDSHAKES_OF_ADDRESS || all >= MAX_HANDSHAKES)
        connection_drop(server, oldest_own ? oldest_own : oldest,
                        "too many handshakes are unfinished");
}

static void sweep_later(struct server *server)
{
    if (!server->is_remote || server->sweep.busy || !server->connections)
        return;
    server->sweep.busy = true;
    nng_sleep_aio(SWEEP_MS, server->sweep.aio);
}

void admission_sweep(struct server *server)
{
    struct connection *connection, *next;

    DL_FOREACH_SAFE(server->connections, connection, next)
        if (monotonic_ns() - connection->since_ns > (connection->greeted && !connection->send.busy
                                                         ? REMOTE_IDLE_NS
                                                         : server->options.timeout_ms * MS_NS))
            connection_drop(server, connection, "its handshake took too long");
    server->sweep.busy = false;
    sweep_later(server);
}

/* Ask at once: the answer is gone once the peer is. */
static bool identify(struct server *server, nng_stream *stream, struct peer *peer,
                     struct origin *origin)
{
    uint64_t pid, uid, gid;

    if (server->is_remote) {
        *peer = REMOTE_PEER;
        *origin = origin_of(stream);
        if (!handshake_limit_admit(&server->handshake_limit, origin))
            return false;
        make_room_for(server, origin);
        return true;
    }
    if (nng_stream_get_uint64(stream, NNG_OPT_IPC_PEER_PID, &pid) ||
        nng_stream_get_uint64(stream, NNG_OPT_IPC_PEER_UID, &uid) ||
        nng_stream_get_uint64(stream, NNG_OPT_IPC_PEER_GID, &gid))
        return false;
    *peer = (struct peer){.pid = (pid_t)pid, .uid = (uid_t)uid, .gid = (gid_t)gid};
    server->options.hold_container(server->options.context, peer);
    return true;
}

static void admit(struct server *server, nng_stream *stream)
{
    struct connection *connection = NULL;
    struct origin origin = {0};
    struct peer peer = {0};
    struct user *user =
        identify(server, stream, &peer, &origin) ? admit_user(server, peer_tenant(&peer)) : NULL;

    if (user)
        connection = malloc(sizeof(*connection));
    if (!connection) {
        server->options.release_container(server->options.context, &peer);
        nng_stream_free(stream);
        return;
    }
    *connection = (struct connection){.server = server,
                                      .user = user,
                                      .stream = stream,
                                      .peer = peer,
                                      .origin = origin,
                                      .since_ns = monotonic_ns()};
    DL_APPEND(server->connections, connection);
    user->connections++;
    sweep_later(server);
    if (operation_init(&connection->receive, &server->queue, connection) ||
        operation_init(&connection->send, &server->queue, connection) ||
        !buffer_append(&connection->queued, SP_REP_GREETING, SP_GREETING_BYTES))
        connection_free(server, connection);
    else
        connection_send_more(connection);
}

/* During a pause, peers wait in the backlog. */
void admission_accept_next(struct server *server, bool has_failed)
{
    bool is_short = !descriptors_are_spare(FOR_A_CONNECTION);

    if (is_short != server->is_short)
        server->options.on_shortage(server->options.context, is_short);
    server->is_short = is_short;
    server->accept.busy = !is_short && !has_failed;
    if (server->accept.busy)
        nng_stream_listener_accept(server->listener, server->accept.aio);
    else
        nng_sleep_aio(ACCEPT_RETRY_MS, server->accept.aio);
}

void admission_on_accept(struct server *server)
{
    bool has_failed = server->accept.busy && nng_aio_result(server->accept.aio);

    if (server->accept.busy && !has_failed)
        admit(server, nng_aio_get_output(server->accept.aio, 0));
    admission_accept_next(server, has_failed);
}
