/* Controls the Ascend runtime's reports, for the two live sources. */
#pragma once

#include "ipc/agent/devices/live.h"

extern const struct live_ops ascend_driver_source, ascend_mspti_source;

/* Finds the runtime, and from then on follows the commands of other profilers. */
int runtime_find(struct live_status *status);
/* Both fail with LIVE_BUSY while another profiler uses the runtime: before a start, and after. */
int runtime_check(struct live_status *status);
int runtime_check_running(struct live_status *status);
/* While it is set, a collector's commands are taken for those of our own MSPTI subscription. */
void runtime_expect_collector(bool is_ours);
/* From now on reporter_open_devices() follows the runtime. */
int runtime_watch_devices(struct live_status *status);
/* Has the runtime send its reports about a device to the agent. */
int runtime_start(uint32_t device, struct live_status *status);
void runtime_stop(uint32_t device);
/* Takes our functions out of the runtime's slots. */
void runtime_release(void);
