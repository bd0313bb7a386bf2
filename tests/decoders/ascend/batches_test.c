/* Task ids that come round again: each task must get the track of its own round. */
#include "tests/support/ascend.h"

#define STREAM 3
#define DESTROYED 0xffff
#define NO_TRACK 0

static const char *const round_names[] = {NULL, "one", "two", "three", "four"};

/* Host and device each have a time of their own, so that a test sets how deep the queue is. */
struct scene {
    struct log tracks, graphs, tasks, flips;
    uint64_t host_ns, device_ns;
    struct buffer expected; /* a byte for each task: its round, or NO_TRACK */
    size_t seen;
};

static void submit(struct scene *scene, unsigned round, unsigned first, unsigned end)
{
    for (unsigned id = first; id < end; id++)
        add_track(&scene->tracks, STREAM, id, 66, scene->host_ns += 1000, round);
}

static void run(struct scene *scene, uint8_t round, unsigned first, unsigned end)
{
    for (unsigned id = first; id < end; id++) {
        add_stars(&scene->tasks, 0, 0, STREAM, id, (scene->device_ns += 1000) / 10);
        add_stars(&scene->tasks, 1, 0, STREAM, id, scene->device_ns / 10 + 5);
        buffer_append(&scene->expected, &round, 1);
    }
}

static void host_flip(struct scene *scene, unsigned number, unsigned id)
{
    put(add_track(&scene->tracks, STREAM, id, 98, scene->host_ns += 1000, 0), 30, 2, number);
}

static void device_flip(struct scene *scene, unsigned number, unsigned id)
{
    uint8_t *record = add_report(&scene->flips, 14, 40);

    put(record, 8, 8, (scene->device_ns += 1000) / 10);
    put(record, 16, 2, STREAM);
    put(record, 18, 2, number);
    put(record, 22, 2, id);
}

static void check_task(void *context, const activity_t *task)
{
    struct scene *scene = context;
    unsigned round;

    assert_true(scene->seen < scene->expected.size);
    round = ((const uint8_t *)scene->expected.data)[scene->seen++];
    assert_int_equal(task->kind, round ? RANKSCOPE_KERNEL : RANKSCOPE_DEVICE_TASK);
    if (round)
        assert_string_equal(task->name, round_names[round]);
}

static void check(struct scene *scene)
{
    struct decoder *decoder = clocked_decoder(check_task, scene);

    feed_text(decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "1:one\n2:two\n3:three\n4:four\n");
    feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT_UNAGING, &scene->graphs);
    feed_log(decoder, RANKSCOPE_CHANNEL_TS_TRACK, &scene->flips);
    feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT, &scene->tracks);
    decoder_tick(decoder);
    feed_log(decoder, RANKSCOPE_CHANNEL_STARS, &scene->tasks);
    end_decoder(decoder);
    assert_int_equal(scene->seen, scene->expected.size);
    buffer_free(&scene->expected);
}

static void without_flips_order_holds_through_a_deep_queue_and_losses(void **state)
{
    struct scene scene = {.device_ns = 100000};

    submit(&scene, 1, 65000, 65100);
    submit(&scene, 1, 65101, 65536);
    submit(&scene, 2, 0, 65536);
    submit(&scene, 3, 0, 100);
    run(&scene, 1, 65000, 65001);
    scene.device_ns = SECOND_NS;
    run(&scene, 1, 65001, 65100);
    run(&scene, NO_TRACK, 65100, 65101);
    run(&scene, 1, 65101, 65536);
    run(&scene, 2, 0, 7);
    run(&scene, 2, 9, 65536);
    run(&scene, 3, 0, 100);
    check(&scene);
}

static void flips_place_tasks_that_start_after_the_host_has_finished(void **state)
{
    struct scene scene = {.device_ns = SECOND_NS};

    for (unsigned round = 1; round <= 3; round++) {
        submit(&scene, round, 1, 500);
        host_flip(&scene, round, 0);
        run(&scene, round, 1, 10);
        run(&scene, round, 400, 500);
        device_flip(&scene, round, 0);
    }
    submit(&scene, 4, 1, 500);
    run(&scene, 4, 1, 500);
    check(&scene);
}

static void tasks_that_overtook_the_flip_belong_to_the_new_batch(void **state)
{
    struct scene scene = {.device_ns = SECOND_NS};

    submit(&scene, 1, 0, 65536);
    submit(&scene, 2, 0, 2);
    host_flip(&scene, 1, 2);
    submit(&scene, 2, 3, 10);
    run(&scene, 1, 0, 65536);
    run(&scene, 2, 0, 2);
    device_flip(&scene, 1, 2);
    run(&scene, 2, 3, 10);
    check(&scene);
}

static void a_flip_shows_the_loss_of_exactly_one_round(void **state)
{
    struct scene scene = {.device_ns = SECOND_NS};

    submit(&scene, 1, 1, 20);
    host_flip(&scene, 1, 0);
    submit(&scene, 2, 1, 20);
    run(&scene, 1, 1, 10);
    device_flip(&scene, 1, 0);
    run(&scene, 2, 10, 20);
    check(&scene);
}

static void time_finds_the_round_after_a_long_loss_and_a_lost_flip(void **state)
{
    struct scene scene = {0};

    for (unsigned round = 1; round <= 4; round++) {
        scene.host_ns = scene.device_ns = round * SECOND_NS;
        submit(&scene, round, 1, 500);
        if (round != 2)
            host_flip(&scene, round, 0);
        scene.device_ns += MS_NS;
        if (round == 1)
            run(&scene, round, 1, 100);
        if (round >= 3)
            run(&scene, round, round == 3 ? 300 : 1, 500);
        if (round == 2)
            device_flip(&scene, round, 0);
    }
    check(&scene);
}

static void a_destroyed_stream_leaves_nothing_to_the_next_with_its_id(void **state)
{
    struct scene scene = {0};

    for (unsigned round = 1; round <= 4; round++) {
        submit(&scene, round, round == 2, 10);
        scene.device_ns = scene.host_ns;
        run(&scene, round == 2 ? NO_TRACK : round, 0, round != 1);
        run(&scene, round, 1, 8);
        scene.host_ns = scene.device_ns;
        host_flip(&scene, DESTROYED, DESTROYED);
        device_flip(&scene, DESTROYED, DESTROYED);
    }
    check(&scene);
}

static void the_host_may_be_hundreds_of_short_lived_streams_ahead(void **state)
{
    struct scene scene = {0};

    for (unsigned life = 0; life < 500; life++) {
        submit(&scene, 1 + life % 3, 0, 4);
        scene.device_ns = scene.host_ns;
        run(&scene, 1 + life % 3, 0, 4);
        scene.host_ns = scene.device_ns;
        host_flip(&scene, DESTROYED, DESTROYED);
        device_flip(&scene, DESTROYED, DESTROYED);
        scene.host_ns += 100000;
    }
    check(&scene);
}

static void tasks_from_before_the_profiler_do_not_take_the_next_round(void **state)
{
    struct scene scene = {0};

    submit(&scene, 1, 100, 65536);
    submit(&scene, 2, 0, 200);
    run(&scene, NO_TRACK, 90, 100);
    run(&scene, 1, 100, 200);
    check(&scene);
}

static void clocks_that_disagree_and_tracks_out_of_order_cost_no_name(void **state)
{
    struct scene scene = {.host_ns = SECOND_NS};

    submit(&scene, 1, 65530, 65535);
    submit(&scene, 2, 0, 2);
    submit(&scene, 1, 65535, 65536);
    submit(&scene, 2, 2, 300);
    run(&scene, 1, 65530, 65536);
    run(&scene, 2, 0, 10);
    run(&scene, 2, 200, 300);
    check(&scene);
}

static void a_graph_is_replayed_until_another_takes_its_ids(void **state)
{
    struct scene scene = {0};

    for (unsigned round = 1; round <= 4; round++) {
        scene.host_ns = scene.device_ns = round * SECOND_NS;
        if (round == 3)
            submit(&scene, round, 0, 3);
        for (unsigned id = 0; round != 3 && id < 3; id++)
            add_track(&scene.graphs, STREAM, id, 66, scene.host_ns, round);
        for (unsigned replay = 0; replay < (round == 3 ? 1 : 5); replay++)
            run(&scene, round, 0, 3);
    }
    check(&scene);
}

static void a_graph_outlasts_tracks_that_never_get_a_task(void **state)
{
    struct scene scene = {.device_ns = SECOND_NS};

    add_track(&scene.graphs, STREAM, 0, 66, 1, 1);
    for (unsigned i = 0; i < 140000; i++)
        add_track(&scene.tracks, 100 + i % 9000, i / 9000 * 16, 66, 10 + i, 2);
    run(&scene, 1, 0, 1);
    check(&scene);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_flips_order_holds_through_a_deep_queue_and_losses),
        cmocka_unit_test(flips_place_tasks_that_start_after_the_host_has_finished),
        cmocka_unit_test(tasks_that_overtook_the_flip_belong_to_the_new_batch),
        cmocka_unit_test(a_flip_shows_the_loss_of_exactly_one_round),
        cmocka_unit_test(time_finds_the_round_after_a_long_loss_and_a_lost_flip),
        cmocka_unit_test(a_destroyed_stream_leaves_nothing_to_the_next_with_its_id),
        cmocka_unit_test(the_host_may_be_hundreds_of_short_lived_streams_ahead),
        cmocka_unit_test(tasks_from_before_the_profiler_do_not_take_the_next_round),
        cmocka_unit_test(clocks_that_disagree_and_tracks_out_of_order_cost_no_name),
        cmocka_unit_test(a_graph_is_replayed_until_another_takes_its_ids),
        cmocka_unit_test(a_graph_outlasts_tracks_that_never_get_a_task),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
