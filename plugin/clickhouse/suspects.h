/* Which ranks of a large job are worth reading in full. */
#pragma once

#include "plugin/clickhouse/job_summary.h"
#include "plugin/verdict/verdict.h"

/* Sets `is_chosen` on some ranks. `sums` has only its `rank_list` so far, which may be empty. */
int suspects_choose(struct job_summary *summary, struct verdict *sums, error_text *error);
/*
 * When the rows have been read: drops the steps in which a rank that was not read came last, since
 * the wait for it would look like a slow network. Returns how many steps it dropped.
 */
size_t suspects_drop_unread_turns(struct job_summary *summary);
