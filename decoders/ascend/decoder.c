/* Routes each channel's bytes through the decoder's stages, and holds finished spans in a queue. */
#include "decoders/ascend/decoder.h"

#include "decoders/ascend/device_records.h"
#include "decoders/ascend/framer.h"

#define MAX_WAITING BOUND(8192, 8)
#define RELEASE_SPANS BOUND(256, 2)

/* Decodes one channel of one device, or of the host. */
struct channel_reader {
    struct entry entry;
    struct framer framer;
    struct pairing pairing;
    struct decoder *decoder;
    uint32_t channel, device_id;
    const struct rankscope_clock *clock;
    uint64_t latest_ticks; /* of the latest good record */
    uint64_t lost;         /* lost records that no Gap has reported yet */
    bool has_ended;
};

struct decoder {
    struct host_reports host;
    struct device_records records;
    struct rankscope_clock clocks[RANKSCOPE_HOST_CLOCK + 1];
    struct table readers;
    struct device_span *waiting; /* a ring of MAX_WAITING */
    size_t first_waiting, waiting_count;
    size_t due_count; /* how many waiting spans were there at the last decoder_tick() */
};

static bool is_dictionary(uint32_t channel)
{
    return channel >= RANKSCOPE_CHANNEL_HASH_NAMES && channel <= RANKSCOPE_CHANNEL_TASK_NAMES;
}

/* The Unix time of the channel's latest good record, or -1 if there is none. */
static int64_t latest_record_ns(const struct channel_reader *reader)
{
    return reader->latest_ticks ? clock_to_unix_ns(reader->clock, reader->latest_ticks) : -1;
}

/* Emits a Gap for the lost records, from the last good record to the next, at `next_ns`. */
static void report_loss(struct channel_reader *reader, int64_t next_ns)
{
    struct host_reports *host = &reader->decoder->host;
    const char *source = reader->clock->frequency_hz ? reader->framer.format->name : "clock";
    int64_t start_ns = latest_record_ns(reader);

    if (!span_is_plausible(start_ns, next_ns))
        start_ns = next_ns;
    output_gap(&host->output, source, reader->lost, start_ns, next_ns);
    collectives_note_loss(&host->collectives, next_ns);
    reader->lost = 0;
}

static void report_trailing_loss(struct channel_reader *reader)
{
    if (reader->lost) {
        int64_t ns = latest_record_ns(reader);

        report_loss(reader, ns < 0 ? reader->clock->unix_ns : ns);
    }
}

static struct device_span *waiting_span(const struct decoder *decoder, size_t index)
{
    return &decoder->waiting[(decoder->first_waiting + index) % MAX_WAITING];
}

static void release_spans(struct decoder *decoder, size_t count)
{
    for (size_t i = 0; i < count; i++)
        device_records_emit(&decoder->records, waiting_span(decoder, i), &decoder->host.output);
    decoder->waiting_count -= count;
    decoder->first_waiting =
        decoder->waiting_count ? (decoder->first_waiting + count) % MAX_WAITING : 0;
    decoder->due_count -= MIN(count, decoder->due_count);
}

static void on_span(void *context, const struct device_span *span)
{
    struct decoder *decoder = context;

    if (decoder->waiting_count == MAX_WAITING)
        release_spans(decoder, RELEASE_SPANS);
    device_records_note_span(&decoder->records, &span->key);
    *waiting_span(decoder, decoder->waiting_count++) = *span;
}

static void on_damage(void *context, uint64_t records)
{
    struct channel_reader *reader = context;

    reader->lost += records;
    pairing_note_loss(&reader->pairing, records);
}

static void on_device_record(void *context, const uint8_t *record)
{
    struct channel_reader *reader = context;
    struct device_event event = {.key.device_id = reader->device_id};
    const struct event_key *key = &event.key;
    uint64_t ticks = reader->framer.format->ticks_of(record);

    reader->framer.format->decode(record, reader->decoder->host.expanded_ids, &event);
    if (event.edge == EVENT_FLIP)
        track_matcher_add_flip(&reader->decoder->host.tracks,
                               &(struct task_key){key->device_id, key->stream_id, key->task_id},
                               (uint16_t)key->flip.number,
                               clock_to_unix_ns(reader->clock, key->flip.ticks), true);
    if (event.edge == EVENT_NONE || event.edge == EVENT_FLIP)
        return;
    int64_t ns = clock_to_unix_ns(reader->clock, ticks);
    if (ns < 0) {
        on_damage(reader, 1);
        return;
    }
    device_records_note_event(&reader->decoder->records, key);
    pairing_add(&reader->pairing, &event, ns);
    if (reader->lost)
        report_loss(reader, ns);
    reader->latest_ticks = ticks;
}

static void on_host_record(void *context, const uint8_t *record)
{
    struct channel_reader *reader = context;
    uint64_t ticks = reader->framer.format->ticks_of(record);

    if (host_reports_add(&reader->decoder->host, reader->channel, record) < 0) {
        reader->lost++;
    } else if (ticks) {
        int64_t ns = reader->lost ? clock_to_unix_ns(reader->clock, ticks) : -1;

        if (ns >= 0)
            report_loss(reader, ns);
        reader->latest_ticks = ticks;
    }
}

static int get_reader(struct decoder *decoder, uint32_t channel, uint32_t device_id,
                      struct channel_reader **out)
{
    const struct format *format = format_of_channel(channel);
    const uint32_t key[] = {channel, format && format->decode ? device_id : 0};

    if (!format || key[1] >= RANKSCOPE_MAX_DEVICES)
        return -EINVAL;
    if (format->decode && !decoder->waiting) {
        decoder->waiting = malloc(MAX_WAITING * sizeof(*decoder->waiting));
        if (!decoder->waiting)
            return -ENOMEM;
    }
    struct channel_reader *reader = *out =
        table_get(&decoder->readers, key, sizeof(key), sizeof(*reader), SIZE_MAX);
    if (!reader)
        return -ENOMEM;
    if (reader->decoder)
        return 0;
    reader->decoder = decoder;
    reader->channel = channel;
    reader->device_id = key[1];
    reader->clock = &decoder->clocks[format->decode ? device_id : RANKSCOPE_HOST_CLOCK];
    reader->framer = (struct framer){
        .format = format,
        .context = reader,
        .on_record = format->decode ? on_device_record : on_host_record,
        .on_loss = on_damage,
    };
    reader->pairing =
        (struct pairing){.on_span = on_span, .context = decoder, .lost = &reader->lost};
    return 0;
}

static void report_lost_names(struct host_reports *host, uint64_t lines)
{
    output_gap(&host->output, "names", lines, host->clock->unix_ns, host->clock->unix_ns);
}

struct decoder *decoder_new(activity_sink sink, void *context)
{
    struct decoder *decoder = calloc(1, sizeof(*decoder));

    if (decoder) {
        host_reports_init(&decoder->host, &decoder->clocks[RANKSCOPE_HOST_CLOCK],
                          (struct output){sink, context});
        decoder->records.host = &decoder->host;
    }
    return decoder;
}

void decoder_free(struct decoder *decoder)
{
    if (!decoder)
        return;
    TABLE_EACH(channel_reader, reader, &decoder->readers) {
        framer_free(&reader->framer);
        pairing_free(&reader->pairing);
    }
    table_clear(&decoder->readers);
    host_reports_free(&decoder->host);
    free(decoder->waiting);
    free(decoder);
}

int decoder_set_clock(struct decoder *decoder, const struct rankscope_clock *clock)
{
    if (clock->device_id > RANKSCOPE_HOST_CLOCK || !clock->frequency_hz || clock->unix_ns < 0 ||
        clock->unix_ns > MAX_TIME_NS)
        return -EINVAL;
    decoder->clocks[clock->device_id] = *clock;
    return 0;
}

int decoder_feed(struct decoder *decoder, uint32_t channel, uint32_t device_id, const void *data,
                 size_t size)
{
    struct channel_reader *reader;

    if (is_dictionary(channel)) {
        report_lost_names(&decoder->host,
                          dictionary_feed(&decoder->host.dictionary, channel, data, size));
        return 0;
    }
    /* The report of how STARS packs ids is needed now, but its framer may still be holding it. */
    TABLE_EACH(channel_reader, other, &decoder->readers)
        if (channel == RANKSCOPE_CHANNEL_STARS &&
            other->channel == RANKSCOPE_CHANNEL_COMPACT_UNAGING)
            framer_flush(&other->framer);
    int result = get_reader(decoder, channel, device_id, &reader);
    if (result || !size)
        return result;
    /* Spans that were open when the channel ended have since finished unseen. */
    if (reader->has_ended)
        pairing_note_loss(&reader->pairing, 0);
    if (reader->has_ended && reader->framer.format->decode)
        collectives_note_loss(&decoder->host.collectives, latest_record_ns(reader));
    reader->has_ended = false;
    framer_feed(&reader->framer, data, size);
    return 0;
}

int decoder_break(struct decoder *decoder, uint32_t channel, uint32_t device_id, bool dropped)
{
    struct channel_reader *reader;

    if (is_dictionary(channel)) {
        report_lost_names(&decoder->host, dictionary_end_line(&decoder->host.dictionary, channel));
        return 0;
    }
    int result = get_reader(decoder, channel, device_id, &reader);
    if (result)
        return result;
    framer_break(&reader->framer, dropped);
    reader->has_ended = true;
    /* The ends of open spans may be gone, and their ids will be used again. */
    if (dropped) {
        pairing_free(&reader->pairing);
        collectives_note_loss(&decoder->host.collectives, latest_record_ns(reader));
    }
    report_trailing_loss(reader);
    return 0;
}

void decoder_tick(struct decoder *decoder)
{
    TABLE_EACH(channel_reader, reader, &decoder->readers) {
        framer_flush(&reader->framer);
        report_trailing_loss(reader);
    }
    markers_tick(&decoder->host.markers);
    release_spans(decoder, decoder->due_count);
    decoder->due_count = decoder->waiting_count;
}

void decoder_emit_ready(struct decoder *decoder)
{
    TABLE_EACH(channel_reader, reader, &decoder->readers)
        framer_flush(&reader->framer);
    while (decoder->waiting_count &&
           device_records_is_ready(&decoder->records, waiting_span(decoder, 0)))
        release_spans(decoder, 1);
}

bool decoder_holds_records(const struct decoder *decoder)
{
    TABLE_EACH(channel_reader, reader, &decoder->readers)
        if (reader->framer.held.size)
            return true;
    return decoder->waiting_count || decoder->host.markers.partial_count;
}

struct visit {
    struct device_records *records;
    struct output output;
};

static void visit_open_span(void *context, const struct device_span *span)
{
    const struct visit *visit = context;

    device_records_emit(visit->records, span, &visit->output);
}

void decoder_each_open(struct decoder *decoder, activity_sink sink, void *context)
{
    struct visit visit = {&decoder->records, {sink, context}};
    bool is_live = false;

    TABLE_EACH(channel_reader, reader, &decoder->readers) {
        if (!reader->has_ended)
            pairing_each_open(&reader->pairing, visit_open_span, &visit);
        is_live |= !reader->has_ended && reader->framer.format->decode;
    }
    if (is_live)
        collectives_each_open(&decoder->host.collectives, &visit.output);
}

void decoder_each_held(struct decoder *decoder, activity_sink sink, void *context)
{
    for (size_t i = 0; i < decoder->waiting_count; i++)
        device_records_preview(&decoder->records, waiting_span(decoder, i),
                               &(struct output){sink, context});
}

void decoder_advance(struct decoder *decoder, int64_t unix_ns)
{
    TABLE_EACH(channel_reader, reader, &decoder->readers) {
        framer_flush(&reader->framer);
        if (!reader->has_ended)
            pairing_advance(&reader->pairing, unix_ns);
    }
}

void decoder_finish(struct decoder *decoder)
{
    for (uint32_t channel = RANKSCOPE_CHANNEL_HASH_NAMES; is_dictionary(channel); channel++)
        decoder_break(decoder, channel, 0, false);
    TABLE_EACH(channel_reader, reader, &decoder->readers)
        framer_break(&reader->framer, false);
    TABLE_EACH(channel_reader, reader, &decoder->readers) {
        pairing_finish(&reader->pairing);
        report_trailing_loss(reader);
    }
    release_spans(decoder, decoder->waiting_count);
    device_records_finish(&decoder->records);
    host_reports_finish(&decoder->host);
}

bool decoder_peek_ticks(uint32_t channel, const void *data, size_t size, uint64_t *first,
                        uint64_t *last)
{
    const struct format *format = format_of_channel(channel);
    const uint8_t *at = data, *end = at + size;

    *first = UINT64_MAX;
    *last = 0;
    while (format && end - at >= HEAD_BYTES) {
        size_t length = format->size_of(format, at, true);
        uint64_t ticks = length && length <= (size_t)(end - at) ? format->ticks_of(at) : 0;

        if (ticks) {
            *first = MIN(*first, ticks);
            *last = MAX(*last, ticks);
        }
        at += ticks ? length : 1;
    }
    return *last != 0;
}
