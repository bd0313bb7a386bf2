/* What all modules of the agent share: memory that fork wipes, one lock, and starting threads. */
#pragma once

#include "proto/util/base.h"

#include <pthread.h>

/* For a variable that hot paths read: it is addressed directly, not through the GOT. */
#define HIDDEN __attribute__((visibility("hidden")))

/*
 * Points a module's state pointer at zeroed memory when the library loads. A fork zeroes it again,
 * so a child starts as a process that has never called the agent; plain statics are inherited.
 * If that memory cannot be mapped, all such pointers stay NULL and the agent never starts.
 */
#define WIPED_ON_FORK(pointer)                                                                     \
    __attribute__((constructor(102))) static void allocate_##pointer(void)                         \
    {                                                                                              \
        (pointer) = agent_state_alloc(sizeof(*(pointer)));                                         \
    }
void *agent_state_alloc(size_t size);
/* For the child's fork handler: zeroes all states if `needs_wipe`, and resets the agent's lock. */
void agent_state_reset(bool needs_wipe);

/* Guards each module's state, unless the module says otherwise. Never held across a wait. */
void agent_lock(void);
void agent_unlock(void);
/* Returns 0, or -EBUSY if the lock is still taken after `timeout_ns`, which may be 0. */
int agent_try_lock(int64_t timeout_ns);
/* Exit handlers use a timeout: exit() in a signal handler may interrupt the lock's holder. */
#define EXIT_LOCK_TIMEOUT_NS SECOND_NS

/* The condition variable of the agent's lock. agent_wait_until() returns 0 or -ETIMEDOUT. */
void agent_broadcast(void);
int agent_wait_until(int64_t deadline_ns);

/* Starts a detached thread that takes none of the trainer's signals. */
int agent_start_thread(void *(*run)(void *));
