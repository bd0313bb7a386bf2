/* The HWTS log of the 910A and 310P: tasks, and their blocks on single cores. */
#include "decoders/ascend/formats.h"

enum {
    TASK_START,
    TASK_END,
    BLOCK_START,
    BLOCK_END,
};

/* Up to 8 the types are those of STARS. */
#define SQE_SDMA 9

static void decode(const uint8_t *record, bool expanded, struct device_event *event)
{
    unsigned type = record[0] & 7;

    if (type > BLOCK_END)
        return;
    event->edge = type & 1 ? EVENT_END : EVENT_START;
    event->key.task_id = load16(record, 6);
    event->stream_id = event->key.stream_id = load32(record, 16) & 0x7ff;
    if (type <= TASK_END) {
        event->key.subject = SUBJECT_TASK;
        event->label = record[1] < SQE_SDMA    ? sqe_type_name(record[1])
                       : record[1] == SQE_SDMA ? "SDMA_SQE"
                                               : "UNKNOWN";
        return;
    }
    event->key.subject = SUBJECT_BLOCK;
    event->key.block.core_id = record[1];
    event->key.block.block_id = load16(record, 4);
    if (type == BLOCK_END)
        event->warn_status = load64(record, 24);
}

static unsigned counter_of(const uint8_t *head)
{
    return head[0] >> 4;
}

const struct format hwts_format = {
    .name = "hwts",
    .usual_size = 64,
    .max_size = 64,
    .size_of = device_log_size,
    .counter_of = counter_of,
    .ticks_of = device_log_ticks,
    .decode = decode,
};
