/* What a job's pauses have cost, by their kind. */
#pragma once

#include "plugin/verdict/private.h"

enum pause_kind {
    PAUSE_COMPILE,
    PAUSE_CHECKPOINT,
    PAUSE_EVALUATION,
    PAUSE_WORKERS, /* a loader starts its workers */
    PAUSE_KIND_COUNT,
};

struct pause_cost {
    double ns;
    size_t count, first_step, last_step; /* of the steps that have it; indexes */
    size_t worst;                        /* the rank with the most, as an index into `stepping` */
    struct buffer ranks;                 /* of uint32_t: the numbers of those with a good part */
};

/* Of the steps in the window, after the warm-up. */
struct pause_costs {
    struct pause_cost kinds[PAUSE_KIND_COUNT];
    double wall_ns;
    size_t step_count;
};

void pause_costs_find(struct verdict *verdict, const struct judged_job *job,
                      struct pause_costs *costs);
void pause_costs_free(struct pause_costs *costs);
/* The row's time in that kind of pause. */
double row_pause_kind_ns(const struct rank_steps *rank, const struct step_row *row,
                         enum pause_kind kind);
/* The innermost code of the job's own that the worst rank's samples have in those steps. */
struct place pause_find_place(const struct judged_job *job, const struct pause_cost *cost,
                              enum pause_kind kind);

/* detect_pauses.c: the pauses that no healthy job has are findings. */
void detect_costly_pauses(struct verdict *verdict, const struct judged_job *job,
                          const struct pause_costs *costs);
/* hints.c */
void hints_find(struct verdict *verdict, const struct judged_job *job,
                const struct pause_costs *costs);
