/* Decodes the task scheduler's (ts_track) timelines, keypoints and flips. Others are skipped. */
#include "decoders/ascend/formats.h"

enum {
    REPORT_TIMELINE = 3,
    REPORT_KEYPOINT = 10,
    REPORT_MEMCPY = 11,
    REPORT_TASK_TYPE = 12,
    REPORT_FLIP = 14,
    REPORT_BLOCK_COUNT = 15,
};

#define MAX_REPORT_BYTES 4096
#define MAX_KNOWN_BYTES 64

/* There is no magic number, so the mode byte and the known sizes have to identify a head. */
static size_t size_of(const struct format *format, const uint8_t *head, bool strict)
{
    size_t size = load16(head, 2);

    if (head[0] > 1)
        return 0;
    switch (head[1]) {
    case REPORT_TIMELINE:
        return size >= 32 && size <= MAX_KNOWN_BYTES ? size : 0;
    case REPORT_KEYPOINT:
        return size == 40 ? size : 0;
    case REPORT_MEMCPY:
    case REPORT_TASK_TYPE:
    case REPORT_FLIP:
    case REPORT_BLOCK_COUNT:
        strict &= size != 40;
        break;
    default:
        break;
    }
    return !strict && size >= 8 && size <= MAX_REPORT_BYTES ? size : 0;
}

static uint64_t ticks_of(const uint8_t *record)
{
    if (record[1] == REPORT_TIMELINE)
        return load64(record, 16);
    return record[1] == REPORT_KEYPOINT ? load64(record, 8) : 0;
}

static void decode_timeline(const uint8_t *record, struct device_event *event)
{
    static const uint8_t edge_of_state[] = {
        [2] = EVENT_START, [3] = EVENT_END, [7] = EVENT_CORE_START, [8] = EVENT_CORE_END};
    const char *type = task_type_name(load16(record, 8));
    unsigned state = load16(record, 10);

    event->edge = state < sizeof(edge_of_state) ? edge_of_state[state] : EVENT_NONE;
    event->key.subject = SUBJECT_TIMELINE_TASK;
    event->stream_id = event->key.stream_id = load16(record, 12);
    event->key.task_id = load16(record, 14);
    event->label = type ? type : "UNKNOWN";
}

/* In a paired range of tags, an even one starts a span and the next ends it. */
static const struct {
    unsigned first, last;
    bool paired;
    const char *name;
} keypoints[] = {
    {TAG_ITERATION, TAG_ITERATION + 1, true, "model iteration"},
    {TAG_FORWARD_START, TAG_FORWARD_START, false, "forward start"},
    {TAG_BACKWARD_END, TAG_BACKWARD_END, false, "backward end"},
    {TAG_ITERATION_END, TAG_ITERATION_END, false, "iteration end"},
    {TAG_ALL_REDUCE, TAG_DATA_FETCH - 1, true, "all-reduce"},
    {TAG_DATA_FETCH, TAG_STEP - 1, true, "data fetch"},
    {TAG_STEP, TAG_STEP + 1, true, "training step"},
    {0, 0xffff, false, "keypoint"},
};

static void decode_keypoint(const uint8_t *record, unsigned tag, unsigned stream_id,
                            struct device_event *event)
{
    size_t row = 0;

    while (tag < keypoints[row].first || tag > keypoints[row].last)
        row++;
    event->edge = EVENT_INSTANT;
    if (keypoints[row].paired)
        event->edge = tag & 1 ? EVENT_END : EVENT_START;
    event->key.subject = SUBJECT_KEYPOINT;
    event->key.task_id = event->edge == EVENT_END ? tag - 1 : tag;
    event->key.keypoint.index_id = load64(record, 16);
    event->key.keypoint.model_id = load64(record, 24);
    event->stream_id = stream_id;
    event->label = keypoints[row].name;
}

/* ticks_of() ignores a flip's time, so that a capture's merge by time delivers it early. */
static void decode_flip(const uint8_t *record, struct device_event *event)
{
    event->edge = EVENT_FLIP;
    event->key.stream_id = load16(record, 16);
    event->key.task_id = load16(record, 22);
    event->key.flip.number = load16(record, 18);
    event->key.flip.ticks = load64(record, 8);
}

static void decode(const uint8_t *record, bool expanded, struct device_event *event)
{
    if (record[1] == REPORT_TIMELINE)
        decode_timeline(record, event);
    else if (record[1] == REPORT_KEYPOINT)
        decode_keypoint(record, load16(record, 36), load16(record, 32), event);
    else if (record[1] == REPORT_FLIP && load16(record, 2) >= 24)
        decode_flip(record, event);
}

static void decode_v6(const uint8_t *record, bool expanded, struct device_event *event)
{
    if (record[1] == REPORT_KEYPOINT)
        decode_keypoint(record, load16(record, 32), load16(record, 34), event);
}

const struct format ts_track_format = {
    .name = "ts_track",
    .usual_size = 40,
    .max_size = MAX_KNOWN_BYTES,
    .size_of = size_of,
    .ticks_of = ticks_of,
    .decode = decode,
};

const struct format ts_track_v6_format = {
    .name = "ts_track",
    .usual_size = 40,
    .max_size = MAX_KNOWN_BYTES,
    .size_of = size_of,
    .ticks_of = ticks_of,
    .decode = decode_v6,
};
