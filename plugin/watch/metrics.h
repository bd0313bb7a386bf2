/* The metrics that are made from the step table. docs/fleet.md lists them. */
#pragma once

#include "plugin/watch/step_table.h"

#include <rankscope/monitor.h>

/* Gives all of them in one call, those of one name together. False when out of memory. */
bool metrics_report(const struct step_table *table, rankscope_metrics_fn report, void *context);
