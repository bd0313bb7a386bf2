/* The control socket: frames each connection's requests and replies, and serves users fairly. */
#include "ipc/transport/server_private.h"
#include "ipc/transport/tls.h"
#include "proto/util/text.h"

#include <stdio.h>
#include <sys/eventfd.h>
#include <utlist.h>

#define RECEIVE_BYTES (4 * KIB)
#define REQUEST_ARENA_BYTES MIB
#define MAX_HELD_BYTES_OF_USER (64 * MIB)
#define MAX_RUN_NS (5 * MS_NS)

static void prepare_io(struct operation *operation, void *data, size_t size, bool timed)
{
    struct connection *connection = operation->owner;

    /* A client in our own process is suspended whenever we are, so it gets no time-out. */
    timed &= connection->peer.pid != getpid();
    /* nng cannot always cancel a TLS operation, so admission_sweep() times those out instead. */
    timed &= !connection->server->is_remote;
    if (connection->greeted)
        connection->since_ns = monotonic_ns();
    operation->busy = true;
    nng_aio_set_iov(operation->aio, 1, &(nng_iov){data, size});
    nng_aio_set_timeout(operation->aio,
                        timed ? connection->server->options.timeout_ms : NNG_DURATION_INFINITE);
}

static void mark_ready(struct server *server, struct connection *connection)
{
    if (!connection->user->ready)
        DL_APPEND(server->ready_users, connection->user);
    if (!connection->prev_ready)
        DL_APPEND2(connection->user->ready, connection, prev_ready, next_ready);
}

/* The connection's user goes to the back of `ready_users`, if it has another ready connection. */
static void unmark_ready(struct server *server, struct connection *connection)
{
    struct user *user = connection->user;

    if (!connection->prev_ready)
        return;
    DL_DELETE2(user->ready, connection, prev_ready, next_ready);
    connection->prev_ready = NULL;
    DL_DELETE(server->ready_users, user);
    if (user->ready)
        DL_APPEND(server->ready_users, user);
}

void connection_free(struct server *server, struct connection *connection)
{
    unmark_ready(server, connection);
    if (--connection->user->connections == 0)
        table_remove(&server->users, connection->user);
    DL_DELETE(server->connections, connection);
    server->options.release_container(server->options.context, &connection->peer);
    nng_stream_close(connection->stream);
    operation_free(&connection->receive);
    operation_free(&connection->send);
    nng_stream_free(connection->stream);
    buffer_free(&connection->input);
    buffer_free(&connection->sending);
    buffer_free(&connection->queued);
    free(connection);
}

void connection_send_more(struct connection *connection)
{
    if (connection->send.busy)
        return;
    if (connection->sent == connection->sending.size) {
        buffer_free(&connection->sending);
        connection->sending = connection->queued;
        connection->queued = (struct buffer){0};
        connection->sent = 0;
    }
    if (!connection->sending.size)
        return;
    prepare_io(&connection->send, (char *)connection->sending.data + connection->sent,
               connection->sending.size - connection->sent, true);
    nng_stream_send(connection->stream, connection->send.aio);
}

const struct peer *call_peer(const struct call *call)
{
    return &call->connection->peer;
}

void call_reply(const struct call *call, Rankscope__V1__Response__ResultCase which, void *result)
{
    Rankscope__V1__Response response = RANKSCOPE__V1__RESPONSE__INIT;

    response.result_case = which;
    response.error = result; /* the members of the oneof share one pointer */
    size_t size = call->hops_size + rankscope__v1__response__get_packed_size(&response);
    uint8_t *body =
        sp_append_message(&call->connection->queued, call->connection->server->head_bytes, size);
    if (!body) {
        nng_stream_close(call->connection->stream);
        return;
    }
    rankscope__v1__response__pack(&response, mempcpy(body, call->hops, call->hops_size));
    connection_send_more(call->connection);
}

void call_fail(const struct call *call, int code, const char *message)
{
    Rankscope__V1__Error error = RANKSCOPE__V1__ERROR__INIT;
    char text[sizeof(error_text)];

    error.code = sp_error_code_of(code);
    error.message = text_repair(text, sizeof(text), message);
    call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_ERROR, &error);
}

/* A REQ socket sends a request again, under the same id, if the reply is slow to come. */
static bool is_resent(const struct call *call)
{
    struct connection *connection = call->connection;
    const struct call last = connection->last_call;
    bool is_same =
        last.hops_size == call->hops_size && !memcmp(last.hops, call->hops, last.hops_size);

    connection->uses_request_ids |= last.hops_size && !is_same;
    connection->last_call = *call;
    return is_same && connection->uses_request_ids;
}

static void dispatch(struct server *server, const struct call *call, const void *body, size_t size)
{
    bool is_repeat = is_resent(call);
    struct arena arena;

    arena_init(&arena, REQUEST_ARENA_BYTES);
    const Rankscope__V1__Request *request =
        arena_unpack(&arena, &rankscope__v1__request__descriptor, body, size);
    /* Ignore a resent ReadTrace: the client takes one reply, so a second page would be lost. */
    if (!request)
        call_fail(call, -EINVAL, "the request is not a rankscope.v1.Request; see control.proto");
    else if (!is_repeat || request->call_case != RANKSCOPE__V1__REQUEST__CALL_READ_TRACE)
        server->options.on_request(server->options.context, call, request);
    arena_release(&arena);
}

/* Returns how many bytes of input it used; 0 if it needs more. */
static size_t take_message(struct server *server, struct connection *connection)
{
    const uint8_t *head = connection->input.data;
    size_t available = connection->input.size, head_size = server->head_bytes;
    struct call call = {.connection = connection};

    if (available < head_size)
        return 0;
    uint64_t length = sp_message_length(head, head_size);
    available -= head_size;
    connection->broken |= length > MAX_RESPONSE_BYTES;
    /* Of a request that is too large, only the hops are needed. */
    uint64_t needed = length > MAX_REQUEST_BYTES ? sizeof(call.hops) : length;
    if (connection->broken || available < needed)
        return 0;
    do {
        if (call.hops_size + SP_HOP_BYTES > MIN(length, sizeof(call.hops))) {
            connection->broken = true;
            return 0;
        }
        call.hops_size += SP_HOP_BYTES;
    } while (!(head[head_size + call.hops_size - SP_HOP_BYTES] & SP_LAST_HOP));
    memcpy(call.hops, head + head_size, call.hops_size);

    /* Reply rather than disconnect: a stock REQ socket would reconnect and send it again. */
    if (length > MAX_REQUEST_BYTES) {
        call_fail(&call, -EDQUOT, REQUEST_TOO_LARGE);
        connection->to_discard = length;
        return head_size;
    }
    dispatch(server, &call, head + head_size + call.hops_size, length - call.hops_size);
    return head_size + length;
}

static bool is_verified(const struct connection *connection)
{
    bool verified = false;

    return !nng_stream_get_bool(connection->stream, NNG_OPT_TLS_VERIFIED, &verified) && verified;
}

static size_t take_input(struct server *server, struct connection *connection)
{
    size_t used = MIN(connection->to_discard, connection->input.size);

    if (connection->to_discard) {
        connection->to_discard -= used;
        return used;
    }
    if (connection->greeted)
        return take_message(server, connection);
    if (connection->input.size < SP_GREETING_BYTES)
        return 0;
    connection->greeted = !memcmp(connection->input.data, SP_REQ_GREETING, SP_GREETING_BYTES) &&
                          (!server->is_remote || is_verified(connection));
    connection->broken |= !connection->greeted;
    return SP_GREETING_BYTES;
}

static size_t held_bytes(const struct connection *connection)
{
    return connection->input.capacity + connection->sending.capacity + connection->queued.capacity;
}

/* Limits a user's unfinished requests and unread replies. A small connection is never dropped. */
static bool exceeds_memory_limit(const struct server *server, const struct connection *connection)
{
    const struct connection *other;
    size_t held = 0;

    if (held_bytes(connection) <= 4 * RECEIVE_BYTES || peer_is_root(&connection->peer))
        return false;
    DL_FOREACH(server->connections, other)
        held += other->user == connection->user ? held_bytes(other) : 0;
    return held > MAX_HELD_BYTES_OF_USER;
}

/* Why a remote peer was lost before its greeting. */
static const char *refusal_reason(const struct connection *connection)
{
    if (!connection->server->is_remote || connection->greeted || is_verified(connection))
        return "it hung up, or is no nng REQ client with TLS";
    return "its certificate is missing, expired, revoked, not for clients, or of another CA";
}

/* A peer that does not read its replies gets no more requests served, which bounds its memory. */
static void serve_connection(struct server *server, struct connection *connection)
{
    unmark_ready(server, connection);
    while (!connection->broken && !connection->receive.busy && !connection->send.busy) {
        size_t used = take_input(server, connection);

        buffer_drop_front(&connection->input, used);
        if (used || connection->broken)
            continue;
        void *space = buffer_grow(&connection->input, RECEIVE_BYTES);
        connection->broken = !space;
        if (space) {
            prepare_io(&connection->receive, space, RECEIVE_BYTES, !connection->greeted);
            nng_stream_recv(connection->stream, connection->receive.aio);
        }
    }
    if (connection->broken || exceeds_memory_limit(server, connection))
        connection_drop(server, connection, refusal_reason(connection));
}

static void on_io(struct server *server, struct operation *operation)
{
    struct connection *connection = operation->owner;
    size_t count = nng_aio_count(operation->aio);
    bool has_failed = nng_aio_result(operation->aio);
    bool is_greeting = operation == &connection->send && !connection->greeted;

    operation->busy = false;
    if (has_failed && is_greeting && !server->is_remote) {
        /* A local peer that left before our greeting may still have sent a request. */
        connection->sent = connection->sending.size;
    } else if (has_failed) {
        connection->broken = true;
    } else if (operation == &connection->receive) {
        connection->input.size -= RECEIVE_BYTES - count;
    } else {
        connection->sent += count;
        connection_send_more(connection);
    }
    mark_ready(server, connection);
}

int server_fd(const struct server *server)
{
    return server->queue.event_fd;
}

void server_run(struct server *server)
{
    eventfd_read(server->queue.event_fd, &(eventfd_t){0});
    /* A flood of requests must not keep the thread from reading its rings. */
    for (int64_t until_ns = monotonic_ns() + MAX_RUN_NS; monotonic_ns() < until_ns;) {
        struct operation *operation = operation_queue_take(&server->queue);

        if (!operation && !server->ready_users)
            return;
        if (operation && operation->owner) {
            on_io(server, operation);
            continue;
        }
        if (operation == &server->sweep)
            admission_sweep(server);
        else if (operation)
            admission_accept(server);
        if (server->ready_users)
            serve_connection(server, server->ready_users->ready);
    }
    eventfd_write(server->queue.event_fd, 1);
}

static int local_listener_new(nng_stream_listener **listener, const char *path)
{
    char url[sizeof(struct sockaddr_un) + sizeof("ipc://")];

    snprintf(url, sizeof(url), "ipc://%s", path);
    int result = nng_stream_listener_alloc(listener, url);
    /* Any user may connect; what they may do depends on their uid and container. */
    return result ? result : nng_stream_listener_set_int(*listener, NNG_OPT_IPC_PERMISSIONS, 0666);
}

int server_new(struct server **out, const struct server_options *options, error_text *error)
{
    struct server *server = calloc(1, sizeof(*server));

    if (!server)
        return fail_memory(error);
    server->options = *options;
    server->is_remote = options->tls;
    server->head_bytes = options->tls ? SP_TLS_HEAD_BYTES : SP_HEAD_BYTES;
    int result = operation_queue_init(&server->queue);
    if (!result)
        result = options->tls ? tls_listener_new(&server->listener, options->path, options->tls)
                              : local_listener_new(&server->listener, options->path);
    if (!result)
        result = nng_stream_listener_listen(server->listener);
    if (!result)
        result = operation_init(&server->accept, &server->queue, NULL);
    if (!result)
        result = operation_init(&server->sweep, &server->queue, NULL);
    if (result) {
        server_free(server);
        return fail(error, -EIO, "cannot listen on %s: %s", options->path, nng_strerror(result));
    }
    admission_accept(server);
    *out = server;
    return 0;
}

void server_free(struct server *server)
{
    if (!server)
        return;
    operation_free(&server->accept);
    operation_free(&server->sweep);
    nng_stream_listener_free(server->listener);
    while (server->connections)
        connection_drop(server, server->connections, NULL);
    operation_queue_free(&server->queue);
    table_clear(&server->users);
    table_clear(&server->buckets);
    free(server);
}
