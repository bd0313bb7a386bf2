/* The ClickHouse sink: feeds the books' new rows and findings to the server. */
#pragma once

#include "plugin/watch/step_table.h"

struct clickhouse_sink;

/* It keeps `service->feed` up to date. Free it even on failure. */
int clickhouse_sink_new(struct clickhouse_sink **sink, struct service *service,
                        struct step_table *step_table, error_text *error);
/* After the books' last round. It goes on sending for a few seconds, and leaves the rest on disk.
 */
void clickhouse_sink_free(struct clickhouse_sink *sink);
