/*
 * Adds up a trainer's short Linux spans into Sum records that cross no boundary, such as a step's
 * end. The probes cannot do this, because only the monitor also sees the agent's spans.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* Set `sink` and `context`; the rest starts as zeros. */
struct span_aggregator {
    activity_sink sink;
    void *context;
    struct buffer spans;      /* not yet summed, as boundaries among them may be unread */
    struct buffer boundaries; /* of int64_t */
    int64_t horizon_ns;       /* the boundaries before it have been forgotten */
    struct table sums;
};

void span_aggregator_add_span(struct span_aggregator *aggregator, const activity_t *span);
void span_aggregator_add_boundary(struct span_aggregator *aggregator, int64_t at_ns);
size_t span_aggregator_backlog(const struct span_aggregator *aggregator);
/*
 * Call this when every boundary up to the end of the added spans has been added. `read_ns` is when
 * the reading of those spans began. A span that crosses a boundary is emitted unchanged.
 */
void span_aggregator_process(struct span_aggregator *aggregator, int64_t read_ns);
/* Emits the sums that are still growing. */
void span_aggregator_flush(struct span_aggregator *aggregator);
void span_aggregator_free(struct span_aggregator *aggregator);
