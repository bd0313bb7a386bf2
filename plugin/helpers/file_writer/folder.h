/* A directory in the trainer's view of the file system. No symbolic link is ever followed. */
#pragma once

#include "proto/util/base.h"

#include <limits.h>

struct folder {
    int fd;
    char path[PATH_MAX];
};

/* Opens the first `length` bytes of `path`, which has no "." or "..", beneath `root_fd`. */
int folder_open(struct folder *folder, int root_fd, const char *path, size_t length,
                bool makes_directories, error_text *error);
/* Fails if anything has that name. */
int folder_check_free(const struct folder *folder, const char *name, error_text *error);
/* Returns the descriptor of a new file. */
int folder_create(const struct folder *folder, const char *name, error_text *error);
/* Fails if `to` exists. */
int folder_rename(const struct folder *folder, const char *from, const char *to, error_text *error);
/* Fails with errno, and the message "cannot VERB PATH/NAME: why". */
int folder_fail(const struct folder *folder, const char *verb, const char *name, error_text *error);
