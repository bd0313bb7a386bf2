/* Follows each finding from round to round, so that it is one row of the table `findings`. */
#pragma once

#include "plugin/clickhouse/batch.h"
#include "plugin/verdict/verdict.h"

/* All zeros knows of none. */
struct findings {
    struct table by_labels;
    int64_t last_ns;
};

/* Whether the finding is new or has grown. If so, `key` and `first_step` are for its row. */
bool findings_note(struct findings *findings, const struct finding *finding, struct row_key *key,
                   uint64_t *first_step);
/* Forgets those that were last noted before that monotonic time. */
void findings_forget(struct findings *findings, int64_t before_ns);

/* Both append, and return false when out of memory. */
bool findings_put_columns(struct buffer *out);
bool findings_put_row(struct buffer *out, const struct finding *finding, const struct row_key *key,
                      uint64_t first_step);
