/* Keeps the host's tracks until the device reports their tasks, and matches each task to one. */
#pragma once

#include "decoders/ascend/batches.h"
#include "decoders/ascend/call_history.h"

struct task_key {
    uint32_t device_id, stream_id, task_id;
};

/* All zeros is empty. When full, it evicts the oldest tracks, whose tasks then get no name. */
struct track_matcher {
    struct call_history calls;
    struct table streams;
    struct table aging;      /* pages of tracks that each match one task */
    struct table unaging;    /* pages of graphs' tracks; a page's `batch` is a version */
    uint32_t graph_versions; /* the most unaging tracks (versions) that share their ids */
    struct v6_stream *v6_recent[RANKSCOPE_MAX_DEVICES];
    struct table v6_unaging;
};

/* `wide_id` is the 32-bit id that the task has if the chip is a v6 (chip 15 or 16). */
void track_matcher_add_track(struct track_matcher *matcher, const struct task_key *key,
                             uint32_t wide_id, const struct track *track);
/* Adds a flip that the host or the device reported. The key has the flip's own task id. */
void track_matcher_add_flip(struct track_matcher *matcher, const struct task_key *key,
                            uint16_t number, int64_t ns, bool on_device);
/* Copies the track of the task begun at `start_ns`, if any. `consume` removes an aging track. */
bool track_matcher_find(struct track_matcher *matcher, const struct task_key *key, int64_t start_ns,
                        bool consume, struct track *track);
/* A v6 log has no stream ids. If a track has `key`'s task id, sets `key` to that track's key. */
bool track_matcher_find_v6_key(const struct track_matcher *matcher, struct task_key *key);
void track_matcher_free(struct track_matcher *matcher);
