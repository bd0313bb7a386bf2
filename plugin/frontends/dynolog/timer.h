/* libevent's timeouts, in nanoseconds. */
#pragma once

#include "plugin/sources/collector.h"

/* Accepts the NULL of a failed event_new(), and gives -ENOMEM for it. */
static inline int timer_add(struct event *event, int64_t delay_ns)
{
    const struct timeval delay = timeval_of(delay_ns);

    return event && !event_add(event, &delay) ? 0 : -ENOMEM;
}
