/* Adds up the samples of some steps, and finds the code whose time differs between two such sums.
 */
#pragma once

#include "plugin/verdict/model/step_phases.h"
#include "proto/record/frames.h"

#define SAMPLE_TYPE_COUNT (CONTRIBUTION_TYPE_COUNT - CONTRIBUTION_SAMPLE)
#define SAMPLES_OF(type) (1U << ((type)-CONTRIBUTION_SAMPLE))
#define SAMPLES_OF_TRAINING (SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_THREAD) - 1)

enum sample_state {
    IN_ANY_STATE,
    WHILE_RUNNING,
    WHILE_ASLEEP,
};

/* The sum of their weights and of their squares. A weight is the time that a sample stands for. */
struct samples {
    double ns, squares;
};

struct profile_site {
    struct entry entry; /* by `site` */
    const struct contributor *site;
    struct samples by_type[SAMPLE_TYPE_COUNT];
};

/* Set the first three members, and zero the rest. */
struct profile {
    unsigned types; /* of SAMPLES_OF() */
    enum sample_state state;
    const char *root; /* if set, only stacks that begin with this function */

    struct table sites;
    struct step_phases phases;
    struct samples all[SAMPLE_TYPE_COUNT]; /* of its rows, also those that it leaves out */
    const struct rank_steps *rank;         /* of the latest row, */
    double rank_ns;                        /* and the length of its rows so far */
    bool is_out_of_memory;
};

void profile_add_row(struct profile *profile, const struct rank_steps *rank,
                     const struct step_row *row);
/* Adds the rank's judged steps among those from `first` to before `end`. */
void profile_add_steps(struct profile *profile, const struct judged_job *job, size_t rank,
                       size_t first, size_t end);
/* A site's time in a mean row. A phase's length is exact, and its samples only divide it. */
double profile_site_ns(const struct profile *profile, const struct profile_site *site);
bool profile_has_samples(const struct profile *profile);
void profile_free(struct profile *profile);

/* A function of the job's own code with the calls that it makes into libraries, or a part of it. */
struct code_change {
    struct entry entry;
    /* Of each profile, in a mean row. The error is that of sampling, as a variance. */
    double ns[2], variance;
    const struct contributor *site; /* the largest of the first profile, or else of the second */
    double site_ns;
    struct samples by_type[2][SAMPLE_TYPE_COUNT];
};

/* These fill a table of struct code_change, and are false when out of memory. */
bool profiles_compare(const struct profile *profile, const struct profile *other,
                      struct table *functions);
/* Divides one of those functions by the library function that it calls, and what that waits on. */
bool profiles_compare_calls(const struct profile *profile, const struct profile *other,
                            const struct code_change *function, struct table *calls);
/* The function that has most surely more time than in `other`, and in it the line that has. Returns
 * that line's largest site, or NULL. */
const struct contributor *profile_find_excess(const struct profile *profile,
                                              const struct profile *other);
/* The innermost function of the job's own that has `least_ns` of a mean row, with all that it
 * calls. Gives its largest site, and the length of that stack through its frame. */
struct caller {
    struct entry entry;
    const struct contributor *site, *last_site;
    double ns, site_ns;
    int depth, length;
};
struct caller profile_find_caller(const struct profile *profile, double least_ns);
/* Of a thread's latest sample, or of a site. `who` may be NULL. */
struct place place_of(const struct contributor *who);
