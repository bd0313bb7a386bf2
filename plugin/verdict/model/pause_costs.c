/* Divides the delay of each step that is a pause among its kinds. */
#include "plugin/verdict/model/pause_costs.h"

#include "plugin/verdict/model/profile.h"
#include "plugin/verdict/model/step_phases.h"
#include "plugin/verdict/window.h"

double row_pause_kind_ns(const struct rank_steps *rank, const struct step_row *row,
                         enum pause_kind kind)
{
    struct step_phases phases = {0};

    switch (kind) {
    case PAUSE_COMPILE:
        return row_find_range(rank, row, DOMAIN_COMPILE, NULL).ns;
    case PAUSE_CHECKPOINT:
        return row_find_range(rank, row, DOMAIN_CHECKPOINT, NULL).ns;
    case PAUSE_EVALUATION:
        return row_find_range(rank, row, DOMAIN_PHASE, "evaluate").ns;
    default:
        if (!row_find_range(rank, row, DOMAIN_LOOP, LOOP_WORKERS_START).count)
            return 0;
        step_phases_add_row(&phases, rank, row);
        return phases.ns[PHASE_DATALOADER];
    }
}

/* An evaluation also loads batches and computes metrics, so it gets all the delay that is left. */
static void add_step(const struct judged_job *job, size_t step, struct pause_costs *costs,
                     double *ranks_ns)
{
    double left_ns = step_wall_ns(job, step) - job->normal_ns;
    bool is_pause = job->uses[step] == STEP_PAUSE;

    for (enum pause_kind kind = 0; kind < (is_pause ? PAUSE_KIND_COUNT : PAUSE_EVALUATION);
         kind++) {
        struct pause_cost *cost = &costs->kinds[kind];
        double most_ns = 0;

        for (size_t r = 0; r < job->stepping_count; r++) {
            double ns = row_pause_kind_ns(job->stepping[r], job_row(job, r, step), kind);

            ranks_ns[kind * job->stepping_count + r] += ns;
            most_ns = MAX(most_ns, ns);
        }
        /* Where most steps have it, the usual step says nothing of one without it. */
        if (!job->judged_count || 2 * job->judged_count < job->step_count)
            left_ns = MAX(left_ns, kind < PAUSE_EVALUATION ? most_ns : 0);
        if (!most_ns || left_ns <= 0 || (kind == PAUSE_COMPILE && !is_pause))
            continue;
        double ns = kind == PAUSE_EVALUATION ? left_ns : MIN(left_ns, most_ns);
        left_ns -= ns;
        cost->ns += ns;
        cost->first_step = cost->count++ ? cost->first_step : step;
        cost->last_step = step;
    }
}

static void list_ranks(struct verdict *verdict, const struct judged_job *job,
                       struct pause_cost *cost, const double *ranks_ns)
{
    for (size_t r = 0; r < job->stepping_count; r++)
        cost->worst = ranks_ns[r] > ranks_ns[cost->worst] ? r : cost->worst;
    for (size_t r = 0; cost->count && r < job->stepping_count; r++)
        if (SIDE_EFFECT_RATIO * ranks_ns[r] >= ranks_ns[cost->worst])
            verdict_append(verdict, &cost->ranks, &job->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
}

void pause_costs_find(struct verdict *verdict, const struct judged_job *job,
                      struct pause_costs *costs)
{
    double *ranks_ns = calloc(PAUSE_KIND_COUNT * job->stepping_count, sizeof(double));

    *costs = (struct pause_costs){0};
    verdict->is_out_of_memory |= !ranks_ns;
    if (!ranks_ns)
        return;
    for (size_t s = 0; s < job->step_count; s++) {
        if ((job->uses[s] != STEP_JUDGED && job->uses[s] != STEP_PAUSE) ||
            !row_is_in_window(job->stepping[0], job_row(job, 0, s)))
            continue;
        costs->wall_ns += step_wall_ns(job, s);
        costs->step_count++;
        add_step(job, s, costs, ranks_ns);
    }
    for (enum pause_kind kind = 0; kind < PAUSE_KIND_COUNT; kind++)
        list_ranks(verdict, job, &costs->kinds[kind], ranks_ns + kind * job->stepping_count);
    free(ranks_ns);
}

void pause_costs_free(struct pause_costs *costs)
{
    for (enum pause_kind kind = 0; kind < PAUSE_KIND_COUNT; kind++)
        buffer_free(&costs->kinds[kind].ranks);
}

static const char *find_stack(const struct judged_job *job, const struct pause_cost *cost,
                              enum pause_kind kind, unsigned types)
{
    const struct rank_steps *rank = job->stepping[cost->worst];
    struct profile paused = {.types = types}, usual = paused;

    for (size_t s = cost->first_step; s <= cost->last_step; s++)
        if (row_pause_kind_ns(rank, job_row(job, cost->worst, s), kind))
            profile_add_row(&paused, rank, job_row(job, cost->worst, s));
    profile_add_steps(&usual, job, cost->worst, 0, job->step_count);
    const char *stack = place_of(profile_find_excess(&paused, &usual)).stack;
    profile_free(&paused);
    profile_free(&usual);
    return stack;
}

struct place pause_find_place(const struct judged_job *job, const struct pause_cost *cost,
                              enum pause_kind kind)
{
    const char *workers =
        kind == PAUSE_WORKERS
            ? find_stack(job, cost, kind, SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER))
            : NULL;
    struct stack_frame frame;

    if (stack_find_own(workers, &frame))
        return (struct place){.stack = workers, .is_in_worker = true};
    return (struct place){.stack = find_stack(job, cost, kind, SAMPLES_OF_TRAINING)};
}
