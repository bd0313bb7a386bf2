/* A block of the store: each record as varints of what has changed, and each text once. */
#pragma once

#include "plugin/core/store.h"

#define BLOCK_BYTES (32 * KIB)
#define TEXT_CACHE_SIZE 256

struct block {
    struct block *next;
    uint64_t first;  /* the number of its first record */
    uint64_t weight; /* the total of its records' weights; see weight_of() in store.c */
    uint32_t count, used;
    int64_t min_at_ns, max_at_ns;
    uint8_t bytes[BLOCK_BYTES - 48];
};

/* The encoder's state for the block that is being filled. */
struct block_writer {
    struct block_place place;
    uint16_t texts[TEXT_CACHE_SIZE];      /* by hash: where a text was last written */
    uint16_t successors[TEXT_CACHE_SIZE]; /* by a text's offset: that of the next text */
};

/* Returns whether the record fit. After a failure, a block that has records takes no more. */
bool block_append(struct block *block, struct block_writer *writer, const activity_t *activity,
                  int64_t at_ns, bool has_detail);
/* Reads the record at `place`, and moves `place` on. A Group's ranks are left in `rank_runs`. */
void block_read(const struct block *block, struct block_place *place, struct stored *out);
