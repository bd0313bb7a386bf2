/* The columns that `standstills` has beyond those of `steps`. */
#pragma once

#include "plugin/clickhouse/codec.h"
#include "plugin/verdict/steps/rank_steps.h"

/* The columns for people have a rank's latest communicators. The message has all. */
#define MAX_LISTED_COMMUNICATORS 32

struct flat_standstill {
    char name[32];
    int64_t began_ns, saved_ns, exit_ns;
    uint32_t status, signal;
    uint8_t oom_killed;
    struct running_kernel kernel;
    size_t count; /* of `groups` */
    struct flat_communicator {
        char comm_name[256];
        uint64_t last_seq;
        struct operation current;
        uint8_t flags;
    } groups[MAX_LISTED_COMMUNICATORS];
    struct view message; /* the whole final state; empty in the rows of schema 1 */
};

void standstill_describe(struct codec *codec, struct flat_standstill *state);
/* The state borrows from `message`, which starts empty. False when out of memory. */
bool standstill_flatten(struct flat_standstill *state, const struct rank_steps *rank,
                        struct buffer *message);
/*
 * Give the rank its final state: all of it, or for a row with no message, all but its `tail`. False
 * if the row makes no sense, or when out of memory.
 */
bool standstill_restore_message(struct rank_steps *rank, const struct flat_standstill *state);
bool standstill_restore_columns(struct rank_steps *rank, const struct flat_standstill *state);
