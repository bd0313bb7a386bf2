/* Remembers which host call submitted which device task, until the device reports the task. */
#pragma once

#include "decoders/ascend/batches.h"
#include "decoders/ascend/tracks.h"

/* All zeros is empty. When it is full the oldest are forgotten, and their tasks stay unnamed. */
struct launches {
    struct calls calls;
    struct table streams;
    struct tracks aging;   /* each names one task */
    struct tracks unaging; /* each names every replay of a graph's task; batches are its versions */
    uint32_t graph_versions; /* the most that any task has */
};

void launches_add_call(struct launches *launches, uint32_t tid, const struct call *call);
void launches_add_track(struct launches *launches, const struct task_key *key,
                        const struct track *track);
/* A flip as the host tracked it, or as the device reported it. The key has the flip's own id. */
void launches_add_flip(struct launches *launches, const struct task_key *key, uint16_t number,
                       int64_t ns, bool on_device);
/* Takes the track of the task that started on the device at `start_ns`. */
bool launches_take(struct launches *launches, const struct task_key *key, int64_t start_ns,
                   struct track *track);
/* The same, for a task that is still running: its track stays. */
bool launches_peek(struct launches *launches, const struct task_key *key, int64_t start_ns,
                   struct track *track);
void launches_free(struct launches *launches);
