/* Inserts the spool's rows into ClickHouse, each exactly once. One thread uses it. */
#pragma once

#include "plugin/clickhouse/http.h"
#include "plugin/clickhouse/spool.h"

struct inserter;

/*
 * Borrows its arguments; free() the result. `query_id` must be the same for every monitor that uses
 * this spool. After an outage the server gets `grace_s` seconds to start its queued requests.
 */
struct inserter *inserter_new(struct clickhouse *server, struct spool *spool, const char *query_id,
                              unsigned grace_s);
/* Sends the spool's batches. Rows that the server refuses set `refusal`, but are no failure. */
int inserter_flush(struct inserter *inserter, error_text *refusal, error_text *error);
/* Queries each table, to find a wrong address or password or a missing table before any insert. */
int inserter_check_tables(struct inserter *inserter, error_text *error);
