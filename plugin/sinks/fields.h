/* What the sinks share for writing a record's fields. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/json.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define FIELD_EACH(name, kind)                                                                     \
    for (const struct field *name = activity_kinds[kind].fields;                                   \
         name < activity_kinds[kind].fields + activity_kinds[kind].field_count; name++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool field_is_left_out(const activity_t *activity, const struct field *field)
{
    return field->optional && field_is_empty(activity, field);
}

/* The value of a text or an enumeration; NULL for any other field. */
static inline const char *field_as_text(const activity_t *activity, const struct field *field)
{
    if (field->type == FIELD_ENUM)
        return field->name_of((uint32_t)field_number(activity, field));
    return field->type == FIELD_TEXT ? field_text(activity, field) : NULL;
}

/* Writes each field after a comma. `quotes_large` quotes numbers that a double would round. */
void fields_write_json(FILE *out, const activity_t *activity, bool quotes_large);
/* A list that is not left out, as JSON. The caller frees it. NULL when out of memory. */
char *field_list_to_json(const activity_t *activity, const struct field *field);
