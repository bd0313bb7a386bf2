/* Orders records by start time. Ties go to a step, then the longer record, then a finished one. */
#pragma once

#include "proto/codec/chunk.h"

struct record_key {
    struct record_head head;
    bool is_step;
};

static inline int record_key_order(const struct record_key *left, const struct record_key *right)
{
    const struct record_head *a = &left->head, *b = &right->head;

    if (a->start_ns != b->start_ns)
        return a->start_ns < b->start_ns ? -1 : 1;
    if (left->is_step != right->is_step)
        return ORDER(right->is_step, left->is_step);
    return a->end_ns == b->end_ns ? ORDER(a->unfinished, b->unfinished)
                                  : ORDER(b->end_ns, a->end_ns);
}

/* Stable. `spare` is scratch space. False when out of memory. */
bool record_keys_sort(struct record_key *keys, size_t count, struct buffer *spare);
