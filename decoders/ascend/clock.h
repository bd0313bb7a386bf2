/* Converts the ticks of a device's or the host's counter to Unix time. */
#pragma once

#include "proto/record/activity.h"

#include <rankscope/device.h>

/* A longer span must have a corrupt timestamp. */
#define MAX_DEVICE_SPAN_NS (SECOND_NS * 3600 * 24 * 7)

/* Rounds to nearest. Whole seconds are split off to avoid a 128-bit division. */
static inline unsigned __int128 clock_ticks_to_ns(uint64_t ticks, uint64_t frequency_hz)
{
    if (frequency_hz > UINT64_MAX / (SECOND_NS + 1))
        return ((unsigned __int128)ticks * SECOND_NS + frequency_hz / 2) / frequency_hz;
    return (unsigned __int128)(ticks / frequency_hz) * SECOND_NS +
           (ticks % frequency_hz * SECOND_NS + frequency_hz / 2) / frequency_hz;
}

/* The Unix time of a counter value, or -1 if the clock is not set or the time is out of range. */
static inline int64_t clock_to_unix_ns(const struct rankscope_clock *clock, uint64_t ticks)
{
    uint64_t since = ticks - clock->ticks;
    __int128 ns = clock->unix_ns;

    if (!clock->frequency_hz)
        return -1;
    if ((int64_t)since >= 0)
        ns += (__int128)clock_ticks_to_ns(since, clock->frequency_hz);
    else
        ns -= (__int128)clock_ticks_to_ns(-since, clock->frequency_hz);
    return ns < 0 || ns > MAX_TIME_NS ? -1 : (int64_t)ns;
}

static inline bool span_is_plausible(int64_t start_ns, int64_t end_ns)
{
    return start_ns >= 0 && end_ns >= start_ns && end_ns - start_ns <= MAX_DEVICE_SPAN_NS;
}
