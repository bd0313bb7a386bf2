/* The writing end of the ring. A full ring refuses new records and counts them. */
#pragma once

#include "ipc/agent/state.h"

#define RING_PREFETCH_BYTES (2 * KIB)

/*
 * Both are called with the lock held. A ring that cannot be shared is made of private memory, so
 * that steps are still numbered, and ring_share() tries again.
 */
int ring_create(size_t capacity, struct ring **ring, error_text *error);
void ring_share(void);
void ring_touch(void);
void ring_write(uint64_t position, size_t offset, const void *data, size_t size);
/* Copies a text or NULL, with a NUL, and returns its end. No cut falls inside a UTF-8 character. */
char *ring_put_text(char *at, const char *text, size_t room);
void ring_nudge(void);
/* Readies the stretch of RING_PREFETCH_BYTES after the one that `position` lies in. */
void ring_prefetch(uint64_t position);

static inline uint64_t *ring_word(uint64_t position)
{
    return (uint64_t *)(agent->ring->data + (position & agent->mask & ~UINT64_C(7)));
}

/* False if the ring is full, and then `records` are counted as lost. */
static inline bool ring_reserve(size_t payload_size, uint64_t records, uint64_t *position)
{
    struct ring *ring = agent->ring;
    size_t size = ring_record_size(payload_size);
    uint64_t head;

    do {
        uint64_t tail = load_acquire(&ring->tail);

        head = load_acquire(&ring->head);
        if (head + size - tail > agent->mask + 1) {
            __atomic_fetch_add(&ring->lost, records, __ATOMIC_RELAXED);
            /* The last drain may have stopped at a record that was half written. */
            if (!load_acquire(&ring->nudged))
                ring_nudge();
            return false;
        }
    } while (!__atomic_compare_exchange_n(&ring->head, &head, head + size, true, __ATOMIC_ACQ_REL,
                                          __ATOMIC_RELAXED));
    if ((head ^ (head + size)) >= RING_PREFETCH_BYTES)
        ring_prefetch(head + size);
    *position = head;
    return true;
}

/* A whole payload of 16 bytes or more, and too short to be worth a call of memcpy. */
static inline void ring_write_short(uint64_t position, const char *data, size_t size)
{
    size_t at = (position + RING_STAMP_BYTES) & agent->mask;
    uint8_t *to = agent->ring->data + at;

    if (at + size > agent->mask) {
        ring_write(position, 0, data, size);
        return;
    }
    for (size_t done = 0; done + 16 < size; done += 16)
        memcpy(to + done, data + done, 16);
    memcpy(to + size - 16, data + size - 16, 16);
}

static inline void ring_commit(uint64_t position, size_t payload_size)
{
    struct ring *ring = agent->ring;

    store_release(ring_word(position), ring_stamp(position, payload_size));
#ifdef __SANITIZE_THREAD__
    /* The monitor orders this before the next lap's writer, from a process that it cannot see. */
    __atomic_fetch_add(&ring->head, 0, __ATOMIC_RELEASE);
#endif
    /* The monitor reads on a timer, which a burst would outrun. */
    if ((int64_t)(position - load_acquire(&ring->tail)) > (int64_t)agent->mask / 8 &&
        !load_acquire(&ring->nudged))
        ring_nudge();
}
