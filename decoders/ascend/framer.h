/* Cuts a byte stream into records, finds its way back after damage, and counts what that cost. */
#pragma once

#include "decoders/ascend/formats.h"
#include "proto/util/buffer.h"

/*
 * A record is passed on once the head of the next has been seen, because only that shows that it
 * is whole. So the result does not depend on where the stream was split.
 */
struct framer {
    const struct format *format;
    void (*on_record)(struct framer *framer, const uint8_t *record);
    void (*on_loss)(struct framer *framer, uint64_t records);

    struct buffer held;
    size_t junk_bytes; /* skipped since the last record */
    bool after_drop;   /* that junk is the rest of a loss that has been counted */
    bool has_counter;
    unsigned next_counter;
};

void framer_feed(struct framer *framer, const uint8_t *data, size_t size);
/* The stream is idle: passes on the whole records that were held back. */
void framer_pause(struct framer *framer);
/* What follows does not continue these bytes. `dropped`: the caller counted the bytes between. */
void framer_break(struct framer *framer, bool dropped);
void framer_free(struct framer *framer);
