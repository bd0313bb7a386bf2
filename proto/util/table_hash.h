/* Hashes and compares keys. Inline, so that the loops unroll for a key of fixed size. */
#pragma once

#include "proto/util/base.h"

#include <string.h>

/* Random for each process, against hash flooding: keys come from files and trainers. */
extern __attribute__((visibility("hidden"))) uint64_t table_secret[2];

static inline uint64_t table_mix(uint64_t a, uint64_t b)
{
    unsigned __int128 product = (unsigned __int128)a * b;

    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Most keys were just written field by field, and a wider load would stall store forwarding. */
static inline uint32_t table_key_word(const void *key, size_t offset)
{
    uint32_t word;

    memcpy(&word, (const char *)key + offset, sizeof(word));
    return word;
}

static ALWAYS_INLINE unsigned table_hash(const void *key, size_t size)
{
    uint64_t hash = table_secret[0] ^ size, rest = 0;
    size_t at = 0;

#pragma GCC unroll 4
    for (; at + 8 <= size; at += 8)
        hash = table_mix(hash ^ table_key_word(key, at),
                         table_secret[1] ^ table_key_word(key, at + 4));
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
