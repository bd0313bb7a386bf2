/* Merges a capture's files by time. */
#include "decoders/ascend/clock.h"
#include "plugin/import/ascend/slice_stream.h"

#include <stdlib.h>

/* A call is reported when it returns, which may be after its task has ended. */
#define HOST_LEAD_NS (250 * MS_NS)
#define MAX_STREAMS 512

struct reading {
    struct capture_set *set;
    const struct capture *capture;
    const struct capture_sink *sink;
    struct rankscope_clock clocks[RANKSCOPE_HOST_CLOCK + 1];
    const char *lacks[RANKSCOPE_HOST_CLOCK + 1]; /* the file that would anchor the clock */
    struct buffer streams;
};

static bool same_stem(const struct capture_file *a, const struct capture_file *b)
{
    return a->stem_length == b->stem_length && !memcmp(a->path, b->path, a->stem_length);
}

static int add_streams(struct reading *reading, error_text *error)
{
    const struct capture_file *files = reading->capture->files.data;
    struct capture_stream *stream = NULL;
    size_t count = 0;

    BUFFER_EACH(const struct capture_file, file, &reading->capture->files)
        count += file == files || !same_stem(file - 1, file);
    if (count > MAX_STREAMS)
        return fail(error, -E2BIG, "%s has more than %d sets of slices; is it one capture?",
                    reading->capture->path, MAX_STREAMS);
    if (!buffer_grow(&reading->streams, count * sizeof(*stream)))
        return fail_memory(error);
    BUFFER_EACH(const struct capture_file, file, &reading->capture->files) {
        struct rankscope_clock *clock = &reading->clocks[file->device_id];

        if (!clock->size && file->record_bytes)
            reading->lacks[file->device_id] = capture_clock_read(reading->capture, file, clock);
        if (!stream || !same_stem(stream->first, file)) {
            stream = stream ? stream + 1 : reading->streams.data;
            memset(stream, 0, offsetof(struct capture_stream, bytes));
            stream->capture = reading->capture;
            stream->sink = reading->sink;
            stream->clock = clock;
            stream->first = file;
        }
        stream->end = file + 1;
    }
    return 0;
}

/*
 * Tasks find their tracks by time, so a device with no anchor is put near its host: its first
 * record at the first track that has not been kept from before.
 */
static bool anchor_at_first_track(struct reading *reading, struct rankscope_clock *clock)
{
    int64_t track_ns = INT64_MAX;
    uint64_t ticks = UINT64_MAX;

    BUFFER_EACH(struct capture_stream, stream, &reading->streams) {
        if (stream->first_ticks && stream->clock == clock)
            ticks = MIN(ticks, stream->first_ticks);
        if (stream->start_ns > 0 && stream->first->has_tracks &&
            stream->first->channel == RANKSCOPE_CHANNEL_COMPACT)
            track_ns = MIN(track_ns, stream->start_ns);
    }
    if (track_ns == INT64_MAX || ticks == UINT64_MAX)
        return false;
    clock->ticks = ticks;
    clock->unix_ns = track_ns;
    BUFFER_EACH(struct capture_stream, stream, &reading->streams)
        if (stream->first_ticks && stream->clock == clock)
            stream->start_ns = clock_to_unix_ns(clock, stream->first_ticks);
    return true;
}

static void note_missing_anchor(struct reading *reading, struct rankscope_clock *clock)
{
    const char *lacks = reading->lacks[clock->device_id];
    bool is_host = clock->device_id == RANKSCOPE_HOST_CLOCK;
    error_text side;

    error_format(&side, is_host ? "the host" : "device %u", clock->device_id);
    if (!is_host && anchor_at_first_track(reading, clock))
        capture_note(reading->capture, reading->sink,
                     "the times of %s are estimates that put its first record at the host's first "
                     "task: its %s is missing or unreadable",
                     side.text, lacks);
    else
        capture_note(reading->capture, reading->sink,
                     "the times of %s count from its counter's zero at %g MHz, not from the wall "
                     "clock: its %s is missing or unreadable",
                     side.text, (double)clock->frequency_hz / 1e6, lacks);
}

static int send_clocks(struct reading *reading)
{
    int result = 0;

    for (size_t id = 0; !result && id < COUNT_OF(reading->clocks); id++) {
        if (reading->lacks[id])
            note_missing_anchor(reading, &reading->clocks[id]);
        if (reading->clocks[id].size)
            result = reading->sink->clock(reading->sink->context, &reading->clocks[id]);
    }
    return result;
}

static void note_missing_files(const struct capture *capture, const struct capture_sink *sink)
{
    bool has_device = false, has_tasks = capture->chip == 0, has_tracks = false;
    uint32_t channels = 0;

    BUFFER_EACH(const struct capture_file, file, &capture->files) {
        channels |= 1U << file->channel;
        has_tracks |= file->has_tracks;
        has_device |= capture_file_is_device(file);
        has_tasks |= capture_file_is_device(file) && file->channel != RANKSCOPE_CHANNEL_TS_TRACK &&
                     file->channel != RANKSCOPE_CHANNEL_TS_TRACK_V6;
    }
    if (!has_device || (!has_tasks && has_tracks))
        capture_note(capture, sink, "the capture has no device log, so it gives no device tasks");
    else if (has_tasks && !has_tracks)
        capture_note(capture, sink,
                     "the capture has no task_track file, so its device tasks have no names and "
                     "are not known to be kernels");
    if (channels & 1U << RANKSCOPE_CHANNEL_TASK_NAMES || !has_tracks)
        return;
    if (!(channels & 1U << RANKSCOPE_CHANNEL_API))
        capture_note(capture, sink,
                     "the capture has no api_event file, so it gives no calls, op names or "
                     "collectives");
    if (!(channels & 1U << RANKSCOPE_CHANNEL_HASH_NAMES))
        capture_note(capture, sink, "the capture has no hash_dic file, so its ops have no names");
    if (!(channels & 1U << RANKSCOPE_CHANNEL_TYPE_NAMES))
        capture_note(capture, sink,
                     "the capture has no type_info_dic file, so its calls have numbers for names");
}

static int send_piece(struct reading *reading, struct capture_stream *stream)
{
    int result = capture_stream_send(stream);

    if (stream->read_bytes) {
        reading->set->done_bytes += stream->read_bytes;
        stream->read_bytes = 0;
        reading->sink->progress(reading->sink->context, reading->set->done_bytes,
                                reading->set->total_bytes);
    }
    return result;
}

/* A device's channel is cut anywhere, so a second set of files for it cannot take turns. */
static bool goes_first(const struct reading *reading, const struct capture_stream *stream)
{
    for (const struct capture_stream *other = reading->streams.data; other < stream; other++)
        if (capture_file_is_device(stream->first) && other->clock == stream->clock &&
            other->first->channel == stream->first->channel)
            return true;
    return stream->first->goes_first;
}

static int64_t due_ns(const struct capture_stream *stream)
{
    return stream->start_ns + (capture_file_is_device(stream->first) ? HOST_LEAD_NS : 0);
}

static int merge_streams(struct reading *reading)
{
    int result = 0;

    BUFFER_EACH(struct capture_stream, stream, &reading->streams)
        while (!result && !stream->has_ended && stream->first->goes_first)
            result = send_piece(reading, stream);
    BUFFER_EACH(struct capture_stream, stream, &reading->streams)
        while (!result && !stream->has_ended && goes_first(reading, stream))
            result = send_piece(reading, stream);
    while (!result) {
        struct capture_stream *next = NULL;

        BUFFER_EACH(struct capture_stream, stream, &reading->streams)
            if (!stream->has_ended && (!next || due_ns(stream) < due_ns(next)))
                next = stream;
        if (!next)
            break;
        result = send_piece(reading, next);
    }
    return result;
}

int capture_read(struct capture_set *set, const struct capture *capture,
                 const struct capture_sink *sink, error_text *error)
{
    struct reading reading = {.set = set, .capture = capture, .sink = sink};
    int result = add_streams(&reading, error);

    if (!result) {
        BUFFER_EACH(struct capture_stream, stream, &reading.streams)
            capture_stream_advance(stream);
        result = send_clocks(&reading);
    }
    if (!result) {
        note_missing_files(capture, sink);
        result = merge_streams(&reading);
    }
    BUFFER_EACH(struct capture_stream, stream, &reading.streams)
        capture_stream_close(stream);
    buffer_free(&reading.streams);
    return result;
}
