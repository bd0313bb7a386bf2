/* Task ids that repeat: each task must get the track of its own batch. */
#include "tests/support/ascend.h"

#define STREAM 3
#define DESTROYED 0xffff
#define NO_TRACK 0

static const char *const batch_names[] = {NULL, "one", "two", "three", "four"};

/* Host and device each have a time of their own, so that a test sets how deep the queue is. */
struct fixture {
    struct log tracks, graphs, tasks, flips;
    uint64_t host_ns, device_ns;
    struct buffer expected; /* a byte for each task: its batch, or NO_TRACK */
    size_t seen;
};

static void submit(struct fixture *fixture, unsigned batch, unsigned first, unsigned end)
{
    for (unsigned id = first; id < end; id++)
        add_track(&fixture->tracks, STREAM, id, 66, fixture->host_ns += 1000, batch);
}

static void run(struct fixture *fixture, uint8_t batch, unsigned first, unsigned end)
{
    for (unsigned id = first; id < end; id++) {
        add_stars(&fixture->tasks, 0, 0, STREAM, id, (fixture->device_ns += 1000) / 10);
        add_stars(&fixture->tasks, 1, 0, STREAM, id, fixture->device_ns / 10 + 5);
        buffer_append(&fixture->expected, &batch, 1);
    }
}

static void host_flip(struct fixture *fixture, unsigned number, unsigned id)
{
    put(add_track(&fixture->tracks, STREAM, id, 98, fixture->host_ns += 1000, 0), 30, 2, number);
}

static void device_flip(struct fixture *fixture, unsigned number, unsigned id)
{
    uint8_t *record = add_report(&fixture->flips, 14, 40);

    put(record, 8, 8, (fixture->device_ns += 1000) / 10);
    put(record, 16, 2, STREAM);
    put(record, 18, 2, number);
    put(record, 22, 2, id);
}

static void check_task(void *context, const activity_t *task)
{
    struct fixture *fixture = context;
    unsigned batch;

    assert_true(fixture->seen < fixture->expected.size);
    batch = ((const uint8_t *)fixture->expected.data)[fixture->seen++];
    assert_int_equal(task->kind, batch ? RANKSCOPE_KERNEL : RANKSCOPE_DEVICE_TASK);
    if (batch)
        assert_string_equal(task->name, batch_names[batch]);
}

static void check(struct fixture *fixture)
{
    struct decoder *decoder = clocked_decoder(check_task, fixture);

    feed_text(decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "1:one\n2:two\n3:three\n4:four\n");
    feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT_UNAGING, &fixture->graphs);
    feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &fixture->flips);
    feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT, &fixture->tracks);
    decoder_tick(decoder);
    feed_log(decoder, RANKSCOPE_CHANNEL_STARS, &fixture->tasks);
    end_decoder(decoder);
    assert_int_equal(fixture->seen, fixture->expected.size);
    buffer_free(&fixture->expected);
}

static void without_flips_order_holds_through_a_deep_queue_and_losses(void **state)
{
    struct fixture fixture = {.device_ns = 100000};

    submit(&fixture, 1, 65000, 65100);
    submit(&fixture, 1, 65101, 65536);
    submit(&fixture, 2, 0, 65536);
    submit(&fixture, 3, 0, 100);
    run(&fixture, 1, 65000, 65001);
    fixture.device_ns = SECOND_NS;
    run(&fixture, 1, 65001, 65100);
    run(&fixture, NO_TRACK, 65100, 65101);
    run(&fixture, 1, 65101, 65536);
    run(&fixture, 2, 0, 7);
    run(&fixture, 2, 9, 65536);
    run(&fixture, 3, 0, 100);
    check(&fixture);
}

static void flips_place_tasks_that_start_after_the_host_has_finished(void **state)
{
    struct fixture fixture = {.device_ns = SECOND_NS};

    for (unsigned batch = 1; batch <= 3; batch++) {
        submit(&fixture, batch, 1, 500);
        host_flip(&fixture, batch, 0);
        run(&fixture, batch, 1, 10);
        run(&fixture, batch, 400, 500);
        device_flip(&fixture, batch, 0);
    }
    submit(&fixture, 4, 1, 500);
    run(&fixture, 4, 1, 500);
    check(&fixture);
}

static void tasks_that_overtook_the_flip_belong_to_the_new_batch(void **state)
{
    struct fixture fixture = {.device_ns = SECOND_NS};

    submit(&fixture, 1, 0, 65536);
    submit(&fixture, 2, 0, 2);
    host_flip(&fixture, 1, 2);
    submit(&fixture, 2, 3, 10);
    run(&fixture, 1, 0, 65536);
    run(&fixture, 2, 0, 2);
    device_flip(&fixture, 1, 2);
    run(&fixture, 2, 3, 10);
    check(&fixture);
}

static void a_flip_shows_the_loss_of_exactly_one_batch(void **state)
{
    struct fixture fixture = {.device_ns = SECOND_NS};

    submit(&fixture, 1, 1, 20);
    host_flip(&fixture, 1, 0);
    submit(&fixture, 2, 1, 20);
    run(&fixture, 1, 1, 10);
    device_flip(&fixture, 1, 0);
    run(&fixture, 2, 10, 20);
    check(&fixture);
}

static void time_finds_the_batch_after_a_long_loss_and_a_lost_flip(void **state)
{
    struct fixture fixture = {0};

    for (unsigned batch = 1; batch <= 4; batch++) {
        fixture.host_ns = fixture.device_ns = batch * SECOND_NS;
        submit(&fixture, batch, 1, 500);
        if (batch != 2)
            host_flip(&fixture, batch, 0);
        fixture.device_ns += MS_NS;
        if (batch == 1)
            run(&fixture, batch, 1, 100);
        if (batch >= 3)
            run(&fixture, batch, batch == 3 ? 300 : 1, 500);
        if (batch == 2)
            device_flip(&fixture, batch, 0);
    }
    check(&fixture);
}

static void a_destroyed_stream_leaves_nothing_to_the_next_with_its_id(void **state)
{
    struct fixture fixture = {0};

    for (unsigned batch = 1; batch <= 4; batch++) {
        submit(&fixture, batch, batch == 2, 10);
        fixture.device_ns = fixture.host_ns;
        run(&fixture, batch == 2 ? NO_TRACK : batch, 0, batch != 1);
        run(&fixture, batch, 1, 8);
        fixture.host_ns = fixture.device_ns;
        host_flip(&fixture, DESTROYED, DESTROYED);
        device_flip(&fixture, DESTROYED, DESTROYED);
    }
    check(&fixture);
}

static void the_host_may_be_hundreds_of_short_lived_streams_ahead(void **state)
{
    struct fixture fixture = {0};

    for (unsigned reuse = 0; reuse < 500; reuse++) {
        submit(&fixture, 1 + reuse % 3, 0, 4);
        fixture.device_ns = fixture.host_ns;
        run(&fixture, 1 + reuse % 3, 0, 4);
        fixture.host_ns = fixture.device_ns;
        host_flip(&fixture, DESTROYED, DESTROYED);
        device_flip(&fixture, DESTROYED, DESTROYED);
        fixture.host_ns += 100000;
    }
    check(&fixture);
}

static void tasks_from_before_the_profiler_do_not_take_the_next_batch(void **state)
{
    struct fixture fixture = {0};

    submit(&fixture, 1, 100, 65536);
    submit(&fixture, 2, 0, 200);
    run(&fixture, NO_TRACK, 90, 100);
    run(&fixture, 1, 100, 200);
    check(&fixture);
}

static void clock_skew_and_reordered_tracks_lose_no_name(void **state)
{
    struct fixture fixture = {.host_ns = SECOND_NS};

    submit(&fixture, 1, 65530, 65535);
    submit(&fixture, 2, 0, 2);
    submit(&fixture, 1, 65535, 65536);
    submit(&fixture, 2, 2, 300);
    run(&fixture, 1, 65530, 65536);
    run(&fixture, 2, 0, 10);
    run(&fixture, 2, 200, 300);
    check(&fixture);
}

static void a_graph_is_replayed_until_another_takes_its_ids(void **state)
{
    struct fixture fixture = {0};

    for (unsigned batch = 1; batch <= 4; batch++) {
        fixture.host_ns = fixture.device_ns = batch * SECOND_NS;
        if (batch == 3)
            submit(&fixture, batch, 0, 3);
        for (unsigned id = 0; batch != 3 && id < 3; id++)
            add_track(&fixture.graphs, STREAM, id, 66, fixture.host_ns, batch);
        for (unsigned replay = 0; replay < (batch == 3 ? 1 : 5); replay++)
            run(&fixture, batch, 0, 3);
    }
    check(&fixture);
}

static void a_graph_outlasts_tracks_that_never_get_a_task(void **state)
{
    struct fixture fixture = {.device_ns = SECOND_NS};

    add_track(&fixture.graphs, STREAM, 0, 66, 1, 1);
    for (unsigned i = 0; i < 140000; i++)
        add_track(&fixture.tracks, 100 + i % 9000, i / 9000 * 16, 66, 10 + i, 2);
    run(&fixture, 1, 0, 1);
    check(&fixture);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_flips_order_holds_through_a_deep_queue_and_losses),
        cmocka_unit_test(flips_place_tasks_that_start_after_the_host_has_finished),
        cmocka_unit_test(tasks_that_overtook_the_flip_belong_to_the_new_batch),
        cmocka_unit_test(a_flip_shows_the_loss_of_exactly_one_batch),
        cmocka_unit_test(time_finds_the_batch_after_a_long_loss_and_a_lost_flip),
        cmocka_unit_test(a_destroyed_stream_leaves_nothing_to_the_next_with_its_id),
        cmocka_unit_test(the_host_may_be_hundreds_of_short_lived_streams_ahead),
        cmocka_unit_test(tasks_from_before_the_profiler_do_not_take_the_next_batch),
        cmocka_unit_test(clock_skew_and_reordered_tracks_lose_no_name),
        cmocka_unit_test(a_graph_is_replayed_until_another_takes_its_ids),
        cmocka_unit_test(a_graph_outlasts_tracks_that_never_get_a_task),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
