/*
 * The fallback for a process that may start no thread: the trainer's own calls register it. The
 * monitor then reads the ring, but can ask for nothing.
 */
#pragma once

/* Both need the lock. A restart first tries to start the agent's thread again. */
void threadless_register(void);
void threadless_restart(void);
/* Without the lock, at each step: now and then, retries the thread and looks for a new monitor. */
void threadless_poll(void);
