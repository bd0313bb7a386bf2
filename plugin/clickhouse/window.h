/* The window of steps to compare: it is taken from one reference rank, and found for the rest. */
#pragma once

#include "plugin/clickhouse/job_summary.h"

/* Of a window that --last gives. */
#define MAX_STEPS 20000
/* Ranks are first looked for among the rows of so long before the window. */
#define USUAL_SKEW_NS (60 * SECOND_NS)

#define TEXT(buffer) ((const char *)(buffer).data)

struct reference {
    uint32_t rank, pid, attempt;
    char host[HOST_NAME_MAX + 1];
    struct buffer steps; /* of struct reference_step: its window, the latest first */
};

struct reference_step {
    uint64_t number;
    int64_t start_ns, wall_ns;
};

/* Appends the condition for the rows of the reference's process, among those of its rank. */
bool reference_put_process(struct buffer *sql, const struct reference *reference);

/* Takes the window and its baseline from the reference's steps since its count last began. */
int window_find(struct job_summary *summary, struct reference *reference, error_text *error);
/* Ends the window at the last step that every rank has sent, but for those that are far behind. */
bool window_close(struct job_summary *summary, const struct reference *reference);
/* Appends the WHERE clause for the window's rows, from that step on. */
bool window_put(const struct job_summary *summary, struct buffer *sql, uint64_t first_step);
