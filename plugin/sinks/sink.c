/* The table of export formats. */
#include "plugin/sinks/sink.h"

#include <string.h>

#define TEXT_APPEND(text, ...) snprintf(strchr(text, 0), sizeof(text) - strlen(text), __VA_ARGS__)

extern const struct sink_format jsonl_format, perfetto_format, chrome_format, sqlite_format,
    csv_format;

const struct sink_format *const sink_formats[] = {
    &jsonl_format, &perfetto_format, &chrome_format, &sqlite_format, &csv_format, NULL,
};

int sink_format_find(const char *name, const struct sink_format **format, error_text *error)
{
    char names[256] = "";

    for (size_t i = 0; sink_formats[i]; i++) {
        *format = sink_formats[i];
        if (!strcmp(sink_formats[i]->name, name))
            return 0;
        TEXT_APPEND(names, i ? ", %s" : "%s", sink_formats[i]->name);
    }
    return fail(error, -ENOENT, "unknown format \"%.64s\"; the formats are %s", name, names);
}

const char *sink_formats_describe(void)
{
    static char text[512];

    *text = '\0';
    for (size_t i = 0; sink_formats[i]; i++) {
        if (i)
            TEXT_APPEND(text, sink_formats[i + 1] ? ", " : " or ");
        TEXT_APPEND(text, "%s", sink_formats[i]->name);
        if (sink_formats[i]->hint)
            TEXT_APPEND(text, " (%s)", sink_formats[i]->hint);
    }
    return text;
}
