/*
 * Maps each row of the field tables (proto/record/fields.h) to the field of the same name in
 * trace.proto. The codec encodes and decodes records directly by these protobuf field numbers,
 * because a protobuf-c object for each record is several times slower.
 */
#pragma once

#include "proto/record/activity.h"

/* The protobuf field numbers, in Chunk, Activity and Holder, that have no row in a field table. */
enum {
    CHUNK_STRINGS = 3,
    CHUNK_ACTIVITIES = 4,
    ACTIVITY_START = 1,
    ACTIVITY_DURATION = 2,
    ACTIVITY_UNFINISHED = 3,
    HOLDER_PID = 1,
    HOLDER_COMM = 2,
    HOLDER_HELD = 3,
};

#define MAX_FIELD_NUMBER 63
#define NO_SHORTCUT UINT8_MAX

/* The decoder's fast path: where to store a field that has a one-byte tag. */
struct shortcut {
    uint16_t offset; /* of the member in activity_t */
    uint8_t type;    /* an enum field_type, with FIELD_U32 for an enum; or NO_SHORTCUT */
};

/* How one kind of record maps to its protobuf message, such as Kernel. */
struct binding {
    uint8_t number;              /* the field number of this kind's message in Activity's oneof */
    uint8_t numbers[MAX_FIELDS]; /* the field number of each row */
    const struct field *by_number[MAX_FIELD_NUMBER + 1]; /* the row of each field number, or NULL */
    struct shortcut by_tag[UINT8_MAX + 1];               /* by the first byte of an encoded field */
    activity_t blank; /* an empty record of this kind, with "" for each text */
};

struct bindings {
    struct binding of_kind[KIND_COUNT];                    /* by enum rankscope_kind */
    const struct binding *by_number[MAX_FIELD_NUMBER + 1]; /* by binding.number; NULL if unused */
    uint8_t kind_by_tag[UINT8_MAX + 1]; /* the kind with this one-byte tag in Activity, or 0 */
};

const struct bindings *bindings_get(void);
