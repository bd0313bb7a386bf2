/* Which old steps are kept as a baseline. They are chosen by number, so all ranks keep the same. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A rank's first steps, and at most so many of those between them and the latest. */
#define BASELINE_FIRST_STEPS 64
#define BASELINE_SAMPLE_STEPS 256

/* Consecutive steps of the sample. Single steps would all meet a task that comes every 2^n. */
#define SAMPLE_RUN_STEPS 7
#define SAMPLE_LEVELS 62

/* One run of steps in 2^level is. */
static inline bool step_is_in_sample(uint64_t number, unsigned level)
{
    return level < SAMPLE_LEVELS && number / SAMPLE_RUN_STEPS % (UINT64_C(1) << level) == 0;
}
