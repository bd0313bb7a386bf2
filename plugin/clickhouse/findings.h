/* Follows each finding from round to round, so that it is one row of the table `findings`. */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "plugin/verdict/verdict.h"

/*
 * Records the finding in `history`, which starts empty, and returns whether it is new or has grown.
 * If so, it sets `key`, and moves `first_step` back to the earliest seen. `unix_ns` is its version.
 */
bool findings_update(struct table *history, struct finding *finding, int64_t unix_ns,
                     struct row_key *key);
/* Forgets those that were last seen before that monotonic time. */
void findings_forget(struct table *history, int64_t before_ns);

/* Both append, and return false when out of memory. */
bool findings_put_columns(struct buffer *out);
bool findings_put_row(struct buffer *out, struct finding finding, struct row_key key);
