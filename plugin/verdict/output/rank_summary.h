/* What the page and the live table both say of a rank, and of one job among several. */
#pragma once

#include "plugin/verdict/verdict.h"

enum blame {
    BLAME_NONE,
    BLAME_HIT, /* a finding's cause also hits it */
    BLAME_NAMED
};

/* Totals over some of a rank's steps. */
struct rank_summary {
    const struct rank_steps *rank_steps;
    enum blame blame;
    enum cause cause; /* of the gravest finding with that blame */
    size_t step_count;
    int64_t wall_ns, busy_ns, parts[PART_COUNT];
};

/* The time in which it did not wait for its peers, as the verdict counts it. */
int64_t rank_summary_busy_ns(const struct step_row *row);
void rank_summary_add(struct rank_summary *summary, const struct step_row *row);
/* Over the judged steps that began at `since_ns` or later; with none, over all that it finished. */
struct rank_summary rank_summary_of(const struct verdict *verdict, const struct judged_job *job,
                                    const struct rank_steps *rank_steps, int64_t since_ns);
/* For qsort: the blamed first, then the busiest. */
int rank_summary_order(const void *left, const void *right);

/* The lines that verdict_each_line() has for one job, without the notes on the input. */
void verdict_each_line_of(const struct verdict *verdict, const struct judged_job *job,
                          verdict_line_fn on_line, void *context);
