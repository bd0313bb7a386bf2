/* A hash table: uthash behind functions, so that running out of memory does not exit. */
#pragma once

#include "proto/util/base.h"

#include <string.h>

/* Random for each process, against hash flooding: keys come from files and trainers. */
extern __attribute__((visibility("hidden"))) uint64_t table_seed[2];

static inline uint64_t table_mix(uint64_t a, uint64_t b)
{
    unsigned __int128 product = (unsigned __int128)a * b;

    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Loads only 32 bits: most keys were just written, and a wider load stalls store forwarding. */
static inline uint32_t table_key_word(const void *key, size_t offset)
{
    uint32_t word;

    memcpy(&word, (const char *)key + offset, sizeof(word));
    return word;
}

/* table_hash() and table_keys_differ() are inline, so that they unroll for a key of fixed size. */
static ALWAYS_INLINE unsigned table_hash(const void *key, size_t size)
{
    uint64_t hash = table_seed[0] ^ size, rest = 0;
    size_t at = 0;

#pragma GCC unroll 4
    for (; at + 8 <= size; at += 8)
        hash =
            table_mix(hash ^ table_key_word(key, at), table_seed[1] ^ table_key_word(key, at + 4));
    if (at + 4 <= size) {
        rest = table_key_word(key, at);
        at += 4;
    }
    for (; at < size; at++)
        rest = rest << 8 | ((const uint8_t *)key)[at];
    return (unsigned)table_mix(hash ^ rest, 0x9e3779b97f4a7c15);
}

static ALWAYS_INLINE bool table_keys_differ(const void *a, const void *b, size_t size)
{
    size_t at = 0;

#pragma GCC unroll 8
    for (; at + 4 <= size; at += 4)
        if (table_key_word(a, at) != table_key_word(b, at))
            return true;
    return at < size && memcmp((const char *)a + at, (const char *)b + at, size - at) != 0;
}

#define HASH_NONFATAL_OOM 1
#define HASH_FUNCTION(key, size, hash) ((hash) = table_hash(key, size))
#define HASH_KEYCMP(a, b, size) table_keys_differ(a, b, size)
#include <uthash.h>

/* The first member of every element. */
struct entry {
    UT_hash_handle hh;
};

/* All zeros is an empty table. It owns its elements and keeps them in order of addition. */
struct table {
    struct entry *head;
};

/* table_find() inlines the lookup if the key's size is a constant, and calls this otherwise. */
void *table_find_any(const struct table *table, const void *key, size_t key_size);

static ALWAYS_INLINE void *table_find_inline(const struct table *table, const void *key,
                                             size_t key_size)
{
    struct entry *found;

    HASH_FIND(hh, table->head, key, key_size, found);
    return found;
}

static ALWAYS_INLINE void *table_find(const struct table *table, const void *key, size_t key_size)
{
    return __builtin_constant_p(key_size) ? table_find_inline(table, key, key_size)
                                          : table_find_any(table, key, key_size);
}

/* Adds a zeroed element of `size` bytes under a copy of the key. NULL when out of memory. */
void *table_add(struct table *table, const void *key, size_t key_size, size_t size);
/* Finds the element, or adds it if the table has fewer than `limit`. */
void *table_get(struct table *table, const void *key, size_t key_size, size_t size, size_t limit);
void table_remove(struct table *table, void *element);
void table_clear(struct table *table);

static inline size_t table_count(const struct table *table)
{
    return HASH_COUNT(table->head);
}

static inline void *table_oldest(const struct table *table)
{
    return table->head;
}

static inline void *table_next(const void *element)
{
    return element ? ((const struct entry *)element)->hh.next : NULL;
}

/* The element's key, followed by a NUL. */
static inline const void *table_key(const void *element)
{
    return ((const struct entry *)element)->hh.key;
}

/* Visits each element as `struct type *name`. The loop's body may remove the current element. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define TABLE_EACH(type, name, table)                                                              \
    for (struct type *name = table_oldest(table), *name##_next = table_next(name); name;           \
         name = name##_next, name##_next = table_next(name))
/* NOLINTEND(bugprone-macro-parentheses) */
