/*
 * What the agent's device sources use beside <rankscope/reporter.h>, which has the table of slots
 * and the host clock's set-up.
 */
#pragma once

#include "ipc/agent/writer.h"

#include <rankscope/activity.h>
#include <rankscope/reporter.h>

/* reporter.c */
/* A bit for each device that the runtime has opened and not closed. */
uint64_t reporter_open_devices(void);
/* `watcher` is called on the runtime's thread after each change. */
void reporter_watch_devices(void (*watcher)(uint32_t device_id, bool is_open));

/* reporter_activity.c */
/*
 * Records a Kernel, API, Communication or Marker whose times are Unix times. `tid` is as this
 * process sees it, and `pid` is ignored. Returns 0, -EINVAL, -ENOTCONN or -ENOBUFS; the caller
 * need not count what was refused.
 */
int reporter_put_activity(const struct rankscope_activity *activity);
/* Counts records that a device source lost before they reached the agent: a Gap, "device". */
void reporter_count_lost(uint64_t records);

/* reporter_clock.c */
/* Called before each report: sends a new anchor for the host's clock if one is due. */
void host_clock_refresh(void);

/* device.c */
void device_put_clock(struct ring_clock clock);
/* A whole record or line of a host channel. If the ring is full, one is counted as lost. */
void device_put_report(enum rankscope_channel channel, const void *data, size_t size);

/* kept.c. These need a started agent. */
/* In a forked child, takes over the definitions of its parent. */
void kept_start(void);
/* Whether `value` is the last that was kept under this key. */
bool kept_has(enum rankscope_channel channel, uint64_t key, uint64_t value);
/* A whole line or record that holds until another with its key replaces it. */
void kept_define(enum rankscope_channel channel, uint64_t key, uint64_t value, const void *data,
                 size_t size);
/* An unaging record, which takes effect at this place among the ring's records. */
void kept_add_report(enum rankscope_channel channel, const void *record, size_t size);

/* reporter_names.c */
/* Any piece of a dictionary. An empty one ends its last line. */
void names_put_bytes(enum rankscope_channel channel, const char *data, size_t size);
