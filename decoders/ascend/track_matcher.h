/* Keeps the host's tracks until the device reports their tasks, and matches each task to one. */
#pragma once

#include "decoders/ascend/batches.h"
#include "decoders/ascend/call_history.h"

struct task_key {
    uint32_t device_id, stream_id, task_id;
};

/* All zeros is empty. When it is full the oldest are evicted, and their tasks stay unnamed. */
struct track_matcher {
    struct call_history calls;
    struct table streams;
    struct table aging;      /* pages of tracks that each match one task */
    struct table unaging;    /* pages of tracks that match every replay; a batch is a version */
    uint32_t graph_versions; /* the most that any task has */
    struct v6_stream *v6_recent[RANKSCOPE_MAX_DEVICES];
    struct table v6_unaging;
};

/* `wide_id` is the 32-bit id that the task has if the chip is a v6. */
void track_matcher_add_track(struct track_matcher *matcher, const struct task_key *key,
                             uint32_t wide_id, const struct track *track);
/* Adds a flip that the host or the device reported. The key has the flip's own task id. */
void track_matcher_add_flip(struct track_matcher *matcher, const struct task_key *key,
                            uint16_t number, int64_t ns, bool on_device);
/* Whether the task that started at `start_ns` has a track. With `consume`, it is used up. */
bool track_matcher_find(struct track_matcher *matcher, const struct task_key *key, int64_t start_ns,
                        bool consume, struct track *track);
/* A v6 log has no stream ids. Whether a track has this task id; if so, `key` becomes its key. */
bool track_matcher_find_v6_key(const struct track_matcher *matcher, struct task_key *key);
void track_matcher_free(struct track_matcher *matcher);
