/*
 * A new thread inherits its creator's signal mask. Block signals while creating one, and during the
 * first call of nng, which creates many, so that none takes a signal meant for the host program.
 */
#pragma once

#include <pthread.h>
#include <signal.h>

static inline void signals_block(sigset_t *before)
{
    sigset_t all;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, before);
}

static inline void signals_restore(const sigset_t *before)
{
    pthread_sigmask(SIG_SETMASK, before, NULL);
}

/* Starts a thread that takes no signal. Returns 0 or a negative errno. */
static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *context)
{
    sigset_t before;

    signals_block(&before);
    int result = pthread_create(thread, NULL, run, context);
    signals_restore(&before);
    return -result;
}
