/* The child process of `rankscope run`: its environment, its signals and its exit status. */
#pragma once

#include "proto/util/base.h"

/*
 * Saves what the job must inherit, before a monitor changes it, and blocks every signal. Call it
 * before any thread is started, and the others on the same thread. Free the result with free().
 */
struct job_process *job_process_new(void);
int job_process_start(struct job_process *job, char **argv, const char *socket, error_text *error);
/* Relays signals, and stops and continues with the job. Returns its status as a shell gives it. */
int job_process_wait(struct job_process *job);
