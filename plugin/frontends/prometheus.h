/* Serves the metrics over HTTP, in Prometheus's text format, to those who may see every job. */
#pragma once

#include "plugin/watch/step_table.h"

struct prometheus;

/* Serves the metrics of `table`. Free `*prometheus` even on failure, but only once the event loop
 * has stopped for good. */
int prometheus_new(struct prometheus **prometheus, struct step_table *table, error_text *error);
void prometheus_free(struct prometheus *prometheus);
