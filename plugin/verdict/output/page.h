/* Writes a verdict as one self-contained HTML page of bounded size. */
#pragma once

#include "plugin/verdict/verdict.h"

/* Fails only when out of memory; the caller checks the stream. */
int page_write(FILE *out, const struct verdict *verdict);
/* In grid.c. Writes the charts' JSON for a job that has steps. The page's budget of heat map cells
 * is divided among `charted_jobs` jobs. */
void grid_write(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                size_t charted_jobs);
