/* The table of export formats. */
#include "plugin/sinks/sink.h"

#include <string.h>

static const struct sink_format *const formats[] = {
    &jsonl_format, &perfetto_format, &chrome_format, &sqlite_format, &csv_format,
};

const struct sink_format *sink_format_named(const char *name, error_text *error)
{
    char known[128];
    size_t used = 0;

    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (!strcmp(formats[i]->name, name))
            return formats[i];
        used += (size_t)snprintf(known + used, sizeof(known) - used, "%s%s", i ? ", " : "",
                                 formats[i]->name);
    }
    error_format(error, "unknown format \"%.64s\"; the formats are %s", name, known);
    return NULL;
}
