/* Registers on the trainer's thread, and retries the agent's own. */
#include "ipc/agent/threadless.h"

#include "ipc/agent/link.h"
#include "ipc/agent/registration.h"
#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"

#include <poll.h>

static struct {
    bool is_registering;
    int64_t tried_ns;
} * state;
WIPED_ON_FORK(state)

/* The socket stays open, to show when the monitor has gone. */
void threadless_register(void)
{
    struct arena arena;
    error_text error;

    arena_init(&arena, RESPONSE_ARENA_BYTES);
    state->tried_ns = monotonic_ns();
    state->is_registering = true;
    int result = registration_attempt(&arena, false, &error);
    state->is_registering = false;
    arena_release(&arena);
    registration_publish(result, &error);
    if (result && result != -ETIMEDOUT)
        rpc_close();
}

static bool needs_new_connection(void)
{
    struct pollfd socket = {.fd = rpc_socket()->number, .events = POLLRDHUP};

    /* A late answer may have been a request to try again, or to hand the ring over. */
    if (registration_result(NULL) == -ETIMEDOUT)
        socket.events |= POLLIN;
    return !owned_fd_is_ours(rpc_socket()) || poll(&socket, 1, 0);
}

static void retry(bool must_register)
{
    if (state->is_registering)
        return;
    must_register |= !ring_share();
    state->tried_ns = monotonic_ns();
    if (!link_start()) {
        rpc_close(); /* the thread waits for the lock, and then connects for itself */
    } else if (must_register || needs_new_connection()) {
        rpc_close();
        threadless_register();
    }
}

void threadless_restart(void)
{
    retry(true);
}

void threadless_poll(void)
{
    int saved = errno;

    if (agent_try_lock(0))
        return;
    if (link_lacks_thread && monotonic_ns() - state->tried_ns >= REGISTRATION_RETRY_NS)
        retry(false);
    agent_unlock();
    errno = saved;
}
