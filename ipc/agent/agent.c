/* The agent's life cycle: loading, starting, registering, forking, flushing and exiting. */
#include "ipc/agent/agent.h"

#include "ipc/agent/link.h"
#include "ipc/agent/registration.h"
#include "ipc/agent/rpc.h"

#define TRAINER_RING_BYTES (4 * MIB)
#define WORKER_RING_BYTES (512 * KIB)
#define DEFAULT_TIMEOUT_MS 1000
#define EXIT_WAIT_NS SECOND_NS
#define FLUSH_POLL_NS (200 * US_NS)

static struct {
    int start_result; /* if not 0, the start failed and is never retried */
    error_text start_error;
    int64_t exit_deadline_ns; /* until when an exit waits for the first registration */
} * state;
WIPED_ON_FORK(state)

/* The agent's descriptors at the moment of a fork, for the child to close. */
static struct owned_fd parent_socket, parent_memfd;

static void before_fork(void)
{
    agent_lock();
    parent_socket = *rpc_socket();
    parent_memfd = *ring_memfd();
}

static void after_fork_in_child(void)
{
    int saved = errno;

    owned_fd_close(&parent_socket);
    owned_fd_close(&parent_memfd);
    /* Linux has wiped the state already, except under some emulators and sandboxes. */
    agent_state_reset(writer->generation != 0);
    rankscope_idle = 0;
    errno = saved;
}

__attribute__((constructor)) static void on_load(void)
{
    if (state)
        pthread_atfork(before_fork, agent_unlock, after_fork_in_child);
    else
        rankscope_idle = 1;
}

/* A process that exits within moments of its first call gives the monitor time to map its ring. */
__attribute__((destructor)) static void on_exit_or_unload(void)
{
    if (!ring_is_published())
        return;
    ring_abandon_step();
    if (agent_try_lock(EXIT_LOCK_TIMEOUT_NS))
        return;
    if (!registration_ever_succeeded() && rankscope_enabled())
        registration_wait(state->exit_deadline_ns, NULL);
    agent_unlock();
}

/* A forked child keeps its parent's identity, unless it now has another rank or monitor. */
static void choose_identity(struct identity *identity, const struct rankscope_identity *given)
{
    const struct identity *parent = registration_identity();

    identity_resolve(identity, given);
    if (given || !*parent->job || !rpc_has_path(socket_path(NULL)))
        return;
    if (identity->has_environment_rank == parent->has_environment_rank &&
        identity->environment_rank == parent->environment_rank) {
        *identity = *parent;
        identity->automatic = identity->forked = true;
    }
}

static int start_locked(const struct rankscope_identity *given, error_text *error)
{
    struct identity identity;
    struct ring *ring;

    if (writer->ring)
        return 0;
    if (state->start_result)
        return fail(error, state->start_result, "%s", state->start_error.text);
    choose_identity(&identity, given);
    rpc_set_path(socket_path(NULL));
    registration_request(&identity);
    state->start_result = ring_create(identity.forked ? WORKER_RING_BYTES : TRAINER_RING_BYTES,
                                      &ring, &state->start_error);
    if (state->start_result) {
        /* Register anyway, to tell a listening monitor why this process has no ring. */
        link_register_without_thread();
        registration_result(&state->start_error);
        ring_set_recording(false);
        return fail(error, state->start_result, "%s", state->start_error.text);
    }
    registration_probe_monitor();
    state->exit_deadline_ns = monotonic_ns() + EXIT_WAIT_NS;
    ring_publish(ring);
    link_start();
    return 0;
}

int agent_start(void)
{
    int saved = errno;

    if (!state)
        return -ENOMEM;
    agent_lock();
    bool is_first = !writer->ring;
    int result = start_locked(NULL, NULL);
    /* Wait for the monitor to map the ring: a forked worker may _exit() within a millisecond. */
    if (!result && is_first && rankscope_enabled())
        registration_wait(monotonic_ns() + TRAINER_WAIT_NS, NULL);
    agent_unlock();
    if (!result && is_first)
        ring_restart_first_step();
    errno = saved;
    return result;
}

int rankscope_register(const struct rankscope_identity *identity, struct rankscope_error *error)
{
    struct rankscope_identity given;
    struct identity resolved;
    int result = 0;

    if (!options_copy(&given, sizeof(given), identity))
        return fail(error, -EINVAL, "rankscope_identity.size is not set");
    if (!state)
        return fail_memory(error);
    int64_t deadline_ns =
        monotonic_ns() + (given.timeout_ms ? given.timeout_ms : DEFAULT_TIMEOUT_MS) * MS_NS;
    identity_resolve(&resolved, &given);

    agent_lock();
    bool is_first = !writer->ring;
    if (is_first)
        result = start_locked(&given, error);
    else if (registration_result(NULL) || !identity_equals(&resolved, registration_identity()))
        link_restart(&resolved);
    if (!result)
        result = registration_wait(deadline_ns, error);
    agent_unlock();
    /* Leave the wait out of step 0: it was the agent's time, and the probes did not see it. */
    if (is_first && writer->ring)
        ring_restart_first_step();
    return result;
}

static int reconnect_locked(int64_t deadline_ns, error_text *error)
{
    if (registration_result(NULL))
        link_restart(registration_identity());
    return registration_wait(deadline_ns, error);
}

int rankscope_reconnect(uint32_t timeout_ms, struct rankscope_error *error)
{
    int64_t deadline_ns = monotonic_ns() + timeout_ms * MS_NS;
    const char *path = socket_path(NULL);

    if (!state)
        return fail_memory(error);
    if (agent_start())
        return fail(error, state->start_result, "%s", state->start_error.text);
    agent_lock();
    int result = reconnect_locked(deadline_ns, error);
    if (result != -ETIMEDOUT && !rpc_has_path(path)) {
        /* Refuse to switch while connected: each monitor would read only some of the records. */
        if (rpc_socket()->inode) {
            result = fail(error, -EISCONN,
                          "this process has the monitor at %s; set RANKSCOPE_SOCKET back to that",
                          rpc_path());
        } else {
            rpc_set_path(path);
            result = reconnect_locked(deadline_ns, error);
        }
    }
    agent_unlock();
    return result;
}

int rankscope_flush(uint32_t timeout_ms)
{
    int64_t deadline_ns = monotonic_ns() + timeout_ms * MS_NS;

    if (!agent_is_started() || !load_acquire(&writer->is_recording))
        return -ENOTCONN;
    uint64_t head = load_acquire(&writer->ring->head);
    uint64_t replay_log_end = load_acquire(&writer->ring->kept.end);
    rpc_request_drain();
    while (load_acquire(&writer->ring->tail) < head ||
           load_acquire(&writer->ring->kept_taken) < replay_log_end) {
        if (monotonic_ns() >= deadline_ns)
            return -ETIMEDOUT;
        nanosleep(&(struct timespec){.tv_nsec = FLUSH_POLL_NS}, NULL);
    }
    return 0;
}
