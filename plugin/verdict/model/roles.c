/*
 * Sorts ranks into roles. Ranks have one role if they make the same operations in a usual step, and
 * stand equally deep in a pipeline. Sizes are ignored, as they follow the batch.
 */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

#define SAMPLED_STEPS 9

struct role_key {
    uint64_t signature, depth;
};

struct known_role {
    struct entry entry; /* by struct role_key */
    uint32_t depth, index;
};

/* A sum, since operations that are open together may begin in any order. */
static uint64_t signature_of(const struct rank_steps *rank, const struct step_row *row)
{
    const struct segment *segments = row_segments(rank, row);
    uint64_t sum = 0;

    for (uint32_t i = 0; i < row->segment_count; i++)
        sum +=
            table_mix((uint64_t)segments[i].count << 16 | segments[i].place << 8 | segments[i].kind,
                      0x9e3779b97f4a7c15);
    return sum;
}

/* Of some evenly spread steps, the one whose operations come most often. */
static size_t find_usual_step(const struct search *search)
{
    const struct judged_job *job = search->job;
    uint64_t signatures[SAMPLED_STEPS] = {0};
    size_t best = 0, most = 0;

    for (size_t i = 0; i < SAMPLED_STEPS; i++) {
        size_t at = i * search->count / SAMPLED_STEPS, alike = 0;

        for (size_t r = 0; r < job->stepping_count; r++)
            signatures[i] += signature_of(job->stepping[r], search_row(search, r, at));
        for (size_t j = 0; j <= i; j++)
            alike += signatures[j] == signatures[i];
        if (alike > most) {
            most = alike;
            best = at;
        }
    }
    return search->steps[best];
}

/* The rank whose message this one receives before it sends any, or NO_INDEX. */
static uint32_t find_stage_before(const struct wait_graph *graph, size_t rank)
{
    const struct segment *segments = graph_segments(graph, rank), *first = NULL;
    float sends_ns = INFINITY;

    for (uint32_t i = 0; i < job_row(graph->job, rank, graph->step)->segment_count; i++) {
        if (segments[i].kind == SEGMENT_SEND)
            sends_ns = MIN(sends_ns, segments[i].start_ns);
        if (segments[i].kind == SEGMENT_RECEIVE && (!first || segments[i].end_ns < first->end_ns))
            first = &segments[i];
    }
    const struct link *link =
        first && first->end_ns <= sends_ns ? wait_graph_link(graph, rank, first) : NULL;
    return link && link->is_whole ? link->sender : NO_INDEX;
}

static uint32_t depth_of(const uint32_t *before, uint32_t rank)
{
    uint32_t depth = 0;

    for (; before[rank] != NO_INDEX; rank = before[rank])
        if (++depth == MAX_STAGES)
            return 0;
    return depth;
}

/* A rank's depth shows only in the whole job. */
static struct role_key key_of(const struct search *search, uint32_t rank, size_t step,
                              const uint32_t *before)
{
    const struct judged_job *job = search->job, *whole = sums_job(search->verdict);
    uint32_t index = whole ? job_find_rank(whole, job->stepping[rank]->trainer.rank) : NO_INDEX;

    if (whole && index != NO_INDEX)
        return (struct role_key){whole->rank_roles[index],
                                 whole->roles[whole->rank_roles[index]].stage};
    return (struct role_key){signature_of(job->stepping[rank], job_row(job, rank, step)),
                             depth_of(before, rank)};
}

static int by_depth(const void *left, const void *right)
{
    const struct known_role *a = *(struct known_role *const *)left;
    const struct known_role *b = *(struct known_role *const *)right;

    return ORDER_BY(ORDER(a->depth, b->depth), ORDER(a->index, b->index));
}

/* Numbers the roles in order of depth. */
static bool list_roles(struct judged_job *job, const struct table *known)
{
    struct buffer list = {0};
    bool ok = true;

    TABLE_EACH(known_role, role, known)
        ok &= buffer_append(&list, &role, sizeof(void *));
    buffer_sort(&list, sizeof(void *), by_depth);
    job->roles = calloc(table_count(known) + 1, sizeof(*job->roles));
    ok &= job->roles != NULL;
    BUFFER_EACH(struct known_role *, role, &list)
        if (ok) {
            (*role)->index = (uint32_t)job->role_count;
            job->roles[job->role_count++].stage = (*role)->depth;
            job->stage_count = (*role)->depth + 1;
        }
    buffer_free(&list);
    return ok;
}

bool roles_find(struct search *search)
{
    struct judged_job *job = search->job;
    size_t count = job->stepping_count, step = find_usual_step(search);
    uint32_t *before = calloc(count, sizeof(*before));
    struct known_role **own = calloc(count, sizeof(void *));
    struct table known = {0};

    job->rank_roles = calloc(count, sizeof(*job->rank_roles));
    bool ok = before && own && job->rank_roles;
    wait_graph_build(&search->graph, step);
    for (uint32_t r = 0; ok && r < count; r++)
        before[r] = find_stage_before(&search->graph, r);
    for (uint32_t r = 0; ok && r < count; r++) {
        const struct role_key key = key_of(search, r, step, before);

        own[r] = table_get(&known, &key, sizeof(key), sizeof(**own), SIZE_MAX);
        ok = own[r];
        if (ok && !own[r]->index)
            *own[r] = (struct known_role){own[r]->entry, (uint32_t)key.depth, r + 1};
    }
    ok = ok && list_roles(job, &known);
    for (uint32_t r = 0; ok && r < count; r++) {
        job->rank_roles[r] = own[r]->index;
        ok = buffer_append(&job->roles[own[r]->index].members, &r, sizeof(r));
    }
    table_clear(&known);
    free(before);
    free(own);
    return ok;
}
