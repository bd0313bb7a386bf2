/* Sums, by process, the time for which others held the CPU that a thread was waiting for. */
#pragma once

#include "proto/record/activity.h"

#define COMM_BYTES 16

struct holder_share {
    uint64_t held_ns;
    uint32_t pid;
    char comm[COMM_BYTES];
};

/* Keeps at most `capacity` shares. When full, a larger new share replaces the smallest. */
void holders_add(struct holder_share *shares, uint32_t *count, uint32_t capacity, uint32_t pid,
                 const char *comm, uint64_t held_ns);
/* Sorts the shares, largest first, and points the record at them through `list`, without a copy. */
void holders_attach(struct holder_share *shares, uint32_t count, struct rankscope_holder *list,
                    activity_t *activity);
