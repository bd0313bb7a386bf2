/* Decodes untrusted Chunk messages. Fast paths fall back on get_field() or a get_any_*(). */
#include "proto/codec/binding.h"
#include "proto/codec/chunk.h"
#include "proto/codec/wire.h"
#include "trace.pb-c.h"

#include <endian.h>
#include <string.h>

/* Zeros after a chunk's bytes, so that a field can be read before its end is checked. */
#define PADDING_BYTES 8
#define NEVER_INLINE __attribute__((noinline))

static int64_t checked_time(int64_t ns)
{
    return ns < 0 || ns > MAX_TIME_NS ? 0 : ns;
}

/* Unpacks the fields of a chunk other than its records and strings. */
static int unpack_rest(struct chunk *chunk, struct arena *arena, const void *data, size_t size)
{
    Rankscope__V1__Chunk *message =
        arena_unpack(arena, &rankscope__v1__chunk__descriptor, data, size);
    const Rankscope__V1__Trainer *trainer = message ? message->trainer : NULL;

    if (!trainer)
        return -EBADMSG;
    chunk->start_ns = message->anchor ? message->anchor->unix_ns : 0;
    chunk->trainer = (struct rankscope_trainer){
        .host = arena_text(arena, trainer->host),
        .job = arena_text(arena, trainer->job),
        .attempt = trainer->attempt,
        .rank = trainer->rank,
        .uid = trainer->uid,
        .pid = trainer->pid,
        .local_rank = trainer->local_rank,
        .world_size = trainer->world_size,
        .scheduler_since_ns = checked_time(trainer->scheduler_since_unix_ns),
        .memory_since_ns = checked_time(trainer->memory_since_unix_ns),
        .container = trainer->container,
    };
    return checked_time(chunk->start_ns) == chunk->start_ns ? 0 : -EBADMSG;
}

static bool is_bytes(const struct wire_field *field, unsigned number)
{
    return field->number == number && field->type == WIRE_BYTES;
}

/* As wire_get(), but quicker for a short record. */
static ALWAYS_INLINE const uint8_t *get_part(const uint8_t *at, const uint8_t *end,
                                             struct wire_field *field)
{
    if (end - at <= 0x80 || *at != WIRE_TAG(CHUNK_ACTIVITIES, WIRE_BYTES) || at[1] >= 0x80)
        return wire_get(at, end, field);
    *field = (struct wire_field){CHUNK_ACTIVITIES, at[1], WIRE_BYTES};
    return at + 2 + at[1];
}

/* Ends a string with a NUL over the next field's tag. Non-ASCII text is copied, to repair it. */
static char *terminate_string(struct arena *arena, uint8_t *text, size_t size)
{
    uint8_t bits = 0;

    text[size] = '\0';
    for (size_t i = 0; i < size; i++)
        bits |= text[i];
    return bits < 0x80 ? (char *)text : arena_text(arena, (char *)text);
}

int chunk_unpack(struct chunk *chunk, struct arena *arena, const void *data, size_t size)
{
    const uint8_t *at = data, *end = at + size;
    size_t count = 0, string_count = 0, rest_size = 0, max_ranks = 0;
    struct wire_field field;

    for (const uint8_t *next; at < end; at = next) {
        next = get_part(at, end, &field);
        if (!next)
            return -EBADMSG;
        if (is_bytes(&field, CHUNK_ACTIVITIES)) {
            count++;
            max_ranks = MAX(max_ranks, field.value); /* a rank takes at least a byte */
        } else if (is_bytes(&field, CHUNK_STRINGS)) {
            string_count++;
        } else {
            rest_size += (size_t)(next - at);
        }
    }
    if (count > CHUNK_MAX_RECORDS)
        return -EBADMSG;
    max_ranks = MIN(max_ranks, MAX_GROUP_RANKS);
    size_t index_size = string_count * sizeof(char *) + count * sizeof(struct record_place) +
                        max_ranks * sizeof(uint32_t);
    char **strings = arena_alloc(arena, index_size + size + PADDING_BYTES + rest_size);
    if (!strings)
        return -EBADMSG;
    struct record_place *places = (struct record_place *)(strings + string_count);
    uint32_t *ranks = (uint32_t *)(places + count);
    uint8_t *bytes = (uint8_t *)(ranks + max_ranks);
    uint8_t *rest = (uint8_t *)memset(mempcpy(bytes, data, size), 0, PADDING_BYTES) + PADDING_BYTES;
    *chunk = (struct chunk){.strings = strings,
                            .string_count = string_count,
                            .count = count,
                            .bytes = bytes,
                            .places = places,
                            .bindings = bindings_get(),
                            .ranks = ranks,
                            .max_ranks = max_ranks};
    for (at = data; at < end;) {
        const uint8_t *next = get_part(at, end, &field);
        size_t offset = (size_t)(next - (const uint8_t *)data) - field.value;

        if (is_bytes(&field, CHUNK_ACTIVITIES))
            *places++ = (struct record_place){(uint32_t)offset, (uint32_t)field.value};
        else if (is_bytes(&field, CHUNK_STRINGS))
            *strings++ = terminate_string(arena, bytes + offset, field.value);
        else
            rest = mempcpy(rest, at, (size_t)(next - at));
        at = next;
    }
    return unpack_rest(chunk, arena, rest - rest_size, rest_size);
}

size_t chunk_head_size(const void *data, size_t size)
{
    const uint8_t *at = data, *end = at + size;
    struct wire_field field;

    /* Writers put fields in order of number, so the trainer and the anchor come first. */
    for (unsigned number = 1; number <= 2; number++) {
        at = wire_get(at, end, &field);
        if (!at || !is_bytes(&field, number))
            return 0;
    }
    return (size_t)(at - (const uint8_t *)data);
}

/* Decodes a varint, branch-free for two to four bytes. Returns past `end` if it is damaged. */
static ALWAYS_INLINE const uint8_t *get_number(const uint8_t *at, const uint8_t *end,
                                               uint64_t *value)
{
    uint32_t word;

    *value = *at;
    if (*at < 0x80)
        return at + 1;
    memcpy(&word, at, sizeof(word));
    word = le32toh(word);
    uint32_t stops = ~word & 0x80808080;
    if (!stops) {
        at = varint_get(at, end, value);
        return at ? at : end + 1;
    }
    word &= stops ^ (stops - 1);
    word = (word & 0x007f007f) | (word & 0x7f007f00) >> 1;
    *value = (word & 0x3fff) | (word >> 16) << 14;
    return at + (unsigned)__builtin_ctz(stops) / 8 + 1;
}

/* NULL if the chunk has no such string. */
static const char *string_at(const struct chunk *chunk, uint64_t index)
{
    if (!index)
        return "";
    return index < chunk->string_count ? chunk->strings[index] : NULL;
}

/* Reads varint fields 1 to 3 into `values`, if they come first and in order. Returns the rest. */
static ALWAYS_INLINE const uint8_t *get_leading(const uint8_t *at, const uint8_t *end,
                                                uint64_t values[4])
{
#pragma GCC unroll 3
    for (unsigned number = 1; number <= 3; number++) {
        values[number] = 0;
        if (at < end && *at == WIRE_TAG(number, WIRE_VARINT))
            at = get_number(at + 1, end, &values[number]);
    }
    return at;
}

static ALWAYS_INLINE bool add_holder(const struct chunk *chunk, const uint64_t *values,
                                     activity_t *activity, struct rankscope_holder *holders)
{
    if (activity->holder_count == MAX_HOLDERS)
        return false;
    activity->holders = holders;
    holders += activity->holder_count++;
    *holders = (struct rankscope_holder){.comm = string_at(chunk, values[HOLDER_COMM]),
                                         .held_ns = values[HOLDER_HELD],
                                         .pid = (uint32_t)values[HOLDER_PID]};
    return holders->comm;
}

static bool get_any_holder(const struct chunk *chunk, const uint8_t *at, const uint8_t *end,
                           activity_t *activity, struct rankscope_holder *holders)
{
    uint64_t values[HOLDER_HELD + 1] = {0};
    struct wire_field field;

    while (at && at < end) {
        at = wire_get(at, end, &field);
        if (field.number < COUNT_OF(values))
            values[field.number] = field.value;
    }
    return at && add_holder(chunk, values, activity, holders);
}

static bool add_rank(const struct chunk *chunk, uint64_t rank, activity_t *activity)
{
    if (activity->rank_count == chunk->max_ranks)
        return false;
    activity->ranks = chunk->ranks;
    chunk->ranks[activity->rank_count++] = (uint32_t)rank;
    return true;
}

/* A writer may pack a repeated field or not, and may split it. `end` is the end of `found`. */
static bool get_ranks(const struct chunk *chunk, const struct wire_field *found, const uint8_t *end,
                      activity_t *activity)
{
    if (found->type != WIRE_BYTES)
        return found->type == WIRE_VARINT && add_rank(chunk, found->value, activity);
    for (const uint8_t *at = end - found->value; at < end;) {
        uint64_t rank;

        at = varint_get(at, end, &rank);
        if (!at || !add_rank(chunk, rank, activity))
            return false;
    }
    return true;
}

static bool set_field(const struct chunk *chunk, const struct field *field, uint64_t value,
                      activity_t *activity)
{
    int64_t time_ns;

    if (field->type == FIELD_TEXT) {
        field_set_text(activity, field, string_at(chunk, value));
        return string_at(chunk, value) != NULL;
    }
    if (field->type == FIELD_TIME) {
        value = value >> 1 ^ -(value & 1); /* ZigZag */
        if (__builtin_add_overflow(activity->start_ns, (int64_t)value, &time_ns))
            return false;
        if (checked_time(time_ns) != time_ns)
            return false;
        value = (uint64_t)time_ns;
    }
    field_set_number(activity, field, value);
    return true;
}

/* Decodes any field. Returns the byte after it, which is past `end` if it is damaged. */
static NEVER_INLINE const uint8_t *get_field(const struct chunk *chunk,
                                             const struct binding *binding, const uint8_t *at,
                                             const uint8_t *end, activity_t *activity,
                                             struct rankscope_holder *holders)
{
    struct wire_field found;
    bool is_valid;

    at = wire_get(at, end, &found);
    const struct field *field =
        at && found.number <= MAX_FIELD_NUMBER ? binding->by_number[found.number] : NULL;
    if (!field)
        is_valid = at;
    else if (field->type == FIELD_HOLDERS)
        is_valid = found.type == WIRE_BYTES &&
                   get_any_holder(chunk, at - found.value, at, activity, holders);
    else if (field->type == FIELD_RANKS)
        is_valid = get_ranks(chunk, &found, at, activity);
    else
        is_valid = found.type == WIRE_VARINT && set_field(chunk, field, found.value, activity);
    return is_valid ? at : end + 1;
}

size_t chunk_count(const struct chunk *chunk)
{
    return chunk->count;
}

static ALWAYS_INLINE bool set_times(const struct chunk *chunk, const uint64_t *values,
                                    struct record_head *head)
{
    uint64_t room_ns = (uint64_t)(MAX_TIME_NS - chunk->start_ns);

    if (values[ACTIVITY_START] > room_ns ||
        values[ACTIVITY_DURATION] > room_ns - values[ACTIVITY_START])
        return false;
    head->unfinished = values[ACTIVITY_UNFINISHED];
    head->start_ns = chunk->start_ns + (int64_t)values[ACTIVITY_START];
    head->end_ns = head->start_ns + (int64_t)values[ACTIVITY_DURATION];
    return true;
}

static NEVER_INLINE bool get_any_head(const struct chunk *chunk, struct record_place place,
                                      struct record_head *head)
{
    const uint8_t *at = chunk->bytes + place.offset, *end = at + place.size;
    const struct bindings *bindings = chunk->bindings;
    uint64_t values[ACTIVITY_UNFINISHED + 1] = {0};

    head->kind = 0;
    while (at < end) {
        struct wire_field field;

        at = wire_get(at, end, &field);
        if (!at || (field.number < COUNT_OF(values) && field.type != WIRE_VARINT))
            return false;
        if (field.number < COUNT_OF(values)) {
            values[field.number] = field.value;
        } else if (field.type == WIRE_BYTES && field.number <= MAX_FIELD_NUMBER &&
                   bindings->by_number[field.number]) {
            head->kind = (uint8_t)bindings->by_number[field.number]->blank.kind;
            head->body = (struct record_place){(uint32_t)(at - field.value - chunk->bytes),
                                               (uint32_t)field.value};
        }
    }
    return head->kind && set_times(chunk, values, head);
}

bool chunk_record_head(const struct chunk *chunk, size_t index, struct record_head *head)
{
    const struct record_place place = chunk->places[index];
    const uint8_t *at = chunk->bytes + place.offset, *end = at + place.size;
    uint64_t values[ACTIVITY_UNFINISHED + 1];

    /* The fast path: in our own encoding the times come first, and the rest is the body. */
    at = get_leading(at, end, values);
    if (at >= end || at[1] != end - at - 2 || at[1] >= 0x80 || !chunk->bindings->kind_by_tag[*at])
        return get_any_head(chunk, place, head);
    head->kind = chunk->bindings->kind_by_tag[*at];
    head->body = (struct record_place){(uint32_t)(at + 2 - chunk->bytes), at[1]};
    return set_times(chunk, values, head);
}

bool chunk_record(const struct chunk *chunk, const struct record_head *head, activity_t *activity,
                  struct rankscope_holder holders[MAX_HOLDERS])
{
    const struct binding *binding = &chunk->bindings->of_kind[head->kind];
    const uint8_t *at = chunk->bytes + head->body.offset, *end = at + head->body.size;
    const size_t half = roundup(sizeof(*activity) / 2, 16);

    /* Copied in halves: for the whole, the compiler emits `rep movs`, which is slow to start. */
    memcpy(activity, &binding->blank, half);
    memcpy((char *)activity + half, (const char *)&binding->blank + half, sizeof(*activity) - half);
    activity->unfinished = head->unfinished;
    activity->start_ns = head->start_ns;
    activity->end_ns = head->end_ns;
    while (at < end) {
        const struct shortcut shortcut = binding->by_tag[*at];
        void *member = (char *)activity + shortcut.offset;
        uint64_t value, held[HOLDER_HELD + 1];

        if (shortcut.type == FIELD_U32) {
            at = get_number(at + 1, end, &value);
            *(uint32_t *)member = (uint32_t)value;
        } else if (shortcut.type == FIELD_TEXT) {
            at = get_number(at + 1, end, &value);
            *(const char **)member = string_at(chunk, value);
            if (!*(const char **)member)
                return false;
        } else if (shortcut.type == FIELD_U64) {
            at = get_number(at + 1, end, &value);
            *(uint64_t *)member = value;
        } else if (shortcut.type == FIELD_BOOL) {
            at = get_number(at + 1, end, &value);
            *(bool *)member = value;
        } else if (shortcut.type == FIELD_HOLDERS && at[1] < MIN(end - at - 1, 0x80) &&
                   get_leading(at + 2, at + 2 + at[1], held) == at + 2 + at[1]) {
            at += 2 + at[1];
            if (!add_holder(chunk, held, activity, holders))
                return false;
        } else {
            at = get_field(chunk, binding, at, end, activity, holders);
        }
    }
    return at == end;
}

int chunk_each(const struct chunk *chunk, rankscope_activity_fn visit, void *context)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    int64_t end_ns = chunk->start_ns;
    uint64_t unreadable = 0;
    struct record_head head;
    activity_t record;

    for (size_t i = 0; i < chunk->count; i++) {
        if (!chunk_record_head(chunk, i, &head) || !chunk_record(chunk, &head, &record, holders)) {
            unreadable++;
            continue;
        }
        end_ns = MAX(end_ns, record.end_ns);
        int result = visit(context, &chunk->trainer, &record);
        if (result)
            return result;
    }
    if (!unreadable)
        return 0;
    record = activity_gap("file", unreadable, chunk->start_ns, end_ns);
    record.unix_time = true;
    return visit(context, &chunk->trainer, &record);
}
