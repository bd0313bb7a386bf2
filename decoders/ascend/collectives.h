/*
 * Makes a Communication record of each run of a collective: a launch with HCCL calls inside, each
 * of which submits one task. It lasts from the first to the last of its master stream's tasks.
 */
#pragma once

#include "decoders/ascend/dictionary.h"
#include "decoders/ascend/output.h"
#include "decoders/ascend/report_index.h"
#include "decoders/ascend/track_matcher.h"

/* Set the first two; the rest starts as zeros. */
struct collectives {
    const struct names *names;
    const struct output *output;

    struct notes calls, infos[2]; /* by thread; aging and unaging */
    struct notes order;           /* by communicator */
    struct table launched, communicators, streams;
    size_t weight, replayed_weight;     /* launches and their calls */
    uint64_t forgotten_id, reported_id; /* the latest launch that made room; that had a Gap */
    int64_t lost_until_ns;              /* the caller keeps this at the end of the latest loss */
};

void collectives_add_call(struct collectives *collectives, uint32_t tid, int64_t begin_ns,
                          int64_t end_ns, bool is_master);
void collectives_add_info(struct collectives *collectives, uint32_t tid, int64_t ns,
                          const struct collective_info *info, bool unaging);
/* Takes any launch, after the calls inside it. True if it is a collective. */
bool collectives_add_launch(struct collectives *collectives, uint32_t tid,
                            const struct call *launch);
/* Takes a collective's task. An unfinished one is remembered until the open ones are next shown. */
void collectives_take_task(struct collectives *collectives, const struct track *track,
                           const activity_t *task);
/* Shows those that have begun and not ended, as unfinished. */
void collectives_each_open(struct collectives *collectives, const struct output *viewer);
/* Gives out all that have begun. */
void collectives_finish(struct collectives *collectives);
void collectives_free(struct collectives *collectives);
