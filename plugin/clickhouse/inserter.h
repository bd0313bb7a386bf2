/* Takes the outbox's rows to the server, each once. One thread uses it. */
#pragma once

#include "plugin/clickhouse/http.h"
#include "plugin/clickhouse/spool.h"

/* Its user sets the first three members, and zeroes the rest. */
struct courier {
    struct clickhouse *server;
    struct outbox *outbox;
    char id[128]; /* of all its queries, and of those of a monitor that had the spool before it */

    bool is_calm; /* no insert can be on its way to the server */
    unsigned strikes[PARCEL_TABLES], halvings[PARCEL_TABLES];
    bool has_checked;
    error_text refusal; /* the last */
};

/* Sends all that it can. Refused rows are set aside, which is no failure. */
int courier_flush(struct courier *courier, error_text *error);
