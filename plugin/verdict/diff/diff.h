/* What changed between two runs of a job. docs/diff.md has the method. */
#pragma once

#include "plugin/verdict/model/step_phases.h"

enum diff_outcome {
    DIFF_SAME,
    DIFF_SLOWER,
    DIFF_FASTER,
};

struct change {
    const char *kind; /* "function", "kernel" or "phase" */
    char name[256];
    const char *stack;          /* of a function, or NULL */
    double before_ns, after_ns; /* in a mean step */
};

/* Set the first two members, and zero the rest. It points into them. */
struct diff {
    const struct judged_job *jobs[2]; /* before and after */
    enum cause causes[2];             /* of each one's first finding */

    enum diff_outcome outcome;
    double steps_ns[2];
    size_t step_counts[2];
    double noise_share; /* a change in all parts alike, by less than this, counts as none */
    double own_ns;      /* the sum of the changes that the speed does not explain */
    uint32_t rank;      /* that the phases and changes are of, or NO_INDEX for the mean of all */
    struct step_phases phases[2];
    struct buffer changes; /* of struct change, the largest first */
};

/* Whether it has enough steps. */
bool diff_can_compare(const struct judged_job *job);
/* The job with the most steps, or NULL if none has enough to compare. */
const struct judged_job *diff_choose_job(const struct verdict *verdict);
/* False when out of memory. */
bool diff_compare(struct diff *diff);
/* Adds the device kernels that changed, from the two runs' files. */
int diff_add_kernels(struct diff *diff, const char *const paths[2], error_text *error);
/* Keeps the changes in order. False when out of memory. */
bool diff_add_change(struct diff *diff, const struct change *change);
/* The steps that are compared: all but the warm-up and those with lost records. */
bool diff_has_step(const struct judged_job *job, size_t step);

void diff_print(const struct diff *diff, FILE *out);
void diff_print_json(const struct diff *diff, FILE *out);
