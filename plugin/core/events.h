/* libevent's timers in nanoseconds. */
#pragma once

#include "proto/util/base.h"

#include <event2/event.h>

/* Rounds up, so that a timer never fires early. */
static inline struct timeval timeval_of(int64_t ns)
{
    ns = MAX(ns, 0) + US_NS - 1;
    return (struct timeval){ns / SECOND_NS, ns % SECOND_NS / US_NS};
}

/* timer_add() and event_destroy() accept the NULL of a failed event_new(). */
static inline int timer_add(struct event *event, int64_t delay_ns)
{
    const struct timeval delay = timeval_of(delay_ns);

    return event && !event_add(event, &delay) ? 0 : -ENOMEM;
}

static inline void event_destroy(struct event *event)
{
    if (event)
        event_free(event);
}
