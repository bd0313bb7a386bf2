/* The metrics that are made from the step table. docs/fleet.md lists them. */
#pragma once

#include "plugin/watch/publisher.h"

#include <rankscope/monitor.h>

/* Gives all of them in one call, those of one name together. False when out of memory. */
bool metrics_report(const struct publisher *publisher, rankscope_metrics_fn report, void *context);
