/* Writes JSON straight to a stream. A json-c tree for each record would cost 30 times as much. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#define MAX_EXACT_DOUBLE (UINT64_C(1) << 53)

static inline void json_raw(FILE *out, const char *text)
{
    fputs_unlocked(text, out);
}

/* `text` must be valid UTF-8, as all text from a chunk is. */
void json_string(FILE *out, const char *text);
void json_number(FILE *out, uint64_t value);
/* Nanoseconds as microseconds with three decimals, exactly. */
void json_microseconds(FILE *out, int64_t ns);
/* Each begins with a comma, so it cannot write an object's first member. `label` is not escaped. */
void json_key(FILE *out, const char *label);
void json_text_member(FILE *out, const char *label, const char *text);
void json_number_member(FILE *out, const char *label, uint64_t value);
