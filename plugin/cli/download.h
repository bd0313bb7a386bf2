/* Reads a started trace into its file, and says what came of it. */
#pragma once

#include "plugin/cli/output.h"
#include "proto/buffer.h"

#include <rankscope/client.h>

struct download {
    struct rankscope_client *client;
    struct output output;
    const bool *stop; /* once it is true, the window is ended; read atomically */
    bool shows_progress;
    bool needs_trainer;          /* without one, it fails with -ESRCH and writes nothing */
    rankscope_activity_fn visit; /* may be NULL */
    void *context;

    const struct rankscope_page *last; /* valid until the client's next call */
    struct buffer held;                /* the pages from before a trainer came */
    error_text error;
};

/* Closes the output, whatever the result. */
int download_run(struct download *download);
/* The trace's notes, and a line with its size and its losses. */
void download_report(const struct download *download);
