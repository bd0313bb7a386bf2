/* What each device format decodes to. */
#include "decoders/ascend/clock.h"
#include "tests/support/ascend.h"

static void assert_span(const activity_t *activity, int64_t start_ticks, int64_t end_ticks)
{
    assert_int_equal(activity->start_ns, EPOCH_NS + 10 * start_ticks);
    assert_int_equal(activity->end_ns, EPOCH_NS + 10 * end_ticks);
}

static void hwts_tasks_pair_across_interleaved_streams(void **state)
{
    struct records out = {0};
    struct log log = {.counter = 13};

    add_hwts(&log, 0, 1, 7, 100);
    add_hwts(&log, 0, 0x1802, 7, 105);
    add_hwts(&log, 0, 1, 7, 110); /* replaces the first */
    add_hwts(&log, 4, 1, 7, 115); /* a type that we skip */
    add_hwts(&log, 1, 0x1802, 7, 120);
    add_hwts(&log, 1, 1, 7, 130);
    add_hwts(&log, 0, 1, 8, 130);
    add_hwts(&log, 1, 1, 8, 130);
    decode_log(RANKSCOPE_CHANNEL_HWTS, &log, &out);

    assert_int_equal(records_count(&out, 0), 3);
    assert_span(records_at(&out, RANKSCOPE_DEVICE_TASK, 0), 105, 120);
    assert_int_equal(records_at(&out, 0, 0)->stream_id, 2);
    assert_span(records_at(&out, 0, 1), 110, 130);
    assert_span(records_at(&out, 0, 2), 130, 130);
    records_free(&out);
}

static void hwts_types_2_and_3_are_blocks_with_their_warning(void **state)
{
    struct records out = {0};
    struct log log = {0};

    for (unsigned i = 0; i < 4; i++) {
        uint8_t *record = add_hwts(&log, i < 2 ? 2 : 3, 9, 77, 200 + i);

        put(record, 1, 1, 20 + i % 2);
        put(record, 4, 2, 300 + i % 2);
        if (i == 3) {
            record[0] |= 8;
            put(record, 24, 8, UINT64_C(0x8000000000000101));
        }
    }
    decode_log(RANKSCOPE_CHANNEL_HWTS, &log, &out);

    assert_int_equal(records_count(&out, 0), 2);
    for (unsigned i = 0; i < 2; i++) {
        const activity_t *block = records_at(&out, RANKSCOPE_DEVICE_BLOCK, i);

        assert_span(block, 200 + i, 202 + i);
        assert_int_equal(block->stream_id, 9);
        assert_int_equal(block->task_id, 77);
        assert_int_equal(block->core_id, 20 + i);
        assert_int_equal(block->block_id, 300 + i);
        assert_int_equal(block->warn_status, i ? UINT64_C(0x8000000000000101) : 0);
    }
    records_free(&out);
}

static void a_timeline_task_runs_from_state_2_to_3_and_its_core_from_7_to_8(void **state)
{
    static const unsigned states[] = {1, 2, 7, 8, 3};
    struct records out = {0};
    struct log log = {0};
    const activity_t *task;

    for (unsigned i = 0; i < COUNT_OF(states); i++) {
        add_timeline(&log, states[i], 4, 19, 1000 + 100 * i);
        /* Reports that we skip, whose contents would pass for heads. */
        memset(add_report(&log, 7 + i % 2 * 7, 16 + 8 * i) + 8, 1, 8);
    }
    decode_log(RANKSCOPE_CHANNEL_TS_TRACK, &log, &out);

    assert_int_equal(records_count(&out, 0), 1);
    task = records_at(&out, RANKSCOPE_KERNEL, 0);
    assert_span(task, 1100, 1400);
    assert_int_equal(task->core_start_ns, EPOCH_NS + 12000);
    assert_int_equal(task->core_end_ns, EPOCH_NS + 13000);
    assert_int_equal(task->stream_id, 4);
    assert_int_equal(task->task_id, 19);
    assert_string_equal(task->type, "KERNEL_AICORE");
    records_free(&out);
}

static void a_timeline_does_not_repeat_the_task_log(void **state)
{
    struct records out = {0};
    struct decoder *decoder = test_decoder(&out);
    struct log timeline = {0}, hwts = {0};

    add_timeline(&timeline, 2, 4, 19, 99);
    add_timeline(&timeline, 3, 4, 19, 201);
    add_hwts(&hwts, 0, 4, 19, 100);
    add_hwts(&hwts, 1, 4, 19, 200);
    feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &timeline);
    feed_log(decoder, RANKSCOPE_CHANNEL_HWTS, &hwts);
    end_decoder(decoder);
    assert_int_equal(records_count(&out, 0), 1);
    assert_span(records_at(&out, 0, 0), 100, 200);
    records_free(&out);
}

static void keypoints_pair_by_model_and_index_and_not_by_task(void **state)
{
    static const struct {
        const char *name;
        int start, end, id;
    } expected[] = {
        {"all-reduce", 40, 50, 5},
        {"step", 20, 60, 5},
        {"model iteration", 10, 70, 5},
        {"forward start", 30, 30, 5},
    };
    struct records out = {0};
    struct log log = {0};

    add_keypoint(&log, 0, 1, 5, 10);
    add_keypoint(&log, 0, 2, 5, 20);
    add_keypoint(&log, 2, 1, 5, 30);
    add_keypoint(&log, 10002, 1, 5, 40);
    add_keypoint(&log, 10003, 1, 5, 50);
    add_keypoint(&log, 1, 2, 5, 60);
    add_keypoint(&log, 1, 1, 5, 70);
    decode_log(RANKSCOPE_CHANNEL_TS_TRACK, &log, &out);

    assert_int_equal(records_count(&out, 0), COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        const activity_t *marker = records_at(&out, RANKSCOPE_MARKER, i);

        assert_string_equal(marker->name, expected[i].name);
        assert_span(marker, expected[i].start, expected[i].end);
        assert_int_equal(marker->id, expected[i].id);
        assert_int_equal(marker->source_kind, RANKSCOPE_DEVICE);
        assert_int_equal(marker->stream_id, 6);
    }
    records_free(&out);
}

static void stars_ids_unpack_in_both_modes(void **state)
{
    static const struct {
        bool expanded;
        unsigned sqe, s, t, stream, task;
    } cases[] = {
        {true, 4, 0x8005, 0x0123, 5, 0x0123},      {true, 0, 0x8003, 0x802e, 0x2e, 0x8003},
        {true, 0, 0x1805, 0x0123, 0x1805, 0x0123}, {false, 0, 0xb005, 0xe123, 5, 0xa123},
        {false, 0, 0x2abc, 0x7809, 9, 0x7abc},     {false, 0, 0x8805, 0xf123, 5, 0xf123},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct records out = {0};
        struct decoder *decoder = test_decoder(&out);
        struct log spec = {0}, log = {0};
        uint8_t *record = add_track(&spec, 0, 0, 0, 1, 0);

        put(record, 4, 4, 804);
        put(record, 24, 1, cases[i].expanded);
        feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT_UNAGING, &spec);
        add_stars(&log, 0, cases[i].sqe, cases[i].s, cases[i].t, 1);
        add_stars(&log, 1, cases[i].sqe, cases[i].s, cases[i].t, 2);
        feed_log(decoder, RANKSCOPE_CHANNEL_STARS, &log);
        end_decoder(decoder);
        assert_int_equal(records_count(&out, 0), 1);
        assert_int_equal(records_at(&out, 0, 0)->stream_id, cases[i].stream);
        assert_int_equal(records_at(&out, 0, 0)->task_id, cases[i].task);
        records_free(&out);
    }
}

static void one_subtask_is_the_core_time_and_several_are_records_too(void **state)
{
    for (unsigned subtasks = 1; subtasks <= 3; subtasks++) {
        struct records out = {0};
        struct log log = {0};
        const activity_t *task;

        add_stars(&log, 0, 0, 3, 8, 100);
        for (unsigned i = 0; i < 2 * subtasks; i++) {
            uint8_t *record = add_stars(&log, i < subtasks ? 34 : 35, 0, 3, 8, 110 + i);

            put(record, 16, 1, 8);
            put(record, 18, 2, i % subtasks);
        }
        add_stars(&log, 1, 0, 3, 8, 200);
        decode_log(RANKSCOPE_CHANNEL_STARS, &log, &out);

        assert_int_equal(records_count(&out, 0), subtasks == 1 ? 1 : 1 + subtasks);
        task = records_at(&out, 0, records_count(&out, 0) - 1);
        assert_span(task, 100, 200);
        assert_int_equal(task->core_start_ns, EPOCH_NS + 1100);
        assert_int_equal(task->core_end_ns, EPOCH_NS + 1090 + 20 * subtasks);
        for (unsigned i = 0; subtasks > 1 && i < subtasks; i++) {
            assert_string_equal(records_at(&out, 0, i)->name, "SDMA");
            assert_span(records_at(&out, 0, i), 110 + i, 110 + subtasks + i);
        }
        records_free(&out);
    }
}

static void a_start_with_no_end_is_unfinished_and_an_end_with_no_start_is_a_gap(void **state)
{
    struct records out = {0};
    struct log log = {0};

    add_stars(&log, 0, 0, 1, 1, 100);
    add_stars(&log, 1, 0, 2, 9, 500);
    decode_log(RANKSCOPE_CHANNEL_STARS, &log, &out);
    assert_int_equal(records_count(&out, 0), 2);
    assert_true(records_at(&out, RANKSCOPE_DEVICE_TASK, 0)->unfinished);
    assert_span(records_at(&out, RANKSCOPE_DEVICE_TASK, 0), 100, 500);
    assert_int_equal(records_lost(&out), 1);
    records_free(&out);
}

static void bytes_before_their_clock_are_a_gap(void **state)
{
    struct records out = {0};
    struct decoder *decoder = decoder_new(records_add, &out);
    struct log log = {0};

    add_stars(&log, 0, 0, 1, 1, 100);
    add_stars(&log, 1, 0, 1, 1, 200);
    feed_log(decoder, RANKSCOPE_CHANNEL_STARS, &log);
    assert_int_equal(decoder_feed(decoder, 99, 0, "", 0), -EINVAL);
    assert_int_equal(decoder_feed(decoder, RANKSCOPE_CHANNEL_STARS, 64, "", 0), -EINVAL);
    end_decoder(decoder);
    assert_string_equal(records_at(&out, RANKSCOPE_GAP, 0)->source, "clock");
    assert_int_equal(records_lost(&out), 2);
    records_free(&out);
}

static void an_odd_frequency_does_not_drift(void **state)
{
    const struct rankscope_clock clock = {
        .frequency_hz = 49999001, .ticks = UINT64_C(4112065543892), .unix_ns = EPOCH_NS};

    assert_int_equal(clock_to_unix_ns(&clock, clock.ticks + UINT64_C(49999001) * 86400),
                     EPOCH_NS + 86400 * SECOND_NS);
    assert_int_equal(clock_to_unix_ns(&clock, clock.ticks - 50000000), EPOCH_NS - 1000019980);
    assert_int_equal(clock_to_unix_ns(&clock, UINT64_MAX / 2), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hwts_tasks_pair_across_interleaved_streams),
        cmocka_unit_test(hwts_types_2_and_3_are_blocks_with_their_warning),
        cmocka_unit_test(a_timeline_task_runs_from_state_2_to_3_and_its_core_from_7_to_8),
        cmocka_unit_test(a_timeline_does_not_repeat_the_task_log),
        cmocka_unit_test(keypoints_pair_by_model_and_index_and_not_by_task),
        cmocka_unit_test(stars_ids_unpack_in_both_modes),
        cmocka_unit_test(one_subtask_is_the_core_time_and_several_are_records_too),
        cmocka_unit_test(a_start_with_no_end_is_unfinished_and_an_end_with_no_start_is_a_gap),
        cmocka_unit_test(bytes_before_their_clock_are_a_gap),
        cmocka_unit_test(an_odd_frequency_does_not_drift),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
