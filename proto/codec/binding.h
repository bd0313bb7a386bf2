/*
 * Maps each row of the field tables to the protobuf field of the same name. Records are encoded and
 * decoded directly by these numbers, because a protobuf-c object for each is several times slower.
 */
#pragma once

#include "proto/record/activity.h"

/* The numbers of the fields of Chunk, Activity and Holder that are not in the tables. */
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
    uint16_t offset;
    uint8_t type; /* an enum field_type, with FIELD_U32 for an enum; or NO_SHORTCUT */
};

struct binding {
    uint8_t number; /* of the kind, in Activity's oneof */
    uint8_t numbers[MAX_FIELDS];
    const struct field *by_number[MAX_FIELD_NUMBER + 1];
    struct shortcut by_tag[UINT8_MAX + 1];
    activity_t blank; /* of this kind, with "" for each text */
};

struct bindings {
    struct binding of_kind[KIND_COUNT];
    const struct binding *by_number[MAX_FIELD_NUMBER + 1];
    uint8_t kind_by_tag[UINT8_MAX + 1]; /* 0 unless the tag is one byte */
};

const struct bindings *bindings_get(void);
