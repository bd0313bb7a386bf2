/* Reads the pages of a trace that has been started, and writes them to a file. */
#pragma once

#include "plugin/cli/common/trace_output.h"

#include <rankscope/client.h>

typedef int (*page_fn)(void *context, const struct rankscope_page *page, error_text *error);

/* Gives each page to `visit`, until the last one or a failure. */
int download_each_page(struct rankscope_client *client, page_fn visit, void *context,
                       error_text *error);

struct download_options {
    struct rankscope_client *client;
    struct trace_output *output;
    const bool *stop; /* once it is true, the window is ended; read atomically */
    bool shows_progress;
    bool needs_trainer;          /* without one, it fails with -ESRCH and writes nothing */
    rankscope_activity_fn visit; /* may be NULL */
    void *context;               /* of `visit` */
    /*
     * If set, it is called when a write fails, and `visit` goes on getting records until `stop`.
     * Otherwise a failed write ends the window, and the download fails.
     */
    void (*on_write_failure)(const error_text *cause);
};

struct download_totals {
    const struct rankscope_page *last; /* valid until the client's next call */
    uint64_t size;                     /* of the file */
    uint64_t dropped;                  /* records that did not fit in it, not counting Gaps */
    bool has_write_failure, is_named_file;
};

/*
 * Closes the output and fills `totals`, whatever the result. If a write fails, the file ends with a
 * note, and a Gap for each trainer that counts its dropped records.
 */
int download_to_file(const struct download_options *options, struct download_totals *totals,
                     error_text *error);
/* Prints the trace's notes, and a line with its size and its losses. */
void download_print_totals(const struct download_totals *totals, const char *path);
