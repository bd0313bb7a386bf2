/*
 * Detects the signals that were sent to our whole process group. A signal does not say how it was
 * sent, so an idle child in the group, the listener, reports those that it receives. A process has
 * one listener, and uses it from one thread.
 */
#pragma once

#include <stdbool.h>

/* All signals must be blocked. The listener ends with the calling thread, at the latest. */
void group_signals_start(void);
void group_signals_stop(void);
/* Readable when the listener has received a signal, or has died. Negative if there is none. */
int group_signals_fd(void);
/* Counts the signals that the listener has received. Restarts it if it does not answer. */
void group_signals_update(void);
/* Whether that signal has a count, which it then lowers by one. */
bool group_signals_consume(int number);
