/* Turns the datagrams that follow a note into a request to the monitor. */
#pragma once

#include "control.pb-c.h"
#include "ipc/dynolog/note.h"

#include <stdbool.h>

/* `size` is at least the note's `poll_size`. False if it is no poll. The config is borrowed. */
bool poll_read(const struct note *note, uint8_t *bytes, size_t size,
               Rankscope__V1__DynologPoll *request);
