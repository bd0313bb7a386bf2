/* The devices that the Ascend runtime has reported. <rankscope/reporter.h> has its other slots. */
#pragma once

#include <rankscope/reporter.h>
#include <stdbool.h>

/* A bit for each device that the runtime has opened and not closed. */
uint64_t reporter_open_devices(void);
/* From now on each change wakes the live thread. */
void reporter_watch_devices(void);
