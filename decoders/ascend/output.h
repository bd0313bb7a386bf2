/* Where the decoders' records go. */
#pragma once

#include "proto/record/activity.h"

struct outlet {
    activity_sink sink;
    void *context;
};

static inline void outlet_give(const struct outlet *outlet, const activity_t *activity)
{
    outlet->sink(outlet->context, activity);
}

/* Does nothing if none was lost. */
static inline void outlet_give_gap(const struct outlet *outlet, const char *source, uint64_t lost,
                                   int64_t start_ns, int64_t end_ns)
{
    if (lost) {
        activity_t gap = activity_gap(source, lost, start_ns, end_ns);

        gap.unix_time = true;
        outlet_give(outlet, &gap);
    }
}
