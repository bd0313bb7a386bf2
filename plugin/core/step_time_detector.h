/*
 * Detects that a trainer's steps have grown longer, with a one-sided CUSUM, or have stopped. It
 * then asks for a check: a verdict on the job, which is far more expensive.
 */
#pragma once

#include "proto/util/base.h"

/* All zeros is a trainer that has not stepped. */
struct step_time_detector {
    uint64_t steps;
    int64_t usual_ns, latest_ns; /* moving averages of the step time: slow, and fast */
    int64_t cusum_ns;            /* the CUSUM: what recent steps have taken beyond `usual_ns` */
    int64_t stepped_ns;          /* when the last step ended */
    int64_t stall_backoff_ns;    /* how long the current stall must be for its next check */
    unsigned checks;             /* how many the current slowdown has had */
    unsigned bucket;             /* a leaky bucket: each check fills it, and each step drains it */
    bool had_first_check;
};

void step_time_detector_add_step(struct step_time_detector *detector, int64_t start_ns,
                                 int64_t end_ns);
/* Also true once early in every job, to get a check of a job that is slow from its start. */
bool step_time_detector_is_slow(const struct step_time_detector *detector);
/* Whether recent steps are well beyond the usual, whatever checks they have had. */
bool step_time_detector_has_risen(const struct step_time_detector *detector);
bool step_time_detector_is_stalled(const struct step_time_detector *detector, int64_t now_ns);
/* Notes that a check has begun. The slowdown or stall must grow to cause another check. */
void step_time_detector_note_check(struct step_time_detector *detector, int64_t now_ns);
/* Makes a stall's next check due within `within_ns`, for a stall that may yet become a hang. */
void step_time_detector_recheck_within(struct step_time_detector *detector, int64_t now_ns,
                                       int64_t within_ns);
/* Takes the current step time as the usual one, so that only a further slowdown counts. */
void step_time_detector_rebase(struct step_time_detector *detector);
