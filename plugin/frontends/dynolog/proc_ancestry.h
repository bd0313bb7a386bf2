/* What /proc tells of a process that has no agent: its rank, its ancestors, and what it runs. */
#pragma once

#include "ipc/identity.h"
#include "proto/util/tenant.h"

#include <sys/types.h>

#define PROC_ANCESTRY_DEPTH 16

struct proc_ancestry {
    pid_t pid;
    uid_t uid;
    struct container container;
    uint64_t start_ticks;

    /* The process, then its ancestors, ended by 0. `pids` has their numbers in the monitor's PID
     * namespace, and `own_pids` the number that each has in its own namespace. */
    pid_t pids[PROC_ANCESTRY_DEPTH], own_pids[PROC_ANCESTRY_DEPTH];
    struct identity identity;
    bool has_environment; /* the process's environment could be read */
    bool has_agent, runs_launcher, runs_compiler;
};

static inline tenant_id proc_ancestry_tenant(const struct proc_ancestry *ancestry)
{
    return tenant_of(ancestry->uid, &ancestry->container);
}

/* Lists the process and then its ancestors; the last may be unreadable. Returns the count. */
size_t proc_ancestry_list(pid_t pid, pid_t *pids, size_t max);
/* Fills in a struct proc_ancestry whose first four members are set. Run it as a background task,
 * because reading another process's memory can block. */
void proc_ancestry_read(void *ancestry);
