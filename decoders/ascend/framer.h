/* Cuts a byte stream into records, resynchronises after damage, and counts the records lost. */
#pragma once

#include "decoders/ascend/formats.h"
#include "decoders/ascend/private.h"

/*
 * A record is delivered only once the head of the next has been seen, because nothing else shows
 * that it is complete. So the result does not depend on where the stream was split.
 */
struct framer {
    const struct format *format;
    void (*on_record)(void *context, const uint8_t *record);
    void (*on_loss)(void *context, uint64_t records);
    void *context;

    struct buffer held;
    size_t junk_bytes; /* skipped since the last record */
    bool after_drop;   /* the skipped bytes belong to a loss that is already counted */
    bool has_counter;
    unsigned next_counter;
};

void framer_feed(struct framer *framer, const uint8_t *data, size_t size);
/* For when the stream is idle: delivers the complete records that were held back. */
void framer_flush(struct framer *framer);
/* Marks a discontinuity in the stream. `dropped`: bytes were lost, and the caller reports that. */
void framer_break(struct framer *framer, bool dropped);
void framer_free(struct framer *framer);
