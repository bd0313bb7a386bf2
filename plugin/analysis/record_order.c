/* A bottom-up merge sort. Records arrive nearly in order, from which qsort() gains nothing. */
#include "plugin/analysis/record_order.h"

#include <string.h>

#define BLOCK 16

static void insertion_sort(struct record_key *keys, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        const struct record_key key = keys[i];
        size_t at = i;

        for (; at && record_key_order(&key, &keys[at - 1]) < 0; at--)
            keys[at] = keys[at - 1];
        keys[at] = key;
    }
}

static void merge(struct record_key *out, const struct record_key *right,
                  const struct record_key *end, struct record_key *spare)
{
    if (record_key_order(right - 1, right) <= 0)
        return;
    while (record_key_order(out, right) <= 0)
        out++;
    const struct record_key *left = spare;
    const struct record_key *left_end = mempcpy(spare, out, (size_t)(right - out) * sizeof(*out));
    while (left < left_end)
        *out++ = right < end && record_key_order(right, left) < 0 ? *right++ : *left++;
}

bool record_keys_sort(struct record_key *keys, size_t count, struct buffer *spare)
{
    spare->size = 0;
    if (!buffer_grow(spare, count * sizeof(*keys)))
        return false;
    for (size_t at = 0; at < count; at += BLOCK)
        insertion_sort(keys + at, MIN(BLOCK, count - at));
    for (size_t width = BLOCK; width < count; width *= 2)
        for (size_t at = 0; at + width < count; at += 2 * width)
            merge(keys + at, keys + at + width, keys + MIN(at + 2 * width, count), spare->data);
    return true;
}
