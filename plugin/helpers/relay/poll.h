/* Turns the datagrams that follow a note into a request to the monitor. */
#pragma once

#include "control.pb-c.h"
#include "ipc/dynolog/note.h"

#include <stdbool.h>

/*
 * Returns false if the datagram is not a poll. `size` must be at least the note's `poll_size`. The
 * request's config points into `bytes`.
 */
bool poll_read(const struct note *note, uint8_t *bytes, size_t size,
               Rankscope__V1__DynologPoll *request);
