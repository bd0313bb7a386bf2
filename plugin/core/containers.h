/* Finds the container that a process is in. */
#pragma once

#include "proto/util/table.h"
#include "proto/util/tenant.h"

/*
 * Linux reuses the inode numbers of namespaces. So the namespace of each container in use is kept
 * open, with a reference count, and each new container gets a new serial. All zeros is an empty
 * set.
 */
struct containers {
    struct table held; /* by inode */
    uint32_t last_serial;
};

/*
 * The container of a process of user `uid`. Its serial is UNKNOWN_CONTAINER if the process has
 * gone, is another user's, or may not be inspected. Release it when done.
 */
struct container containers_hold(struct containers *containers, pid_t pid, uid_t uid);
/* Takes another reference to a container that is already held. */
void containers_hold_again(struct containers *containers, const struct container *container);
void containers_release(struct containers *containers, const struct container *container);

/* Whether any container may share the monitor's network namespace. Reads all of /proc. */
bool containers_may_share_our_network(void);
/* The container must be held, and must not be the host. */
bool container_has_process(const struct container *container, pid_t pid);
