/* Encodes and decodes the protobuf wire format: varints and length-delimited fields. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/buffer.h"

#define VARINT_MAX_BYTES 10
#define WIRE_VARINT 0
#define WIRE_FIXED64 1
#define WIRE_BYTES 2
#define WIRE_FIXED32 5
#define WIRE_TAG(field, type) ((field) << 3 | (type))

/* The fields of Trace. */
#define TAG_FORMAT_VERSION WIRE_TAG(1, WIRE_VARINT)
#define TAG_CHUNK WIRE_TAG(2, WIRE_BYTES)
#define TAG_TRACE_END WIRE_TAG(3, WIRE_BYTES)
#define TRACE_RANK_STEPS_FIELD 4
#define TAG_RANK_STEPS WIRE_TAG(TRACE_RANK_STEPS_FIELD, WIRE_BYTES)

static inline uint8_t *varint_put(uint8_t *at, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at++ = (uint8_t)value;
    return at;
}

/* Returns the byte after the varint, or NULL if it does not end before `end`. */
static inline const uint8_t *varint_get(const uint8_t *at, const uint8_t *end, uint64_t *value)
{
    if (at < end && *at < 0x80) {
        *value = *at;
        return at + 1;
    }
    *value = 0;
    for (unsigned shift = 0; at < end && shift < 64; shift += 7) {
        *value |= (uint64_t)(*at & 0x7f) << shift;
        if (*at++ < 0x80)
            return at;
    }
    return NULL;
}

struct wire_field {
    uint64_t number, value; /* for WIRE_BYTES, `value` is the payload's length */
    unsigned type;
};

/* Returns the byte after the field, or NULL if it is damaged. */
static ALWAYS_INLINE const uint8_t *wire_get(const uint8_t *at, const uint8_t *end,
                                             struct wire_field *field)
{
    uint64_t tag;

    at = varint_get(at, end, &tag);
    *field = (struct wire_field){.number = tag >> 3, .type = tag & 7};
    if (!at || !field->number)
        return NULL;
    if (field->type == WIRE_VARINT)
        return varint_get(at, end, &field->value);
    if (field->type == WIRE_BYTES)
        at = varint_get(at, end, &field->value);
    else if (field->type == WIRE_FIXED64 || field->type == WIRE_FIXED32)
        field->value = field->type == WIRE_FIXED64 ? 8 : 4;
    else
        return NULL;
    return at && field->value <= (size_t)(end - at) ? at + field->value : NULL;
}

static inline bool wire_append_message(struct buffer *out, uint8_t tag, const void *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    uint8_t head[1 + VARINT_MAX_BYTES] = {tag};
    size_t head_size = (size_t)(varint_put(head + 1, size) - head);
    uint8_t *space = buffer_grow(out, head_size + size);

    if (!space)
        return false;
    __builtin_memcpy(space, head, head_size);
    protobuf_c_message_pack(message, space + head_size);
    return true;
}
