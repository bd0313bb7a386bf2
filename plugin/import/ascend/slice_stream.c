/* Reads slices, notices what is missing between them, and chooses where to cut. */
#include "plugin/import/ascend/slice_stream.h"

#include "decoders/ascend/clock.h"
#include "decoders/ascend/decoder.h"
#include "decoders/ascend/formats.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_PIECE_NS (20 * MS_NS)
#define MAX_PIECE_BYTES (STREAM_BYTES / 2)
/* A piece is timed with the records after it, so that one damaged time cannot hold it back. */
#define RECORDS_AHEAD 4
/* Of one loss: the count in its Gap is a lower bound. */
#define MAX_MISSING_RECORDS 65536
#define REPORT_MAGIC 0x5a5a

static const struct capture_file *current(const struct capture_stream *stream)
{
    return stream->first + stream->opened - 1;
}

void capture_stream_close(struct capture_stream *stream)
{
    if (stream->is_open)
        close(stream->fd);
    stream->is_open = false;
}

static void give_up_file(struct capture_stream *stream, const char *cause)
{
    capture_note(stream->capture, stream->sink, "cannot read %s, so its records are lost: %s",
                 capture_file_name(current(stream)), cause);
    stream->missing_records++;
    capture_stream_close(stream);
}

static void open_next(struct capture_stream *stream)
{
    uint64_t expected = stream->opened ? current(stream)->slice + 1 : 0;
    const struct capture_file *file = stream->first + stream->opened++;
    struct stat status;

    if (file->slice > expected) {
        capture_note(stream->capture, stream->sink,
                     "%" PRIu64 " slice(s) before %s are missing, with their records",
                     file->slice - expected, capture_file_name(file));
        stream->missing_records += file->slice - expected;
    }
    stream->offset = 0;
    stream->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    stream->is_open = stream->fd >= 0;
    if (!stream->is_open || fstat(stream->fd, &status))
        give_up_file(stream, strerror(errno));
    else if (!S_ISREG(status.st_mode))
        give_up_file(stream, "it is not a regular file");
}

static bool read_written_size(const struct capture_file *file, uint64_t *size)
{
    char path[PATH_MAX + sizeof(".done")];

    snprintf(path, sizeof(path), "%s.done", file->path);
    return capture_log_number(path, "filesize", size);
}

/* Whether the log's rolling counter does not add up, so that the decoder counts the loss itself. */
static bool shows_its_loss(const struct capture_stream *stream)
{
    static const struct format *const logs[] = {
        [RANKSCOPE_CHANNEL_STARS] = &stars_format,
        [RANKSCOPE_CHANNEL_HWTS] = &hwts_format,
        [RANKSCOPE_CHANNEL_HWTS_VECTOR] = &hwts_format,
        [RANKSCOPE_CHANNEL_STARS_V6] = &stars_v6_format,
    };
    uint32_t channel = stream->first->channel;
    const struct format *log = channel < COUNT_OF(logs) ? logs[channel] : NULL;
    uint64_t count = log ? stream->offset / log->usual_size : 0;
    uint8_t first[HEAD_BYTES], last[HEAD_BYTES];

    if (!count || pread(stream->fd, first, HEAD_BYTES, 0) != HEAD_BYTES ||
        pread(stream->fd, last, HEAD_BYTES, (off_t)((count - 1) * log->usual_size)) != HEAD_BYTES ||
        !log->size_of(first, true))
        return false;
    return !log->size_of(last, true) ||
           ((log->counter_of(first) + count - 1) & 0xf) != log->counter_of(last);
}

/* Only its side file tells of a slice that was the last. */
static void note_lost_last_slice(struct capture_stream *stream)
{
    const struct capture_file *file = current(stream);
    char path[PATH_MAX + 32];
    uint64_t written;

    snprintf(path, sizeof(path), "%.*s.slice_%" PRIu64 ".done", (int)file->stem_length, file->path,
             file->slice + 1);
    if (!capture_log_number(path, "filesize", &written) || !written)
        return;
    capture_note(stream->capture, stream->sink, "the slice after %s is missing, with its records",
                 capture_file_name(file));
    stream->missing_records++;
}

/* The side file says how long the slice was. A part of a record is for the decoder to find. */
static void end_file(struct capture_stream *stream)
{
    const struct capture_file *file = current(stream);
    bool is_last = file + 1 == stream->end;
    uint64_t written, next;

    if (!read_written_size(file, &written)) {
        if (!stream->offset) {
            capture_note(stream->capture, stream->sink, "%s is empty", capture_file_name(file));
            stream->missing_records += stream->end[-1].size != 0;
        }
    } else if (written > stream->offset &&
               /* A slice that was split later goes on in one that has no side file. */
               (is_last || !stream->offset || read_written_size(file + 1, &next))) {
        capture_note(stream->capture, stream->sink,
                     "%s is cut short: it has %" PRIu64 " of its %" PRIu64 " bytes",
                     capture_file_name(file), stream->offset, written);
        if (!shows_its_loss(stream))
            stream->missing_records +=
                file->record_bytes ? (written - stream->offset) / file->record_bytes : 1;
    }
    if (is_last)
        note_lost_last_slice(stream);
    capture_stream_close(stream);
}

static bool has_more_files(const struct capture_stream *stream)
{
    return stream->is_open || stream->first + stream->opened < stream->end;
}

/* Whether the bytes that are held are the last before the end or a loss. */
static bool is_at_break(const struct capture_stream *stream)
{
    return stream->missing_records || !has_more_files(stream);
}

static void fill(struct capture_stream *stream)
{
    stream->size -= stream->at;
    memmove(stream->bytes, stream->bytes + stream->at, stream->size);
    stream->at = 0;
    while (stream->size < STREAM_BYTES && !is_at_break(stream)) {
        uint8_t *to = stream->bytes + stream->size;
        size_t mark = 0;
        ssize_t count;

        if (!stream->is_open) {
            open_next(stream);
            continue;
        }
        count = read(stream->fd, to, STREAM_BYTES - stream->size);
        if (count > 0) {
            if (!stream->first->record_bytes && !stream->offset)
                mark = capture_mark_bytes(to, (size_t)count);
            if (mark)
                memmove(to, to + mark, (size_t)count - mark);
            stream->size += (size_t)count - mark;
            stream->offset += (size_t)count;
            stream->read_bytes += (size_t)count;
        } else if (!count) {
            end_file(stream);
        } else if (errno != EINTR) {
            give_up_file(stream, strerror(errno));
        }
    }
}

/* Several files of host reports share a channel, so they may take turns only between records. */
static size_t cut_before_report(const struct capture_stream *stream, size_t least)
{
    const uint8_t *bytes = stream->bytes + stream->at;
    size_t held = stream->size - stream->at, record_bytes = stream->first->record_bytes;

    for (size_t at = 0; at + sizeof(uint16_t) <= held;) {
        bool is_head = load16(bytes, at) == REPORT_MAGIC;

        if (is_head && at >= least)
            return at;
        at += is_head ? record_bytes : 1;
    }
    return held;
}

/* Returns how long the next `size` bytes last, and notes when they start. */
static int64_t time_piece(struct capture_stream *stream, size_t size)
{
    const struct capture_file *file = stream->first;
    size_t held = stream->size - stream->at;
    uint64_t first, last;

    if (!decoder_peek_ticks(file->channel, stream->bytes + stream->at,
                            MIN(held, size + (size_t)RECORDS_AHEAD * file->record_bytes), &first,
                            &last))
        return 0;
    stream->first_ticks = first;
    stream->start_ns = clock_to_unix_ns(stream->clock, first);
    return clock_to_unix_ns(stream->clock, last) - stream->start_ns;
}

void capture_stream_advance(struct capture_stream *stream)
{
    size_t record_bytes = stream->first->record_bytes, held;

    stream->at += stream->piece_size;
    if (stream->size - stream->at < MAX_PIECE_BYTES + (RECORDS_AHEAD + 1) * record_bytes)
        fill(stream);
    held = stream->size - stream->at;
    stream->piece_size = held;
    if (!record_bytes)
        return;
    stream->stride = MIN(MAX(2 * stream->stride, 1), MAX_PIECE_BYTES / record_bytes);
    while (time_piece(stream, stream->stride * record_bytes) > MAX_PIECE_NS && stream->stride > 1)
        stream->stride /= 2;
    stream->piece_size = capture_file_is_device(stream->first)
                             ? MIN(held, stream->stride * record_bytes)
                             : cut_before_report(stream, stream->stride * record_bytes);
}

static int send(const struct capture_stream *stream, const void *data, size_t size)
{
    const struct capture_file *file = stream->first;

    return stream->sink->bytes(stream->sink->context, file->channel,
                               capture_file_is_device(file) ? file->device_id : 0, data, size);
}

/* No record begins with these bytes, and no line of a dictionary is like these. */
static int send_missing(struct capture_stream *stream)
{
    size_t record_bytes = stream->first->record_bytes, unit = record_bytes ? record_bytes : 2;
    size_t left = MIN(stream->missing_records, MAX_MISSING_RECORDS) * unit;
    uint8_t filler[4 * KIB];
    int result = 0;

    for (size_t i = 0; i < sizeof(filler); i++)
        filler[i] = !record_bytes && i % 2 ? '\n' : 0xff;
    for (size_t size; left && !result; left -= size) {
        size = MIN(left, sizeof(filler));
        result = send(stream, filler, size);
    }
    stream->missing_records = 0;
    return result;
}

int capture_stream_send(struct capture_stream *stream)
{
    int result =
        stream->piece_size ? send(stream, stream->bytes + stream->at, stream->piece_size) : 0;

    if (!result && stream->at + stream->piece_size == stream->size && is_at_break(stream)) {
        bool is_loss = stream->missing_records;

        result = send(stream, stream->bytes, 0);
        if (!result && is_loss)
            result = send_missing(stream);
        if (!result && is_loss && !has_more_files(stream))
            result = send(stream, stream->bytes, 0);
        stream->has_ended = !has_more_files(stream);
    }
    capture_stream_advance(stream);
    return result;
}
