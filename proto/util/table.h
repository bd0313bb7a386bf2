/* A hash table: uthash behind functions, so that running out of memory does not exit. */
#pragma once

#include "proto/util/table_hash.h"

#define HASH_NONFATAL_OOM 1
#define HASH_FUNCTION(key, size, hash) ((hash) = table_hash(key, size))
#define HASH_KEYCMP(a, b, size) table_keys_differ(a, b, size)
#include <stddef.h>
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

/* Visits each element as `struct type *name`. The body may remove that one. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define TABLE_EACH(type, name, table)                                                              \
    for (struct type *name = table_oldest(table), *name##_next = table_next(name); name;           \
         name = name##_next, name##_next = table_next(name))
/* NOLINTEND(bugprone-macro-parentheses) */
