/* Decodes Api, Event, compact and additional reports. */
#include "decoders/ascend/host_reports.h"

#include "decoders/ascend/formats.h"
#include "proto/util/bound.h"

#include <stdio.h>

#define HOST_MAGIC 0x5a5a
#define MAX_OPEN_EVENTS BOUND(4096, 4)
#define MAX_OPS BOUND((size_t)1 << 17, 8)
#define DEVICE_TYPE_DPU 1

enum {
    LEVEL_HCCL = 5500,
    LEVEL_NODE = 10000,
    LEVEL_MODEL = 15000,
    LEVEL_ACL = 20000,
    LEVEL_MARKER = 20500,
    MAX_LEVEL = 30000,
};

enum {
    MARKER_MSPROFTX = 0,
    NODE_BASIC_INFO = 0,
    NODE_LAUNCH = 5,
    NODE_HCCL_OP_INFO = 10,
    HCCL_SLAVE_STREAM = 0x10002,
    RUNTIME_TASK_TRACK = 802,
    RUNTIME_EXPAND_STREAM = 804,
    RUNTIME_TASK_TRACK_V2 = 808,
};

/* These are tracked on the host but never run as tasks of their own. */
enum {
    TASK_MAINTENANCE = 6,
    TASK_FLIP = 98,
};

/* Levels are round numbers, which makes two bytes of magic into nearly four. */
static bool is_report(const uint8_t *head)
{
    unsigned level = load16(head, 2);

    return load16(head, 0) == HOST_MAGIC && level && level <= MAX_LEVEL && level % 100 == 0;
}

static size_t api_size(const uint8_t *head, bool strict)
{
    return is_report(head) ? 40 : 0;
}

static size_t compact_size(const uint8_t *head, bool strict)
{
    return is_report(head) ? 64 : 0;
}

static uint64_t ticks_of(const uint8_t *record)
{
    return load64(record, 16);
}

static size_t additional_size(const uint8_t *head, bool strict)
{
    return is_report(head) ? 256 : 0;
}

static bool is_marker(const uint8_t *record)
{
    return load16(record, 2) == LEVEL_MARKER && load32(record, 4) == MARKER_MSPROFTX;
}

static uint64_t additional_ticks(const uint8_t *record)
{
    return is_marker(record) ? marker_ticks(record) : ticks_of(record);
}

const struct format api_format = {
    .name = "api",
    .usual_size = 40,
    .max_size = 40,
    .size_of = api_size,
    .ticks_of = ticks_of,
};

const struct format compact_format = {
    .name = "compact",
    .usual_size = 64,
    .max_size = 64,
    .size_of = compact_size,
    .ticks_of = ticks_of,
};

const struct format additional_format = {
    .name = "additional",
    .usual_size = 256,
    .max_size = 256,
    .size_of = additional_size,
    .ticks_of = additional_ticks,
};

struct open_event {
    struct entry entry;
    uint8_t record[40];
};

void host_init(struct host_reports *host, activity_sink sink, void *context)
{
    host->output = (struct output){sink, context};
    host->collectives.names = host->markers.names = &host->names;
    host->collectives.output = host->markers.output = &host->output;
    host->markers.clock = &host->clock;
    host->call.kind = RANKSCOPE_API;
    host->call.unix_time = true;
}

static void learn_type(struct host_reports *host, unsigned level, uint32_t type,
                       struct known_type *known)
{
    const char *name = names_by_type(&host->names, level, type);

    if (!name && level == LEVEL_RUNTIME)
        name = task_type_name(type);
    if (!name && level == LEVEL_NODE && type == NODE_LAUNCH)
        name = "launch";
    if (!name)
        snprintf(known->label, sizeof(known->label), "api %u_%u", level, type);
    known->name = name;
    known->is_kernel = name && (!strncmp(name, "KERNEL", strlen("KERNEL")) ||
                                !strcmp(name, "STARS_COMMON") || !strcmp(name, "FFTS_PLUS"));
}

const struct known_type *host_type(struct host_reports *host, unsigned level, uint32_t type)
{
    uint64_t key = (uint64_t)level << 32 | type;
    struct known_type *known = &host->types[(type + (type >> 16) * 37 + level) % KNOWN_TYPES];

    if (known->key != key || known->names_version != host->names_version) {
        known->key = key;
        known->names_version = host->names_version;
        learn_type(host, level, type, known);
    }
    return known;
}

static const char *layer_of(unsigned level)
{
    switch (level) {
    case LEVEL_ACL:
        return "acl";
    case LEVEL_MODEL:
        return "model";
    case LEVEL_NODE:
        return "node";
    case LEVEL_HCCL:
        return "hccl";
    case LEVEL_RUNTIME:
        return "runtime";
    default:
        return NULL;
    }
}

/* Keeps what the call says about the tasks that were submitted during it. */
static void keep_call(struct host_reports *host, unsigned level, uint32_t type, uint64_t item)
{
    const activity_t *call = &host->call;
    bool is_launch = level == LEVEL_NODE && type == NODE_LAUNCH;

    if (level == LEVEL_HCCL) {
        collectives_add_call(&host->collectives, call->tid, call->start_ns, call->end_ns,
                             type != HCCL_SLAVE_STREAM);
    } else if (is_launch || level == LEVEL_ACL) {
        struct call kept = {
            .begin_ns = call->start_ns,
            .end_ns = call->end_ns,
            .correlation_id = call->correlation_id,
            .op_hash = is_launch ? item : 0,
            .is_launch = is_launch,
        };

        kept.is_collective =
            is_launch && collectives_add_launch(&host->collectives, call->tid, &kept);
        launches_add_call(&host->launches, call->tid, &kept);
    }
}

static bool give_call(struct host_reports *host, const uint8_t *record, uint64_t begin,
                      uint64_t end)
{
    unsigned level = load16(record, 2);
    uint32_t type = load32(record, 4);
    uint64_t item = load64(record, 32);
    activity_t *call = &host->call;

    if (!begin)
        return true; /* it began before the profiler did */
    call->start_ns = clock_to_unix_ns(&host->clock, begin);
    call->end_ns = clock_to_unix_ns(&host->clock, end);
    if (!span_is_plausible(call->start_ns, call->end_ns))
        return false;
    call->name = level == LEVEL_HCCL ? names_by_hash(&host->names, item) : NULL;
    if (!call->name) {
        const struct known_type *known = host_type(host, level, type);

        call->name = known->name ? known->name : known->label;
    }
    call->op =
        level == LEVEL_NODE && type == NODE_LAUNCH ? names_by_hash(&host->names, item) : NULL;
    call->layer = layer_of(level);
    call->pid = host->clock.pid;
    call->tid = load32(record, 8);
    call->correlation_id++;
    keep_call(host, level, type, item);
    output_record(&host->output, call);
    return true;
}

/* Two Events that differ only in their time make one span. */
static bool take_event(struct host_reports *host, const uint8_t *record)
{
    const uint64_t key[] = {load64(record, 0), load64(record, 8), load64(record, 32)};
    struct open_event *open = table_find(&host->open_events, key, sizeof(key));
    bool full = table_count(&host->open_events) >= MAX_OPEN_EVENTS;

    if (open) {
        uint64_t first = ticks_of(open->record), second = ticks_of(record);

        table_remove(&host->open_events, open);
        return give_call(host, record, MIN(first, second), MAX(first, second));
    }
    if (full)
        table_remove(&host->open_events, table_oldest(&host->open_events));
    open = table_add(&host->open_events, key, sizeof(key), sizeof(*open));
    if (open)
        memcpy(open->record, record, sizeof(open->record));
    return open && !full;
}

static void take_track(struct host_reports *host, const uint8_t *record, bool v2, bool unaging)
{
    const struct task_key key = {
        .device_id = load16(record, 24) & 0xfff,
        .stream_id = v2 ? load32(record, 28) : load16(record, 26),
        .task_id = v2 ? load32(record, 32) : load16(record, 28),
    };
    const struct track track = {
        .stamp_ns = clock_to_unix_ns(&host->clock, ticks_of(record)),
        .kernel_hash = load64(record, 40),
        .tid = load32(record, 8),
        .type = load32(record, v2 ? 36 : 32),
        .unaging = unaging,
    };

    if (track.type == TASK_MAINTENANCE || load16(record, 24) >> 12 == DEVICE_TYPE_DPU)
        return;
    if (track.type == TASK_FLIP) {
        if (!unaging && !v2)
            launches_add_flip(&host->launches, &key, load16(record, 30), track.stamp_ns, false);
        return;
    }
    launches_add_track(&host->launches, &key, &track);
    task_streams_add(&host->task_streams, load32(record, v2 ? 32 : 28), &key, unaging);
}

static bool take_node_info(struct host_reports *host, const uint8_t *record, bool unaging)
{
    uint32_t type = load32(record, 4), tid = load32(record, 8);
    int64_t ns = clock_to_unix_ns(&host->clock, ticks_of(record));

    if (type != NODE_BASIC_INFO && type != NODE_HCCL_OP_INFO)
        return true;
    if (ns < 0)
        return false;
    if (type == NODE_BASIC_INFO) {
        const struct note note = {.ns = ns, .op = {load64(record, 24), load64(record, 36)}};

        notes_add(&host->ops[unaging], tid, &note, MAX_OPS);
    } else {
        const struct collective_info info = {
            .data_type = record[25],
            .algorithm_hash = load64(record, 26),
            .count = load64(record, 34),
            .group_hash = load64(record, 42),
        };

        collectives_add_info(&host->collectives, tid, ns, &info, unaging);
    }
    return true;
}

static bool take_compact(struct host_reports *host, const uint8_t *record, bool unaging)
{
    unsigned level = load16(record, 2);
    uint32_t type = load32(record, 4);

    if (level == LEVEL_NODE)
        return take_node_info(host, record, unaging);
    if (level == LEVEL_RUNTIME && type == RUNTIME_EXPAND_STREAM)
        host->expanded_ids = record[24] == 1;
    if (level == LEVEL_RUNTIME && (type == RUNTIME_TASK_TRACK || type == RUNTIME_TASK_TRACK_V2))
        take_track(host, record, type == RUNTIME_TASK_TRACK_V2, unaging);
    return true;
}

bool host_take(struct host_reports *host, uint32_t channel, const uint8_t *record)
{
    if (channel == RANKSCOPE_CHANNEL_ADDITIONAL)
        return !is_marker(record) || markers_take_report(&host->markers, record);
    if (channel != RANKSCOPE_CHANNEL_API)
        return take_compact(host, record, channel == RANKSCOPE_CHANNEL_COMPACT_UNAGING);
    if (load64(record, 24) == UINT64_MAX)
        return take_event(host, record);
    return give_call(host, record, ticks_of(record), load64(record, 24));
}

void host_finish(struct host_reports *host)
{
    uint64_t lost = 0;

    host->call.unfinished = true;
    TABLE_EACH(open_event, open, &host->open_events)
        lost += !give_call(host, open->record, ticks_of(open->record), ticks_of(open->record));
    host->call.unfinished = false;
    table_clear(&host->open_events);
    output_gap(&host->output, api_format.name, lost, host->clock.unix_ns, host->clock.unix_ns);
    collectives_finish(&host->collectives);
    markers_finish(&host->markers);
}

void host_free(struct host_reports *host)
{
    names_free(&host->names);
    launches_free(&host->launches);
    task_streams_free(&host->task_streams);
    notes_free(&host->ops[0]);
    notes_free(&host->ops[1]);
    collectives_free(&host->collectives);
    markers_free(&host->markers);
    table_clear(&host->open_events);
}
