/*
 * The table of formats, and the decoders of a device's records. STARS (910B, 310B, v6 chips) and
 * HWTS (910A, 310P) log the starts and ends of tasks; STARS also those of FFTS+ subtasks, and HWTS
 * those of a task's blocks on single cores. ts_track has timelines, keypoints and flips.
 */
#include "decoders/ascend/formats.h"
#include "proto/util/base.h"

#include <rankscope/device.h>

enum {
    LOG_TASK_START = 0,
    LOG_TASK_END = 1,
    LOG_BLOCK_END = 3, /* HWTS only; type 2 is a block's start */
    LOG_SUBTASK_START = 34,
    LOG_SUBTASK_END = 35,
};

/* Types of submission queue entry: the device's own classification of a task. */
enum {
    SQE_PLACE_HOLDER = 3,
    SQE_EVENT_RECORD = 4,
    SQE_HWTS_SDMA = 9, /* HWTS and STARS number the lower types alike */
};

static const char *sqe_type_name(unsigned type)
{
    static const char *const names[] = {
        "AI_CORE",          "AI_CPU",         "AIV_SQE",           "PLACE_HOLDER_SQE",
        "EVENT_RECORD_SQE", "EVENT_WAIT_SQE", "NOTIFY_RECORD_SQE", "NOTIFY_WAIT_SQE",
        "WRITE_VALUE_SQE",  "VQ6_SQE",        "TOF_SQE",           "SDMA_SQE",
        "VPC_SQE",          "JPEGE_SQE",      "JPEGD_SQE",         "DSA_SQE",
        "ROCCE_SQE",        "PCIE_DMA_SQE",   "HOST_CPU_SQE",      "CDQM_SQE",
        "C_CORE_SQE",
    };

    return type < COUNT_OF(names) ? names[type] : "UNKNOWN";
}

const char *task_type_name(uint64_t type)
{
    static const char *const names[] = {
        [0] = "KERNEL_AICORE",    [1] = "KERNEL_AICPU",      [2] = "EVENT_RECORD",
        [3] = "EVENT_WAIT",       [5] = "MEMCPY_ASYNC",      [6] = "MAINTENANCE",
        [13] = "MODEL_EXECUTE",   [14] = "NOTIFY_WAIT",      [15] = "NOTIFY_RECORD",
        [52] = "FFTS_PLUS",       [64] = "PROFILING_ENABLE", [65] = "PROFILING_DISABLE",
        [66] = "KERNEL_AIVEC",    [86] = "TASK_TIMEOUT_SET", [98] = "FLIP_TASK",
        [108] = "KERNEL_MIX_AIC", [109] = "KERNEL_MIX_AIV",
    };

    return type < COUNT_OF(names) ? names[type] : NULL;
}

static const char *subtask_type_name(unsigned type)
{
    static const char *const names[] = {
        [0] = "AIC",
        [1] = "AIV",
        [3] = "Notify Wait",
        [4] = "Notify Record",
        [5] = "Write Value",
        [6] = "MIX_AIC",
        [7] = "MIX_AIV",
        [8] = "SDMA",
        [9] = "Data Context",
        [10] = "Invalidate Data Context",
        [11] = "Writeback Data Context",
        [12] = "AI_CPU",
        [13] = "Load Context",
        [15] = "DSA",
    };

    return type < COUNT_OF(names) && names[type] ? names[type] : "UNKNOWN";
}

/* `s` and `t` are the raw stream and task id fields. Flags in `s` say which bits are swapped. */
static void unpack_ids(unsigned s, unsigned t, unsigned sqe_type, bool expanded,
                       struct event_key *key)
{
    key->stream_id = s & (expanded ? 0x7fff : 0x7ff);
    key->task_id = t;
    if (expanded) {
        if ((s & 0x8000) && sqe_type != SQE_PLACE_HOLDER && sqe_type != SQE_EVENT_RECORD) {
            key->stream_id = t & 0x7fff;
            key->task_id = (s & 0x7fff) | (t & 0x8000);
        }
    } else if (s & 0x1000) {
        key->task_id = (t & 0x1fff) | (s & 0xe000);
    } else if (s & 0x2000) {
        key->stream_id = t & 0x7ff;
        key->task_id = (s & 0x0fff) | (t & 0xf000);
    }
}

static void decode_stars(const uint8_t *record, bool expanded, struct device_event *event)
{
    unsigned log_type = record[0] & 0x3f, sqe_type = record[1] >> 2;

    if (log_type == LOG_TASK_START || log_type == LOG_TASK_END) {
        event->key.subject = SUBJECT_TASK;
        event->label = sqe_type_name(sqe_type);
    } else if (log_type == LOG_SUBTASK_START || log_type == LOG_SUBTASK_END) {
        event->key.subject = SUBJECT_SUBTASK;
        event->key.subtask.context_id = load16(record, 18);
        event->key.subtask.thread_id = load16(record, 22);
        event->label = subtask_type_name(record[16]);
    } else {
        return;
    }
    event->edge = log_type & 1 ? EVENT_END : EVENT_START;
    unpack_ids(load16(record, 4), load16(record, 6), sqe_type, expanded, &event->key);
    event->stream_id = event->key.stream_id;
}

static void decode_stars_v6(const uint8_t *record, bool expanded, struct device_event *event)
{
    static const char *const names[] = {
        "AI_CORE",       "AIV_SQE",           "FUSION",          "PLACE_HOLDER_SQE", "AICPU_H",
        "AICPU_D",       "NOTIFY_RECORD_SQE", "NOTIFY_WAIT_SQE", "WRITE_VALUE_SQE",  "UBDMA",
        "ASYNCDMA",      "SDMA_SQE",          "VPC_SQE",         "JPEGE_SQE",        "JPEGD_SQE",
        "CMO_SQE",       "CCU_SQE",           "UNKNOWN",         "UNKNOWN",          "UNKNOWN",
        "CONDITION_SQE", "END_SQE",
    };
    unsigned log_type = record[0] & 0x3f, sqe_type = record[1] >> 2;

    if (log_type > LOG_TASK_END)
        return;
    event->edge = log_type == LOG_TASK_END ? EVENT_END : EVENT_START;
    event->key.subject = SUBJECT_TASK;
    event->key.task_id = load32(record, 4);
    event->stream_id = event->key.stream_id = UNKNOWN_STREAM;
    event->label = sqe_type < COUNT_OF(names) ? names[sqe_type] : "UNKNOWN";
}

static void decode_hwts(const uint8_t *record, bool expanded, struct device_event *event)
{
    unsigned log_type = record[0] & 7;

    if (log_type > LOG_BLOCK_END)
        return;
    event->edge = log_type & 1 ? EVENT_END : EVENT_START;
    event->key.task_id = load16(record, 6);
    event->stream_id = event->key.stream_id = load32(record, 16) & 0x7ff;
    if (log_type <= LOG_TASK_END) {
        event->key.subject = SUBJECT_TASK;
        if (record[1] < SQE_HWTS_SDMA)
            event->label = sqe_type_name(record[1]);
        else
            event->label = record[1] == SQE_HWTS_SDMA ? "SDMA_SQE" : "UNKNOWN";
        return;
    }
    event->key.subject = SUBJECT_BLOCK;
    event->key.block.core_id = record[1];
    event->key.block.block_id = load16(record, 4);
    if (log_type == LOG_BLOCK_END)
        event->warn_status = load64(record, 24);
}

static size_t task_log_size(const struct format *format, const uint8_t *head, bool strict)
{
    return load16(head, 2) == TASK_LOG_MAGIC ? format->usual_size : 0;
}

static uint64_t task_log_ticks(const uint8_t *record)
{
    return load64(record, 8);
}

static unsigned stars_counter(const uint8_t *head)
{
    return load16(head, 0) >> 6 & 0xf;
}

static unsigned hwts_counter(const uint8_t *head)
{
    return head[0] >> 4;
}

/* The types of ts_track report that are known. Others are skipped by their size. */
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
static size_t ts_track_size(const struct format *format, const uint8_t *head, bool strict)
{
    size_t size = load16(head, 2);

    if (head[0] > 1)
        return 0;
    if (head[1] == REPORT_TIMELINE)
        return size >= 32 && size <= MAX_KNOWN_BYTES ? size : 0;
    if (head[1] == REPORT_KEYPOINT)
        return size == 40 ? size : 0;
    if (size == 40 && (head[1] == REPORT_MEMCPY || head[1] == REPORT_TASK_TYPE ||
                       head[1] == REPORT_FLIP || head[1] == REPORT_BLOCK_COUNT))
        return size;
    return !strict && size >= 8 && size <= MAX_REPORT_BYTES ? size : 0;
}

static uint64_t ts_track_ticks(const uint8_t *record)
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

/* The ranges of keypoint tags. If `paired`, an even tag starts a span and the next tag ends it. */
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

/* ts_track_ticks() ignores a flip's time, so that a capture's merge by time delivers it early. */
static void decode_flip(const uint8_t *record, struct device_event *event)
{
    event->edge = EVENT_FLIP;
    event->key.stream_id = load16(record, 16);
    event->key.task_id = load16(record, 22);
    event->key.flip.number = load16(record, 18);
    event->key.flip.ticks = load64(record, 8);
}

static void decode_ts_track(const uint8_t *record, bool expanded, struct device_event *event)
{
    if (record[1] == REPORT_TIMELINE)
        decode_timeline(record, event);
    else if (record[1] == REPORT_KEYPOINT)
        decode_keypoint(record, load16(record, 36), load16(record, 32), event);
    else if (record[1] == REPORT_FLIP && load16(record, 2) >= 24)
        decode_flip(record, event);
}

static void decode_ts_track_v6(const uint8_t *record, bool expanded, struct device_event *event)
{
    if (record[1] == REPORT_KEYPOINT)
        decode_keypoint(record, load16(record, 32), load16(record, 34), event);
}

const struct format *format_of_channel(uint32_t channel)
{
    static const struct format formats[] = {
        [RANKSCOPE_CHANNEL_STARS] = {"stars", 64, 64, task_log_size, task_log_ticks, decode_stars,
                                     stars_counter},
        [RANKSCOPE_CHANNEL_STARS_V6] = {"stars", 32, 32, task_log_size, task_log_ticks,
                                        decode_stars_v6, stars_counter},
        [RANKSCOPE_CHANNEL_HWTS] = {"hwts", 64, 64, task_log_size, task_log_ticks, decode_hwts,
                                    hwts_counter},
        [RANKSCOPE_CHANNEL_HWTS_VECTOR] = {"hwts", 64, 64, task_log_size, task_log_ticks,
                                           decode_hwts, hwts_counter},
        [RANKSCOPE_CHANNEL_TS_TRACK] = {"ts_track", 40, MAX_KNOWN_BYTES, ts_track_size,
                                        ts_track_ticks, decode_ts_track, NULL},
        [RANKSCOPE_CHANNEL_TS_TRACK_V6] = {"ts_track", 40, MAX_KNOWN_BYTES, ts_track_size,
                                           ts_track_ticks, decode_ts_track_v6, NULL},
        [RANKSCOPE_CHANNEL_API] = {"api", 40, 40, host_report_size, host_report_ticks, NULL, NULL},
        [RANKSCOPE_CHANNEL_COMPACT] = {"compact", 64, 64, host_report_size, host_report_ticks, NULL,
                                       NULL},
        [RANKSCOPE_CHANNEL_COMPACT_UNAGING] = {"compact", 64, 64, host_report_size,
                                               host_report_ticks, NULL, NULL},
        [RANKSCOPE_CHANNEL_ADDITIONAL] = {"additional", 256, 256, host_report_size,
                                          additional_report_ticks, NULL, NULL},
    };

    return channel && channel < COUNT_OF(formats) ? &formats[channel] : NULL;
}
