/* Serves the metrics over HTTP, in Prometheus's text format, to those who may see every job. */
#pragma once

#include "plugin/watch/step_table.h"

struct prometheus;

/*
 * Listens where the configuration says, and becomes a reader of the books. Free it even on failure,
 * and only when the loop has stopped for good.
 */
int prometheus_new(struct prometheus **prometheus, struct step_table *step_table,
                   error_text *error);
void prometheus_free(struct prometheus *prometheus);
