/* Parses the host's reports by level (software layer) and type. decoder.h defines the terms. */
#include "decoders/ascend/host_reports.h"

#include <stdio.h>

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

/* Task types that have a track on the host, but never run as tasks on the device. */
enum {
    TASK_MAINTENANCE = 6,
    TASK_FLIP = 98,
};

/* A valid level is a multiple of 100. Checking that strengthens the two-byte magic number. */
size_t host_report_size(const struct format *format, const uint8_t *head, bool strict)
{
    unsigned level = load16(head, 2);

    if (load16(head, 0) != HOST_REPORT_MAGIC)
        return 0;
    return level && level <= MAX_LEVEL && level % 100 == 0 ? format->usual_size : 0;
}

uint64_t host_report_ticks(const uint8_t *record)
{
    return load64(record, 16);
}

static bool is_marker(const uint8_t *record)
{
    return load16(record, 2) == LEVEL_MARKER && load32(record, 4) == MARKER_MSPROFTX;
}

uint64_t additional_report_ticks(const uint8_t *record)
{
    return is_marker(record) ? marker_ticks(record) : host_report_ticks(record);
}

struct open_event {
    struct entry entry;
    uint8_t record[40];
};

void host_reports_init(struct host_reports *host, const struct rankscope_clock *clock,
                       struct output output)
{
    host->output = output;
    host->clock = clock;
    host->collectives =
        (struct collectives){.dictionary = &host->dictionary, .output = &host->output};
    host->markers =
        (struct markers){.dictionary = &host->dictionary, .clock = clock, .output = &host->output};
    host->call.kind = RANKSCOPE_API;
}

const struct cached_type *host_reports_type(struct host_reports *host, unsigned level,
                                            uint32_t type)
{
    uint64_t key = (uint64_t)level << 32 | type;
    struct cached_type *cached =
        &host->types[(type + (type >> 16) * 37 + level) % TYPE_CACHE_SLOTS];

    if (cached->key == key && cached->dictionary_version == host->dictionary.version)
        return cached;
    const char *name = dictionary_by_type(&host->dictionary, level, type);
    if (!name && level == LEVEL_RUNTIME)
        name = task_type_name(type);
    if (!name && level == LEVEL_NODE && type == NODE_LAUNCH)
        name = "launch";
    if (!name)
        snprintf(cached->label, sizeof(cached->label), "api %u_%u", level, type);
    cached->key = key;
    cached->dictionary_version = host->dictionary.version;
    cached->name = name;
    cached->is_kernel = name && (!strncmp(name, "KERNEL", strlen("KERNEL")) ||
                                 !strcmp(name, "STARS_COMMON") || !strcmp(name, "FFTS_PLUS"));
    return cached;
}

/* Layer names, indexed by level / 100. host_report_size() accepts no level outside the table. */
static const char *const layers[MAX_LEVEL / 100 + 1] = {
    [LEVEL_ACL / 100] = "acl",   [LEVEL_MODEL / 100] = "model",     [LEVEL_NODE / 100] = "node",
    [LEVEL_HCCL / 100] = "hccl", [LEVEL_RUNTIME / 100] = "runtime",
};

/* Stores what the call says about the tasks that were submitted during it. */
static void store_call(struct host_reports *host, bool is_launch, uint64_t item)
{
    const activity_t *call = &host->call;
    struct call stored = {
        .begin_ns = call->start_ns,
        .end_ns = call->end_ns,
        .correlation_id = call->correlation_id,
        .op_hash = is_launch ? item : 0,
        .is_launch = is_launch,
    };

    if (is_launch)
        stored.is_collective = collectives_add_launch(&host->collectives, call->tid, &stored);
    call_history_add(&host->tracks.calls, call->tid, &stored);
}

static int emit_call(struct host_reports *host, const uint8_t *record, uint64_t begin, uint64_t end)
{
    unsigned level = load16(record, 2);
    uint32_t type = load32(record, 4);
    uint64_t item = load64(record, 32);
    bool is_launch = level == LEVEL_NODE && type == NODE_LAUNCH;
    activity_t *call = &host->call;

    if (!begin)
        return 0; /* the call began before profiling did */
    call->start_ns = clock_to_unix_ns(host->clock, begin);
    call->end_ns = clock_to_unix_ns(host->clock, end);
    if (!span_is_plausible(call->start_ns, call->end_ns))
        return -EBADMSG;
    call->name = level == LEVEL_HCCL ? dictionary_by_hash(&host->dictionary, item) : NULL;
    if (!call->name) {
        const struct cached_type *cached = host_reports_type(host, level, type);

        call->name = cached->name ? cached->name : cached->label;
    }
    call->op = is_launch ? dictionary_by_hash(&host->dictionary, item) : NULL;
    call->layer = layers[level / 100];
    call->pid = host->clock->pid;
    call->tid = load32(record, 8);
    call->correlation_id++;
    if (level == LEVEL_HCCL)
        collectives_add_call(&host->collectives, call->tid, call->start_ns, call->end_ns,
                             type != HCCL_SLAVE_STREAM);
    else if (is_launch || level == LEVEL_ACL)
        store_call(host, is_launch, item);
    output_record(&host->output, call);
    return 0;
}

/* An Event report is one end of a call. Two that differ only in their time make one API span. */
static int add_event(struct host_reports *host, const uint8_t *record)
{
    const uint64_t key[] = {load64(record, 0), load64(record, 8), load64(record, 32)};
    struct open_event *open = table_find(&host->open_events, key, sizeof(key));
    bool full = table_count(&host->open_events) >= MAX_OPEN_EVENTS;

    if (open) {
        uint64_t first = host_report_ticks(open->record), second = host_report_ticks(record);

        table_remove(&host->open_events, open);
        return emit_call(host, record, MIN(first, second), MAX(first, second));
    }
    if (full)
        table_remove(&host->open_events, table_oldest(&host->open_events));
    open = table_add(&host->open_events, key, sizeof(key), sizeof(*open));
    if (!open)
        return -ENOMEM;
    memcpy(open->record, record, sizeof(open->record));
    return full ? -ENOSPC : 0;
}

static void add_track(struct host_reports *host, const uint8_t *record, bool v2, bool unaging)
{
    const struct task_key key = {
        .device_id = load16(record, 24) & 0xfff,
        .stream_id = v2 ? load32(record, 28) : load16(record, 26),
        .task_id = v2 ? load32(record, 32) : load16(record, 28),
    };
    const struct track track = {
        .stamp_ns = clock_to_unix_ns(host->clock, host_report_ticks(record)),
        .kernel_hash = load64(record, 40),
        .tid = load32(record, 8),
        .type = load32(record, v2 ? 36 : 32),
        .unaging = unaging,
    };

    if (track.type == TASK_MAINTENANCE || load16(record, 24) >> 12 == DEVICE_TYPE_DPU)
        return;
    if (track.type == TASK_FLIP) {
        if (!unaging && !v2)
            track_matcher_add_flip(&host->tracks, &key, load16(record, 30), track.stamp_ns, false);
        return;
    }
    track_matcher_add_track(&host->tracks, &key, load32(record, v2 ? 32 : 28), &track);
}

static int add_node_info(struct host_reports *host, const uint8_t *record, bool unaging)
{
    uint32_t type = load32(record, 4), tid = load32(record, 8);
    int64_t ns = clock_to_unix_ns(host->clock, host_report_ticks(record));

    if (type != NODE_BASIC_INFO && type != NODE_HCCL_OP_INFO)
        return 0;
    if (ns < 0)
        return -EBADMSG;
    if (type == NODE_BASIC_INFO) {
        const struct report report = {.ns = ns, .op = {load64(record, 24), load64(record, 36)}};

        report_index_add(&host->ops[unaging], tid, &report, MAX_OPS);
    } else {
        const struct collective_info info = {
            .data_type = record[25],
            .algorithm_hash = load64(record, 26),
            .count = load64(record, 34),
            .group_hash = load64(record, 42),
        };

        collectives_add_info(&host->collectives, tid, ns, &info, unaging);
    }
    return 0;
}

static int add_compact(struct host_reports *host, const uint8_t *record, bool unaging)
{
    unsigned level = load16(record, 2);
    uint32_t type = load32(record, 4);

    if (level == LEVEL_NODE)
        return add_node_info(host, record, unaging);
    if (level == LEVEL_RUNTIME && type == RUNTIME_EXPAND_STREAM)
        host->expanded_ids = record[24] == 1;
    if (level == LEVEL_RUNTIME && (type == RUNTIME_TASK_TRACK || type == RUNTIME_TASK_TRACK_V2))
        add_track(host, record, type == RUNTIME_TASK_TRACK_V2, unaging);
    return 0;
}

int host_reports_add(struct host_reports *host, uint32_t channel, const uint8_t *record)
{
    if (channel == RANKSCOPE_CHANNEL_ADDITIONAL)
        return is_marker(record) ? markers_add_report(&host->markers, record) : 0;
    if (channel != RANKSCOPE_CHANNEL_API)
        return add_compact(host, record, channel == RANKSCOPE_CHANNEL_COMPACT_UNAGING);
    if (load64(record, 24) == UINT64_MAX)
        return add_event(host, record);
    return emit_call(host, record, host_report_ticks(record), load64(record, 24));
}

void host_reports_finish(struct host_reports *host)
{
    uint64_t lost = 0;

    host->call.unfinished = true;
    TABLE_EACH(open_event, open, &host->open_events) {
        uint64_t ticks = host_report_ticks(open->record);

        lost += emit_call(host, open->record, ticks, ticks) < 0;
    }
    host->call.unfinished = false;
    table_clear(&host->open_events);
    output_gap(&host->output, "api", lost, host->clock->unix_ns, host->clock->unix_ns);
    collectives_finish(&host->collectives);
    markers_finish(&host->markers);
}

void host_reports_free(struct host_reports *host)
{
    dictionary_free(&host->dictionary);
    track_matcher_free(&host->tracks);
    report_index_free(&host->ops[0]);
    report_index_free(&host->ops[1]);
    collectives_free(&host->collectives);
    markers_free(&host->markers);
    table_clear(&host->open_events);
}
