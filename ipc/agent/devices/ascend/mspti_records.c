/* Turns MSPTI's activity records into the agent's. */
#include "ipc/agent/devices/ascend/mspti_records.h"

#include "ipc/agent/devices/activity.h"
#include "ipc/agent/writer.h"
#include "proto/util/table.h"

#define MAX_OPEN_MARKERS 16384
#define MAX_COMMUNICATORS 4096
#define ACTIVITY_STRUCT __attribute__((packed, aligned(8)))

/* A marker on a stream has the same three flags, shifted left by FLAG_BITS. */
enum {
    FLAG_INSTANT = 1,
    FLAG_START = 2,
    FLAG_END = 4,
    FLAG_BITS = 3,
};

struct ACTIVITY_STRUCT marker_record {
    uint32_t kind, flag, is_device;
    int64_t time_ns;
    uint64_t id;
    uint32_t pid_or_device, tid_or_stream;
    const char *name, *domain;
};

struct ACTIVITY_STRUCT kernel_record {
    uint32_t kind;
    int64_t start_ns, end_ns;
    uint32_t device, stream;
    uint64_t correlation;
    const char *type, *name;
};

struct ACTIVITY_STRUCT api_record {
    uint32_t kind;
    int64_t start_ns, end_ns;
    uint32_t pid, tid;
    uint64_t correlation;
    const char *name;
};

struct ACTIVITY_STRUCT communication_record {
    uint32_t kind, data_type;
    uint64_t count;
    uint32_t device, stream;
    int64_t start_ns, end_ns;
    const char *algorithm, *name, *communicator;
    uint64_t correlation;
};

/* A marker that has begun. On a stream it has two sides, the host's and the device's. */
struct marker {
    struct entry entry;
    struct side {
        bool is_expected;
        int64_t start_ns; /* 0: not yet */
        uint32_t device, tid_or_stream;
    } sides[2];
    uint64_t id;
    char name[RING_NAME_BYTES], domain[RING_GROUP_BYTES];
};

struct counter {
    struct entry entry;
    uint64_t next;
};

static struct table markers, communicators;
static uint64_t used_devices; /* a bit for each device that has had a record */

static void put(struct rankscope_activity activity)
{
    if (activity.source_kind == RANKSCOPE_DEVICE || activity.kind == RANKSCOPE_KERNEL)
        if (activity.device_id < RANKSCOPE_MAX_DEVICES)
            used_devices |= UINT64_C(1) << activity.device_id;
    device_put_activity(&activity);
}

static void put_side(const struct marker *marker, bool is_device, int64_t end_ns, bool unfinished)
{
    const struct side *side = &marker->sides[is_device];

    put((struct rankscope_activity){
        .kind = RANKSCOPE_MARKER,
        .unfinished = unfinished,
        .start_ns = side->start_ns,
        .end_ns = MAX(end_ns, side->start_ns),
        .name = marker->name,
        .domain = marker->domain,
        .id = marker->id,
        .source_kind = is_device ? RANKSCOPE_DEVICE : RANKSCOPE_HOST,
        .tid = is_device ? 0 : side->tid_or_stream,
        .device_id = is_device ? side->device : 0,
        .stream_id = is_device ? side->tid_or_stream : 0,
    });
}

static struct marker *begin_marker(const struct marker_record *record)
{
    uint64_t id = record->id;

    if (table_count(&markers) >= MAX_OPEN_MARKERS) {
        table_remove(&markers, table_oldest(&markers));
        device_count_lost(1);
    }
    struct marker *marker = table_get(&markers, &id, sizeof(id), sizeof(*marker), SIZE_MAX);
    if (!marker) {
        device_count_lost(1);
        return NULL;
    }
    marker->id = id;
    marker->sides[RANKSCOPE_HOST].is_expected = true;
    marker->sides[RANKSCOPE_DEVICE].is_expected = record->flag >> FLAG_BITS;
    ring_put_text(marker->name, record->name, sizeof(marker->name));
    ring_put_text(marker->domain, record->domain, sizeof(marker->domain));
    return marker;
}

/* Only a marker's first host record has its texts. If we missed that record, skip the marker. */
static void take_marker(const struct marker_record *record)
{
    uint32_t flag = record->flag | record->flag >> FLAG_BITS;
    bool is_device = record->is_device, begins = flag & (FLAG_INSTANT | FLAG_START);
    uint64_t id = record->id;
    struct marker *marker =
        begins && !is_device ? begin_marker(record) : table_find(&markers, &id, sizeof(id));

    if (!marker)
        return;
    struct side *side = &marker->sides[is_device];
    if (begins)
        *side = (struct side){true, record->time_ns, record->pid_or_device, record->tid_or_stream};
    if (flag & FLAG_START)
        return;
    if (side->start_ns)
        put_side(marker, is_device, record->time_ns, false);
    else
        device_count_lost(1);
    *side = (struct side){0};
    if (!marker->sides[!is_device].is_expected)
        table_remove(&markers, marker);
}

static void take_communication(const struct communication_record *record)
{
    static const char *const types[] = {
        "INT8",   "INT16", "INT32", "FP16",   "FP32", "INT64", "UINT64",  "UINT8",   "UINT16",
        "UINT32", "FP64",  "BFP16", "INT128", NULL,   "HIF8",  "FP8E4M3", "FP8E5M2", "FP8E8M0",
    };
    const char *name = record->communicator ? record->communicator : "";
    struct counter *counter = table_get(&communicators, name, strnlen(name, RING_NAME_BYTES),
                                        sizeof(*counter), MAX_COMMUNICATORS);

    if (!counter) {
        device_count_lost(1);
        return;
    }
    put((struct rankscope_activity){
        .kind = RANKSCOPE_COMMUNICATION,
        .start_ns = record->start_ns,
        .end_ns = record->end_ns,
        .name = record->name,
        .device_id = record->device,
        .stream_id = record->stream,
        .count = record->count,
        .data_type = record->data_type < COUNT_OF(types) ? types[record->data_type] : NULL,
        .comm_name = name,
        .alg_type = record->algorithm,
        .correlation_id = record->correlation,
        .seq = counter->next++,
    });
}

static void take_kernel(const struct kernel_record *record)
{
    put((struct rankscope_activity){
        .kind = RANKSCOPE_KERNEL,
        .start_ns = record->start_ns,
        .end_ns = record->end_ns,
        .name = record->name,
        .type = record->type,
        .device_id = record->device,
        .stream_id = record->stream,
        .correlation_id = record->correlation,
    });
}

static void take_call(const struct api_record *record, const char *layer)
{
    put((struct rankscope_activity){
        .kind = RANKSCOPE_API,
        .start_ns = record->start_ns,
        .end_ns = record->end_ns,
        .name = record->name,
        .layer = layer,
        .tid = record->tid,
        .correlation_id = record->correlation,
    });
}

void mspti_take_record(const void *record, struct mspti_seen *seen)
{
    uint32_t kind = *(const uint32_t *)record;

    seen->has_kernels |= kind == KIND_KERNEL || kind == KIND_COMMUNICATION;
    seen->launches += kind == KIND_NODE_API || kind == KIND_API;
    if (kind == KIND_MARKER)
        take_marker(record);
    else if (kind == KIND_KERNEL)
        take_kernel(record);
    else if (kind == KIND_COMMUNICATION)
        take_communication(record);
    else if (kind == KIND_ACL_API)
        take_call(record, "acl");
    else if (kind == KIND_NODE_API || kind == KIND_API)
        take_call(record, "node");
    else if (kind == KIND_RUNTIME_API)
        take_call(record, "runtime");
    seen->devices |= used_devices;
}

void mspti_end_records(void)
{
    TABLE_EACH(marker, marker, &markers)
        for (size_t side = 0; side < COUNT_OF(marker->sides); side++)
            if (marker->sides[side].start_ns)
                put_side(marker, side, clock_ns(CLOCK_REALTIME), true);
    table_clear(&markers);
    table_clear(&communicators);
}
