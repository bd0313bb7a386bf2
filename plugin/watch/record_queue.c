/*
 * Packs each record by its kind's field table. A record is a mask of the fields that are not empty,
 * and then those fields: numbers as varints, and texts with their size and NUL.
 */
#include "plugin/watch/record_queue.h"

#include "proto/codec/wire.h"
#include "proto/record/fields.h"

#include <string.h>

/* Each record begins at a multiple of this, so that its list of ranks can be read in place. */
#define ALIGNMENT sizeof(uint32_t)
#define MAX_NUMBERS_BYTES (MAX_FIELDS * VARINT_MAX_BYTES + 4 * ALIGNMENT)
#define KEPT_BYTES (64 * KIB)

/* With the kind's table as a constant, the loops below turn into straight code. */
#define UNROLLED static ALWAYS_INLINE

UNROLLED size_t most_bytes(const activity_t *record, const struct field *fields, size_t count,
                           size_t sizes[MAX_FIELDS])
{
    size_t bytes = MAX_NUMBERS_BYTES;

#pragma GCC unroll 20
    for (size_t i = 0; i < count; i++) {
        if (fields[i].type == FIELD_TEXT) {
            const char *text = field_text(record, &fields[i]);

            sizes[i] = *text ? strlen(text) + 1 : 0;
            bytes += sizes[i];
        } else if (fields[i].type == FIELD_RANKS) {
            bytes += record->rank_count * sizeof(uint32_t);
        } else if (fields[i].type == FIELD_HOLDERS) {
            for (uint32_t h = 0; h < record->holder_count; h++)
                bytes += 2 * VARINT_MAX_BYTES + 1 + strlen(record->holders[h].comm ?: "");
        }
    }
    return bytes;
}

static uint8_t *put_holders(uint8_t *at, const activity_t *record)
{
    uint32_t count = MIN(record->holder_count, MAX_HOLDERS);

    at = varint_put(at, count);
    for (uint32_t i = 0; i < count; i++) {
        at = varint_put(varint_put(at, record->holders[i].pid), record->holders[i].held_ns);
        at = (uint8_t *)stpcpy((char *)at, record->holders[i].comm ?: "") + 1;
    }
    return at;
}

static size_t padding_at(const uint8_t *at)
{
    return -(uintptr_t)at % ALIGNMENT;
}

UNROLLED uint8_t *put_field(uint8_t *at, const activity_t *record, const struct field *field,
                            size_t text_size, int64_t shift_ns)
{
    if (field->type == FIELD_TEXT)
        return text_size ? mempcpy(varint_put(at, text_size), field_text(record, field), text_size)
                         : at;
    if (field->type == FIELD_HOLDERS)
        return record->holder_count ? put_holders(at, record) : at;
    if (field->type == FIELD_RANKS) {
        if (!record->rank_count)
            return at;
        at = varint_put(at, record->rank_count);
        return mempcpy(at + padding_at(at), record->ranks, record->rank_count * sizeof(uint32_t));
    }
    uint64_t value = field_number(record, field);
    if (field->type == FIELD_PEER)
        return record->has_peer ? varint_put(at, value) : at;
    if (!value)
        return at;
    return varint_put(at, field->type == FIELD_TIME ? value + (uint64_t)shift_ns : value);
}

UNROLLED bool put_record(struct buffer *bytes, const activity_t *record, const struct field *fields,
                         size_t count, int64_t shift_ns)
{
    size_t sizes[MAX_FIELDS] = {0};
    uint8_t *begin = buffer_grow(bytes, most_bytes(record, fields, count, sizes));
    uint32_t mask = 0;

    if (!begin)
        return false;
    uint8_t *at = begin + sizeof(mask);
#pragma GCC unroll 20
    for (size_t i = 0; i < count; i++) {
        uint8_t *end = put_field(at, record, &fields[i], sizes[i], shift_ns);

        mask |= (uint32_t)(end != at) << i;
        at = end;
    }
    memcpy(begin, &mask, sizeof(mask));
    bytes->size = (size_t)(at + padding_at(at) - (uint8_t *)bytes->data);
    return true;
}

static bool pack(struct buffer *bytes, const activity_t *record, int64_t shift_ns)
{
#define PUT_KIND(kind, label, member, fields)                                                      \
    case kind:                                                                                     \
        return put_record(bytes, record, fields, COUNT_OF(fields), shift_ns);

    switch (record->kind) {
        EACH_KIND(PUT_KIND) /* NOLINT(bugprone-branch-clone): kinds share tables */
    default:
        return false;
    }
}

bool record_queue_add(struct record_queue *queue, const activity_t *record, int64_t shift_ns)
{
    size_t offset = queue->bytes.size;
    struct record_key *key = offset < UINT32_MAX / 2 && pack(&queue->bytes, record, shift_ns)
                                 ? buffer_grow(&queue->keys, sizeof(*key))
                                 : NULL;

    if (!key) {
        queue->bytes.size = offset;
        return false;
    }
    *key = (struct record_key){
        .head = {.start_ns = record->start_ns + shift_ns,
                 .end_ns = record->end_ns + shift_ns,
                 .body = {(uint32_t)offset, (uint32_t)(queue->bytes.size - offset)},
                 .kind = (uint8_t)record->kind,
                 .unfinished = record->unfinished},
        .is_step = record->kind == RANKSCOPE_MARKER && activity_is_step(record),
    };
    return true;
}

bool record_queue_sort(struct record_queue *queue, size_t count)
{
    struct buffer spare = {0};
    bool ok = !count || record_keys_sort(queue->keys.data, count, &spare);

    buffer_free(&spare);
    return ok;
}

static inline uint64_t get_number(const uint8_t **at)
{
    uint64_t value = 0;

    for (unsigned shift = 0;; shift += 7) {
        uint8_t byte = *(*at)++;

        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
}

static inline const char *get_text(const uint8_t **at)
{
    const char *text = (const char *)*at;

    *at += strlen(text) + 1;
    return text;
}

UNROLLED void get_field(const uint8_t **at, activity_t *record, const struct field *field,
                        struct rankscope_holder *holders)
{
    if (field->type == FIELD_TEXT) {
        size_t size = get_number(at);

        field_set_text(record, field, (const char *)*at);
        *at += size;
    } else if (field->type == FIELD_HOLDERS) {
        record->holders = holders;
        record->holder_count = (uint32_t)get_number(at);
        for (uint32_t i = 0; i < record->holder_count; i++) {
            holders[i].pid = (uint32_t)get_number(at);
            holders[i].held_ns = get_number(at);
            holders[i].comm = get_text(at);
        }
    } else if (field->type == FIELD_RANKS) {
        record->rank_count = (uint32_t)get_number(at);
        *at += padding_at(*at);
        record->ranks = (const uint32_t *)*at;
        *at += record->rank_count * sizeof(uint32_t);
    } else {
        field_set_number(record, field, get_number(at));
    }
}

UNROLLED void get_record(const uint8_t *at, activity_t *record, const struct field *fields,
                         size_t count, struct rankscope_holder *holders)
{
    uint32_t mask;

    memcpy(&mask, at, sizeof(mask));
    at += sizeof(mask);
#pragma GCC unroll 20
    for (size_t i = 0; i < count; i++)
        if (mask >> i & 1)
            get_field(&at, record, &fields[i], holders);
        else if (fields[i].type == FIELD_TEXT)
            field_set_text(record, &fields[i], "");
}

void record_queue_get(const struct record_queue *queue, const struct record_key *key,
                      activity_t *record, struct rankscope_holder holders[MAX_HOLDERS])
{
    const uint8_t *at = (const uint8_t *)queue->bytes.data + key->head.body.offset;

    *record = (activity_t){.kind = key->head.kind,
                           .unfinished = key->head.unfinished,
                           .unix_time = true,
                           .start_ns = key->head.start_ns,
                           .end_ns = key->head.end_ns};
#define GET_KIND(kind, label, member, fields)                                                      \
    case kind:                                                                                     \
        get_record(at, record, fields, COUNT_OF(fields), holders);                                 \
        break;

    switch (record->kind) {
        EACH_KIND(GET_KIND) /* NOLINT(bugprone-branch-clone): kinds share tables */
    default:
        break;
    }
}

/* Gives back the memory of a burst. */
static void shrink(struct buffer *buffer)
{
    size_t capacity = MAX(2 * buffer->size, KEPT_BYTES);
    void *data = capacity < buffer->capacity / 4 ? realloc(buffer->data, capacity) : NULL;

    if (data)
        *buffer = (struct buffer){data, buffer->size, capacity};
}

static int by_offset(const void *left, const void *right)
{
    return ORDER(((const struct record_key *)left)->head.body.offset,
                 ((const struct record_key *)right)->head.body.offset);
}

/* Records arrive about in order, so few bytes before the first that stays are of use. */
void record_queue_drop_front(struct record_queue *queue, size_t count)
{
    size_t first = queue->bytes.size, used = 0;

    buffer_drop_front(&queue->keys, count * sizeof(struct record_key));
    BUFFER_EACH(const struct record_key, key, &queue->keys) {
        first = MIN(first, key->head.body.offset);
        used += key->head.body.size;
    }
    if (queue->bytes.size - first <= 4 * used) {
        buffer_drop_front(&queue->bytes, first);
        BUFFER_EACH(struct record_key, key, &queue->keys)
            key->head.body.offset -= (uint32_t)first;
    } else {
        buffer_sort(&queue->keys, sizeof(struct record_key), by_offset);
        queue->bytes.size = 0;
        BUFFER_EACH(struct record_key, key, &queue->keys) {
            uint8_t *bytes = queue->bytes.data;

            memmove(bytes + queue->bytes.size, bytes + key->head.body.offset, key->head.body.size);
            key->head.body.offset = (uint32_t)queue->bytes.size;
            queue->bytes.size += key->head.body.size;
        }
    }
    shrink(&queue->keys);
    shrink(&queue->bytes);
}

void record_queue_free(struct record_queue *queue)
{
    buffer_free(&queue->keys);
    buffer_free(&queue->bytes);
}
