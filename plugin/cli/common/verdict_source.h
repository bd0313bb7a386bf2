/* Reads a verdict from trace files, named or temporary. Free a verdict even on failure. */
#pragma once

#include "plugin/verdict/verdict.h"

#include <rankscope/client.h>

/* A trace in unnamed files. It may need several, since `ulimit -f` limits even files in memory. */
struct temp_trace {
    bool prefers_disk; /* in $TMPDIR if possible, and not in memory */
    struct buffer fds; /* of int */
    int last_fd;
    uint64_t last_size;
};

/* Appends the requested records to `trace`, which starts as zeros. Free `trace` even on failure. */
int temp_trace_fetch(struct temp_trace *trace, struct rankscope_client *client,
                     const struct rankscope_trace_request *request, error_text *error);
/* Leaves `trace` empty, and ready for another fetch. */
void temp_trace_free(struct temp_trace *trace);

/* `files` ends with NULL. Shows its progress. */
int verdict_from_files(struct verdict *verdict, char *const *files, error_text *error);
/* First frees `verdict`, which must be an earlier verdict or all zeros. */
int verdict_from_temp_trace(struct verdict *verdict, const struct temp_trace *trace,
                            error_text *error);
