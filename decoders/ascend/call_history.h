/* Keeps each thread's latest host calls, and finds the call during which a track was reported. */
#pragma once

#include "decoders/ascend/private.h"

struct call {
    int64_t begin_ns, end_ns;
    uint64_t correlation_id;
    uint64_t op_hash;
    bool is_launch;     /* otherwise it is a call of ACL, the public API */
    bool is_collective; /* a launch with HCCL calls inside */
};

/* The host's report that it submitted a task. */
struct track {
    int64_t stamp_ns;
    uint64_t kernel_hash;
    uint32_t tid, type;
    bool unaging;
    struct call call; /* the call that submitted the task; all zeros if none is known */
};

/* A track that awaits its call. The history fills the call in before evicting that call. */
struct watched_track {
    struct track track;
    struct call_thread *thread; /* NULL once it is no longer watched */
    struct watched_track *prev, *next;
};

/* All zeros is empty. Calls and tracks may arrive in either order. */
struct call_history {
    struct table threads;
    struct call_thread *last_used;
};

void call_history_add(struct call_history *history, uint32_t tid, const struct call *call);
/* The track must not move until it is unwatched. */
void call_history_watch(struct call_history *history, struct watched_track *watched);
void call_history_unwatch(struct watched_track *watched);
/* Sets the track's call, choosing among the calls that have arrived so far. */
void call_history_resolve(struct watched_track *watched);
/* Also unwatches every track. */
void call_history_free(struct call_history *history);
