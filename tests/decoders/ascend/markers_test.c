/* The user's markers on the host and the device, and the keypoints of steps and phases. */
#include "tests/support/ascend.h"

enum {
    MARK,
    PUSH_POP,
    START_END,
    MARK_ON_STREAM
};
#define NO_MODEL 0xffffffff

struct expected {
    const char *name, *domain;
    uint64_t id;
    int64_t start_ns, end_ns; /* with no end, it is unfinished and was last seen at its start */
};

static struct decoder *begin(struct records *out)
{
    struct decoder *decoder = test_decoder(out);

    feed_text(decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "1:model\n2:step\n");
    return decoder;
}

/* These are all the markers of one side, in any order. */
static void assert_markers(const struct records *out, uint32_t side,
                           const struct expected *expected, size_t count)
{
    size_t found = 0;

    for (size_t i = 0; i < records_count(out, RANKSCOPE_MARKER); i++) {
        const activity_t *marker = records_at(out, RANKSCOPE_MARKER, i);
        size_t row = 0;

        if (marker->source_kind != side)
            continue;
        while (row + 1 < count && EPOCH_NS + expected[row].start_ns != marker->start_ns)
            row++;
        assert_int_equal(marker->start_ns, EPOCH_NS + expected[row].start_ns);
        assert_int_equal(marker->end_ns,
                         EPOCH_NS + MAX(expected[row].start_ns, expected[row].end_ns));
        assert_string_equal(marker->name, expected[row].name);
        assert_string_equal(marker->domain, expected[row].domain);
        assert_int_equal(marker->id, expected[row].id);
        assert_int_equal(marker->unfinished, !expected[row].end_ns);
        found++;
    }
    assert_int_equal(found, count);
}

static void host_markers_have_their_text_and_domain_and_are_no_steps(void **state)
{
    static const struct expected expected[] = {
        {"mark", "model", 1, 100, 100},          {"range", "user.step", 2, 200, 290},
        {"pushed", "default", 0, 300, 390},      {"pushed again", "default", 0, 400, 490},
        {"on a stream", "default", 3, 500, 500},
    };
    struct records out = {0};
    struct decoder *decoder = begin(&out);
    struct log log = {0};

    put(add_marker(&log, MARK, 1, 100, 0, "mark"), 88, 8, 1);
    put(add_marker(&log, START_END, 2, 200, 290, "range"), 88, 8, 2);
    put(add_marker(&log, PUSH_POP, 0, 300, 390, "pushed"), 24, 2, 0);
    put(add_marker(&log, PUSH_POP, 0, 400, 490, "pushed again"), 24, 2, 0);
    add_host(&log, 256, 10000, 4, 450); /* another report */
    put(add_marker(&log, MARK_ON_STREAM, 3, 500, 500, "on a stream"), 26, 2, 0xdead);
    feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &log);
    end_decoder(decoder);
    assert_markers(&out, RANKSCOPE_HOST, expected, COUNT_OF(expected));
    assert_int_equal(records_count(&out, 0), COUNT_OF(expected));
    assert_int_equal(records_at(&out, 0, 0)->pid, 4200);
    assert_int_equal(records_at(&out, 0, 0)->tid, 4243);
    records_free(&out);
}

static void add_segment(struct log *log, uint64_t id, const char *text, unsigned index)
{
    put(add_marker(log, MARK, id, 100 * id, 100 * id, text + (size_t)155 * index), 26, 2, index);
}

static void a_split_text_is_joined_by_index_and_a_missing_segment_is_a_gap(void **state)
{
    char text[400] = "", full[311] = "", holed[400] = "";
    const struct expected expected[] = {{text, "default", 1, 100, 100},
                                        {full, "default", 2, 200, 200},
                                        {holed, "default", 3, 300, 300}};
    struct records out = {0};
    struct decoder *decoder = begin(&out);
    struct log log = {0};

    for (size_t i = 0; i + 1 < sizeof(text); i++)
        text[i] = (char)('a' + i % 23);
    memcpy(full, text, 310);
    memcpy(mempcpy(holed, text, 155), text + 310, sizeof(text) - 310);
    add_segment(&log, 1, text, 2);
    add_segment(&log, 2, full, 0);
    add_segment(&log, 1, text, 0);
    add_segment(&log, 3, text, 0);
    add_segment(&log, 3, text, 2);
    add_segment(&log, 1, text, 1);
    feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &log);
    decoder_tick(decoder);
    assert_int_equal(records_count(&out, 0), 1);
    assert_true(decoder_holds_records(decoder));
    add_segment(&log, 2, full, 1);
    feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &log);
    decoder_tick(decoder);
    decoder_tick(decoder);
    assert_false(decoder_holds_records(decoder));
    assert_markers(&out, RANKSCOPE_HOST, expected, COUNT_OF(expected));
    end_decoder(decoder);
    assert_int_equal(records_count(&out, RANKSCOPE_MARKER), COUNT_OF(expected));
    assert_int_equal(records_lost(&out), 1);
    records_free(&out);
}

static void device_markers_are_named_by_the_host_in_both_conventions(void **state)
{
    static const struct expected expected[] = {
        {"range", "user.step", 2, 100, 300}, {"mark", "model", 1, 200, 200},
        {"range", "user.step", 2, 400, 600}, {"mark", "model", 1, 500, 500},
        {"open", "default", 3, 700, 0},      {"marker", "default", 4, 800, 800},
    };

    for (unsigned variant = 0; variant < 4; variant++) {
        unsigned range_tag = 11 + variant % 2;
        struct records out = {0};
        struct decoder *decoder = begin(&out);
        struct log host = {0}, device = {0};

        put(add_marker(&host, MARK, 1, 20, 20, "mark"), 88, 8, 1);
        put(add_marker(&host, START_END, 2, 10, 30, "range"), 88, 8, 2);
        add_marker(&host, START_END, 3, 40, 50, "open");
        for (unsigned replay = 0; replay < 2; replay++) {
            add_keypoint(&device, range_tag, NO_MODEL, 2, 10 + 30 * replay);
            add_keypoint(&device, 11, NO_MODEL, 1, 20 + 30 * replay);
            add_keypoint(&device, range_tag, NO_MODEL, 2, 30 + 30 * replay);
        }
        add_keypoint(&device, range_tag, NO_MODEL, 3, 70);
        add_keypoint(&device, 11, NO_MODEL, 4, 80);
        if (variant < 2)
            feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &host);
        feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &device);
        feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &host);
        end_decoder(decoder);
        assert_markers(&out, RANKSCOPE_DEVICE, expected, COUNT_OF(expected));
        assert_int_equal(records_lost(&out), 0);
        records_free(&out);
    }
}

/* The host reports a range when it ends, long after the device has passed its start. */
static void a_keypoint_waits_for_a_report_that_comes_much_later(void **state)
{
    static const struct expected expected[] = {{"range", "default", 1, 100, 900},
                                               {"mark", "default", 2, 200, 200}};
    struct records out = {0};
    struct decoder *decoder = begin(&out);
    struct log host = {0}, device = {0};

    add_keypoint(&device, 11, NO_MODEL, 1, 10);
    add_keypoint(&device, 11, NO_MODEL, 2, 20);
    feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &device);
    for (int i = 0; i < 5; i++)
        decoder_tick(decoder);
    add_marker(&host, START_END, 1, 50, 850, "range");
    add_marker(&host, MARK, 2, 150, 150, "mark");
    add_keypoint(&device, 11, NO_MODEL, 1, 90);
    feed_log(decoder, RANKSCOPE_CHANNEL_ADDITIONAL, &host);
    feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &device);
    decoder_tick(decoder);
    decoder_tick(decoder);
    assert_markers(&out, RANKSCOPE_DEVICE, expected, COUNT_OF(expected));
    end_decoder(decoder);
    records_free(&out);
}

static void training_steps_override_iterations_and_have_phases_on_every_chip(void **state)
{
    static const unsigned tags[] = {60000, 0, 20000, 20001, 2, 10000, 10001, 3, 4, 1, 60001, 60000};
    static const struct expected expected[] = {
        {"step", "step", 7, 100, 200},        {"model iteration", "keypoint", 7, 110, 190},
        {"data fetch", "phase", 7, 120, 130}, {"forward-backward", "phase", 7, 140, 170},
        {"all-reduce", "phase", 7, 150, 160}, {"iteration end", "keypoint", 7, 180, 180},
        {"step", "step", 8, 210, 0},
    };

    for (int v6 = 0; v6 < 2; v6++) {
        struct records out = {0};
        struct log log = {0};

        for (size_t i = 0; i < COUNT_OF(tags); i++) {
            uint8_t *record = add_keypoint(&log, tags[i], 1, 7 + (i == 11), 10 + i);

            if (v6)
                put(record, 32, 8, tags[i] | 6 << 16 | UINT64_C(0x12345) << 32);
        }
        decode_log(v6 ? RANKSCOPE_CHANNEL_TS_TRACK_V6 : RANKSCOPE_CHANNEL_TS_TRACK, &log, &out);
        assert_markers(&out, RANKSCOPE_DEVICE, expected, COUNT_OF(expected));
        assert_int_equal(records_at(&out, 0, 0)->stream_id, 6);
        records_free(&out);
    }
}

static void iterations_are_steps_but_not_those_of_a_model_that_runs_in_between(void **state)
{
    static const struct expected expected[] = {
        {"step", "step", 1, 100, 150},
        {"step", "step", 2, 200, 250},
        {"model iteration", "keypoint", 1, 300, 350},
        {"step", "step", 3, 400, 450},
    };
    struct records out = {0};
    struct log log = {0};

    for (size_t i = 0; i < 2 * COUNT_OF(expected); i++)
        add_keypoint(&log, i % 2, i / 2 == 2 ? 9 : 1, expected[i / 2].id, 10 + 5 * i);
    decode_log(RANKSCOPE_CHANNEL_TS_TRACK, &log, &out);
    assert_markers(&out, RANKSCOPE_DEVICE, expected, COUNT_OF(expected));
    records_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_markers_have_their_text_and_domain_and_are_no_steps),
        cmocka_unit_test(a_split_text_is_joined_by_index_and_a_missing_segment_is_a_gap),
        cmocka_unit_test(device_markers_are_named_by_the_host_in_both_conventions),
        cmocka_unit_test(a_keypoint_waits_for_a_report_that_comes_much_later),
        cmocka_unit_test(training_steps_override_iterations_and_have_phases_on_every_chip),
        cmocka_unit_test(iterations_are_steps_but_not_those_of_a_model_that_runs_in_between),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
