/* The callback that receives the decoder's records. */
#pragma once

#include "proto/record/activity.h"

struct output {
    activity_sink sink;
    void *context;
};

static inline void output_record(const struct output *output, const activity_t *activity)
{
    output->sink(output->context, activity);
}

/* Does nothing if none was lost. */
static inline void output_gap(const struct output *output, const char *source, uint64_t lost,
                              int64_t start_ns, int64_t end_ns)
{
    if (lost) {
        activity_t gap = activity_gap(source, lost, start_ns, end_ns);

        gap.unix_time = true;
        output_record(output, &gap);
    }
}
