/* Adds up the samples of some steps, and finds the code whose time differs between two such sums.
 */
#pragma once

#include "plugin/verdict/verdict.h"
#include "proto/record/frames.h"

#define SAMPLES_OF(type) (1U << ((type)-CONTRIBUTION_SAMPLE))
#define SAMPLES_OF_TRAINING (SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_THREAD) - 1)

enum sample_state {
    IN_ANY_STATE,
    WHILE_RUNNING,
    WHILE_ASLEEP,
};

struct profile_site {
    struct entry entry; /* by `site` */
    const struct contributor *site;
    double ns, count;
};

/* Set the first three members, and zero the rest. */
struct profile {
    unsigned types; /* of SAMPLES_OF() */
    enum sample_state state;
    const char *root; /* if set, only stacks that begin with this function */

    struct table sites;
    double wall_ns,
        sampled_ns; /* of its rows; the latter by all samples of their training thread */
    size_t row_count;
    bool is_out_of_memory;
};

void profile_add_row(struct profile *profile, const struct rank_steps *rank,
                     const struct step_row *row);
/* Adds the rank's judged steps among those from `first` to before `end`. */
void profile_add_steps(struct profile *profile, const struct judged_job *job, size_t rank,
                       size_t first, size_t end);
/* What a site's `ns` must be multiplied by to give its time in a mean row. */
double profile_scale(const struct profile *profile);
void profile_free(struct profile *profile);

/* A function of the job's own code, with the calls that it makes into libraries. */
struct function_change {
    struct entry entry;
    /* Of each profile, in a mean row. The error is that of sampling, as a variance. */
    double ns[2], variance;
    const struct profile_site *site; /* the largest of the first profile, or else of the second */
};

/* Fills a table of struct function_change. `other` may be NULL. False when out of memory. */
bool profiles_compare(const struct profile *profile, const struct profile *other,
                      struct table *functions);
/* The function that has most surely more time than in `other`, and in it the line that has. Returns
 * that line's largest site, or NULL, and sets `*excess_ns` to the function's in a mean row. */
const struct contributor *profile_find_excess(const struct profile *profile,
                                              const struct profile *other, double *excess_ns);
/* Of a thread's latest sample, or of a site. `who` may be NULL. */
struct place place_of(const struct contributor *who);
