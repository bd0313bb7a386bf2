/* The agent's thread: registers, polls the monitor until it goes away, and registers again. */
#include "ipc/agent/link.h"

#include "ipc/agent/registration.h"
#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"

#include <poll.h>
#include <stdio.h>

#define RESPONSE_ARENA_BYTES (256 * KIB)
#define RETRY_NS (500 * MS_NS)
#define BUSY_RETRY_NS (20 * MS_NS)

static struct {
    bool in_session;  /* a thread is registering, or polling after it has registered */
    bool has_warned;  /* that the ring could not be shared */
    int64_t tried_ns; /* when starting the agent's thread was last tried */
} * state;
WIPED_ON_FORK(state)

bool link_lacks_thread;
static struct link_listener *listeners;

void link_listen(struct link_listener *listener)
{
    listener->next = listeners;
    listeners = listener;
}

static void notify_listeners(const Rankscope__V1__AgentState *wanted)
{
    for (const struct link_listener *listener = listeners; listener; listener = listener->next)
        listener->on_state(wanted);
}

static void on_idle(void)
{
    for (const struct link_listener *listener = listeners; listener; listener = listener->next)
        if (listener->on_idle)
            listener->on_idle();
    /* If a private ring has just become shared, reconnect to register it with the monitor. */
    if (!ring_share())
        rpc_shutdown();
}

static void poll_until_disconnected(struct arena *arena)
{
    static const Rankscope__V1__AgentState nothing = RANKSCOPE__V1__AGENT_STATE__INIT;
    Rankscope__V1__Poll message = RANKSCOPE__V1__POLL__INIT;
    const Rankscope__V1__Response *response;

    while (!rpc_call(&RPC_REQUEST(POLL, .poll = &message), arena, &response) &&
           response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_AGENT_STATE) {
        message.generation = response->agent_state->generation;
        notify_listeners(response->agent_state);
    }
    notify_listeners(&nothing);
}

/* Returns why the connection has ended, or could not be made. */
static int run_session(struct arena *arena)
{
    bool should_prefault = !registration_ever_succeeded() && !registration_identity()->forked &&
                           !ring_share_result(NULL);
    error_text error;

    state->in_session = true;
    int result = registration_attempt(arena, true, &error);
    if (!result && should_prefault) {
        agent_unlock();
        ring_prefault();
        agent_lock();
    }
    if (!result) {
        rpc_enable_notices();
        registration_publish(0, &error);
        agent_unlock();
        rpc_request_drain();
        agent_lock();
        poll_until_disconnected(arena);
        result = -ECONNRESET;
    }
    registration_publish(result, &error);
    rpc_close();
    state->in_session = false;
    return result;
}

/*
 * Warns that the ring cannot be shared. The same cause may keep us from telling the monitor. Only
 * the agent's thread prints, since it blocks the signals that a failed write raises.
 */
static void warn_of_private_ring(void)
{
    char line[sizeof(error_text) + 80];
    error_text cause;

    if (state->has_warned || !rankscope_enabled() || !ring_share_result(&cause))
        return;
    int size = snprintf(line, sizeof(line),
                        "rankscope: warning: not recording the steps of process %d: %s\n", getpid(),
                        cause.text);
    state->has_warned = true;
    agent_unlock();
    while (write(STDERR_FILENO, line, (size_t)size) < 0 && errno == EINTR)
        continue;
    agent_lock();
}

static void *run_link(void *unused)
{
    struct arena arena;

    pthread_setname_np(pthread_self(), "rankscope");
    arena_init(&arena, RESPONSE_ARENA_BYTES);
    agent_lock();
    rpc_set_idle_handler(on_idle);
    for (;;) {
        ring_share();
        warn_of_private_ring();
        int result = run_session(&arena);
        int64_t retry_ns = monotonic_ns() + (result == -EAGAIN ? BUSY_RETRY_NS : RETRY_NS);
        while (!registration_is_outdated() && !agent_wait_until(retry_ns))
            continue;
    }
    return NULL;
}

static int start_thread(void)
{
    int result = agent_start_thread(run_link);

    state->tried_ns = monotonic_ns();
    store_release(&link_lacks_thread, result != 0);
    return result;
}

/* The socket stays open afterwards, so that needs_new_connection() sees the monitor go. */
void link_register_without_thread(void)
{
    struct arena arena;
    error_text error;

    arena_init(&arena, RESPONSE_ARENA_BYTES);
    state->in_session = true;
    int result = registration_attempt(&arena, false, &error);
    state->in_session = false;
    arena_release(&arena);
    registration_publish(result, &error);
    if (result && result != -ETIMEDOUT)
        rpc_close();
}

void link_start(void)
{
    if (start_thread())
        link_register_without_thread();
}

static bool needs_new_connection(void)
{
    struct pollfd socket = {.fd = rpc_socket()->number, .events = POLLRDHUP};

    /* After a timeout, a late answer may ask us to retry or hand the ring over, so reconnect. */
    if (registration_result(NULL) == -ETIMEDOUT)
        socket.events |= POLLIN;
    return !owned_fd_is_ours(rpc_socket()) || poll(&socket, 1, 0);
}

static void retry_without_thread(bool must_register)
{
    if (state->in_session)
        return;
    must_register |= !ring_share();
    if (!start_thread()) {
        rpc_close(); /* the new thread makes its own connection once it has the lock */
    } else if (must_register || needs_new_connection()) {
        rpc_close();
        link_register_without_thread();
    }
}

void link_restart(const struct identity *identity)
{
    registration_request(identity);
    if (link_lacks_thread)
        retry_without_thread(true);
    else if (state->in_session)
        rpc_shutdown();
    agent_broadcast();
}

void link_retry_if_due(void)
{
    int saved = errno;

    if (agent_try_lock(0))
        return;
    if (link_lacks_thread && monotonic_ns() - state->tried_ns >= RETRY_NS)
        retry_without_thread(false);
    agent_unlock();
    errno = saved;
}
