/* Adds up, by process, who held a CPU. */
#pragma once

#include "proto/record/activity.h"

#define COMM_BYTES 16

struct holder_share {
    uint64_t held_ns;
    uint32_t pid;
    char comm[COMM_BYTES];
};

/* Keeps at most `capacity` shares. When there are more, the smallest makes way for a larger. */
void holders_add(struct holder_share *shares, uint32_t *count, uint32_t capacity, uint32_t pid,
                 const char *comm, uint64_t held_ns);
/* Sorts the shares, largest first, and lends them to the record through `list`. */
void holders_lend(struct holder_share *shares, uint32_t count, struct rankscope_holder *list,
                  activity_t *activity);
