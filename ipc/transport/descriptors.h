/* Reserves descriptors for the monitor's own work: /proc, rings, and the probes' links. */
#pragma once

#include <stdbool.h>

/*
 * Each value is the multiple of the reserve that must be free. New connections are therefore
 * stopped first, and peers that are already connected can still register.
 */
enum descriptor_use {
    FOR_A_PROCESS = 1,
    FOR_A_CONNECTION,
};

bool descriptors_are_spare(enum descriptor_use use);
