/* Each thread's latest calls, among which a track finds the one that encloses it. */
#pragma once

#include "proto/util/table.h"

#include <stdbool.h>
#include <stdint.h>

struct call {
    int64_t begin_ns, end_ns;
    uint64_t correlation_id;
    uint64_t op_hash;
    bool is_launch;     /* else it is a call of the ACL */
    bool is_collective; /* a launch with HCCL calls inside */
};

/* The host's note that it has submitted a task. */
struct track {
    int64_t stamp_ns;
    uint64_t kernel_hash;
    uint32_t tid, type;
    bool unaging;
    struct call call; /* all zeros if none encloses it */
};

/* A track that is given its call before that is forgotten, however long the device makes it wait.
 */
struct watched_track {
    struct track track;
    struct call_thread *thread; /* NULL once it is no longer watched */
    struct watched_track *prev, *next;
};

/* All zeros is empty. Calls and tracks may arrive in either order. */
struct calls {
    struct table threads;
    struct call_thread *latest;
};

void calls_add(struct calls *calls, uint32_t tid, const struct call *call);
/* The track must stay where it is until calls_unwatch. */
void calls_watch(struct calls *calls, struct watched_track *watched);
void calls_unwatch(struct watched_track *watched);
/* Sets the track's call from those that have arrived. */
void calls_resolve(struct watched_track *watched);
/* Also ends every watch. */
void calls_free(struct calls *calls);
