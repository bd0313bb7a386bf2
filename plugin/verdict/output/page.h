/* Writes a verdict as one self-contained HTML page of bounded size. */
#pragma once

#include "plugin/verdict/verdict.h"

/* Fails only when out of memory; the caller checks the stream. */
int page_write(FILE *out, const struct verdict *verdict);
/* Writes `text`, escaped for an element or a quoted attribute, between two pieces of markup. */
void page_put_text(FILE *out, const char *before, const char *text, const char *after);
/* In page_roles.c. */
int page_put_roles(FILE *out, const struct verdict *verdict, const struct judged_job *job);
error_text text_of_role(const struct judged_job *job, size_t index);
/* In page_phases.c and page_flames.c. */
void page_put_phases(FILE *out, const struct judged_job *job, size_t charted_jobs);
int page_put_flames(FILE *out, const struct verdict *verdict, const struct judged_job *job);
/* In grid.c. Writes the charts' JSON for a job that has steps. The page's budget of heat map cells
 * is divided among `charted_jobs` jobs. False when out of memory. */
bool grid_write(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                size_t charted_jobs);
