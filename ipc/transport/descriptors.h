/* Reserves descriptors for the monitor's own work: /proc, rings, and the probes' links. */
#pragma once

#include <stdbool.h>

/* A multiple of the reserve. Connections stop first, so that connected peers can still register. */
enum descriptor_use {
    FOR_A_PROCESS = 1,
    FOR_A_CONNECTION,
};

bool descriptors_are_spare(enum descriptor_use use);
