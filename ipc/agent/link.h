/*
 * The agent's thread registers with each monitor that appears, and polls it for requests. If no
 * thread can start, the trainer's calls register: a monitor reads the ring, but can ask nothing.
 */
#pragma once

#include "control.pb-c.h"
#include "ipc/agent/common.h"
#include "ipc/identity.h"

/* Both run on the agent's thread, with the lock held. */
struct link_listener {
    /* What the monitor wants now. It is all zeros when the monitor has gone. */
    void (*on_state)(const Rankscope__V1__AgentState *wanted);
    void (*on_idle)(void); /* about once a second while connected; may be NULL */
    struct link_listener *next;
};

/* Whether the agent's thread could not be started. It may be read without the lock. */
extern HIDDEN bool link_lacks_thread;

/* For constructors. The listener must outlive the process. */
void link_listen(struct link_listener *listener);
/* These three need the lock. A restart drops the connection, and registers under `identity`. */
void link_start(void);
void link_restart(const struct identity *identity);
void link_register_without_thread(void);
/* Without the lock, while the thread is lacking: retries it, and looks for a new monitor. */
void link_retry_if_due(void);
