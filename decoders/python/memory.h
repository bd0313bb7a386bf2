/* Reads another process's memory through a callback, and keeps the latest blocks. */
#pragma once

#include "proto/util/base.h"

/* Divides the page size, so a block is mapped either whole or not at all. */
#define MEMORY_BLOCK_BYTES 2048
#define MEMORY_BLOCKS 16

/* Set the first two members, and call memory_begin(). */
struct memory {
    /* Returns whether all of it could be read. */
    bool (*read)(void *context, uint64_t address, void *out, size_t size);
    void *context;

    bool has_failed; /* a read since memory_begin() has failed, and gave zeros */
    unsigned reads_left;
    size_t block_count;
    uint64_t addresses[MEMORY_BLOCKS];
    uint8_t blocks[MEMORY_BLOCKS][MEMORY_BLOCK_BYTES];
};

/* Forgets the blocks and any failure. Past `max_reads` calls of `read`, all reads fail. */
void memory_begin(struct memory *memory, unsigned max_reads);
void memory_copy(struct memory *memory, uint64_t address, void *out, size_t size);
uint8_t memory_u8(struct memory *memory, uint64_t address);
uint32_t memory_u32(struct memory *memory, uint64_t address);
uint64_t memory_u64(struct memory *memory, uint64_t address);
/* Copies a C string, cut to fit. */
void memory_text(struct memory *memory, uint64_t address, char *out, size_t size);
