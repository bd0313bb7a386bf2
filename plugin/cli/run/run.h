/* The parts of `rankscope run`: the job's process, the signals for it, and the closing table. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/table.h"

#include <stdio.h>

/*
 * job_process.c. Saves the settings that the job must inherit, before a monitor changes them, and
 * blocks every signal. Call it before any thread starts, and the next two functions on that thread.
 */
void job_process_prepare(void);
int job_process_start(char **argv, const char *socket, error_text *error);
/* Waits for the job, relaying signals and stopping when it stops. Returns a shell's exit status. */
int job_process_wait(void);

/*
 * group_signals.c detects the signals that were sent to our whole process group. A signal does not
 * say how it was sent, so an idle child in the group, the listener, reports those that it receives.
 * Call these functions from one thread, with all signals blocked. There is only one listener, and
 * it is killed if that thread exits.
 */
void group_signals_start(void);
void group_signals_stop(void);
/* Readable when the listener has received a signal, or has died. Negative with no listener. */
int group_signals_fd(void);
/* Counts the signals that the listener has received. Restarts it if it does not answer. */
void group_signals_update(void);
/* If the listener has received signal `number`, lowers that signal's count and returns true. */
bool group_signals_consume(int number);

/* run_summary.c: each trainer's steps, main stalls and losses, in a table that starts as zeros. */
int run_summary_add(void *table, const struct rankscope_trainer *trainer,
                    const activity_t *activity);
void run_summary_print(struct table *table, FILE *out);
