/* The command that `run` runs: its environment, its signals and its exit status. */
#pragma once

#include "plugin/cli/run/group_signals.h"
#include "proto/util/base.h"

#include <signal.h>
#include <sys/resource.h>

struct job {
    pid_t pid;
    int exit_status; /* as a shell gives it */
    bool has_exited; /* read and set atomically */

    /* What it inherits. */
    sigset_t mask;
    struct sigaction on_child;
    struct rlimit descriptors, locked_memory, cpu_time;

    int signal_fd; /* readable while this process has a signal pending */
    struct group_signals group_signals;
    int stopped_by;   /* the signal that has stopped it; 0 while it runs */
    int stop_request; /* the last SIGTSTP, SIGTTIN or SIGTTOU for us, until a SIGCONT; or 0 */
    bool stop_is_from_terminal;
};

/*
 * Notes what the job must inherit, before a monitor changes it, and blocks every signal. Call it
 * before any thread is started, and the other two on the same thread.
 */
void job_prepare(struct job *job);
int job_start(struct job *job, char **argv, const char *socket, error_text *error);
/* Relays signals, and stops and continues with the job, until that has exited. */
void job_wait(struct job *job);
