/* Records that a vendor's source has already decoded. */
#pragma once

#include <rankscope/activity.h>

/*
 * Records a Kernel, API, Communication or Marker whose times are Unix times. `tid` is as this
 * process sees it. Only the fields that activity.c copies into the ring are kept: a Kernel's
 * `kernel_name`, `op`, `op_type` and core times are not. Any other kind is counted as lost.
 */
void device_put_activity(const struct rankscope_activity *activity);
/* Counts records lost before they reached the agent. They become a Gap named "device". */
void device_count_lost(uint64_t records);
