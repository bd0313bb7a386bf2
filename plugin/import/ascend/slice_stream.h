/* The slices of one name, joined, and cut into pieces that are short in time. */
#pragma once

#include "plugin/import/ascend/private.h"

#define STREAM_BYTES (32 * KIB)

/* Set the first five members, and zero the rest. */
struct capture_stream {
    const struct capture *capture;
    const struct capture_sink *sink;
    const struct capture_file *first, *end;
    const struct rankscope_clock *clock;

    bool has_ended;
    /* The piece that is to be sent next. */
    size_t at, piece_size;
    int64_t start_ns;
    uint64_t first_ticks;

    size_t opened; /* how many of the files */
    int fd;
    bool is_open;
    uint64_t offset;          /* in the open file */
    uint64_t missing_records; /* after the bytes that are held */
    uint64_t read_bytes;
    size_t stride, size;
    uint8_t bytes[STREAM_BYTES];
};

/* Makes the first piece, or the next. A piece of host reports ends where a record ends. */
void capture_stream_advance(struct capture_stream *stream);
/* Sends the piece, and whatever end or loss follows it, and advances. */
int capture_stream_send(struct capture_stream *stream);
void capture_stream_close(struct capture_stream *stream);
