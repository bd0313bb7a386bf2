/* Notices cheaply that a trainer's steps have grown longer, or have stopped. */
#pragma once

#include "proto/util/base.h"

/* All zeros is a trainer that has not stepped. */
struct step_time_detector {
    uint64_t steps;
    int64_t usual_ns, latest_ns; /* means of its steps: a slow one, and one of the last few */
    int64_t debt_ns;             /* what its latest steps have taken beyond the usual */
    int64_t stepped_ns;          /* when the last ended */
    int64_t patience_ns; /* how much longer a standstill must be than when it was last looked at */
    unsigned looks;      /* at this slowdown */
    unsigned strain;     /* grows with each look, and wears off step by step */
    bool was_looked_at;
};

void step_time_detector_add_step(struct step_time_detector *step_times, int64_t start_ns,
                                 int64_t end_ns);
/* Also true once early on, since a job may be slow from its start. */
bool step_time_detector_is_slow(const struct step_time_detector *step_times);
bool step_time_detector_stands_still(const struct step_time_detector *step_times, int64_t now_ns);
/* A verdict is being made. It will take more of the same to ask for another. */
void step_time_detector_note_look(struct step_time_detector *step_times, int64_t now_ns);
/* The standstill may yet become a hang, so it asks for a look within that time. */
void step_time_detector_look_again(struct step_time_detector *step_times, int64_t now_ns,
                                   int64_t within_ns);
/* The steps are as long as they are, and only a further change is news. */
void step_time_detector_accept(struct step_time_detector *step_times);
