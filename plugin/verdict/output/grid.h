/* A job's ranks and steps, merged into a bounded number of cells, as JSON for the page's script. */
#pragma once

#include "plugin/verdict/verdict.h"

/* The job has matched steps. Its grid gets about a `share_count`th of a page's cells. */
void grid_write(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                size_t share_count);
