/* Reads the slices of one data file as a stream, in pieces that each cover a short time. */
#pragma once

#include "plugin/import/ascend/private.h"

#define STREAM_BYTES (32 * KIB)

struct slice_stream {
    const struct capture_context *context;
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
    uint64_t offset;           /* in the open file */
    uint64_t missing_records;  /* after the bytes that are held */
    uint64_t unreported_bytes; /* read, and not yet counted as progress */
    size_t piece_records, size;
    uint8_t bytes[STREAM_BYTES];
};

/* Reads the first piece of the slices in [first, end). All the arguments are borrowed. */
void slice_stream_open(struct slice_stream *stream, const struct capture_context *context,
                       const struct capture_file *first, const struct capture_file *end,
                       const struct rankscope_clock *clock);
/* Recomputes `start_ns`, after the stream's clock has changed. */
void slice_stream_retime(struct slice_stream *stream);
/* Sends the piece, and whatever end or loss follows it, and advances. */
int slice_stream_send(struct slice_stream *stream);
void slice_stream_close(struct slice_stream *stream);
