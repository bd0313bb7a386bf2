/* Reads the slices of one data file as a stream, and notes what is missing from them. */
#include "decoders/ascend/clock.h"
#include "decoders/ascend/decoder.h"
#include "decoders/ascend/formats.h"
#include "plugin/import/ascend/private.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#define MAX_PIECE_NS (20 * MS_NS)
#define MAX_PIECE_BYTES (STREAM_BYTES / 2)
/* A piece's start is the earliest time in it and this many more records, in case one is corrupt. */
#define RECORDS_AHEAD 4
/* The most filler records sent for one loss, so the count in its Gap is a lower bound. */
#define MAX_MISSING_RECORDS 65536

void slice_stream_close(struct slice_stream *stream)
{
    close_if_open(stream->fd);
    stream->fd = -1;
}

static void skip_unreadable(struct slice_stream *stream, const char *cause)
{
    capture_note(stream->context, "cannot read %s, so its records are lost: %s",
                 base_name(stream->next[-1].path), cause);
    stream->missing_records++;
    slice_stream_close(stream);
}

static void open_next(struct slice_stream *stream)
{
    const struct capture_file *file = stream->next++;
    uint64_t expected = file == stream->first ? 0 : file[-1].slice + 1;
    struct stat status;

    if (file->slice > expected) {
        capture_note(stream->context,
                     "%" PRIu64 " slice(s) before %s are missing, with their records",
                     file->slice - expected, base_name(file->path));
        stream->missing_records += file->slice - expected;
    }
    stream->offset = 0;
    stream->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (stream->fd < 0 || fstat(stream->fd, &status))
        skip_unreadable(stream, strerror(errno));
    else if (!S_ISREG(status.st_mode))
        skip_unreadable(stream, "it is not a regular file");
}

static bool find_written_size(const struct capture_file *file, uint64_t *size)
{
    char path[PATH_MAX + sizeof(".done")];

    snprintf(path, sizeof(path), "%s.done", file->path);
    return capture_log_number(path, "filesize", size);
}

/* Whether the log's sequence counter jumps, in which case the decoder counts the loss itself. */
static bool counter_shows_loss(const struct slice_stream *stream)
{
    const struct format *log = format_of_channel(stream->first->channel);
    uint64_t count = log && log->counter_of ? stream->offset / log->usual_size : 0;
    uint8_t first[HEAD_BYTES], last[HEAD_BYTES];

    if (!count || pread(stream->fd, first, HEAD_BYTES, 0) != HEAD_BYTES)
        return false;
    if (pread(stream->fd, last, HEAD_BYTES, (off_t)((count - 1) * log->usual_size)) != HEAD_BYTES)
        return false;
    if (!log->size_of(log, first, true))
        return false;
    return !log->size_of(log, last, true) ||
           ((log->counter_of(first) + count - 1) & 0xf) != log->counter_of(last);
}

/* If the last slice is missing, only its .done file shows that it existed. */
static void note_lost_last_slice(struct slice_stream *stream, const struct capture_file *file)
{
    char path[PATH_MAX + 32];
    uint64_t written;

    snprintf(path, sizeof(path), "%.*s.slice_%" PRIu64 ".done", (int)file->stem_length, file->path,
             file->slice + 1);
    if (!capture_log_number(path, "filesize", &written) || !written)
        return;
    capture_note(stream->context, "the slice after %s is missing, with its records",
                 base_name(file->path));
    stream->missing_records++;
}

/* The .done file says how long the slice was. A partial record is left for the decoder to count. */
static void end_file(struct slice_stream *stream)
{
    const struct capture_file *file = stream->next - 1;
    bool is_last = file + 1 == stream->end;
    uint64_t written, next;

    if (!find_written_size(file, &written)) {
        if (!stream->offset) {
            capture_note(stream->context, "%s is empty", base_name(file->path));
            stream->missing_records += stream->end[-1].size != 0;
        }
    } else if (written > stream->offset &&
               /* A slice that was split later continues in one that has no .done file. */
               (is_last || !stream->offset || find_written_size(file + 1, &next))) {
        capture_note(stream->context,
                     "%s is cut short: it has %" PRIu64 " of its %" PRIu64 " bytes",
                     base_name(file->path), stream->offset, written);
        if (!counter_shows_loss(stream))
            stream->missing_records +=
                file->record_bytes ? (written - stream->offset) / file->record_bytes : 1;
    }
    if (is_last)
        note_lost_last_slice(stream, file);
    slice_stream_close(stream);
}

static bool has_more_files(const struct slice_stream *stream)
{
    return stream->fd >= 0 || stream->next < stream->end;
}

/* Whether the bytes that are held are the last before the end or a loss. */
static bool is_at_break(const struct slice_stream *stream)
{
    return stream->missing_records || !has_more_files(stream);
}

static void fill(struct slice_stream *stream)
{
    stream->size -= stream->at;
    memmove(stream->bytes, stream->bytes + stream->at, stream->size);
    stream->at = 0;
    while (stream->size < STREAM_BYTES && !is_at_break(stream)) {
        uint8_t *to = stream->bytes + stream->size;

        if (stream->fd < 0) {
            open_next(stream);
            continue;
        }
        ssize_t count = read(stream->fd, to, STREAM_BYTES - stream->size);
        if (count > 0) {
            bool starts_text = !stream->first->record_bytes && !stream->offset;
            size_t mark = starts_text ? byte_order_mark_size(to, (size_t)count) : 0;

            if (mark)
                memmove(to, to + mark, (size_t)count - mark);
            stream->size += (size_t)count - mark;
            stream->offset += (size_t)count;
            stream->unreported_bytes += (size_t)count;
        } else if (!count) {
            end_file(stream);
        } else if (errno != EINTR) {
            skip_unreadable(stream, strerror(errno));
        }
    }
}

/* Several host files share a channel, so their pieces must end on record boundaries. */
static size_t cut_before_report(const struct slice_stream *stream, size_t least)
{
    const uint8_t *bytes = stream->bytes + stream->at;
    size_t held = stream->size - stream->at, record_bytes = stream->first->record_bytes;

    for (size_t at = 0; at + sizeof(uint16_t) <= held;) {
        bool is_head = load16(bytes, at) == HOST_REPORT_MAGIC;

        if (is_head && at >= least)
            return at;
        at += is_head ? record_bytes : 1;
    }
    return held;
}

void slice_stream_retime(struct slice_stream *stream)
{
    if (stream->first_ticks)
        stream->start_ns = clock_to_unix_ns(stream->clock, stream->first_ticks);
}

/* Returns how much time the next `size` bytes cover, and stores when they start. */
static int64_t time_piece(struct slice_stream *stream, size_t size)
{
    const struct capture_file *file = stream->first;
    uint64_t first, last;

    size = MIN(stream->size - stream->at, size + (size_t)RECORDS_AHEAD * file->record_bytes);
    if (!decoder_peek_ticks(file->channel, stream->bytes + stream->at, size, &first, &last))
        return 0;
    stream->first_ticks = first;
    slice_stream_retime(stream);
    return clock_to_unix_ns(stream->clock, last) - stream->start_ns;
}

static void next_piece(struct slice_stream *stream)
{
    size_t record_bytes = stream->first->record_bytes;

    stream->at += stream->piece_size;
    if (stream->size - stream->at < MAX_PIECE_BYTES + (RECORDS_AHEAD + 1) * record_bytes)
        fill(stream);
    stream->piece_size = stream->size - stream->at;
    if (!record_bytes)
        return;
    /* Try twice the last piece's records, and halve that until they cover little enough time. */
    size_t count = MIN(MAX(2 * stream->piece_records, 1), MAX_PIECE_BYTES / record_bytes);
    while (time_piece(stream, count * record_bytes) > MAX_PIECE_NS && count > 1)
        count /= 2;
    stream->piece_records = count;
    if (capture_file_is_device(stream->first))
        stream->piece_size = MIN(stream->piece_size, count * record_bytes);
    else
        stream->piece_size = cut_before_report(stream, count * record_bytes);
}

void slice_stream_open(struct slice_stream *stream, const struct capture_context *context,
                       const struct capture_file *first, const struct capture_file *end,
                       const struct rankscope_clock *clock)
{
    memset(stream, 0, offsetof(struct slice_stream, bytes));
    stream->context = context;
    stream->first = stream->next = first;
    stream->fd = -1;
    stream->end = end;
    stream->clock = clock;
    next_piece(stream);
}

static int send_bytes(const struct slice_stream *stream, const void *data, size_t size)
{
    const struct capture_sink *sink = stream->context->sink;
    const struct capture_file *file = stream->first;

    return sink->bytes(sink->context, file->channel,
                       capture_file_is_device(file) ? file->device_id : 0, data, size);
}

/* Sends filler that is invalid both as a record and as a dictionary line. */
static int send_missing(struct slice_stream *stream)
{
    size_t record_bytes = stream->first->record_bytes, unit = record_bytes ? record_bytes : 2;
    size_t left = MIN(stream->missing_records, MAX_MISSING_RECORDS) * unit;
    uint8_t filler[4 * KIB];
    int result = 0;

    for (size_t i = 0; i < sizeof(filler); i++)
        filler[i] = !record_bytes && i % 2 ? '\n' : 0xff;
    for (size_t size; left && !result; left -= size) {
        size = MIN(left, sizeof(filler));
        result = send_bytes(stream, filler, size);
    }
    stream->missing_records = 0;
    return result;
}

int slice_stream_send(struct slice_stream *stream)
{
    const struct capture_sink *sink = stream->context->sink;
    struct capture_set *set = stream->context->set;
    size_t size = stream->piece_size;
    int result = size ? send_bytes(stream, stream->bytes + stream->at, size) : 0;

    if (!result && stream->at + size == stream->size && is_at_break(stream)) {
        bool is_loss = stream->missing_records;

        result = send_bytes(stream, stream->bytes, 0);
        if (!result && is_loss)
            result = send_missing(stream);
        if (!result && is_loss && !has_more_files(stream))
            result = send_bytes(stream, stream->bytes, 0);
        stream->has_ended = !has_more_files(stream);
    }
    next_piece(stream);
    if (stream->unreported_bytes) {
        set->done_bytes += stream->unreported_bytes;
        stream->unreported_bytes = 0;
        sink->progress(sink->context, set->done_bytes, set->total_bytes);
    }
    return result;
}
