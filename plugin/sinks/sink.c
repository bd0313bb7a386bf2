/* The table of export formats. */
#include "plugin/sinks/sink.h"

#include <string.h>

#define FORMAT_COUNT (COUNT_OF(sink_formats) - 1)

extern const struct sink_format jsonl_format, perfetto_format, chrome_format, sqlite_format,
    csv_format;

const struct sink_format *const sink_formats[] = {
    &jsonl_format, &perfetto_format, &chrome_format, &sqlite_format, &csv_format, NULL,
};

static void append(char *out, size_t size, const char *format, const char *text)
{
    size_t used = strlen(out);

    snprintf(out + used, size - used, format, text);
}

int sink_format_find(const char *name, const struct sink_format **format, error_text *error)
{
    char names[256] = "";

    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        *format = sink_formats[i];
        if (!strcmp(sink_formats[i]->name, name))
            return 0;
        append(names, sizeof(names), i ? ", %s" : "%s", sink_formats[i]->name);
    }
    return fail(error, -ENOENT, "unknown format \"%.64s\"; the formats are %s", name, names);
}

/* The first row is the plainest format, and the help names it last. */
void sink_formats_describe(char *out, size_t size)
{
    *out = '\0';
    for (size_t i = 1; i < FORMAT_COUNT; i++) {
        append(out, size, i > 1 ? ", %s" : "%s", sink_formats[i]->name);
        if (sink_formats[i]->hint)
            append(out, size, " (%s)", sink_formats[i]->hint);
    }
    append(out, size, " or %s", sink_formats[0]->name);
}
