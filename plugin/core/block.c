/*
 * Packs a record into 10 to 30 bytes: its kind and flags, its times, a bit for each field that
 * follows, and those fields. Most fields repeat the last value, and take no more than their bit.
 */
#include "plugin/core/block.h"

#include "proto/codec/wire.h"
#include "proto/record/fields.h"
#include "proto/record/rank_runs.h"

#include <string.h>

#define KIND_MASK 0x1f
#define FLAG_UNFINISHED 0x20
#define FLAG_UNIX_TIME 0x40
#define FLAG_HAS_DETAIL 0x80

/* A text is coded as one of these, or as the offset of its first copy, which is always larger. */
#define TEXT_EMPTY 0
#define TEXT_FOLLOWS 1

/* A record's largest size without holders and new texts, which check for room themselves. */
#define NUMBERS_BYTES (4 + (3 + MAX_FIELDS) * VARINT_MAX_BYTES)
#define HOLDER_BYTES (3 * VARINT_MAX_BYTES)

/* Each kind gets code of its own, with its table of fields folded into constants. */
#define UNROLLED static inline __attribute__((always_inline))

_Static_assert(sizeof(struct block) == BLOCK_BYTES, "blocks are counted by this size");
_Static_assert(KIND_COUNT <= KIND_MASK + 1, "a kind shares its byte with the flags");
_Static_assert(MAX_FIELDS <= 24, "the fields' bits have three bytes at most");

static bool has_room(const struct block *block, const uint8_t *at, size_t size)
{
    return size + NUMBERS_BYTES + HOLDER_BYTES <=
           (size_t)(block->bytes + sizeof(block->bytes) - at);
}

/* ZigZag encoding, of a difference that may have wrapped. */
static uint64_t zigzag(uint64_t value)
{
    return value << 1 ^ -(value >> 63);
}

static uint64_t unzigzag(uint64_t value)
{
    return value >> 1 ^ -(value & 1);
}

UNROLLED uint8_t *put_change(uint8_t *at, uint64_t *last, uint64_t value)
{
    uint64_t change = zigzag(value - *last);

    *last = value;
    return varint_put(at, change);
}

static size_t hash_text(const char *text, size_t length)
{
    uint64_t hash = 0, word;
    size_t done = 0;

    for (; done + sizeof(word) <= length; done += sizeof(word)) {
        memcpy(&word, text + done, sizeof(word));
        hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    }
    for (word = 0; done < length; done++)
        word = word << 8 | (uint8_t)text[done];
    return ((hash ^ hash >> 32 ^ word) * UINT64_C(0x9e3779b97f4a7c15) >> 40) % TEXT_CACHE_SIZE;
}

UNROLLED bool is_text_at(const struct block *block, uint64_t where, const char *text)
{
    if (where == TEXT_EMPTY)
        return !*text;
    return block->bytes[where] == (uint8_t)*text &&
           !strcmp((const char *)block->bytes + where, text);
}

/* Like each put_ function, returns the end of what it wrote, or NULL if there is no room. */
static uint8_t *put_text(struct block *block, struct block_writer *writer, uint8_t *at,
                         const char *text, uint64_t *where)
{
    size_t length = strlen(text);
    uint16_t *cached = &writer->texts[hash_text(text, length)];

    *where = length ? *cached : TEXT_EMPTY;
    if (is_text_at(block, *where, text))
        return varint_put(at, *where);
    if (!has_room(block, at, length + 2))
        return NULL;
    *at++ = TEXT_FOLLOWS;
    *where = *cached = (uint16_t)(at - block->bytes);
    return mempcpy(at, text, length + 1);
}

/* Training repeats itself, so first try the text that last followed the field's previous text. */
UNROLLED uint8_t *put_next_text(struct block *block, struct block_writer *writer, uint8_t *at,
                                const char *text, uint64_t *last, size_t salt)
{
    uint16_t *successor = &writer->successors[(*last + salt) % TEXT_CACHE_SIZE];

    if (!is_text_at(block, *successor, text)) {
        at = put_text(block, writer, at, text, last);
        *successor = (uint16_t)*last;
    } else if (*last != *successor) {
        *last = *successor;
        at = varint_put(at, *last);
    }
    return at;
}

static uint8_t *put_holders(struct block *block, struct block_writer *writer, uint8_t *at,
                            const activity_t *activity)
{
    at = varint_put(at, activity->holder_count);
    for (uint32_t i = 0; at && i < activity->holder_count; i++) {
        const struct rankscope_holder *holder = &activity->holders[i];

        if (!has_room(block, at, 0))
            return NULL;
        at = varint_put(varint_put(at, holder->pid), holder->held_ns);
        at = put_text(block, writer, at, holder->comm ?: "", &(uint64_t){0});
    }
    return at;
}

/* The number of ranks, two bytes for the size of their runs, and the runs. */
static uint8_t *put_ranks(struct block *block, uint8_t *at, const activity_t *activity)
{
    uint16_t size;

    at = varint_put(at, activity->rank_count);
    if (!has_room(block, at, sizeof(size)))
        return NULL;
    ssize_t result =
        rank_runs_encode(activity->ranks, activity->rank_count, at + sizeof(size),
                         (size_t)(block->bytes + sizeof(block->bytes) - at) - sizeof(size));
    if (result < 0 || !has_room(block, at, sizeof(size) + (size_t)result))
        return NULL;
    size = (uint16_t)result;
    return (uint8_t *)mempcpy(at, &size, sizeof(size)) + size;
}

/* Writes nothing for an unchanged value, a time of 0, or an empty list. */
UNROLLED uint8_t *put_field(struct block *block, struct block_writer *writer, uint8_t *at,
                            const activity_t *activity, const struct field *field)
{
    uint64_t *last = &writer->place.values[field->offset / 4], value;

    if (field->type == FIELD_TEXT)
        return put_next_text(block, writer, at, field_text(activity, field), last, field->offset);
    if (field->type == FIELD_HOLDERS)
        return activity->holder_count ? put_holders(block, writer, at, activity) : at;
    if (field->type == FIELD_RANKS)
        return activity->rank_count ? put_ranks(block, at, activity) : at;
    value =
        field->type == FIELD_PEER ? activity_peer_code(activity) : field_number(activity, field);
    if (field->type == FIELD_TIME)
        return value ? varint_put(at, zigzag(value - (uint64_t)activity->start_ns)) : at;
    return value == *last ? at : put_change(at, last, value);
}

UNROLLED uint8_t *put_fields(struct block *block, struct block_writer *writer, uint8_t *bits_at,
                             const activity_t *activity, const struct field *fields, size_t count)
{
    uint8_t *at = bits_at + howmany(count, 8);
    uint32_t bits = 0;

#pragma GCC unroll 24
    for (size_t i = 0; i < count; i++) {
        uint8_t *next = put_field(block, writer, at, activity, &fields[i]);

        if (!next)
            return NULL;
        if (next != at)
            bits |= 1U << i;
        at = next;
    }
    for (size_t i = 0; i < count; i += 8)
        *bits_at++ = (uint8_t)(bits >> i);
    return at;
}

static uint8_t *put_record(struct block *block, struct block_writer *writer,
                           const activity_t *activity, int64_t at_ns, bool has_detail)
{
    uint8_t *at = block->bytes + block->used;

    if (!has_room(block, at, 0))
        return NULL;
    *at++ =
        (uint8_t)(activity->kind | (activity->unfinished ? FLAG_UNFINISHED : 0) |
                  (activity->unix_time ? FLAG_UNIX_TIME : 0) | (has_detail ? FLAG_HAS_DETAIL : 0));
    at = put_change(at, &writer->place.at_ns, (uint64_t)at_ns);
    at = put_change(at, &writer->place.end_delta_ns, (uint64_t)activity->end_ns - (uint64_t)at_ns);
    at = varint_put(at, (uint64_t)activity->end_ns - (uint64_t)activity->start_ns);
#define PUT(kind, label, member, fields)                                                           \
    case kind:                                                                                     \
        return put_fields(block, writer, at, activity, fields, COUNT_OF(fields));
    switch (activity->kind) {
        EACH_KIND(PUT) /* NOLINT(bugprone-branch-clone): some kinds share their fields */
    default:
        return at;
    }
}

bool block_append(struct block *block, struct block_writer *writer, const activity_t *activity,
                  int64_t at_ns, bool has_detail)
{
    if (!block->count)
        memset(writer, 0, sizeof(*writer));
    const uint8_t *end = put_record(block, writer, activity, at_ns, has_detail);
    if (!end) {
        /* The writer now holds values that the block lacks, so the block must take no more. */
        block->used = block->count ? sizeof(block->bytes) : 0;
        return false;
    }
    block->min_at_ns = block->count ? MIN(block->min_at_ns, at_ns) : at_ns;
    block->max_at_ns = block->count ? MAX(block->max_at_ns, at_ns) : at_ns;
    block->used = (uint32_t)(end - block->bytes);
    block->count++;
    return true;
}

UNROLLED uint64_t get_varint(const struct block *block, size_t *offset)
{
    uint64_t value = 0;

    for (unsigned shift = 0;; shift += 7) {
        uint8_t byte = block->bytes[(*offset)++];

        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
}

/* Returns the text's offset in the block. */
static uint64_t get_text(const struct block *block, size_t *offset)
{
    uint64_t where = get_varint(block, offset);

    if (where == TEXT_FOLLOWS) {
        where = *offset;
        *offset += strlen((const char *)block->bytes + where) + 1;
    }
    return where;
}

static const char *text_at(const struct block *block, uint64_t where)
{
    return where == TEXT_EMPTY ? "" : (const char *)block->bytes + where;
}

static void get_holders(const struct block *block, size_t *offset, struct stored *out)
{
    out->activity.holder_count = (uint32_t)get_varint(block, offset);
    for (uint32_t i = 0; i < out->activity.holder_count; i++) {
        out->holders[i].pid = (uint32_t)get_varint(block, offset);
        out->holders[i].held_ns = get_varint(block, offset);
        out->holders[i].comm = text_at(block, get_text(block, offset));
    }
}

static void get_ranks(const struct block *block, size_t *offset, struct stored *out)
{
    out->activity.rank_count = (uint32_t)get_varint(block, offset);
    memcpy(&out->rank_runs_size, block->bytes + *offset, sizeof(out->rank_runs_size));
    *offset += sizeof(out->rank_runs_size);
    out->rank_runs = block->bytes + *offset;
    *offset += out->rank_runs_size;
}

UNROLLED void get_field(const struct block *block, struct block_place *place,
                        const struct field *field, bool follows, struct stored *out)
{
    uint64_t *last = &place->values[field->offset / 4];
    activity_t *activity = &out->activity;

    if (field->type == FIELD_TEXT) {
        if (follows)
            *last = get_text(block, &place->offset);
        field_set_text(activity, field, text_at(block, *last));
    } else if (field->type == FIELD_HOLDERS) {
        activity->holders = out->holders;
        if (follows)
            get_holders(block, &place->offset, out);
    } else if (field->type == FIELD_RANKS) {
        if (follows)
            get_ranks(block, &place->offset, out);
    } else if (field->type == FIELD_TIME) {
        if (follows)
            field_set_number(activity, field,
                             (uint64_t)activity->start_ns +
                                 unzigzag(get_varint(block, &place->offset)));
    } else {
        if (follows)
            *last += unzigzag(get_varint(block, &place->offset));
        if (field->type == FIELD_PEER)
            activity_set_peer_code(activity, *last);
        else
            field_set_number(activity, field, *last);
    }
}

UNROLLED void get_fields(const struct block *block, struct block_place *place,
                         const struct field *fields, size_t count, struct stored *out)
{
    uint32_t bits = 0;

    for (size_t i = 0; i < count; i += 8)
        bits |= (uint32_t)block->bytes[place->offset++] << i;
#pragma GCC unroll 24
    for (size_t i = 0; i < count; i++)
        get_field(block, place, &fields[i], bits >> i & 1, out);
}

void block_read(const struct block *block, struct block_place *place, struct stored *out)
{
    uint8_t head = block->bytes[place->offset++];
    activity_t *activity = &out->activity;

    explicit_bzero(activity, sizeof(*activity)); /* faster than the compiler's inlined memset */
    activity->kind = head & KIND_MASK;
    activity->unfinished = head & FLAG_UNFINISHED;
    activity->unix_time = head & FLAG_UNIX_TIME;
    out->has_detail = head & FLAG_HAS_DETAIL;
    place->at_ns += unzigzag(get_varint(block, &place->offset));
    place->end_delta_ns += unzigzag(get_varint(block, &place->offset));
    out->at_ns = (int64_t)place->at_ns;
    activity->end_ns = (int64_t)(place->at_ns + place->end_delta_ns);
    activity->start_ns = (int64_t)((uint64_t)activity->end_ns - get_varint(block, &place->offset));
#define GET(kind, label, member, fields)                                                           \
    case kind:                                                                                     \
        get_fields(block, place, fields, COUNT_OF(fields), out);                                   \
        break;
    switch (activity->kind) {
        EACH_KIND(GET) /* NOLINT(bugprone-branch-clone) */
    default:
        break;
    }
}
