/*
 * Maps the 32-bit task ids of v6 chips, whose log has no stream ids, to the keys of their tracks.
 */
#pragma once

#include "decoders/ascend/track_matcher.h"

#include <rankscope/device.h>

/* All zeros is empty. */
struct v6_streams {
    struct v6_stream *recent[RANKSCOPE_MAX_DEVICES];
    struct table unaging;
};

/* A track does not say which chip it is for, so every track is added. `key` is the track's. */
void v6_streams_add(struct v6_streams *streams, uint32_t wide_id, const struct task_key *key,
                    bool unaging);
/* Whether a track has this id; if so, its key. */
bool v6_streams_find(const struct v6_streams *streams, uint32_t device_id, uint32_t wide_id,
                     struct task_key *key);
void v6_streams_free(struct v6_streams *streams);
