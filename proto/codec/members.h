/* Encodes a struct's members as the fields of a protobuf message, by a table, and decodes them. */
#pragma once

#include "proto/codec/wire.h"

enum member_type {
    MEMBER_UINT, /* of 1, 2, 4 or 8 bytes */
    MEMBER_BOOL,
    MEMBER_TIME,     /* int64_t: an instant, where 0 is none */
    MEMBER_NS,       /* int64_t: a length of time */
    MEMBER_FLOAT_NS, /* float: the same, which travels as whole nanoseconds */
    MEMBER_FRACTION, /* float, from 0 to 1 */
    MEMBER_CHARS,    /* an array of char */
    MEMBER_TEXT,     /* a char * from malloc(), or NULL */
    MEMBER_STRUCT,
    MEMBER_OTHER, /* a field that the caller writes and reads */
};

struct member {
    uint8_t type; /* enum member_type */
    uint16_t offset, size;
    const struct layout *layout; /* of a MEMBER_STRUCT */
};

/* `members[i]` is field i + 1. */
struct layout {
    const struct member *members;
    size_t count;
};

#define MEMBER(kind, type, name)                                                                   \
    {                                                                                              \
        MEMBER_##kind, offsetof(type, name), sizeof(((type *)0)->name), NULL                       \
    }
#define NESTED(type, name, layout)                                                                 \
    {                                                                                              \
        MEMBER_STRUCT, offsetof(type, name), sizeof(((type *)0)->name), layout                     \
    }
#define OTHER_FIELD                                                                                \
    {                                                                                              \
        MEMBER_OTHER, 0, 0, NULL                                                                   \
    }

/* Appends to `out`. Once memory has run out, it writes no more. */
struct wire_writer {
    struct buffer *out;
    bool is_out_of_memory;
};

void writer_varint(struct wire_writer *writer, uint64_t value);
/* Like the members, a number is left out if it is 0. */
void writer_number(struct wire_writer *writer, unsigned field, uint64_t value);
/* Invalid UTF-8 is replaced. */
void writer_text(struct wire_writer *writer, unsigned field, const char *text);
/* What is written between these two is the payload of a field. Pass on what the first returns. */
size_t writer_begin(struct wire_writer *writer, unsigned field);
void writer_end(struct wire_writer *writer, size_t begun);
void writer_members(struct wire_writer *writer, const struct layout *layout, const void *object);
void writer_struct(struct wire_writer *writer, unsigned field, const struct layout *layout,
                   const void *object);
/* A length of time as a MEMBER_FLOAT_NS travels. */
uint64_t whole_ns(float ns);

struct wire_span {
    const uint8_t *at, *end;
};

/* Reads a MEMBER_OTHER. `payload` is empty for a varint. Returns 0 or a negative errno. */
typedef int (*other_field_fn)(void *context, const struct wire_field *field,
                              struct wire_span payload);

/*
 * Sets the members that the message has, and skips unknown fields. `on_other` may be NULL. Returns
 * -EBADMSG if the bytes are damaged or a value is outside its member's range.
 */
int members_read(const struct layout *layout, void *object, struct wire_span message,
                 other_field_fn on_other, void *context);
/* Copies as many whole characters as fit, and replaces invalid UTF-8. */
int wire_span_to_chars(struct wire_span payload, char *out, size_t size);
/* Takes the next number of a repeated field, packed or not. Returns 1, 0 at the end, or -EBADMSG.
 */
int wire_next_number(struct wire_field *field, struct wire_span *payload, uint64_t *value);

/* Moves each MEMBER_TIME that is not 0. */
void members_shift_times(const struct layout *layout, void *object, int64_t shift_ns);
