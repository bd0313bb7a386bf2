/* Follows a rank's lost time to the process or thread behind it. */
#pragma once

#include "plugin/verdict/verdict.h"

struct inquiry {
    const struct rank_steps *rank;
    const struct step_row *const *rows, *const *other_rows; /* in the slowdown, and outside it */
    size_t row_count, other_count;
    enum share share;
    double excess_ns; /* of that share, in a mean row */
    int64_t after_ns; /* ranges and wakers that were last seen by then are ignored */
};

/* Each pointer may be NULL. */
struct source {
    enum cause cause;                     /* that of the share, or of what stalled `awaited` */
    const struct contributor *culprit;    /* one of the next three */
    const struct contributor *cpu_holder; /* of the training thread's CPU, or of `awaited`'s */
    const struct contributor *gil_holder;
    const struct contributor *awaited; /* it ended the training thread's waits */
    const struct contributor *range;   /* the innermost that has the lost time */
    double held_share;                 /* of the wait for a CPU, behind `cpu_holder` */
    enum share stall;                  /* of `awaited`, if `stall_ns` is not 0 */
    double stall_ns;
    bool is_per_step;
};

/* False when out of memory. */
bool source_find(const struct inquiry *inquiry, struct source *source);
/* Sets the finding's cause and culprit. */
void finding_take_source(struct finding *finding, const struct source *source);
void finding_blame(struct finding *finding, const struct contributor *culprit);

/* output/explain_source.c: adds clauses to a finding's evidence. */
void source_print(const struct rank_steps *rank, const struct source *source, FILE *evidence);
error_text text_of_contributor(const struct rank_steps *rank,
                               const struct contributor *contributor);
