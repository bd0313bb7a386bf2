/* The decoder's fast paths must give the same results as its general ones. */
#include "decoders/ascend/clock.h"
#include "tests/support/ascend.h"

static int64_t plain_unix_ns(const struct rankscope_clock *clock, uint64_t ticks)
{
    __int128 scaled = (__int128)(int64_t)(ticks - clock->ticks) * SECOND_NS;
    __int128 half = clock->frequency_hz / 2;
    __int128 ns = clock->unix_ns + (scaled + (scaled < 0 ? -half : half)) / clock->frequency_hz;

    return ns < 0 || ns > MAX_TIME_NS ? -1 : (int64_t)ns;
}

static void the_clock_is_exact_at_every_frequency_and_distance(void **state)
{
    const uint64_t edge = UINT64_MAX / (SECOND_NS + 1);
    const uint64_t frequencies[] = {1,         3,    19200000, 49999001,  2 * SECOND_NS,
                                    SECOND_NS, edge, edge + 1, UINT64_MAX};

    for (size_t f = 0; f < COUNT_OF(frequencies); f++) {
        const struct rankscope_clock clock = {
            .frequency_hz = frequencies[f], .ticks = 8296766198511, .unix_ns = EPOCH_NS};

        for (uint64_t i = 0; i < 20000; i++) {
            uint64_t spread = i * UINT64_C(0x9e3779b97f4a7c15) >> i % 64;
            const uint64_t distances[] = {spread, -spread, frequencies[f] - i,
                                          (UINT64_C(1) << 63) - i};

            for (size_t d = 0; d < COUNT_OF(distances); d++)
                assert_int_equal(clock_to_unix_ns(&clock, clock.ticks + distances[d]),
                                 plain_unix_ns(&clock, clock.ticks + distances[d]));
        }
    }
}

static void tasks_that_overlap_on_few_streams_or_on_many_are_all_paired(void **state)
{
    for (unsigned streams = 1; streams <= 1000; streams *= 10) {
        struct records out = {0};
        struct log log = {0};

        for (unsigned i = 0; i < 2000; i++)
            add_stars(&log, 0, 0, i % streams, i, 1 + i);
        for (unsigned i = 0; i < 2000; i += 2)
            add_stars(&log, 1, 0, i % streams, i, 5001 + i);
        decode_log(RANKSCOPE_CHANNEL_STARS, &log, &out);
        assert_int_equal(records_count(&out, 0), 2000);
        for (size_t i = 0; i < 2000; i++) {
            const activity_t *task = records_at(&out, RANKSCOPE_DEVICE_TASK, i);

            assert_int_equal(task->start_ns, EPOCH_NS + 10 * (int64_t)(1 + task->task_id));
            assert_int_equal(task->unfinished, task->task_id % 2);
            assert_true(task->unfinished || task->end_ns - task->start_ns == 50000);
        }
        records_free(&out);
    }
}

static void a_track_keeps_its_launch_when_its_thread_is_evicted(void **state)
{
    struct log calls = {0}, tracks = {0}, tasks = {0};
    struct records out = {0};
    struct decoder *decoder = test_decoder(&out);

    feed_text(decoder, RANKSCOPE_CHANNEL_HASH_NAMES, "1:Add\n");
    add_track(&tracks, 1, 0, 66, 150, 0);
    feed_log(decoder, RANKSCOPE_CHANNEL_COMPACT, &tracks);
    decoder_tick(decoder);
    add_api(&calls, 10000, 5, 100, 200, 1);
    for (unsigned tid = 1; tid < 1000; tid++)
        put(add_api(&calls, 20000, 8, 1000 + tid, 2000 + tid, 0), 8, 4, tid);
    feed_log(decoder, RANKSCOPE_CHANNEL_API, &calls);
    add_stars(&tasks, 0, 0, 1, 0, 1000);
    add_stars(&tasks, 1, 0, 1, 0, 1010);
    feed_log(decoder, RANKSCOPE_CHANNEL_STARS, &tasks);
    end_decoder(decoder);
    assert_string_equal(records_at(&out, RANKSCOPE_KERNEL, 0)->name, "Add");
    records_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_clock_is_exact_at_every_frequency_and_distance),
        cmocka_unit_test(tasks_that_overlap_on_few_streams_or_on_many_are_all_paired),
        cmocka_unit_test(a_track_keeps_its_launch_when_its_thread_is_evicted),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
