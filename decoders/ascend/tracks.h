/* Holds tracks by their ids and batch, and forgets the oldest when it is full. */
#pragma once

#include "decoders/ascend/call_history.h"

struct task_key {
    uint32_t device_id, stream_id, task_id;
};

/* All zeros is empty. */
struct tracks {
    struct table pages;
};

struct watched_track *tracks_find(const struct tracks *tracks, const struct task_key *key,
                                  uint32_t batch);
/* The track that has these ids, or room for it. NULL when out of memory. */
struct watched_track *tracks_get(struct tracks *tracks, const struct task_key *key, uint32_t batch);
void tracks_remove(struct tracks *tracks, const struct task_key *key, struct watched_track *track);
void tracks_free(struct tracks *tracks);
