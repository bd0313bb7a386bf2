/*
 * Who waited for whom in one step. Segments are matched by their link and their place in the step.
 * The member with the shortest span came last, and that span is the transfer. No clocks are
 * compared. Ranks are indexes into the job's `stepping`.
 */
#pragma once

#include "plugin/verdict/verdict.h"

/* A group's collectives, or the messages from one rank to another. */
struct link {
    struct entry entry;
    uint32_t index;
    const char *name;
    const struct communicator *communicator; /* of one member */
    bool is_messages;
    bool is_whole;         /* the data has the steps of all its members */
    uint32_t sender;       /* of its messages, or NO_INDEX */
    struct buffer members; /* of uint32_t, in order */
    struct link *reverse;  /* the messages back, if there are any */
    float least_span_ns, least_delay_ns, most_waited_ns; /* of its messages in that build */
    size_t row_count;                                    /* of those members, that have it */
    uint32_t build;                                      /* the one that `operations` belongs to */
    uint32_t operations[MAX_SEGMENTS_OF_CHANNEL];
};

/* The segments that a link's members have at one place. */
struct operation_match {
    struct link *link;
    uint32_t member_count, count, hash;
    uint32_t last_rank; /* the sender, or the member that came last */
    float transfer_ns;  /* in which every member is held */
    float last_ns;      /* the same, of its last operation alone */
    float latency_ns;   /* of a message: from its send's start to its arrival, if that is longer */
    const struct segment *send, *receive;
    bool is_matched; /* its members agree on the number of operations */
};

struct wait_graph {
    const struct judged_job *job;
    struct table links;
    struct buffer link_list; /* of struct link *, by index */
    size_t most_segments;    /* in one step, of all ranks */

    /* Of the step that was last built. A node is one rank's segment. */
    size_t step;
    uint32_t build;
    uint32_t *first_nodes; /* by rank, and one more for the end */
    uint32_t *nodes;       /* by node: its index in `operations` */
    struct operation_match *operations;
    size_t operation_count;
};

/* Finds the job's links. False when out of memory; free it even then. */
bool wait_graph_open(struct wait_graph *graph, const struct judged_job *job, bool is_whole_job);
void wait_graph_build(struct wait_graph *graph, size_t step);
void wait_graph_free(struct wait_graph *graph);

static inline const struct segment *graph_segments(const struct wait_graph *graph, size_t rank)
{
    return row_segments(graph->job->stepping[rank], job_row(graph->job, rank, graph->step));
}

/* The rank hardly waited in it, as it ran beside its work. */
bool is_background(const struct segment *segment);

/* The link of a segment that this rank has in any of the job's steps. */
struct link *wait_graph_link(const struct wait_graph *graph, size_t rank,
                             const struct segment *segment);

/* The sum of the waits of one rank for another. */
struct wait_edge {
    struct entry entry; /* by the two ranks */
    uint32_t waiter, awaited;
    const char *group_name; /* of the longest */
    double ns, longest_ns;
};

/* Adds the built step's waits, times `weight`, to a table of struct wait_edge. */
bool wait_graph_add_edges(const struct wait_graph *graph, double weight, struct table *edges);
/*
 * `depths` has, by rank, 0 for the ranks to start from and NO_INDEX for the rest. Sets it to 1 for
 * those that wait for them for at least `least_ns`, to 2 for those that wait for these, and so on.
 */
bool wait_edges_follow(const struct table *edges, double least_ns, uint32_t *depths, size_t count);
