/* Finds, for each cause, the steps in which it cost enough to matter, and the ranks that it hit. */
#include "plugin/verdict/private.h"

#include <math.h>

#define LEAST_SHARE 0.05
#define SUSTAINED 10
/* Any machine stalls a process for this long now and then, however short its steps are. */
#define LEAST_STALL_NS (150.0 * MS_NS)
#define LEAST_COST_NS (40.0 * MS_NS)
#define STALL_SHARE 0.7
#define MAX_RANKS_APART 3
#define ANY_RANK (NO_RANK - 1)

struct search {
    struct verdict *verdict;
    struct attribution losses;
    double *costs_ns; /* by step, of the cause and rank in hand */
    double *by_rank_ns;
    double *values;      /* scratch, for the steps or the ranks */
    double bar;          /* see jitter_bar() */
    bool has_doubts;     /* a slowdown did not reach that */
    bool counts_gains;   /* against the costs in hand, which noise may have made */
    double total_ns;     /* of the judged steps */
    struct buffer found; /* of struct slowdown */
};

struct stretch {
    size_t first, last, steps, hits;
    double cost_ns, wall_ns, worst_ns;
};

/* These are also how a busy or noisy machine looks, so they need more to be believed. */
static bool is_vague(enum share share)
{
    return share < SHARE_KERNELS || share_follows_cpu_speed(share) || share == SHARE_PEERS;
}

static bool matters(const struct search *search, const struct stretch *stretch, enum share share)
{
    const struct baseline *baseline = &search->losses.baseline;
    double stall_ns = MAX(SEVERAL * baseline->wall_ns, LEAST_STALL_NS);

    if (stretch->cost_ns < MAX(LEAST_SHARE * stretch->wall_ns, LEAST_COST_NS))
        return false;
    if (stretch->worst_ns >= stall_ns)
        return true;
    /* Ranks that share CPUs take them from each other by chance. */
    if (share == SHARE_JOB_CPU && stretch->cost_ns < 3 * LEAST_SHARE * stretch->wall_ns)
        return false;
    if (stretch->hits < SEVERAL ||
        (is_vague(share) && !share_follows_cpu_speed(share) &&
         stretch->cost_ns < 3 * baseline->noise_ns * sqrt((double)stretch->steps)))
        return false;
    return stretch->cost_ns >= MIN(LEAST_SHARE * search->total_ns, stall_ns) ||
           stretch->hits >= (is_vague(share) ? 2 * SUSTAINED : SUSTAINED);
}

static void add_step(const struct search *search, struct stretch *stretch, size_t step)
{
    double cost_ns = search->costs_ns[step];

    stretch->first = stretch->steps++ ? stretch->first : step;
    stretch->last = step;
    stretch->hits += cost_ns >= LEAST_SHARE / 2 * search->losses.baseline.wall_ns;
    stretch->cost_ns += cost_ns - (search->counts_gains ? search->losses.gains_ns[step] : 0);
    stretch->wall_ns += step_wall_ns(search->losses.job, step);
    stretch->worst_ns = MAX(stretch->worst_ns, cost_ns);
}

/* A stretch goes on while it costs half of what a finding must. */
static double score_of(const struct stretch *stretch)
{
    return stretch->cost_ns - LEAST_SHARE / 2 * stretch->wall_ns;
}

static void join(const struct search *search, const struct stretch *stretch, struct slowdown *slow,
                 double *worst_ns)
{
    if (!stretch->steps || !matters(search, stretch, slow->share))
        return;
    slow->first = slow->cost_ns ? slow->first : stretch->first;
    slow->last = stretch->last;
    slow->cost_ns += stretch->cost_ns;
    *worst_ns = MAX(*worst_ns, stretch->worst_ns);
}

/* Noise widens a fault, so this trims it to the maximum subarray of cost minus `least_ns`. */
static void narrow(const struct search *search, struct slowdown *slow, double least_ns)
{
    const struct judged_job *job = search->losses.job;
    struct stretch going = {0}, best = {0};

    for (size_t s = slow->first; s <= slow->last; s++) {
        if (job->uses[s] != STEP_JUDGED)
            continue;
        add_step(search, &going, s);
        if (!best.steps || going.cost_ns - least_ns * (double)going.steps >
                               best.cost_ns - least_ns * (double)best.steps)
            best = going;
        if (going.cost_ns <= least_ns * (double)going.steps)
            going = (struct stretch){0};
    }
    slow->first = best.first;
    slow->last = best.last;
    slow->step_count = best.steps;
    slow->hit_count = best.hits;
    slow->is_stall = best.worst_ns >= STALL_SHARE * best.cost_ns;
    slow->cost_ns = best.cost_ns;
    slow->wall_ns = best.wall_ns;
}

static bool is_lost_time_for(const struct lost_time *lost, enum cause cause, uint32_t rank)
{
    return share_words[lost->share].cause == cause && (rank == ANY_RANK || lost->rank == rank);
}

/* Fills in the costs by step, and returns the costliest share. */
static enum share gather(struct search *search, enum cause cause, uint32_t rank)
{
    double by_share_ns[SHARE_COUNT] = {0};
    enum share most = 0;

    memset(search->costs_ns, 0, search->losses.job->step_count * sizeof(double));
    BUFFER_EACH(const struct lost_time, lost, &search->losses.lost_times)
        if (is_lost_time_for(lost, cause, rank)) {
            search->costs_ns[lost->step] += lost->ns;
            by_share_ns[lost->share] += lost->ns;
        }
    for (int share = 1; share < SHARE_COUNT; share++)
        if (by_share_ns[share] > by_share_ns[most])
            most = share;
    return most;
}

static bool find(struct search *search, enum cause cause, uint32_t rank, struct slowdown *slow)
{
    const struct judged_job *job = search->losses.job;
    struct stretch going = {0}, best = {0}, whole = {0};
    double worst_ns = 0;

    *slow = (struct slowdown){.cause = cause, .rank = rank, .share = gather(search, cause, rank)};
    search->counts_gains = is_vague(slow->share);
    for (size_t s = 0; s < job->step_count; s++) {
        if (job->uses[s] != STEP_JUDGED)
            continue;
        add_step(search, &going, s);
        add_step(search, &whole, s);
        if (score_of(&going) > score_of(&best))
            best = going;
        /* A long stall must not carry the stretch over the healthy steps that follow it. */
        if (score_of(&going) <= 0 || going.steps > best.steps + 5 * SUSTAINED) {
            join(search, &best, slow, &worst_ns);
            going = best = (struct stretch){0};
        }
    }
    join(search, &best, slow, &worst_ns);
    /* Stalls that are too far apart to make a stretch, and each too short to count. */
    if (!slow->cost_ns && !is_vague(slow->share))
        join(search, &whole, slow, &worst_ns);
    if (!slow->cost_ns)
        return false;
    slow->is_stall = worst_ns >= STALL_SHARE * slow->cost_ns;
    slow->step_count = slow->last - slow->first + 1;
    for (int pass = 0; pass < 2; pass++)
        narrow(search, slow,
               slow->is_stall ? worst_ns / 4 : slow->cost_ns / (double)slow->step_count / 2);
    return slow->cost_ns > 0;
}

double slowdown_excess_ns(const struct attribution *losses, const struct slowdown *slow,
                          size_t rank, enum share share)
{
    double sum_ns = 0;

    for (size_t s = slow->first; s <= slow->last; s++)
        if (losses->job->uses[s] == STEP_JUDGED)
            sum_ns += job_row(losses->job, rank, s)->shares[share];
    return sum_ns / (double)slow->step_count - losses->baseline.shares[rank][share];
}

static double lateness_ns(const struct attribution *losses, const struct slowdown *slow,
                          size_t rank)
{
    double sum_ns = 0;

    for (size_t s = slow->first; s <= slow->last; s++)
        if (losses->job->uses[s] == STEP_JUDGED)
            sum_ns += job_row(losses->job, rank, s)->arrival_ns;
    return sum_ns / (double)slow->step_count - losses->baseline.arrival_ns[rank];
}

static void add_up_by_rank(struct search *search, enum cause cause, size_t first, size_t last)
{
    memset(search->by_rank_ns, 0, search->losses.job->stepping_count * sizeof(double));
    BUFFER_EACH(const struct lost_time, lost, &search->losses.lost_times)
        if (is_lost_time_for(lost, cause, ANY_RANK) && lost->step >= first && lost->step <= last)
            search->by_rank_ns[lost->rank] += lost->ns;
}

static size_t mark_ranks(const struct attribution *losses, struct slowdown *slow, double least_ns)
{
    /* A rank that reached its collective on time, and ran or slept after it, was only waiting. */
    bool must_be_late =
        slow->share < SHARE_KERNELS && lateness_ns(losses, slow, slow->rank) >= least_ns;
    size_t hit = 0;

    for (size_t r = 0; r < losses->job->stepping_count; r++) {
        slow->is_hit[r] =
            r == slow->rank ||
            (least_ns > 0 && slowdown_excess_ns(losses, slow, r, slow->share) >= least_ns &&
             (!must_be_late || lateness_ns(losses, slow, r) >= least_ns / 2));
        hit += slow->is_hit[r];
    }
    return hit;
}

/* Sets the costliest rank, and marks those that have at least half of its excess. Counts them. */
static size_t find_ranks(struct search *search, struct slowdown *slow)
{
    size_t count = search->losses.job->stepping_count, hit;

    add_up_by_rank(search, slow->cause, slow->first, slow->last);
    slow->rank = 0;
    for (uint32_t r = 1; r < count; r++)
        if (search->by_rank_ns[r] > search->by_rank_ns[slow->rank])
            slow->rank = r;
    double most_ns = slowdown_excess_ns(&search->losses, slow, slow->rank, slow->share);
    hit = mark_ranks(&search->losses, slow, most_ns / 2);
    /* What hits most ranks, as a quota that they share does, need not hit all of them as hard. */
    return hit > 1 && 2 * hit >= count ? mark_ranks(&search->losses, slow, most_ns / 6) : hit;
}

/* Every so many steps, from the first to the last: an evaluation, say, that nobody has marked. */
static bool is_routine(const struct judged_job *job, const struct slowdown *slow)
{
    size_t period, before = 0;

    if (!is_vague(slow->share) || slow->is_stall || slow->hit_count < 2)
        return false;
    period = slow->step_count / (slow->hit_count - 1);
    for (size_t s = 0; s < slow->first; s++)
        before += job->uses[s] == STEP_JUDGED;
    return period > 1 && before <= period && job->step_count - 1 - slow->last <= period;
}

static bool stands_out(struct search *search, const struct slowdown *slow)
{
    /* No change in a CPU's speed makes a rank's own workers take so much of it. */
    bool is_crowded = slow->share == SHARE_OWN_CPU && 4 * slow->cost_ns >= slow->wall_ns;
    bool stands = !share_follows_cpu_speed(slow->share) || slow->is_stall || is_crowded ||
                  jitter_is_exceeded(search->losses.job, slow, search->bar, search->values);

    search->has_doubts |= !stands;
    return stands && !is_only_the_queue(search->losses.job, slow);
}

/* Takes its `is_hit`. */
static void keep(struct search *search, const struct slowdown *slow)
{
    if (buffer_append(&search->found, slow, sizeof(*slow)))
        return;
    search->verdict->is_out_of_memory = true;
    free(slow->is_hit);
}

static void search_cause(struct search *search, enum cause cause)
{
    size_t count = search->losses.job->stepping_count, before = search->found.size, hit;
    struct slowdown all, one;

    if (!find(search, cause, cause == CAUSE_SLOW_COMMUNICATION ? NO_RANK : ANY_RANK, &all))
        return;
    if (all.rank == NO_RANK) {
        if (!is_routine(search->losses.job, &all))
            keep(search, &all);
        return;
    }
    all.is_hit = calloc(count, sizeof(bool));
    search->verdict->is_out_of_memory |= !all.is_hit;
    hit = all.is_hit ? find_ranks(search, &all) : 0;
    /* All ranks collect their garbage in one step: a marked pause that they take together. */
    if (hit == count && (cause == CAUSE_GC ? all.is_stall : is_routine(search->losses.job, &all)))
        hit = 0;
    bool is_shared = hit > 1 && stands_out(search, &all);
    bool is_wide = is_shared && (hit > MAX_RANKS_APART || hit == count);
    add_up_by_rank(search, cause, 0, SIZE_MAX);
    for (uint32_t r = 0; hit && r < count; r++)
        if (!(is_wide && all.is_hit[r]) && search->by_rank_ns[r] >= LEAST_COST_NS &&
            find(search, cause, r, &one) && stands_out(search, &one))
            keep(search, &one);
    if (is_wide || (is_shared && search->found.size == before))
        keep(search, &all);
    else
        free(all.is_hit);
}

/*
 * A fault has side effects. A thread that is preempted, or that copies what it writes, also runs
 * for longer, and one that runs for longer also waits longer behind the other ranks.
 */
static bool is_side_effect(const struct slowdown *effect, const struct slowdown *fault)
{
    size_t from = MAX(effect->first, fault->first), to = MIN(effect->last, fault->last) + 1;

    if (effect == fault || !is_vague(effect->share) || to < from ||
        2 * (to - from) < effect->last - effect->first + 1)
        return false;
    if (effect->rank == fault->rank && !is_vague(fault->share) &&
        (effect->share == SHARE_WORK || effect->share == SHARE_MINOR_FAULTS))
        return fault->cost_ns >= effect->cost_ns / 2;
    return fault->cost_ns >= 3 * effect->cost_ns &&
           (effect->rank == fault->rank || effect->share >= SHARE_KERNELS);
}

/* Their cost is attributed to the fault, and their own becomes 0. */
static void fold_side_effects(struct search *search)
{
    BUFFER_EACH(struct slowdown, effect, &search->found)
        BUFFER_EACH(struct slowdown, fault, &search->found)
            if (effect->cost_ns && is_side_effect(effect, fault)) {
                double share = MIN(1, (double)fault->step_count / (double)effect->step_count);

                fault->cost_ns += effect->rank == fault->rank ? share * effect->cost_ns : 0;
                effect->cost_ns = 0;
            }
}

void slowdowns_find(struct verdict *verdict, const struct judged_job *job)
{
    struct search search = {
        .verdict = verdict,
        .costs_ns = calloc(job->step_count, sizeof(double)),
        .by_rank_ns = calloc(job->stepping_count, sizeof(double)),
        .values = calloc(MAX(job->step_count, job->stepping_count), sizeof(double)),
    };
    bool has_room = attribution_make(&search.losses, job) && search.costs_ns && search.by_rank_ns &&
                    search.values;

    verdict->is_out_of_memory |= !has_room;
    search.bar = has_room ? jitter_bar(job, search.values) : 0;
    for (size_t s = 0; s < job->step_count; s++)
        search.total_ns += job->uses[s] == STEP_JUDGED ? step_wall_ns(job, s) : 0;
    for (int cause = 0; has_room && cause < CAUSE_COUNT; cause++)
        search_cause(&search, cause);
    fold_side_effects(&search);
    BUFFER_EACH(struct slowdown, slow, &search.found) {
        if (slow->cost_ns)
            slowdown_explain(verdict, &search.losses, slow);
        free(slow->is_hit);
    }
    if (search.has_doubts && !search.found.size)
        verdict_note(verdict, job,
                     "time on the CPU varies from step to step here, so a rise of less than %.0f%% "
                     "in it is taken for noise",
                     100 * search.bar);
    buffer_free(&search.found);
    attribution_free(&search.losses);
    free(search.costs_ns);
    free(search.by_rank_ns);
    free(search.values);
}
