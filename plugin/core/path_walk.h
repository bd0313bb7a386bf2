/* Opens a directory that a user has named, one component at a time, following no symbolic link. */
#pragma once

#include "proto/util/base.h"

#include <limits.h>
#include <sys/stat.h>

struct path_walk {
    int fd; /* where to start; then the last directory reached. The caller always closes it */
    bool makes_directories;
    /* Optional. It must accept every directory on the way, the first and the last included. */
    bool (*is_trusted)(const struct stat *directory, const void *context);
    const void *context;

    char path[PATH_MAX]; /* of `fd`, from the start, with a slash before each component */
    const char *name;    /* the component at which it failed; it points into `names` */
    enum {
        PATH_WALK_OPEN,
        PATH_WALK_MKDIR,
        PATH_WALK_TRUST
    } failed_step;
};

/* Walks, and modifies, the path `names`, which must hold no "..". A symlink gives -ENOTDIR. */
int path_walk(struct path_walk *walk, char *names);
