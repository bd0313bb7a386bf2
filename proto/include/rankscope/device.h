/* The channels and clocks that label raw Ascend profile bytes for the decoders. */
#ifndef RANKSCOPE_DEVICE_H
#define RANKSCOPE_DEVICE_H

#include <stddef.h>
#include <stdint.h>

#define RANKSCOPE_MAX_DEVICES 64
/* In place of a device id: the host's own clock. */
#define RANKSCOPE_HOST_CLOCK RANKSCOPE_MAX_DEVICES

/* A channel is a stream of bytes in one of the vendor's formats. It may be split anywhere. */
enum rankscope_channel {
    /* One of each for every device. */
    RANKSCOPE_CHANNEL_STARS = 1,
    RANKSCOPE_CHANNEL_HWTS,
    RANKSCOPE_CHANNEL_HWTS_VECTOR,
    RANKSCOPE_CHANNEL_TS_TRACK,
    RANKSCOPE_CHANNEL_STARS_V6, /* chips 15 and 16 have other STARS and TS_TRACK formats */
    RANKSCOPE_CHANNEL_TS_TRACK_V6,
    /* One of each for the process; the device id is ignored. */
    RANKSCOPE_CHANNEL_API,             /* 40-byte Api and Event reports */
    RANKSCOPE_CHANNEL_COMPACT,         /* 64-byte reports that describe one execution */
    RANKSCOPE_CHANNEL_COMPACT_UNAGING, /* 64-byte reports that stay valid */
    RANKSCOPE_CHANNEL_ADDITIONAL,      /* 256-byte reports, such as markers */
    RANKSCOPE_CHANNEL_HASH_NAMES,      /* lines of "hash:text" */
    RANKSCOPE_CHANNEL_TYPE_NAMES,      /* lines of "level_type:name" */
    RANKSCOPE_CHANNEL_TASK_NAMES,      /* lines of "name blocks task stream" */
};

/* Anchors a counter to the wall clock: it read `ticks` at `unix_ns`. */
struct rankscope_clock {
    size_t size;        /* sizeof(struct rankscope_clock) */
    uint32_t device_id; /* or RANKSCOPE_HOST_CLOCK */
    uint32_t pid;       /* host only: whose reports these are; 0 for the caller's own */
    uint64_t frequency_hz;
    uint64_t ticks;
    int64_t unix_ns;
};

#endif
