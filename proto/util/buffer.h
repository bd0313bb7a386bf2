/* A growable byte buffer that also serves as an array, and an arena allocator for protobuf-c. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

/* All zeros is an empty buffer. */
struct buffer {
    void *data;
    size_t size, capacity;
};

/* Adds `size` bytes at the end and returns them, or NULL. Earlier pointers become invalid. */
void *buffer_grow(struct buffer *buffer, size_t size);
bool buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_drop_front(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

/* Binary search (lower bound) of an array that is sorted by a non-negative 64-bit member. */
static inline size_t buffer_count_below(const struct buffer *buffer, size_t item_size,
                                        size_t key_offset, uint64_t key)
{
    size_t low = 0, high = buffer->size / item_size;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (*(const uint64_t *)((const char *)buffer->data + middle * item_size + key_offset) < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

#define BUFFER_COUNT_BELOW(buffer, type, member, key)                                              \
    buffer_count_below(buffer, sizeof(type), offsetof(type, member), (uint64_t)(key))
#define BUFFER_COUNT(buffer, type) ((buffer)->size / sizeof(type))
/* The last element of an array, or NULL. */
#define BUFFER_LAST(buffer, type)                                                                  \
    ((buffer)->size ? (type *)((char *)(buffer)->data + (buffer)->size) - 1 : NULL)

/* qsort() must not be given the NULL of an empty buffer. */
static inline void buffer_sort(struct buffer *buffer, size_t item_size,
                               int (*compare)(const void *, const void *))
{
    if (buffer->size)
        qsort(buffer->data, buffer->size / item_size, item_size, compare);
}

/* Visits each element of an array as `type *name`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define BUFFER_EACH(type, name, buffer)                                                            \
    for (type *name = (buffer)->data;                                                              \
         (buffer)->size && name < (type *)(buffer)->data + BUFFER_COUNT(buffer, type); name++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Memory that is released all at once. Past `limit` bytes, allocation fails. */
struct arena {
    ProtobufCAllocator allocator;
    struct arena_block *blocks;
    size_t total, limit;
};

void arena_init(struct arena *arena, size_t limit);
void *arena_alloc(struct arena *arena, size_t size);
void arena_release(struct arena *arena);
/* NULL if the bytes are no such message, or if they unpack to more than the arena's limit. */
void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                   size_t size);
/* A copy of the text as valid UTF-8, fit for a protobuf string; "" when out of memory. */
char *arena_text(struct arena *arena, const char *text);
