/* Facts of the Ascend runtime's interface that the agent and the test double share. */
#pragma once

#include "proto/util/base.h"

#define KIND_COMMAND 1
#define COMMAND_BYTES 5424

enum slot {
    SLOT_COMPACT = 4,
    SLOT_ADDITIONAL,
    SLOT_API = 9,
    SLOT_EVENT,
    SLOT_TYPE,
    SLOT_HASH,
    SLOT_USES_COUNTER,
    SLOT_DEVICE = 16,
    SLOT_COUNT,
};

/* The id by which the runtime's records refer to a text. */
static inline uint64_t name_hash(const char *text, size_t length)
{
    uint32_t high = 0, low = 0;

    if (!text || !length)
        return UINT64_MAX;
    /* Plain char, as in the runtime: bytes above 127 are negative on x86-64 and not on AArch64. */
    for (size_t i = 0; i < length; i++) {
        high = high * 29 + (uint32_t)(int)text[i];
        low = low * 131 + (uint32_t)(int)text[i];
    }
    return (uint64_t)high << 32 | low;
}
