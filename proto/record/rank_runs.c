/* Encodes and decodes lists of ranks. All arithmetic is modulo 2^32. */
#include "proto/record/rank_runs.h"

#include "proto/codec/wire.h"

#include <string.h>

static uint32_t zigzag(uint32_t value)
{
    return value << 1 ^ -(value >> 31);
}

static uint32_t unzigzag(uint64_t value)
{
    return (uint32_t)(value >> 1 ^ -(value & 1));
}

ssize_t rank_runs_encode(const uint32_t *ranks, size_t count, uint8_t *out, size_t room)
{
    size_t size = 0;

    for (size_t first = 0, end; first < count; first = end) {
        uint32_t stride = first + 1 < count ? ranks[first + 1] - ranks[first] : 0;
        uint8_t run[3 * VARINT_MAX_BYTES];

        end = first + 1;
        while (end < count && ranks[end] - ranks[end - 1] == stride)
            end++;
        uint8_t *at = varint_put(run, zigzag(ranks[first] - (first ? ranks[first - 1] : 0)));
        at = varint_put(varint_put(at, end - first), zigzag(stride));
        size_t run_size = (size_t)(at - run);
        if (run_size > room - size)
            return -E2BIG;
        memcpy(out + size, run, run_size);
        size += run_size;
    }
    return (ssize_t)size;
}

bool rank_runs_decode(const uint8_t *bytes, size_t size, uint32_t *ranks, size_t count)
{
    const uint8_t *end = bytes + size;
    uint32_t rank = 0;

    while (bytes < end) {
        uint64_t jump, length, stride;

        bytes = varint_get(bytes, end, &jump);
        bytes = bytes ? varint_get(bytes, end, &length) : NULL;
        bytes = bytes ? varint_get(bytes, end, &stride) : NULL;
        if (!bytes || length > count)
            return false;
        for (uint64_t i = 0; i < length; i++) {
            rank += unzigzag(i ? stride : jump);
            *ranks++ = rank;
        }
        count -= length;
    }
    return !count;
}
