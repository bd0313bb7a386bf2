/* Walks a table of members to write, read or shift them. */
#include "proto/codec/members.h"

#include "proto/record/activity.h"
#include "proto/util/text.h"

#include <string.h>

static inline uint8_t *reserve(struct wire_writer *writer, size_t size)
{
    struct buffer *out = writer->out;

    if (writer->is_out_of_memory)
        return NULL;
    if (size > out->capacity - out->size) {
        writer->is_out_of_memory = !buffer_grow(out, size);
        if (writer->is_out_of_memory)
            return NULL;
        out->size -= size;
    }
    return (uint8_t *)out->data + out->size;
}

static inline void commit(struct wire_writer *writer, const uint8_t *end)
{
    writer->out->size = (size_t)(end - (uint8_t *)writer->out->data);
}

void writer_varint(struct wire_writer *writer, uint64_t value)
{
    uint8_t *at = reserve(writer, VARINT_MAX_BYTES);

    if (at)
        commit(writer, varint_put(at, value));
}

void writer_number(struct wire_writer *writer, unsigned field, uint64_t value)
{
    uint8_t *at = value ? reserve(writer, (size_t)2 * VARINT_MAX_BYTES) : NULL;

    if (at)
        commit(writer, varint_put(varint_put(at, WIRE_TAG(field, WIRE_VARINT)), value));
}

size_t writer_begin(struct wire_writer *writer, unsigned field)
{
    uint8_t *at = reserve(writer, VARINT_MAX_BYTES + 1);

    if (at)
        commit(writer, varint_put(at, WIRE_TAG(field, WIRE_BYTES)) + 1);
    return writer->out->size;
}

/* writer_begin() left one byte for the length, so a long payload has to move. */
void writer_end(struct wire_writer *writer, size_t begun)
{
    uint8_t length[VARINT_MAX_BYTES];
    size_t size = writer->out->size - begun,
           extra = (size_t)(varint_put(length, size) - length) - 1;

    if (!reserve(writer, extra))
        return;
    uint8_t *payload = (uint8_t *)writer->out->data + begun;
    if (extra)
        memmove(payload + extra, payload, size);
    varint_put(payload - 1, size);
    writer->out->size += extra;
}

void writer_text(struct wire_writer *writer, unsigned field, const char *text)
{
    size_t begun = writer_begin(writer, field), size = TEXT_REPAIRED_SIZE(strlen(text));
    char *at = (char *)reserve(writer, size);

    if (at)
        writer->out->size += strlen(text_repair(at, size, text));
    writer_end(writer, begun);
}

static void write_float(struct wire_writer *writer, unsigned field, float value)
{
    uint8_t *at = value > 0 ? reserve(writer, VARINT_MAX_BYTES + sizeof(value)) : NULL;
    uint32_t bits;

    if (!at)
        return;
    value = MIN(value, 1);
    memcpy(&bits, &value, sizeof(bits));
    at = varint_put(at, WIRE_TAG(field, WIRE_FIXED32));
    for (unsigned shift = 0; shift < 32; shift += 8)
        *at++ = (uint8_t)(bits >> shift);
    commit(writer, at);
}

uint64_t whole_ns(float ns)
{
    if (ns >= (float)MAX_TIME_NS)
        return MAX_TIME_NS;
    return ns > 0 ? (uint64_t)((double)ns + 0.5) : 0;
}

static uint64_t get_uint(const void *at, size_t size)
{
    if (size == sizeof(uint64_t))
        return *(const uint64_t *)at;
    if (size == sizeof(uint32_t))
        return *(const uint32_t *)at;
    return size == sizeof(uint16_t) ? *(const uint16_t *)at : *(const uint8_t *)at;
}

static void set_uint(void *at, size_t size, uint64_t value)
{
    if (size == sizeof(uint64_t))
        *(uint64_t *)at = value;
    else if (size == sizeof(uint32_t))
        *(uint32_t *)at = (uint32_t)value;
    else if (size == sizeof(uint16_t))
        *(uint16_t *)at = (uint16_t)value;
    else
        *(uint8_t *)at = (uint8_t)value;
}

/* NOLINTBEGIN(misc-no-recursion): as deep as the tables nest, whatever the input. */
void writer_struct(struct wire_writer *writer, unsigned field, const struct layout *layout,
                   const void *object)
{
    size_t begun = writer_begin(writer, field);

    writer_members(writer, layout, object);
    writer_end(writer, begun);
}

void writer_members(struct wire_writer *writer, const struct layout *layout, const void *object)
{
    for (unsigned field = 1; field <= layout->count; field++) {
        const struct member *member = &layout->members[field - 1];
        const void *at = (const char *)object + member->offset;

        switch (member->type) {
        case MEMBER_UINT:
        case MEMBER_BOOL:
            writer_number(writer, field, get_uint(at, member->size));
            break;
        case MEMBER_TIME:
        case MEMBER_NS:
            writer_number(writer, field, (uint64_t)MIN(MAX(*(const int64_t *)at, 0), MAX_TIME_NS));
            break;
        case MEMBER_FLOAT_NS:
            writer_number(writer, field, whole_ns(*(const float *)at));
            break;
        case MEMBER_FRACTION:
            write_float(writer, field, *(const float *)at);
            break;
        case MEMBER_CHARS:
            if (*(const char *)at)
                writer_text(writer, field, at);
            break;
        case MEMBER_TEXT:
            if (*(char *const *)at)
                writer_text(writer, field, *(char *const *)at);
            break;
        case MEMBER_STRUCT:
            writer_struct(writer, field, member->layout, at);
            break;
        default:
            break;
        }
    }
}

int wire_span_to_chars(struct wire_span payload, char *out, size_t size)
{
    char *text = strndup((const char *)payload.at, (size_t)(payload.end - payload.at));

    if (!text)
        return -ENOMEM;
    text_repair(out, size, text);
    free(text);
    return 0;
}

static int read_text(char **place, struct wire_span payload)
{
    size_t size = TEXT_REPAIRED_SIZE((size_t)(payload.end - payload.at));

    free(*place);
    *place = calloc(1, size);
    return *place ? wire_span_to_chars(payload, *place, size) : -ENOMEM;
}

static int read_fraction(float *place, const uint8_t *bytes)
{
    uint32_t bits = 0;

    for (unsigned shift = 0; shift < 32; shift += 8)
        bits |= (uint32_t)*bytes++ << shift;
    memcpy(place, &bits, sizeof(bits));
    return *place >= 0 && *place <= 1 ? 0 : -EBADMSG;
}

static int read_number(const struct member *member, void *at, uint64_t value)
{
    if (member->type == MEMBER_BOOL) {
        *(bool *)at = value != 0;
        return 0;
    }
    if (member->type == MEMBER_UINT) {
        set_uint(at, member->size, value);
        return get_uint(at, member->size) == value ? 0 : -EBADMSG;
    }
    if (value > MAX_TIME_NS)
        return -EBADMSG;
    if (member->type == MEMBER_FLOAT_NS)
        *(float *)at = (float)(int64_t)value;
    else
        *(int64_t *)at = (int64_t)value;
    return 0;
}

static int read_member(const struct member *member, void *at, const struct wire_field *field,
                       struct wire_span payload)
{
    if (member->type < MEMBER_FRACTION)
        return field->type == WIRE_VARINT ? read_number(member, at, field->value) : -EBADMSG;
    if (member->type == MEMBER_FRACTION)
        return field->type == WIRE_FIXED32 ? read_fraction(at, payload.at) : -EBADMSG;
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    if (member->type == MEMBER_CHARS)
        return wire_span_to_chars(payload, at, member->size);
    if (member->type == MEMBER_TEXT)
        return read_text(at, payload);
    return members_read(member->layout, at, payload, NULL, NULL);
}

int members_read(const struct layout *layout, void *object, struct wire_span message,
                 other_field_fn on_other, void *context)
{
    int result = 0;

    while (!result && message.at != message.end) {
        struct wire_field field;

        message.at = wire_get(message.at, message.end, &field);
        if (!message.at)
            return -EBADMSG;
        if (field.number > layout->count)
            continue;
        const struct member *member = &layout->members[field.number - 1];
        const struct wire_span payload = {
            message.at - (field.type == WIRE_VARINT ? 0 : field.value), message.at};
        if (member->type != MEMBER_OTHER)
            result = read_member(member, (char *)object + member->offset, &field, payload);
        else if (on_other)
            result = on_other(context, &field, payload);
    }
    return result;
}

void members_shift_times(const struct layout *layout, void *object, int64_t shift_ns)
{
    for (size_t i = 0; i < layout->count; i++) {
        const struct member *member = &layout->members[i];
        void *at = (char *)object + member->offset;

        if (member->type == MEMBER_STRUCT)
            members_shift_times(member->layout, at, shift_ns);
        if (member->type == MEMBER_TIME && *(int64_t *)at)
            *(int64_t *)at = MIN(MAX(*(int64_t *)at + shift_ns, 1), MAX_TIME_NS);
    }
}
/* NOLINTEND(misc-no-recursion) */

int wire_next_number(struct wire_field *field, struct wire_span *payload, uint64_t *value)
{
    if (field->type == WIRE_VARINT) {
        *value = field->value;
        field->type = WIRE_BYTES;
        return 1;
    }
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    if (payload->at == payload->end)
        return 0;
    payload->at = varint_get(payload->at, payload->end, value);
    return payload->at ? 1 : -EBADMSG;
}
