/* Converts a trace of PyTorch's profiler, Kineto, into chunks of records. */
#pragma once

#include "proto/codec/chunk.h"

#include <stdio.h>

/* Of the instant that ends a process's records. */
#define DOMAIN_KINETO "kineto"

/* Kineto writes a file for each process. Our own export may hold many. */
struct kineto_process {
    struct rankscope_trainer trainer; /* the file owns the text */
    bool has_rank;
    bool is_ours; /* from our own export, so that all of `trainer` is known */
    int64_t start_ns, end_ns;
    /* Of int64_t, if its steps were counted from its optimizers: where step 0, 1, ... ended. */
    struct buffer step_ends;
    struct buffer chunks; /* of struct kineto_chunk */
};

struct kineto_chunk {
    int64_t start_ns;
    uint64_t offset, size; /* of the Chunk message */
};

struct kineto_file {
    struct buffer processes; /* of struct kineto_process */
    bool is_cut;             /* or damaged */
};

struct kineto_options {
    const char *path;
    FILE *out; /* gets the chunks, whose own trainers are blank; the caller checks it for errors */
    void (*note)(void *context, const char *text);
    void (*progress)(void *context, uint64_t done_bytes);
    void *context;
};

/* Whether it is a regular file that begins as JSON does, or is compressed with gzip. */
bool kineto_recognizes(const char *path);
/* Reads the file once, in bounded memory, and sorts in $TMPDIR. Free `file` even on failure. */
int kineto_convert(struct kineto_file *file, const struct kineto_options *options,
                   error_text *error);
void kineto_file_free(struct kineto_file *file);
