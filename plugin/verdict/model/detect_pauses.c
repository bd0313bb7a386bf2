/* Makes findings of compilations after the warm-up, and of workers that start in each epoch. */
#include "plugin/verdict/model/pause_costs.h"

#include <inttypes.h>

static struct finding make_finding(struct verdict *verdict, const struct judged_job *job,
                                   const struct pause_costs *costs, enum pause_kind kind)
{
    const struct pause_cost *cost = &costs->kinds[kind];
    const struct step_row *first = job_row(job, cost->worst, cost->first_step);
    const struct step_row *last = job_row(job, cost->worst, cost->last_step);
    size_t rank_count = BUFFER_COUNT(&cost->ranks, uint32_t);
    struct finding finding = {
        .job = job,
        .outcome = OUTCOME_SLOW,
        .rank = job->stepping[cost->worst],
        .hits_every_rank = rank_count > 1 && rank_count == job->stepping_count,
        .cost_ns = whole_ns(cost->ns),
        .gain_ns = whole_ns(cost->ns),
        .first_index = cost->first_step,
        .end_index = cost->last_step + 1,
        .place = pause_find_place(job, cost, kind),
        .direct_waiters = (uint32_t)(job->stepping_count - rank_count),
    };

    finding_set_steps(&finding, first, last);
    verdict_append(verdict, &finding.ranks, cost->ranks.data, cost->ranks.size);
    if (cost->count >= SEVERAL && last->number > first->number &&
        (last->number - first->number) % (cost->count - 1) == 0)
        finding.period_steps = (last->number - first->number) / (cost->count - 1);
    finding.period_steps = finding.period_steps > 1 ? finding.period_steps : 0;
    finding.headline = verdict_printf(
        verdict, "%s in %zu of steps %" PRIu64 " to %" PRIu64 ", which is %.0f%% of the time",
        TIME(cost->ns), cost->count, first->number, last->number, 100 * cost->ns / costs->wall_ns);
    finding.who = text_of_blamed(verdict, &finding);
    return finding;
}

/* A healthy job compiles again, on all its ranks, for its first evaluation and its last batch. */
static void detect_compilation(struct verdict *verdict, const struct judged_job *job,
                               const struct pause_costs *costs)
{
    const struct pause_cost *cost = &costs->kinds[PAUSE_COMPILE];
    bool is_on_all = BUFFER_COUNT(&cost->ranks, uint32_t) == job->stepping_count;

    if (cost->ns < MAX(LEAST_STALL_NS, LEAST_SHARE * costs->wall_ns) ||
        (is_on_all && cost->count < SEVERAL))
        return;
    struct finding finding = make_finding(verdict, job, costs, PAUSE_COMPILE);
    finding.cause = CAUSE_COMPILATION;
    finding.evidence =
        verdict_printf(verdict, "torch.compile compiled again in %zu step(s), for %s each",
                       cost->count, TIME(cost->ns / (double)cost->count));
    verdict_add(verdict, &finding);
}

static void detect_worker_restarts(struct verdict *verdict, const struct judged_job *job,
                                   const struct pause_costs *costs)
{
    const struct pause_cost *cost = &costs->kinds[PAUSE_WORKERS];

    if (cost->count < 2 || cost->ns < LEAST_RESTART_SHARE * costs->wall_ns ||
        cost->ns < LEAST_STALL_NS * (double)cost->count)
        return;
    struct finding finding = make_finding(verdict, job, costs, PAUSE_WORKERS);
    finding.cause = CAUSE_DATALOADER;
    finding.evidence =
        verdict_printf(verdict, "the loader's workers start anew in each epoch, which takes %s",
                       TIME(cost->ns / (double)cost->count));
    finding.advice = ADVICE_FOR_WORKER_RESTARTS;
    verdict_add(verdict, &finding);
}

void detect_costly_pauses(struct verdict *verdict, const struct judged_job *job,
                          const struct pause_costs *costs)
{
    detect_compilation(verdict, job, costs);
    detect_worker_restarts(verdict, job, costs);
}
