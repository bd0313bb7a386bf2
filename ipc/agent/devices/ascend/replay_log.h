/* Names and unaging records, which a restarted monitor reads again. Needs a started agent. */
#pragma once

#include <rankscope/device.h>
#include <stdbool.h>

/* Sets the log up, once. A forked child takes over the definitions of its parent. */
void replay_log_start(void);
/* Whether `value` is the last that was defined under this key. */
bool replay_log_has(enum rankscope_channel channel, uint64_t key, uint64_t value);
/* Adds a whole line or record that holds until another with its key replaces it. */
void replay_log_define(enum rankscope_channel channel, uint64_t key, uint64_t value,
                       const void *data, size_t size);
/* Adds an unaging record, which takes effect at this place among the ring's records. */
void replay_log_add_report(enum rankscope_channel channel, const void *record, size_t size);
