/* Compares a file's size with the free space, and with the limit on file size. */
#include "proto/disk_room.h"

#include "proto/text.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#define MAX_RESERVE_BYTES (UINT64_C(100) << 30)

int disk_room_check(int fd, uint64_t more_bytes, error_text *error)
{
    uint64_t size, free_bytes, left_bytes, reserve_bytes, allowed_bytes;
    struct statvfs disk;
    struct rlimit limit;
    struct stat file;

    if (fstat(fd, &file) || !S_ISREG(file.st_mode))
        return 0;
    size = (uint64_t)file.st_size + more_bytes;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
        return fail(error, -EFBIG, "`ulimit -f` allows a file only %s",
                    text_of_size(limit.rlim_cur).text);
    /* Some file systems, such as ramfs, give no size. */
    if (fstatvfs(fd, &disk) || !disk.f_blocks)
        return 0;
    free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    left_bytes = free_bytes - MIN(free_bytes, more_bytes);
    reserve_bytes = MIN((uint64_t)disk.f_blocks * disk.f_frsize / 10, MAX_RESERVE_BYTES);
    allowed_bytes = left_bytes >= reserve_bytes ? left_bytes : left_bytes / 100;
    if (size > allowed_bytes)
        return fail(error, -ENOSPC, "the disk has only %s free", text_of_size(free_bytes).text);
    return 0;
}
