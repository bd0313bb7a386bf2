/*
 * Between two timing events, a device that ran out of work looks like one whose work took longer.
 * Where a thread that launches the work was stalled meanwhile, the stall gets that time.
 */
#include "plugin/verdict/model/slowdowns.h"

static const enum share stalls[] = {
    SHARE_STOPPED, SHARE_GC,         SHARE_THROTTLED, SHARE_FOREIGN_CPU,  SHARE_SWAP,
    SHARE_RECLAIM, SHARE_COMPACTION, SHARE_IO,        SHARE_MAJOR_FAULTS, SHARE_SLEEP};

/* By share. A wait for a CPU counts only as far as processes outside the job held it. */
static void sum_stalls(const struct rank_steps *rank, const struct step_row *row,
                       double ns[SHARE_COUNT])
{
    double strangers_ns = 0;

    memset(ns, 0, SHARE_COUNT * sizeof(*ns));
    EACH_CONTRIBUTION(item, rank, row) {
        const struct contributor *who = item->contributor;

        if (item->type == CONTRIBUTION_HELD_WORKER && !who->is_own && !who->job_rank)
            strangers_ns += item->ns;
        if (item->type < SHARE_COUNT && who->pid == rank->trainer.pid &&
            (who->tid == rank->tid || thread_launches_work(who->comm)))
            ns[item->type] += item->ns;
    }
    ns[SHARE_FOREIGN_CPU] = MIN(ns[SHARE_FOREIGN_CPU], strangers_ns);
}

static void charge_rank(const struct search *search, uint32_t rank, double usual_ns)
{
    const struct rank_steps *steps = search->job->stepping[rank];
    double least_ns = LEAST_SHARE / 2 * search->usual_ns;
    double ns[SHARE_COUNT], harmless_ns[SHARE_COUNT] = {0}, usual_count = 0;

    for (size_t i = 0; i < search->count; i++) {
        if (search_row(search, rank, i)->shares[SHARE_KERNELS] > usual_ns + least_ns)
            continue;
        sum_stalls(steps, search_row(search, rank, i), ns);
        for (size_t s = 0; s < COUNT_OF(stalls); s++)
            harmless_ns[stalls[s]] += ns[stalls[s]];
        usual_count++;
    }
    for (size_t i = 0; i < search->count; i++) {
        struct step_row *row = search_row(search, rank, i);

        if (row->kernels || row->shares[SHARE_KERNELS] <= usual_ns + least_ns)
            continue;
        sum_stalls(steps, row, ns);
        for (size_t s = 0; s < COUNT_OF(stalls); s++) {
            double new_ns = ns[stalls[s]] - harmless_ns[stalls[s]] / MAX(usual_count, 1);

            share_move(row, SHARE_KERNELS, stalls[s],
                       MIN(new_ns, row->shares[SHARE_KERNELS] - usual_ns));
        }
    }
}

void launch_stalls_charge(const struct search *search)
{
    const struct judged_job *job = search->job;

    if (!step_has_device(job, search->steps[search->count / 2]))
        return;
    for (size_t i = 0; i < job->role_count; i++) {
        double role_ns = role_usual_ns(search, &job->roles[i], SHARE_KERNELS);

        BUFFER_EACH(const uint32_t, rank, &job->roles[i].members)
            charge_rank(search, *rank, MIN(role_ns, search_usual_ns(search, *rank, SHARE_KERNELS)));
    }
}
