/* Finds the container that a process is in. */
#pragma once

#include "proto/util/table.h"
#include "proto/util/tenant.h"

/*
 * The kernel gives the inode number of a namespace that has ended to the next one. So each
 * container in use is kept open, and one that comes later gets another serial. All zeros is an
 * empty set.
 */
struct containers {
    struct table held; /* by inode */
    uint32_t last_serial;
};

/*
 * The container of a process of user `uid`. Its serial is UNKNOWN_CONTAINER if the process has
 * gone, is another user's, or may not be looked at. Release it when done.
 */
struct container containers_hold(struct containers *containers, pid_t pid, uid_t uid);
/* Holds it once more. It must be held already. */
void containers_hold_again(struct containers *containers, const struct container *container);
void containers_release(struct containers *containers, const struct container *container);

/* Whether a process in any container has the monitor's network. It reads all of /proc. */
bool containers_may_share_our_network(void);
/* The container must be held, and must not be the host. */
bool container_has_process(const struct container *container, pid_t pid);
