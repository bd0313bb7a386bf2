/*
 * Makes a Communication record for each run of a collective: a launch that encloses HCCL calls,
 * which each submit one task. A run lasts from the first to the last task on HCCL's master stream.
 */
#pragma once

#include "decoders/ascend/call_history.h"
#include "decoders/ascend/dictionary.h"
#include "decoders/ascend/report_index.h"

/* Set the first two members, and zero the rest. */
struct collectives {
    const struct dictionary *dictionary;
    const struct output *output;

    struct report_index calls, infos[2]; /* by thread; infos[1] has the unaging reports */
    struct report_index order;           /* the aging infos again, by communicator */
    struct table launched, communicators, streams;
    size_t load, replayed_load;  /* counts of launches plus their calls */
    uint64_t evicted_id, gap_id; /* correlation ids: the newest evicted; the last Gap's */
    int64_t lost_until_ns;       /* the end of the latest loss of records */
};

void collectives_add_call(struct collectives *all, uint32_t tid, int64_t begin_ns, int64_t end_ns,
                          bool is_master);
void collectives_add_info(struct collectives *all, uint32_t tid, int64_t ns,
                          const struct collective_info *info, bool unaging);
/* Call this for each launch, after adding its HCCL calls. Returns whether it is a collective. */
bool collectives_add_launch(struct collectives *all, uint32_t tid, const struct call *launch);
/* Adds a collective's task. An unfinished task is forgotten at the next collectives_each_open(). */
void collectives_add_task(struct collectives *all, const struct track *track,
                          const activity_t *task);
/* Records up to `until_ns` may have been lost, so a missing task is no sign of a hang. */
void collectives_note_loss(struct collectives *all, int64_t until_ns);
/* Passes `output` the runs that have begun and not ended, marked unfinished. */
void collectives_each_open(struct collectives *all, const struct output *output);
/* Emits every run that has begun. */
void collectives_finish(struct collectives *all);
void collectives_free(struct collectives *all);
