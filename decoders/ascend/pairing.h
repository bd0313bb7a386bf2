/* Pairs the device's starts with their ends. */
#pragma once

#include "decoders/ascend/formats.h"
#include "proto/util/table.h"

struct device_span {
    struct event_key key;
    const char *label;
    uint32_t stream_id;
    bool unfinished;
    int64_t start_ns, end_ns;
    int64_t core_start_ns, core_end_ns; /* 0 where there is no inner pair */
    uint64_t warn_status;
};

struct open_span {
    struct device_span span;
    bool is_seated;
    unsigned subtasks;
    uint64_t losses_at_start;
    struct device_span first_subtask;
};

#define PAIRING_SEATS 64

/* One for each stream of bytes. Set the first three; the rest starts as zeros. */
struct pairing {
    void (*on_span)(void *context, const struct device_span *span);
    void (*on_loss)(void *context, uint64_t records);
    void *context;

    /* A stream runs one task at a time. Its latest has a seat, and only the rest need a table. */
    struct open_span seats[PAIRING_SEATS];
    struct table spilled;
    size_t open_count;
    int64_t latest_ns;
    uint64_t losses;       /* how many times records were lost */
    uint64_t lost_to_find; /* lost records that may yet show as an end without a start */
};

void pairing_take(struct pairing *pairing, const struct device_event *event, int64_t ns);
/* Records were lost, and the caller has reported them. */
void pairing_note_loss(struct pairing *pairing, uint64_t records);
/*
 * Shows the spans that are open and have begun after the last loss, ending at the latest record.
 * Returns how many began before it: "unfinished" might be a false alarm for those.
 */
size_t pairing_each_open(const struct pairing *pairing,
                         void (*show)(void *context, const struct device_span *span),
                         void *context);
/* Reports what is still open as unfinished, and forgets it. */
void pairing_finish(struct pairing *pairing);
void pairing_free(struct pairing *pairing);
