/*
 * Output that takes its name only when it is whole, so that a failure leaves an older file as it
 * was. Drafts are removed if the command exits or is interrupted first. Every call exits on an
 * error.
 */
#pragma once

#include "plugin/cli/common/inputs.h"

#include <stdio.h>

struct atomic_file {
    FILE *out;
    char *path;   /* of the temporary file, if there is one */
    char *name;   /* for messages */
    char *target; /* what `path` will be renamed to; NULL for a stream */
    FILE *stream; /* where `path` will be copied to, if it will */
    struct atomic_file *next;
};

/*
 * NULL is standard output. That, a pipe or a device is written directly, unless the writer
 * `needs_path`: the draft is then in $TMPDIR. A file gets no more than `permissions`, and no more
 * than the one that it replaces had.
 */
struct atomic_file *atomic_file_open(const char *path, bool needs_path,
                                     const struct permissions *permissions);
/* Exits if that path is one of `inputs`, which end with NULL. */
void atomic_file_refuse_inputs(const char *path, char *const *inputs);
bool atomic_file_is_for_terminal(const struct atomic_file *atomic_file);
_Noreturn void atomic_file_fail(const struct atomic_file *atomic_file, const char *cause);
/* Ends the writing. */
void atomic_file_close(struct atomic_file *atomic_file);
/* Gives every draft its name, and frees it. All must be closed. */
void atomic_files_publish(void);
