/* The order in which a stream gives records. */
#pragma once

#include "plugin/analysis/catalog.h"

struct slot {
    struct record_head head;
    bool is_step;
};

static inline int slot_order(const struct slot *left, const struct slot *right)
{
    const struct record_head *a = &left->head, *b = &right->head;

    if (a->start_ns != b->start_ns)
        return a->start_ns < b->start_ns ? -1 : 1;
    if (left->is_step != right->is_step)
        return ORDER(right->is_step, left->is_step);
    return a->end_ns == b->end_ns ? ORDER(a->unfinished, b->unfinished)
                                  : ORDER(b->end_ns, a->end_ns);
}

/* Keeps equal ones as they are. False when out of memory. */
bool slots_sort(struct slot *slots, size_t count, struct buffer *spare);
