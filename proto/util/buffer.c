/* Implements the growable buffer and the arena allocator. */
#include "proto/util/buffer.h"

#include "proto/util/base.h"
#include "proto/util/text.h"

#include <string.h>

void *buffer_grow(struct buffer *buffer, size_t size)
{
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        size_t capacity = MAX(MAX(buffer->size + size, buffer->capacity * 2), 64);
        void *data = realloc(buffer->data, capacity);

        if (!data)
            return NULL;
        buffer->data = data;
        buffer->capacity = capacity;
    }
    buffer->size += size;
    return (char *)buffer->data + buffer->size - size;
}

bool buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    void *space = buffer_grow(buffer, size);

    if (space && size)
        memcpy(space, data, size);
    return space != NULL;
}

void buffer_drop_front(struct buffer *buffer, size_t size)
{
    buffer->size -= size;
    if (size && buffer->size)
        memmove(buffer->data, (char *)buffer->data + size, buffer->size);
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

struct arena_block {
    struct arena_block *next;
    size_t used, size;
    _Alignas(8) char bytes[];
};

void *arena_alloc(struct arena *arena, size_t size)
{
    struct arena_block *block = arena->blocks;

    if (size > arena->limit)
        return NULL;
    size = roundup(size, 8);
    if (!block || size > block->size - block->used) {
        size_t block_size = MAX(size, 32 * KIB);

        if (arena->total + block_size > arena->limit)
            return NULL;
        block = malloc(sizeof(*block) + block_size);
        if (!block)
            return NULL;
        *block = (struct arena_block){.next = arena->blocks, .size = block_size};
        arena->blocks = block;
        arena->total += block_size;
    }
    block->used += size;
    return block->bytes + block->used - size;
}

static void *allocate(void *arena, size_t size)
{
    return arena_alloc(arena, size);
}

static void free_nothing(void *arena, void *pointer)
{
}

void arena_init(struct arena *arena, size_t limit)
{
    *arena = (struct arena){.allocator = {allocate, free_nothing, arena}, .limit = limit};
}

void arena_release(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *next = arena->blocks->next;

        free(arena->blocks);
        arena->blocks = next;
    }
    arena->total = 0;
}

void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                   size_t size)
{
    return protobuf_c_message_unpack(type, &arena->allocator, size, data);
}

char *arena_text(struct arena *arena, const char *text)
{
    size_t size = TEXT_REPAIRED_SIZE(strlen(text));
    char *copy = arena_alloc(arena, size);

    return copy ? text_repair(copy, size, text) : (char *)"";
}
