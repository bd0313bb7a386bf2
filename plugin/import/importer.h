/*
 * An importer converts another tool's trace files into chunks of records. Each is a folder here
 * and a row in importer.c. Commands read the result through plugin/analysis/catalog.h.
 * tests/plugin/import/importer_test.c has the smallest example.
 */
#pragma once

#include "proto/codec/chunk.h"

#include <stdio.h>

struct imported_chunk {
    int64_t start_ns;
    uint64_t offset, size; /* of the Chunk message in the import's `out` */
};

/* One process of an imported file. The importer sets the members it can, but not `chunks`. */
struct imported_process {
    struct rankscope_trainer trainer; /* the import owns the text */
    bool has_rank;
    bool is_own_export; /* `rankscope export` wrote the file; only then is `trainer.job` used */
    int64_t start_ns, end_ns; /* the time that the file covers, to match it with our own traces */
    struct buffer step_ends;  /* of int64_t; only for steps whose numbers the importer made up */
    struct buffer chunks;     /* of struct imported_chunk */
};

/* The conversion of one file. The caller sets the first group of members, and zeroes the rest. */
struct import {
    const struct importer *importer;
    const char *path;
    FILE *out; /* receives the chunks, with blank trainers */
    /* `note` and `progress` may be NULL. Progress is `done_bytes` plus this file's bytes read. */
    void (*note)(void *context, const char *text);
    void (*progress)(void *context, const char *verb, uint64_t done, uint64_t total);
    void *context;
    uint64_t done_bytes, total_bytes;

    struct buffer processes; /* of struct imported_process */
    bool is_cut;             /* the importer sets it if the file is cut short or damaged */
    struct chunk_builder *builder;
    size_t chunk_process; /* the index of the process whose records the builder has */
    int64_t chunk_start_ns;
};

struct importer {
    /*
     * The job name for an imported process that matches no trainer in rankscope's own traces. If a
     * trainer matches, markers with this domain are dropped: they only show what time the file
     * covers.
     */
    const char *name;
    const char *inferred_steps_note; /* tells users how `step_ends` was found, if it is set */
    bool (*recognizes)(const char *path);
    /* Adds the file's processes and their records. */
    int (*convert)(struct import *import, error_text *error);
};

/* NULL if no importer recognizes the file. */
const struct importer *importer_for_file(const char *path);
/* Free the import even on failure. */
int import_run(struct import *import, error_text *error);
void import_free(struct import *import);

/*
 * The functions below are for importers. This one invalidates the process pointers that it returned
 * before, and returns NULL when out of memory.
 */
struct imported_process *import_add_process(struct import *import, const char *host,
                                            const char *job);
/*
 * Times are Unix times. A step is a Marker in DOMAIN_STEP, with its number as `id`. Add a process's
 * records together, as each change of process ends a chunk. False when out of memory.
 */
bool import_add_record(struct import *import, struct imported_process *process,
                       const activity_t *record);
/* Shows the user one line, after the file's path. */
void import_note(const struct import *import, const char *format, ...) PRINTF_LIKE(2, 3);
void import_progress(const struct import *import, uint64_t read_bytes);
