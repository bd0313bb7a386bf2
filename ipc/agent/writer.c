/* Makes the ring, and has the parts of writing it that need not be inline. */
#include "ipc/agent/writer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define FLUSH_POLL_NS (200 * US_NS)

static int map_shared(size_t size, void **memory, error_text *error)
{
    struct rlimit limit;
    int fd, result;

    /* Growing a file past this limit raises SIGXFSZ, which would kill the trainer. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size)
        return fail(error, -EFBIG, "the file size limit (ulimit -f) is below the ring's %zu bytes",
                    size);
    *memory = MAP_FAILED;
    fd = memfd_create(RING_MEMFD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0)
        fd = owned_fd_take(&agent->memfd, fd);
    if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
        !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (*memory == MAP_FAILED) {
        result = fail_errno(error, "cannot make the agent's ring");
        owned_fd_close(&agent->memfd);
        return result;
    }
    return 0;
}

int ring_create(size_t capacity, struct ring **ring, error_text *error)
{
    size_t size = sizeof(struct ring) + capacity;
    void *memory = MAP_FAILED;

    agent->share_result = map_shared(size, &memory, &agent->share_error);
    if (agent->share_result)
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return fail_errno(error, "cannot make the agent's ring");
    madvise(memory, size, MADV_DONTFORK);
    *ring = memory;
    (*ring)->magic = RING_MAGIC;
    (*ring)->capacity = capacity;
    (*ring)->created_ns = monotonic_ns();
    agent->mask = capacity - 1;
    return 0;
}

/* So far the ring holds only the step, clocks and names. Its address stays the same. */
static bool move_ring_to(void *memory, size_t size)
{
    struct ring *ring = agent->ring;
    size_t used = offsetof(struct ring, kept.data) + load_acquire(&ring->kept.end);

    memcpy(memory, ring, used);
    madvise(memory, size, MADV_DONTFORK);
    return mremap(memory, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, ring) != MAP_FAILED;
}

void ring_share(void)
{
    size_t size = sizeof(struct ring) + agent->mask + 1;
    void *memory = MAP_FAILED;
    bool has_moved;

    if (!agent->share_result || map_shared(size, &memory, NULL))
        return;
    pthread_mutex_lock(&agent->step_lock);
    pthread_mutex_lock(&agent->clocks_lock);
    has_moved = move_ring_to(memory, size);
    pthread_mutex_unlock(&agent->clocks_lock);
    pthread_mutex_unlock(&agent->step_lock);
    if (!has_moved) {
        munmap(memory, size);
        owned_fd_close(&agent->memfd);
        return;
    }
    agent->share_result = 0;
    agent_set_recording(rankscope_enabled());
    __atomic_fetch_add(&agent->ring->lost, load_acquire(&agent->unrecorded), __ATOMIC_RELAXED);
}

/*
 * The first touch of a page costs microseconds, which are better spent on the agent's thread. It
 * races with the writers, but changes no byte.
 */
__attribute__((no_sanitize("thread"))) void ring_touch(void)
{
    for (size_t at = 0; at <= agent->mask; at += 4 * KIB)
        __atomic_fetch_or(&agent->ring->data[at], 0, __ATOMIC_RELAXED);
}

void ring_write(uint64_t position, size_t offset, const void *data, size_t size)
{
    size_t at = (position + RING_STAMP_BYTES + offset) & agent->mask;
    size_t first = MIN(size, agent->mask + 1 - at);

    memcpy(agent->ring->data + at, data, first);
    if (first < size)
        memcpy(agent->ring->data, (const char *)data + first, size - first);
}

char *ring_put_text(char *at, const char *text, size_t room)
{
    size_t length = text ? strnlen(text, room - 1) : 0;

    for (int back = 0;
         text && back < 3 && length == room - 1 - back && (text[length] & 0xc0) == 0x80; back++)
        length--;
    if (length)
        memcpy(at, text, length);
    at[length] = '\0';
    return at + length + 1;
}

/*
 * The monitor's CPU has read these lines. Getting one back can take longer than a whole span, and
 * the next clock read waits for it, so many are fetched at once.
 */
void ring_prefetch(uint64_t position)
{
    uint64_t from = roundup(position + 1, RING_PREFETCH_BYTES);

    for (size_t at = 0; at < RING_PREFETCH_BYTES; at += 64) {
#ifdef __x86_64__
        __asm__("prefetchw %0" : : "m"(*ring_word(from + at))); /* the builtin needs -mprfchw */
#else
        __builtin_prefetch(ring_word(from + at), 1);
#endif
    }
}

void ring_nudge(void)
{
    uint64_t *nudged = &agent->ring->nudged;

    /* After a failure the next record tries again. */
    if (!__atomic_exchange_n(nudged, 1, __ATOMIC_RELAXED) && !link_nudge())
        store_release(nudged, 0);
}

int rankscope_flush(uint32_t timeout_ms)
{
    int64_t deadline_ns = monotonic_ns() + timeout_ms * MS_NS;
    uint64_t head, kept_end;

    if (!agent_is_started() || !load_acquire(&agent->recording))
        return -ENOTCONN;
    head = load_acquire(&agent->ring->head);
    kept_end = load_acquire(&agent->ring->kept.end);
    link_nudge();
    while (load_acquire(&agent->ring->tail) < head ||
           load_acquire(&agent->ring->kept_taken) < kept_end) {
        if (monotonic_ns() >= deadline_ns)
            return -ETIMEDOUT;
        nanosleep(&(struct timespec){.tv_nsec = FLUSH_POLL_NS}, NULL);
    }
    return 0;
}
