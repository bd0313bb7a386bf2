/* An export format. Each is one file, and one row in sink.c. */
#pragma once

#include "proto/record/activity.h"

#include <stdio.h>

/* It outlives the sink. */
struct sink_setup {
    FILE *out;         /* errors of writing show on the stream */
    const char *path;  /* for a format that `needs_path`: an empty file, in place of `out` */
    error_text *error; /* where a sink may say more about a failure than its errno does */
    /* For a format that `needs_order`. The trainer that comes with a record points into these. */
    const struct rankscope_trainer *trainers;
    size_t trainer_count;
    int64_t start_ns; /* no record starts earlier */
};

struct sink_format {
    const char *name, *extension;
    bool is_binary, needs_path;
    /* Records come trainer by trainer, in order of start, and once each. That rules out pipes. */
    bool needs_order;
    /* NULL on failure. The others return 0 or a negative errno. */
    void *(*open)(const struct sink_setup *setup);
    rankscope_activity_fn write;
    /* Optional. One line of UTF-8 on what the trace lacks. Notes follow the last record. */
    int (*note)(void *sink, const char *text);
    /* Optional. Ends the output and frees the sink. */
    int (*close)(void *sink);
};

extern const struct sink_format jsonl_format, perfetto_format, chrome_format, sqlite_format,
    csv_format;

/* If there is none, the error names those that there are. */
const struct sink_format *sink_format_named(const char *name, error_text *error);
