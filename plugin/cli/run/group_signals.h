/*
 * Tells which signals were sent to our whole process group. Nothing in a signal says how it was
 * sent, so an idle process stands by in the group and reports those that it gets.
 */
#pragma once

#include <signal.h>
#include <sys/types.h>

struct group_signals {
    pid_t pid; /* 0 if it could not be started */
    int fd;    /* readable when it has had a signal, or has died; negative without a pid */
    unsigned starts;
    unsigned seen[NSIG]; /* how many of each signal it has had; the caller takes from these */
};

/* All signals must be blocked. The witness ends with the calling thread, at the latest. */
void group_signals_start(struct group_signals *group_signals);
void group_signals_stop(struct group_signals *group_signals);
/* Adds every signal that it has had by now to `seen`. One that does not answer is replaced. */
void group_signals_update(struct group_signals *group_signals);
