/* Which ranks of a large job are read row by row. */
#pragma once

#include "plugin/clickhouse/job_summary.h"

/* Sets `is_chosen`: on every rank of a small job, else on the suspects and on ordinary ones. */
bool sample_choose(struct job_summary *summary);

static inline bool rank_has_data(const struct summary_rank *rank)
{
    return !rank->is_stale || *rank->state;
}
