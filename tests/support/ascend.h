/* Builds Ascend records, for the cases that no real capture has and for tests of damage. */
#pragma once

#include "decoders/ascend/decoder.h"
#include "tests/support/check.h"

/* The test clocks: the device ticks every 10 ns and the host every 1, both from this time. */
#define EPOCH_NS INT64_C(1700000000000000000)

struct log {
    struct buffer bytes;
    unsigned counter;
};

/* Each returns the record, to be changed before the next is added. */
uint8_t *add_stars(struct log *log, unsigned type, unsigned sqe, unsigned s, unsigned t,
                   uint64_t ticks);
uint8_t *add_hwts(struct log *log, unsigned type, unsigned stream, unsigned task, uint64_t ticks);
uint8_t *add_report(struct log *log, unsigned type, unsigned size);
uint8_t *add_timeline(struct log *log, unsigned state, unsigned stream, unsigned task,
                      uint64_t ticks);
uint8_t *add_keypoint(struct log *log, unsigned tag, uint64_t model, uint64_t index,
                      uint64_t ticks);
uint8_t *add_api(struct log *log, unsigned level, unsigned type, uint64_t begin, uint64_t end,
                 uint64_t item);
uint8_t *add_track(struct log *log, unsigned stream, unsigned task, unsigned type, uint64_t stamp,
                   uint64_t kernel);
uint8_t *add_stars_v6(struct log *log, unsigned type, unsigned sqe, uint32_t task, uint64_t ticks);
/* A report with an empty payload. */
uint8_t *add_host(struct log *log, size_t size, unsigned level, unsigned type, uint64_t stamp);
/* One segment of an mstx marker. */
uint8_t *add_marker(struct log *log, unsigned event, uint64_t id, uint64_t start, uint64_t end,
                    const char *text);
void put(uint8_t *record, size_t offset, size_t size, uint64_t value);

struct decoder *clocked_decoder(activity_sink sink, void *context);
struct decoder *test_decoder(struct records *records);
/* Feeds and frees the log. */
void feed_log(struct decoder *decoder, uint32_t channel, struct log *log);
void feed_text(struct decoder *decoder, uint32_t channel, const char *text);
/* Finishes and frees the decoder. */
void end_decoder(struct decoder *decoder);
/* Decodes one log with a new test decoder. */
void decode_log(uint32_t channel, struct log *log, struct records *records);
