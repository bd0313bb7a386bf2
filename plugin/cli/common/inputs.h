/* A command's input files: drops duplicates, and derives the permissions of the output. */
#pragma once

#include "proto/util/file_compare.h"

#include <stddef.h>

/* Lists of paths end with NULL. A path that cannot be opened is left for its reader to report. */

size_t inputs_count(char *const *paths);
/*
 * Leaves out each file that an earlier path names too, or that has the same bytes as an earlier
 * one. Free the list, whose paths are borrowed. Exits when out of memory.
 */
char **inputs_distinct(char *const *paths);

/* Who, besides its owner, may read or write a file. */
struct permissions {
    mode_t mode; /* the bits of the group and of others */
    gid_t group; /* the group that the group bits apply to */
};

/* What all of the files, and the umask, allow. What comes through a pipe counts as private. */
struct permissions inputs_permissions(char *const *paths);
/* Removes the bits that the file at `path` does not allow. */
void permissions_limit(struct permissions *permissions, const char *path);
/* Gives a file or a folder, which was created private, the mode that they allow it. */
void permissions_apply(const struct permissions *permissions, int fd);

bool file_is_standard_output(const struct stat *file);
