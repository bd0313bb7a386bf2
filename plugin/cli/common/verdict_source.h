/* Reads a verdict from trace files or from a running monitor. Free a verdict even on failure. */
#pragma once

#include "plugin/verdict/verdict.h"

#include <rankscope/client.h>

/* A trace in unnamed files. `ulimit -f` applies to them, even in memory, so it may take several. */
struct temp_trace {
    bool prefers_disk; /* in $TMPDIR if possible, and not in memory */
    struct buffer fds; /* of int */
    int last_fd;
    uint64_t last_size;
};

/* Appends the answer to the request. All zeros is an empty trace. Free it even on failure. */
int temp_trace_fetch(struct temp_trace *trace, struct rankscope_client *client,
                     const struct rankscope_trace_request *request, error_text *error);
/* Leaves it empty. */
void temp_trace_free(struct temp_trace *trace);

/* `files` ends with NULL. Shows its progress. */
int verdict_from_files(struct verdict *verdict, char *const *files, error_text *error);
/* These two replace what `verdict` holds, which may be all zeros. */
int verdict_from_temp_trace(struct verdict *verdict, const struct temp_trace *trace,
                            error_text *error);
/* On the last `last_ns` of `job`, or of every job if NULL. `stacks` samples stacks first. */
int verdict_from_monitor(struct verdict *verdict, struct rankscope_client *client, const char *job,
                         int64_t last_ns, bool stacks, error_text *error);
