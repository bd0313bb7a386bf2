/*
 * Writes rows to ClickHouse. The calling thread only encodes them: the spool's thread saves them,
 * and the writer's thread sends them. Only draining and freeing block.
 */
#pragma once

#include "plugin/clickhouse/spool.h"
#include "plugin/core/config.h"
#include "plugin/verdict/verdict.h"

struct clickhouse_status {
    struct spool_counts counts;
    int result;                /* of the last flush */
    error_text error, refusal; /* why that flush failed, and why rows were last refused */
};

struct clickhouse_writer;

/* `saved_fd` is as for spool_open(). Free the writer even on failure. */
int clickhouse_writer_new(struct clickhouse_writer **writer, const struct config *config,
                          int saved_fd, error_text *error);
/* Waits until the spool has queued all rows from clickhouse_writer_end_round(). Add no more. */
void clickhouse_writer_drain(struct clickhouse_writer *writer);
/* Sends for a few seconds more, leaves the rest on disk, and returns the final status. */
struct clickhouse_status clickhouse_writer_free(struct clickhouse_writer *writer);

/*
 * Adds the steps from `first` to before `end`, and if asked a standstill: a row that says where a
 * rank stands that has exited or is ending no steps. Rows that cannot be added count as dropped.
 */
void clickhouse_writer_add_steps(struct clickhouse_writer *writer, const struct rank_steps *rank,
                                 size_t first, size_t end, bool with_standstill);
/* Adds a row only if the finding is new or has grown. */
void clickhouse_writer_add_finding(struct clickhouse_writer *writer, struct finding finding);
void clickhouse_writer_count_lost_steps(struct clickhouse_writer *writer, uint64_t count);
/* Passes the new rows to the spool, and forgets findings that were not seen for `keep_ns`. */
void clickhouse_writer_end_round(struct clickhouse_writer *writer, int64_t keep_ns);
struct clickhouse_status clickhouse_writer_status(struct clickhouse_writer *writer);
