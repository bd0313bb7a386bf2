/* Makes Marker records of the user's msproftx and mstx marks and ranges, on host and device. */
#pragma once

#include "decoders/ascend/dictionary.h"
#include "decoders/ascend/pairing.h"

/* Set the first three members, and zero the rest. */
struct markers {
    const struct dictionary *dictionary;
    const struct rankscope_clock *clock; /* the host's */
    const struct output *output;

    struct table by_id;
    size_t bytes;
    size_t partial_count; /* texts that may have more segments to come */
    uint64_t tick;
    bool has_range_tags; /* TAG_RANGE was seen, so TAG_MARK always means an instant */
};

/* The time of a marker's report. */
uint64_t marker_ticks(const uint8_t *record);
/* -EBADMSG if the report is damaged or came too late, or -ENOMEM. */
int markers_add_report(struct markers *markers, const uint8_t *record);
void markers_add_keypoint(struct markers *markers, const struct device_span *point);
/* A text waits for its other segments for no more than two of these. */
void markers_tick(struct markers *markers);
/* Emits all that is held. */
void markers_finish(struct markers *markers);
void markers_free(struct markers *markers);
