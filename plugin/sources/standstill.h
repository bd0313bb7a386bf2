/*
 * Counters for a trainer whose step is overdue. Buffered I/O and busy worker processes leave no
 * kernel event, and tell a rank that is saving or preparing data from one that is stuck.
 */
#pragma once

#include "plugin/sources/private.h"

/* Call it about four times a second. It reads /proc only for trainers that are late. */
void standstill_sample(struct collector *collector);
