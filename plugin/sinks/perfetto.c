/* Perfetto's protobuf trace: one sequence of track events, with interned text. */
#include "plugin/sinks/fields.h"
#include "plugin/sinks/timeline.h"
#include "proto/codec/wire.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <endian.h>
#include <inttypes.h>

/* Past this much interned text, the dictionaries are cleared. */
#define MAX_INTERNED_BYTES (4 * MIB)

/* Field numbers and enum values of Perfetto's messages. The prefix names the message or enum. */
enum {
    TRACE_PACKET = 1,

    PACKET_CLOCKS = 6,
    PACKET_TIME = 8,
    PACKET_SEQUENCE = 10,
    PACKET_EVENT = 11,
    PACKET_INTERNED = 12,
    PACKET_FLAGS = 13,
    PACKET_TRACK = 60,
    FLAG_CLEARS_STATE = 1,
    FLAG_NEEDS_STATE = 2,

    CLOCKS_CLOCK = 1,
    CLOCK_ID = 1,
    CLOCK_TIME = 2,
    CLOCK_ID_REAL = 1,
    CLOCK_ID_BOOT = 6,

    TRACK_ID = 1,
    TRACK_NAME = 2,
    TRACK_PARENT = 5,
    TRACK_ORDERING = 11,
    TRACK_SORT_INDEX = 12,
    ORDERING_EXPLICIT = 3,

    EVENT_CATEGORY = 3,
    EVENT_ARGUMENT = 4,
    EVENT_TYPE = 9,
    EVENT_NAME = 10,
    EVENT_TRACK = 11,
    EVENT_FLOW = 47,
    EVENT_ENDING_FLOW = 48,
    TYPE_BEGIN = 1,
    TYPE_END = 2,
    TYPE_INSTANT = 3,

    ARGUMENT_NAME = 1,
    ARGUMENT_BOOL = 2,
    ARGUMENT_NUMBER = 3,
    ARGUMENT_MEMBER = 11,
    ARGUMENT_ITEM = 12,
    ARGUMENT_TEXT = 17,

    INTERNED_ID = 1,
    INTERNED_TEXT = 2,
};

enum dictionary {
    CATEGORIES,
    NAMES,
    LABELS,
    VALUES,
    DICTIONARY_COUNT
};
static const uint32_t dictionary_fields[] = {
    [CATEGORIES] = 1, [NAMES] = 2, [LABELS] = 3, [VALUES] = 29};

struct interned {
    struct entry entry;
    uint64_t id;
};

/* A message that is being encoded. As with ferror(), one check for failure at the end is enough. */
struct message {
    struct buffer bytes;
    bool is_out_of_memory;
};

struct perfetto {
    FILE *out;
    struct message packet, new_strings;
    struct table dictionaries[DICTIONARY_COUNT];
    size_t interned_bytes;
};

static void put_raw(struct message *message, const void *data, size_t size)
{
    message->is_out_of_memory |= size && !buffer_append(&message->bytes, data, size);
}

static void put_head(struct message *message, uint32_t tag, uint64_t value)
{
    uint8_t head[2 * VARINT_MAX_BYTES];

    put_raw(message, head, (size_t)(varint_put(varint_put(head, tag), value) - head));
}

static void put_number(struct message *message, uint32_t field, uint64_t value)
{
    put_head(message, WIRE_TAG(field, WIRE_VARINT), value);
}

static void put_bytes(struct message *message, uint32_t field, const void *data, size_t size)
{
    put_head(message, WIRE_TAG(field, WIRE_BYTES), size);
    put_raw(message, data, size);
}

static void put_flow(struct message *message, uint32_t field, uint64_t id)
{
    uint8_t tag[VARINT_MAX_BYTES];

    put_raw(message, tag, (size_t)(varint_put(tag, WIRE_TAG(field, WIRE_FIXED64)) - tag));
    put_raw(message, &(uint64_t){htole64(id)}, sizeof(id));
}

/* Reserves one byte for the length, which end_nested() may widen. Returns the content's offset. */
static size_t begin_nested(struct message *message, uint32_t field)
{
    put_head(message, WIRE_TAG(field, WIRE_BYTES), 0);
    return message->bytes.size;
}

static void end_nested(struct message *message, size_t start)
{
    uint8_t length[VARINT_MAX_BYTES];
    size_t size = message->bytes.size - start;
    size_t more = (size_t)(varint_put(length, size) - length) - 1;

    put_raw(message, length, more);
    if (message->is_out_of_memory)
        return;
    uint8_t *content = (uint8_t *)message->bytes.data + start;
    if (more)
        memmove(content + more, content, size);
    memcpy(content - 1, length, more + 1);
}

static void put_interned(struct perfetto *perfetto, uint32_t field, enum dictionary dictionary,
                         const char *text)
{
    struct table *strings = &perfetto->dictionaries[dictionary];
    size_t size = strlen(text);
    struct interned *interned = table_get(strings, text, size, sizeof(*interned), SIZE_MAX);

    if (!interned) {
        perfetto->packet.is_out_of_memory = true;
        return;
    }
    if (!interned->id) {
        size_t start = begin_nested(&perfetto->new_strings, dictionary_fields[dictionary]);

        interned->id = table_count(strings);
        put_number(&perfetto->new_strings, INTERNED_ID, interned->id);
        put_bytes(&perfetto->new_strings, INTERNED_TEXT, text, size);
        end_nested(&perfetto->new_strings, start);
        perfetto->interned_bytes += sizeof(*interned) + size;
    }
    put_number(&perfetto->packet, field, interned->id);
}

static size_t begin_packet(struct perfetto *perfetto, uint32_t flags)
{
    perfetto->packet.bytes.size = 0;
    size_t start = begin_nested(&perfetto->packet, TRACE_PACKET);
    put_number(&perfetto->packet, PACKET_SEQUENCE, 1);
    if (flags)
        put_number(&perfetto->packet, PACKET_FLAGS, flags);
    return start;
}

static void end_packet(struct perfetto *perfetto, size_t start)
{
    struct message *packet = &perfetto->packet, *strings = &perfetto->new_strings;

    if (strings->bytes.size)
        put_bytes(packet, PACKET_INTERNED, strings->bytes.data, strings->bytes.size);
    strings->bytes.size = 0;
    packet->is_out_of_memory |= strings->is_out_of_memory;
    end_nested(packet, start);
    if (!packet->is_out_of_memory)
        fwrite_unlocked(packet->bytes.data, 1, packet->bytes.size, perfetto->out);
}

static void clear_interned(struct perfetto *perfetto)
{
    for (size_t i = 0; i < DICTIONARY_COUNT; i++)
        table_clear(&perfetto->dictionaries[i]);
    perfetto->interned_bytes = 0;
}

/* Events use Perfetto's default, the boot clock. Equating it with Unix time makes dates show. */
static void put_clocks(struct perfetto *perfetto, int64_t start_ns)
{
    static const uint32_t ids[] = {CLOCK_ID_BOOT, CLOCK_ID_REAL};
    struct message *packet = &perfetto->packet;
    size_t start = begin_packet(perfetto, FLAG_CLEARS_STATE);
    size_t clocks = begin_nested(packet, PACKET_CLOCKS);

    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        size_t clock = begin_nested(packet, CLOCKS_CLOCK);

        put_number(packet, CLOCK_ID, ids[i]);
        put_number(packet, CLOCK_TIME, (uint64_t)start_ns);
        end_nested(packet, clock);
    }
    end_nested(packet, clocks);
    end_packet(perfetto, start);
}

static uint64_t track_of_group(uint32_t group)
{
    return (uint64_t)group * 2 + 1;
}

/* A group's own track shows even when the group is collapsed, so the main lane goes there. */
static uint64_t track_of(const struct lane *lane)
{
    return lane->is_main ? track_of_group(lane->group) : (uint64_t)lane->number * 2;
}

/* With a NULL `lane`, the track is a group. The viewer draws lanes of one name as one track. */
static void put_track(struct perfetto *perfetto, uint64_t id, const char *name,
                      const struct lane *lane)
{
    struct message *packet = &perfetto->packet;
    size_t start = begin_packet(perfetto, 0), track = begin_nested(packet, PACKET_TRACK);

    put_number(packet, TRACK_ID, id);
    put_bytes(packet, TRACK_NAME, name, strlen(name));
    if (lane) {
        put_number(packet, TRACK_PARENT, track_of_group(lane->group));
        put_number(packet, TRACK_SORT_INDEX, lane->sort_index);
    } else {
        put_number(packet, TRACK_ORDERING, ORDERING_EXPLICIT);
    }
    end_nested(packet, track);
    end_packet(perfetto, start);
}

static void draw_group(void *perfetto, uint32_t group, const char *name)
{
    put_track(perfetto, track_of_group(group), name, NULL);
}

static void draw_lane(void *perfetto, const struct lane *lane, const char *name)
{
    if (!lane->is_main)
        put_track(perfetto, track_of(lane), name, lane);
}

static size_t begin_argument(struct perfetto *perfetto, uint32_t field, const char *label)
{
    size_t start = begin_nested(&perfetto->packet, field);

    put_interned(perfetto, ARGUMENT_NAME, LABELS, label);
    return start;
}

static void put_text_argument(struct perfetto *perfetto, uint32_t field, const char *label,
                              const char *text)
{
    size_t start = begin_argument(perfetto, field, label);

    put_interned(perfetto, ARGUMENT_TEXT, VALUES, text);
    end_nested(&perfetto->packet, start);
}

static void put_scalar_argument(struct perfetto *perfetto, uint32_t field, const char *label,
                                uint32_t type, uint64_t value)
{
    char digits[24];

    /* Perfetto's integers are signed, so a larger value is written as text. */
    if (value > INT64_MAX) {
        snprintf(digits, sizeof(digits), "%" PRIu64, value);
        put_text_argument(perfetto, field, label, digits);
        return;
    }
    size_t start = begin_argument(perfetto, field, label);
    put_number(&perfetto->packet, type, value);
    end_nested(&perfetto->packet, start);
}

static void put_holders(struct perfetto *perfetto, const char *label, const activity_t *activity)
{
    size_t start = begin_argument(perfetto, EVENT_ARGUMENT, label);

    for (uint32_t i = 0; i < activity->holder_count; i++) {
        const struct rankscope_holder *holder = &activity->holders[i];
        size_t item = begin_nested(&perfetto->packet, ARGUMENT_ITEM);

        put_scalar_argument(perfetto, ARGUMENT_MEMBER, "pid", ARGUMENT_NUMBER, holder->pid);
        put_text_argument(perfetto, ARGUMENT_MEMBER, "comm", holder->comm);
        put_scalar_argument(perfetto, ARGUMENT_MEMBER, "heldNs", ARGUMENT_NUMBER, holder->held_ns);
        end_nested(&perfetto->packet, item);
    }
    end_nested(&perfetto->packet, start);
}

static void put_ranks(struct perfetto *perfetto, const char *label, const activity_t *activity)
{
    size_t start = begin_argument(perfetto, EVENT_ARGUMENT, label);

    for (uint32_t i = 0; i < activity->rank_count; i++) {
        size_t item = begin_nested(&perfetto->packet, ARGUMENT_ITEM);

        put_number(&perfetto->packet, ARGUMENT_NUMBER, activity->ranks[i]);
        end_nested(&perfetto->packet, item);
    }
    end_nested(&perfetto->packet, start);
}

static void put_arguments(struct perfetto *perfetto, const struct slice *slice)
{
    const activity_t *activity = slice->activity;

    put_scalar_argument(perfetto, EVENT_ARGUMENT, "rank", ARGUMENT_NUMBER, slice->rank);
    FIELD_EACH(field, activity->kind) {
        const char *text = field_as_text(activity, field);

        if (field_is_left_out(activity, field))
            continue;
        if (text)
            put_text_argument(perfetto, EVENT_ARGUMENT, field->label, text);
        else if (field->type == FIELD_HOLDERS)
            put_holders(perfetto, field->label, activity);
        else if (field->type == FIELD_RANKS)
            put_ranks(perfetto, field->label, activity);
        else
            put_scalar_argument(perfetto, EVENT_ARGUMENT, field->label,
                                field->type == FIELD_BOOL ? ARGUMENT_BOOL : ARGUMENT_NUMBER,
                                field_number(activity, field));
    }
    if (activity->unfinished)
        put_scalar_argument(perfetto, EVENT_ARGUMENT, "unfinished", ARGUMENT_BOOL, true);
    if (slice->is_collapsed)
        put_scalar_argument(perfetto, EVENT_ARGUMENT, "durationNs", ARGUMENT_NUMBER,
                            (uint64_t)(activity->end_ns - activity->start_ns));
}

static void put_event(struct perfetto *perfetto, const struct slice *slice, uint32_t type)
{
    struct message *packet = &perfetto->packet;
    size_t start = begin_packet(perfetto, FLAG_NEEDS_STATE);

    put_number(packet, PACKET_TIME, (uint64_t)(type == TYPE_END ? slice->end_ns : slice->start_ns));
    size_t event = begin_nested(packet, PACKET_EVENT);
    put_number(packet, EVENT_TYPE, type);
    put_number(packet, EVENT_TRACK, track_of(&slice->lane));
    if (type != TYPE_END) {
        put_interned(perfetto, EVENT_NAME, NAMES, slice->title);
        put_interned(perfetto, EVENT_CATEGORY, CATEGORIES, slice->category);
        if (slice->arrow_out)
            put_flow(packet, EVENT_FLOW, slice->arrow_out);
        if (slice->arrow_in.arrow)
            put_flow(packet, EVENT_ENDING_FLOW, slice->arrow_in.arrow);
        if (slice->activity)
            put_arguments(perfetto, slice);
    }
    end_nested(packet, event);
    end_packet(perfetto, start);
}

/*
 * Writes the end right after the begin. The reader's sort by time is stable, so at equal times an
 * end comes before the next begin, and an outer begin before an inner one.
 */
static void draw_slice(void *context, const struct slice *slice)
{
    struct perfetto *perfetto = context;
    bool is_instant = slice->start_ns == slice->end_ns;

    if (perfetto->interned_bytes > MAX_INTERNED_BYTES) {
        clear_interned(perfetto);
        end_packet(perfetto, begin_packet(perfetto, FLAG_CLEARS_STATE));
    }
    put_event(perfetto, slice, is_instant ? TYPE_INSTANT : TYPE_BEGIN);
    if (!is_instant)
        put_event(perfetto, slice, TYPE_END);
}

static int close_perfetto(void *context)
{
    struct perfetto *perfetto = context;
    int result = perfetto->packet.is_out_of_memory ? -ENOMEM : 0;

    clear_interned(perfetto);
    buffer_free(&perfetto->packet.bytes);
    buffer_free(&perfetto->new_strings.bytes);
    free(perfetto);
    return result;
}

static int open_perfetto(const struct sink_setup *setup, void **sink)
{
    static const struct timeline_ops ops = {draw_group, draw_lane, draw_slice, close_perfetto};
    struct perfetto *perfetto = calloc(1, sizeof(*perfetto));

    if (!perfetto)
        return -ENOMEM;
    perfetto->out = setup->out;
    put_clocks(perfetto, setup->start_ns);
    return timeline_open(setup, &ops, perfetto, sink);
}

const struct sink_format perfetto_format = {
    .name = "perfetto",
    .extension = "pftrace",
    .hint = "for ui.perfetto.dev",
    .is_binary = true,
    .needs_order = true,
    .open = open_perfetto,
    .write = timeline_write,
    .note = timeline_note,
    .close = timeline_close,
};
