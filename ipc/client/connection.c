/* The client's use of nng. */
#include "ipc/client/connection.h"

#include "ipc/transport/operation.h"
#include "ipc/transport/sp.h"
#include "proto/util/buffer.h"

#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REDIAL_MS 20

struct connection {
    nng_socket socket;
    struct arena arena;
    char url[sizeof(struct sockaddr_un) + sizeof("ipc://")];
    const char *path;
};

static int dial(struct connection *connection, int timeout_ms)
{
    nng_socket socket = connection->socket;
    /* Sending a request again could start a trace twice, or skip a page. */
    int result = nng_socket_set_ms(socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE);

    if (!result)
        result = nng_socket_set_ms(socket, NNG_OPT_SENDTIMEO, timeout_ms);
    if (!result)
        result = nng_socket_set_ms(socket, NNG_OPT_RECVTIMEO, timeout_ms);
    if (!result)
        result = nng_socket_set_size(socket, NNG_OPT_RECVMAXSZ, MAX_RESPONSE_BYTES);
    if (!result)
        result = nng_socket_set_ms(socket, NNG_OPT_RECONNMINT, REDIAL_MS);
    /* A dial that blocks would wait for ever on a monitor that is stopped. */
    return result ? result : nng_dial(socket, connection->url, NULL, NNG_FLAG_NONBLOCK);
}

int connection_open(struct connection **out, const char *path, int timeout_ms, error_text *error)
{
    int result = socket_connect(path, error); /* for its errno, which a dial would not give */
    struct connection *connection;

    /* A whole job that registers at once fills the backlog for a moment; the dialer tries again. */
    if (result < 0 && result != -EAGAIN)
        return result;
    if (result >= 0)
        close(result);
    connection = calloc(1, sizeof(*connection));
    if (!connection)
        return fail_memory(error);
    arena_init(&connection->arena, 4 * MAX_RESPONSE_BYTES);
    snprintf(connection->url, sizeof(connection->url), "ipc://%s", path);
    connection->path = connection->url + strlen("ipc://");
    result = operations_start();
    if (!result)
        result = nng_req0_open(&connection->socket);
    if (!result)
        result = dial(connection, timeout_ms < 0 ? NNG_DURATION_INFINITE : timeout_ms);
    if (result) {
        connection_close(connection);
        return fail(error, -EIO, "cannot reach the monitor at %s: %s", path, nng_strerror(result));
    }
    *out = connection;
    return 0;
}

void connection_close(struct connection *connection)
{
    if (!connection)
        return;
    nng_close(connection->socket);
    arena_release(&connection->arena);
    free(connection);
}

static int exchange(struct connection *connection, const Rankscope__V1__Request *request,
                    nng_msg **reply, error_text *error)
{
    size_t size = rankscope__v1__request__get_packed_size(request);
    nng_msg *message;
    int result;

    if (size + SP_HOP_BYTES > MAX_REQUEST_BYTES)
        return fail(error, -EDQUOT, "the request is too large; the limit is 64 KiB");
    if (nng_msg_alloc(&message, size))
        return fail_memory(error);
    rankscope__v1__request__pack(request, nng_msg_body(message));
    result = nng_sendmsg(connection->socket, message, 0);
    if (result)
        nng_msg_free(message);
    else
        result = nng_recvmsg(connection->socket, reply, 0);
    if (result == NNG_ETIMEDOUT)
        return fail(error, -ETIMEDOUT, "the monitor at %s does not answer; is it stopped or gone?",
                    connection->path);
    return result ? fail(error, -ECONNRESET, "lost the monitor at %s (%s); see its log",
                         connection->path, nng_strerror(result))
                  : 0;
}

int connection_refusal(const Rankscope__V1__Error *refusal, error_text *error)
{
    static const int codes[] = {
        [RANKSCOPE__V1__ERROR__CODE__INTERNAL] = EIO,
        [RANKSCOPE__V1__ERROR__CODE__BAD_REQUEST] = EINVAL,
        [RANKSCOPE__V1__ERROR__CODE__DENIED] = EPERM,
        [RANKSCOPE__V1__ERROR__CODE__NOT_FOUND] = ENOENT,
        [RANKSCOPE__V1__ERROR__CODE__LIMIT] = EDQUOT,
        [RANKSCOPE__V1__ERROR__CODE__TRY_AGAIN] = EAGAIN,
    };
    size_t code = (size_t)refusal->code;

    return fail(error, code < COUNT_OF(codes) ? -codes[code] : -EIO, "%s", refusal->message);
}

int connection_call(struct connection *connection, Rankscope__V1__Request__CallCase call,
                    void *message, Rankscope__V1__Response__ResultCase expected, void *result,
                    error_text *error)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    const Rankscope__V1__Response *response;
    nng_msg *reply = NULL;
    int status;

    request.call_case = call;
    request.poll = message; /* the members of the oneof share one pointer */
    status = exchange(connection, &request, &reply, error);
    if (status)
        return status;
    arena_release(&connection->arena);
    response = arena_unpack(&connection->arena, &rankscope__v1__response__descriptor,
                            nng_msg_body(reply), nng_msg_len(reply));
    nng_msg_free(reply);
    if (response && response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR)
        return connection_refusal(response->error, error);
    if (!response || response->result_case != expected)
        return fail(error, -EPROTO, "what listens at %s is not a rankscope monitor",
                    connection->path);
    memcpy(result, &response->error, sizeof(void *));
    return 0;
}
