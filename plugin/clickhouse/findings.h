/* Tracks each finding across successive verdicts, so that it is one row of the table `findings`. */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "plugin/verdict/verdict.h"

/*
 * Records the finding in `history`, which starts empty, and returns whether the finding is new or
 * has grown. If so, it sets `key`, with `unix_ns` as the row's version, and moves the finding's
 * `first_step` back to the earliest seen.
 */
bool findings_update(struct table *history, struct finding *finding, int64_t unix_ns,
                     struct row_key *key);
/* Forgets the findings that were last seen before `before_ns`, on the monotonic clock. */
void findings_forget(struct table *history, int64_t before_ns);

/* These append the column names, or one row, to `out`. They return false when out of memory. */
bool findings_put_columns(struct buffer *out);
bool findings_put_row(struct buffer *out, struct finding finding, struct row_key key);
