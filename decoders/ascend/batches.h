/*
 * A stream's task ids have 16 bits. They come round again when they wrap, and when the stream is
 * destroyed and its id is given to a new one. Each round is a batch, and a task's place is its
 * batch times 65,536 plus its id. The runtime marks a new batch with a flip, on the host and on
 * the device; as flips may be lost or late, the host's ids are counted round without them too.
 */
#pragma once

#include "proto/util/base.h"
#include "proto/util/bound.h"
#include "proto/util/buffer.h"

#include <stdlib.h>

#define BATCH_TASKS UINT64_C(65536)
/* How many of a stream's flips are kept on either side, and how far its batches are searched. */
#define MAX_BATCHES BOUND(64, 4)
/* The two clocks are anchored apart, so a task may seem to start before it was submitted. */
#define CLOCK_SLACK_NS MS_NS

struct flip {
    int64_t ns;
    uint16_t number, task_id;
};

/* Of one stream. All zeros is empty. Batches count from 1. */
struct batches {
    uint64_t last_place, newest; /* the last track's place, and the highest batch */
    struct buffer host_flips, device_flips;
};

/* Places from `first` up to, but without, `end`. */
struct places {
    uint64_t first, end;
};

/* The place of the next track, going by its id. */
uint64_t batches_place(const struct batches *batches, uint16_t task_id, int64_t stamp_ns);
/* The place that it got: that one, or the same in a later batch. */
void batches_note_place(struct batches *batches, uint64_t place);
void batches_add_host_flip(struct batches *batches, const struct flip *flip);
void batches_add_device_flip(struct batches *batches, const struct flip *flip);

bool batches_flipped_between(const struct batches *batches, int64_t after_ns, int64_t until_ns);
/* Where the flips put a task that started at this time; 0 and UINT64_MAX where they do not say. */
struct places batches_bounds(const struct batches *batches, int64_t start_ns);
void batches_free(struct batches *batches);

#define NO_STAMP INT64_MAX

/*
 * Whether something that ran at `ran_ns` was submitted at `stamp_ns` rather than at `other_ns`.
 * A stamp before it beats one after it, and then the nearer wins.
 */
static inline bool is_likelier(int64_t stamp_ns, int64_t other_ns, int64_t ran_ns)
{
    int64_t limit_ns = ran_ns + CLOCK_SLACK_NS;

    if (stamp_ns > limit_ns || other_ns > limit_ns)
        return stamp_ns < other_ns;
    return llabs(stamp_ns - ran_ns) <= llabs(other_ns - ran_ns);
}
