/*
 * Builds Marker records from the host's marker reports and the device's keypoints (see decoder.h).
 * msproftx and mstx are the vendor's two marker APIs, and a "mark" is an instant. mstx splits a
 * long text into segments, one to a report. A marker on a stream also gives a keypoint for a mark,
 * or two for a range. The reports and keypoints of a marker share its id, and arrive in any order.
 */
#include "decoders/ascend/markers.h"

#define SEGMENT_BYTES 155              /* the most text that one report carries */
#define SLOT_BYTES (SEGMENT_BYTES + 1) /* a segment and its NUL */
#define MAX_SEGMENTS 32
#define MAX_KEPT_BYTES BOUND(16 * MIB, 2 * KIB)

enum {
    KIND_MSPROFTX,
    KIND_MSTX,
};

enum {
    MARK,
    PUSH_POP,
    START_END,
    MARK_ON_STREAM,
};

/* MSPTI, the vendor's profiling library, puts one of these in a keypoint's model id field. */
enum {
    FLAG_INSTANT = 8,
    FLAG_START = 16,
    FLAG_END = 32,
};

/* The state of one marker id. It is kept after emitting, as a graph may replay the keypoints. */
struct marker {
    struct entry entry;
    uint64_t id;

    struct host_marker {
        int64_t start_ns, end_ns;
        uint64_t domain_hash;
        uint32_t pid, tid;
        bool is_range;
    } host;
    struct buffer text; /* a slot for each segment; once joined, the whole text */
    uint32_t segments;  /* bit N is set if segment N has arrived */
    uint64_t tick;      /* markers->tick when the latest segment arrived */
    bool is_joined;

    struct keypoint {
        int64_t ns;
        uint32_t device_id, stream_id;
        bool is_set, starts_range;
    } point; /* held until its range ends, or the host's report shows that it is a mark */
};

/* A user's domain "step" is renamed, so that its markers are not taken for training steps. */
static const char *domain_of(const struct markers *markers, uint64_t hash)
{
    const char *domain = dictionary_by_hash(markers->dictionary, hash);

    if (!domain)
        return "default";
    return strcmp(domain, DOMAIN_STEP) ? domain : "user." DOMAIN_STEP;
}

static void emit_host_marker(const struct markers *markers, const struct host_marker *host,
                             uint64_t id, const char *name)
{
    activity_t activity = {
        .kind = RANKSCOPE_MARKER,
        .start_ns = host->start_ns,
        .end_ns = host->end_ns,
        .name = name,
        .domain = domain_of(markers, host->domain_hash),
        .id = id,
        .pid = host->pid,
        .tid = host->tid,
    };

    output_record(markers->output, &activity);
}

static void emit_device_marker(const struct markers *markers, struct marker *marker,
                               int64_t other_ns, bool unfinished)
{
    activity_t activity = {
        .kind = RANKSCOPE_MARKER,
        .source_kind = RANKSCOPE_DEVICE,
        .unfinished = unfinished,
        .start_ns = MIN(marker->point.ns, other_ns),
        .end_ns = MAX(marker->point.ns, other_ns),
        .name = marker->is_joined && marker->text.size ? marker->text.data : "marker",
        .domain = domain_of(markers, marker->host.domain_hash),
        .id = marker->id,
        .device_id = marker->point.device_id,
        .stream_id = marker->point.stream_id,
    };

    marker->point.is_set = false;
    if (span_is_plausible(activity.start_ns, activity.end_ns))
        output_record(markers->output, &activity);
    else
        output_gap(markers->output, "markers", 1, activity.start_ns, activity.start_ns);
}

/* Emits the held keypoint, if any, by itself: as an instant, or as an unfinished range. */
static void emit_lone_keypoint(const struct markers *markers, struct marker *marker)
{
    if (marker->point.is_set)
        emit_device_marker(markers, marker, marker->point.ns,
                           marker->point.starts_range || marker->host.is_range);
}

static bool is_partial(const struct marker *marker)
{
    return marker->segments && !marker->is_joined;
}

/* Joins the segments and emits the host's marker. Missing segments are reported as a Gap. */
static void join_text(struct markers *markers, struct marker *marker)
{
    size_t count = marker->text.size / SLOT_BYTES, length = 0;
    char *text = marker->text.data;

    for (size_t i = 0; i < count; i++) {
        const char *segment = text + i * SLOT_BYTES;
        size_t size = strlen(segment);

        memmove(text + length, segment, size + 1);
        length += size;
    }
    marker->is_joined = true;
    markers->partial_count--;
    output_gap(markers->output, "markers", count - (size_t)__builtin_popcount(marker->segments),
               marker->host.end_ns, marker->host.end_ns);
    emit_host_marker(markers, &marker->host, marker->id, text);
    if (!marker->host.is_range && !marker->point.starts_range)
        emit_lone_keypoint(markers, marker);
}

static void remove_marker(struct markers *markers, struct marker *marker)
{
    markers->bytes -= sizeof(*marker) + marker->text.size;
    buffer_free(&marker->text);
    table_remove(&markers->by_id, marker);
}

static void emit_held(struct markers *markers, struct marker *marker)
{
    if (is_partial(marker))
        join_text(markers, marker);
    emit_lone_keypoint(markers, marker);
}

static struct marker *get_marker(struct markers *markers, uint64_t id)
{
    while (markers->bytes > MAX_KEPT_BYTES) {
        emit_held(markers, table_oldest(&markers->by_id));
        remove_marker(markers, table_oldest(&markers->by_id));
    }
    struct marker *marker = table_find(&markers->by_id, &id, sizeof(id));
    if (marker)
        return marker;
    marker = table_add(&markers->by_id, &id, sizeof(id), sizeof(*marker));
    if (marker) {
        marker->id = id;
        markers->bytes += sizeof(*marker);
    }
    return marker;
}

/* Only a short segment shows that a text is complete. Other texts wait for markers_tick(). */
static int add_segment(struct markers *markers, struct marker *marker, unsigned index,
                       const char *segment)
{
    size_t size = (size_t)(index + 1) * SLOT_BYTES;

    if (size > marker->text.size) {
        size_t more = size - marker->text.size;
        void *added = buffer_grow(&marker->text, more);

        if (!added)
            return -ENOMEM;
        memset(added, 0, more);
        markers->bytes += more;
    }
    char *text = marker->text.data;
    memcpy(text + size - SLOT_BYTES, segment, SEGMENT_BYTES);
    markers->partial_count += !marker->segments;
    marker->segments |= 1U << index;
    marker->tick = markers->tick;
    if ((size_t)__builtin_popcount(marker->segments) == marker->text.size / SLOT_BYTES &&
        strlen(text + marker->text.size - SLOT_BYTES) < SEGMENT_BYTES)
        join_text(markers, marker);
    return 0;
}

static int add_mstx_report(struct markers *markers, const struct host_marker *host, uint64_t id,
                           unsigned index, const char *segment)
{
    if (index >= MAX_SEGMENTS)
        return -EBADMSG;
    struct marker *marker = get_marker(markers, id);
    if (!marker)
        return -ENOMEM;
    bool is_same = marker->host.start_ns == host->start_ns && !(marker->segments & 1U << index);
    if (marker->is_joined && is_same)
        return -EBADMSG; /* this segment came after the marker was emitted */
    if (marker->segments && !is_same) {
        if (is_partial(marker))
            join_text(markers, marker);
        markers->bytes -= marker->text.size;
        buffer_free(&marker->text);
        marker->segments = 0;
        marker->is_joined = false;
    }
    marker->host = *host;
    return add_segment(markers, marker, index, segment);
}

static bool is_range(const uint8_t *record)
{
    return load32(record, 48) == PUSH_POP || load32(record, 48) == START_END;
}

uint64_t marker_ticks(const uint8_t *record)
{
    return load64(record, is_range(record) ? 72 : 64);
}

int markers_add_report(struct markers *markers, const uint8_t *record)
{
    unsigned kind = load16(record, 24), event = load32(record, 48);
    const struct host_marker host = {
        .start_ns = clock_to_unix_ns(markers->clock, load64(record, 64)),
        .end_ns = clock_to_unix_ns(markers->clock, marker_ticks(record)),
        .domain_hash = load64(record, 88),
        .pid = markers->clock->pid ? markers->clock->pid : load32(record, 36),
        .tid = load32(record, 40),
        .is_range = is_range(record),
    };
    char segment[SLOT_BYTES] = "";

    if (kind > KIND_MSTX || event > MARK_ON_STREAM ||
        !span_is_plausible(host.start_ns, host.end_ns))
        return -EBADMSG;
    memcpy(segment, record + 100, SEGMENT_BYTES);
    if (kind == KIND_MSPROFTX) {
        emit_host_marker(markers, &host, load64(record, 80), segment);
        return 0;
    }
    /* The runtime never splits the text of a MARK_ON_STREAM, and leaves its segment index unset. */
    return add_mstx_report(markers, &host, load64(record, 80),
                           event == MARK_ON_STREAM ? 0 : load16(record, 26), segment);
}

/* Before CANN 9.1, ranges also use TAG_MARK, and only the host's report tells them from marks. */
void markers_add_keypoint(struct markers *markers, const struct device_span *point)
{
    struct marker *marker = get_marker(markers, point->key.keypoint.index_id);
    uint64_t flag = point->key.keypoint.model_id;
    bool has_range_tag = point->key.task_id == TAG_RANGE;
    bool in_range = has_range_tag || flag == FLAG_START || flag == FLAG_END;

    if (!marker) {
        output_gap(markers->output, "markers", 1, point->start_ns, point->end_ns);
        return;
    }
    markers->has_range_tags |= has_range_tag;
    bool tagged_instant = flag == FLAG_INSTANT || markers->has_range_tags;
    bool is_instant = !in_range && (marker->segments ? !marker->host.is_range : tagged_instant);
    if (marker->point.is_set && !is_instant && flag != FLAG_START) {
        emit_device_marker(markers, marker, point->start_ns, false);
        return;
    }
    emit_lone_keypoint(markers, marker);
    if (flag == FLAG_END) {
        output_gap(markers->output, "markers", 1, point->start_ns, point->end_ns);
        return;
    }
    marker->point =
        (struct keypoint){point->start_ns, point->key.device_id, point->stream_id, true, in_range};
    if (is_instant && !is_partial(marker))
        emit_lone_keypoint(markers, marker);
}

void markers_tick(struct markers *markers)
{
    if (markers->partial_count)
        TABLE_EACH(marker, marker, &markers->by_id)
            if (is_partial(marker) && marker->tick != markers->tick)
                join_text(markers, marker);
    markers->tick++;
}

void markers_finish(struct markers *markers)
{
    TABLE_EACH(marker, marker, &markers->by_id)
        emit_held(markers, marker);
}

void markers_free(struct markers *markers)
{
    TABLE_EACH(marker, marker, &markers->by_id)
        remove_marker(markers, marker);
}
