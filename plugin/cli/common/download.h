/* Reads the pages of a trace, after rankscope_trace_start(), and writes them to a file. */
#pragma once

#include "plugin/cli/common/trace_output.h"

#include <rankscope/client.h>

typedef int (*page_fn)(void *context, const struct rankscope_page *page, error_text *error);

/* Passes each page to `visit`, up to the trace's last page. Stops at the first failure. */
int download_each_page(struct rankscope_client *client, page_fn visit, void *context,
                       error_text *error);

struct download_options {
    struct rankscope_client *client;
    struct trace_output *output;
    const bool *stop; /* set it atomically to end the trace early */
    bool shows_progress;
    bool needs_trainer;          /* fail with -ESRCH, writing nothing, if no trainer appears */
    rankscope_activity_fn visit; /* optional: called for each record */
    void *context;               /* passed to `visit` */
    /*
     * Optional. Called when a write fails; the trace then goes on, and `visit` still gets records.
     * Without this callback, a failed write stops the trace, and download_to_file() fails.
     */
    void (*on_write_failure)(const error_text *cause);
};

struct download_totals {
    const struct rankscope_page *last; /* the last page; valid until the client's next call */
    uint64_t size;                     /* of the file */
    uint64_t dropped;                  /* records that could not be written, not counting Gaps */
    bool has_write_failure, is_named_file; /* see trace_output_is_named_file() */
};

/*
 * Writes the trace to the output. Closes the output and fills `totals`, even on failure. After a
 * failed write, a regular file is ended with a note and, if they fit, with a Gap record for each
 * trainer that counts the records that were not written.
 */
int download_to_file(const struct download_options *options, struct download_totals *totals,
                     error_text *error);
/* Prints the trace's notes, and a line with its size and its losses. */
void download_print_totals(const struct download_totals *totals, const char *path);
