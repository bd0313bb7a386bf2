/* What the database adds up over a job's window. */
#pragma once

#include "plugin/clickhouse/job_summary.h"

/* Fills `summary->steps`. */
int sums_of_steps(struct job_summary *summary, error_text *error);
/* Sets each compared rank's `mean`, `peak_ns` and `rise_ns`. */
int sums_of_ranks(struct job_summary *summary, error_text *error);
