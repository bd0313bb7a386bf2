/* The agent's life: loading, starting, registering, forking and exiting. */
#include "ipc/agent/writer.h"
#include "proto/util/signals.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRAINER_RING_BYTES (4 * MIB)
#define WORKER_RING_BYTES (512 * KIB)
#define DEFAULT_TIMEOUT_MS 1000
#define LOCK_PATIENCE_NS SECOND_NS

struct agent *agent;
int rankscope_idle;

/* What a forked child keeps. Written under the agent's lock. */
static struct {
    uint32_t lives;
    struct identity identity;
    char path[sizeof(agent->path)];
} inherited;

/* The descriptors of the agent at the moment of a fork, for the child to close. */
static struct owned_fd forked_fds[2];

int owned_fd_take(struct owned_fd *fd, int number)
{
    struct stat status;

    /* A trainer that has closed its standard output must not come to print into our files. */
    if (number <= STDERR_FILENO) {
        int low = number;

        number = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    if (number < 0 || fstat(number, &status))
        return -1;
    *fd = (struct owned_fd){number, status.st_dev, status.st_ino};
    return number;
}

bool owned_fd_is_ours(const struct owned_fd *fd)
{
    struct stat status;

    return fd->inode && !fstat(fd->number, &status) && status.st_dev == fd->device &&
           status.st_ino == fd->inode;
}

void owned_fd_close(struct owned_fd *fd)
{
    if (owned_fd_is_ours(fd))
        close(fd->number);
    fd->inode = 0;
}

void agent_set_recording(bool is_wanted)
{
    store_release(&agent->recording, is_wanted && !agent->share_result);
    store_release(&rankscope_idle, !is_wanted);
}

static void before_fork(void)
{
    pthread_mutex_lock(&agent->lock);
    forked_fds[0] = agent->socket;
    forked_fds[1] = agent->memfd;
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&agent->lock);
}

static void after_fork_in_child(void)
{
    int saved = errno;

    owned_fd_close(&forked_fds[0]);
    owned_fd_close(&forked_fds[1]);
    /* The kernel has wiped it already, except under some emulators and sandboxes. */
    if (agent->life)
        memset(agent, 0, sizeof(*agent));
    pthread_mutex_init(&agent->lock, NULL);
    rankscope_idle = 0;
    errno = saved;
}

__attribute__((constructor)) static void on_load(void)
{
    void *memory =
        mmap(NULL, sizeof(*agent), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED) {
        rankscope_idle = 1;
        return;
    }
    /* This also covers a raw fork system call, which runs no handlers. */
    madvise(memory, sizeof(*agent), MADV_WIPEONFORK);
    agent = memory;
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool agent_wait_until(int64_t deadline_ns)
{
    const struct timespec deadline = {deadline_ns / SECOND_NS, deadline_ns % SECOND_NS};

    return !pthread_cond_clockwait(&agent->changed, &agent->lock, CLOCK_MONOTONIC, &deadline);
}

/* Not pthread_mutex_clocklock(), which ThreadSanitizer cannot see. */
bool agent_lock_in_time(void)
{
    int64_t deadline_ns = monotonic_ns() + LOCK_PATIENCE_NS;

    while (pthread_mutex_trylock(&agent->lock)) {
        if (monotonic_ns() >= deadline_ns)
            return false;
        usleep(100);
    }
    return true;
}

int agent_start_thread(void *(*run)(void *))
{
    sigset_t signals;
    pthread_t thread;
    int result;

    signals_block(&signals);
    result = pthread_create(&thread, NULL, run, NULL);
    signals_restore(&signals);
    return result ? result : pthread_detach(thread);
}

static int wait_for_answer(int64_t deadline_ns)
{
    while (agent->answered != agent->wanted)
        if (!agent_wait_until(deadline_ns))
            return -ETIMEDOUT;
    return 0;
}

/* A process that exits within moments of its first call gives the monitor time to map its ring. */
__attribute__((destructor)) static void on_exit_or_unload(void)
{
    if (!agent || !load_acquire(&agent->ring))
        return;
    step_abandon();
    if (!agent_lock_in_time())
        return;
    if (!agent->ever_attached && rankscope_enabled())
        wait_for_answer(agent->hope_until_ns);
    pthread_mutex_unlock(&agent->lock);
}

/* A forked child stays what its parent was, unless its environment now names another rank or
 * monitor. */
static void choose_identity(struct identity *identity, const struct rankscope_identity *given)
{
    identity_resolve(identity, given);
    if (!given && inherited.lives && !strcmp(inherited.path, agent->path) &&
        identity->has_environment_rank == inherited.identity.has_environment_rank &&
        identity->environment_rank == inherited.identity.environment_rank) {
        *identity = inherited.identity;
        identity->automatic = identity->forked = true;
    }
}

static void set_identity(const struct identity *identity)
{
    agent->identity = inherited.identity = *identity;
    agent->wanted++;
}

static int start_locked(const struct rankscope_identity *given)
{
    struct identity identity;
    struct ring *ring;

    if (agent->ring || agent->start_result)
        return agent->start_result;
    strncpy(agent->path, socket_path(NULL), sizeof(agent->path) - 1);
    choose_identity(&identity, given);
    set_identity(&identity);
    agent->life = ++inherited.lives;
    memcpy(inherited.path, agent->path, sizeof(agent->path));
    agent->start_result =
        ring_create(identity.forked ? WORKER_RING_BYTES : TRAINER_RING_BYTES, &ring, &agent->error);
    if (agent->start_result) {
        link_report_failure();
        agent_set_recording(false);
        return agent->start_result;
    }
    step_begin_first(ring);
    link_look_for_monitor();
    store_release(&agent->ring, ring);
    link_start();
    return 0;
}

bool agent_start(void)
{
    int saved = errno, result;
    bool is_first;

    if (!agent)
        return false;
    pthread_mutex_lock(&agent->lock);
    is_first = !agent->ring;
    result = start_locked(NULL);
    /* A forked worker may be gone in a millisecond, through _exit, and its ring with it. */
    if (!result && is_first && rankscope_enabled())
        wait_for_answer(monotonic_ns() + FIRST_CALL_PATIENCE_NS);
    pthread_mutex_unlock(&agent->lock);
    if (!result && is_first)
        step_restart_first();
    errno = saved;
    return !result;
}

int rankscope_register(const struct rankscope_identity *identity, struct rankscope_error *error)
{
    struct rankscope_identity given;
    struct identity resolved;
    int64_t deadline_ns;
    bool is_first;
    int result;

    if (!options_copy(&given, sizeof(given), identity))
        return fail(error, -EINVAL, "rankscope_identity.size is not set");
    if (!agent)
        return fail_memory(error);
    deadline_ns =
        monotonic_ns() + (given.timeout_ms ? given.timeout_ms : DEFAULT_TIMEOUT_MS) * MS_NS;
    identity_resolve(&resolved, &given);

    pthread_mutex_lock(&agent->lock);
    is_first = !agent->ring;
    if (is_first) {
        result = start_locked(&given);
    } else {
        result = 0;
        if (agent->result || !identity_equals(&resolved, &agent->identity)) {
            set_identity(&resolved);
            link_restart();
        }
    }
    if (!result && wait_for_answer(deadline_ns)) {
        result = fail(error, -ETIMEDOUT, "the monitor at %s has not answered yet", agent->path);
    } else {
        result = result ? result : agent->result;
        if (result && error)
            *error = agent->error;
    }
    pthread_mutex_unlock(&agent->lock);
    /* The wait was ours and not the trainer's, and the probes saw none of it. */
    if (is_first && agent->ring)
        step_restart_first();
    return result;
}

static int reconnect_locked(int64_t deadline_ns, error_text *error)
{
    if (agent->result) {
        agent->wanted++;
        link_restart();
    }
    if (wait_for_answer(deadline_ns))
        return fail(error, -ETIMEDOUT, "the monitor at %s has not answered yet", agent->path);
    return agent->result ? fail(error, agent->result, "%s", agent->error.text) : 0;
}

int rankscope_reconnect(uint32_t timeout_ms, struct rankscope_error *error)
{
    int64_t deadline_ns = monotonic_ns() + timeout_ms * MS_NS;
    const char *path = socket_path(NULL);
    int result;

    if (!agent_start())
        return agent ? fail(error, agent->start_result, "%s", agent->error.text)
                     : fail_memory(error);
    pthread_mutex_lock(&agent->lock);
    result = reconnect_locked(deadline_ns, error);
    if (result != -ETIMEDOUT && strncmp(path, agent->path, sizeof(agent->path) - 1) != 0) {
        /* Two monitors would each take a part of the one ring. */
        if (agent->socket.inode) {
            result = fail(error, -EISCONN,
                          "this process has the monitor at %s; set RANKSCOPE_SOCKET back to that",
                          agent->path);
        } else {
            strncpy(agent->path, path, sizeof(agent->path) - 1);
            memcpy(inherited.path, agent->path, sizeof(agent->path));
            result = reconnect_locked(deadline_ns, error);
        }
    }
    pthread_mutex_unlock(&agent->lock);
    return result;
}
