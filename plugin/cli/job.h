/* The command that `run` runs: its environment, its signals and its exit status. */
#pragma once

#include "proto/base.h"

#include <signal.h>
#include <sys/resource.h>

struct job {
    pid_t pid;
    int exit_status; /* as a shell gives it */
    bool has_exited; /* read and set atomically */
    sigset_t mask, awaited;
    struct sigaction on_child;
    struct rlimit descriptors, locked_memory;
};

/* Notes what the job must inherit, before a monitor changes it, and blocks the signals that it
 * relays. */
void job_prepare(struct job *job);
int job_start(struct job *job, char **argv, const char *socket, error_text *error);
/* Relays signals until the job has exited. */
void job_wait(struct job *job);
