/* A sink writes records in one export format. Each is a file here and a row in sink.c. */
#pragma once

#include "proto/record/activity.h"

#include <stdio.h>

/* What `open` is given. It stays valid until the sink is closed. */
struct sink_setup {
    FILE *out;         /* the caller checks it for write errors */
    const char *path;  /* for a format that `needs_path`: an empty file, in place of `out` */
    error_text *error; /* describes a failure, unless that is for lack of memory */
    /* For a format that `needs_order`. The trainer that comes with a record points into these. */
    const struct rankscope_trainer *trainers;
    size_t trainer_count;
    int64_t start_ns; /* no record starts earlier */
};

struct sink_format {
    const char *name, *extension;
    const char *hint; /* optional: shown after the name in --help */
    bool is_binary, needs_path;
    /* Records come by trainer, in order of start, and once each. The input cannot be a pipe. */
    bool needs_order;
    /* Each callback returns 0 or a negative errno. */
    int (*open)(const struct sink_setup *setup, void **sink);
    rankscope_activity_fn write;
    /* Optional. One line of UTF-8 on what the trace lacks. Notes follow the last record. */
    int (*note)(void *sink, const char *text);
    /* Ends the output and frees the sink. Optional if `open` allocates nothing. */
    int (*close)(void *sink);
};

/* Ends with NULL. */
extern const struct sink_format *const sink_formats[];

/* If no format has this name, the error lists the formats. */
int sink_format_find(const char *name, const struct sink_format **format, error_text *error);
/* "a (hint), b or c", in a static buffer. The shell completions are made from this text. */
const char *sink_formats_describe(void);
