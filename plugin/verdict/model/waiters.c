/* Adds up the wait graph over steps: for a mean step, and who waits for a finding. */
#include "plugin/verdict/model/slowdowns.h"

bool waiters_find(struct search *search)
{
    size_t length = search->count - search->window_first;
    size_t count = MIN(length, search_count_replays(search));
    struct table *edges = &search->job->waits;
    bool ok = true;

    for (size_t i = 0; i < count; i++) {
        wait_graph_build(&search->graph,
                         search->steps[search->window_first + (2 * i + 1) * length / (2 * count)]);
        ok &= wait_graph_add_edges(&search->graph, 1 / (double)count, edges);
    }
    return ok;
}

struct edge_sums {
    struct table edges;
    bool ok;
};

static void add_sample(struct search *search, void *context, size_t at, double weight)
{
    struct edge_sums *sums = context;

    wait_graph_build(&search->graph, search->steps[at]);
    sums->ok &= wait_graph_add_edges(&search->graph, weight, &sums->edges);
}

static bool follow(const struct table *edges, double cost_ns, uint32_t *depths, size_t count,
                   struct finding *finding)
{
    if (!wait_edges_follow(edges, WAITER_SHARE * cost_ns, depths, count))
        return false;
    finding->direct_waiters = finding->indirect_waiters = 0;
    for (size_t r = 0; r < count; r++) {
        finding->direct_waiters += depths[r] == 1;
        finding->indirect_waiters += depths[r] > 1 && depths[r] != NO_INDEX;
    }
    return true;
}

/* The sums are of a mean step of all, whether the slowdown was in it or not. */
static bool count_in_sums(const struct search *search, const struct slowdown *slow,
                          struct finding *finding)
{
    const struct judged_job *whole = sums_job(search->verdict);
    uint32_t *depths = malloc(whole->stepping_count * sizeof(*depths));

    if (!depths)
        return false;
    memset(depths, 0xff, whole->stepping_count * sizeof(*depths));
    BUFFER_EACH(const uint32_t, number, &finding->ranks)
        if (job_find_rank(whole, *number) != NO_INDEX)
            depths[job_find_rank(whole, *number)] = 0;
    bool ok = follow(&whole->waits, slow->cost_ns / (double)search->count, depths,
                     whole->stepping_count, finding);
    free(depths);
    return ok;
}

bool waiters_count(struct search *search, const struct slowdown *slow, struct finding *finding)
{
    if (sums_job(search->verdict))
        return count_in_sums(search, slow, finding);
    size_t count = search->job->stepping_count;
    uint32_t *depths = calloc(count, sizeof(*depths));
    struct edge_sums sums = {.ok = depths};

    if (!depths)
        return false;
    for (uint32_t r = 0; r < count; r++)
        depths[r] = slowdown_has_member(slow, r) ? 0 : NO_INDEX;
    slowdown_each_sample(search, slow, add_sample, &sums);
    sums.ok &= follow(&sums.edges, slow->cost_ns, depths, count, finding);
    table_clear(&sums.edges);
    free(depths);
    return sums.ok;
}
