/*
 * Ties the counter that stamps the runtime's records to the wall clock. A task is matched to its
 * launch by times a microsecond apart, so a new anchor continues the last and steers by its rate.
 */
#include "ipc/agent/devices/ascend/reporter.h"

#include <stdlib.h>

#define PERIOD_NS (250 * MS_NS)
#define MEASURE_NS (5 * MS_NS)
/* After a pause this long no launch is under way, and past this error the wall clock was set. */
#define PAUSE_NS (8 * PERIOD_NS)
#define MAX_STEERED_NS MS_NS
#define REFRESHING INT64_MAX

/* A forked child keeps these. */
static uint64_t (*counter)(void); /* NULL: CLOCK_MONOTONIC_RAW */
static uint64_t counter_hz = SECOND_NS;

static uint64_t raw_ns(void)
{
    return (uint64_t)clock_ns(CLOCK_MONOTONIC_RAW);
}

/* The best of a few, since the thread may be preempted between two clocks. */
static struct clock_reading take_reading(uint64_t (*read_counter)(void))
{
    struct clock_reading best = {0};
    int64_t best_ns = INT64_MAX;

    for (int attempt = 0; attempt < 3; attempt++) {
        int64_t before_ns = monotonic_ns();
        uint64_t ticks = read_counter ? read_counter() : raw_ns();
        int64_t unix_ns = clock_ns(CLOCK_REALTIME), took_ns = monotonic_ns() - before_ns;

        if (took_ns < best_ns) {
            best_ns = took_ns;
            best = (struct clock_reading){ticks, before_ns, unix_ns};
        }
    }
    return best;
}

/* 0 if the counter has not advanced. */
static uint64_t rate_hz(uint64_t ticks, int64_t ns)
{
    return (int64_t)ticks > 0 && ns > 0 ? (uint64_t)((__int128)ticks * SECOND_NS / ns) : 0;
}

static void send_anchor(struct host_clock *clock)
{
    struct clock_reading now = take_reading(load_acquire(&counter));
    uint64_t ticks = now.ticks - clock->last.ticks;
    int64_t passed_ns = now.monotonic_ns - clock->last.monotonic_ns;
    uint64_t hz = clock->anchor.type ? rate_hz(ticks, passed_ns) : 0;
    struct ring_clock next = {
        .type = RING_CLOCK,
        .device_id = RANKSCOPE_HOST_CLOCK,
        .frequency_hz = hz ? hz : load_acquire(&counter_hz),
        .ticks = now.ticks,
        .unix_ns = now.unix_ns,
    };

    if (hz && passed_ns < PAUSE_NS) {
        int64_t ahead_ns = clock->anchor.unix_ns - now.unix_ns +
                           (int64_t)((__int128)ticks * SECOND_NS / clock->anchor.frequency_hz);

        if (llabs(ahead_ns) < MAX_STEERED_NS) {
            next.unix_ns += ahead_ns;
            next.frequency_hz += (uint64_t)((__int128)hz * ahead_ns / PAUSE_NS);
        }
    }
    clock->last = now;
    clock->anchor = next;
    device_put_clock(next);
}

void host_clock_refresh(void)
{
    struct host_clock *clock = &agent->host_clock;
    int64_t due_ns = load_acquire(&clock->due_ns), now_ns = clock_ns(CLOCK_MONOTONIC_COARSE);

    if (load_acquire(&clock->is_given))
        return;
    if (now_ns >= due_ns && __atomic_compare_exchange_n(&clock->due_ns, &due_ns, REFRESHING, false,
                                                        __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
        if (__atomic_exchange_n(&clock->is_stale, false, __ATOMIC_ACQ_REL))
            clock->anchor.type = 0;
        send_anchor(clock);
        store_release(&clock->has_anchor, true);
        store_release(&clock->due_ns, now_ns + PERIOD_NS);
    } else if (!load_acquire(&clock->has_anchor)) {
        /* Another thread is at the first anchor, which this one's record must not overtake. */
        send_anchor(&(struct host_clock){0});
    }
}

static bool is_raw_clock(uint64_t (*read_counter)(void))
{
    uint64_t before = raw_ns(), value = read_counter();

    return value >= before && value <= raw_ns();
}

static uint64_t measure_hz(uint64_t (*read_counter)(void))
{
    struct clock_reading first = take_reading(read_counter), second;
    struct timespec left = {.tv_nsec = MEASURE_NS};

    while (nanosleep(&left, &left))
        continue;
    second = take_reading(read_counter);
    return rate_hz(second.ticks - first.ticks, second.monotonic_ns - first.monotonic_ns);
}

int rankscope_reporter_clock(uint64_t (*read_counter)(void), uint64_t frequency_hz)
{
    if (!read_counter || is_raw_clock(read_counter)) {
        read_counter = NULL;
        frequency_hz = SECOND_NS;
    }
    if (!frequency_hz)
        frequency_hz = measure_hz(read_counter);
    if (!frequency_hz)
        return -EINVAL;
    store_release(&counter_hz, frequency_hz);
    store_release(&counter, read_counter);
    if (agent) {
        struct host_clock *clock = &agent->host_clock;
        int64_t due_ns = load_acquire(&clock->due_ns);

        store_release(&clock->is_stale, true);
        store_release(&clock->has_anchor, false);
        store_release(&clock->is_given, false);
        if (due_ns != REFRESHING)
            __atomic_compare_exchange_n(&clock->due_ns, &due_ns, 0, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_RELAXED);
    }
    return 0;
}

int8_t rankscope_report_uses_counter(void)
{
    return (int8_t)(load_acquire(&counter) != NULL);
}
