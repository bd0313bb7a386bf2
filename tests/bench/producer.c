/*
 * A trainer that only makes records. It answers each line of its input with a line of JSON:
 *
 *   ranges THREADS BURSTS   the CPU nanoseconds of a range
 *   hold COUNT              begins so many ranges that never end
 *   clocks | idle           those of two clock reads, and of a range with no monitor
 *   pace RATE MS            makes so many records a second; gives their count and the time taken
 *   train RANGES STEPS      makes steps of 100 ms that wait, fault and reduce
 */
#include "proto/util/base.h"

#include <pthread.h>
#include <rankscope/agent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_THREADS 2
#define BURST_RANGES 16384 /* those of all threads fit in the ring, so that none is dropped */
#define BATCH_RANGES 256
#define STEP_NS (100 * MS_NS)
#define LAYERS 20
#define FLUSH_MS 30000

static const char *const names[] = {"forward", "attention", "layer_norm", "backward"};
static pthread_barrier_t barrier;
static long bursts;

static void make_ranges(long count)
{
    for (long i = 0; i < count; i++)
        rankscope_end(rankscope_range_begin(names[i & 3], "model"));
}

static void read_clocks(long count)
{
    for (long i = 0; i < 2 * count; i++)
        monotonic_ns();
}

static double cpu_ns_of_each(void (*work)(long), long count)
{
    int64_t before_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);

    work(count);
    return (double)(clock_ns(CLOCK_THREAD_CPUTIME_ID) - before_ns) / (double)count;
}

static void *time_bursts(void *mean_ns)
{
    for (long i = 0; i < bursts; i++) {
        pthread_barrier_wait(&barrier);
        *(double *)mean_ns += cpu_ns_of_each(make_ranges, BURST_RANGES) / (double)bursts;
        if (pthread_barrier_wait(&barrier))
            rankscope_flush(FLUSH_MS);
    }
    return NULL;
}

/* Each thread has a CPU of its own, so that they do run at once. */
static double time_ranges(unsigned count)
{
    double each_ns[MAX_THREADS] = {0}, mean_ns = 0;
    pthread_t threads[MAX_THREADS];
    cpu_set_t allowed, own;
    int cpu = -1;

    sched_getaffinity(0, sizeof(allowed), &allowed);
    pthread_barrier_init(&barrier, NULL, count);
    for (unsigned i = 0; i < count; i++) {
        do
            cpu = (cpu + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(cpu, &allowed));
        CPU_ZERO(&own);
        CPU_SET(cpu, &own);
        pthread_create(&threads[i], NULL, time_bursts, &each_ns[i]);
        pthread_setaffinity_np(threads[i], sizeof(own), &own);
    }
    for (unsigned i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        mean_ns += each_ns[i] / count;
    }
    pthread_barrier_destroy(&barrier);
    return mean_ns;
}

static void pace(long rate, int64_t length_ns)
{
    int64_t began_ns = monotonic_ns(), elapsed_ns = 0;
    long made = 0, steps = 0;

    while (elapsed_ns < length_ns) {
        make_ranges(BATCH_RANGES);
        made += BATCH_RANGES;
        do
            elapsed_ns = monotonic_ns() - began_ns;
        while (elapsed_ns < made * SECOND_NS / rate);
        if (elapsed_ns / STEP_NS > steps) {
            rankscope_step();
            steps++;
        }
    }
    rankscope_flush(FLUSH_MS);
    printf("[%ld, %lld]\n", made + steps, (long long)elapsed_ns);
}

static void sleep_until(int64_t ns)
{
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                    &(struct timespec){ns / SECOND_NS, ns % SECOND_NS}, NULL);
}

static void train_step(long ranges)
{
    static volatile char batch[64 * KIB] __attribute__((aligned(64 * KIB)));
    const struct rankscope_collective reduce = {.size = sizeof(reduce),
                                                .name = "all_reduce",
                                                .data_type = "FP32",
                                                .comm_name = "dp",
                                                .count = MIB};
    int64_t began_ns = monotonic_ns() / STEP_NS * STEP_NS; /* the same in all ranks */
    rankscope_span span = rankscope_range_begin("next", "dataloader");

    madvise((void *)batch, sizeof(batch), MADV_DONTNEED);
    for (size_t at = 0; at < sizeof(batch); at += 4 * KIB)
        batch[at] = 1;
    rankscope_end(span);
    for (int layer = 1; layer <= LAYERS; layer++) {
        make_ranges(ranges / LAYERS);
        span = rankscope_collective_begin(&reduce);
        sleep_until(began_ns + layer * STEP_NS / LAYERS);
        rankscope_end(span);
    }
    rankscope_step();
}

static void obey(const char *line)
{
    char *rest = strchrnul(line, ' ');
    long first = strtol(rest, &rest, 10), second = strtol(rest, NULL, 10);

    if (!strncmp(line, "ranges", 6) && first > 0 && first <= MAX_THREADS) {
        bursts = second;
        printf("%f\n", time_ranges((unsigned)first));
    } else if (!strncmp(line, "hold", 4)) {
        while (first-- > 0)
            rankscope_range_begin("held", "model");
        puts("true");
    } else if (!strncmp(line, "clocks", 6)) {
        printf("%f\n", cpu_ns_of_each(read_clocks, 200000));
    } else if (!strncmp(line, "idle", 4)) {
        printf("%f\n", cpu_ns_of_each(make_ranges, 10000000));
    } else if (!strncmp(line, "pace", 4) && first > 0) {
        pace(first, second * MS_NS);
    } else if (!strncmp(line, "train", 5)) {
        for (long step = 0; step < second; step++)
            train_step(first);
        puts("true");
    } else {
        puts("null");
    }
}

int main(void)
{
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = FLUSH_MS};
    char line[80];

    setlinebuf(stdout);
    puts(rankscope_register(&identity, NULL) ? "false" : "true");
    while (fgets(line, sizeof(line), stdin))
        obey(line);
    return 0;
}
