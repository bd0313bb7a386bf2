/* The table that `run` ends with: each trainer's steps, its main stalls, and its losses. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/table.h"

#include <stdio.h>

/* A rankscope_activity_fn whose context is a table that starts as zeros. */
int run_summary_add(void *table, const struct rankscope_trainer *trainer,
                    const activity_t *activity);
void run_summary_print(const struct table *table, FILE *out);
