/* Finds a job's links, and matches the segments of one step at a time. */
#include "plugin/verdict/model/wait_graph.h"

#include "plugin/verdict/private.h"

#include <math.h>

/* A communicator's name, as a number. */
struct group {
    struct entry entry;
    uint32_t index;
};

struct link_key {
    uint32_t group, is_messages, sender, receiver; /* global ranks, where the records have them */
};

static struct link_key key_of(const struct rank_steps *rank, const struct segment *segment)
{
    struct link_key key = {segment->communicator->job_group, segment->kind != SEGMENT_COLLECTIVE,
                           NO_PEER, NO_PEER};

    if (key.is_messages && segment->peer != NO_PEER) {
        key.sender = segment->kind == SEGMENT_SEND ? rank->trainer.rank : segment->peer;
        key.receiver = segment->kind == SEGMENT_SEND ? segment->peer : rank->trainer.rank;
    }
    return key;
}

struct link *wait_graph_link(const struct wait_graph *graph, size_t rank,
                             const struct segment *segment)
{
    const struct link_key key = key_of(graph->job->stepping[rank], segment);

    return table_find(&graph->links, &key, sizeof(key));
}

static bool number_groups(const struct judged_job *job)
{
    struct table groups = {0};
    bool ok = true;

    for (size_t r = 0; ok && r < job->stepping_count; r++)
        TABLE_EACH(communicator, own, &job->stepping[r]->communicators) {
            const char *name = table_key(own);
            struct group *group = table_get(&groups, name, strlen(name), sizeof(*group), SIZE_MAX);

            ok &= group != NULL;
            if (group && !group->index)
                group->index = (uint32_t)table_count(&groups);
            own->job_group = group ? group->index : 0;
        }
    table_clear(&groups);
    return ok;
}

static bool add_member(struct wait_graph *graph, uint32_t rank, const struct segment *segment)
{
    const struct link_key key = key_of(graph->job->stepping[rank], segment);
    struct link *link = table_find(&graph->links, &key, sizeof(key));

    if (!link) {
        link = table_add(&graph->links, &key, sizeof(key), sizeof(*link));
        if (!link || !buffer_append(&graph->link_list, &link, sizeof(void *)))
            return false;
        link->index = (uint32_t)table_count(&graph->links) - 1;
        link->name = table_key(segment->communicator);
        link->communicator = segment->communicator;
        link->is_messages = key.is_messages;
        link->sender = NO_INDEX;
    }
    link->row_count++;
    if (segment->kind == SEGMENT_SEND)
        link->sender = rank;
    const uint32_t *last = BUFFER_LAST(&link->members, uint32_t);
    return (last && *last == rank) || buffer_append(&link->members, &rank, sizeof(rank));
}

static bool is_whole(const struct link *link, bool is_whole_job)
{
    size_t count = BUFFER_COUNT(&link->members, uint32_t);

    /* With no peers in the records, the messages of several pairs cannot be told apart. */
    if (link->is_messages)
        return count == 2 && link->sender != NO_INDEX;
    if (link->communicator->member_count)
        return count >= link->communicator->member_count;
    return is_whole_job;
}

struct rank_pair {
    struct entry entry; /* by the sender and the receiver */
    struct link *link;
};

static bool find_reverses(struct wait_graph *graph)
{
    struct table pairs = {0};
    bool ok = true;

    TABLE_EACH(link, link, &graph->links) {
        if (!link->is_messages || !link->is_whole)
            continue;
        const uint32_t *members = link->members.data;
        const uint32_t key[] = {link->sender, members[members[0] == link->sender]};
        struct rank_pair *pair = table_get(&pairs, key, sizeof(key), sizeof(*pair), SIZE_MAX);

        ok &= pair != NULL;
        if (pair && (!pair->link || link->row_count > pair->link->row_count))
            pair->link = link;
    }
    TABLE_EACH(link, link, &graph->links) {
        if (!link->is_messages || !link->is_whole)
            continue;
        const uint32_t *members = link->members.data;
        const uint32_t key[] = {members[members[0] == link->sender], link->sender};
        const struct rank_pair *pair = table_find(&pairs, key, sizeof(key));

        link->reverse = pair ? pair->link : NULL;
    }
    table_clear(&pairs);
    return ok;
}

bool wait_graph_open(struct wait_graph *graph, const struct judged_job *job, bool is_whole_job)
{
    *graph = (struct wait_graph){.job = job};
    bool ok = number_groups(job);

    for (uint32_t r = 0; ok && r < job->stepping_count; r++) {
        uint32_t most = 0;

        for (size_t s = 0; s < job->step_count; s++) {
            const struct step_row *row = job_row(job, r, s);
            const struct segment *segments = row_segments(job->stepping[r], row);

            most = MAX(most, row->segment_count);
            for (uint32_t i = 0; i < row->segment_count; i++)
                ok &= segments[i].place || add_member(graph, r, &segments[i]);
        }
        graph->most_segments += most;
    }
    TABLE_EACH(link, link, &graph->links)
        link->is_whole = is_whole(link, is_whole_job);
    ok = ok && find_reverses(graph);
    graph->first_nodes = calloc(job->stepping_count + 1, sizeof(*graph->first_nodes));
    graph->nodes = calloc(graph->most_segments + 1, sizeof(*graph->nodes));
    graph->operations = calloc(graph->most_segments + 1, sizeof(*graph->operations));
    return ok && graph->first_nodes && graph->nodes && graph->operations;
}

static uint32_t get_operation(struct wait_graph *graph, size_t rank, const struct segment *segment)
{
    struct link *link = wait_graph_link(graph, rank, segment);

    if (!link || segment->place >= MAX_SEGMENTS_OF_CHANNEL)
        return NO_INDEX;
    if (link->build != graph->build) {
        link->build = graph->build;
        link->least_span_ns = link->least_delay_ns = INFINITY;
        link->most_waited_ns = 0;
        memset(link->operations, 0xff, sizeof(link->operations));
    }
    uint32_t *index = &link->operations[segment->place];
    if (*index == NO_INDEX) {
        *index = (uint32_t)graph->operation_count++;
        graph->operations[*index] = (struct operation_match){
            .link = link, .count = segment->count, .hash = segment->hash, .is_matched = true};
    }
    return *index;
}

bool is_background(const struct segment *segment)
{
    return segment->wait_ns < BACKGROUND_WAIT_SHARE * (segment->end_ns - segment->start_ns);
}

static void join(struct operation_match *operation, uint32_t rank, const struct segment *segment,
                 const struct step_row *row)
{
    float busy_ns = (float)row_busy_ns(row) * (segment->end_share - segment->start_share);
    float last_ns = segment->end_ns - segment->start_ns;

    /* A device that did not wait for it shows only that it had ended by then. */
    if (row->shares[SHARE_KERNELS] > 0 && is_background(segment))
        busy_ns = 0;
    float span_ns = segment->wait_ns + busy_ns;
    operation->last_ns = operation->member_count ? MIN(operation->last_ns, last_ns) : last_ns;
    if (!operation->member_count++ || span_ns < operation->transfer_ns) {
        operation->transfer_ns = span_ns;
        operation->last_rank = rank;
    }
    operation->is_matched &= segment->count == operation->count;
    if (segment->kind == SEGMENT_SEND)
        operation->send = segment;
    else if (segment->kind == SEGMENT_RECEIVE)
        operation->receive = segment;
}

/* Whether its messages are all like the link's first one in this step. */
static bool is_usual_message(const struct wait_graph *graph, const struct operation_match *message)
{
    uint32_t first = message->link->operations[0];

    return first != NO_INDEX && message->hash == message->count * graph->operations[first].hash;
}

static void close_operation(const struct wait_graph *graph, struct operation_match *operation)
{
    struct link *link = operation->link;

    /* Where members take turns in coming last, even the least sum of their spans has waits. */
    operation->transfer_ns =
        MIN(operation->transfer_ns, RUN_MARGIN * (float)operation->count * operation->last_ns);
    operation->is_matched &= operation->member_count == BUFFER_COUNT(&link->members, uint32_t);
    if (!link->is_messages)
        return;
    const struct segment *send = operation->send, *receive = operation->receive;
    operation->is_matched &= link->is_whole && send && receive;
    if (!operation->is_matched || !send || !receive)
        return;
    if (is_usual_message(graph, operation))
        link->least_span_ns = MIN(link->least_span_ns, operation->last_ns);
    link->least_delay_ns = MIN(link->least_delay_ns, receive->end_ns - send->start_ns);
    link->most_waited_ns = MAX(link->most_waited_ns, receive->end_ns - receive->start_ns);
}

/*
 * A send and a receive that are posted together end together, so both ends of a message may seem to
 * wait for it. The link's quickest message bounds the rest.
 *
 * A send that returns at once does not show its transfer at all. A message's delay does, if its
 * receiver was waiting, but that includes how far apart the two ranks began the step. Over a round
 * trip this cancels out, as in NTP.
 */
static void close_message(const struct wait_graph *graph, struct operation_match *message)
{
    const struct link *link = message->link, *back = link->reverse;
    float round_trip_ns = link->least_delay_ns;

    round_trip_ns += back && back->build == graph->build ? back->least_delay_ns : INFINITY;
    if (is_usual_message(graph, message))
        message->transfer_ns =
            MIN(message->transfer_ns, (float)message->count * MIN(RUN_MARGIN * link->least_span_ns,
                                                                  MAX(0, round_trip_ns)));
    if (back && !isinf(round_trip_ns))
        message->latency_ns =
            MAX(0, MIN(round_trip_ns / 2, MIN(link->most_waited_ns, back->most_waited_ns)));
}

void wait_graph_build(struct wait_graph *graph, size_t step)
{
    const struct judged_job *job = graph->job;
    uint32_t node = 0;

    if (graph->build && graph->step == step)
        return;
    graph->step = step;
    graph->build++;
    graph->operation_count = 0;
    for (uint32_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);
        const struct segment *segments = graph_segments(graph, r);

        graph->first_nodes[r] = node;
        for (uint32_t i = 0; i < row->segment_count; i++) {
            uint32_t index = graph->nodes[node++] = get_operation(graph, r, &segments[i]);

            if (index != NO_INDEX)
                join(&graph->operations[index], r, &segments[i], row);
        }
    }
    graph->first_nodes[job->stepping_count] = node;
    for (size_t i = 0; i < graph->operation_count; i++)
        close_operation(graph, &graph->operations[i]);
    for (size_t i = 0; i < graph->operation_count; i++)
        if (graph->operations[i].is_matched && graph->operations[i].link->is_messages)
            close_message(graph, &graph->operations[i]);
}

void wait_graph_free(struct wait_graph *graph)
{
    TABLE_EACH(link, link, &graph->links)
        buffer_free(&link->members);
    table_clear(&graph->links);
    buffer_free(&graph->link_list);
    free(graph->first_nodes);
    free(graph->nodes);
    free(graph->operations);
}

static bool add_edge(struct table *edges, uint32_t waiter, const struct operation_match *operation,
                     double ns)
{
    const uint32_t key[] = {waiter, operation->last_rank};
    struct wait_edge *edge = table_get(edges, key, sizeof(key), sizeof(*edge), SIZE_MAX);

    if (!edge)
        return false;
    edge->waiter = waiter;
    edge->awaited = operation->last_rank;
    edge->ns += ns;
    if (ns > edge->longest_ns) {
        edge->longest_ns = ns;
        edge->group_name = operation->link->name;
    }
    return true;
}

bool wait_graph_add_edges(const struct wait_graph *graph, double weight, struct table *edges)
{
    bool ok = true;

    for (uint32_t r = 0; r < graph->job->stepping_count; r++) {
        const struct step_row *row = job_row(graph->job, r, graph->step);
        const struct segment *segments = graph_segments(graph, r);
        const uint32_t *nodes = graph->nodes + graph->first_nodes[r];
        double all_ns = 0;

        /* Operations that are open together each count the same wait. */
        for (uint32_t i = 0; i < row->segment_count; i++)
            all_ns += segments[i].wait_ns;
        double scale = weight * MIN(1, row->shares[SHARE_PEERS] / MAX(all_ns, 1));
        for (uint32_t i = 0; i < row->segment_count; i++) {
            if (nodes[i] == NO_INDEX)
                continue;
            const struct operation_match *operation = &graph->operations[nodes[i]];
            double ns = segments[i].wait_ns - operation->transfer_ns;

            if (operation->is_matched && ns > 0)
                ok &= add_edge(edges, r, operation, scale * ns);
        }
    }
    return ok;
}

static int by_awaited(const void *left, const void *right)
{
    return ORDER(*(const uint64_t *)left, *(const uint64_t *)right);
}

/* A breadth-first search. */
bool wait_edges_follow(const struct table *edges, double least_ns, uint32_t *depths, size_t count)
{
    uint32_t *queue = calloc(count, sizeof(*queue));
    struct buffer pairs = {0}; /* of uint64_t: the awaited rank, then the waiter */
    size_t queued = 0;
    bool ok = queue;

    TABLE_EACH(wait_edge, edge, edges)
        if (edge->ns >= least_ns)
            ok &= buffer_append(&pairs, &(uint64_t){(uint64_t)edge->awaited << 32 | edge->waiter},
                                sizeof(uint64_t));
    buffer_sort(&pairs, sizeof(uint64_t), by_awaited);
    for (uint32_t r = 0; ok && r < count; r++)
        if (!depths[r])
            queue[queued++] = r;
    for (size_t next = 0; pairs.size && next < queued; next++) {
        uint64_t awaited = queue[next];
        size_t end = buffer_count_below(&pairs, sizeof(uint64_t), 0, (awaited + 1) << 32);

        for (size_t i = buffer_count_below(&pairs, sizeof(uint64_t), 0, awaited << 32); i < end;
             i++) {
            uint32_t waiter = (uint32_t)((const uint64_t *)pairs.data)[i];

            if (depths[waiter] != NO_INDEX)
                continue;
            depths[waiter] = depths[awaited] + 1;
            queue[queued++] = waiter;
        }
    }
    buffer_free(&pairs);
    free(queue);
    return ok;
}
