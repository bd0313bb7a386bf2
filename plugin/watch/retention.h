/* Chooses which of a rank's rows the step table keeps. */
#pragma once

#include "plugin/verdict/steps/live_builder.h"

#define RECENT_ROWS 1024
#define MAX_ONSETS 4

/* All zeros keeps what a rank that has just begun keeps. */
struct retention {
    size_t kept_rows;      /* after the last thinning */
    unsigned sample_level; /* one run of steps in 2^level is in the sample */
    /* Rows that end after this are kept if there is memory; 0 keeps none for that reason. */
    int64_t unpublished_from_ns;
    struct onset {
        uint64_t step;
        unsigned verdicts_left; /* it is kept for so many more that do not name it; 0 if unused */
    } onsets[MAX_ONSETS];
};

/* Thins the rows if enough have been added since the last time. */
void retention_apply(struct retention *retention, struct rank_steps_builder *builder);
/* For lack of memory: keeps about half of the rows. Returns false if few are left to drop. */
bool retention_halve(struct retention *retention, struct rank_steps_builder *builder);

/* After each verdict, call the first once, and then the second for each of its slowdowns. */
void retention_age_onsets(struct retention *retention);
void retention_keep_onset(struct retention *retention, uint64_t step);
