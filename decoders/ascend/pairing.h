/* Pairs a device's start events with their end events, into spans. */
#pragma once

#include "decoders/ascend/formats.h"
#include "decoders/ascend/private.h"

struct device_span {
    struct event_key key;
    const char *label;
    uint32_t stream_id;
    bool unfinished;
    int64_t start_ns, end_ns;
    int64_t core_start_ns, core_end_ns; /* the part spent on the cores; 0 if not logged */
    uint64_t warn_status;
};

struct open_span {
    struct device_span span;
    bool in_cache;
    unsigned subtasks;
    uint64_t losses_at_start;
    struct device_span first_subtask;
};

#define PAIRING_CACHE_SLOTS 64

typedef void (*span_sink)(void *context, const struct device_span *span);

/* One for each channel of a device. Set the first three members, and zero the rest. */
struct pairing {
    span_sink on_span;
    void *context;
    uint64_t *lost; /* the caller's count, which rises for each span that is lost */

    /* A stream runs one task at a time, so a direct-mapped cache holds nearly all open spans. */
    struct open_span cache[PAIRING_CACHE_SLOTS];
    struct table spilled; /* the open spans that were displaced from the cache */
    size_t open_count;
    int64_t latest_ns;
    uint64_t loss_count;       /* how many times records were lost */
    uint64_t unmatched_losses; /* lost records that may yet show as an end without a start */
};

void pairing_add(struct pairing *pairing, const struct device_event *event, int64_t ns);
/* Records were lost, and the caller has already reported them. */
void pairing_note_loss(struct pairing *pairing, uint64_t records);
/*
 * Visits the open spans that began after the last loss of records, as unfinished at `latest_ns`.
 * Returns the number of older open spans, which are left out because their ends may be lost.
 */
size_t pairing_each_open(const struct pairing *pairing, span_sink visit, void *context);
/* No event came until `ns`, so the open spans have lasted until then. */
void pairing_advance(struct pairing *pairing, int64_t ns);
/* Emits the open spans as unfinished, and removes them. */
void pairing_finish(struct pairing *pairing);
void pairing_free(struct pairing *pairing);
