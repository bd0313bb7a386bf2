/*
 * What the files of this folder share, lowest layer first. docs/ascend.md defines the terms. A
 * "slot" is where the Ascend runtime keeps one callback of a "collector", which takes its reports.
 */
#pragma once

#include "ipc/agent/agent.h"
#include "ipc/agent/devices/ascend/ascend.h"
#include "ipc/agent/devices/ascend/runtime_abi.h"
#include "ipc/agent/devices/live.h"

#include <rankscope/reporter.h>

/* channels.c. Its functions, and those of replay_log.c and names.c, need a started agent. */
/* Writes `raw.size` bytes. If the ring is full, the channel's next write is marked `after_drop`. */
int channel_put(struct ring_raw raw, const void *data);
/* Writes a whole record or line of a host channel. If the ring is full, it is counted as lost. */
void channel_put_report(enum rankscope_channel channel, const void *data, size_t size);

/* replay_log.c: names and unaging records, which a restarted monitor reads again. */
/* Sets the log up, once. A forked child takes over the definitions of its parent. */
void replay_log_start(void);
/* Whether `value` is the last that was defined under this key. */
bool replay_log_has(enum rankscope_channel channel, uint64_t key, uint64_t value);
/* Adds a whole line or record that holds until another with its key replaces it. */
void replay_log_define(enum rankscope_channel channel, uint64_t key, uint64_t value,
                       const void *data, size_t size);
/* Adds an unaging record, which takes effect at this place among the ring's records. */
void replay_log_add_report(enum rankscope_channel channel, const void *record, size_t size);

/* names.c: takes a dictionary's text, split anywhere. A `size` of 0 ends an unfinished line. */
void names_put_bytes(enum rankscope_channel channel, const char *data, size_t size);

/* clock.c: call before each report. Sends a new anchor for the host's clock if one is due. */
void host_clock_refresh(void);
/* Makes the next anchor due now. */
void host_clock_expire(void);

/* reporter.c: a bit for each device that the runtime has opened and not closed. */
uint64_t reporter_open_devices(void);
/* From now on, opening or closing a device wakes the live thread. */
void reporter_watch_devices(void);

/* runtime.c: finds the runtime, and from then on follows the commands of other profilers. */
int runtime_find(struct live_status *status);
/* Both fail with LIVE_BUSY if another profiler is active. The second is for a running source. */
int runtime_check(struct live_status *status);
int runtime_check_running(struct live_status *status);
/* While `is_ours`, a collector's start command is assumed to come from our MSPTI subscription. */
void runtime_expect_collector(bool is_ours);
/* From now on reporter_open_devices() follows the runtime. */
int runtime_watch_devices(struct live_status *status);
/* Has the runtime send its reports about a device to the agent. */
int runtime_start(uint32_t device, struct live_status *status);
void runtime_stop(uint32_t device);
/* Takes our functions out of the runtime's slots. */
void runtime_release(void);

extern const struct live_ops ascend_driver_source, ascend_mspti_source;
