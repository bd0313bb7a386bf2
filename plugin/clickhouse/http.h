/* A small blocking client of ClickHouse's HTTP interface. One thread uses it at a time. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/buffer.h"

#include <stdatomic.h>

/* All but the URL may be NULL or empty. */
struct clickhouse_options {
    const char *url;
    const char *credentials_path; /* see credentials.h */
    const char *ca_path;          /* default: the system's CAs */
    const char *database;         /* default: "rankscope" */
    /* Queries are aborted within a second after this monotonic time. The value 0 means never. */
    const _Atomic int64_t *deadline_ns;
};

struct clickhouse_query {
    const char *sql;
    const struct buffer *body; /* optional: the rows of an INSERT, gzipped */
    const char *id;            /* optional: refused while another query runs with this id */
    int64_t timeout_ns;        /* 0: a minute */
    size_t max_bytes;          /* of the reply; 0: 1 MiB */
};

struct clickhouse;

/* Loads libcurl and checks the options, without connecting. Close the client even on failure. */
int clickhouse_open(struct clickhouse **server, const struct clickhouse_options *options,
                    error_text *error);
void clickhouse_close(struct clickhouse *server);

/*
 * Sends the query once. `reply`, unless NULL, is replaced by the reply, with a NUL after its end.
 * Success means that ClickHouse itself answered, and that an insert's rows are stored. No error
 * message shows the password. The errors include:
 *   -ENOTCONN  nothing was sent: no connection, or an untrusted certificate
 *   -EACCES    the user or the password is wrong, or the user lacks a right
 *   -ENOENT    the database, a table or a column is missing
 *   -EINVAL    the server cannot take this SQL or these rows, and never will
 *   -EBUSY     a query with this id is still running, or the server cannot take any just now
 *   -EPROTO    something else answered in ClickHouse's place
 *   -EMSGSIZE, -ETIMEDOUT, and -EIO for the rest
 */
int clickhouse_query(struct clickhouse *server, const struct clickhouse_query *query,
                     struct buffer *reply, error_text *error);

/* These append to `sql`, and return false when out of memory. A NUL follows, outside `size`. */
bool sql_printf(struct buffer *sql, const char *format, ...) PRINTF_LIKE(2, 3);
bool sql_quote(struct buffer *sql, const char *text); /* as a literal, with its quotes */
