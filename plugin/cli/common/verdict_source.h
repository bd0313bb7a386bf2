/* A verdict for a command: on files, or on what the running monitor remembers. */
#pragma once

#include "plugin/verdict/verdict.h"

#include <rankscope/client.h>

#define DEFAULT_LAST_NS (60 * SECOND_NS)
/* For long steps, and for a hang that began before the window. */
#define WIDE_LAST_NS (3600 * SECOND_NS)

/* A trace in memory. `ulimit -f` holds there too, so it may take several files. */
struct memory_trace {
    struct buffer fds; /* of int */
    int last_fd;
    uint64_t last_size;
};

/* Adds the answer to the request. All zeros is an empty trace. Free it even on failure. */
int memory_trace_fetch(struct memory_trace *trace, struct rankscope_client *client,
                       const struct rankscope_trace_request *request, error_text *error);
void memory_trace_free(struct memory_trace *trace);

/* `files` ends with NULL. Shows its progress. Free the verdict even on failure. */
int judge_files(struct verdict *verdict, char *const *files, error_text *error);
/* Free the verdict even on failure. */
int judge_memory(struct verdict *verdict, const struct memory_trace *trace, error_text *error);
/*
 * On the last `last_ns` of `job`, or of every job if that is NULL. With `stacks`, it first samples
 * them for a moment. Free the verdict even on failure.
 */
int judge_monitor(struct verdict *verdict, struct rankscope_client *client, const char *job,
                  int64_t last_ns, bool stacks, error_text *error);
/*
 * The same for a client with hosts, with as many looks as it takes. If `last_ns` is 0, it chooses
 * how far back to look.
 */
int judge_hosts(struct verdict *verdict, struct rankscope_client *client, const char *job,
                int64_t last_ns, error_text *error);
/* Whether a longer window would have more of the job's steps, and that would help. */
bool job_wants_more_steps(const struct judged_job *job);
