/* Compares a file's size with the free space, the quotas, and the limit on file size. */
#include "proto/util/disk_room.h"

#include "proto/util/text.h"

#include <sys/quota.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#define MAX_RESERVE_BYTES (UINT64_C(100) << 30)
#ifndef SYS_quotactl_fd
#define SYS_quotactl_fd 443 /* since Linux 5.14, on every architecture */
#endif

static bool has_room(uint64_t total_bytes, uint64_t free_bytes, uint64_t size, uint64_t more_bytes)
{
    uint64_t left_bytes = free_bytes - MIN(free_bytes, more_bytes);
    uint64_t reserve_bytes = MIN(total_bytes / 10, MAX_RESERVE_BYTES);

    return size <= (left_bytes >= reserve_bytes ? left_bytes : left_bytes / 100);
}

/* Applies the same rule to a quota as to a disk whose size is the quota's limit. */
static int check_quota(int fd, int type, unsigned id, uint64_t size, uint64_t more_bytes,
                       error_text *error)
{
    struct dqblk quota = {0};

    if (syscall(SYS_quotactl_fd, fd, QCMD((unsigned)Q_GETQUOTA, type), id, &quota))
        return 0;
    uint64_t total_bytes =
        KIB * (quota.dqb_bsoftlimit ? quota.dqb_bsoftlimit : quota.dqb_bhardlimit);
    uint64_t free_bytes = total_bytes - MIN(total_bytes, quota.dqb_curspace);
    if (!total_bytes || has_room(total_bytes, free_bytes, size, more_bytes))
        return 0;
    return fail(error, -EDQUOT, "the disk quota has only %s left", text_of_size(free_bytes).text);
}

int disk_room_check(int fd, uint64_t more_bytes, error_text *error)
{
    struct statvfs disk;
    struct rlimit limit;
    struct stat file;

    if (fstat(fd, &file) || !S_ISREG(file.st_mode))
        return 0;
    uint64_t size = (uint64_t)file.st_size + more_bytes;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
        return fail(error, -EFBIG, "`ulimit -f` allows a file only %s",
                    text_of_size(limit.rlim_cur).text);
    if (check_quota(fd, USRQUOTA, file.st_uid, size, more_bytes, error))
        return -EDQUOT;
    if (check_quota(fd, GRPQUOTA, file.st_gid, size, more_bytes, error))
        return -EDQUOT;
    /* Some file systems, such as ramfs, give no size. */
    if (fstatvfs(fd, &disk) || !disk.f_blocks)
        return 0;
    uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (!has_room((uint64_t)disk.f_blocks * disk.f_frsize, free_bytes, size, more_bytes))
        return fail(error, -ENOSPC, "the disk has only %s free", text_of_size(free_bytes).text);
    return 0;
}
