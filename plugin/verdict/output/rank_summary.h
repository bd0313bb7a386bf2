/* Summaries of one rank and of one job, shared by the HTML report and `rankscope top`. */
#pragma once

#include "plugin/verdict/verdict.h"

enum blame {
    BLAME_NONE,
    BLAME_HIT,  /* the rank is among those that a finding affects */
    BLAME_NAMED /* a finding names this rank */
};

/* Totals over some of a rank's steps. */
struct rank_summary {
    const struct rank_steps *rank_steps;
    enum blame blame;
    enum cause cause; /* of the worst finding with that blame */
    size_t step_count;
    int64_t wall_ns, busy_ns, parts[PART_COUNT];
    int64_t device_ns; /* of its device's work */
};

/* The time in which the rank did not wait for its peers, as the verdict counts it. */
int64_t rank_summary_busy_ns(const struct step_row *row);
/* 0 if the device was not watched. Before a verdict, waits that were not timed count as work. */
int64_t rank_summary_device_ns(const struct step_row *row);
void rank_summary_add(struct rank_summary *summary, const struct step_row *row);
/* Sums the judged steps since `since_ns`, or all the rank's finished steps if there are none. */
struct rank_summary rank_summary_of(const struct verdict *verdict, const struct judged_job *job,
                                    const struct rank_steps *rank_steps, int64_t since_ns);
/* For qsort: blamed ranks first, then those with the most busy time per step. */
int rank_summary_order(const void *left, const void *right);

/* As verdict_each_line(), but for one job, and without the notes about the input files. */
void verdict_each_line_of(const struct verdict *verdict, const struct judged_job *job,
                          verdict_line_fn on_line, void *context);
