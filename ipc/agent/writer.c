/* Creates and shares the ring, and has the parts of writing it that need not be inline. */
#include "ipc/agent/writer.h"

#include "ipc/agent/rpc.h"

#include <sys/mman.h>
#include <sys/resource.h>

struct ring_writer *writer;
WIPED_ON_FORK(writer)

static struct {
    struct owned_fd memfd;
    int share_result;
    error_text share_error;
    pthread_mutex_t clocks_lock; /* guards the ring's `clocks` among writers */
} * state;
WIPED_ON_FORK(state)

int rankscope_idle;

/* Maps a new sealed memfd. The caller must first set `*memory` to MAP_FAILED. */
static int map_shared(size_t size, void **memory, error_text *error)
{
    struct rlimit limit;

    /* Growing a file past this limit raises SIGXFSZ, which would kill the trainer. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size)
        return fail(error, -EFBIG, "the file size limit (ulimit -f) is below the ring's %zu bytes",
                    size);
    int fd = memfd_create(RING_MEMFD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0)
        fd = owned_fd_take(&state->memfd, fd);
    bool is_sized = fd >= 0 && !ftruncate(fd, (off_t)size);
    if (is_sized && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (*memory != MAP_FAILED)
        return 0;
    int result = fail_errno(error, "cannot make the agent's ring");
    owned_fd_close(&state->memfd);
    return result;
}

static void begin_first_step(struct ring *ring)
{
    struct ring_slot *slot = &ring->slots[RING_STEP_SLOT];

    slot->span = (struct ring_span){.type = RING_STEP,
                                    .slot = RING_STEP_SLOT,
                                    .serial = 1,
                                    .tid = (uint32_t)gettid(),
                                    .size = sizeof(slot->span),
                                    .start_ns = ring->created_ns};
    slot->published = slot->uses = 1;
    ring->touched[0] = 1 << RING_STEP_SLOT;
}

int ring_create(size_t capacity, struct ring **ring, error_text *error)
{
    static uint32_t generations; /* a forked child counts on from its parent's */
    size_t size = sizeof(struct ring) + capacity;
    void *memory = MAP_FAILED;

    writer->generation = ++generations;
    state->share_result = map_shared(size, &memory, &state->share_error);
    if (state->share_result)
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return fail_errno(error, "cannot make the agent's ring");
    madvise(memory, size, MADV_DONTFORK);
    *ring = memory;
    (*ring)->magic = RING_MAGIC;
    (*ring)->capacity = capacity;
    (*ring)->created_ns = monotonic_ns();
    begin_first_step(*ring);
    writer->mask = capacity - 1;
    return 0;
}

void ring_publish(struct ring *ring)
{
    store_release(&writer->ring, ring);
}

void ring_set_recording(bool is_wanted)
{
    store_release(&writer->is_recording, is_wanted && !state->share_result);
    store_release(&rankscope_idle, !is_wanted);
}

int ring_share(void)
{
    struct ring *ring = writer->ring;
    size_t size = sizeof(struct ring) + writer->mask + 1;
    void *memory = MAP_FAILED;
    int result = state->share_result ? map_shared(size, &memory, NULL) : -EALREADY;

    if (result)
        return result;
    /* A private ring has no records, so copy only up to the replay log's end, then map over it. */
    pthread_mutex_lock(&writer->step_lock);
    pthread_mutex_lock(&state->clocks_lock);
    memcpy(memory, ring, offsetof(struct ring, kept.data) + load_acquire(&ring->kept.end));
    madvise(memory, size, MADV_DONTFORK);
    if (mremap(memory, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, ring) == MAP_FAILED)
        result = -errno;
    pthread_mutex_unlock(&state->clocks_lock);
    pthread_mutex_unlock(&writer->step_lock);
    if (result) {
        munmap(memory, size);
        owned_fd_close(&state->memfd);
        return result;
    }
    state->share_result = 0;
    ring_set_recording(rankscope_enabled());
    ring_count_lost(load_acquire(&writer->unrecorded));
    return 0;
}

int ring_share_result(error_text *error)
{
    return state->share_result ? fail(error, state->share_result, "%s", state->share_error.text)
                               : 0;
}

const struct owned_fd *ring_memfd(void)
{
    return &state->memfd;
}

void ring_restart_first_step(void)
{
    struct ring_slot *slot = &writer->ring->slots[RING_STEP_SLOT];

    pthread_mutex_lock(&writer->step_lock);
    if (slot->uses == 1)
        __atomic_store_n(&slot->span.start_ns, monotonic_ns(), __ATOMIC_RELAXED);
    pthread_mutex_unlock(&writer->step_lock);
}

void ring_abandon_step(void)
{
    if (pthread_mutex_trylock(&writer->step_lock))
        return;
    writer->ring->slots[RING_STEP_SLOT].span.type = 0;
    pthread_mutex_unlock(&writer->step_lock);
}

/*
 * Faults in the ring's pages on the agent's thread, to spare the trainer microseconds for each.
 * This races with the writers, but changes no byte.
 */
__attribute__((no_sanitize("thread"))) void ring_prefault(void)
{
    for (size_t at = 0; at <= writer->mask; at += 4 * KIB)
        __atomic_fetch_or(&writer->ring->data[at], 0, __ATOMIC_RELAXED);
}

void ring_write(uint64_t position, size_t offset, const void *data, size_t size)
{
    size_t at = (position + RING_STAMP_BYTES + offset) & writer->mask;
    size_t first = MIN(size, writer->mask + 1 - at);

    memcpy(writer->ring->data + at, data, first);
    if (first < size)
        memcpy(writer->ring->data, (const char *)data + first, size - first);
}

void ring_put(const void *payload, size_t size, uint64_t records)
{
    uint64_t position;

    if (ring_reserve(size, records, &position))
        return;
    ring_write(position, 0, payload, size);
    ring_commit(position, size);
}

void ring_put_clock(struct ring_clock clock)
{
    clock.check = ring_clock_check(&clock);
    pthread_mutex_lock(&state->clocks_lock);
    writer->ring->clocks[clock.device_id] = clock;
    pthread_mutex_unlock(&state->clocks_lock);
    /* Also send the clock as a record, so that it applies only to the device data after it. */
    ring_put(&clock, sizeof(clock), 0);
}

int ring_log_append(struct ring_kept *log, size_t limit, struct kept_entry head, const void *data)
{
    for (;;) {
        uint64_t at = load_acquire(&log->end);
        uint16_t size = 0;

        if (at % 8 || at > limit - replay_entry_size(head.size))
            return -ENOSPC;
        struct kept_entry *entry = (struct kept_entry *)(log->data + at);
        /* Storing the size claims the entry, and lets other threads skip it while it is unready. */
        bool is_ours = compare_exchange(&entry->size, &size, head.size);
        compare_exchange(&log->end, &at, at + replay_entry_size(is_ours ? head.size : size));
        if (is_ours) {
            entry->position = head.position;
            entry->is_definition = head.is_definition;
            memcpy(entry + 1, data, head.size);
            store_release(&entry->channel, head.channel);
            return 0;
        }
    }
}

char *ring_put_text(char *at, const char *text, size_t room)
{
    size_t length = text ? strnlen(text, room - 1) : 0;

    /* Back up to the start of a UTF-8 character, which has at most three continuation bytes. */
    if (text && length == room - 1)
        for (int back = 0; back < 3 && (text[length] & 0xc0) == 0x80; back++)
            length--;
    if (length)
        memcpy(at, text, length);
    at[length] = '\0';
    return at + length + 1;
}

/*
 * The monitor's CPU has read these cache lines. Regaining one for writing can take longer than
 * recording a span, and stalls the next clock read, so many lines are fetched at once.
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

void ring_request_drain(void)
{
    uint64_t *is_requested = &writer->ring->nudged;

    /* After a failure the next record tries again. */
    if (!__atomic_exchange_n(is_requested, 1, __ATOMIC_RELAXED) && rpc_request_drain())
        store_release(is_requested, 0);
}
