/* Takes raw Ascend profile buffers. The monitor decodes them, so the trainer only copies. */
#include "ipc/agent/devices/ascend/private.h"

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
    if (channel < RANKSCOPE_CHANNEL_STARS || channel > RANKSCOPE_CHANNEL_TASK_NAMES)
        return -EINVAL;
    if (device_id >= RANKSCOPE_MAX_DEVICES || (size && !data))
        return -EINVAL;
    if (channel >= RANKSCOPE_CHANNEL_HASH_NAMES) {
        if (!agent_is_started())
            return -ENOTCONN;
        names_put_bytes(channel, bytes, size);
        return 0;
    }
    if (!agent_is_recording())
        return -ENOTCONN;
    replay_log_start();
    do {
        struct ring_raw raw = {
            .type = RING_RAW,
            .channel = (uint8_t)channel,
            .device_id = (uint8_t)device_id,
            .size = (uint16_t)MIN(size, RING_MAX_RAW),
        };

        if (channel_put(raw, bytes)) {
            ring_count_lost(records_in(channel, size));
            return -ENOBUFS;
        }
        bytes += raw.size;
        size -= raw.size;
    } while (size);
    return 0;
}
