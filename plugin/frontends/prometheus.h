/* Serves the metrics over HTTP, in Prometheus's text format, to those who may see every job. */
#pragma once

#include "plugin/watch/publisher.h"

struct prometheus;

/* Serves the metrics of `publisher`. Free `*prometheus` even on failure, but only once the event
 * loop has stopped for good. */
int prometheus_new(struct prometheus **prometheus, struct publisher *publisher, error_text *error);
void prometheus_free(struct prometheus *prometheus);
