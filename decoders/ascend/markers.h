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
    size_t bytes;         /* the memory that by_id's markers take */
    size_t partial_count; /* texts that may have more segments to come */
    uint64_t tick;        /* how many times markers_tick() has been called */
    bool has_range_tags;  /* TAG_RANGE was seen, so TAG_MARK always means an instant */
};

/* The host counter's value in a marker's report: the end of a range, or the time of a mark. */
uint64_t marker_ticks(const uint8_t *record);
/* -EBADMSG if the report is damaged or came too late, or -ENOMEM. */
int markers_add_report(struct markers *markers, const uint8_t *record);
void markers_add_keypoint(struct markers *markers, const struct device_span *point);
/* Call periodically. Emits the markers whose text has gained no segment since the previous call. */
void markers_tick(struct markers *markers);
/* Emits the markers that still wait for a text segment or for a second keypoint. */
void markers_finish(struct markers *markers);
void markers_free(struct markers *markers);
