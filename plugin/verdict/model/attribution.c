/*
 * Attributes each step's lost time to ranks and shares. The busiest rank, which waited least for
 * its peers, comes first, and none gets more than the step grew. No clocks are compared.
 */
#include "plugin/verdict/private.h"

#include <math.h>

/* Ranks whose busy times are within this share of the loss may be the cause or its echo. */
#define TIE 0.15
#define LEAST_LOST_SHARE 0.002

/* One rank in the step in hand. */
struct suspect {
    uint32_t rank;
    double busy_ns, excess_ns[SHARE_PEERS];
    double proof_ns; /* how much of its excess cannot be an unmarked wait for another rank */
};

static void examine(const struct attribution *losses, size_t step, double before_ns,
                    bool has_device, struct suspect *suspect)
{
    const struct step_row *row = job_row(losses->job, suspect->rank, step);
    const double *baseline = losses->baseline.shares[suspect->rank];
    double *excess_ns = suspect->excess_ns;
    /* A rank that ended the last step early must wait that long in this one, marked or not. */
    double head_start_ns =
        step ? before_ns - (double)job_row(losses->job, suspect->rank, step - 1)->wall_ns : 0;
    double unmarked_ns = head_start_ns - row->shares[SHARE_PEERS];

    /* Its peers' waits are on their devices, and nothing is known of its own device. */
    if (has_device && !row->shares[SHARE_KERNELS] && !baseline[SHARE_KERNELS])
        unmarked_ns = INFINITY;
    for (int share = 0; share < SHARE_PEERS; share++)
        excess_ns[share] = row->shares[share] - baseline[share];
    /* Time that the probes missed in this step is no new time. */
    excess_ns[SHARE_UNSEEN] +=
        baseline[SHARE_UNSEEN] ? 0 : MIN(0, excess_ns[SHARE_WORK] + excess_ns[SHARE_SLEEP]);
    suspect->busy_ns = row_busy_ns(row);
    suspect->proof_ns = (row->arrival_ns - losses->baseline.arrival_ns[suspect->rank]) / 2 +
                        excess_ns[SHARE_WORK] / 4;
    for (int share = SHARE_PEERS - 1; share >= 0; share--) {
        double waited_ns = share < SHARE_KERNELS ? MAX(0, MIN(unmarked_ns, excess_ns[share])) : 0;

        excess_ns[share] = MAX(0, excess_ns[share] - waited_ns);
        unmarked_ns -= waited_ns;
        suspect->busy_ns -= waited_ns;
        suspect->proof_ns += share < SHARE_KERNELS ? 0 : excess_ns[share];
    }
}

static int busiest_first(const void *left, const void *right)
{
    const struct suspect *a = left, *b = right;

    return a->busy_ns != b->busy_ns ? ORDER(b->busy_ns, a->busy_ns) : ORDER(a->rank, b->rank);
}

static void break_tie(struct suspect *suspects, size_t count, double loss_ns)
{
    struct suspect first = suspects[0];
    size_t best = 0;

    for (size_t i = 1; i < count && suspects[i].busy_ns >= first.busy_ns - TIE * loss_ns; i++)
        if (suspects[i].proof_ns > suspects[best].proof_ns + TIE * loss_ns)
            best = i;
    suspects[0] = suspects[best];
    suspects[best] = first;
}

static bool add_lost_time(struct attribution *losses, size_t step, uint32_t rank, enum share share,
                          double ns)
{
    const struct lost_time lost_time = {(uint32_t)step, rank, share, (float)ns};

    return ns <= LEAST_LOST_SHARE * losses->baseline.wall_ns ||
           buffer_append(&losses->lost_times, &lost_time, sizeof(lost_time));
}

/* Attributes up to `*ns` in proportion to the rank's excess, and sets it to what that came to. */
static bool attribute_to_rank(struct attribution *losses, size_t step,
                              const struct suspect *suspect, double *ns)
{
    double all_ns = 0;
    bool ok = true;

    for (int share = 0; share < SHARE_PEERS; share++)
        all_ns += suspect->excess_ns[share];
    *ns = MAX(0, MIN(*ns, all_ns));
    for (int share = 0; *ns > 0 && share < SHARE_PEERS; share++)
        ok &= add_lost_time(losses, step, suspect->rank, share,
                            *ns * suspect->excess_ns[share] / all_ns);
    return ok;
}

/* What starves the training thread starves the rank's threads that do its transfers, too. */
static enum share starving_share(const struct suspect *suspect, double rest_ns)
{
    static const enum share shares[] = {SHARE_FOREIGN_CPU, SHARE_OWN_CPU, SHARE_THROTTLED,
                                        SHARE_IRQ,         SHARE_GIL,     SHARE_STOPPED};
    enum share most = shares[0];

    for (size_t i = 1; i < COUNT_OF(shares); i++)
        if (suspect->excess_ns[shares[i]] > suspect->excess_ns[most])
            most = shares[i];
    return suspect->excess_ns[most] >= rest_ns / 2 ? most : SHARE_PEERS;
}

static double growth_ns(const struct attribution *losses, const struct suspect *suspect)
{
    return MAX(0, suspect->busy_ns - baseline_busy_ns(&losses->baseline, suspect->rank));
}

/* Even the busiest rank waited longer: for the network, or for ranks that were late elsewhere. */
static bool attribute_rest(struct attribution *losses, size_t step, const struct suspect *suspects,
                           double rest_ns)
{
    const struct judged_job *job = losses->job;
    enum share starving = starving_share(suspects, rest_ns);
    double late_ns = rest_ns - MAX(0, step_transfer_ns(job, step) - losses->baseline.transfer_ns);
    double all_ns = 0;
    bool ok = true;

    if (starving != SHARE_PEERS)
        return add_lost_time(losses, step, suspects[0].rank, starving, rest_ns);
    for (size_t i = 1; i < job->stepping_count && job->stepping_count == job->world_size; i++)
        all_ns += growth_ns(losses, &suspects[i]);
    for (size_t i = 1; i < job->stepping_count && late_ns > 0 && all_ns > 0; i++) {
        double ns = growth_ns(losses, &suspects[i]) * MIN(1, late_ns / all_ns);

        ok &= attribute_to_rank(losses, step, &suspects[i], &ns);
        rest_ns -= ns;
    }
    return ok && add_lost_time(losses, step, NO_RANK, SHARE_PEERS, rest_ns);
}

/* With ranks missing, the busiest here may itself have waited for one of them. */
static bool waited_for_the_absent(const struct attribution *losses, size_t step, uint32_t rank,
                                  double loss_ns)
{
    const struct judged_job *job = losses->job;
    const struct step_row *row = job_row(job, rank, step);
    double waited_ns = row->shares[SHARE_PEERS],
           usual_ns = losses->baseline.shares[rank][SHARE_PEERS];

    return job->stepping_count < job->world_size &&
           (waited_ns - usual_ns > loss_ns / 2 ||
            waited_ns > MAX(2 * loss_ns, 0.25 * (double)row->wall_ns));
}

static bool attribute_step(struct attribution *losses, size_t step, struct suspect *suspects)
{
    const struct judged_job *job = losses->job;
    double before_ns = 0, longest_ns = 0, shortest_ns = INFINITY;
    bool has_device = step_has_device(job, step);

    for (size_t r = 0; r < job->stepping_count; r++) {
        before_ns = step ? MAX(before_ns, (double)job_row(job, r, step - 1)->wall_ns) : 0;
        longest_ns = MAX(longest_ns, (double)job_row(job, r, step)->wall_ns);
        shortest_ns = MIN(shortest_ns, (double)job_row(job, r, step)->wall_ns);
    }
    for (uint32_t r = 0; r < job->stepping_count; r++) {
        suspects[r].rank = r;
        examine(losses, step, before_ns, has_device, &suspects[r]);
    }
    qsort(suspects, job->stepping_count, sizeof(*suspects), busiest_first);
    double delay_ns = shortest_ns - losses->baseline.wall_ns; /* that every rank had */
    double loss_ns = MIN(suspects[0].busy_ns - losses->baseline.critical_ns,
                         longest_ns - losses->baseline.wall_ns);
    break_tie(suspects, job->stepping_count, MAX(loss_ns, 0));
    losses->last_ranks[step] = suspects[0].rank;
    losses->gains_ns[step] = (float)MAX(0, MIN(-loss_ns, -delay_ns));
    if (waited_for_the_absent(losses, step, suspects[0].rank, loss_ns))
        return add_lost_time(losses, step, NO_RANK, SHARE_PEERS, delay_ns);
    return attribute_to_rank(losses, step, &suspects[0], &loss_ns) &&
           (delay_ns <= loss_ns || attribute_rest(losses, step, suspects, delay_ns - loss_ns));
}

bool attribution_make(struct attribution *losses, const struct judged_job *job)
{
    struct suspect *suspects = calloc(job->stepping_count, sizeof(*suspects));

    *losses = (struct attribution){
        .job = job,
        .gains_ns = calloc(job->step_count, sizeof(float)),
        .last_ranks = calloc(job->step_count, sizeof(uint32_t)),
    };
    bool ok =
        suspects && losses->gains_ns && losses->last_ranks && baseline_find(&losses->baseline, job);
    for (size_t s = 0; ok && s < job->step_count; s++)
        ok = job->uses[s] != STEP_JUDGED || attribute_step(losses, s, suspects);
    free(suspects);
    return ok;
}

void attribution_free(struct attribution *losses)
{
    baseline_free(&losses->baseline);
    buffer_free(&losses->lost_times);
    free(losses->gains_ns);
    free(losses->last_ranks);
}
