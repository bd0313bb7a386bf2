/*
 * Adds a trainer's short kernel spans up into Sum records that cross no boundary. This is done here
 * and not in the probes, because only the monitor sees both the spans and the agent's boundaries.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

/* Set the first two; the rest starts as zeros. */
struct summer {
    activity_sink sink;
    void *context;
    struct buffer spans;      /* that wait for the boundaries of their time to be read */
    struct buffer boundaries; /* of int64_t */
    int64_t horizon_ns;       /* the boundaries before it have been forgotten */
    struct table sums;
};

void summer_add_span(struct summer *summer, const activity_t *span);
void summer_add_boundary(struct summer *summer, int64_t at_ns);
size_t summer_backlog(const struct summer *summer);
/*
 * Call this when every boundary up to the end of the added spans has been added. `read_ns` is when
 * the reading of those spans began. A span that lies across a boundary is given out as it is.
 */
void summer_settle(struct summer *summer, int64_t read_ns);
/* Gives out the sums that are still growing. */
void summer_flush(struct summer *summer);
void summer_free(struct summer *summer);
