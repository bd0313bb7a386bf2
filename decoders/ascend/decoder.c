/* Routes each channel's bytes through framing, pairing and the join. */
#include "decoders/ascend/decoder.h"

#include "decoders/ascend/device_records.h"
#include "decoders/ascend/framer.h"
#include "proto/util/bound.h"

#define MAX_WAITING BOUND(8192, 8)
#define RELEASE_BATCH BOUND(256, 2)

/* The bytes of one channel of one device. */
struct stream {
    struct entry entry;
    struct framer framer;
    struct pairing pairing;
    struct decoder *decoder;
    uint32_t channel, device_id;
    const struct rankscope_clock *clock;
    uint64_t latest_ticks; /* of the latest good record */
    uint64_t lost;         /* not yet reported */
    bool has_ended;
};

struct decoder {
    struct host_reports host;
    struct join join;
    struct rankscope_clock clocks[RANKSCOPE_MAX_DEVICES];
    struct table streams;
    struct device_span *waiting; /* a ring of MAX_WAITING */
    size_t first_waiting, waiting_count;
    size_t waited_a_tick; /* how many of those were there at the last tick */
};

static const struct format *format_of(uint32_t channel)
{
    static const struct format *const formats[] = {
        [RANKSCOPE_CHANNEL_STARS] = &stars_format,
        [RANKSCOPE_CHANNEL_HWTS] = &hwts_format,
        [RANKSCOPE_CHANNEL_HWTS_VECTOR] = &hwts_format,
        [RANKSCOPE_CHANNEL_TS_TRACK] = &ts_track_format,
        [RANKSCOPE_CHANNEL_STARS_V6] = &stars_v6_format,
        [RANKSCOPE_CHANNEL_TS_TRACK_V6] = &ts_track_v6_format,
        [RANKSCOPE_CHANNEL_API] = &api_format,
        [RANKSCOPE_CHANNEL_COMPACT] = &compact_format,
        [RANKSCOPE_CHANNEL_COMPACT_UNAGING] = &compact_format,
        [RANKSCOPE_CHANNEL_ADDITIONAL] = &additional_format,
    };

    return channel < COUNT_OF(formats) ? formats[channel] : NULL;
}

static bool is_names(uint32_t channel)
{
    return channel >= RANKSCOPE_CHANNEL_HASH_NAMES && channel <= RANKSCOPE_CHANNEL_TASK_NAMES;
}

/* A loss lies between the good records on either side of it. */
static void report_loss(struct stream *stream, int64_t next_ns)
{
    struct host_reports *host = &stream->decoder->host;
    int64_t start_ns =
        stream->latest_ticks ? clock_to_unix_ns(stream->clock, stream->latest_ticks) : next_ns;

    output_gap(&host->output, stream->clock->frequency_hz ? stream->framer.format->name : "clock",
               stream->lost, span_is_plausible(start_ns, next_ns) ? start_ns : next_ns, next_ns);
    host->collectives.lost_until_ns = MAX(host->collectives.lost_until_ns, next_ns);
    stream->lost = 0;
}

static void report_trailing_loss(struct stream *stream)
{
    if (stream->lost) {
        int64_t ns =
            stream->latest_ticks ? clock_to_unix_ns(stream->clock, stream->latest_ticks) : -1;

        report_loss(stream, ns < 0 ? stream->clock->unix_ns : ns);
    }
}

/* Records after the stream's latest will never come. */
static void doubt_collectives(struct stream *stream)
{
    int64_t *until_ns = &stream->decoder->host.collectives.lost_until_ns;
    int64_t latest_ns = clock_to_unix_ns(stream->clock, stream->latest_ticks);

    if (stream->latest_ticks)
        *until_ns = MAX(*until_ns, latest_ns);
}

static void release_spans(struct decoder *decoder, size_t count)
{
    for (size_t i = 0; i < count; i++)
        join_span(&decoder->join, &decoder->waiting[(decoder->first_waiting + i) % MAX_WAITING],
                  &decoder->host.output);
    decoder->waiting_count -= count;
    decoder->first_waiting =
        decoder->waiting_count ? (decoder->first_waiting + count) % MAX_WAITING : 0;
    decoder->waited_a_tick -= MIN(count, decoder->waited_a_tick);
}

static void on_span(void *context, const struct device_span *span)
{
    struct stream *stream = context;
    struct decoder *decoder = stream->decoder;

    if (decoder->waiting_count == MAX_WAITING)
        release_spans(decoder, RELEASE_BATCH);
    decoder->join.has_task_log[stream->device_id] |= span->key.subject == SUBJECT_TASK;
    decoder->waiting[(decoder->first_waiting + decoder->waiting_count++) % MAX_WAITING] = *span;
}

static void on_unpaired(void *context, uint64_t records)
{
    ((struct stream *)context)->lost += records;
}

static struct stream *stream_of(struct framer *framer)
{
    return (struct stream *)((char *)framer - offsetof(struct stream, framer));
}

static void on_damage(struct framer *framer, uint64_t records)
{
    stream_of(framer)->lost += records;
    pairing_note_loss(&stream_of(framer)->pairing, records);
}

static void take_flip(struct stream *stream, const struct event_key *flip)
{
    const struct task_key key = {flip->device_id, flip->stream_id, flip->task_id};

    launches_add_flip(&stream->decoder->host.launches, &key, (uint16_t)flip->flip.number,
                      clock_to_unix_ns(stream->clock, flip->flip.ticks), true);
}

static void on_device_record(struct framer *framer, const uint8_t *record)
{
    struct stream *stream = stream_of(framer);
    struct device_event event = {.key.device_id = stream->device_id};
    uint64_t ticks = framer->format->ticks_of(record);
    int64_t ns;

    framer->format->decode(record, stream->decoder->host.expanded_ids, &event);
    if (event.edge == EVENT_FLIP)
        take_flip(stream, &event.key);
    if (event.edge == EVENT_NONE || event.edge == EVENT_FLIP)
        return;
    ns = clock_to_unix_ns(stream->clock, ticks);
    if (ns < 0) {
        on_damage(framer, 1);
        return;
    }
    if (event.key.subject == SUBJECT_KEYPOINT && event.key.task_id == TAG_STEP)
        stream->decoder->join.keypoints[stream->device_id].has_training_steps = true;
    pairing_take(&stream->pairing, &event, ns);
    if (stream->lost)
        report_loss(stream, ns);
    stream->latest_ticks = ticks;
}

static void on_host_record(struct framer *framer, const uint8_t *record)
{
    struct stream *stream = stream_of(framer);
    uint64_t ticks = framer->format->ticks_of(record);

    if (!host_take(&stream->decoder->host, stream->channel, record)) {
        stream->lost++;
    } else if (ticks) {
        int64_t ns = stream->lost ? clock_to_unix_ns(stream->clock, ticks) : -1;

        if (ns >= 0)
            report_loss(stream, ns);
        stream->latest_ticks = ticks;
    }
}

static int get_stream(struct decoder *decoder, uint32_t channel, uint32_t device_id,
                      struct stream **out)
{
    const struct format *format = format_of(channel);
    const uint32_t key[] = {channel, format && format->decode ? device_id : 0};
    struct stream *stream;

    if (!format || key[1] >= RANKSCOPE_MAX_DEVICES)
        return -EINVAL;
    if (format->decode && !decoder->waiting) {
        decoder->waiting = malloc(MAX_WAITING * sizeof(*decoder->waiting));
        if (!decoder->waiting)
            return -ENOMEM;
    }
    stream = *out = table_get(&decoder->streams, key, sizeof(key), sizeof(*stream), SIZE_MAX);
    if (!stream)
        return -ENOMEM;
    if (stream->decoder)
        return 0;
    stream->decoder = decoder;
    stream->channel = channel;
    stream->device_id = key[1];
    stream->clock = format->decode ? &decoder->clocks[device_id] : &decoder->host.clock;
    stream->framer = (struct framer){
        .format = format,
        .on_record = format->decode ? on_device_record : on_host_record,
        .on_loss = on_damage,
    };
    stream->pairing =
        (struct pairing){.on_span = on_span, .on_loss = on_unpaired, .context = stream};
    return 0;
}

static void names_changed(struct decoder *decoder, uint64_t lost_lines)
{
    struct host_reports *host = &decoder->host;

    host->names_version++;
    output_gap(&host->output, "names", lost_lines, host->clock.unix_ns, host->clock.unix_ns);
}

struct decoder *decoder_new(activity_sink sink, void *context)
{
    struct decoder *decoder = calloc(1, sizeof(*decoder));

    if (decoder) {
        host_init(&decoder->host, sink, context);
        decoder->join.host = &decoder->host;
    }
    return decoder;
}

void decoder_free(struct decoder *decoder)
{
    if (!decoder)
        return;
    TABLE_EACH(stream, stream, &decoder->streams) {
        framer_free(&stream->framer);
        pairing_free(&stream->pairing);
    }
    table_clear(&decoder->streams);
    host_free(&decoder->host);
    free(decoder->waiting);
    free(decoder);
}

int decoder_set_clock(struct decoder *decoder, const struct rankscope_clock *clock)
{
    if (clock->device_id > RANKSCOPE_HOST_CLOCK || !clock->frequency_hz || clock->unix_ns < 0 ||
        clock->unix_ns > MAX_TIME_NS)
        return -EINVAL;
    if (clock->device_id == RANKSCOPE_HOST_CLOCK)
        decoder->host.clock = *clock;
    else
        decoder->clocks[clock->device_id] = *clock;
    return 0;
}

int decoder_feed(struct decoder *decoder, uint32_t channel, uint32_t device_id, const void *data,
                 size_t size)
{
    struct stream *stream;
    int result;

    if (is_names(channel)) {
        names_changed(decoder, names_feed(&decoder->host.names, channel, data, size));
        return 0;
    }
    /* The report that says how ids are packed may be the last of its stream, and held back. */
    TABLE_EACH(stream, other, &decoder->streams)
        if (channel == RANKSCOPE_CHANNEL_STARS &&
            other->channel == RANKSCOPE_CHANNEL_COMPACT_UNAGING)
            framer_pause(&other->framer);
    result = get_stream(decoder, channel, device_id, &stream);
    if (result || !size)
        return result;
    /* What was open when it ended has finished unseen since. */
    if (stream->has_ended)
        pairing_note_loss(&stream->pairing, 0);
    if (stream->has_ended && stream->framer.format->decode)
        doubt_collectives(stream);
    stream->has_ended = false;
    framer_feed(&stream->framer, data, size);
    return 0;
}

int decoder_break(struct decoder *decoder, uint32_t channel, uint32_t device_id, bool dropped)
{
    struct stream *stream;
    int result;

    if (is_names(channel)) {
        names_changed(decoder, names_end_line(&decoder->host.names, channel));
        return 0;
    }
    result = get_stream(decoder, channel, device_id, &stream);
    if (result)
        return result;
    framer_break(&stream->framer, dropped);
    stream->has_ended = true;
    /* The ends of open spans may be gone, and their ids will be used again. */
    if (dropped) {
        pairing_free(&stream->pairing);
        doubt_collectives(stream);
    }
    report_trailing_loss(stream);
    return 0;
}

void decoder_tick(struct decoder *decoder)
{
    TABLE_EACH(stream, stream, &decoder->streams) {
        framer_pause(&stream->framer);
        report_trailing_loss(stream);
    }
    markers_tick(&decoder->host.markers);
    release_spans(decoder, decoder->waited_a_tick);
    decoder->waited_a_tick = decoder->waiting_count;
}

void decoder_hurry(struct decoder *decoder)
{
    TABLE_EACH(stream, stream, &decoder->streams)
        framer_pause(&stream->framer);
    while (decoder->waiting_count &&
           join_is_ready(&decoder->join, &decoder->waiting[decoder->first_waiting]))
        release_spans(decoder, 1);
}

bool decoder_holds_records(const struct decoder *decoder)
{
    TABLE_EACH(stream, stream, &decoder->streams)
        if (stream->framer.held.size)
            return true;
    return decoder->waiting_count || decoder->host.markers.partial_count;
}

struct viewing {
    struct join *join;
    struct output output;
};

static void show_open_span(void *context, const struct device_span *span)
{
    const struct viewing *viewing = context;

    join_span(viewing->join, span, &viewing->output);
}

void decoder_each_open(struct decoder *decoder, activity_sink sink, void *context)
{
    struct viewing viewing = {&decoder->join, {sink, context}};
    bool is_live = false;

    TABLE_EACH(stream, stream, &decoder->streams) {
        if (!stream->has_ended)
            pairing_each_open(&stream->pairing, show_open_span, &viewing);
        is_live |= !stream->has_ended && stream->framer.format->decode;
    }
    if (is_live)
        collectives_each_open(&decoder->host.collectives, &viewing.output);
}

void decoder_each_waiting(struct decoder *decoder, activity_sink sink, void *context)
{
    for (size_t i = 0; i < decoder->waiting_count; i++)
        join_preview(&decoder->join, &decoder->waiting[(decoder->first_waiting + i) % MAX_WAITING],
                     &(struct output){sink, context});
}

void decoder_reach(struct decoder *decoder, int64_t unix_ns)
{
    TABLE_EACH(stream, stream, &decoder->streams) {
        framer_pause(&stream->framer);
        if (!stream->has_ended)
            stream->pairing.latest_ns = MAX(stream->pairing.latest_ns, unix_ns);
    }
}

void decoder_finish(struct decoder *decoder)
{
    for (uint32_t channel = RANKSCOPE_CHANNEL_HASH_NAMES; is_names(channel); channel++)
        decoder_break(decoder, channel, 0, false);
    TABLE_EACH(stream, stream, &decoder->streams)
        framer_break(&stream->framer, false);
    TABLE_EACH(stream, stream, &decoder->streams) {
        pairing_finish(&stream->pairing);
        report_trailing_loss(stream);
    }
    release_spans(decoder, decoder->waiting_count);
    join_finish(&decoder->join);
}

bool decoder_peek_ticks(uint32_t channel, const void *data, size_t size, uint64_t *first,
                        uint64_t *last)
{
    const struct format *format = format_of(channel);
    const uint8_t *at = data, *end = at + size;

    *first = UINT64_MAX;
    *last = 0;
    while (format && end - at >= HEAD_BYTES) {
        size_t length = format->size_of(at, true);
        uint64_t ticks = length && length <= (size_t)(end - at) ? format->ticks_of(at) : 0;

        if (ticks) {
            *first = MIN(*first, ticks);
            *last = MAX(*last, ticks);
        }
        at += ticks ? length : 1;
    }
    return *last != 0;
}
