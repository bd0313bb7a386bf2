/* Writes a record's fields as JSON. */
#include "plugin/sinks/fields.h"

#include <stdlib.h>

static void write_holders(FILE *out, const activity_t *activity)
{
    for (uint32_t i = 0; i < activity->holder_count; i++) {
        json_raw(out, i ? "},{\"pid\":" : "[{\"pid\":");
        json_number(out, activity->holders[i].pid);
        json_text_member(out, "comm", activity->holders[i].comm);
        json_number_member(out, "heldNs", activity->holders[i].held_ns);
    }
    json_raw(out, "}]");
}

static void write_ranks(FILE *out, const activity_t *activity)
{
    json_raw(out, "[");
    for (uint32_t i = 0; i < activity->rank_count; i++) {
        json_raw(out, i ? "," : "");
        json_number(out, activity->ranks[i]);
    }
    json_raw(out, "]");
}

static void write_list(FILE *out, const activity_t *activity, const struct field *field)
{
    (field->type == FIELD_RANKS ? write_ranks : write_holders)(out, activity);
}

char *field_list_to_json(const activity_t *activity, const struct field *field)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    if (!out)
        return NULL;
    write_list(out, activity, field);
    bool failed = ferror(out);
    if (!fclose(out) && !failed)
        return text;
    free(text);
    return NULL;
}

void fields_write_json(FILE *out, const activity_t *activity, bool quotes_large)
{
    FIELD_EACH(field, activity->kind) {
        if (field_is_left_out(activity, field))
            continue;
        json_key(out, field->label);
        if (field_as_text(activity, field)) {
            json_string(out, field_as_text(activity, field));
        } else if (field_is_list(field)) {
            write_list(out, activity, field);
        } else if (field->type == FIELD_BOOL) {
            json_raw(out, field_number(activity, field) ? "true" : "false");
        } else {
            uint64_t number = field_number(activity, field);
            const char *quote = quotes_large && number > MAX_EXACT_DOUBLE ? "\"" : "";

            json_raw(out, quote);
            json_number(out, number);
            json_raw(out, quote);
        }
    }
    if (activity->unfinished)
        json_raw(out, ",\"unfinished\":true");
}
