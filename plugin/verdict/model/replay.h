/*
 * How long a step would take with the same dependencies, if some ranks were busy for a different
 * time or some transfers were shorter (the what-if method of arXiv 2505.05713).
 */
#pragma once

#include "plugin/verdict/model/wait_graph.h"

struct replay {
    struct wait_graph *graph;

    /* What is put right. The caller fills these in; replay_clear() makes them change nothing. */
    double *saved_ns;       /* by rank; negative for more time */
    double *transfer_share; /* by link: how much of each transfer remains */
    /*
     * By rank: a usual step of it or of its role. Time is saved in the parts
     * of the step that are longer than in that one. Otherwise its passes change alike.
     */
    const struct row_of_rank {
        const struct rank_steps *rank;
        const struct step_row *row;
    } * usual_rows;

    /* Private. */
    uint32_t build;
    struct replay_event *events; /* in an order that respects the dependencies */
    size_t event_count;
    struct replay_rank *ranks;
    struct replay_operation *operations;
    struct replay_node *nodes;
    uint32_t *ready;
};

/* False when out of memory; free it even then. */
bool replay_open(struct replay *replay, struct wait_graph *graph);
void replay_clear(struct replay *replay);
/* The length of that step, were it repeated without end. */
double replay_step_ns(struct replay *replay, size_t step);
void replay_free(struct replay *replay);
