/* Sends one capture's clocks, and then its data files merged by time. */
#include "plugin/import/ascend/private.h"

/* How far ahead the host's files are sent: a call may be reported after its task has ended. */
#define HOST_LEAD_NS (250 * MS_NS)
#define MAX_STREAMS 512

struct merge {
    struct capture_context context;
    const struct capture *capture;
    struct rankscope_clock clocks[RANKSCOPE_HOST_CLOCK + 1];
    error_text clock_errors[RANKSCOPE_HOST_CLOCK + 1]; /* why a clock has no anchor, or "" */
    struct buffer streams;
};

static bool same_stem(const struct capture_file *a, const struct capture_file *b)
{
    return a->stem_length == b->stem_length && !memcmp(a->path, b->path, a->stem_length);
}

static int open_streams(struct merge *merge)
{
    const struct capture_file *first = merge->capture->files.data;
    const struct capture_file *end = first + BUFFER_COUNT(&merge->capture->files, *first);
    size_t count = 0;

    for (const struct capture_file *file = first; file < end; file++)
        count += file == first || !same_stem(file - 1, file);
    if (count > MAX_STREAMS)
        return fail(merge->context.error, -E2BIG,
                    "%s has more than %d sets of slices; is it one capture?", merge->capture->path,
                    MAX_STREAMS);
    if (!buffer_grow(&merge->streams, count * sizeof(struct slice_stream)))
        return fail_memory(merge->context.error);
    BUFFER_EACH(struct slice_stream, stream, &merge->streams) {
        struct rankscope_clock *clock = &merge->clocks[first->device_id];
        const struct capture_file *next = first + 1;

        while (next < end && same_stem(first, next))
            next++;
        if (!clock->size && first->record_bytes)
            capture_clock_read(merge->capture, first, clock,
                               &merge->clock_errors[first->device_id]);
        slice_stream_open(stream, &merge->context, first, next, clock);
        first = next;
    }
    return 0;
}

/*
 * Tasks are matched to tracks by time, so a device clock with no anchor is estimated: its first
 * record is put at the host's first aging track. False if there is no such record or track.
 */
static bool anchor_at_first_track(struct merge *merge, struct rankscope_clock *clock)
{
    int64_t track_ns = INT64_MAX;
    uint64_t ticks = UINT64_MAX;

    BUFFER_EACH(struct slice_stream, stream, &merge->streams) {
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
    BUFFER_EACH(struct slice_stream, stream, &merge->streams)
        slice_stream_retime(stream);
    return true;
}

static void note_missing_anchor(struct merge *merge, struct rankscope_clock *clock)
{
    const char *cause = merge->clock_errors[clock->device_id].text;
    bool is_host = clock->device_id == RANKSCOPE_HOST_CLOCK;
    error_text owner;

    error_format(&owner, is_host ? "the host" : "device %u", clock->device_id);
    if (!is_host && anchor_at_first_track(merge, clock))
        capture_note(&merge->context,
                     "the times of %s are estimates that put its first record at the host's first "
                     "task: %s",
                     owner.text, cause);
    else
        capture_note(&merge->context,
                     "the times of %s count from its counter's zero at %g MHz, not from the wall "
                     "clock: %s",
                     owner.text, (double)clock->frequency_hz / 1e6, cause);
}

static void note_missing_files(const struct capture_context *context, const struct capture *capture)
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
        capture_note(context, "the capture has no device log, so it gives no device tasks");
    else if (has_tasks && !has_tracks)
        capture_note(context,
                     "the capture has no task_track file, so its device tasks have no names and "
                     "are not known to be kernels");
    if (channels & 1U << RANKSCOPE_CHANNEL_TASK_NAMES || !has_tracks)
        return;
    if (!(channels & 1U << RANKSCOPE_CHANNEL_API))
        capture_note(context,
                     "the capture has no api_event file, so it gives no calls, op names or "
                     "collectives");
    if (!(channels & 1U << RANKSCOPE_CHANNEL_HASH_NAMES))
        capture_note(context, "the capture has no hash_dic file, so its ops have no names");
    if (!(channels & 1U << RANKSCOPE_CHANNEL_TYPE_NAMES))
        capture_note(context,
                     "the capture has no type_info_dic file, so its calls have numbers for names");
}

/*
 * Whether to send a stream unmerged. Two device streams of one channel must not interleave, because
 * their pieces may end inside a record.
 */
static bool is_sent_whole(const struct merge *merge, const struct slice_stream *stream)
{
    for (const struct slice_stream *other = merge->streams.data; other < stream; other++)
        if (capture_file_is_device(stream->first) && other->clock == stream->clock &&
            other->first->channel == stream->first->channel)
            return true;
    return stream->first->is_sent_first;
}

static int64_t due_ns(const struct slice_stream *stream)
{
    return stream->start_ns + (capture_file_is_device(stream->first) ? HOST_LEAD_NS : 0);
}

static int merge_streams(struct merge *merge)
{
    int result = 0;

    BUFFER_EACH(struct slice_stream, stream, &merge->streams)
        while (!result && !stream->has_ended && stream->first->is_sent_first)
            result = slice_stream_send(stream);
    BUFFER_EACH(struct slice_stream, stream, &merge->streams)
        while (!result && !stream->has_ended && is_sent_whole(merge, stream))
            result = slice_stream_send(stream);
    while (!result) {
        struct slice_stream *next = NULL;

        BUFFER_EACH(struct slice_stream, stream, &merge->streams)
            if (!stream->has_ended && (!next || due_ns(stream) < due_ns(next)))
                next = stream;
        if (!next)
            break;
        result = slice_stream_send(next);
    }
    return result;
}

int capture_read(struct capture_set *set, const struct capture *capture,
                 const struct capture_sink *sink, error_text *error)
{
    struct merge merge = {.context = {set, sink, error, capture->name}, .capture = capture};
    int result = open_streams(&merge);

    for (size_t id = 0; !result && id < COUNT_OF(merge.clocks); id++) {
        if (*merge.clock_errors[id].text)
            note_missing_anchor(&merge, &merge.clocks[id]);
        if (merge.clocks[id].size)
            result = sink->clock(sink->context, &merge.clocks[id]);
    }
    if (!result) {
        note_missing_files(&merge.context, capture);
        if (sink->group)
            capture_send_groups(&merge.context, capture);
        result = merge_streams(&merge);
    }
    BUFFER_EACH(struct slice_stream, stream, &merge.streams)
        slice_stream_close(stream);
    buffer_free(&merge.streams);
    return result;
}
