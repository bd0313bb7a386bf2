/* Makes records of device spans, with what the host's reports say about them. */
#pragma once

#include "decoders/ascend/host_reports.h"
#include "decoders/ascend/keypoints.h"

/* Set the host; the rest starts as zeros. */
struct join {
    struct host_reports *host;
    bool has_task_log[RANKSCOPE_MAX_DEVICES];
    struct keypoints keypoints[RANKSCOPE_MAX_DEVICES];
    activity_t task; /* the latest; used again, as clearing one costs more than filling it */
};

/* An unfinished span uses nothing up, so it may be given again. */
void join_span(struct join *join, const struct device_span *span, const struct output *output);
/* Shows a task as far as it can be named now. It uses nothing up, and counts for no collective. */
void join_preview(struct join *join, const struct device_span *span, const struct output *output);
/* Whether the host's reports that the span waits for have come. */
bool join_is_ready(struct join *join, const struct device_span *span);
/* Gives out all that is held, the host's too. */
void join_finish(struct join *join);
