/* A cache of blocks, since each read of another process is a system call. */
#include "decoders/python/memory.h"

#include <string.h>

void memory_begin(struct memory *memory, unsigned max_reads)
{
    memory->has_failed = false;
    memory->reads_left = max_reads;
    memory->block_count = 0;
}

static const uint8_t *get_block(struct memory *memory, uint64_t address)
{
    size_t place = memory->block_count % MEMORY_BLOCKS;

    if (memory->has_failed)
        return NULL;
    for (size_t i = 0; i < MIN(memory->block_count, MEMORY_BLOCKS); i++)
        if (memory->addresses[i] == address)
            return memory->blocks[i];
    memory->has_failed =
        !address || !memory->reads_left ||
        !memory->read(memory->context, address, memory->blocks[place], MEMORY_BLOCK_BYTES);
    if (memory->has_failed)
        return NULL;
    memory->reads_left--;
    memory->block_count++;
    memory->addresses[place] = address;
    return memory->blocks[place];
}

void memory_copy(struct memory *memory, uint64_t address, void *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t offset = (address + done) % MEMORY_BLOCK_BYTES;
        size_t length = MIN(size - done, MEMORY_BLOCK_BYTES - offset);
        const uint8_t *block = get_block(memory, address + done - offset);

        if (!block) {
            memset(out, 0, size);
            return;
        }
        memcpy((char *)out + done, block + offset, length);
        done += length;
    }
}

uint8_t memory_u8(struct memory *memory, uint64_t address)
{
    uint8_t value = 0;

    memory_copy(memory, address, &value, sizeof(value));
    return value;
}

uint32_t memory_u32(struct memory *memory, uint64_t address)
{
    uint32_t value = 0;

    memory_copy(memory, address, &value, sizeof(value));
    return value;
}

uint64_t memory_u64(struct memory *memory, uint64_t address)
{
    uint64_t value = 0;

    memory_copy(memory, address, &value, sizeof(value));
    return value;
}

void memory_text(struct memory *memory, uint64_t address, char *out, size_t size)
{
    size_t used = 0;

    while (used + 1 < size && (out[used] = (char)memory_u8(memory, address + used)))
        used++;
    out[used] = '\0';
}
