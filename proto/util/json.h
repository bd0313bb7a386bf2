/* Streams JSON. A json-c tree for each record would cost thirty times as much. */
#pragma once

#include "proto/record/activity.h"

#include <stdio.h>

#define MAX_EXACT_DOUBLE (UINT64_C(1) << 53)

static inline void json_raw(FILE *out, const char *text)
{
    fputs_unlocked(text, out);
}

/* `text` is UTF-8, as all that comes out of a chunk is. */
void json_string(FILE *out, const char *text);
void json_number(FILE *out, uint64_t value);
/* Nanoseconds as microseconds with three decimals, exactly. */
void json_microseconds(FILE *out, int64_t ns);
/* Writes ,"label": */
void json_key(FILE *out, const char *label);
/* The holders of a record that has some, as an array. The caller frees it. NULL without memory. */
char *json_holders(const activity_t *activity);
/*
 * Writes the fields of the record's kind, each after a comma. With `for_doubles`, numbers that a
 * reader's doubles would round are written as strings.
 */
void json_fields(FILE *out, const activity_t *activity, bool for_doubles);
