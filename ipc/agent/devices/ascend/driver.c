/*
 * Reads the driver's profile channels of the devices that this process has open. It reads on a
 * timer, because prof_channel_poll() waits in whole seconds and also takes the events of other
 * profilers' channels. docs/ascend.md defines the terms, and clock.c explains anchors.
 */
#include "ipc/agent/devices/ascend/private.h"

#include <stdlib.h>

#define READ_PERIOD_NS (20 * MS_NS)
#define FLUSH_PERIOD_NS (500 * MS_NS)
#define ANCHOR_PERIOD_NS (2 * SECOND_NS)
#define MAX_SLEW_NS MS_NS
#define READ_BYTES (2 * MIB)
#define PIECE_BYTES (512 * KIB)
#define MAX_READS 256
#define FLUSH_WAITS 20
#define MAX_FAILED_READS 50
/* A failed flush is retried at each read. Give up before an unflushed task looks like a hang. */
#define MAX_FAILED_FLUSHES 10
#define SAMPLE_PERIOD 20

enum {
    RESULT_TIMEOUT = -2,
    RESULT_STARTED = -3,
    RESULT_STOPPED = -4,
    RESULT_NO_DATA = -6,
    RESULT_UNSUPPORTED = -7,
    RESULT_BUSY = -8,
    RESULT_OTHER_PROCESS = -10, /* -10 to -13: the channel is in use, and the code says where */
    RESULT_OTHER_SIDE_OF_CONTAINER = -13,
    RESULT_NO_SUCH_FEATURE = 0xfffe,
};

enum {
    INFO_VERSION = 1,
    INFO_COUNTER = 13,
    INFO_COUNTER_KHZ = 25,
};

enum {
    DRIVER_TS_TRACK = 44,
    DRIVER_HWTS = 45,
    DRIVER_HWTS_VECTOR = 48,
    DRIVER_STARS = 50,
};

struct channel_list {
    uint32_t chip, count;
    struct {
        char name[32];
        uint32_t type, id;
    } channels[160];
};

struct start_options {
    uint32_t type, period, real_time;
    void *config;
    uint32_t config_size;
};

static struct {
    int (*prof_drv_get_channels)(unsigned device, struct channel_list *list);
    int (*prof_drv_start)(unsigned device, unsigned channel, struct start_options *options);
    int (*prof_channel_read)(unsigned device, unsigned channel, char *buffer, unsigned size);
    int (*halProfDataFlush)(unsigned device, unsigned channel, unsigned *pending);
    int (*prof_stop)(unsigned device, unsigned channel);
    int (*halGetDeviceInfo)(uint32_t device, int32_t module, int32_t item, int64_t *value);
} hal;

/* A channel: the driver's id for it, the decoders' id, and its configuration. */
struct channel_spec {
    unsigned id;
    enum rankscope_channel channel;
    uint32_t period, word_count, words[11];
};

#define MAX_CHANNELS 3
#define HWTS(id, channel) id, channel, 0, 1, .words[0] = 0
#define STARS(channel, period) DRIVER_STARS, channel, period, 11, .words[0] = 1, .words[6] = 1
#define TS_TRACK(channel, period, timeline)                                                        \
    DRIVER_TS_TRACK, channel, period, 9, .words = {SAMPLE_PERIOD, [4] = (timeline), [6] = 1}

/* The first channel is the task log, and is required. The others are read if they exist. */
static const struct channel_spec timeline_specs[MAX_CHANNELS] = {
    {TS_TRACK(RANKSCOPE_CHANNEL_TS_TRACK, SAMPLE_PERIOD, 1)},
};
static const struct channel_spec hwts_specs[MAX_CHANNELS] = {
    {HWTS(DRIVER_HWTS, RANKSCOPE_CHANNEL_HWTS)},
    {HWTS(DRIVER_HWTS_VECTOR, RANKSCOPE_CHANNEL_HWTS_VECTOR)},
    {TS_TRACK(RANKSCOPE_CHANNEL_TS_TRACK, SAMPLE_PERIOD, 0)},
};
static const struct channel_spec stars_specs[MAX_CHANNELS] = {
    {STARS(RANKSCOPE_CHANNEL_STARS, SAMPLE_PERIOD)},
    {TS_TRACK(RANKSCOPE_CHANNEL_TS_TRACK, SAMPLE_PERIOD, 0)},
};
static const struct channel_spec v6_specs[MAX_CHANNELS] = {
    {STARS(RANKSCOPE_CHANNEL_STARS_V6, 0)},
    {TS_TRACK(RANKSCOPE_CHANNEL_TS_TRACK_V6, 0, 0)},
};

/* Indexed by the chip number in the driver's INFO_VERSION. */
static const struct chip {
    const struct channel_spec *specs;
    int64_t khz; /* the counter's frequency, if the driver does not give it */
} chips[] = {
    [0] = {timeline_specs, 19200}, [1] = {hwts_specs, 100000},  [2] = {hwts_specs, 38400},
    [4] = {hwts_specs, 38400},     [5] = {stars_specs, 50000},  [7] = {stars_specs, 48000},
    [8] = {stars_specs, 48000},    [11] = {stars_specs, 48000}, [15] = {v6_specs, 1000000},
    [16] = {v6_specs, 1000000},
};

static struct device {
    bool is_started, is_reported;
    struct rankscope_clock clock, first; /* the last anchor; the baseline for measuring the rate */
    int64_t flush_ns, anchor_ns;         /* when the next flush and the next anchor are due */
    size_t channel_count;
    struct channel {
        const struct channel_spec *spec;
        unsigned failed_reads, failed_flushes;
        int error;
    } channels[MAX_CHANNELS];
} devices[RANKSCOPE_MAX_DEVICES];

static char *buffer;

static uint32_t id_of(const struct device *device)
{
    return (uint32_t)(device - devices);
}

static int get_info(const struct device *device, int32_t item, int64_t *value)
{
    return LIVE_CALL(hal, halGetDeviceInfo, id_of(device), 0, item, value) ? -EIO : 0;
}

/* Keeps the quickest of five readings, since the thread may be preempted between two clocks. */
static int read_counter(const struct device *device, struct rankscope_clock *reading)
{
    int64_t best_ns = INT64_MAX, ticks;

    for (int attempt = 0; attempt < 5; attempt++) {
        int64_t before_ns = clock_ns(CLOCK_REALTIME);

        if (get_info(device, INFO_COUNTER, &ticks))
            continue;
        int64_t took_ns = llabs(clock_ns(CLOCK_REALTIME) - before_ns);
        if (took_ns < best_ns) {
            best_ns = took_ns;
            reading->ticks = (uint64_t)ticks;
            reading->unix_ns = before_ns + took_ns / 2;
        }
    }
    return best_ns == INT64_MAX ? -EIO : 0;
}

/*
 * A jump would change the length of a running task, so the clock is slewed through its rate. It is
 * stepped only for a large error, as after the wall clock was set.
 */
static void refresh_anchor(struct device *device)
{
    struct rankscope_clock *clock = &device->clock, now = *clock;

    if (read_counter(device, &now))
        return;
    int64_t ahead_ns =
        clock->unix_ns - now.unix_ns +
        (int64_t)((__int128)(int64_t)(now.ticks - clock->ticks) * SECOND_NS / clock->frequency_hz);
    int64_t passed_ns = now.unix_ns - device->first.unix_ns;
    __int128 hz = passed_ns > 0
                      ? (__int128)(int64_t)(now.ticks - device->first.ticks) * SECOND_NS / passed_ns
                      : 0;
    if (hz > 0 && llabs(ahead_ns) < MAX_SLEW_NS) {
        now.unix_ns += ahead_ns;
        now.frequency_hz = (uint64_t)(hz + hz * ahead_ns / (2 * ANCHOR_PERIOD_NS));
    } else {
        device->first = now;
    }
    *clock = now;
    rankscope_device_clock(clock);
}

/* Reads until the channel is empty or fails. Returns how many bytes it gave. */
static size_t read_channel(const struct device *device, struct channel *channel)
{
    size_t total = 0;

    for (int i = 0; i < MAX_READS; i++) {
        int size =
            LIVE_CALL(hal, prof_channel_read, id_of(device), channel->spec->id, buffer, READ_BYTES);

        if (!size || size == RESULT_TIMEOUT || size == RESULT_NO_DATA) {
            channel->failed_reads = 0;
            break;
        }
        if (size < 0 || (size_t)size > READ_BYTES) {
            channel->error = size;
            channel->failed_reads += size == RESULT_STOPPED ? MAX_FAILED_READS : 1;
            break;
        }
        channel->failed_reads = 0;
        for (size_t at = 0; at < (size_t)size; at += PIECE_BYTES) {
            live_wait_for_room();
            rankscope_device_buffer(channel->spec->channel, id_of(device), buffer + at,
                                    MIN((size_t)size - at, PIECE_BYTES));
        }
        total += (size_t)size;
    }
    return total;
}

/* Returns the driver's own result code, for a message. */
static int flush_channel(const struct device *device, struct channel *channel)
{
    unsigned pending = 0;
    int result = LIVE_CALL(hal, halProfDataFlush, id_of(device), channel->spec->id, &pending);
    size_t got = read_channel(device, channel);

    channel->failed_flushes = result ? channel->failed_flushes + 1 : 0;
    if (result)
        pending = 0;
    for (int waits = 0; waits < FLUSH_WAITS && (got < pending || channel->failed_reads);) {
        size_t more = read_channel(device, channel);

        got += more;
        if (more)
            continue;
        waits++;
        nanosleep(&(struct timespec){.tv_nsec = MS_NS}, NULL);
    }
    return result;
}

/* Fails if flushing does not work, since an idle device would then seem stuck in its last task. */
static int flush_task_log(struct device *device, struct live_status *status)
{
    struct channel *log = device->channels;
    int result = flush_channel(device, log);

    if (result == RESULT_UNSUPPORTED || result == RESULT_NO_SUCH_FEATURE ||
        log->failed_flushes >= MAX_FAILED_FLUSHES)
        return live_fail(status, LIVE_FAILED,
                         "the driver cannot flush channel %u of device %u (%d)", log->spec->id,
                         id_of(device), result);
    return 0;
}

static void stop_device(struct device *device)
{
    if (!device->is_started)
        return;
    /* Even for a closed device, or the runtime keeps reporting and logs that nobody listens. */
    if (device->is_reported)
        runtime_stop(id_of(device));
    for (size_t i = 0; i < device->channel_count; i++) {
        struct channel *channel = &device->channels[i];

        flush_channel(device, channel);
        /* Another profiler that has stopped this channel may now be using it, so leave it. */
        if (!channel->failed_reads || channel->error != RESULT_STOPPED)
            LIVE_CALL(hal, prof_stop, id_of(device), channel->spec->id);
        rankscope_device_buffer(channel->spec->channel, id_of(device), NULL, 0);
    }
    *device = (struct device){0};
}

static bool is_listed(const struct channel_list *list, unsigned id)
{
    for (size_t i = 0; i < MIN(list->count, COUNT_OF(list->channels)); i++)
        if (list->channels[i].id == id)
            return true;
    return false;
}

static int open_channels(struct device *device, const struct channel_spec *specs,
                         struct live_status *status)
{
    struct channel_list list = {0};
    int result = LIVE_CALL(hal, prof_drv_get_channels, id_of(device), &list);

    if (result || !is_listed(&list, specs->id))
        return live_fail(status, LIVE_FAILED, "the driver lists no channel %u for device %u (%d)",
                         specs->id, id_of(device), result);
    for (size_t i = 0; i < MAX_CHANNELS && specs[i].id; i++) {
        struct channel_spec spec = specs[i];
        struct start_options options = {.period = spec.period,
                                        .real_time = 1,
                                        .config = spec.words,
                                        .config_size = spec.word_count * sizeof(uint32_t)};

        if (!is_listed(&list, spec.id))
            continue;
        result = LIVE_CALL(hal, prof_drv_start, id_of(device), spec.id, &options);
        if (result == RESULT_STARTED || result == RESULT_BUSY ||
            (result <= RESULT_OTHER_PROCESS && result >= RESULT_OTHER_SIDE_OF_CONTAINER))
            return live_fail(status, LIVE_BUSY, "another profiler has channel %u of device %u",
                             spec.id, id_of(device));
        if (result)
            return live_fail(status, LIVE_FAILED,
                             "prof_drv_start() gave %d for channel %u of device %u", result,
                             spec.id, id_of(device));
        device->channels[device->channel_count++] = (struct channel){.spec = &specs[i]};
    }
    return 0;
}

/* Opens the channels first, so that the runtime is left untouched if another profiler has them. */
static int start_device(struct device *device, struct live_status *status)
{
    int64_t version, khz;

    device->is_started = true;
    device->clock = (struct rankscope_clock){.size = sizeof(device->clock), id_of(device)};
    if (get_info(device, INFO_VERSION, &version) || read_counter(device, &device->clock))
        return live_fail(status, LIVE_FAILED, "the driver gives no chip or clock for device %u",
                         id_of(device));
    size_t chip = (uint64_t)version >> 8 & 0xff;
    if (chip >= COUNT_OF(chips) || !chips[chip].specs)
        return live_fail(status, LIVE_FAILED,
                         "device %u is chip %zu, whose logs are unknown here; try the source mspti",
                         id_of(device), chip);
    if (get_info(device, INFO_COUNTER_KHZ, &khz) || khz < 1000 || khz > INT32_MAX)
        khz = chips[chip].khz;
    device->clock.frequency_hz = (uint64_t)khz * 1000;
    device->first = device->clock;
    device->anchor_ns = monotonic_ns() + ANCHOR_PERIOD_NS;
    rankscope_device_clock(&device->clock);
    if (open_channels(device, chips[chip].specs, status) || flush_task_log(device, status))
        return -ENODEV;
    int result = runtime_start(id_of(device), status);
    device->is_reported = !result;
    return result;
}

static int read_device(struct device *device, bool must_flush, struct live_status *status)
{
    int64_t now_ns = monotonic_ns();
    bool flushes = must_flush || now_ns >= device->flush_ns;

    for (size_t i = 0; i < device->channel_count; i++) {
        struct channel *channel = &device->channels[i];

        if (!flushes)
            read_channel(device, channel);
        else if (i)
            flush_channel(device, channel);
        else if (flush_task_log(device, status))
            return -ENODEV;
        if (channel->failed_reads >= MAX_FAILED_READS)
            return live_fail(status, LIVE_FAILED,
                             "prof_channel_read() keeps giving %d for channel %u of device %u",
                             channel->error, channel->spec->id, id_of(device));
    }
    if (flushes)
        device->flush_ns = now_ns + (device->channels->failed_flushes ? 0 : FLUSH_PERIOD_NS);
    /* Renew the anchor only after a flush, so that no older bytes follow it in the ring. */
    if (flushes && now_ns >= device->anchor_ns) {
        refresh_anchor(device);
        device->anchor_ns = now_ns + ANCHOR_PERIOD_NS;
    }
    return 0;
}

static int run(struct live_status *status, enum live_flush flush)
{
    uint64_t open = reporter_open_devices();

    status->devices |= open;
    for (struct device *device = devices; device < devices + COUNT_OF(devices); device++) {
        if (!(open >> id_of(device) & 1)) {
            stop_device(device);
            continue;
        }
        int result = device->is_started ? read_device(device, flush != FLUSH_ROUTINE, status)
                                        : start_device(device, status);
        if (result)
            return result;
        status->state = LIVE_ON;
    }
    return 0;
}

static int start(struct live_status *status)
{
    static const struct live_symbol symbols[] = {
        {LIVE_SYMBOL(hal, prof_drv_get_channels)},
        {LIVE_SYMBOL(hal, prof_drv_start)},
        {LIVE_SYMBOL(hal, prof_channel_read)},
        {LIVE_SYMBOL(hal, halProfDataFlush)},
        {LIVE_SYMBOL(hal, prof_stop)},
        {LIVE_SYMBOL(hal, halGetDeviceInfo)},
        {NULL, NULL},
    };
    void *library = live_find_library(DRIVER_LIBRARY);

    if (live_find_library(MSPTI_LIBRARY))
        return live_fail(status, LIVE_BUSY,
                         "it has loaded " MSPTI_LIBRARY ", which holds the runtime's slots; ask "
                         "for the source mspti");
    if (!library)
        return live_fail(status, LIVE_ABSENT,
                         "it has not loaded the Ascend driver (" DRIVER_LIBRARY ")");
    buffer = malloc(READ_BYTES);
    if (!buffer)
        return live_fail(status, LIVE_FAILED, "out of memory");
    if (live_bind(library, DRIVER_LIBRARY, symbols, status) || runtime_watch_devices(status))
        return -ENODEV;
    live_fail(status, LIVE_WAITING, "it has opened no device");
    return run(status, FLUSH_ROUTINE);
}

static void stop(void)
{
    for (struct device *device = devices; device < devices + COUNT_OF(devices); device++)
        stop_device(device);
    runtime_release();
    free(buffer);
    buffer = NULL;
}

const struct live_ops ascend_driver_source = {start, run, stop, READ_PERIOD_NS};
