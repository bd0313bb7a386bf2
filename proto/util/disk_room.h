/* Checks that a file can grow without using the disk space that a job needs for its checkpoints. */
#pragma once

#include "proto/util/base.h"

/*
 * Returns 0 if `more_bytes` may be added to the file, as always for a pipe or a device. Otherwise
 * -ENOSPC, -EDQUOT, or -EFBIG for `ulimit -f`, with a message that does not name the file.
 *
 * A tenth of the file system, at most 100 GiB, is a reserve. While more than that is free, a file
 * may be as large as the space that it leaves free. Otherwise it may take 1% of that space.
 */
int disk_room_check(int fd, uint64_t more_bytes, error_text *error);
