/* Keeps rankscope-relay running beside the host, and hands it notes. */
#pragma once

#include "ipc/dynolog/note.h"

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

/* A descriptor that the host may close, and then use again for something else. */
struct held {
    int fd;
    dev_t device;
    ino_t inode;
};

static inline struct held held_of(int fd)
{
    struct stat status;

    return fstat(fd, &status) ? (struct held){.fd = -1}
                              : (struct held){fd, status.st_dev, status.st_ino};
}

static inline bool held_is_intact(const struct held *held)
{
    struct held now = held_of(held->fd);

    return now.fd >= 0 && now.device == held->device && now.inode == held->inode;
}

/* Call it once. It says on standard error why it fails. */
int supervisor_start(void);
/* Never waits: a note that finds no room is counted in the next. Any thread may call it. */
void supervisor_tell(struct note note, const void *poll, const struct iovec *reply,
                     size_t reply_parts);
