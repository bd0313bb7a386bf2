/*
 * An importer converts another tool's trace files into chunks of records. Each is a folder here
 * and a row in importer.c. Commands read the result through plugin/analysis/catalog.h.
 */
#pragma once

#include "proto/codec/chunk.h"

#include <stdio.h>

struct imported_chunk {
    int64_t start_ns;
    uint64_t offset, size; /* of the Chunk message in the import's `out` */
};

struct imported_process {
    struct rankscope_trainer trainer; /* as far as the file tells; the import owns the text */
    bool has_rank;
    bool is_own_export; /* `rankscope export` wrote the file, so all of `trainer` is known */
    int64_t start_ns, end_ns;
    struct buffer step_ends; /* of int64_t, if the steps were inferred: where 0, 1, ... ended */
    struct buffer chunks;    /* of struct imported_chunk */
};

/* The conversion of one file. The caller sets the first group of members, and zeroes the rest. */
struct import {
    const struct importer *importer;
    const char *path;
    FILE *out; /* receives the chunks, with blank trainers */
    /* Both are optional. Progress counts on from `done_bytes`. */
    void (*note)(void *context, const char *text);
    void (*progress)(void *context, const char *verb, uint64_t done, uint64_t total);
    void *context;
    uint64_t done_bytes, total_bytes;

    struct buffer processes; /* of struct imported_process */
    struct chunk_builder *builder;
    int64_t chunk_start_ns;
};

struct importer {
    /* Names the job of processes that match no trainer. Markers in this domain only bound them. */
    const char *name;
    const char *inferred_steps_note; /* tells the user how it finds `step_ends` */
    bool (*recognizes)(const char *path);
    /* Adds processes and their records. Returns 1 if the file is cut short or damaged. */
    int (*convert)(struct import *import, error_text *error);
};

/* NULL if none recognizes the file. */
const struct importer *importer_for_file(const char *path);
/* Returns what `convert` does. Free the import even on failure. */
int import_run(struct import *import, error_text *error);
void import_free(struct import *import);

/* For importers. The first three fail only when out of memory. This one moves earlier processes. */
struct imported_process *import_add_process(struct import *import, const char *host,
                                            const char *job);
/* Records are in Unix time. End a process's last chunk before adding to another process. */
bool import_add_record(struct import *import, struct imported_process *process,
                       const activity_t *record);
bool import_end_chunk(struct import *import, struct imported_process *process);
/* Shows the user one line, after the file's path. */
void import_note(const struct import *import, const char *format, ...) PRINTF_LIKE(2, 3);
void import_progress(const struct import *import, uint64_t read_bytes);
