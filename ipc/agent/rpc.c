/* Sends the agent's requests over its socket in nng's framing, and reads the replies. */
#include "ipc/agent/rpc.h"

#include "ipc/agent/devices/live.h"
#include "ipc/agent/writer.h"

#include <poll.h>
#include <sys/socket.h>

#define MAX_MESSAGE_BYTES 2048

/* With the lock held. A message is small enough that the socket takes all of it or none. */
static int send_locked(const void *data, size_t size)
{
    if (!owned_fd_is_ours(&agent->socket) ||
        send(agent->socket.number, data, size, MSG_NOSIGNAL | MSG_DONTWAIT) != (ssize_t)size)
        return -ECONNRESET;
    return 0;
}

static int send_request_locked(const Rankscope__V1__Request *request)
{
    uint8_t message[MAX_MESSAGE_BYTES] = {0};
    uint8_t *hop = message + SP_HEAD_BYTES;
    size_t size = SP_HOP_BYTES + rankscope__v1__request__pack(request, hop + SP_HOP_BYTES);

    sp_put_head(message, size);
    /* We wait for one call of a kind at a time, so the kind serves as the request's id. */
    hop[0] = SP_LAST_HOP;
    hop[3] = (uint8_t)request->call_case;
    return send_locked(message, SP_HEAD_BYTES + size);
}

bool link_nudge(void)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    Rankscope__V1__Drain drain = RANKSCOPE__V1__DRAIN__INIT;
    int saved = errno;

    if (pthread_mutex_trylock(&agent->lock))
        return false;
    request.call_case = RANKSCOPE__V1__REQUEST__CALL_DRAIN;
    request.drain = &drain;
    if (agent->may_nudge)
        send_request_locked(&request);
    pthread_mutex_unlock(&agent->lock);
    errno = saved;
    return true;
}

bool link_report_device(const struct live_status *status, uint64_t serial)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    Rankscope__V1__DeviceReport report = RANKSCOPE__V1__DEVICE_REPORT__INIT;

    request.call_case = RANKSCOPE__V1__REQUEST__CALL_DEVICE_REPORT;
    request.device_report = &report;
    report.serial = serial;
    report.source = (Rankscope__V1__DeviceReport__Source)status->source;
    report.state = (Rankscope__V1__DeviceReport__State)status->state;
    report.reason = (char *)(status->state > LIVE_ON ? status->reason : "");
    report.devices = status->devices;
    return agent->may_nudge && !send_request_locked(&request);
}

/* False if a trainer's own thread, which stands in for ours, has waited long enough. */
static bool await_bytes(void)
{
    struct pollfd socket = {.fd = agent->socket.number, .events = POLLIN};

    if (load_acquire(&agent->lacks_thread))
        return poll(&socket, 1, FIRST_CALL_PATIENCE_NS / MS_NS) > 0;
    poll(&socket, 1, 1000);
    pthread_mutex_lock(&agent->lock);
    live_watch();
    if (agent->share_result) {
        ring_share();
        /* The next registration gives the monitor the ring. */
        if (!agent->share_result && owned_fd_is_ours(&agent->socket))
            shutdown(agent->socket.number, SHUT_RDWR);
    }
    pthread_mutex_unlock(&agent->lock);
    return true;
}

/* Waits for as long as the monitor lives, even stopped: one that dies closes the socket. */
static int receive(void *data, size_t size)
{
    for (size_t got = 0; got < size;) {
        ssize_t count;

        if (!owned_fd_is_ours(&agent->socket))
            return -ECONNRESET;
        count = recv(agent->socket.number, (char *)data + got, size - got, MSG_DONTWAIT);
        if (count > 0)
            got += (size_t)count;
        else if (!count || (errno != EAGAIN && errno != EINTR))
            return -ECONNRESET;
        else if (!await_bytes())
            return -ETIMEDOUT;
    }
    return 0;
}

static int send_request(const Rankscope__V1__Request *request)
{
    int result;

    pthread_mutex_lock(&agent->lock);
    result = send_request_locked(request);
    pthread_mutex_unlock(&agent->lock);
    return result;
}

static int receive_response(const Rankscope__V1__Request *request, struct arena *arena,
                            const Rankscope__V1__Response **response)
{
    uint8_t head[SP_HEAD_BYTES], body[MAX_MESSAGE_BYTES];
    uint64_t size;

    do {
        int result = receive(head, sizeof(head));

        if (result)
            return result;
        size = sp_get_head(head);
        if (size < SP_HOP_BYTES || size > sizeof(body) || receive(body, size))
            return -ECONNRESET;
    } while (body[3] != (uint8_t)request->call_case);
    arena_release(arena);
    *response = arena_unpack(arena, &rankscope__v1__response__descriptor, body + SP_HOP_BYTES,
                             size - SP_HOP_BYTES);
    return *response ? 0 : -ECONNRESET;
}

int request_call(const Rankscope__V1__Request *request, struct arena *arena,
                 const Rankscope__V1__Response **response)
{
    int result = send_request(request);

    return result ? result : receive_response(request, arena, response);
}

int request_greet_and_call(const Rankscope__V1__Request *request, struct arena *arena,
                           const Rankscope__V1__Response **response)
{
    char greeting[SP_GREETING_BYTES];
    int result;

    pthread_mutex_lock(&agent->lock);
    result = send_locked(SP_REQ_GREETING, SP_GREETING_BYTES);
    pthread_mutex_unlock(&agent->lock);
    if (!result)
        result = send_request(request);
    if (!result)
        result = receive(greeting, sizeof(greeting));
    if (result)
        return result;
    if (memcmp(greeting, SP_REP_GREETING, sizeof(greeting)) != 0)
        return -ECONNRESET;
    return receive_response(request, arena, response);
}
