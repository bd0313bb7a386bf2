/* The user's marks and ranges: msproftx and mstx on the host, and their keypoints on a stream. */
#pragma once

#include "decoders/ascend/dictionary.h"
#include "decoders/ascend/output.h"
#include "decoders/ascend/pairing.h"

/* Set the first three; the rest starts as zeros. */
struct markers {
    const struct names *names;
    const struct rankscope_clock *clock; /* the host's */
    const struct output *output;

    struct table by_id;
    size_t bytes;
    size_t partial_count; /* texts that may have more segments to come */
    uint64_t tick;
    bool has_range_tags; /* then the other tag is always an instant */
};

/* The time of a marker's report. */
uint64_t marker_ticks(const uint8_t *record);
/* False if the report is damaged. */
bool markers_take_report(struct markers *markers, const uint8_t *record);
void markers_take_keypoint(struct markers *markers, const struct device_span *point);
/* A text waits for its other segments for no more than two of these. */
void markers_tick(struct markers *markers);
/* Gives out all that is held. */
void markers_finish(struct markers *markers);
void markers_free(struct markers *markers);
