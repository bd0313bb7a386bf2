/* The verdict on a whole job, from the rows that its nodes have sent. */
#pragma once

#include "plugin/clickhouse/http.h"
#include "plugin/verdict/verdict.h"

/* Of a job with more ranks, the database sums the rows, and only some are read. */
#define MAX_WHOLE_JOB 64

struct fleet_request {
    const char *job;
    int64_t last_ns;           /* 0: its last thousand steps */
    int64_t flush_ns;          /* how often the monitors send */
    const struct table *hosts; /* of struct listed_host: the nodes that should have data; or NULL */
};

/* Free the verdict even on failure. */
int fleet_judge(struct verdict *verdict, struct clickhouse *server,
                const struct fleet_request *request, error_text *error);
