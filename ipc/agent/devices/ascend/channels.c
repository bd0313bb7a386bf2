/* Frames channel bytes as ring records, and tracks where some were dropped. */
#include "ipc/agent/devices/ascend/private.h"

static struct {
    uint64_t dropped[RANKSCOPE_CHANNEL_TASK_NAMES + 1]; /* a bit for each device; atomic */
} * state;
WIPED_ON_FORK(state)

int channel_put(struct ring_raw raw, const void *data)
{
    uint64_t *dropped = &state->dropped[raw.channel], bit = UINT64_C(1) << raw.device_id;
    uint64_t position;

    if (ring_reserve(sizeof(raw) + raw.size, 0, &position)) {
        __atomic_fetch_or(dropped, bit, __ATOMIC_RELAXED);
        return -ENOBUFS;
    }
    raw.after_drop = (load_acquire(dropped) & bit) &&
                     (__atomic_fetch_and(dropped, ~bit, __ATOMIC_RELAXED) & bit);
    ring_write(position, 0, &raw, sizeof(raw));
    ring_write(position, sizeof(raw), data, raw.size);
    ring_commit(position, sizeof(raw) + raw.size);
    return 0;
}

void channel_put_report(enum rankscope_channel channel, const void *data, size_t size)
{
    const struct ring_raw raw = {
        .type = RING_REPORT, .channel = (uint8_t)channel, .size = (uint16_t)size};

    if (channel_put(raw, data))
        ring_count_lost(1);
}
