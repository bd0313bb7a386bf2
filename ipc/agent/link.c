/* The agent's thread, which finds a monitor, registers, and watches for it to go away. */
#include "ipc/agent/devices/live.h"
#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"
#include "ipc/ring/handover.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define RETRY_NS (500 * MS_NS)
#define BUSY_RETRY_NS (20 * MS_NS)
#define EXIT_PATIENCE_NS SECOND_NS
#define DEFERRED_RETRY_MS 200
#define ARENA_BYTES (256 * KIB)

static void describe(Rankscope__V1__Register *message, struct identity *identity)
{
    message->job = identity->job;
    message->attempt = identity->attempt;
    message->rank = identity->rank;
    message->local_rank = identity->local_rank;
    message->world_size = identity->world_size;
    message->automatic = identity->automatic;
    message->forked = identity->forked;
    message->was_worker = agent->was_worker;
    message->rank_is_default = identity->rank_is_default;
    message->ring_is_closed = !owned_fd_is_ours(&agent->memfd);
    if (agent->share_result)
        message->ring_error = agent->share_error.text;
    if (identity->has_device) {
        message->device_case = RANKSCOPE__V1__REGISTER__DEVICE_DEVICE_ID;
        message->device_id = identity->device_id;
    }
    if (identity->has_environment_rank) {
        message->environment_case = RANKSCOPE__V1__REGISTER__ENVIRONMENT_ENVIRONMENT_RANK;
        message->environment_rank = identity->environment_rank;
    }
    if (!message->ring_is_closed) {
        message->ring_case = RANKSCOPE__V1__REGISTER__RING_RING_FD;
        message->ring_fd = (uint32_t)agent->memfd.number;
    }
}

static int register_as(struct identity *identity, struct arena *arena, error_text *error)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    Rankscope__V1__Register message = RANKSCOPE__V1__REGISTER__INIT;
    const Rankscope__V1__Response *response;
    int result;

    request.call_case = RANKSCOPE__V1__REQUEST__CALL_REGISTER_TRAINER;
    request.register_trainer = &message;
    describe(&message, identity);
    result = request_greet_and_call(&request, arena, &response);
    while (!result && response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR) {
        if (response->error->code != RANKSCOPE__V1__ERROR__CODE__TRY_AGAIN)
            return fail(error, -EPERM, "the monitor refused: %s", response->error->message);
        if (load_acquire(&agent->lacks_thread))
            return fail(error, -EAGAIN, "%s", response->error->message);
        poll(NULL, 0, DEFERRED_RETRY_MS);
        result = request_call(&request, arena, &response);
    }
    if (result)
        return result;
    if (response->result_case != RANKSCOPE__V1__RESPONSE__RESULT_REGISTERED)
        return -ECONNRESET;
    agent->was_worker = response->registered->worker;
    if (response->registered->hand_over_ring)
        result = handover_send(agent->path, agent->memfd.number);
    return result
               ? fail(error, result, "cannot hand the ring to the monitor: %s", strerror(-result))
               : 0;
}

static void poll_until_gone(struct arena *arena)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    Rankscope__V1__Poll message = RANKSCOPE__V1__POLL__INIT;
    const Rankscope__V1__Response *response;

    request.call_case = RANKSCOPE__V1__REQUEST__CALL_POLL;
    request.poll = &message;
    while (!request_call(&request, arena, &response) &&
           response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_AGENT_STATE) {
        const Rankscope__V1__AgentState *state = response->agent_state;

        message.generation = state->generation;
        pthread_mutex_lock(&agent->lock);
        sampler_set_period(state->sample_period_ms * MS_NS);
        live_ask((enum live_source)state->device, state->device_serial, state->device_is_ending);
        pthread_mutex_unlock(&agent->lock);
    }
}

/* Whether a monitor may be there, although an attempt to reach it has given `result`. */
static bool may_be_listening(int result)
{
    if (result == -EMFILE || result == -ENFILE)
        return !access(agent->path, F_OK);
    return !result || result == -EAGAIN || result == -ETIMEDOUT;
}

/*
 * With the lock held. Once a monitor has had the ring, recording goes on without one, so that the
 * next monitor finds what happened meanwhile, or a count of it.
 */
static void announce(uint64_t generation, int result, const error_text *error)
{
    agent->result = result;
    agent->error = *error;
    agent->may_nudge = !result;
    agent->ever_attached |= !result;
    if (!result && agent->share_result) {
        agent->result = agent->share_result;
        agent->error = agent->share_error;
    }
    if (result == -EAGAIN || generation != agent->wanted)
        return;
    agent->answered = generation;
    agent_set_recording(agent->ever_attached || may_be_listening(result));
    pthread_cond_broadcast(&agent->changed);
}

/* With the lock held, so that a fork cannot come between making the socket and noting it. */
static int connect_locked(error_text *error)
{
    int fd = socket_connect(agent->path, error);

    if (fd >= 0 && owned_fd_take(&agent->socket, fd) < 0)
        return fail_errno(error, "cannot make a socket");
    return MIN(fd, 0);
}

/* Both are called with the lock held, which they let go while they talk. */
static int open_session(struct arena *arena, error_text *error)
{
    struct identity identity = agent->identity;
    int result = agent->socket.inode ? 0 : connect_locked(error);

    if (result)
        return result;
    error_format(error, "the monitor at %s closed the connection", agent->path);
    pthread_mutex_unlock(&agent->lock);
    result = register_as(&identity, arena, error);
    pthread_mutex_lock(&agent->lock);
    return result;
}

/* Returns when the link has ended. */
static int run_session(uint64_t generation, struct arena *arena)
{
    bool touches = !agent->ever_attached && !agent->identity.forked && !agent->share_result;
    error_text error;
    int result;

    agent->in_session = true;
    result = open_session(arena, &error);
    if (!result && touches) {
        pthread_mutex_unlock(&agent->lock);
        ring_touch();
        pthread_mutex_lock(&agent->lock);
    }
    if (!result) {
        announce(generation, 0, &error);
        pthread_mutex_unlock(&agent->lock);
        link_nudge();
        poll_until_gone(arena);
        pthread_mutex_lock(&agent->lock);
        sampler_set_period(0);
        live_ask(LIVE_NONE, 0, false);
        result = -ECONNRESET;
    }
    announce(generation, result, &error);
    owned_fd_close(&agent->socket);
    agent->in_session = false;
    return result;
}

/*
 * The monitor may be out of reach for the same reason. Only our thread prints, since it blocks the
 * signals that a failed write raises. Called with the lock held.
 */
static void warn_of_private_ring(void)
{
    char line[sizeof(error_text) + 80];
    int size;

    if (!agent->share_result || agent->has_warned || !rankscope_enabled())
        return;
    size = snprintf(line, sizeof(line),
                    "rankscope: warning: not recording the steps of process %d: %s\n", getpid(),
                    agent->share_error.text);
    agent->has_warned = true;
    pthread_mutex_unlock(&agent->lock);
    while (write(STDERR_FILENO, line, (size_t)size) < 0 && errno == EINTR)
        continue;
    pthread_mutex_lock(&agent->lock);
}

static void *run_link(void *unused)
{
    struct arena arena;

    pthread_setname_np(pthread_self(), "rankscope");
    arena_init(&arena, ARENA_BYTES);
    pthread_mutex_lock(&agent->lock);
    for (;;) {
        uint64_t generation;
        int64_t retry_ns;
        int result;

        ring_share();
        warn_of_private_ring();
        generation = agent->wanted;
        result = run_session(generation, &arena);
        retry_ns = monotonic_ns() + (result == -EAGAIN ? BUSY_RETRY_NS : RETRY_NS);
        while (generation == agent->wanted && agent_wait_until(retry_ns))
            continue;
    }
    return NULL;
}

void link_look_for_monitor(void)
{
    /* If someone listens, record at once, so that the first steps are not missed. */
    agent_set_recording(may_be_listening(connect_locked(NULL)));
    agent->hope_until_ns = monotonic_ns() + EXIT_PATIENCE_NS;
}

/*
 * For a process that may start no thread. The monitor then reads the ring, and can ask for nothing.
 * The socket stays open, to show when the monitor has gone.
 */
static void register_without_thread(void)
{
    uint64_t generation = agent->wanted;
    struct arena arena;
    error_text error;
    int result;

    arena_init(&arena, ARENA_BYTES);
    agent->in_session = true;
    result = open_session(&arena, &error);
    agent->in_session = false;
    arena_release(&arena);
    if (result == -ETIMEDOUT)
        error_format(&error, "the monitor at %s has not answered yet", agent->path);
    announce(generation, result, &error);
    agent->may_nudge = false; /* nobody would read the answers */
    if (result && result != -ETIMEDOUT)
        owned_fd_close(&agent->socket);
}

static bool start_thread(void)
{
    bool has_started = !agent_start_thread(run_link);

    agent->tended_ns = monotonic_ns();
    store_release(&agent->lacks_thread, !has_started);
    return has_started;
}

void link_start(void)
{
    if (!start_thread())
        register_without_thread();
}

void link_report_failure(void)
{
    store_release(&agent->lacks_thread, true);
    register_without_thread();
}

/* A late answer may have been a request to try again, or to hand the ring over. */
static bool needs_new_session(void)
{
    struct pollfd socket = {.fd = agent->socket.number, .events = POLLRDHUP};

    if (agent->result == -ETIMEDOUT)
        socket.events |= POLLIN;
    return !owned_fd_is_ours(&agent->socket) || poll(&socket, 1, 0);
}

static void tend(bool must_register)
{
    bool lacked_ring = agent->share_result;

    if (agent->in_session)
        return;
    ring_share();
    must_register |= lacked_ring && !agent->share_result;
    if (!start_thread() && !must_register && !needs_new_session())
        return;
    /* A thread that has just started waits for the lock, and then connects for itself. */
    owned_fd_close(&agent->socket);
    if (agent->lacks_thread)
        register_without_thread();
}

void link_tend(void)
{
    int saved = errno;

    if (pthread_mutex_trylock(&agent->lock))
        return;
    if (agent->lacks_thread && monotonic_ns() - agent->tended_ns >= RETRY_NS)
        tend(false);
    pthread_mutex_unlock(&agent->lock);
    errno = saved;
}

void link_restart(void)
{
    if (agent->lacks_thread)
        tend(true);
    else if (agent->in_session && owned_fd_is_ours(&agent->socket))
        shutdown(agent->socket.number, SHUT_RDWR);
    pthread_cond_broadcast(&agent->changed);
}
