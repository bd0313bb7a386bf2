/*
 * A trace file that a command writes, and that only its owner may read. What has been written can
 * be read, even if more never comes.
 */
#pragma once

#include "proto/util/base.h"

struct output {
    const char *path;
    int fd;
    int open_errno;       /* if the disk had no room even for an empty file; every write fails */
    uint64_t size;        /* what has been written */
    uint64_t start;       /* the size of a file that standard output appends to */
    bool is_regular;      /* not a pipe or a device */
    bool is_stdout;       /* which keeps its mode */
    bool is_new, has_old; /* we have made the file; it is an older one, still as it was */
};

/*
 * "-" is standard output. Exits if the file cannot be made, unless that is for want of room. One
 * that exists is replaced at the first write.
 */
void output_open(struct output *output, const char *path);
/* After a failure, a regular file has none of the data. */
int output_write(struct output *output, const void *data, size_t size, error_text *error);
/*
 * The same, but it fails while the disk still has room (see disk_room.h). It also sets a little
 * space aside, so that output_write() can end the file even if others fill the disk.
 */
int output_write_if_room(struct output *output, const void *data, size_t size, error_text *error);
/* Takes back all but the first `size` bytes. False if it cannot, as with a pipe. */
bool output_truncate(struct output *output, uint64_t size);
/* For a command that has failed before it wrote anything: leaves things as they were. */
void output_abandon(struct output *output);
int output_close(struct output *output, error_text *error);
