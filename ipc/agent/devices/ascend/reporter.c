/* The callbacks that take the Ascend runtime's records. private.h explains collectors and slots. */
#include "ipc/agent/devices/ascend/private.h"

#define REPORT_MAGIC 0x5a5a
#define MAX_ADDITIONAL_BYTES (64 * KIB)

enum {
    LEVEL_RUNTIME = 5000,
    LEVEL_NODE = 10000,
};

enum {
    NODE_LAUNCH = 5,
    RUNTIME_TASK_TRACK = 802,
    RUNTIME_EXPAND_STREAM = 804,
    RUNTIME_TASK_TRACK_V2 = 808,
};

/* How every record begins. */
struct report_head {
    uint16_t magic, level;
    uint32_t type, tid, length;
    uint64_t stamp;
};

static uint64_t *open_devices; /* atomic */
WIPED_ON_FORK(open_devices)

static bool wakes_live_thread; /* atomic */

/*
 * An unaging record stays valid for each replay of a graph. While a graph is captured, the runtime
 * marks its task records as unaging, but the library that launches the tasks does not mark its API
 * calls and op records. Replays need those too, so they are matched to the thread's last such task.
 */
static bool is_unaging(enum rankscope_channel channel, uint32_t aging,
                       const struct report_head *head, const void *record)
{
    static __thread struct {
        uint32_t tid;
        uint64_t stamp, launch_begin, launch_end; /* launch_end: 0 until the launch returns */
    } task;
    bool has_track_type = head->type == RUNTIME_TASK_TRACK || head->type == RUNTIME_TASK_TRACK_V2;
    uint64_t end;

    if (has_track_type && head->level == LEVEL_RUNTIME && channel != RANKSCOPE_CHANNEL_API) {
        if (!aging)
            task = (typeof(task)){.tid = head->tid, .stamp = head->stamp};
        else if (!task.launch_end)
            task.launch_end = task.launch_begin = task.stamp;
    }
    if (!aging || !task.stamp || task.tid != head->tid)
        return !aging;
    if (channel == RANKSCOPE_CHANNEL_COMPACT && head->level == LEVEL_NODE)
        return !task.launch_end ||
               (head->stamp >= task.launch_begin && head->stamp <= task.launch_end);
    if (channel != RANKSCOPE_CHANNEL_API)
        return false;
    memcpy(&end, (const char *)record + sizeof(*head), sizeof(end));
    if (!head->stamp || head->stamp > task.stamp || end < task.stamp || end == UINT64_MAX)
        return false;
    if (head->level == LEVEL_NODE && head->type == NODE_LAUNCH) {
        task.launch_begin = head->stamp;
        task.launch_end = end;
    }
    return true;
}

static int32_t report(enum rankscope_channel channel, uint32_t aging, const void *record,
                      size_t size)
{
    struct report_head head;

    if (!record)
        return RANKSCOPE_REPORT_REFUSED;
    memcpy(&head, record, sizeof(head));
    if (head.magic != REPORT_MAGIC)
        return RANKSCOPE_REPORT_REFUSED;
    bool is_id_mode = size == RANKSCOPE_COMPACT_BYTES && head.level == LEVEL_RUNTIME &&
                      head.type == RUNTIME_EXPAND_STREAM;
    bool is_replayed = is_unaging(channel, aging, &head, record) || is_id_mode;
    if (is_replayed ? !agent_is_started() : !agent_is_recording())
        return RANKSCOPE_REPORT_OK;
    replay_log_start();
    host_clock_refresh();
    if (is_id_mode)
        replay_log_define(RANKSCOPE_CHANNEL_COMPACT_UNAGING, RUNTIME_EXPAND_STREAM,
                          ((const uint8_t *)record)[sizeof(head)], record, size);
    else if (is_replayed)
        replay_log_add_report(channel, record, size);
    else
        channel_put_report(channel, record, size);
    return RANKSCOPE_REPORT_OK;
}

int32_t rankscope_report_api(uint32_t aging, const void *record)
{
    return report(RANKSCOPE_CHANNEL_API, aging, record, RANKSCOPE_API_BYTES);
}

int32_t rankscope_report_event(uint32_t aging, const void *record)
    __attribute__((alias("rankscope_report_api")));

int32_t rankscope_report_compact(uint32_t aging, const void *record, uint32_t length)
{
    if (length != RANKSCOPE_COMPACT_BYTES)
        return RANKSCOPE_REPORT_REFUSED;
    return report(aging ? RANKSCOPE_CHANNEL_COMPACT : RANKSCOPE_CHANNEL_COMPACT_UNAGING, aging,
                  record, length);
}

int32_t rankscope_report_additional(uint32_t aging, const void *record, uint32_t length)
{
    uint8_t padded[RANKSCOPE_ADDITIONAL_BYTES] = {0};

    if (!record || length < sizeof(struct report_head) || length > MAX_ADDITIONAL_BYTES)
        return RANKSCOPE_REPORT_REFUSED;
    /* Ignore longer records, such as tensor shapes. The vendor also stores those separately. */
    if (length > sizeof(padded))
        return RANKSCOPE_REPORT_OK;
    memcpy(padded, record, length);
    return report(RANKSCOPE_CHANNEL_ADDITIONAL, aging, padded, sizeof(padded));
}

int32_t rankscope_report_device(void *state, uint32_t length)
{
    struct rankscope_device_state given;

    if (!state || length != sizeof(given))
        return RANKSCOPE_REPORT_REFUSED;
    memcpy(&given, state, sizeof(given));
    if (!open_devices || given.device_id >= RANKSCOPE_MAX_DEVICES)
        return RANKSCOPE_REPORT_REFUSED;
    uint64_t bit = UINT64_C(1) << given.device_id;
    if (given.is_open)
        __atomic_fetch_or(open_devices, bit, __ATOMIC_RELEASE);
    else
        __atomic_fetch_and(open_devices, ~bit, __ATOMIC_RELEASE);
    /* At a close, wait while the device's log is read: the runtime releases the driver next. */
    if (load_acquire(&wakes_live_thread))
        live_wake(!given.is_open);
    return RANKSCOPE_REPORT_OK;
}

uint64_t reporter_open_devices(void)
{
    return open_devices ? load_acquire(open_devices) : 0;
}

void reporter_watch_devices(void)
{
    store_release(&wakes_live_thread, true);
}

const struct rankscope_reporter_slot *rankscope_reporter_slots(void)
{
    /* The name slots come first, so that we see each name before a record that uses it. */
    static const struct rankscope_reporter_slot slots[] = {
        {SLOT_HASH, (void *)rankscope_report_hash},
        {SLOT_TYPE, (void *)rankscope_report_type},
        {SLOT_USES_COUNTER, (void *)rankscope_report_uses_counter},
        {SLOT_COMPACT, (void *)rankscope_report_compact},
        {SLOT_ADDITIONAL, (void *)rankscope_report_additional},
        {SLOT_API, (void *)rankscope_report_api},
        {SLOT_EVENT, (void *)rankscope_report_event},
        {SLOT_DEVICE, (void *)rankscope_report_device},
        {0, NULL},
    };

    return slots;
}
