/*
 * A trainer whose threads make every call of the agent at once, beside its link, sampler and live
 * device source, until a line comes. It then says how many "work" ranges it has made.
 */
#include "proto/util/base.h"

#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <rankscope/agent.h>
#include <rankscope/reporter.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WRITERS 6
#define MAX_ROUNDS 200000
#define RANGES 20

static atomic_bool is_over;
static atomic_ulong made;
static _Atomic(rankscope_span) handed_on;

static void take_sample(void)
{
    rankscope_sample((uint32_t)getpid(), "main", "main (crowd.c:1)");
}

static void report_to_runtime(int round)
{
    const struct {
        uint16_t magic, level;
        uint32_t type, tid, unused;
        int64_t start, end, item;
    } call = {0x5a5a,
              20000,
              1,
              (uint32_t)gettid(),
              0,
              clock_ns(CLOCK_MONOTONIC_RAW) / 10,
              clock_ns(CLOCK_MONOTONIC_RAW) / 10,
              0};
    char name[32];

    snprintf(name, sizeof(name), "name %d", round % 500);
    rankscope_report_hash(name, strlen(name));
    rankscope_report_type(call.level, call.type, name, strlen(name));
    rankscope_report_api(1, &call);
    rankscope_device_clock(&(struct rankscope_clock){.size = sizeof(struct rankscope_clock),
                                                     .device_id = 1,
                                                     .frequency_hz = 50000000,
                                                     .unix_ns = clock_ns(CLOCK_REALTIME)});
    rankscope_device_buffer(RANKSCOPE_CHANNEL_STARS, 1, NULL, 0);
}

static void *write_records(void *unused)
{
    const struct rankscope_collective collective = {
        .size = sizeof(collective), .name = "all_reduce", .comm_name = "dp"};
    char long_name[256] = "";

    /* So that the ring goes round. */
    memset(long_name, 'w', sizeof(long_name) - 1);
    for (int round = 0; round < MAX_ROUNDS && !is_over; round++) {
        for (int i = 0; i < RANGES; i++)
            rankscope_end(rankscope_range_begin(long_name, "work"));
        made += RANGES;
        rankscope_end(atomic_exchange(&handed_on, rankscope_api_begin("launch", 1)));
        rankscope_end(rankscope_collective_begin(&collective));
        rankscope_step();
        report_to_runtime(round);
        rankscope_flush(100);
        usleep(10000);
    }
    return NULL;
}

/* Another world size makes the agent register again, as the same trainer. */
static void *reconnect(void *unused)
{
    for (uint32_t round = 0; round < MAX_ROUNDS && !is_over; round++) {
        rankscope_set_sampler(NULL);
        rankscope_set_sampler(take_sample);
        rankscope_register(&(struct rankscope_identity){.size = sizeof(struct rankscope_identity),
                                                        .given = RANKSCOPE_GIVEN_WORLD_SIZE,
                                                        .world_size = 1 + round % 2},
                           NULL);
        rankscope_reconnect(100, NULL);
        usleep(400000);
    }
    return NULL;
}

static void open_device(void)
{
    void *driver = dlopen("libascend_hal.so", RTLD_NOW),
         *runtime = dlopen("libprofapi.so", RTLD_NOW);

    if (!driver || !runtime)
        errx(1, "%s", dlerror());
    *(int64_t *)dlsym(driver, "standin_unix_ns") = clock_ns(CLOCK_REALTIME);
    ((void (*)(uint32_t, bool))dlsym(runtime, "standin_set_device"))(0, true);
}

int main(void)
{
    pthread_t threads[WRITERS + 2];

    open_device();
    /* They also race to make the first call. */
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_create(&threads[i], NULL, i < WRITERS ? write_records : reconnect, NULL);
    getchar();
    is_over = true;
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    printf("%lu\n", made);
    return 0;
}
