/* Requests and responses in nng's framing, without libnng, which aborts in a forked child. */
#include "ipc/agent/rpc.h"

#include "ipc/agent/common.h"
#include "ipc/transport/sp.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_MESSAGE_BYTES 2048

static struct {
    struct owned_fd socket;
    bool has_greeted, allows_notices;
    void (*on_idle)(void);
} * state;
WIPED_ON_FORK(state)

static char monitor_path[256];

const char *rpc_path(void)
{
    return monitor_path;
}

bool rpc_has_path(const char *path)
{
    return !strncmp(path, monitor_path, sizeof(monitor_path) - 1);
}

void rpc_set_path(const char *path)
{
    strncpy(monitor_path, path, sizeof(monitor_path) - 1);
}

const struct owned_fd *rpc_socket(void)
{
    return &state->socket;
}

/* The lock keeps a fork from coming between making the socket and storing it. */
int rpc_connect(error_text *error)
{
    if (state->socket.inode)
        return 0;
    int fd = socket_connect(monitor_path, error);
    if (fd < 0)
        return fd;
    if (owned_fd_take(&state->socket, fd) < 0)
        return fail_errno(error, "cannot make a socket");
    return 0;
}

void rpc_shutdown(void)
{
    if (owned_fd_is_ours(&state->socket))
        shutdown(state->socket.number, SHUT_RDWR);
}

void rpc_close(void)
{
    owned_fd_close(&state->socket);
    state->has_greeted = state->allows_notices = false;
}

/* A message is small enough that the socket takes all of it or none. */
static int send_bytes(const void *data, size_t size)
{
    if (!owned_fd_is_ours(&state->socket) ||
        send(state->socket.number, data, size, MSG_NOSIGNAL | MSG_DONTWAIT) != (ssize_t)size)
        return -ECONNRESET;
    return 0;
}

static int send_request(const Rankscope__V1__Request *request)
{
    uint8_t message[MAX_MESSAGE_BYTES] = {0};
    uint8_t *hop = message + SP_HEAD_BYTES;
    size_t size = SP_HOP_BYTES + rankscope__v1__request__pack(request, hop + SP_HOP_BYTES);

    sp_put_head(message, size);
    /* We wait for one call of a kind at a time, so the kind serves as the request's id. */
    hop[0] = SP_LAST_HOP;
    hop[3] = (uint8_t)request->call_case;
    return send_bytes(message, SP_HEAD_BYTES + size);
}

void rpc_enable_notices(void)
{
    state->allows_notices = true;
}

int rpc_send_notice(const Rankscope__V1__Request *request)
{
    return state->allows_notices ? send_request(request) : -ENOTCONN;
}

int rpc_request_drain(void)
{
    Rankscope__V1__Drain drain = RANKSCOPE__V1__DRAIN__INIT;
    int saved = errno;

    if (agent_try_lock(0))
        return -EBUSY;
    rpc_send_notice(&RPC_REQUEST(DRAIN, .drain = &drain));
    agent_unlock();
    errno = saved;
    return 0;
}

void rpc_set_idle_handler(void (*on_idle)(void))
{
    state->on_idle = on_idle;
}

/* This function and the next two run without the agent's lock. */
static int wait_for_bytes(void)
{
    struct pollfd socket = {.fd = state->socket.number, .events = POLLIN};

    if (!state->on_idle)
        return poll(&socket, 1, TRAINER_WAIT_NS / MS_NS) > 0 ? 0 : -ETIMEDOUT;
    poll(&socket, 1, 1000);
    agent_lock();
    state->on_idle();
    agent_unlock();
    return 0;
}

/* The agent's thread needs no timeout: a paused monitor may resume, and a dead one hangs up. */
static int receive(void *data, size_t size)
{
    for (size_t received = 0; received < size;) {
        if (!owned_fd_is_ours(&state->socket))
            return -ECONNRESET;
        ssize_t count =
            recv(state->socket.number, (char *)data + received, size - received, MSG_DONTWAIT);
        if (count > 0)
            received += (size_t)count;
        else if (!count || (errno != EAGAIN && errno != EINTR))
            return -ECONNRESET;
        else if (wait_for_bytes())
            return -ETIMEDOUT;
    }
    return 0;
}

static int receive_response(bool is_first, uint8_t id, struct arena *arena,
                            const Rankscope__V1__Response **response)
{
    uint8_t head[SP_HEAD_BYTES], body[MAX_MESSAGE_BYTES];
    uint64_t size;

    if (is_first) {
        int result = receive(body, SP_GREETING_BYTES);
        if (result)
            return result;
        if (memcmp(body, SP_REP_GREETING, SP_GREETING_BYTES) != 0)
            return -ECONNRESET;
    }
    do { /* skips the responses to notices */
        int result = receive(head, sizeof(head));
        if (result)
            return result;
        size = sp_get_head(head);
        if (size < SP_HOP_BYTES || size > sizeof(body) || receive(body, size))
            return -ECONNRESET;
    } while (body[3] != id);
    arena_release(arena);
    *response = arena_unpack(arena, &rankscope__v1__response__descriptor, body + SP_HOP_BYTES,
                             size - SP_HOP_BYTES);
    return *response ? 0 : -ECONNRESET;
}

/*
 * The first request is sent without waiting for the monitor's greeting, so that a slow monitor
 * still learns of a process that has come and gone.
 */
int rpc_call(const Rankscope__V1__Request *request, struct arena *arena,
             const Rankscope__V1__Response **response)
{
    bool is_first = !state->has_greeted;
    int result = is_first ? send_bytes(SP_REQ_GREETING, SP_GREETING_BYTES) : 0;

    state->has_greeted = true;
    if (!result)
        result = send_request(request);
    if (result)
        return result;
    agent_unlock();
    result = receive_response(is_first, (uint8_t)request->call_case, arena, response);
    agent_lock();
    return result;
}
