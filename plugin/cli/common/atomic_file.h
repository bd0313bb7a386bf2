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
    FILE *stream; /* the stream that `path` is copied to on closing, or NULL */
    struct atomic_file *next;
};

/*
 * A NULL `path` is standard output. Standard output, a pipe or a device is written directly, unless
 * `needs_path` asks for a temporary file in $TMPDIR, which is copied out on closing. A file's mode
 * allows no more than `permissions` does, and no more than the replaced file's mode did.
 */
struct atomic_file *atomic_file_open(const char *path, bool needs_path,
                                     const struct permissions *permissions);
/* Exits if `path` is the same file as one of `inputs`, a list that ends with NULL. */
void atomic_file_refuse_inputs(const char *path, char *const *inputs);
_Noreturn void atomic_file_fail(const struct atomic_file *file, const char *cause);
void atomic_file_close(struct atomic_file *file);
/* Renames every file to its target, and frees it. All must be closed. */
void atomic_files_publish(void);
