/* The writing end of the ring. A full ring refuses new records and counts them as lost. */
#pragma once

#include "ipc/agent/common.h"
#include "ipc/agent/owned_fd.h"
#include "ipc/ring/ring.h"

#include <rankscope/agent.h>

#define RING_PREFETCH_BYTES (2 * KIB)

/* What hot paths read inline, without the agent's lock. Only writer.c and this header write it. */
extern HIDDEN struct ring_writer {
    struct ring *ring;   /* NULL until the agent has started */
    uint64_t mask;       /* the ring's capacity - 1 */
    uint32_t generation; /* changes at a fork, to detect inherited spans and cached tids */
    bool is_recording;
    uint64_t unrecorded;       /* records lost while the ring was not shared; atomic */
    pthread_mutex_t step_lock; /* guards the step's slot */
} * writer;

/*
 * The functions down to ring_memfd() need the agent's lock. A new ring has step 0 open. If it
 * cannot be shared, it is private memory: steps are still numbered, but records are counted as
 * lost.
 */
int ring_create(size_t capacity, struct ring **ring, error_text *error);
void ring_publish(struct ring *ring);
void ring_set_recording(bool is_wanted);
/* Tries again to share a private ring. Returns -EALREADY if it was shared before. */
int ring_share(void);
/* 0 if the ring is shared, or why it is not. */
int ring_share_result(error_text *error);
const struct owned_fd *ring_memfd(void);

/* Moves the start of step 0 to now, unless another thread has stepped meanwhile. */
void ring_restart_first_step(void);
/* Discards the open step at a normal exit, since the time after the last step is not a step. */
void ring_abandon_step(void);
void ring_prefault(void);
void ring_write(uint64_t position, size_t offset, const void *data, size_t size);
/* Writes a whole record. If the ring is full, `records` are counted as lost. */
void ring_put(const void *payload, size_t size, uint64_t records);
void ring_put_clock(struct ring_clock clock);
/* Appends to a replay log, without a lock. Returns -ENOSPC if the entry would end past `limit`. */
int ring_log_append(struct ring_kept *log, size_t limit, struct kept_entry head, const void *data);
/* Copies `text` or "", cut between UTF-8 characters to fit. Returns the address after its NUL. */
char *ring_put_text(char *at, const char *text, size_t room);
void ring_request_drain(void);
/* Prefetches the block of RING_PREFETCH_BYTES after the one that `position` lies in. */
void ring_prefetch(uint64_t position);

static inline bool ring_is_published(void)
{
    return writer && load_acquire(&writer->ring);
}

static inline bool ring_accepts_record(void)
{
    if (load_acquire(&writer->is_recording))
        return true;
    if (rankscope_enabled())
        __atomic_fetch_add(&writer->unrecorded, 1, __ATOMIC_RELAXED);
    return false;
}

static inline void ring_count_lost(uint64_t records)
{
    __atomic_fetch_add(&writer->ring->lost, records, __ATOMIC_RELAXED);
}

static inline uint64_t *ring_word(uint64_t position)
{
    return (uint64_t *)(writer->ring->data + (position & writer->mask & ~UINT64_C(7)));
}

/* Returns -ENOBUFS if the ring is full, and then `records` are counted as lost. */
static inline int ring_reserve(size_t payload_size, uint64_t records, uint64_t *position)
{
    struct ring *ring = writer->ring;
    size_t size = ring_record_size(payload_size);
    uint64_t head;

    do {
        uint64_t tail = load_acquire(&ring->tail);

        head = load_acquire(&ring->head);
        if (head + size - tail > writer->mask + 1) {
            ring_count_lost(records);
            /* The last drain may have stopped at a record that was half written. */
            if (!load_acquire(&ring->nudged))
                ring_request_drain();
            return -ENOBUFS;
        }
    } while (!__atomic_compare_exchange_n(&ring->head, &head, head + size, true, __ATOMIC_ACQ_REL,
                                          __ATOMIC_RELAXED));
    if ((head ^ (head + size)) >= RING_PREFETCH_BYTES)
        ring_prefetch(head + size);
    *position = head;
    return 0;
}

/* Writes a whole payload inline, to save a call of memcpy. `size` must be at least 16. */
static inline void ring_write_short(uint64_t position, const char *data, size_t size)
{
    size_t at = (position + RING_STAMP_BYTES) & writer->mask;
    uint8_t *to = writer->ring->data + at;

    if (at + size > writer->mask) {
        ring_write(position, 0, data, size);
        return;
    }
    for (size_t done = 0; done + 16 < size; done += 16)
        memcpy(to + done, data + done, 16);
    memcpy(to + size - 16, data + size - 16, 16);
}

static inline void ring_commit(uint64_t position, size_t payload_size)
{
    struct ring *ring = writer->ring;

    store_release(ring_word(position), ring_stamp(position, payload_size));
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer cannot see that the monitor orders this write before the space's reuse. */
    __atomic_fetch_add(&ring->head, 0, __ATOMIC_RELEASE);
#endif
    /* Ask for a drain at 1/8 full: a burst could fill the ring before the monitor's timer. */
    if ((int64_t)(position - load_acquire(&ring->tail)) > (int64_t)writer->mask / 8 &&
        !load_acquire(&ring->nudged))
        ring_request_drain();
}
