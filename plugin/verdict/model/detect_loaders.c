/*
 * Finds a slow loader that a worse fault hides. The rank never waits for a batch, since its steps
 * are so long, but its worker takes longer for a step's batches than a step would take.
 */
#include "plugin/verdict/model/slowdowns.h"

/* The time in which a worker's main thread ran, waited for I/O or chose to sleep. */
static double worker_busy_ns(const struct rank_steps *rank, const struct step_row *row,
                             const struct contributor *worker)
{
    double sum_ns = 0;

    EACH_CONTRIBUTION(item, rank, row)
        if (item->contributor == worker &&
            (item->type == SHARE_WORK || item->type == SHARE_IO || item->type == SHARE_SLEEP))
            sum_ns += item->ns;
    return sum_ns;
}

static bool has_finding_or_no_loader(const struct search *search, uint32_t rank)
{
    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped && slow->subject != SUBJECT_LINKS && slowdown_has_member(slow, rank))
            return true;
    return !search->baselines[rank].most[SHARE_DATA];
}

static bool add_worker(struct search *search, uint32_t rank, const struct contributor *worker,
                       const struct stretch *hiding, double ideal_ns)
{
    struct stretch found[MAX_EPISODES];

    for (size_t i = 0; i < search->count; i++)
        search->excess_ns[i] =
            worker_busy_ns(search->job->stepping[rank], search_row(search, rank, i), worker) -
            ideal_ns;
    if (!stretches_find(search, search->excess_ns, SHARE_DATA, found))
        return false;
    double length = (double)stretch_length(found), busy_ns = found->excess_ns + ideal_ns * length;
    /* A child that polls or spins without end is busy for as long as the step lasts. */
    if (found->hit_count < LASTING_STEPS || busy_ns > IDLE_WORKER_SHARE * found->wall_ns ||
        found->excess_ns < LEAST_IMBALANCE_SHARE * ideal_ns * length ||
        2 * stretches_overlap(found, hiding) < stretch_length(found))
        return false;
    struct slowdown slow = {.cause = CAUSE_DATALOADER,
                            .subject = SUBJECT_WORKER,
                            .share = SHARE_DATA,
                            .worst = rank,
                            .worker = worker,
                            .worker_ns = busy_ns / length,
                            .stretch = *found,
                            .cost_ns = found->excess_ns};
    verdict_append(search->verdict, &slow.members, &rank, sizeof(rank));
    search_add(search, &slow, search->excess_ns);
    return true;
}

static bool search_rank(struct search *search, uint32_t rank, const struct stretch *hiding,
                        double ideal_ns)
{
    const struct rank_steps *steps = search->job->stepping[rank];

    TABLE_EACH(contributor, thread, &steps->threads)
        if (thread->is_own && thread->tid == thread->pid && thread->pid != steps->trainer.pid &&
            add_worker(search, rank, thread, hiding, ideal_ns))
            return true;
    return false;
}

void detect_hidden_loaders(struct search *search)
{
    const struct slowdown *worst = NULL;
    size_t count = 0;

    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (!slow->is_dropped && slow->subject == SUBJECT_RANKS &&
            (!worst || slow->cost_ns > worst->cost_ns))
            worst = slow;
    if (!worst || stretch_length(&worst->stretch) < LASTING_STEPS)
        return;
    const struct stretch hiding = worst->stretch;
    double ideal_ns =
        MIN(search->usual_ns, (hiding.wall_ns - worst->cost_ns) / (double)stretch_length(&hiding));
    if (hiding.first >= MIN_STEPS)
        ideal_ns = search->usual_ns;
    for (uint32_t r = 0; r < search->job->stepping_count && count < MAX_RANKS_APART; r++)
        count += !has_finding_or_no_loader(search, r) && search_rank(search, r, &hiding, ideal_ns);
}
