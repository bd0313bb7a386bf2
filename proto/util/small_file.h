/* Reads a small file whole: a configuration, a key or a password. */
#pragma once

#include "proto/util/base.h"

#include <sys/stat.h>

/*
 * Reads at most `size` - 1 bytes, adds a NUL, and returns their number. `what` may be "". With a
 * `status` to fill, it reads only a regular file. With NULL it reads any, and waits for a pipe.
 */
int small_file_read(const char *what, const char *path, char *text, size_t size,
                    struct stat *status, error_text *error);
