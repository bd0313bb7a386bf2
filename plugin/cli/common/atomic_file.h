/*
 * An output file that is written under a temporary name and then renamed, so that a failure leaves
 * an older file intact. Temporary files are removed on exit or a signal. Every call exits on error.
 */
#pragma once

#include "plugin/cli/common/inputs.h"

#include <stdio.h>

/* Callers may read the first four members. */
struct atomic_file {
    FILE *out;
    char *path; /* of the temporary file, if there is one */
    char *name; /* for messages */
    bool is_for_terminal;
    char *target; /* what `path` will be renamed to; NULL for a stream */
    FILE *stream; /* where `path` will be copied to, if it will */
    struct atomic_file *next;
};

/*
 * NULL is standard output. That, a pipe or a device is written directly, unless the writer
 * `needs_path`: it then gets a temporary file in $TMPDIR. A file gets no more than `permissions`,
 * and no more than the one that it replaces had.
 */
struct atomic_file *atomic_file_open(const char *path, bool needs_path,
                                     const struct permissions *permissions);
/* Exits if that path is one of `inputs`, which end with NULL. */
void atomic_file_refuse_inputs(const char *path, char *const *inputs);
_Noreturn void atomic_file_fail(const struct atomic_file *file, const char *cause);
void atomic_file_close(struct atomic_file *file);
/* Renames every file to its target, and frees it. All must be closed. */
void atomic_files_publish(void);
