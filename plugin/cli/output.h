/* A trace file that a command writes. What has been written can be read, even if more never comes.
 */
#pragma once

#include "proto/base.h"

struct output {
    const char *path;
    int fd;
    uint64_t size;
    bool is_new, must_empty;
};

/* "-" is standard output. Exits if the file cannot be made. One that exists is emptied at the first
 * write. */
void output_open(struct output *output, const char *path);
int output_write(struct output *output, const void *data, size_t size, error_text *error);
/* For a command that has failed before it wrote anything: leaves things as they were. */
void output_abandon(struct output *output);
int output_close(struct output *output, error_text *error);
