/* Adds and removes the elements of a hash table. An element and its key are one allocation. */
#include "proto/util/table.h"

#include <sys/random.h>

uint64_t table_seed[2] = {0x243f6a8885a308d3, 0x13198a2e03707345};

__attribute__((constructor)) static void choose_seed(void)
{
    if (getrandom(table_seed, sizeof(table_seed), GRND_NONBLOCK) < 0)
        table_seed[0] ^= (uintptr_t)table_seed;
}

void *table_find_any(const struct table *table, const void *key, size_t key_size)
{
    return table_find_inline(table, key, key_size);
}

void *table_add(struct table *table, const void *key, size_t key_size, size_t size)
{
    /* Not calloc(), which bypasses glibc's per-thread cache. */
    struct entry *entry = malloc(size + key_size + 1);

    if (!entry)
        return NULL;
    memset(entry, 0, size);
    char *own_key = memcpy((char *)entry + size, key, key_size);
    own_key[key_size] = '\0';
    HASH_ADD_KEYPTR(hh, table->head, own_key, key_size, entry);
    if (!entry->hh.tbl) {
        free(entry);
        return NULL;
    }

    /* Keep the load factor under 1/2. uthash would allow chains of ten, at a cache miss a link. */
    UT_hash_table *buckets = entry->hh.tbl;
    int out_of_memory = 0;
    if (buckets->num_items > buckets->num_buckets / 2 && buckets->num_buckets < 1U << 30)
        HASH_EXPAND_BUCKETS(hh, buckets, out_of_memory);
    (void)out_of_memory; /* the chains are then just longer */
    return entry;
}

void *table_get(struct table *table, const void *key, size_t key_size, size_t size, size_t limit)
{
    void *element = table_find(table, key, key_size);

    if (!element && table_count(table) < limit)
        element = table_add(table, key, key_size, size);
    return element;
}

void table_remove(struct table *table, void *element)
{
    struct entry *entry = element;

    HASH_DELETE(hh, table->head, entry);
    free(entry);
}

void table_clear(struct table *table)
{
    void *element = table->head;

    HASH_CLEAR(hh, table->head);
    while (element) {
        void *next = table_next(element);

        free(element);
        element = next;
    }
}
