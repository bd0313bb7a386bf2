/* Reads an agent's ring. Records are copied out of shared memory before they are checked. */
#include "ipc/ring/reader.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* After this long, a record that is still unwritten must not hold up the records behind it. */
#define STUCK_NS (2 * SECOND_NS)

/* If the monitor is killed between these stores, the next one repairs `taken` from `moving`. */
static void move_tail(struct ring *ring, uint64_t tail, uint64_t records)
{
    uint64_t taken = ring->taken + records;

    if (records)
        ring->taken_until_ns = monotonic_ns();
    store_release(&ring->moving, tail / 8 << 32 | (uint32_t)taken);
    store_release(&ring->tail, tail);
    store_release(&ring->taken, taken);
}

static void finish_moving_tail(struct ring *ring)
{
    if (ring->moving >> 32 == (uint32_t)(ring->tail / 8))
        ring->taken += (uint32_t)(ring->moving - ring->taken);
}

int ring_reader_open(struct ring_reader *reader, int fd, error_text *error)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    bool is_sealed = seals >= 0 && (seals & F_SEAL_SHRINK);
    bool is_safe = is_sealed && !fstatfs(fd, &system) && system.f_type == TMPFS_MAGIC;
    struct stat status;

    /* A file that can shrink, or one on hugetlbfs, could kill the monitor with SIGBUS. */
    if (!is_safe || fstat(fd, &status))
        return fail(error, -EINVAL, "the ring is not a plain memfd sealed against shrinking");
    size_t size = (size_t)status.st_size, capacity = size - sizeof(struct ring);
    if (capacity < RING_MIN_BYTES || capacity > RING_MAX_BYTES || !powerof2(capacity))
        return fail(error, -EINVAL,
                    "the ring has %zu bytes, not a header and a power of two from 64 KiB to 64 MiB",
                    size);
    struct ring *ring = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (ring == MAP_FAILED)
        return fail_errno(error, "cannot map the ring");
    if (ring->magic != RING_MAGIC) {
        munmap(ring, size);
        return fail(error, -EINVAL, "the ring has an unknown layout; upgrade the monitor");
    }
    madvise(ring, size, MADV_DONTFORK);
    finish_moving_tail(ring);
    *reader = (struct ring_reader){
        .ring = ring,
        .capacity = capacity,
        .inode = status.st_ino,
        .tail = load_acquire(&ring->tail) & ~UINT64_C(7),
        .lost_reported = load_acquire(&ring->lost_reported),
        .lost_at_source_reported = load_acquire(&ring->lost_at_source_reported),
        .replay_log_seen = load_acquire(&ring->kept_taken),
    };
    return 0;
}

void ring_reader_close(struct ring_reader *reader)
{
    if (reader->ring)
        munmap(reader->ring, sizeof(struct ring) + reader->capacity);
    reader->ring = NULL;
    buffer_free(&reader->open);
}

/* Copies an open slot, as a seqlock reader. Fails if a writer is filling or releasing the slot. */
static int copy_slot(struct ring_reader *reader, size_t index)
{
    const struct ring_slot *slot = &reader->ring->slots[index];
    uint32_t serial = load_acquire(&slot->published);

    if (!serial)
        return load_acquire(&slot->uses) % 2 ? -EAGAIN : 0;
    struct ring_slot *copy = buffer_grow(&reader->open, sizeof(*copy));
    if (!copy)
        return -ENOMEM;
    *copy = *slot;
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (load_acquire(&slot->published) != serial) {
        reader->open.size -= sizeof(*copy);
        return -EAGAIN;
    }
    copy->span.slot = (uint16_t)index;
    copy->span.serial = serial;
    copy->span.size = MIN(copy->span.size, sizeof(copy->span) + sizeof(copy->rest) - 1);
    copy->rest[sizeof(copy->rest) - 1] = '\0';
    return 0;
}

/* Call before reading records: a span that is no longer in its slot is then in the ring. */
static void copy_open_spans(struct ring_reader *reader, struct ring_drain *drain)
{
    reader->open.size = 0;
    for (size_t word = 0; word < COUNT_OF(reader->ring->touched); word++)
        for (uint64_t bits = load_acquire(&reader->ring->touched[word]); bits; bits &= bits - 1)
            drain->half_written |=
                copy_slot(reader, word * 64 + (size_t)__builtin_ctzll(bits)) != 0;
}

struct ring_span *ring_reader_next_open(const struct ring_reader *reader, size_t *index)
{
    struct ring_slot *slots = reader->open.data;

    while (*index < BUFFER_COUNT(&reader->open, struct ring_slot)) {
        struct ring_span *span = &slots[(*index)++].span;
        uint32_t ended = reader->ended[span->slot];

        if (span->type && (!ended || (int32_t)(span->serial - ended) > 0))
            return span;
    }
    return NULL;
}

/* The size of the payload of the record at `position`, or 0 if no whole record is there. */
static size_t payload_at(const struct ring_reader *reader, uint64_t position, uint64_t head)
{
    uint64_t stamp =
        load_acquire((const uint64_t *)(reader->ring->data + (position & (reader->capacity - 1))));
    size_t size = stamp & 0xffff;

    if (stamp != ring_stamp(position, size) || size > RING_MAX_PAYLOAD ||
        ring_record_size(size) > head - position)
        return 0;
    return size;
}

static void take_record(struct ring_reader *reader, struct ring_drain *drain, size_t size)
{
    union {
        struct ring_span span;
        uint8_t bytes[RING_MAX_PAYLOAD + 1];
    } copy;
    size_t at = (reader->tail + RING_STAMP_BYTES) & (reader->capacity - 1);
    size_t first = MIN(size, reader->capacity - at);

    memcpy(copy.bytes, reader->ring->data + at, first);
    if (first < size)
        memcpy(copy.bytes + first, reader->ring->data, size - first);
    copy.bytes[size] = '\0';
    if (size >= sizeof(copy.span) && copy.span.slot < RING_SLOTS)
        if (copy.span.type <= RING_COLLECTIVE || copy.span.type == RING_ASYNC_COLLECTIVE)
            reader->ended[copy.span.slot] = copy.span.serial;
    if (size < sizeof(uint16_t) || !drain->on_record(drain->context, &copy, size))
        drain->damaged++;
}

/* Steps over a record that will never be finished. Fails if it is too early to be sure. */
static int skip_hole(struct ring_reader *reader, const struct ring_drain *drain, uint64_t head)
{
    int64_t now_ns = monotonic_ns();
    uint64_t next = reader->tail + 8;

    if (!reader->stuck_since_ns)
        reader->stuck_since_ns = now_ns;
    if (!drain->writer_is_gone && now_ns - reader->stuck_since_ns < STUCK_NS)
        return -EAGAIN;
    while (next != head && !payload_at(reader, next, head))
        next += 8;
    /* No later record is held up and the writer may only be paused, so keep waiting. */
    if (next == head && !drain->writer_is_gone && head - reader->tail <= RING_MAX_PAYLOAD + 8)
        return -EAGAIN;
    reader->tail = next;
    return 0;
}

/* If the entry at `at` is still being written, it is added to `unready`. */
static void take_log_entry(struct ring_reader *reader, struct ring_drain *drain, size_t at)
{
    const struct kept_entry *entry = (const struct kept_entry *)(reader->ring->kept.data + at);
    struct {
        struct kept_entry head;
        uint8_t bytes[RING_MAX_GROUP_BYTES + 1];
    } copy;

    if (!load_acquire(&entry->channel)) {
        if (drain->writer_is_gone || reader->unready_count == MAX_UNREADY_ENTRIES)
            drain->damaged++;
        else
            reader->unready[reader->unready_count++] = (uint32_t)at;
        return;
    }
    copy.head = *entry;
    size_t max_size =
        copy.head.channel == RING_GROUP_CHANNEL ? RING_MAX_GROUP_BYTES : RING_LINE_BYTES;
    if (copy.head.size > max_size || at + replay_entry_size(copy.head.size) > REPLAY_LOG_BYTES) {
        drain->damaged++;
        return;
    }
    memcpy(copy.bytes, entry + 1, copy.head.size);
    copy.bytes[copy.head.size] = '\0';
    if (!drain->on_log_entry(drain->context, &copy.head, at < reader->replay_log_seen))
        drain->damaged++;
}

/* Takes the log's entries that precede the ring's record at `position`. */
static void take_log_until(struct ring_reader *reader, struct ring_drain *drain, uint64_t position)
{
    const struct ring_kept *log = &reader->ring->kept;
    uint64_t end = load_acquire(&log->end);
    size_t retries = reader->unready_count;

    reader->unready_count = 0;
    for (size_t i = 0; i < retries; i++)
        take_log_entry(reader, drain, reader->unready[i]);
    while (reader->replay_log_next + sizeof(struct kept_entry) <= MIN(end, REPLAY_LOG_BYTES)) {
        const struct kept_entry *entry =
            (const struct kept_entry *)(log->data + reader->replay_log_next);
        size_t size = load_acquire(&entry->size);

        if (!size || (load_acquire(&entry->channel) && entry->position > position))
            return;
        take_log_entry(reader, drain, reader->replay_log_next);
        reader->replay_log_next += replay_entry_size(size);
    }
}

void ring_reader_repeat_groups(struct ring_reader *reader, struct ring_drain *drain)
{
    size_t end = MIN(reader->replay_log_next, REPLAY_LOG_BYTES);

    for (size_t at = 0; at + sizeof(struct kept_entry) <= end;) {
        const struct kept_entry *entry = (const struct kept_entry *)(reader->ring->kept.data + at);

        if (load_acquire(&entry->channel) == RING_GROUP_CHANNEL)
            take_log_entry(reader, drain, at);
        at += replay_entry_size(load_acquire(&entry->size));
    }
}

/* Returns the rise of `counter` since `*ours`, and saves its value in `*ours` and `*shared`. */
static uint64_t take_count(const uint64_t *counter, uint64_t *ours, uint64_t *shared)
{
    uint64_t count = load_acquire(counter), rise = count > *ours ? count - *ours : 0;

    *ours = count;
    store_release(shared, count);
    return rise;
}

void ring_reader_drain(struct ring_reader *reader, struct ring_drain *drain)
{
    struct ring *ring = reader->ring;
    uint64_t taken = 0;

    copy_open_spans(reader, drain);
    uint64_t head = load_acquire(&ring->head) & ~UINT64_C(7);
    if (head - reader->tail > reader->capacity) {
        drain->damaged++;
        reader->tail = head;
    }
    while (reader->tail != head) {
        size_t size = payload_at(reader, reader->tail, head);

        if (size) {
            if (reader->unready_count || reader->replay_log_next < load_acquire(&ring->kept.end))
                take_log_until(reader, drain, reader->tail);
            take_record(reader, drain, size);
            reader->tail += ring_record_size(size);
            reader->stuck_since_ns = 0;
            if (++taken % 1024 == 0)
                move_tail(ring, reader->tail, 1024);
        } else if (!skip_hole(reader, drain, head)) {
            drain->damaged++;
        } else {
            drain->half_written = true;
            break;
        }
    }
    take_log_until(reader, drain, reader->tail);
    if (reader->replay_log_next > reader->replay_log_seen)
        store_release(&ring->kept_taken, reader->replay_log_next);
    drain->lost = take_count(&ring->lost, &reader->lost_reported, &ring->lost_reported);
    drain->lost_at_source = take_count(&ring->lost_at_source, &reader->lost_at_source_reported,
                                       &ring->lost_at_source_reported);
    move_tail(ring, reader->tail, taken % 1024);
    store_release(&ring->nudged, 0);
}
