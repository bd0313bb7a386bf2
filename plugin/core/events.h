/* Conveniences for libevent's timers and events. Both accept the NULL of a failed event_new(). */
#pragma once

#include "plugin/sources/collector.h"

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
