/* Describes the record format of each channel, and the event that a device record decodes to. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A record's head: enough bytes to tell whether one begins here, and its size. */
#define HEAD_BYTES 4

/* The stream of a task whose log does not name it. */
#define UNKNOWN_STREAM UINT32_MAX

/* The tags that say what a keypoint (see decoder.h) marks. The numbers are the vendor's. */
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
        EVENT_FLIP, /* see batches.h */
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
            } keypoint; /* task_id holds the tag (of a span, its start's); stream_id is 0 */
        };
    } key;
    const char *label; /* the device's name for the type; a string constant */
    uint32_t stream_id;
    uint64_t warn_status;
};

struct format {
    const char *name; /* the `source` of this format's Gap records */
    size_t usual_size;
    size_t max_size; /* of a record that passes `strict` */
    /*
     * The size of the record with this head, or 0 if it is no valid head. `strict` is for
     * resynchronising after damage: it accepts only heads that random bytes are unlikely to match.
     */
    size_t (*size_of)(const struct format *format, const uint8_t *head, bool strict);
    /* The record's timestamp, in ticks of the device's or the host's counter; 0 if it has none. */
    uint64_t (*ticks_of)(const uint8_t *record);
    /* Fills a zeroed event; NULL for host formats. `expanded`: STARS has 15-bit stream ids. */
    void (*decode)(const uint8_t *record, bool expanded, struct device_event *event);
    /* The record's 4-bit sequence counter, whose jumps reveal losses. NULL if there is none. */
    unsigned (*counter_of)(const uint8_t *head);
};

#define TASK_LOG_MAGIC 0x6bd3
#define HOST_REPORT_MAGIC 0x5a5a

/* NULL for a dictionary's channel, or an unknown one. */
const struct format *format_of_channel(uint32_t channel);
/* The name of a runtime task type, for when the capture's dictionary has none; or NULL. */
const char *task_type_name(uint64_t type);

/* For the host's formats, in host_reports.c. */
size_t host_report_size(const struct format *format, const uint8_t *head, bool strict);
uint64_t host_report_ticks(const uint8_t *record);
uint64_t additional_report_ticks(const uint8_t *record);

/* An unaligned little-endian number of up to eight bytes. */
static inline uint64_t load_number(const uint8_t *at, size_t size)
{
    uint64_t value = 0;

    memcpy(&value, at, size);
    return le64toh(value);
}

#define load16(record, offset) ((uint16_t)load_number((record) + (offset), 2))
#define load32(record, offset) ((uint32_t)load_number((record) + (offset), 4))
#define load64(record, offset) load_number((record) + (offset), 8)
