/* The Ascend runtime's dictionaries of names. */
#pragma once

#include <rankscope/device.h>

/* Takes any piece of a dictionary. An empty one ends its last line. Needs a started agent. */
void names_put_bytes(enum rankscope_channel channel, const char *data, size_t size);
