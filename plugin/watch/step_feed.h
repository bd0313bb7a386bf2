/*
 * One trainer's part of the step table: its rows, and the records that are not rows yet. All times
 * here are on one clock, which the caller chooses.
 */
#pragma once

#include "plugin/watch/record_queue.h"
#include "plugin/watch/retention.h"

/* All zeros is a feed with no records. */
struct step_feed {
    struct rank_steps_builder *builder;
    struct retention retention;
    struct record_queue queue;

    /* The mark: the first `marked_count` records and the `open` spans are the state at one instant.
     */
    bool has_mark;
    size_t marked_count;
    struct record_queue open;

    /* The round in progress, if `horizon_ns` is not 0. */
    int64_t horizon_ns;
    bool is_sorted;
    size_t next, next_open;
};

/* Marks the records so far. Then add the spans that are open to `open`. Not during a round. */
void step_feed_mark(struct step_feed *feed);
/* Frees the open spans. Not during a round. */
void step_feed_forget_mark(struct step_feed *feed);
/* Begins a round, which turns the marked records that start before `horizon_ns` into rows.
 * The rest of the mark stays. */
void step_feed_begin_round(struct step_feed *feed, int64_t horizon_ns);
/* Goes on with the round for at most `*budget` records, which it counts down. */
int step_feed_work(struct step_feed *feed, const struct rankscope_trainer *trainer, size_t *budget);
/*
 * The rows and the final state at the mark, as a trace that ended there would give them. Not during
 * a round. The caller owns the result. NULL when out of memory.
 */
struct rank_steps *step_feed_take(struct step_feed *feed, const struct rankscope_trainer *trainer);
/* Leaves it all zeros. */
void step_feed_free(struct step_feed *feed);
