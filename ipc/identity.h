/* Who a process is in its job, from what it says and from what its launcher set. */
#pragma once

#include "ipc/sp.h"

#include <rankscope/agent.h>

#define DEFAULT_JOB "default"

struct identity {
    char job[MAX_JOB_BYTES + 1];
    uint32_t rank, attempt, local_rank, world_size, device_id;
    uint32_t environment_rank;
    bool has_device, has_environment_rank;
    bool rank_is_default;
    bool automatic; /* the program did not ask to register */
    bool forked;    /* this is the identity of the process that it was forked from */
};

/* `given` is NULL for an automatic registration. */
void identity_resolve(struct identity *identity, const struct rankscope_identity *given);
/* The same for another process, whose variables are each ended by a NUL. */
void identity_resolve_in(struct identity *identity, const struct rankscope_identity *given,
                         const char *variables, size_t size);
/* Whether registering as one would change nothing after registering as the other. */
bool identity_equals(const struct identity *a, const struct identity *b);
