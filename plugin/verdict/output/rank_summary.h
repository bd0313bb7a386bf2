/* What the page and the live table both say of a rank, and of one job among several. */
#pragma once

#include "plugin/verdict/verdict.h"

enum blame {
    BLAME_NONE,
    BLAME_HIT, /* a finding's cause also hits it */
    BLAME_NAMED
};

/* Totals over some of a rank's steps. */
struct standing {
    const struct account *account;
    enum blame blame;
    enum cause cause; /* of the gravest finding with that blame */
    size_t step_count;
    int64_t wall_ns, busy_ns, parts[PART_COUNT];
};

/* The time in which it did not wait for its peers, as the verdict counts it. */
int64_t standing_busy_ns(const struct step_row *row);
void standing_add(struct standing *standing, const struct step_row *row);
/* Over the judged steps that began at `since_ns` or later; with none, over all that it finished. */
struct standing standing_of(const struct verdict *verdict, const struct judged_job *job,
                            const struct account *account, int64_t since_ns);
/* For qsort: the blamed first, then the busiest. */
int standing_order(const void *left, const void *right);

/* The lines that verdict_each_line() has for one job, without the notes on the input. */
void verdict_each_line_of(const struct verdict *verdict, const struct judged_job *job,
                          verdict_line_fn on_line, void *context);
