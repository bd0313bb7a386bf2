/*
 * `kernel_load switches|faults` makes context switches or minor faults as fast as it can, on the
 * CPU that it is pinned to. With RANK set it is a trainer. Each line of input is a number of bursts
 * of a millisecond or so, and is answered by the median CPU time of one event and their number.
 */
#include "proto/util/base.h"

#include <err.h>
#include <rankscope/agent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define ROUND_TRIPS 1000
/* Few enough to stay in the cache, where a fault is at its cheapest. */
#define PAGES ((size_t)256)
#define MAX_BURSTS 100000

struct burst {
    int64_t cpu_ns, events;
};

static int there[2], back[2];
static pid_t partner;
static char *pages;
static bool is_trainer;

static int64_t own_switches(void)
{
    struct rusage usage;

    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

static int64_t own_faults(void)
{
    struct rusage usage;

    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
}

static void start_partner(void)
{
    char byte;

    if (pipe(there) || pipe(back) || (partner = fork()) < 0)
        err(2, "cannot start a partner");
    if (partner)
        return;
    close(there[1]);
    while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1)
        continue;
    _exit(0);
}

static int64_t pair_cpu_ns(void)
{
    clockid_t clock;

    if (clock_getcpuclockid(partner, &clock))
        errx(2, "the partner has gone");
    return clock_ns(clock) + clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

/* For each time that we leave the CPU, so does the partner. */
static struct burst pass_a_byte(void)
{
    const struct burst before = {pair_cpu_ns(), own_switches()};
    char byte = 0;

    for (int i = 0; i < ROUND_TRIPS; i++)
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
            errx(2, "the partner has gone");
    return (struct burst){pair_cpu_ns() - before.cpu_ns, 2 * (own_switches() - before.events)};
}

static void map_pages(void)
{
    size_t size = PAGES * (size_t)getpagesize();

    pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        err(2, "cannot map memory");
    madvise(pages, size, MADV_NOHUGEPAGE);
}

/* Giving the pages back is not timed. */
static struct burst touch_pages(void)
{
    struct burst burst = {clock_ns(CLOCK_THREAD_CPUTIME_ID), own_faults()};
    size_t page = (size_t)getpagesize();

    for (size_t i = 0; i < PAGES; i++)
        ((volatile char *)pages)[i * page] = 1;
    burst.cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - burst.cpu_ns;
    burst.events = own_faults() - burst.events;
    madvise(pages, PAGES * page, MADV_DONTNEED);
    return burst;
}

static int smallest_first(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

static void answer(struct burst (*make_burst)(void), size_t bursts)
{
    static double costs_ns[MAX_BURSTS];
    long long events = 0;

    for (size_t i = 0; i < bursts; i++) {
        struct burst burst = make_burst();

        costs_ns[i] = (double)burst.cpu_ns / (double)MAX(burst.events, 1);
        events += burst.events;
        if (is_trainer && i % 16 == 15)
            rankscope_step();
    }
    qsort(costs_ns, bursts, sizeof(costs_ns[0]), smallest_first);
    printf("{\"ns\": %.1f, \"events\": %lld}\n", costs_ns[bursts / 2], events);
}

int main(int count, char **arguments)
{
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = 10000};
    bool switches = count == 2 && !strcmp(arguments[1], "switches");
    char line[32];

    if (!switches && (count != 2 || strcmp(arguments[1], "faults") != 0))
        errx(2, "usage: kernel_load switches|faults");
    if (switches)
        start_partner();
    else
        map_pages();
    is_trainer = getenv("RANK");
    if (is_trainer && rankscope_register(&identity, NULL))
        errx(2, "no monitor answered");
    setlinebuf(stdout);
    printf("[%d, %d]\n", getpid(), partner);
    while (fgets(line, sizeof(line), stdin))
        answer(switches ? pass_a_byte : touch_pages, MIN(strtoul(line, NULL, 10), MAX_BURSTS));
    return 0;
}
