/*
 * Decodes the logs of task starts and ends: STARS (910B, 310B, v6 chips), which also has FFTS+
 * subtasks, and HWTS (910A, 310P), which also has a task's blocks on single cores.
 */
#include "decoders/ascend/formats.h"
#include "proto/util/base.h"

enum {
    LOG_TASK_START = 0,
    LOG_TASK_END = 1,
    LOG_BLOCK_END = 3, /* HWTS only; 2 is its start */
    LOG_SUBTASK_START = 34,
    LOG_SUBTASK_END = 35,
};

/* Types of submission queue entry: the device's own classification of a task. */
enum {
    SQE_PLACE_HOLDER = 3,
    SQE_EVENT_RECORD = 4,
    SQE_HWTS_SDMA = 9, /* below this, HWTS has the types of STARS */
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

/* `s` and `t` are the raw stream and task words. Flags in `s` say which bits they have swapped. */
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

static void decode_v6(const uint8_t *record, bool expanded, struct device_event *event)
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

static size_t size_of(const struct format *format, const uint8_t *head, bool strict)
{
    return load16(head, 2) == TASK_LOG_MAGIC ? format->usual_size : 0;
}

static uint64_t ticks_of(const uint8_t *record)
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

const struct format stars_format = {
    .name = "stars",
    .usual_size = 64,
    .size_of = size_of,
    .counter_of = stars_counter,
    .ticks_of = ticks_of,
    .decode = decode_stars,
};

const struct format stars_v6_format = {
    .name = "stars",
    .usual_size = 32,
    .size_of = size_of,
    .counter_of = stars_counter,
    .ticks_of = ticks_of,
    .decode = decode_v6,
};

const struct format hwts_format = {
    .name = "hwts",
    .usual_size = 64,
    .size_of = size_of,
    .counter_of = hwts_counter,
    .ticks_of = ticks_of,
    .decode = decode_hwts,
};
