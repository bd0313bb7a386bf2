/*
 * The agent's thread registers with each monitor that appears, and polls it for requests. If that
 * thread cannot start, the trainer's own calls register instead. The monitor then reads the ring,
 * but cannot send requests.
 */
#pragma once

#include "control.pb-c.h"
#include "ipc/agent/common.h"
#include "ipc/identity.h"

/* Both callbacks run on the agent's thread, with the agent's lock held. */
struct link_listener {
    /* What the monitor wants now. It is all zeros when the monitor has gone. */
    void (*on_state)(const Rankscope__V1__AgentState *wanted);
    void (*on_idle)(void); /* about once a second while connected; may be NULL */
    struct link_listener *next;
};

/* Whether the agent's thread could not be started. It may be read without the lock. */
extern HIDDEN bool link_lacks_thread;

/* Call it from a constructor. The listener is never removed, so it must be static. */
void link_listen(struct link_listener *listener);
/* These three need the agent's lock. link_restart() reconnects and registers as `identity`. */
void link_start(void);
void link_restart(const struct identity *identity);
void link_register_without_thread(void);
/* If `link_lacks_thread`, retries the thread and looks for a new monitor. Call without the lock. */
void link_retry_if_due(void);
