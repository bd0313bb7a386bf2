/* Reads a small file whole: a configuration, a key or a password. */
#pragma once

#include "proto/util/base.h"

#include <sys/stat.h>

/*
 * Reads at most `size` - 1 bytes, adds a NUL, and returns their number or a negative errno. `what`
 * describes the file in messages, and may be "". If `status` is given, it is filled, and only a
 * regular file is read. If it is NULL, any file is read, and a pipe may block.
 */
int small_file_read(const char *what, const char *path, char *text, size_t size,
                    struct stat *status, error_text *error);
