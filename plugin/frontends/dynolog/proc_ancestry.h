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

    /* The process and its ancestors, in the host's PID namespace and their own; 0 ends them. */
    pid_t pids[PROC_ANCESTRY_DEPTH], own_pids[PROC_ANCESTRY_DEPTH];
    struct identity identity;
    bool has_environment; /* it could be read */
    bool has_agent, runs_launcher, runs_compiler;
};

static inline tenant_id proc_ancestry_tenant(const struct proc_ancestry *ancestry)
{
    return tenant_of(ancestry->uid, &ancestry->container);
}

/* Lists the process and then its ancestors; the last may be unreadable. Returns the count. */
size_t proc_ancestry_list(pid_t pid, pid_t *pids, size_t max);
/* A background task, as it may block on the process's memory. Set the first four members. */
void proc_ancestry_read(void *ancestry);
