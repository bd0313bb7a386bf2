/* A job's ranks and steps, merged into a bounded number of cells, as JSON for the page's script. */
#pragma once

#include "plugin/verdict/verdict.h"

/* The job must have steps. The page's cells are divided among `charted_jobs` grids. */
void grid_write(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                size_t charted_jobs);
