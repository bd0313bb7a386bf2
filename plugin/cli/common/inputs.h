/* A command's input files: drops duplicates, and derives the permissions of the output. */
#pragma once

#include "proto/util/file_compare.h"

#include <stddef.h>

/* Lists of paths end with NULL. A path that cannot be opened is left for its reader to report. */

size_t inputs_count(char *const *paths);
/*
 * Returns the paths without duplicates: a file that is named twice, or that has the same bytes as
 * an earlier file. The caller frees the list, but not the paths. Exits when out of memory.
 */
char **inputs_distinct(char *const *paths);

/* Who, besides its owner, may read or write a file. */
struct permissions {
    mode_t mode; /* the bits of the group and of others */
    gid_t group; /* the group that the group bits apply to */
};

/* The permissions that every file and the umask allow. Input from a pipe counts as private. */
struct permissions inputs_permissions(char *const *paths);
/* Removes the bits that the file at `path` does not allow. */
void permissions_limit(struct permissions *permissions, const char *path);
/* Sets the group and other bits of a file or folder that was created private. */
void permissions_apply(const struct permissions *permissions, int fd);

bool file_is_standard_output(const struct stat *file);
