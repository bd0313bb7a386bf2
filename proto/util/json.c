/* Writes JSON strings and numbers to a stdio stream, using json-c only to escape text. */
#include "proto/util/json.h"

#include <json-c/json.h>

void json_string(FILE *out, const char *text)
{
    const unsigned char *at = (const unsigned char *)text;

    while (*at >= 0x20 && *at != '"' && *at != '\\')
        at++;
    if (!*at) {
        putc_unlocked('"', out);
        fwrite_unlocked(text, 1, (size_t)((const char *)at - text), out);
        putc_unlocked('"', out);
        return;
    }
    json_object *escaped = json_object_new_string(text);
    json_raw(out, json_object_to_json_string_ext(escaped, JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(escaped);
}

void json_number(FILE *out, uint64_t value)
{
    char digits[20], *at = digits + sizeof(digits);

    do
        *--at = (char)('0' + value % 10);
    while (value /= 10);
    fwrite_unlocked(at, 1, (size_t)(digits + sizeof(digits) - at), out);
}

void json_microseconds(FILE *out, int64_t ns)
{
    json_number(out, (uint64_t)ns / 1000);
    putc_unlocked('.', out);
    for (int place = 100; place; place /= 10)
        putc_unlocked((char)('0' + ns / place % 10), out);
}

void json_key(FILE *out, const char *label)
{
    json_raw(out, ",\"");
    json_raw(out, label);
    json_raw(out, "\":");
}

void json_text_member(FILE *out, const char *label, const char *text)
{
    json_key(out, label);
    json_string(out, text);
}

void json_number_member(FILE *out, const char *label, uint64_t value)
{
    json_key(out, label);
    json_number(out, value);
}
