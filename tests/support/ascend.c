/* Written independently of the decoders, so that a wrong offset in either shows up in the tests. */
#include "tests/support/ascend.h"

#define THREAD 4242

void put(uint8_t *record, size_t offset, size_t size, uint64_t value)
{
    for (size_t i = 0; i < size; i++)
        record[offset + i] = (uint8_t)(value >> 8 * i);
}

static uint8_t *add(struct log *log, size_t size)
{
    return memset(buffer_grow(&log->bytes, size), 0, size);
}

uint8_t *add_stars(struct log *log, unsigned type, unsigned sqe, unsigned s, unsigned t,
                   uint64_t ticks)
{
    uint8_t *record = add(log, 64);

    put(record, 0, 2, type | (log->counter++ % 16) << 6 | sqe << 10);
    put(record, 2, 2, 0x6bd3);
    put(record, 4, 2, s);
    put(record, 6, 2, t);
    put(record, 8, 8, ticks);
    return record;
}

uint8_t *add_stars_v6(struct log *log, unsigned type, unsigned sqe, uint32_t task, uint64_t ticks)
{
    uint8_t *record = add_stars(log, type, sqe, task & 0xffff, task >> 16, ticks);

    log->bytes.size -= 32;
    return record;
}

uint8_t *add_hwts(struct log *log, unsigned type, unsigned stream, unsigned task, uint64_t ticks)
{
    uint8_t *record = add(log, 64);

    put(record, 0, 1, type | (log->counter++ % 16) << 4);
    put(record, 2, 2, 0x6bd3);
    put(record, 6, 2, task);
    put(record, 8, 8, ticks);
    put(record, 16, 4, stream);
    return record;
}

uint8_t *add_report(struct log *log, unsigned type, unsigned size)
{
    uint8_t *record = add(log, size);

    put(record, 0, 1, 1);
    put(record, 1, 1, type);
    put(record, 2, 2, size);
    return record;
}

uint8_t *add_timeline(struct log *log, unsigned state, unsigned stream, unsigned task,
                      uint64_t ticks)
{
    uint8_t *record = add_report(log, 3, 40);

    put(record, 10, 2, state);
    put(record, 12, 2, stream);
    put(record, 14, 2, task);
    put(record, 16, 8, ticks);
    return record;
}

uint8_t *add_keypoint(struct log *log, unsigned tag, uint64_t model, uint64_t index, uint64_t ticks)
{
    uint8_t *record = add_report(log, 10, 40);

    put(record, 8, 8, ticks);
    put(record, 16, 8, index);
    put(record, 24, 8, model);
    put(record, 32, 2, 6);
    put(record, 34, 2, log->counter++);
    put(record, 36, 2, tag);
    return record;
}

uint8_t *add_host(struct log *log, size_t size, unsigned level, unsigned type, uint64_t stamp)
{
    uint8_t *record = add(log, size);

    put(record, 0, 2, 0x5a5a);
    put(record, 2, 2, level);
    put(record, 4, 4, type);
    put(record, 8, 4, THREAD);
    put(record, 16, 8, stamp);
    return record;
}

uint8_t *add_api(struct log *log, unsigned level, unsigned type, uint64_t begin, uint64_t end,
                 uint64_t item)
{
    uint8_t *record = add_host(log, 40, level, type, begin);

    put(record, 24, 8, end);
    put(record, 32, 8, item);
    return record;
}

uint8_t *add_track(struct log *log, unsigned stream, unsigned task, unsigned type, uint64_t stamp,
                   uint64_t kernel)
{
    uint8_t *record = add_host(log, 64, 5000, 802, stamp);

    put(record, 26, 2, stream);
    put(record, 28, 2, task);
    put(record, 32, 8, type);
    put(record, 40, 8, kernel);
    return record;
}

uint8_t *add_marker(struct log *log, unsigned event, uint64_t id, uint64_t start, uint64_t end,
                    const char *text)
{
    uint8_t *record = add_host(log, 256, 20500, 0, 0);

    put(record, 24, 2, 1);
    put(record, 36, 4, 7);
    put(record, 40, 4, THREAD + 1);
    put(record, 48, 4, event);
    put(record, 64, 8, start);
    put(record, 72, 8, end);
    put(record, 80, 8, id);
    memcpy(record + 100, text, strnlen(text, 155));
    return record;
}

struct decoder *clocked_decoder(activity_sink sink, void *context)
{
    struct decoder *decoder = decoder_new(sink, context);
    struct rankscope_clock clock = {.frequency_hz = 100000000, .unix_ns = EPOCH_NS};

    assert_int_equal(decoder_set_clock(decoder, &clock), 0);
    clock.device_id = RANKSCOPE_HOST_CLOCK;
    clock.frequency_hz = SECOND_NS;
    clock.pid = 4200;
    assert_int_equal(decoder_set_clock(decoder, &clock), 0);
    return decoder;
}

struct decoder *test_decoder(struct records *records)
{
    return clocked_decoder(records_add, records);
}

void feed_log(struct decoder *decoder, uint32_t channel, struct log *log)
{
    assert_int_equal(decoder_feed(decoder, channel, 0, log->bytes.data, log->bytes.size), 0);
    buffer_free(&log->bytes);
}

void feed_text(struct decoder *decoder, uint32_t channel, const char *text)
{
    assert_int_equal(decoder_feed(decoder, channel, 0, text, strlen(text)), 0);
}

void end_decoder(struct decoder *decoder)
{
    decoder_finish(decoder);
    decoder_free(decoder);
}

void decode_log(uint32_t channel, struct log *log, struct records *records)
{
    struct decoder *decoder = test_decoder(records);

    feed_log(decoder, channel, log);
    end_decoder(decoder);
}
