/* A descriptor that is checked before use: a trainer may close it and reuse its number. */
#pragma once

#include "proto/util/base.h"

#include <fcntl.h>
#include <sys/stat.h>

struct owned_fd {
    int number;
    dev_t device;
    ino_t inode; /* 0: none */
};

/* Takes ownership of `number`. Returns its possibly new number, or -errno with errno also set. */
static inline int owned_fd_take(struct owned_fd *fd, int number)
{
    struct stat status;

    /* Move off 0 to 2, or a trainer that has closed its stdout would print into our file. */
    if (number <= STDERR_FILENO) {
        int low = number;

        number = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    if (number < 0 || fstat(number, &status))
        return -errno;
    *fd = (struct owned_fd){number, status.st_dev, status.st_ino};
    return number;
}

static inline bool owned_fd_is_ours(const struct owned_fd *fd)
{
    struct stat status;

    if (!fd->inode || fstat(fd->number, &status))
        return false;
    return status.st_dev == fd->device && status.st_ino == fd->inode;
}

static inline void owned_fd_close(struct owned_fd *fd)
{
    if (owned_fd_is_ours(fd))
        close(fd->number);
    fd->inode = 0;
}
