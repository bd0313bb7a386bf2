/*
 * A list of ranks, in its own order, as runs with a stride. A regular group of any size takes a few
 * bytes. Each run is three varints: its first rank less the rank before, its length, and its
 * stride. The two differences are in ZigZag encoding. The agent's ring has this format too.
 */
#pragma once

#include "proto/record/activity.h"

/* Returns the size of what it wrote, or -E2BIG if that would be more than `room`. */
ssize_t rank_runs_encode(const uint32_t *ranks, size_t count, uint8_t *out, size_t room);
/* Returns whether the bytes, which are not trusted, are exactly `count` ranks. */
bool rank_runs_decode(const uint8_t *bytes, size_t size, uint32_t *ranks, size_t count);
