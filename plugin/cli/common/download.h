/* Reads a started trace into its file, and says what came of it. */
#pragma once

#include "plugin/cli/common/dropped_records.h"
#include "plugin/cli/common/trace_output.h"
#include "proto/util/buffer.h"

#include <rankscope/client.h>

struct download {
    struct rankscope_client *client;
    struct output output;
    const bool *stop; /* once it is true, the window is ended; read atomically */
    bool shows_progress;
    bool needs_trainer;          /* without one, it fails with -ESRCH and writes nothing */
    rankscope_activity_fn visit; /* may be NULL */
    /*
     * If set, it is told when the writing stops, and `visit` goes on getting records until `stop`.
     * Otherwise the window ends then.
     */
    void (*on_write_failure)(const error_text *why);
    void *context;

    const struct rankscope_page *last; /* valid until the client's next call */
    struct buffer held;                /* the pages from before a trainer came */
    error_text error;

    int write_result; /* not 0 once the writing has stopped */
    error_text write_error;
    uint64_t pages_size; /* of the pages that were written before that */
    struct unwritten unwritten;
};

/*
 * Closes the output, whatever the result. If the file cannot take all pages, it ends with Gaps and
 * a note. That is a failure unless there is an `on_write_failure`.
 */
int download_run(struct download *download);
/* The trace's notes, and a line with its size and its losses. */
void download_report(const struct download *download);
