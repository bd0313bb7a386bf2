/* The log of a v6 chip has no stream ids, so a task's stream is looked up from its track. */
#pragma once

#include "decoders/ascend/track_matcher.h"

#include <rankscope/device.h>

/* All zeros is empty. */
struct task_streams {
    struct task_stream *recent[RANKSCOPE_MAX_DEVICES];
    struct table unaging;
};

/* A track does not say which chip it is for, so every one is added. `key` is the track's. */
void task_streams_add(struct task_streams *streams, uint32_t wide_id, const struct task_key *key,
                      bool unaging);
/* The key of the track of the task with this 32-bit id. */
bool task_streams_find(const struct task_streams *streams, uint32_t device_id, uint32_t wide_id,
                       struct task_key *key);
void task_streams_free(struct task_streams *streams);
