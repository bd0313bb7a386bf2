/* JSON values, and records' fields by their tables. */
#include "proto/util/json.h"

#include "plugin/sinks/fields.h"

#include <json-c/json.h>
#include <stdlib.h>

void json_string(FILE *out, const char *text)
{
    const unsigned char *at = (const unsigned char *)text;
    json_object *escaped;

    while (*at >= 0x20 && *at != '"' && *at != '\\')
        at++;
    if (!*at) {
        putc_unlocked('"', out);
        fwrite_unlocked(text, 1, (size_t)((const char *)at - text), out);
        putc_unlocked('"', out);
        return;
    }
    escaped = json_object_new_string(text);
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

static void write_holders(FILE *out, const activity_t *activity)
{
    for (uint32_t i = 0; i < activity->holder_count; i++) {
        json_raw(out, i ? "},{\"pid\":" : "[{\"pid\":");
        json_number(out, activity->holders[i].pid);
        json_key(out, "comm");
        json_string(out, activity->holders[i].comm);
        json_key(out, "heldNs");
        json_number(out, activity->holders[i].held_ns);
    }
    json_raw(out, "}]");
}

char *json_holders(const activity_t *activity)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    bool failed;

    if (!out)
        return NULL;
    write_holders(out, activity);
    failed = ferror(out);
    if (!fclose(out) && !failed)
        return text;
    free(text);
    return NULL;
}

void json_fields(FILE *out, const activity_t *activity, bool for_doubles)
{
    FIELD_EACH(field, activity->kind) {
        if (field_is_left_out(activity, field))
            continue;
        json_key(out, field->label);
        if (field_words(activity, field)) {
            json_string(out, field_words(activity, field));
        } else if (field->type == FIELD_HOLDERS) {
            write_holders(out, activity);
        } else if (field->type == FIELD_BOOL) {
            json_raw(out, field_number(activity, field) ? "true" : "false");
        } else {
            const char *quote =
                for_doubles && field_number(activity, field) > MAX_EXACT_DOUBLE ? "\"" : "";

            json_raw(out, quote);
            json_number(out, field_number(activity, field));
            json_raw(out, quote);
        }
    }
    if (activity->unfinished)
        json_raw(out, ",\"unfinished\":true");
}
