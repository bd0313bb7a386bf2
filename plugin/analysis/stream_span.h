/* What a span between two timing events says of the device, for the tools and for the verdict. */
#pragma once

#include "proto/record/activity.h"

#include <string.h>

/* A queue that is so long at a span's end has not been empty for long in it. */
#define LONG_QUEUE_NS (10 * MS_NS)

static inline bool stream_span_is(const activity_t *span, const char *name)
{
    return !strcmp(span->name, name);
}

/* When the host had queued all of it. From then on the device was surely busy. */
static inline int64_t stream_span_queued_at_ns(const activity_t *span)
{
    return span->end_ns - (int64_t)MIN(span->queued_ns, (uint64_t)span->end_ns);
}

/*
 * Whether it was busy before that too, which is likely if the host ended well ahead. Outside phases
 * hosts launch little, so there it must also have begun ahead, and kept most of that lead.
 */
static inline bool stream_span_seems_busy(const activity_t *span, int64_t start_lead_ns)
{
    int64_t launching_ns = stream_span_queued_at_ns(span) - span->start_ns;
    int64_t lead_ns = span->end_ns - stream_span_queued_at_ns(span);
    bool began_ahead = start_lead_ns >= launching_ns / 32;

    if (launching_ns <= 0)
        return true;
    if (stream_span_is(span, STREAM_OTHER))
        return began_ahead && lead_ns >= MAX(start_lead_ns / 2, launching_ns / 32);
    return lead_ns >= MIN(launching_ns / (began_ahead ? 32 : 8), LONG_QUEUE_NS);
}
