/* Naming device tasks from the host's reports. */
#include "tests/support/ascend.h"

enum {
    AIVEC = 66,
    EVENT_RECORD = 2,
};

struct fixture {
    struct records out;
    struct decoder *decoder;
    struct log logs[3]; /* calls, tracks, device */
};

static const uint32_t channels[] = {RANKSCOPE_CHANNEL_API, RANKSCOPE_CHANNEL_COMPACT,
                                    RANKSCOPE_CHANNEL_STARS};

static void begin(struct fixture *fixture)
{
    *fixture = (struct fixture){0};
    fixture->decoder = test_decoder(&fixture->out);
    feed_text(fixture->decoder, RANKSCOPE_CHANNEL_HASH_NAMES,
              "1:Add\r\n2:Add_93b3\n18446744073709551615:ns::M");
    feed_text(fixture->decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "ul\n");
    feed_text(fixture->decoder, RANKSCOPE_CHANNEL_TYPE_NAMES,
              "20000_7:aclnnAdd\n20000_8:aclrtLaunchKernel\n");
}

static void feed(struct fixture *fixture, size_t first)
{
    for (size_t i = 0; i < 3; i++)
        feed_log(fixture->decoder, channels[(first + i) % 3], &fixture->logs[(first + i) % 3]);
}

static void add_task(struct fixture *fixture, unsigned task, uint64_t start_ns)
{
    add_stars(&fixture->logs[2], 0, 0, 1, task, start_ns / 10);
    add_stars(&fixture->logs[2], 1, 0, 1, task, start_ns / 10 + 5);
}

static void a_kernel_gets_its_op_and_its_call_in_any_order_of_arrival(void **state)
{
    for (size_t first = 0; first < 3; first++) {
        const activity_t *kernel, *direct, *launch;
        struct fixture fixture;

        begin(&fixture);
        add_api(&fixture.logs[0], 20000, 9, 0, 50, 0); /* began before the profiler */
        add_api(&fixture.logs[0], 20000, 8, 110, 190, 0);
        add_api(&fixture.logs[0], 10000, 5, 105, 200, 1);
        add_api(&fixture.logs[0], 20000, 7, 100, 210, 0);
        add_api(&fixture.logs[0], 20000, 8, 300, 400, 0);
        add_track(&fixture.logs[1], 1, 0, AIVEC, 150, 2);
        add_track(&fixture.logs[1], 1, 1, AIVEC, 400, 2);
        add_track(&fixture.logs[1], 1, 2, EVENT_RECORD, 500, 0);
        for (unsigned task = 0; task < 4; task++)
            add_task(&fixture, task, 1000 + 100 * task);
        feed(&fixture, first);
        end_decoder(fixture.decoder);

        assert_int_equal(records_count(&fixture.out, RANKSCOPE_API), 4);
        launch = records_at(&fixture.out, RANKSCOPE_API, 1);
        assert_string_equal(launch->name, "launch");
        assert_string_equal(launch->op, "Add");
        assert_int_equal(launch->pid, 4200);
        assert_int_equal(launch->start_ns, EPOCH_NS + 105);
        kernel = records_at(&fixture.out, RANKSCOPE_KERNEL, 0);
        assert_string_equal(kernel->name, "Add");
        assert_string_equal(kernel->kernel_name, "Add_93b3");
        assert_string_equal(kernel->type, "KERNEL_AIVEC");
        assert_int_equal(kernel->correlation_id, launch->correlation_id);
        direct = records_at(&fixture.out, RANKSCOPE_KERNEL, 1);
        assert_string_equal(direct->name, "Add_93b3");
        assert_int_equal(direct->correlation_id,
                         records_at(&fixture.out, RANKSCOPE_API, 3)->correlation_id);
        assert_string_equal(records_at(&fixture.out, RANKSCOPE_DEVICE_TASK, 0)->type,
                            "EVENT_RECORD");
        assert_int_equal(records_at(&fixture.out, RANKSCOPE_DEVICE_TASK, 0)->correlation_id, 0);
        assert_string_equal(records_at(&fixture.out, RANKSCOPE_DEVICE_TASK, 1)->type, "AI_CORE");
        assert_int_equal(records_lost(&fixture.out), 0);
        records_free(&fixture.out);
    }
}

static void a_task_that_never_ran_does_not_misname_the_next_with_its_id(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_track(&fixture.logs[1], 1, 5, AIVEC, 100, 1);
    add_track(&fixture.logs[1], 1, 5, AIVEC, 10 * MS_NS, UINT64_MAX);
    add_track(&fixture.logs[1], 1, 5, AIVEC, 20 * MS_NS, 2);
    add_task(&fixture, 5, 11 * MS_NS);
    add_task(&fixture, 5, 21 * MS_NS);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->name, "ns::Mul");
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 1)->name, "Add_93b3");
    records_free(&fixture.out);
}

static void an_unaging_track_names_every_replay(void **state)
{
    struct log graph = {0};
    struct fixture fixture;

    begin(&fixture);
    add_track(&graph, 1, 5, AIVEC, 100, 1);
    feed_log(fixture.decoder, RANKSCOPE_CHANNEL_COMPACT_UNAGING, &graph);
    for (unsigned replay = 1; replay <= 3; replay++)
        add_task(&fixture, 5, 1000 * replay);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, RANKSCOPE_KERNEL), 3);
    records_free(&fixture.out);
}

static void a_launch_is_remembered_through_a_deep_device_queue(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_track(&fixture.logs[1], 1, 0, AIVEC, 150, 2);
    add_track(&fixture.logs[1], 1, 1, EVENT_RECORD, 250, 0);
    add_api(&fixture.logs[0], 10000, 5, 100, 200, 1);
    for (unsigned i = 0; i < 30000; i++)
        add_api(&fixture.logs[0], 20000, 8, 1000 + 10 * i, 1005 + 10 * i, 0);
    add_task(&fixture, 0, SECOND_NS);
    feed(&fixture, 1);
    end_decoder(fixture.decoder);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->name, "Add");
    records_free(&fixture.out);
}

static void a_live_task_waits_one_tick_for_its_track_and_no_more_than_two(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_task(&fixture, 0, 1000);
    feed(&fixture, 0);
    decoder_tick(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), 0);
    assert_true(decoder_holds_records(fixture.decoder));
    add_track(&fixture.logs[1], 1, 0, AIVEC, 150, 2);
    feed(&fixture, 0);
    decoder_tick(fixture.decoder);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->name, "Add_93b3");
    assert_false(decoder_holds_records(fixture.decoder));
    end_decoder(fixture.decoder);
    records_free(&fixture.out);
}

static void a_held_task_can_be_previewed_and_is_still_emitted(void **state)
{
    struct records shown = {0};
    struct fixture fixture;

    begin(&fixture);
    add_task(&fixture, 0, 1000);
    add_track(&fixture.logs[1], 1, 0, AIVEC, 150, 2);
    feed(&fixture, 0);
    decoder_emit_ready(fixture.decoder);
    decoder_each_held(fixture.decoder, records_add, &shown);
    assert_int_equal(records_count(&fixture.out, 0), 0);
    assert_int_equal(records_count(&shown, 0), 1);
    assert_string_equal(records_at(&shown, RANKSCOPE_KERNEL, 0)->name, "Add_93b3");
    assert_false(records_at(&shown, RANKSCOPE_KERNEL, 0)->unfinished);
    add_api(&fixture.logs[0], 10000, 5, 100, 200, 1);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, RANKSCOPE_KERNEL), 1);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->name, "Add");
    assert_int_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->end_ns,
                     records_at(&shown, RANKSCOPE_KERNEL, 0)->end_ns);
    records_free(&shown);
    records_free(&fixture.out);
}

static void a_task_is_emitted_early_only_once_its_track_and_call_have_arrived(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_task(&fixture, 0, 1000);
    feed(&fixture, 0);
    decoder_emit_ready(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), 0);
    add_track(&fixture.logs[1], 1, 0, AIVEC, 150, 2);
    feed(&fixture, 0);
    decoder_emit_ready(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), 0);
    add_api(&fixture.logs[0], 10000, 5, 100, 200, 1);
    feed(&fixture, 0);
    decoder_emit_ready(fixture.decoder);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->name, "Add");
    assert_false(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->unfinished);
    assert_false(decoder_holds_records(fixture.decoder));
    end_decoder(fixture.decoder);
    records_free(&fixture.out);
}

static void two_events_make_a_call_and_a_bad_name_line_is_a_gap(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    feed_text(fixture.decoder, RANKSCOPE_CHANNEL_TYPE_NAMES, "nonsense\n15000_1:ModelExecute");
    decoder_break(fixture.decoder, RANKSCOPE_CHANNEL_TYPE_NAMES, 0, false);
    add_api(&fixture.logs[0], 15000, 1, 100, UINT64_MAX, 3);
    add_api(&fixture.logs[0], 15000, 1, 900, UINT64_MAX, 3);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_API, 0)->name, "ModelExecute");
    assert_int_equal(records_at(&fixture.out, RANKSCOPE_API, 0)->start_ns, EPOCH_NS + 100);
    assert_int_equal(records_at(&fixture.out, RANKSCOPE_API, 0)->end_ns, EPOCH_NS + 900);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_GAP, 0)->source, "names");
    assert_int_equal(records_count(&fixture.out, 0), 2);
    records_free(&fixture.out);
}

static void an_event_with_no_second_is_an_unfinished_call(void **state)
{
    struct fixture fixture;

    begin(&fixture);
    add_api(&fixture.logs[0], 15000, 1, 100, UINT64_MAX, 3);
    put(add_api(&fixture.logs[0], 15000, 1, 900, UINT64_MAX, 3), 12, 4, 1); /* another request */
    put(add_api(&fixture.logs[0], 15000, 1, 800, UINT64_MAX, 3), 12, 4, 1);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), 2);
    assert_false(records_at(&fixture.out, 0, 0)->unfinished);
    assert_int_equal(records_at(&fixture.out, 0, 0)->start_ns, EPOCH_NS + 800);
    assert_true(records_at(&fixture.out, 0, 1)->unfinished);
    assert_int_equal(records_at(&fixture.out, 0, 1)->start_ns, EPOCH_NS + 100);
    records_free(&fixture.out);
}

static void a_call_has_its_layer_and_takes_a_name_that_came_late(void **state)
{
    static const unsigned levels[] = {20000, 15000, 10000, 5500, 5000};
    static const char *const layers[] = {"acl", "model", "node", "hccl", "runtime"};
    struct fixture fixture;

    begin(&fixture);
    for (size_t i = 0; i < COUNT_OF(levels); i++)
        add_api(&fixture.logs[0], levels[i], 1001, 100, 200, 0);
    feed(&fixture, 0);
    decoder_tick(fixture.decoder);
    feed_text(fixture.decoder, RANKSCOPE_CHANNEL_TYPE_NAMES, "5000_1001:StreamSync\n");
    add_api(&fixture.logs[0], 5000, 1001, 300, 400, 0);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    for (size_t i = 0; i < COUNT_OF(levels); i++)
        assert_string_equal(records_at(&fixture.out, 0, i)->layer, layers[i]);
    assert_string_equal(records_at(&fixture.out, 0, 4)->name, "api 5000_1001");
    assert_string_equal(records_at(&fixture.out, 0, 5)->name, "StreamSync");
    records_free(&fixture.out);
}

static void a_kernel_has_the_op_type_that_was_reported_in_its_launch(void **state)
{
    for (size_t first = 0; first < 3; first++) {
        struct fixture fixture;

        begin(&fixture);
        feed_text(fixture.decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "10:T0\n11:T1\n");
        for (unsigned task = 0; task < 3; task++) {
            /* The second launch begins just when the first's report is stamped. */
            add_api(&fixture.logs[0], 10000, 5, 100 + 100 * task + (task == 2), 200 + 100 * task,
                    task);
            add_track(&fixture.logs[1], 1, task, AIVEC, 150 + 100 * task, 2);
            add_task(&fixture, task, 1000 + 100 * task);
            if (task < 2) {
                uint8_t *info = add_host(&fixture.logs[1], 64, 10000, 0, 200 + 100 * task);

                put(info, 24, 8, task);
                put(info, 36, 8, 10 + task);
            }
        }
        feed(&fixture, first);
        end_decoder(fixture.decoder);
        assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 0)->op_type, "T0");
        assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 1)->op_type, "T1");
        assert_string_equal(records_at(&fixture.out, RANKSCOPE_KERNEL, 2)->op_type, "");
        records_free(&fixture.out);
    }
}

static void a_v6_task_has_a_wide_id_and_the_stream_of_its_track(void **state)
{
    static const struct {
        uint32_t task, stream;
        const char *type;
    } tasks[] = {{0x10005, 3, "KERNEL_AIVEC"},
                 {0x30005, 4, "KERNEL_AIVEC"},
                 {0x40006, 70000, "KERNEL_AIVEC"},
                 {0x50007, 9, "KERNEL_AIVEC"},
                 {0x60005, 0xffff, "CCU_SQE"}};
    struct log graph = {0}, log = {0};
    struct fixture fixture;
    uint8_t *v2;

    begin(&fixture);
    put(add_track(&fixture.logs[1], 3, 5, AIVEC, 100, 1), 30, 2, 1);
    put(add_track(&fixture.logs[1], 4, 5, AIVEC, 110, 1), 30, 2, 3);
    v2 = add_host(&fixture.logs[1], 64, 5000, 808, 120);
    put(v2, 28, 4, 70000);
    put(v2, 32, 4, 0x40006);
    put(v2, 36, 4, AIVEC);
    put(add_track(&graph, 9, 7, AIVEC, 90, 1), 30, 2, 5);
    for (unsigned i = 0; i < 2 * COUNT_OF(tasks); i++)
        add_stars_v6(&log, i >= COUNT_OF(tasks), 16, tasks[i % COUNT_OF(tasks)].task, 100 + i);
    feed_log(fixture.decoder, RANKSCOPE_CHANNEL_COMPACT_UNAGING, &graph);
    feed(&fixture, 0);
    feed_log(fixture.decoder, RANKSCOPE_CHANNEL_STARS_V6, &log);
    end_decoder(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), COUNT_OF(tasks));
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        assert_int_equal(records_at(&fixture.out, 0, i)->task_id, tasks[i].task);
        assert_int_equal(records_at(&fixture.out, 0, i)->stream_id, tasks[i].stream);
        assert_string_equal(records_at(&fixture.out, 0, i)->type, tasks[i].type);
    }
    records_free(&fixture.out);
}

static void a_flip_or_a_task_of_another_kind_of_device_names_nothing(void **state)
{
    struct log reports = {0};
    struct fixture fixture;

    begin(&fixture);
    put(add_track(&fixture.logs[1], 1, 5, AIVEC, 100, 1), 24, 2, 0x1000);
    add_track(&fixture.logs[1], 1, 5, 98, 110, 0);
    add_task(&fixture, 5, 1000);
    put(add_report(&reports, 14, 40), 8, 8, 50);
    feed_log(fixture.decoder, RANKSCOPE_CHANNEL_TS_TRACK, &reports);
    feed(&fixture, 0);
    end_decoder(fixture.decoder);
    assert_int_equal(records_count(&fixture.out, 0), 1);
    assert_string_equal(records_at(&fixture.out, RANKSCOPE_DEVICE_TASK, 0)->type, "AI_CORE");
    records_free(&fixture.out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_kernel_gets_its_op_and_its_call_in_any_order_of_arrival),
        cmocka_unit_test(a_task_that_never_ran_does_not_misname_the_next_with_its_id),
        cmocka_unit_test(an_unaging_track_names_every_replay),
        cmocka_unit_test(a_launch_is_remembered_through_a_deep_device_queue),
        cmocka_unit_test(a_live_task_waits_one_tick_for_its_track_and_no_more_than_two),
        cmocka_unit_test(a_held_task_can_be_previewed_and_is_still_emitted),
        cmocka_unit_test(a_task_is_emitted_early_only_once_its_track_and_call_have_arrived),
        cmocka_unit_test(two_events_make_a_call_and_a_bad_name_line_is_a_gap),
        cmocka_unit_test(an_event_with_no_second_is_an_unfinished_call),
        cmocka_unit_test(a_call_has_its_layer_and_takes_a_name_that_came_late),
        cmocka_unit_test(a_kernel_has_the_op_type_that_was_reported_in_its_launch),
        cmocka_unit_test(a_v6_task_has_a_wide_id_and_the_stream_of_its_track),
        cmocka_unit_test(a_flip_or_a_task_of_another_kind_of_device_names_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
