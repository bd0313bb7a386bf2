/* Where a rank's steps went, by phase. */
#pragma once

#include "plugin/verdict/verdict.h"

struct step_phases {
    double ns[PHASE_COUNT]; /* in all its rows */
    size_t row_count;
    bool has_passes; /* without them, all but the loader and communication is PHASE_OTHER */
};

/* Where the device was timed, passes and optimizers get the device's time. */
void step_phases_add_row(struct step_phases *sum, const struct rank_steps *rank,
                         const struct step_row *row);
/* The training thread's own time, whatever its device did. */
void step_phases_add_host_row(struct step_phases *sum, const struct rank_steps *rank,
                              const struct step_row *row);
/* Adds the judged steps of the rank with that index in `stepping`, or all if none was judged. */
void step_phases_add_rank(struct step_phases *sum, const struct judged_job *job, size_t rank);
/* Of all the job's ranks if `role` is NULL. */
struct step_phases step_phases_of_role(const struct judged_job *job, const struct role *role);

static inline double step_phases_mean_ns(const struct step_phases *sum, enum phase phase)
{
    return sum->ns[phase] / (double)MAX(sum->row_count, 1);
}

double step_phases_step_ns(const struct step_phases *sum);
/* A mean step's time outside the passes, the optimizer, the loader and communication. */
double step_phases_outside_ns(const struct step_phases *sum);
