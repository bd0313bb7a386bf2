/* The records of one rank of a made-up job, and a comparison of the steps that they give. */
#pragma once

#include "plugin/verdict/steps/rank_steps.h"
#include "tests/support/check.h"

#define RANK_START_NS (1800000000 * SECOND_NS)

extern const struct rankscope_trainer sample_trainer;

/*
 * Steps of random lengths about `step_ns`, each with a loader wait, collectives and a helper
 * thread. If `hang_ns` is not 0, a last step stands in a collective for so long, and is unfinished.
 */
void rank_records_make(struct records *records, uint64_t seed, unsigned steps, int64_t step_ns,
                       int64_t hang_ns);
/* As a trace file of them would give. */
struct rank_steps *rank_records_build(const struct records *records);

/* Times that are kept as floats may differ by their rounding. */
void assert_same_row(const struct rank_steps *a, const struct step_row *row_a,
                     const struct rank_steps *b, const struct step_row *row_b);
void assert_same_steps(const struct rank_steps *a, const struct rank_steps *b);
