/*
 * Tells apart the tasks of a stream that have the same id. Ids have 16 bits, and repeat when they
 * wrap or when the id of a destroyed stream is reused. Each round of ids is a batch, and a task's
 * position is batch * 65,536 + id. The runtime announces a new batch with a flip report, on both
 * the host and the device. Flips may be lost or late, so the host's ids also reveal wraps.
 */
#pragma once

#include "decoders/ascend/private.h"

#define BATCH_TASKS UINT64_C(65536)
/* How many host flips, and device flips, a stream keeps. It also limits a search of batches. */
#define MAX_BATCHES BOUND(64, 4)
/* Host and device clocks are set separately, so a task may seem to start before its submission. */
#define CLOCK_SLACK_NS MS_NS

struct flip {
    int64_t ns;
    uint16_t number, task_id;
};

/* The state of one stream. All zeros is empty. Batches count from 1. */
struct batches {
    uint64_t last_position, newest; /* the last track's position, and the highest batch */
    struct buffer host_flips, device_flips;
};

/* Half-open: [first, end). */
struct position_range {
    uint64_t first, end;
};

/* The position that the next track's id and time suggest. */
uint64_t batches_predict_position(const struct batches *batches, uint16_t task_id,
                                  int64_t stamp_ns);
/* Records a track's final position: the predicted position, or the same id in a later batch. */
void batches_set_position(struct batches *batches, uint64_t position);
void batches_add_host_flip(struct batches *batches, const struct flip *flip);
void batches_add_device_flip(struct batches *batches, const struct flip *flip);

bool batches_flipped_between(const struct batches *batches, int64_t after_ns, int64_t until_ns);
/* The positions that the flips allow for a task begun at `start_ns`; unknown is [0, UINT64_MAX). */
struct position_range batches_bounds(const struct batches *batches, int64_t start_ns);
void batches_free(struct batches *batches);

#define NO_STAMP INT64_MAX

/*
 * Whether `stamp_ns` is a likelier submission time than `other_ns` for something that ran at
 * `ran_ns`. A time before the run beats one after it, and otherwise the nearer wins.
 */
static inline bool is_better_match(int64_t stamp_ns, int64_t other_ns, int64_t ran_ns)
{
    int64_t limit_ns = ran_ns + CLOCK_SLACK_NS;

    if (stamp_ns > limit_ns || other_ns > limit_ns)
        return stamp_ns < other_ns;
    return llabs(stamp_ns - ran_ns) <= llabs(other_ns - ran_ns);
}
