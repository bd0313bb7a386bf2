/*
 * Each rank is busy, begins operations, and needs them to have ended. A collective ends one
 * transfer after its last member began it, and so does a receive. A send waits for nobody. Only
 * the last operation of a segment is a dependency, and it carries the whole segment's transfer.
 */
#include "plugin/verdict/model/replay.h"

#include "plugin/verdict/model/series.h"
#include "plugin/verdict/private.h"

#include <math.h>

struct replay_event {
    uint32_t rank, node;
    bool is_end, is_receive;
};

struct replay_node {
    uint32_t by_end;         /* a rank's nodes, in the order in which it needs them to end */
    uint32_t next_blocked;   /* a rank that is blocked on the same operation */
    double start_ns, end_ns; /* how long the rank has been busy in the step by then */
    double began_ns;         /* on the replay's clock */
};

struct replay_rank {
    uint32_t started, ended; /* of its nodes */
    double busy_ns, done_ns; /* in the step, and so far */
    double now_ns;
};

struct replay_operation {
    uint32_t missing; /* starts that it still depends on */
    uint32_t blocked; /* a rank that needs it, or NO_INDEX */
    double ready_ns;
};

static float needed_ns(const struct segment *segment)
{
    return is_background(segment) ? (float)MAX_TIME_NS : segment->end_ns;
}

/* NULL for a node that depends on nothing, and that nothing depends on. */
static struct replay_operation *operation_of(const struct replay *replay, uint32_t node)
{
    const struct wait_graph *graph = replay->graph;
    uint32_t index = graph->nodes[node];

    return index != NO_INDEX && graph->operations[index].is_matched ? &replay->operations[index]
                                                                    : NULL;
}

/* An insertion sort, as most operations end in the order in which they began. */
static void sort_ends(struct replay_node *nodes, const struct segment *segments, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t at = i;

        for (; at && needed_ns(&segments[nodes[at - 1].by_end]) > needed_ns(&segments[i]); at--)
            nodes[at].by_end = nodes[at - 1].by_end;
        nodes[at].by_end = i;
    }
}

static void schedule_start(struct replay *replay, uint32_t rank, size_t *ready_count)
{
    uint32_t index = replay->ranks[rank].started++;
    uint32_t node = replay->graph->first_nodes[rank] + index;
    struct replay_operation *operation = operation_of(replay, node);
    bool is_receive = graph_segments(replay->graph, rank)[index].kind == SEGMENT_RECEIVE;

    if (!operation)
        return;
    replay->events[replay->event_count++] = (struct replay_event){rank, node, false, is_receive};
    if (is_receive || !operation->missing || --operation->missing)
        return;
    for (uint32_t other = operation->blocked; other != NO_INDEX;
         other = replay->nodes[replay->graph->first_nodes[other]].next_blocked)
        replay->ready[(*ready_count)++] = other;
}

/* Adds the rank's events, until it needs an operation that others have yet to begin. */
static void schedule_rank(struct replay *replay, uint32_t rank, size_t *ready_count)
{
    const struct wait_graph *graph = replay->graph;
    const struct segment *segments = graph_segments(graph, rank);
    struct replay_rank *state = &replay->ranks[rank];
    uint32_t first = graph->first_nodes[rank], count = graph->first_nodes[rank + 1] - first;

    while (state->ended < count) {
        uint32_t index = replay->nodes[first + state->ended].by_end;
        struct replay_operation *operation = operation_of(replay, first + index);

        if (state->started <= index ||
            (state->started < count &&
             segments[state->started].start_ns < needed_ns(&segments[index]))) {
            schedule_start(replay, rank, ready_count);
        } else if (operation && operation->missing) {
            replay->nodes[first].next_blocked = operation->blocked;
            operation->blocked = rank;
            return;
        } else {
            if (operation)
                replay->events[replay->event_count++] = (struct replay_event){
                    rank, first + index, true, segments[index].kind == SEGMENT_RECEIVE};
            state->ended++;
        }
    }
}

/* A broadcast, say, does not wait for all, and so can seem to close a cycle. */
static size_t release(struct replay *replay, uint32_t rank)
{
    uint32_t first = replay->graph->first_nodes[rank];
    struct replay_operation *operation =
        operation_of(replay, first + replay->nodes[first + replay->ranks[rank].ended].by_end);
    size_t count = 0;

    operation->missing = 0;
    for (uint32_t other = operation->blocked; other != NO_INDEX;
         other = replay->nodes[replay->graph->first_nodes[other]].next_blocked)
        replay->ready[count++] = other;
    return count;
}

/* A topological sort of the step's events. */
static void schedule(struct replay *replay)
{
    const struct wait_graph *graph = replay->graph;
    size_t rank_count = graph->job->stepping_count, ready_count = 0;

    replay->build = graph->build;
    replay->event_count = 0;
    for (size_t i = 0; i < graph->operation_count; i++)
        replay->operations[i] = (struct replay_operation){
            .missing =
                graph->operations[i].link->is_messages ? 1 : graph->operations[i].member_count,
            .blocked = NO_INDEX};
    for (uint32_t r = 0; r < rank_count; r++) {
        sort_ends(replay->nodes + graph->first_nodes[r], graph_segments(graph, r),
                  graph->first_nodes[r + 1] - graph->first_nodes[r]);
        replay->ranks[r] = (struct replay_rank){0};
        replay->ready[ready_count++] = r;
    }
    for (uint32_t r = 0; r < rank_count;) {
        while (ready_count) {
            uint32_t rank = replay->ready[--ready_count];

            schedule_rank(replay, rank, &ready_count);
        }
        if (replay->ranks[r].ended < graph->first_nodes[r + 1] - graph->first_nodes[r])
            ready_count = release(replay, r);
        else
            r++;
    }
}

/* How long the rank is busy between the start of segment `i` and that of the one before. */
static double part_ns(const struct segment *segments, uint32_t count, uint32_t i, double busy_ns)
{
    return busy_ns * MAX(0, (i < count ? segments[i].start_share : 1) -
                                (i ? segments[i - 1].start_share : 0));
}

/* The parts with a pipeline's forward and backward passes, which lie around its messages. */
static struct range find_passes(const struct segment *segments, uint32_t count)
{
    struct range passes = {0};

    for (uint32_t i = 0; i < count; i++) {
        if (segments[i].kind == SEGMENT_COLLECTIVE)
            continue;
        if (!passes.end && segments[i].kind == SEGMENT_RECEIVE)
            passes.first = i + 1;
        passes.end = i + 1 + (segments[i].kind == SEGMENT_RECEIVE);
    }
    return passes;
}

/* Takes up to `ns` from the parts in proportion to their weights, and returns the rest. */
static double take_from_parts(double *parts_ns, const double *weights, struct range range,
                              double ns, double most_ns)
{
    double taken_ns = MAX(-most_ns, MIN(ns, most_ns)), sum = 0;

    for (size_t i = range.first; i < range.end; i++)
        sum += weights[i];
    for (size_t i = range.first; sum >= 1 && i < range.end; i++)
        parts_ns[i] -= taken_ns * weights[i] / sum;
    return sum >= 1 ? ns - taken_ns : ns;
}

/* Sets `parts_ns`, which has one more than the row has segments, to what they would be. */
static void change_parts(const struct replay *replay, uint32_t rank, double *parts_ns)
{
    const struct step_row *row = job_row(replay->graph->job, rank, replay->graph->step);
    const struct row_of_rank *usual = &replay->usual_rows[rank];
    const struct segment *segments = graph_segments(replay->graph, rank);
    double ns = replay->saved_ns[rank], busy_ns = row_busy_ns(row), unusual_ns = 0, passes_ns = 0;
    double usual_ns[MAX_SEGMENTS_OF_ROW + 1], weights[MAX_SEGMENTS_OF_ROW + 1];
    const uint32_t count = row->segment_count;
    const struct range all = {0, count + 1}, passes = find_passes(segments, count);

    for (uint32_t i = 0; i <= count; i++)
        parts_ns[i] = part_ns(segments, count, i, busy_ns);
    if (!ns)
        return;
    for (uint32_t i = 0; i <= count; i++) {
        usual_ns[i] =
            usual->row->segment_count == count
                ? part_ns(row_segments(usual->rank, usual->row), count, i, row_busy_ns(usual->row))
                : parts_ns[i];
        weights[i] = MAX(0, ns > 0 ? parts_ns[i] - usual_ns[i] : usual_ns[i] - parts_ns[i]);
        unusual_ns += weights[i];
    }
    ns = take_from_parts(parts_ns, weights, all, ns, unusual_ns);
    for (uint32_t i = 0; i <= count; i++) {
        weights[i] = MIN(parts_ns[i], usual_ns[i]);
        passes_ns += i >= passes.first && i < passes.end ? weights[i] : 0;
    }
    take_from_parts(parts_ns, weights, passes_ns > MAX(ns, busy_ns / 4) ? passes : all, ns,
                    INFINITY);
    for (uint32_t i = 0; i <= count; i++)
        parts_ns[i] = MAX(0, parts_ns[i]);
}

static void place_nodes(struct replay *replay, uint32_t rank)
{
    const struct segment *segments = graph_segments(replay->graph, rank);
    const uint32_t *first = &replay->graph->first_nodes[rank];
    struct replay_node *nodes = replay->nodes + first[0];
    double parts_ns[MAX_SEGMENTS_OF_ROW + 1] = {0}, busy_ns = 0;
    uint32_t count = first[1] - first[0];

    change_parts(replay, rank, parts_ns);
    for (uint32_t i = 0; i < count; i++)
        nodes[i].start_ns = busy_ns += parts_ns[i];
    replay->ranks[rank].busy_ns = busy_ns + parts_ns[count];
    for (uint32_t i = 0; i < count; i++) {
        float share = is_background(&segments[i]) ? 1 : segments[i].end_share;
        uint32_t before = i;

        while (before + 1 < count && segments[before + 1].start_share < share)
            before++;
        double length = part_ns(segments, count, before + 1, 1);
        double into = MIN(MAX(0, share - segments[before].start_share), length);
        nodes[i].end_ns =
            nodes[before].start_ns + (into ? parts_ns[before + 1] * into / length : 0);
    }
}

/* Returns when the last rank ends it. */
static double run_once(struct replay *replay)
{
    const struct wait_graph *graph = replay->graph;
    double end_ns = 0;

    for (size_t i = 0; i < graph->operation_count; i++)
        replay->operations[i].ready_ns = 0;
    for (size_t i = 0; i < replay->event_count; i++) {
        const struct replay_event *event = &replay->events[i];
        struct replay_node *node = &replay->nodes[event->node];
        const struct operation_match *match = &graph->operations[graph->nodes[event->node]];
        struct replay_operation *operation = &replay->operations[graph->nodes[event->node]];
        struct replay_rank *rank = &replay->ranks[event->rank];
        double busy_ns = MAX(rank->done_ns, event->is_end ? node->end_ns : node->start_ns);
        /* Where members are missing, even the shortest span may be a wait for them. */
        double share = match->link->is_whole ? replay->transfer_share[match->link->index] : 0;

        rank->now_ns += busy_ns - rank->done_ns;
        rank->done_ns = busy_ns;
        if (event->is_end)
            rank->now_ns =
                MAX(rank->now_ns,
                    MAX(MAX(node->began_ns, operation->ready_ns) + share * match->transfer_ns,
                        event->is_receive ? operation->ready_ns + share * match->latency_ns : 0));
        else
            node->began_ns = rank->now_ns;
        if (!event->is_end && !event->is_receive)
            operation->ready_ns = MAX(operation->ready_ns, rank->now_ns);
    }
    for (size_t r = 0; r < graph->job->stepping_count; r++) {
        struct replay_rank *rank = &replay->ranks[r];

        rank->now_ns += MAX(0, rank->busy_ns - rank->done_ns);
        rank->done_ns = 0;
        end_ns = MAX(end_ns, rank->now_ns);
    }
    return end_ns;
}

double replay_step_ns(struct replay *replay, size_t step)
{
    wait_graph_build(replay->graph, step);
    if (replay->build != replay->graph->build)
        schedule(replay);
    for (uint32_t r = 0; r < replay->graph->job->stepping_count; r++) {
        place_nodes(replay, r);
        replay->ranks[r].now_ns = replay->ranks[r].done_ns = 0;
    }
    /* Ranks do not begin a step together. The first run sets how far apart they begin the next. */
    double first_ns = run_once(replay);
    return run_once(replay) - first_ns;
}

void replay_clear(struct replay *replay)
{
    memset(replay->saved_ns, 0, replay->graph->job->stepping_count * sizeof(double));
    for (size_t i = 0; i < table_count(&replay->graph->links); i++)
        replay->transfer_share[i] = 1;
}

bool replay_open(struct replay *replay, struct wait_graph *graph)
{
    size_t rank_count = graph->job->stepping_count, node_count = graph->most_segments + 1;

    *replay = (struct replay){
        .graph = graph,
        .saved_ns = calloc(rank_count, sizeof(double)),
        .transfer_share = calloc(table_count(&graph->links) + 1, sizeof(double)),
        .events = calloc(2 * node_count, sizeof(*replay->events)),
        .ranks = calloc(rank_count, sizeof(*replay->ranks)),
        .operations = calloc(node_count, sizeof(*replay->operations)),
        .nodes = calloc(node_count, sizeof(*replay->nodes)),
        .ready = calloc(rank_count, sizeof(*replay->ready)),
    };
    return replay->saved_ns && replay->transfer_share && replay->events && replay->ranks &&
           replay->operations && replay->nodes && replay->ready;
}

void replay_free(struct replay *replay)
{
    free(replay->saved_ns);
    free(replay->transfer_share);
    free(replay->events);
    free(replay->ranks);
    free(replay->operations);
    free(replay->nodes);
    free(replay->ready);
}
