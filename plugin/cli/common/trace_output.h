/*
 * A trace file that a command writes, and that only its owner may read. Writes are unbuffered, so
 * the file is readable even if the command is killed.
 */
#pragma once

#include "proto/util/base.h"

/*
 * "-" is standard output. Exits if the file cannot be created, unless the disk is full: then every
 * write fails. An existing file is replaced at the first write. The path is borrowed.
 */
struct trace_output *trace_output_open(const char *path);
/* Frees `output`. A new file with nothing written is removed, so a failed command leaves none. */
int trace_output_close(struct trace_output *output, error_text *error);

/* After a failure, a regular file is truncated to its size before the call. */
int trace_output_write(struct trace_output *output, const void *data, size_t size,
                       error_text *error);
/*
 * Like trace_output_write(), but fails before the disk is full (see disk_room.h). It also reserves
 * a little space, so that trace_output_write() can end the file even if others fill the disk.
 */
int trace_output_write_if_room(struct trace_output *output, const void *data, size_t size,
                               error_text *error);
/* Discards all but the first `size` bytes written. Always fails for a pipe or a device. */
int trace_output_truncate(struct trace_output *output, uint64_t size);

uint64_t trace_output_size(const struct trace_output *output);
/* Whether the output is a regular file, and not standard output. */
bool trace_output_is_named_file(const struct trace_output *output);
