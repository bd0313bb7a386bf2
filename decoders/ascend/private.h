/* What the decoder's stages share: their containers, their limits, and where records go. */
#pragma once

#include "decoders/ascend/clock.h"
#include "proto/util/bound.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

struct output {
    activity_sink sink;
    void *context;
};

static inline void output_record(const struct output *output, activity_t *activity)
{
    activity->unix_time = true;
    output->sink(output->context, activity);
}

/* Emits a Gap record, unless `lost` is 0. */
static inline void output_gap(const struct output *output, const char *source, uint64_t lost,
                              int64_t start_ns, int64_t end_ns)
{
    if (lost) {
        activity_t gap = activity_gap(source, lost, start_ns, end_ns);

        output_record(output, &gap);
    }
}
