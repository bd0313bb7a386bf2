/* The byte layouts of Ascend's profile streams, and what the device's ones say. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* How many bytes tell whether a record begins here. */
#define HEAD_BYTES 4

/* The stream of a task whose log does not name it. */
#define UNKNOWN_STREAM UINT32_MAX

/* Keypoints. */
enum {
    TAG_ITERATION = 0,
    TAG_FORWARD_START = 2,
    TAG_BACKWARD_END = 3,
    TAG_ITERATION_END = 4,
    TAG_MARK = 11,
    TAG_RANGE = 12,
    TAG_ALL_REDUCE = 10000,
    TAG_DATA_FETCH = 20000,
    TAG_STEP = 60000,
};

struct device_event {
    enum {
        EVENT_NONE,
        EVENT_START,
        EVENT_END,
        EVENT_CORE_START,
        EVENT_CORE_END,
        EVENT_INSTANT,
        EVENT_FLIP, /* a stream's task ids begin again */
    } edge;
    /* What a start and its end have in common. It has no padding, so it can be hashed. */
    struct event_key {
        enum {
            SUBJECT_TASK,
            SUBJECT_TIMELINE_TASK,
            SUBJECT_SUBTASK,
            SUBJECT_BLOCK,
            SUBJECT_KEYPOINT,
        } subject;
        uint32_t device_id, stream_id, task_id;
        union {
            struct {
                uint64_t context_id, thread_id;
            } subtask;
            struct {
                uint64_t core_id, block_id;
            } block;
            struct {
                uint64_t number, ticks;
            } flip;
            struct {
                uint64_t model_id, index_id;
            } keypoint; /* with its tag (of a span, the start's) as the task id, and no stream */
        };
    } key;
    const char *label; /* the device's own name for it; a constant */
    uint32_t stream_id;
    uint64_t warn_status;
};

struct format {
    const char *name; /* the source of its Gap records */
    size_t usual_size;
    size_t max_size; /* of an unmistakable record */
    /*
     * The size of the record that begins with these bytes, or 0 if none can. With `strict`, which
     * is for finding the way back after damage, only records that are unmistakable count.
     */
    size_t (*size_of)(const uint8_t *head, bool strict);
    /* The record's rolling 4-bit counter. NULL if the format has none. */
    unsigned (*counter_of)(const uint8_t *head);
    /* The record's time on its own counter, or 0. */
    uint64_t (*ticks_of)(const uint8_t *record);
    /* Device formats only. Fills a zeroed event. `expanded` is the runtime's way of packing ids. */
    void (*decode)(const uint8_t *record, bool expanded, struct device_event *event);
};

extern const struct format stars_format, stars_v6_format, hwts_format;
extern const struct format ts_track_format, ts_track_v6_format;
extern const struct format api_format, compact_format, additional_format;

#define DEVICE_LOG_MAGIC 0x6bd3

/* The name of a runtime task type, for when the capture's dictionary has none; or NULL. */
const char *task_type_name(uint64_t type);
const char *sqe_type_name(unsigned type);

static inline uint16_t load16(const uint8_t *record, size_t offset)
{
    uint16_t value;

    memcpy(&value, record + offset, sizeof(value));
    return le16toh(value);
}

static inline uint32_t load32(const uint8_t *record, size_t offset)
{
    uint32_t value;

    memcpy(&value, record + offset, sizeof(value));
    return le32toh(value);
}

static inline uint64_t load64(const uint8_t *record, size_t offset)
{
    uint64_t value;

    memcpy(&value, record + offset, sizeof(value));
    return le64toh(value);
}

/* STARS and HWTS records have the same size, magic and place for the time. */
size_t device_log_size(const uint8_t *head, bool strict);
uint64_t device_log_ticks(const uint8_t *record);
