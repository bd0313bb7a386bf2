/* Keeps rankscope-relay running beside the host process, dynolog, and sends the relay notes. */
#pragma once

#include "ipc/dynolog/note.h"

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

/* A descriptor with its file's identity, since the host may close it and reuse the number. */
struct tracked_fd {
    int fd;
    dev_t device;
    ino_t inode;
};

static inline struct tracked_fd tracked_fd_of(int fd)
{
    struct stat status;

    return fstat(fd, &status) ? (struct tracked_fd){.fd = -1}
                              : (struct tracked_fd){fd, status.st_dev, status.st_ino};
}

static inline bool tracked_fd_is_intact(const struct tracked_fd *tracked)
{
    struct tracked_fd now = tracked_fd_of(tracked->fd);

    return now.fd >= 0 && now.device == tracked->device && now.inode == tracked->inode;
}

/* Starts the thread that runs the relay. Call it once. It reports a failure on standard error. */
int supervisor_start(void);
/* Thread-safe, and never waits. If the socket is full, the next note reports this one as lost. */
void supervisor_send(struct note note, const void *poll, const struct iovec *reply,
                     size_t reply_parts);
