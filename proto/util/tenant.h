/* Identifies who owns a process. A uid is not enough: a container's root is not the host's root. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#define UNKNOWN_CONTAINER INT32_MAX

/*
 * The outermost PID namespace below the monitor's, or else the outermost user namespace. All zeros
 * is the host: the monitor's own namespaces.
 */
struct container {
    uint32_t serial; /* unique, whereas an inode number may be reused */
    uint32_t inode;
    uid_t maker; /* the user who made it without privilege; else 0 */
};

/* The unit that quotas apply to. On the host it is the uid. */
typedef uint64_t tenant_id;

static inline bool container_is_host(const struct container *container)
{
    return !container->serial;
}

/*
 * A process's tenant. A container counts as its unprivileged maker, who could make any number of
 * them, or else as one tenant, since the container's root can take any uid.
 */
static inline tenant_id tenant_of(uid_t uid, const struct container *container)
{
    if (container_is_host(container))
        return uid;
    if (container->maker)
        return container->maker;
    /* Use the inode: a container with no trainer could get a new serial by connecting again. */
    return (tenant_id)(container->inode ? container->inode : UNKNOWN_CONTAINER) << 32;
}

/* Root on the host. */
static inline bool tenant_is_root(tenant_id tenant)
{
    return !tenant;
}

/* Root and the monitor's own user may exceed a tenant's share. */
static inline bool tenant_is_trusted(tenant_id tenant)
{
    return tenant_is_root(tenant) || tenant == geteuid();
}
