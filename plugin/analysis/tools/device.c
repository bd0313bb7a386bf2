/* The tool `device`: busy and idle time, and the communication that computation does not hide. */
#include "plugin/analysis/stream_span.h"
#include "plugin/analysis/tool_output.h"
#include "plugin/analysis/tool_table.h"
#include "proto/util/table.h"

#define MAX_DEVICES 1024
/* A source of kernel records is taken to be on for so long after its last. */
#define KERNELS_GO_ON_NS SECOND_NS
/* The key of the first device on which a rank has work. */
#define OWN_DEVICE UINT32_MAX

enum work {
    WORK_COMPUTE,
    WORK_COMMUNICATION,
    WORK_OTHER,
    WORK_WAIT, /* a stream that waits for another keeps nothing busy */
    WORK_COUNT,
};

/* This is also the tool's snapshot. Work on several streams at once counts once. */
struct times {
    uint64_t window_ns, busy_ns, compute_ns, communication_ns, exposed_ns;
};

struct device {
    struct entry entry;
    uint32_t id;
    bool is_real; /* it has a device record; a host thread's collective does not prove a device */
    int64_t now_ns, until_ns[WORK_COUNT];
    int64_t kernel_ns, lead_ns; /* the latest kernel's start; the host's lead after the last span */
    struct times times;
};

static enum work work_of(const activity_t *activity)
{
    if (activity->kind == RANKSCOPE_KERNEL)
        return WORK_COMPUTE;
    /* Ascend's decoder makes a Kernel of each FFTS_PLUS task, unless a collective launched it. */
    if (activity->kind == RANKSCOPE_COMMUNICATION || !strcmp(activity->type, "FFTS_PLUS"))
        return WORK_COMMUNICATION;
    return strstr(activity->type, "_WAIT") ? WORK_WAIT : WORK_OTHER;
}

static int64_t busy_until(const struct device *device)
{
    const int64_t *until_ns = device->until_ns;

    return MAX(MAX(until_ns[WORK_COMPUTE], until_ns[WORK_COMMUNICATION]), until_ns[WORK_OTHER]);
}

/* How much of the time from the device's now_ns to `to_ns` lies before `until_ns`. */
static uint64_t time_before(const struct device *device, int64_t to_ns, int64_t until_ns)
{
    return (uint64_t)MAX(MIN(to_ns, until_ns) - device->now_ns, 0);
}

/* Records come in order of start, so each type of work is unbroken from now_ns to its until_ns. */
static void advance(struct device *device, int64_t to_ns)
{
    uint64_t compute_ns = time_before(device, to_ns, device->until_ns[WORK_COMPUTE]);
    uint64_t communication_ns = time_before(device, to_ns, device->until_ns[WORK_COMMUNICATION]);
    struct times *times = &device->times;

    times->window_ns += time_before(device, to_ns, INT64_MAX);
    times->busy_ns += time_before(device, to_ns, busy_until(device));
    times->compute_ns += compute_ns;
    times->communication_ns += communication_ns;
    times->exposed_ns += communication_ns - MIN(communication_ns, compute_ns);
    device->now_ns = MAX(device->now_ns, to_ns);
}

/* A host collective that names no device has the id 0, and counts for the rank's own device. */
static uint32_t key_of(const struct table *devices, const activity_t *activity)
{
    const struct device *own = table_find(devices, &(uint32_t){OWN_DEVICE}, sizeof(uint32_t));
    uint32_t id = activity->device_id;

    if (table_find(devices, &id, sizeof(id)))
        return id;
    if (own && own->is_real)
        return own->id == id || (activity->tid && !id) ? OWN_DEVICE : id;
    return activity->tid && id ? id : OWN_DEVICE;
}

/* Kernel records, where there are any, are more exact than a span of work. */
static void add_stream_span(struct device *device, const activity_t *span)
{
    bool is_wait = stream_span_is(span, STREAM_WAIT);
    int64_t *until_ns = &device->until_ns[is_wait ? WORK_COMMUNICATION : WORK_COMPUTE];
    int64_t start_lead_ns = device->lead_ns;

    device->lead_ns = span->end_ns - stream_span_queued_at_ns(span);
    if (stream_span_is(span, STREAM_UNWATCHED)) {
        device->now_ns = MAX(device->now_ns, span->end_ns);
        return;
    }
    if (!is_wait && device->kernel_ns > span->start_ns - KERNELS_GO_ON_NS)
        return;
    if (!is_wait && !stream_span_seems_busy(span, start_lead_ns))
        advance(device, stream_span_queued_at_ns(span));
    *until_ns = MAX(*until_ns, span->end_ns);
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    bool is_span = activity_is_stream_span(activity);

    /* A timed collective's end is only that of the wait for it, which has a span. */
    if (is_span ? activity->unfinished
                : activity->kind == RANKSCOPE_MARKER || activity_is_timed_collective(activity))
        return 0;
    struct table *devices = shard->state;
    uint32_t key = key_of(devices, activity);
    struct device *device = table_find(devices, &key, sizeof(key));

    if (!device && table_count(devices) >= MAX_DEVICES)
        return fail(&shard->error, -E2BIG, "it has over %d devices; check its device ids",
                    MAX_DEVICES);
    if (!device) {
        device = table_add(devices, &key, sizeof(key), sizeof(*device));
        if (!device)
            return -ENOMEM;
        device->now_ns = activity->start_ns;
    }
    advance(device, activity->start_ns);
    if (is_span) {
        add_stream_span(device, activity);
    } else {
        int64_t *until_ns = &device->until_ns[work_of(activity)];

        *until_ns = MAX(*until_ns, activity->end_ns);
    }
    if (activity->kind == RANKSCOPE_KERNEL)
        device->kernel_ns = activity->start_ns;
    if (!activity->tid) {
        device->id = activity->device_id;
        device->is_real = true;
    }
    return 0;
}

static void add_times(void *total, const void *snapshot)
{
    counters_add(total, snapshot, sizeof(struct times));
}

/* Stops at the end of the known work, since a pause counts as idle only if more work follows. */
static void advance_within_work(struct device *device, int64_t to_ns)
{
    advance(device, MIN(to_ns, MAX(busy_until(device), device->until_ns[WORK_WAIT])));
}

static int snapshot(struct rankscope_shard *shard, int64_t end_ns, void *times)
{
    TABLE_EACH(device, device, shard->state) {
        advance_within_work(device, end_ns);
        if (device->is_real)
            add_times(times, &device->times);
    }
    return 0;
}

static void print_json(FILE *out, const struct times *times)
{
    json_number_member(out, "windowNs", times->window_ns);
    json_number_member(out, "busyNs", times->busy_ns);
    json_number_member(out, "idleNs", times->window_ns - times->busy_ns);
    json_number_member(out, "computeNs", times->compute_ns);
    json_number_member(out, "communicationNs", times->communication_ns);
    json_number_member(out, "exposedNs", times->exposed_ns);
    json_raw(out, "}\n");
}

#define COLUMNS " %9s %7s %7s %8s %14s %8s"
#define HEADINGS "WINDOW", "BUSY", "IDLE", "COMPUTE", "COMMUNICATION", "EXPOSED"

static void print_cells(FILE *out, const struct times *times)
{
    uint64_t window_ns = times->window_ns;

    fprintf(out, COLUMNS, text_of_time(window_ns).text,
            text_of_share(times->busy_ns, window_ns).text,
            text_of_share(window_ns - times->busy_ns, window_ns).text,
            text_of_share(times->compute_ns, window_ns).text,
            text_of_share(times->communication_ns, window_ns).text,
            text_of_share(times->exposed_ns, window_ns).text);
}

static int shard_merge(struct rankscope_shard *shard)
{
    size_t *rows = shard->analysis->state;
    FILE *out = shard->out;

    TABLE_EACH(device, device, shard->state) {
        if (!device->is_real)
            continue;
        advance_within_work(device, INT64_MAX);
        if (shard->analysis->json) {
            tool_json_begin(out, "device", shard);
            json_number_member(out, "deviceId", device->id);
            print_json(out, &device->times);
        } else {
            if (!*rows)
                fprintf(out, "%6s" COLUMNS "  %s\n", "DEVICE", HEADINGS, "TRAINER");
            fprintf(out, "%6u", device->id);
            print_cells(out, &device->times);
            fprintf(out, "  %s\n", shard->label);
        }
        ++*rows;
    }
    return 0;
}

static void shard_free(struct rankscope_shard *shard)
{
    table_clear(shard->state);
}

static int interval(struct rankscope_analysis *analysis, const struct rankscope_interval *interval,
                    FILE *out)
{
    const struct times *now = interval->total, *before = interval->before;
    const struct times change = {
        now->window_ns - before->window_ns,   now->busy_ns - before->busy_ns,
        now->compute_ns - before->compute_ns, now->communication_ns - before->communication_ns,
        now->exposed_ns - before->exposed_ns,
    };

    if (!*(size_t *)analysis->state)
        return 0;
    if (analysis->json) {
        tool_json_begin_interval(out, "device", interval);
        print_json(out, &change);
        return 0;
    }
    if (!interval->index)
        fprintf(out, "\n" CLOCK_COLUMN COLUMNS "\n", CLOCK_HEADING, HEADINGS);
    fprintf(out, CLOCK_COLUMN, text_of_interval(interval).text);
    print_cells(out, &change);
    fputc('\n', out);
    return 0;
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    if (!*(size_t *)analysis->state)
        analysis->note(analysis, "the trace has no device records");
    return 0;
}

const struct rankscope_tool device_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "device",
    .kinds = KIND_BIT(RANKSCOPE_KERNEL) | KIND_BIT(RANKSCOPE_DEVICE_TASK) |
             KIND_BIT(RANKSCOPE_COMMUNICATION) | KIND_BIT(RANKSCOPE_MARKER),
    .state_size = sizeof(size_t),
    .shard_state_size = sizeof(struct table),
    .snapshot_size = sizeof(struct times),
    .record = record,
    .snapshot = snapshot,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
    .snapshot_merge = add_times,
    .interval = interval,
    .end = end,
};
