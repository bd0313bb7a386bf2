/* Raw device buffers and their clocks. The monitor decodes them, so the trainer only copies. */
#include "ipc/agent/devices/ascend/reporter.h"
#include "proto/record/activity.h"

void device_put_clock(struct ring_clock clock)
{
    uint64_t position;

    clock.check = ring_clock_check(&clock);
    pthread_mutex_lock(&agent->clocks_lock);
    agent->ring->clocks[clock.device_id] = clock;
    pthread_mutex_unlock(&agent->clocks_lock);
    /* Also as a record, so that it takes effect at the right place among the buffers. */
    if (ring_reserve(sizeof(clock), 0, &position)) {
        ring_write(position, 0, &clock, sizeof(clock));
        ring_commit(position, sizeof(clock));
    }
}

int rankscope_device_clock(const struct rankscope_clock *clock)
{
    struct rankscope_clock given;

    if (!options_copy(&given, sizeof(given), clock) || given.device_id > RANKSCOPE_HOST_CLOCK ||
        !given.frequency_hz || given.unix_ns < 0 || given.unix_ns > MAX_TIME_NS)
        return -EINVAL;
    if (!agent_is_started())
        return -ENOTCONN;
    if (given.device_id == RANKSCOPE_HOST_CLOCK)
        store_release(&agent->host_clock.is_given, true);
    device_put_clock((struct ring_clock){
        .type = RING_CLOCK,
        .device_id = (uint16_t)given.device_id,
        .pid = given.pid,
        .frequency_hz = given.frequency_hz,
        .ticks = given.ticks,
        .unix_ns = given.unix_ns,
    });
    return 0;
}

/* `raw.size` bytes follow. False if the ring is full; the channel's next bytes then say so. */
static bool put_raw(struct ring_raw raw, const void *data)
{
    uint64_t *dropped = &agent->dropped[raw.channel], bit = UINT64_C(1) << raw.device_id;
    uint64_t position;

    if (!ring_reserve(sizeof(raw) + raw.size, 0, &position)) {
        __atomic_fetch_or(dropped, bit, __ATOMIC_RELAXED);
        return false;
    }
    raw.after_drop = (load_acquire(dropped) & bit) &&
                     (__atomic_fetch_and(dropped, ~bit, __ATOMIC_RELAXED) & bit);
    ring_write(position, 0, &raw, sizeof(raw));
    ring_write(position, sizeof(raw), data, raw.size);
    ring_commit(position, sizeof(raw) + raw.size);
    return true;
}

void device_put_report(enum rankscope_channel channel, const void *data, size_t size)
{
    const struct ring_raw raw = {
        .type = RING_REPORT, .channel = (uint8_t)channel, .size = (uint16_t)size};

    if (!put_raw(raw, data))
        __atomic_fetch_add(&agent->ring->lost, 1, __ATOMIC_RELAXED);
}

static uint64_t records_in(enum rankscope_channel channel, size_t size)
{
    static const uint16_t record_bytes[RANKSCOPE_CHANNEL_HASH_NAMES] = {
        [RANKSCOPE_CHANNEL_STARS] = 64,
        [RANKSCOPE_CHANNEL_HWTS] = 64,
        [RANKSCOPE_CHANNEL_HWTS_VECTOR] = 64,
        [RANKSCOPE_CHANNEL_TS_TRACK] = 40,
        [RANKSCOPE_CHANNEL_STARS_V6] = 32,
        [RANKSCOPE_CHANNEL_TS_TRACK_V6] = 40,
        [RANKSCOPE_CHANNEL_API] = 40,
        [RANKSCOPE_CHANNEL_COMPACT] = 64,
        [RANKSCOPE_CHANNEL_COMPACT_UNAGING] = 64,
        [RANKSCOPE_CHANNEL_ADDITIONAL] = 256,
    };

    return howmany(size, record_bytes[channel]);
}

int rankscope_device_buffer(enum rankscope_channel channel, uint32_t device_id, const void *data,
                            size_t size)
{
    const char *bytes = data ? data : "";

    if (channel >= RANKSCOPE_CHANNEL_API)
        device_id = 0;
    if (channel < RANKSCOPE_CHANNEL_STARS || channel > RANKSCOPE_CHANNEL_TASK_NAMES ||
        device_id >= RANKSCOPE_MAX_DEVICES || (size && !data))
        return -EINVAL;
    if (channel >= RANKSCOPE_CHANNEL_HASH_NAMES && agent_is_started()) {
        names_put_bytes(channel, bytes, size);
        return 0;
    }
    if (channel >= RANKSCOPE_CHANNEL_HASH_NAMES || !agent_is_recording())
        return -ENOTCONN;
    kept_start();
    do {
        struct ring_raw raw = {
            .type = RING_RAW,
            .channel = (uint8_t)channel,
            .device_id = (uint8_t)device_id,
            .size = (uint16_t)MIN(size, RING_MAX_RAW),
        };

        if (!put_raw(raw, bytes)) {
            __atomic_fetch_add(&agent->ring->lost, records_in(channel, size), __ATOMIC_RELAXED);
            return -ENOBUFS;
        }
        bytes += raw.size;
        size -= raw.size;
    } while (size);
    return 0;
}
