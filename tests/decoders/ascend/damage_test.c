/* Bytes that are split, cut, shifted or overwritten, in every binary format. */
#include "tests/support/ascend.h"

#define SPANS 40
#define DAMAGED_SPAN 17

/* Those with a rolling counter come first. */
static const struct layout {
    uint32_t channel;
    size_t size;          /* of a record */
    size_t end_offset;    /* of its time */
    size_t damage_offset; /* of the last record of DAMAGED_SPAN */
} layouts[] = {
    {RANKSCOPE_CHANNEL_STARS, 64, 8, (2 * DAMAGED_SPAN + 1) * 64},
    {RANKSCOPE_CHANNEL_HWTS, 64, 8, (2 * DAMAGED_SPAN + 1) * 64},
    {RANKSCOPE_CHANNEL_STARS_V6, 32, 8, (2 * DAMAGED_SPAN + 1) * 32},
    {RANKSCOPE_CHANNEL_TS_TRACK, 40, 16, (2 * DAMAGED_SPAN + 1) * 40},
    {RANKSCOPE_CHANNEL_API, 40, 24, DAMAGED_SPAN * 40},
    {RANKSCOPE_CHANNEL_ADDITIONAL, 256, 72, DAMAGED_SPAN * 256},
};

/* Span i lasts from 1000 + 100 i ns for 50 ns. */
static struct buffer whole_log(uint32_t channel)
{
    struct log log = {0};

    for (unsigned i = 0; i < 2 * SPANS; i++) {
        unsigned task = i / 2, ticks = 100 + 5 * i;

        if (channel == RANKSCOPE_CHANNEL_STARS)
            add_stars(&log, i % 2, 0, 1, task, ticks);
        else if (channel == RANKSCOPE_CHANNEL_HWTS)
            add_hwts(&log, i % 2, 1, task, ticks);
        else if (channel == RANKSCOPE_CHANNEL_TS_TRACK)
            add_timeline(&log, 2 + i % 2, 1, task, ticks);
        else if (channel == RANKSCOPE_CHANNEL_STARS_V6)
            add_stars_v6(&log, i % 2, 0, task << 16 | 1, ticks);
        else if (i % 2 == 0 && channel == RANKSCOPE_CHANNEL_ADDITIONAL)
            add_marker(&log, 2, task, 10 * ticks, 10 * ticks + 50, "range");
        else if (i % 2 == 0)
            add_api(&log, 20000, 1, 10 * ticks, 10 * ticks + 50, 0);
    }
    return log.bytes;
}

/* With a seed, in pieces of random size. */
static void decode(uint32_t channel, const struct buffer *bytes, uint64_t seed, struct records *out)
{
    struct decoder *decoder = test_decoder(out);

    for (size_t at = 0, size; at < bytes->size; at += size) {
        size = seed ? 1 + next_random(&seed) % 150 : bytes->size;
        size = MIN(size, bytes->size - at);
        assert_int_equal(decoder_feed(decoder, channel, 0, (char *)bytes->data + at, size), 0);
    }
    end_decoder(decoder);
}

static void splice(struct buffer *bytes, size_t at, size_t removed, size_t added, uint8_t filler)
{
    size_t tail = bytes->size - at - removed;
    uint8_t *data;

    buffer_grow(bytes, added);
    data = bytes->data;
    memmove(data + at + added, data + at + removed, tail);
    memset(data + at, filler, added);
    bytes->size -= removed;
}

/* All spans are intact except `count` from `first`, however the bytes are split. */
static void assert_only_lost(uint32_t channel, struct buffer *bytes, unsigned first, unsigned count,
                             uint64_t lost)
{
    struct records out = {0}, split = {0};
    unsigned expected = 0;

    decode(channel, bytes, 0, &out);
    for (size_t i = 0; i < records_count(&out, 0); i++) {
        const activity_t *span = records_at(&out, 0, i);

        if (span->kind == RANKSCOPE_GAP) {
            assert_in_range(span->start_ns, EPOCH_NS + 800 + 100 * first,
                            EPOCH_NS + 1150 + 100 * first);
            continue;
        }
        expected += expected == first ? count : 0;
        assert_false(span->unfinished);
        assert_int_equal(span->start_ns, EPOCH_NS + 1000 + 100 * expected++);
        assert_int_equal(span->end_ns - span->start_ns, 50);
    }
    assert_int_equal(records_count(&out, 0) - records_count(&out, RANKSCOPE_GAP), SPANS - count);
    assert_int_equal(records_lost(&out), lost);
    decode(channel, bytes, bytes->size, &split);
    assert_same_records(&out, &split);
    records_free(&out);
    records_free(&split);
    buffer_free(bytes);
}

static void whole_bytes_lose_nothing_wherever_they_are_split(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        struct buffer bytes = whole_log(layouts[i].channel);
        struct records whole = {0};

        decode(layouts[i].channel, &bytes, 0, &whole);
        for (size_t cut = 0; cut < 300; cut++) {
            struct records out = {0};
            struct decoder *decoder = test_decoder(&out);

            decoder_feed(decoder, layouts[i].channel, 0, bytes.data, cut);
            decoder_tick(decoder);
            decoder_feed(decoder, layouts[i].channel, 0, (char *)bytes.data + cut,
                         bytes.size - cut);
            end_decoder(decoder);
            assert_same_records(&whole, &out);
            records_free(&out);
        }
        records_free(&whole);
        assert_only_lost(layouts[i].channel, &bytes, 0, 0, 0);
    }
}

static void a_record_that_is_cut_short_costs_only_its_span(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        const struct layout layout = layouts[i];

        for (size_t kept = 1; kept < layout.size; kept++) {
            struct buffer middle = whole_log(layout.channel), end = whole_log(layout.channel);

            splice(&middle, layout.damage_offset + kept, layout.size - kept, 0, 0);
            assert_only_lost(layout.channel, &middle, DAMAGED_SPAN, 1, 1);
            end.size -= layout.size - kept;
            assert_only_lost(layout.channel, &end, SPANS - 1, 1, 1);
        }
    }
}

static void a_stream_that_begins_inside_a_record_costs_only_that_span(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        for (size_t missing = 1; missing < layouts[i].size; missing++) {
            struct buffer bytes = whole_log(layouts[i].channel);

            splice(&bytes, 0, missing, 0, 0);
            assert_only_lost(layouts[i].channel, &bytes, 0, 1, 1);
        }
    }
}

static void bytes_between_records_cost_no_span_and_are_reported(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        const struct layout layout = layouts[i];

        for (size_t added = 1; added < 200; added++) {
            struct buffer bytes = whole_log(layout.channel);

            splice(&bytes, layout.damage_offset, 0, added, added % 2 ? 0xff : 0);
            assert_only_lost(layout.channel, &bytes, DAMAGED_SPAN, 0, howmany(added, layout.size));
        }
    }
}

static void an_overwritten_head_costs_only_its_span(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        const struct layout layout = layouts[i];

        for (unsigned filler = 0; filler < 0x100; filler += 0x33) {
            struct buffer bytes = whole_log(layout.channel), twice = whole_log(layout.channel);

            splice(&bytes, layout.damage_offset + 2, 2, 2, (uint8_t)filler);
            assert_only_lost(layout.channel, &bytes, DAMAGED_SPAN, 1, 1);
            splice(&twice, layout.damage_offset, 2 * layout.size, 2 * layout.size, (uint8_t)filler);
            assert_only_lost(layout.channel, &twice, DAMAGED_SPAN, 2, 2);
        }
    }
}

static void an_impossible_time_costs_only_its_span(void **state)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        struct buffer bytes = whole_log(layouts[i].channel);

        put(bytes.data, layouts[i].damage_offset + layouts[i].end_offset, 8,
            UINT64_C(0x7123456789abcdef));
        assert_only_lost(layouts[i].channel, &bytes, DAMAGED_SPAN, 1, 1);
    }
}

static void records_that_are_missing_whole_are_found_by_the_counter(void **state)
{
    for (size_t i = 0; i < 3; i++) {
        struct buffer bytes = whole_log(layouts[i].channel);

        splice(&bytes, layouts[i].damage_offset - layouts[i].size, 6 * layouts[i].size, 0, 0);
        assert_only_lost(layouts[i].channel, &bytes, DAMAGED_SPAN, 3, 6);
    }
}

static void a_gap_names_its_stream_and_a_peek_finds_its_times(void **state)
{
    static const char *const sources[] = {"stars",    "hwts", "stars",
                                          "ts_track", "api",  "additional"};

    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        struct log log = {.bytes = whole_log(layouts[i].channel)};
        bool is_host = layouts[i].channel >= RANKSCOPE_CHANNEL_API;
        uint64_t late = layouts[i].channel == RANKSCOPE_CHANNEL_ADDITIONAL ? 50 : 0, first, last;
        struct records out = {0};

        splice(&log.bytes, layouts[i].damage_offset, 0, 3, 0xff);
        assert_true(
            decoder_peek_ticks(layouts[i].channel, log.bytes.data, log.bytes.size, &first, &last));
        assert_int_equal(first, is_host ? 1000 + late : 100);
        assert_int_equal(last, is_host ? 4900 + late : 495);
        decode_log(layouts[i].channel, &log, &out);
        assert_string_equal(records_at(&out, RANKSCOPE_GAP, 0)->source, sources[i]);
        records_free(&out);
    }
}

static void any_damage_decodes_the_same_wherever_it_is_split(void **state)
{
    for (uint64_t round = 1; round <= 2000; round++) {
        uint32_t channel = layouts[round % COUNT_OF(layouts)].channel;
        struct buffer bytes = whole_log(channel);
        struct records out = {0}, split = {0};
        uint64_t seed = round;

        for (int i = 0; i < 6; i++) {
            size_t at = next_random(&seed) % (bytes.size - 70), removed = next_random(&seed) % 70;
            size_t added = next_random(&seed) % 2 ? removed : next_random(&seed) % 70;

            splice(&bytes, at, removed, added, (uint8_t)(next_random(&seed) % 12));
        }
        decode(channel, &bytes, 0, &out);
        decode(channel, &bytes, seed, &split);
        assert_same_records(&out, &split);
        for (size_t i = 0; i < records_count(&out, 0); i++)
            assert_in_range(records_at(&out, 0, i)->start_ns, 0, records_at(&out, 0, i)->end_ns);
        records_free(&out);
        records_free(&split);
        buffer_free(&bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whole_bytes_lose_nothing_wherever_they_are_split),
        cmocka_unit_test(a_record_that_is_cut_short_costs_only_its_span),
        cmocka_unit_test(a_stream_that_begins_inside_a_record_costs_only_that_span),
        cmocka_unit_test(bytes_between_records_cost_no_span_and_are_reported),
        cmocka_unit_test(an_overwritten_head_costs_only_its_span),
        cmocka_unit_test(an_impossible_time_costs_only_its_span),
        cmocka_unit_test(records_that_are_missing_whole_are_found_by_the_counter),
        cmocka_unit_test(a_gap_names_its_stream_and_a_peek_finds_its_times),
        cmocka_unit_test(any_damage_decodes_the_same_wherever_it_is_split),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
