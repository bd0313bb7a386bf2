/* Takes the spool's rows to the server, each once. One thread uses it. */
#pragma once

#include "plugin/clickhouse/http.h"
#include "plugin/clickhouse/spool.h"

/* Its user sets the first three members, and zeroes the rest. */
struct inserter {
    struct clickhouse *server;
    struct spool *spool;
    char id[128]; /* of all its queries, and of those of a monitor that had the spool before it */

    bool is_calm; /* no insert can be on its way to the server */
    unsigned strikes[BATCH_TABLES], halvings[BATCH_TABLES];
    bool has_checked;
    error_text refusal; /* the last */
};

/* Sends all that it can. Refused rows are set aside, which is no failure. */
int inserter_flush(struct inserter *inserter, error_text *error);
