/* The agent's thread, which registers with each monitor that appears and polls it for requests. */
#pragma once

#include "control.pb-c.h"
#include "ipc/agent/common.h"

/* Both run on the agent's thread, with the lock held. */
struct link_listener {
    /* What the monitor wants now. It is all zeros when the monitor has gone. */
    void (*on_state)(const Rankscope__V1__AgentState *wanted);
    void (*on_idle)(void); /* about once a second while connected; may be NULL */
    struct link_listener *next;
};

/* Whether the last link_start() failed. It may be read without the lock. */
extern HIDDEN bool link_lacks_thread;

/* For constructors. The listener must outlive the process. */
void link_listen(struct link_listener *listener);
/* Both need the lock. A restart drops the connection, so that the thread registers again. */
int link_start(void);
void link_restart(void);
