/* A process's job and rank, from what it gives and from its launcher's environment variables. */
#pragma once

#include "ipc/transport/sp.h"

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
/*
 * The same for another process, whose variables are each ended by a NUL. Unless `pid` is 0, it may
 * also read the command line of that process's launcher.
 */
void identity_resolve_of(struct identity *identity, const struct rankscope_identity *given,
                         pid_t pid, const char *variables, size_t size);
/* Reads /proc/PID/FILE and adds a NUL. Returns the length, which is 0 if it cannot be read. */
size_t identity_read_proc(pid_t pid, const char *file, char *out, size_t size);
/* Whether `name` is that of a Slurm job or step, whose parts are named `name`, a dot, and more. */
bool job_name_has_parts(const char *name);
/* Whether `--job wanted` means this job: itself, or a part of it, as 123.0 is of 123. */
bool job_name_selects(const char *wanted, const char *job);
/* Whether a process named `job` would have been named `earlier` before it set MASTER_ADDR. */
bool job_name_adds_address(const char *job, const char *earlier);
/* Whether registering as one would change nothing after registering as the other. */
bool identity_equals(const struct identity *a, const struct identity *b);
