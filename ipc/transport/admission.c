/* Accepts the control socket's connections, within its limits, and closes idle remote ones. */
#include "ipc/transport/descriptors.h"
#include "ipc/transport/server_private.h"

#include <stdio.h>
#include <utlist.h>

#define ACCEPT_RETRY_MS 100
#define SWEEP_MS 500
#define MAX_HANDSHAKES 128
#define MAX_HANDSHAKES_OF_ADDRESS 16
/* A client whose host has died sends nothing, and its traces must end. */
#define REMOTE_IDLE_NS (600 * SECOND_NS)

/*
 * Failed TLS handshakes are rate-limited for each address (a leaky bucket), since one costs
 * milliseconds of CPU before the peer has shown a certificate.
 */
#define FAILURE_NS (100 * MS_NS)
#define CAPACITY_NS (32 * FAILURE_NS)
/* All addresses also share a bucket. While it is full, only addresses with no failure get in. */
#define SHARED_FAILURE_NS (25 * MS_NS)
#define MAX_BUCKETS 4096

struct bucket {
    struct entry entry;
    int64_t empty_ns; /* when the bucket will be empty; each failure makes that later */
};

static bool may_handshake(const struct server *server, const char *address)
{
    const struct bucket *bucket = table_find(&server->buckets, address, strlen(address));

    return !bucket || MAX(bucket->empty_ns, server->all_empty_ns) < monotonic_ns() + CAPACITY_NS;
}

static void count_failed_handshake(struct server *server, const char *address)
{
    struct table *buckets = &server->buckets;
    int64_t now_ns = monotonic_ns(), full_ns = now_ns + CAPACITY_NS;

    if (table_count(buckets) == MAX_BUCKETS)
        table_remove(buckets, table_oldest(buckets));
    struct bucket *bucket = table_get(buckets, address, strlen(address), sizeof(*bucket), SIZE_MAX);
    if (bucket)
        bucket->empty_ns = MIN(MAX(bucket->empty_ns, now_ns), full_ns) + FAILURE_NS;
    server->all_empty_ns = MIN(MAX(server->all_empty_ns, now_ns), full_ns) + SHARED_FAILURE_NS;
}

void connection_drop(struct server *server, struct connection *connection, const char *why)
{
    if (why && server->is_remote && !connection->greeted) {
        count_failed_handshake(server, connection->address);
        server->options.on_refusal(server->options.context, connection->address, why);
    }
    server->options.on_close(server->options.context, connection);
    connection_free(server, connection);
}

/* At a limit on unfinished handshakes, drops this address's oldest, or else the oldest of all. */
static void limit_handshakes(struct server *server, const char *address)
{
    struct connection *connection, *oldest = NULL, *oldest_of_address = NULL;
    unsigned all = 0, of_address = 0;

    DL_FOREACH(server->connections, connection) {
        if (connection->greeted)
            continue;
        oldest = oldest ?: connection;
        all++;
        if (!strcmp(connection->address, address)) {
            oldest_of_address = oldest_of_address ?: connection;
            of_address++;
        }
    }
    if (of_address >= MAX_HANDSHAKES_OF_ADDRESS || all >= MAX_HANDSHAKES)
        connection_drop(server, oldest_of_address ?: oldest, "too many handshakes are unfinished");
}

static void schedule_sweep(struct server *server)
{
    if (!server->is_remote || server->sweep.busy || !server->connections)
        return;
    server->sweep.busy = true;
    nng_sleep_aio(SWEEP_MS, server->sweep.aio);
}

void admission_sweep(struct server *server)
{
    struct connection *connection, *next;

    DL_FOREACH_SAFE(server->connections, connection, next) {
        bool is_idle = connection->greeted && !connection->send.busy;
        int64_t limit_ns = is_idle ? REMOTE_IDLE_NS : server->options.timeout_ms * MS_NS;

        if (monotonic_ns() - connection->since_ns > limit_ns)
            connection_drop(server, connection, "its handshake took too long");
    }
    server->sweep.busy = false;
    schedule_sweep(server);
}

static int identify_remote(struct server *server, struct connection *connection)
{
    char *text = connection->address;
    nng_sockaddr address;

    connection->peer = REMOTE_PEER;
    if (nng_stream_get_addr(connection->stream, NNG_OPT_REMADDR, &address))
        snprintf(text, INET6_ADDRSTRLEN, "an unknown address");
    else if (address.s_family == NNG_AF_INET)
        inet_ntop(AF_INET, &address.s_in.sa_addr, text, INET6_ADDRSTRLEN);
    else
        inet_ntop(AF_INET6, address.s_in6.sa_addr, text, INET6_ADDRSTRLEN);
    if (!may_handshake(server, text))
        return -EDQUOT;
    limit_handshakes(server, text);
    return 0;
}

/* Reads the peer's credentials at once, because nng forgets them when the peer has gone. */
static int identify_local(struct server *server, struct connection *connection)
{
    uint64_t pid, uid, gid;

    if (nng_stream_get_uint64(connection->stream, NNG_OPT_IPC_PEER_PID, &pid) ||
        nng_stream_get_uint64(connection->stream, NNG_OPT_IPC_PEER_UID, &uid) ||
        nng_stream_get_uint64(connection->stream, NNG_OPT_IPC_PEER_GID, &gid))
        return -ENOTCONN;
    connection->peer = (struct peer){.pid = (pid_t)pid, .uid = (uid_t)uid, .gid = (gid_t)gid};
    server->options.hold_container(server->options.context, &connection->peer);
    return 0;
}

static void admit(struct server *server, nng_stream *stream)
{
    struct connection accepted = {.server = server, .stream = stream, .since_ns = monotonic_ns()};
    int result =
        server->is_remote ? identify_remote(server, &accepted) : identify_local(server, &accepted);
    tenant_id tenant = peer_tenant(&accepted.peer);
    unsigned limit = tenant_is_root(tenant) ? UINT_MAX : server->options.max_connections_per_user;

    if (!result)
        accepted.user =
            table_get(&server->users, &tenant, sizeof(tenant), sizeof(struct user), SIZE_MAX);
    bool has_room = accepted.user && accepted.user->connections < limit;
    struct connection *connection = has_room ? malloc(sizeof(*connection)) : NULL;
    if (!connection) {
        server->options.release_container(server->options.context, &accepted.peer);
        nng_stream_free(stream);
        return;
    }
    *connection = accepted;
    DL_APPEND(server->connections, connection);
    connection->user->connections++;
    schedule_sweep(server);
    if (operation_init(&connection->receive, &server->queue, connection) ||
        operation_init(&connection->send, &server->queue, connection) ||
        !buffer_append(&connection->queued, SP_REP_GREETING, SP_GREETING_BYTES))
        connection_free(server, connection);
    else
        connection_send_more(connection);
}

/* Accepting pauses after a failure or while descriptors are short. Peers wait in the backlog. */
void admission_accept(struct server *server)
{
    bool has_failed = server->accept.busy && nng_aio_result(server->accept.aio);

    if (server->accept.busy && !has_failed)
        admit(server, nng_aio_get_output(server->accept.aio, 0));
    bool lacks_descriptors = !descriptors_are_spare(FOR_A_CONNECTION);
    if (lacks_descriptors != server->lacks_descriptors)
        server->options.on_shortage(server->options.context, lacks_descriptors);
    server->lacks_descriptors = lacks_descriptors;
    server->accept.busy = !lacks_descriptors && !has_failed;
    if (server->accept.busy)
        nng_stream_listener_accept(server->listener, server->accept.aio);
    else
        nng_sleep_aio(ACCEPT_RETRY_MS, server->accept.aio);
}
