/* Keeps descriptors in hand for the monitor's own work: /proc, rings, and the probes' links. */
#pragma once

#include <stdbool.h>

/* Each stops earlier than the one before, so that those who have connected can still register. */
enum descriptor_use {
    FOR_A_PROCESS = 1,
    FOR_A_CONNECTION,
};

bool descriptors_are_spare(enum descriptor_use use);
