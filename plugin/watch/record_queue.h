/* Holds a trainer's records, packed, until they can be given in order of start time. */
#pragma once

#include "plugin/analysis/record_order.h"

/* All zeros is an empty queue. */
struct record_queue {
    struct buffer keys; /* of struct record_key */
    struct buffer bytes;
};

/* Copies the record, with its times moved by `shift_ns`. False when out of memory. */
bool record_queue_add(struct record_queue *queue, const activity_t *record, int64_t shift_ns);
/* Sorts the first `count` records. False when out of memory. */
bool record_queue_sort(struct record_queue *queue, size_t count);
/* Its texts and lists are valid until the queue changes. */
void record_queue_get(const struct record_queue *queue, const struct record_key *key,
                      activity_t *record, struct rankscope_holder holders[MAX_HOLDERS]);
/* The rest stay in their order, or return to the order in which they were added. */
void record_queue_drop_front(struct record_queue *queue, size_t count);
void record_queue_free(struct record_queue *queue);

static inline size_t record_queue_count(const struct record_queue *queue)
{
    return BUFFER_COUNT(&queue->keys, struct record_key);
}

static inline size_t record_queue_bytes(const struct record_queue *queue)
{
    return queue->keys.size + queue->bytes.size;
}
