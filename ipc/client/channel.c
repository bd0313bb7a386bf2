/* The client's use of nng. */
#include "ipc/client/channel.h"

#include "ipc/transport/operation.h"
#include "ipc/transport/sp.h"
#include "proto/util/buffer.h"

#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REDIAL_MS 20

struct channel {
    nng_socket socket;
    struct arena arena;
    char url[sizeof(struct sockaddr_un) + sizeof("ipc://")];
    const char *path;
};

static int dial(struct channel *channel, int timeout_ms)
{
    nng_socket socket = channel->socket;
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
    return result ? result : nng_dial(socket, channel->url, NULL, NNG_FLAG_NONBLOCK);
}

int channel_open(struct channel **out, const char *path, int timeout_ms, error_text *error)
{
    int result = socket_connect(path, error); /* for its errno, which a dial would not give */
    struct channel *channel;

    /* A whole job that registers at once fills the backlog for a moment; the dialer tries again. */
    if (result < 0 && result != -EAGAIN)
        return result;
    if (result >= 0)
        close(result);
    channel = calloc(1, sizeof(*channel));
    if (!channel)
        return fail_memory(error);
    arena_init(&channel->arena, 4 * MAX_RESPONSE_BYTES);
    snprintf(channel->url, sizeof(channel->url), "ipc://%s", path);
    channel->path = channel->url + strlen("ipc://");
    result = operations_start();
    if (!result)
        result = nng_req0_open(&channel->socket);
    if (!result)
        result = dial(channel, timeout_ms < 0 ? NNG_DURATION_INFINITE : timeout_ms);
    if (result) {
        channel_close(channel);
        return fail(error, -EIO, "cannot reach the monitor at %s: %s", path, nng_strerror(result));
    }
    *out = channel;
    return 0;
}

void channel_close(struct channel *channel)
{
    if (!channel)
        return;
    nng_close(channel->socket);
    arena_release(&channel->arena);
    free(channel);
}

static int exchange(struct channel *channel, const Rankscope__V1__Request *request, nng_msg **reply,
                    error_text *error)
{
    size_t size = rankscope__v1__request__get_packed_size(request);
    nng_msg *message;
    int result;

    if (size + SP_HOP_BYTES > MAX_REQUEST_BYTES)
        return fail(error, -EDQUOT, "the request is too large; the limit is 64 KiB");
    if (nng_msg_alloc(&message, size))
        return fail_memory(error);
    rankscope__v1__request__pack(request, nng_msg_body(message));
    result = nng_sendmsg(channel->socket, message, 0);
    if (result)
        nng_msg_free(message);
    else
        result = nng_recvmsg(channel->socket, reply, 0);
    if (result == NNG_ETIMEDOUT)
        return fail(error, -ETIMEDOUT, "the monitor at %s does not answer; is it stopped or gone?",
                    channel->path);
    return result ? fail(error, -ECONNRESET, "lost the monitor at %s (%s); see its log",
                         channel->path, nng_strerror(result))
                  : 0;
}

int channel_refusal(const Rankscope__V1__Error *refusal, error_text *error)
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

int channel_call(struct channel *channel, Rankscope__V1__Request__CallCase call, void *message,
                 Rankscope__V1__Response__ResultCase expected, void *result, error_text *error)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    const Rankscope__V1__Response *response;
    nng_msg *reply = NULL;
    int status;

    request.call_case = call;
    request.poll = message; /* the members of the oneof share one pointer */
    status = exchange(channel, &request, &reply, error);
    if (status)
        return status;
    arena_release(&channel->arena);
    response = arena_unpack(&channel->arena, &rankscope__v1__response__descriptor,
                            nng_msg_body(reply), nng_msg_len(reply));
    nng_msg_free(reply);
    if (response && response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR)
        return channel_refusal(response->error, error);
    if (!response || response->result_case != expected)
        return fail(error, -EPROTO, "what listens at %s is not a rankscope monitor", channel->path);
    memcpy(result, &response->error, sizeof(void *));
    return 0;
}
