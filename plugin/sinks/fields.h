/* Walks the field tables as every export does. */
#pragma once

#include "proto/record/activity.h"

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
static inline const char *field_words(const activity_t *activity, const struct field *field)
{
    if (field->type == FIELD_ENUM)
        return field->name_of((uint32_t)field_number(activity, field));
    return field->type == FIELD_TEXT ? field_text(activity, field) : NULL;
}
