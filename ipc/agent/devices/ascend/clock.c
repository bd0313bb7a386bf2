/*
 * Sends clock anchors, which tie a counter's value (in ticks) to the wall clock. A device task is
 * matched to its launch by times only a microsecond apart, so the host's clock must not jump. It is
 * slewed: a new anchor continues from the last one, and corrects the error through its rate.
 */
#include "ipc/agent/devices/ascend/private.h"
#include "proto/record/activity.h"

#include <stdlib.h>

#define PERIOD_NS (250 * MS_NS)
#define MEASURE_NS (5 * MS_NS)
/*
 * The clock jumps after PAUSE_NS with no report, when no launch is under way, or after an error of
 * MAX_SLEW_NS, which means that the wall clock was set.
 */
#define PAUSE_NS (8 * PERIOD_NS)
#define MAX_SLEW_NS MS_NS
#define REFRESHING INT64_MAX /* in `due_ns`: a thread is sending an anchor */

struct clock_reading {
    uint64_t ticks;
    int64_t monotonic_ns, unix_ns;
};

struct anchor {
    struct clock_reading reading;
    struct ring_clock sent; /* type 0: none yet */
};

static struct {
    struct anchor last; /* owned by the thread that set REFRESHING; the rest is atomic */
    int64_t due_ns;
    bool is_given; /* the program has set the host's clock with rankscope_device_clock() */
    bool has_anchor, is_stale;
} * state;
WIPED_ON_FORK(state)

/* A forked child inherits these. */
static uint64_t (*counter)(void); /* NULL: CLOCK_MONOTONIC_RAW */
static uint64_t counter_hz = SECOND_NS;

static uint64_t raw_ns(void)
{
    return (uint64_t)clock_ns(CLOCK_MONOTONIC_RAW);
}

/* Keeps the quickest of three readings, since the thread may be preempted between two clocks. */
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

static void send_anchor(struct anchor *last)
{
    struct clock_reading now = take_reading(load_acquire(&counter));
    uint64_t ticks = now.ticks - last->reading.ticks;
    int64_t passed_ns = now.monotonic_ns - last->reading.monotonic_ns;
    uint64_t hz = last->sent.type ? rate_hz(ticks, passed_ns) : 0;
    struct ring_clock next = {
        .type = RING_CLOCK,
        .device_id = RANKSCOPE_HOST_CLOCK,
        .frequency_hz = hz ? hz : load_acquire(&counter_hz),
        .ticks = now.ticks,
        .unix_ns = now.unix_ns,
    };

    if (hz && passed_ns < PAUSE_NS) {
        int64_t ahead_ns = last->sent.unix_ns - now.unix_ns +
                           (int64_t)((__int128)ticks * SECOND_NS / last->sent.frequency_hz);

        if (llabs(ahead_ns) < MAX_SLEW_NS) {
            next.unix_ns += ahead_ns;
            next.frequency_hz += (uint64_t)((__int128)hz * ahead_ns / PAUSE_NS);
        }
    }
    last->reading = now;
    last->sent = next;
    ring_put_clock(next);
}

void host_clock_refresh(void)
{
    int64_t due_ns = load_acquire(&state->due_ns), now_ns = clock_ns(CLOCK_MONOTONIC_COARSE);

    if (load_acquire(&state->is_given))
        return;
    if (now_ns >= due_ns && compare_exchange(&state->due_ns, &due_ns, REFRESHING)) {
        if (__atomic_exchange_n(&state->is_stale, false, __ATOMIC_ACQ_REL))
            state->last.sent.type = 0;
        send_anchor(&state->last);
        store_release(&state->has_anchor, true);
        store_release(&state->due_ns, now_ns + PERIOD_NS);
    } else if (!load_acquire(&state->has_anchor)) {
        /* Another thread is still sending the first anchor. Our record needs one before it. */
        send_anchor(&(struct anchor){0});
    }
}

void host_clock_expire(void)
{
    int64_t due_ns = load_acquire(&state->due_ns);

    if (due_ns != REFRESHING)
        compare_exchange(&state->due_ns, &due_ns, 0);
}

static bool is_raw_clock(uint64_t (*read_counter)(void))
{
    uint64_t before = raw_ns(), value = read_counter();

    return value >= before && value <= raw_ns();
}

static uint64_t measure_hz(uint64_t (*read_counter)(void))
{
    struct clock_reading first = take_reading(read_counter);
    struct timespec left = {.tv_nsec = MEASURE_NS};

    while (nanosleep(&left, &left))
        continue;
    struct clock_reading second = take_reading(read_counter);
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
    if (state) {
        store_release(&state->is_stale, true);
        store_release(&state->has_anchor, false);
        store_release(&state->is_given, false);
        host_clock_expire();
    }
    return 0;
}

int8_t rankscope_report_uses_counter(void)
{
    return (int8_t)(load_acquire(&counter) != NULL);
}

int rankscope_device_clock(const struct rankscope_clock *clock)
{
    struct rankscope_clock given;

    if (!options_copy(&given, sizeof(given), clock) || given.device_id > RANKSCOPE_HOST_CLOCK)
        return -EINVAL;
    if (!given.frequency_hz || given.unix_ns < 0 || given.unix_ns > MAX_TIME_NS)
        return -EINVAL;
    if (!agent_is_started())
        return -ENOTCONN;
    if (given.device_id == RANKSCOPE_HOST_CLOCK)
        store_release(&state->is_given, true);
    ring_put_clock((struct ring_clock){
        .type = RING_CLOCK,
        .device_id = (uint16_t)given.device_id,
        .pid = given.pid,
        .frequency_hz = given.frequency_hz,
        .ticks = given.ticks,
        .unix_ns = given.unix_ns,
    });
    return 0;
}
