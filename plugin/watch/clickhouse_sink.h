/* Passes the step table's new rows and findings to the ClickHouse writer. Runs on the loop. */
#pragma once

#include "plugin/watch/publisher.h"

struct clickhouse_sink;

/* It keeps `service->sink` up to date. Free it even on failure. */
int clickhouse_sink_new(struct clickhouse_sink **sink, struct service *service,
                        struct publisher *publisher, error_text *error);
/* Call it after the step table's last round. It may block for a few seconds to send the rest. */
void clickhouse_sink_free(struct clickhouse_sink *sink);
