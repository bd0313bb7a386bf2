/* Whether a file may grow without taking the room that a job needs for its checkpoints. */
#pragma once

#include "proto/util/base.h"

/*
 * Returns 0 if `more_bytes` may be added to the file, as always for a pipe or a device. Otherwise
 * it returns -ENOSPC, or -EFBIG for `ulimit -f`, with a reason that does not name the file.
 *
 * The reserve is a tenth of the file system, and at most 100 GiB. Outside it, a file may grow until
 * it is as large as the space that it leaves free. Inside it, a file may have 1% of that space.
 */
int disk_room_check(int fd, uint64_t more_bytes, error_text *error);
