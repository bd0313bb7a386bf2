/* The agent's thread: registers, polls until the monitor goes away, and starts again. */
#include "ipc/agent/link.h"

#include "ipc/agent/registration.h"
#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"

#include <stdio.h>

#define BUSY_RETRY_NS (20 * MS_NS)

static struct {
    bool in_session; /* the thread has taken an identity to the socket */
    bool has_warned; /* of a private ring */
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
    /* The next registration gives the monitor the ring. */
    if (!ring_share())
        rpc_shutdown();
}

static void poll_until_disconnected(struct arena *arena)
{
    static const Rankscope__V1__AgentState nothing = RANKSCOPE__V1__AGENT_STATE__INIT;
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    Rankscope__V1__Poll message = RANKSCOPE__V1__POLL__INIT;
    const Rankscope__V1__Response *response;

    request.call_case = RANKSCOPE__V1__REQUEST__CALL_POLL;
    request.poll = &message;
    while (!rpc_call(&request, arena, &response) &&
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
 * The monitor may be out of reach for the same reason, and then cannot warn. Only this thread
 * prints, since it blocks the signals that a failed write raises.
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
        int64_t retry_ns =
            monotonic_ns() + (result == -EAGAIN ? BUSY_RETRY_NS : REGISTRATION_RETRY_NS);
        while (!registration_is_outdated() && !agent_wait_until(retry_ns))
            continue;
    }
    return NULL;
}

int link_start(void)
{
    int result = agent_start_thread(run_link);

    store_release(&link_lacks_thread, result != 0);
    return result;
}

void link_restart(void)
{
    if (state->in_session)
        rpc_shutdown();
}
