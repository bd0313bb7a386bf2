/* Reads whole rows from the database. */
#pragma once

#include "plugin/clickhouse/job_summary.h"

/*
 * Sets each chosen rank's `rank_steps` to its baseline, its window and its standstill.
 * `since_ns` gets the window's start on the lowest rank's clock, or 0 if there is no baseline.
 */
int fetch_rows(struct job_summary *summary, bool with_all_standstills, int64_t *since_ns,
               error_text *error);
