/* A process's job and rank, from what the program gives and its launcher's environment. */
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
    bool forked;    /* inherited from the process that this one was forked from */
};

/* `given` is NULL for an automatic registration. */
void identity_resolve(struct identity *identity, const struct rankscope_identity *given);
/*
 * As identity_resolve(), for another process. `variables` is its environment, with a NUL after each
 * entry. Unless `pid` is 0, the command lines of that process's ancestors may also be read.
 */
void identity_resolve_of(struct identity *identity, const struct rankscope_identity *given,
                         pid_t pid, const char *variables, size_t size);
/* Reads /proc/PID/FILE and adds a NUL. Returns the length, or 0 if the file cannot be read. */
size_t identity_read_proc(pid_t pid, const char *file, char *out, size_t size);
/* Whether `name` is a Slurm job or step, such as 123 or 123.0. Its parts are named `name`.MORE. */
bool job_name_has_parts(const char *name);
/* Whether `--job wanted` selects `job`: the same name, or a part of it, as 123.0 is of 123. */
bool job_name_selects(const char *wanted, const char *job);
/* Whether a process named `job` would have been named `earlier` before it set MASTER_ADDR. */
bool job_name_adds_address(const char *job, const char *earlier);
/* Whether `a` and `b` are so alike that a change from one to the other needs no registration. */
bool identity_equals(const struct identity *a, const struct identity *b);
