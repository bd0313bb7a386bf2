/* The files that a command reads: which of them differ, and who may read what is made of them. */
#pragma once

#include "proto/util/base.h"

#include <sys/stat.h>

/* Lists of paths end with NULL. A path that cannot be opened is left for its reader to report. */

size_t inputs_count(char *const *paths);
/*
 * Leaves out each file that an earlier path names too, or that has the same bytes as an earlier
 * one. Free the list, whose paths are borrowed. Exits when out of memory.
 */
char **inputs_distinct(char *const *paths);

/* Who, beside its owner, may read or write a file. */
struct permissions {
    mode_t mode; /* the bits of the group and of others */
    gid_t group; /* whom the group's bits are for, if there are any */
};

/* What all of the files, and the umask, allow. What comes through a pipe counts as private. */
struct permissions inputs_permissions(char *const *paths);
/* Takes away what the file at `path` does not allow. */
void permissions_limit(struct permissions *permissions, const char *path);
/* Gives a file or a folder, which was created private, the mode that they allow it. */
void permissions_apply(const struct permissions *permissions, int fd);

bool files_are_same(const struct stat *a, const struct stat *b);
bool file_is_standard_output(const struct stat *file);
