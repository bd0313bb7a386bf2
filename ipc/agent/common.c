/* Fork-wiped memory, the agent's lock, and its threads. */
#include "ipc/agent/common.h"

#include "proto/util/signals.h"

#include <assert.h>
#include <string.h>
#include <sys/mman.h>

#define STATE_BYTES (128 * KIB)
#define CACHE_LINE_BYTES 64

/* The start of the mapping that a fork zeroes. The modules' states follow this struct. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} * shared;
static size_t used_bytes = roundup(sizeof(*shared), CACHE_LINE_BYTES);

/* Runs before the constructors of WIPED_ON_FORK, which run before all others. */
__attribute__((constructor(101))) static void map_state(void)
{
    void *memory =
        mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        return;
    /* Unlike a pthread_atfork() handler, this also works for a raw fork system call. */
    madvise(memory, STATE_BYTES, MADV_WIPEONFORK);
    shared = memory;
}

void *agent_state_alloc(size_t size)
{
    size_t offset = used_bytes;

    used_bytes += roundup(size, CACHE_LINE_BYTES);
    assert(used_bytes <= STATE_BYTES);
    return shared ? (char *)shared + offset : NULL;
}

void agent_state_reset(bool needs_wipe)
{
    if (needs_wipe)
        memset(shared, 0, used_bytes);
    pthread_mutex_init(&shared->lock, NULL);
}

void agent_lock(void)
{
    pthread_mutex_lock(&shared->lock);
}

void agent_unlock(void)
{
    pthread_mutex_unlock(&shared->lock);
}

/* Polls, because ThreadSanitizer does not recognize pthread_mutex_clocklock(). */
int agent_try_lock(int64_t timeout_ns)
{
    int64_t deadline_ns = timeout_ns ? monotonic_ns() + timeout_ns : 0;

    while (pthread_mutex_trylock(&shared->lock)) {
        if (!timeout_ns || monotonic_ns() >= deadline_ns)
            return -EBUSY;
        usleep(100);
    }
    return 0;
}

void agent_broadcast(void)
{
    pthread_cond_broadcast(&shared->changed);
}

int agent_wait_until(int64_t deadline_ns)
{
    const struct timespec deadline = {deadline_ns / SECOND_NS, deadline_ns % SECOND_NS};

    return -pthread_cond_clockwait(&shared->changed, &shared->lock, CLOCK_MONOTONIC, &deadline);
}

int agent_start_thread(void *(*run)(void *))
{
    pthread_t thread;

    int result = thread_start(&thread, run, NULL);
    return result ? result : -pthread_detach(thread);
}
