/* Works out a capture's clock anchors from info.json, start_info and the two start logs. */
#include "decoders/ascend/clock.h"
#include "plugin/import/ascend/private.h"

static uint64_t json_frequency_hz(json_object *object, const char *pointer)
{
    json_object *text = json_object_new_string(capture_json_text(object, pointer));
    double megahertz = json_object_get_double(text);

    json_object_put(text);
    return megahertz > 0 && megahertz < 1e6 ? (uint64_t)(megahertz * 1e6 + 0.5) : 0;
}

static uint64_t default_frequency_hz(const struct capture *capture)
{
    static const uint32_t by_chip[] = {
        [0] = 19200000,  [1] = 100000000,   [2] = 38400000,    [3] = 38400000,
        [4] = 38400000,  [5] = 50000000,    [7] = 48000000,    [8] = 48000000,
        [11] = 48000000, [15] = 1000000000, [16] = 1000000000,
    };
    size_t chip = (size_t)capture->chip;

    if (chip < COUNT_OF(by_chip) && by_chip[chip])
        return by_chip[chip];
    /* The chip is unknown, so assume the commonest chip that writes this kind of task log. */
    chip = 0;
    BUFFER_EACH(const struct capture_file, file, &capture->files) {
        if (file->channel == RANKSCOPE_CHANNEL_STARS_V6)
            chip = 15;
        else if (file->channel == RANKSCOPE_CHANNEL_STARS)
            chip = 5;
        else if (file->channel <= RANKSCOPE_CHANNEL_HWTS_VECTOR)
            chip = 1;
    }
    return by_chip[chip];
}

/* A simultaneous reading of CLOCK_MONOTONIC_RAW and the host's counter, with its `cntvct_diff`. */
struct host_start {
    uint64_t raw_ns, ticks, diff_ticks;
};

static bool find_host_start(const struct capture_file *file, struct host_start *start)
{
    char path[PATH_MAX];

    capture_text_path(file, "host_start.log", path);
    *start = (struct host_start){0};
    capture_log_number(path, "cntvct_diff", &start->diff_ticks);
    if (!capture_log_number(path, "clock_monotonic_raw", &start->raw_ns))
        return false;
    return capture_log_number(path, "cntvct", &start->ticks) || capture_file_is_device(file);
}

/* Falls back on the capture's other folders, as each device's also records the host's counter. */
static bool find_any_host_start(const struct capture *capture, const struct capture_file *file,
                                struct host_start *start)
{
    if (find_host_start(file, start))
        return true;
    BUFFER_EACH(const struct capture_file, other, &capture->files)
        if (find_host_start(other, start) && start->ticks)
            return true;
    return false;
}

static int fail_unreadable(error_text *error, const char *name)
{
    return fail(error, -ENOENT, "its %s is missing or unreadable", name);
}

static int read_anchor(const struct capture *capture, const struct capture_file *file,
                       uint64_t host_hz, struct rankscope_clock *clock, error_text *error)
{
    json_object *info = capture_json(capture, file, "start_info");
    uint64_t wall_us, raw_ns;
    bool found = capture_json_number(info, "/collectionTimeBegin", INT64_MAX, &wall_us) &&
                 capture_json_number(info, "/clockMonotonicRaw", INT64_MAX, &raw_ns);
    struct host_start start;
    char path[PATH_MAX];

    json_object_put(info);
    if (!found)
        return fail_unreadable(error, "start_info");
    if (capture_file_is_device(file)) {
        if (!find_host_start(file, &start))
            return fail_unreadable(error, "host_start.log");
        capture_text_path(file, "dev_start.log", path);
        if (!capture_log_number(path, "cntvct", &start.ticks))
            return fail_unreadable(error, "dev_start.log");
    } else if (!host_hz) {
        /* With no counter, the host's stamps are CLOCK_MONOTONIC_RAW. */
        start = (struct host_start){.raw_ns = raw_ns, .ticks = raw_ns};
    } else if (!find_any_host_start(capture, file, &start)) {
        return fail_unreadable(error, "host_start.log");
    }
    __int128 unix_ns = (__int128)wall_us * US_NS - raw_ns + start.raw_ns;
    unix_ns += (__int128)clock_ticks_to_ns(start.diff_ticks, host_hz ? host_hz : SECOND_NS);
    if (unix_ns < 0 || unix_ns > MAX_TIME_NS)
        return fail_unreadable(error, "start_info");
    clock->ticks = start.ticks;
    clock->unix_ns = (int64_t)unix_ns;
    return 0;
}

int capture_clock_read(const struct capture *capture, const struct capture_file *file,
                       struct rankscope_clock *clock, error_text *error)
{
    json_object *info = capture_json(capture, file, "info.json");
    uint64_t host_hz = json_frequency_hz(info, "/CPU/0/Frequency");
    bool is_known = info || capture_file_is_device(file);

    *clock = (struct rankscope_clock){.size = sizeof(*clock), .device_id = file->device_id};
    if (capture_file_is_device(file)) {
        clock->frequency_hz = json_frequency_hz(info, "/DeviceInfo/0/hwts_frequency");
        if (!clock->frequency_hz)
            clock->frequency_hz = default_frequency_hz(capture);
    } else {
        clock->frequency_hz = host_hz ? host_hz : SECOND_NS;
        clock->pid = capture->pid;
    }
    json_object_put(info);
    if (!is_known)
        return fail_unreadable(error, "info.json");
    return read_anchor(capture, file, host_hz, clock, error);
}
