/* Runs the wait graph on one mean step of a whole job, to choose the ranks that are worth reading.
 */
#include "plugin/verdict/model/slowdowns.h"

const struct judged_job *sums_job(const struct verdict *verdict)
{
    if (!verdict->sums)
        return NULL;
    BUFFER_EACH(struct judged_job *const, job, &verdict->sums->jobs)
        if ((*job)->role_count)
            return *job;
    return NULL;
}

/* Ranks of its role that are no busier than the typical one, so that the sample's median is too. */
static void add_peers(const struct search *search, const struct role *role, size_t count,
                      struct buffer *chosen)
{
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        const struct baseline *base = &search->baselines[*rank];

        if (count && base->peer != NO_INDEX &&
            row_busy_ns(search_row(search, *rank, 0)) <=
                row_busy_ns(search_row(search, base->peer, 0))) {
            verdict_append(search->verdict, chosen, rank, sizeof(*rank));
            count--;
        }
    }
}

static void add_host_mates(const struct search *search, uint32_t suspect, struct buffer *chosen)
{
    const struct judged_job *job = search->job;
    size_t count = 0;

    for (uint32_t r = 0; r < job->stepping_count && count < MAX_GROUP_MATES; r++)
        if (!strcmp(job->stepping[r]->trainer.host, job->stepping[suspect]->trainer.host)) {
            verdict_append(search->verdict, chosen, &r, sizeof(r));
            count++;
        }
}

/* The members of its small groups, and its whole pipeline. */
static void add_group_mates(const struct search *search, uint32_t suspect, struct buffer *chosen)
{
    uint32_t pipeline[MAX_STAGES] = {suspect};
    size_t count = 1;

    for (size_t next = 0; next < count; next++) {
        const struct step_row *row = search_row(search, pipeline[next], 0);
        const struct segment *segments = row_segments(search->job->stepping[pipeline[next]], row);

        for (uint32_t i = 0; i < row->segment_count; i++) {
            const struct link *link = wait_graph_link(&search->graph, pipeline[next], &segments[i]);

            if (segments[i].place || !link || (next && !link->is_messages) ||
                BUFFER_COUNT(&link->members, uint32_t) > MAX_GROUP_MATES)
                continue;
            verdict_append(search->verdict, chosen, link->members.data, link->members.size);
            BUFFER_EACH(const uint32_t, member, &link->members) {
                size_t at = 0;

                while (at < count && pipeline[at] != *member)
                    at++;
                if (link->is_messages && at == count && count < MAX_STAGES)
                    pipeline[count++] = *member;
            }
        }
    }
}

/* The rank with the most time beyond its baseline, which `excess_ns` then forgets. */
static uint32_t take_suspect(const struct search *search)
{
    uint32_t most = 0;

    for (uint32_t r = 1; r < search->job->stepping_count; r++)
        most = search->excess_ns[r] > search->excess_ns[most] ? r : most;
    search->excess_ns[most] = 0;
    return most;
}

static void choose(struct search *search, struct buffer *chosen)
{
    const struct judged_job *job = search->job;

    links_list_suspects(search, chosen);
    for (size_t r = 0; r < job->stepping_count; r++)
        search->excess_ns[r] = row_busy_ns(search_row(search, r, 0)) - search->baselines[r].busy_ns;
    for (size_t i = 0; i < MAX_SUSPECTS; i++) {
        uint32_t suspect = take_suspect(search);
        size_t size = chosen->size;

        verdict_append(search->verdict, chosen, &suspect, sizeof(suspect));
        if (!i)
            add_host_mates(search, suspect, chosen);
        size_t suspects = (chosen->size - size) / sizeof(suspect);
        add_peers(search, &job->roles[job->rank_roles[suspect]],
                  suspects + (size_t)2 * MAX_SUSPECTS, chosen);
        if (i < SEVERAL)
            add_group_mates(search, suspect, chosen);
    }
    for (size_t i = 0; i < MIN(job->role_count, MAX_STAGES); i++)
        add_peers(search, &job->roles[i], SEVERAL, chosen);
}

static void find_in_job(struct verdict *sums, struct judged_job *job, struct buffer *ranks)
{
    struct buffer chosen = {0};
    struct search search;

    job->uses[0] = STEP_JUDGED;
    if (search_open(&search, sums, job) && waiters_find(&search))
        choose(&search, &chosen);
    else
        sums->is_out_of_memory = true;
    BUFFER_EACH(const uint32_t, rank, &chosen)
        verdict_append(sums, ranks, &job->stepping[*rank]->trainer.rank, sizeof(uint32_t));
    buffer_free(&chosen);
    search_close(&search);
}

int verdict_find_suspects(struct verdict *sums, struct buffer *ranks, error_text *error)
{
    jobs_gather(sums);
    BUFFER_EACH(struct judged_job *, job, &sums->jobs) {
        steps_match(sums, *job, false);
        if (!sums->is_out_of_memory && (*job)->step_count == 1)
            find_in_job(sums, *job, ranks);
    }
    return sums->is_out_of_memory ? fail_memory(error) : 0;
}

bool sums_have_all_ranks(const struct verdict *verdict)
{
    const struct judged_job *whole = sums_job(verdict);

    return whole && whole->stepping_count >= whole->world_size;
}
