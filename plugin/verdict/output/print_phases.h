/* Where a step goes, for the outputs. */
#pragma once

#include "plugin/verdict/model/step_phases.h"
#include "plugin/verdict/support.h"

struct role_phases {
    struct step_phases phases;
    struct buffer ranks; /* of uint32_t; the caller frees it */
};

/* A job with too few steps for roles counts as one role, if it has any step. */
size_t job_count_roles(const struct judged_job *job);
struct role_phases role_phases_of(const struct judged_job *job, size_t index);

/* "52 ms: forward 20%, backward 41%, ..." */
error_text text_of_phases(const struct step_phases *phases);
/* These two write members of an object, each after a comma. */
void json_phase_times(FILE *out, const struct step_phases *phases);
void json_phases(FILE *out, const struct judged_job *job);
void json_rank_list(FILE *out, const struct buffer *ranks);
