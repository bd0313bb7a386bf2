/*
 * Sets the noise threshold for time on the CPU from the step-to-step jitter. On a shared machine
 * the same work takes longer for seconds at a time, by as much as a fault would add.
 */
#include "plugin/verdict/private.h"

#include <math.h>

#define BAR_BY_JITTER 6.0
#define HIGHEST_BAR 0.7
/* Noise evens out in a slowdown that is longer than both of these, and the bar comes down. */
#define DRIFT_NS (5.0 * SECOND_NS)
#define DRIFT_STEPS 30.0
#define LOWEST_FACTOR 0.25
#define LEAST_EARLIER_STEPS 5
/* A slowdown of fewer steps must clear twice the bar. */
#define BRIEF_STEPS 12

bool share_follows_cpu_speed(enum share share)
{
    return share == SHARE_WORK || share == SHARE_UNSEEN || share == SHARE_JOB_CPU ||
           share == SHARE_OWN_CPU || share == SHARE_MINOR_FAULTS;
}

static double cpu_ns(const struct step_row *row)
{
    double sum_ns = 0;

#pragma GCC unroll 32
    for (int share = 0; share < SHARE_COUNT; share++)
        if (share_follows_cpu_speed(share))
            sum_ns += row->shares[share];
    return sum_ns;
}

static double work_ns(const struct step_row *row)
{
    return cpu_ns(row) - row->shares[SHARE_JOB_CPU] - row->shares[SHARE_OWN_CPU];
}

typedef double (*measure_fn)(const struct step_row *row);

/* Of one rank's judged steps from `first` to before `end`. All zeros if there are none. */
struct level {
    size_t count;
    double mean_ns, high_ns; /* a fifth of the steps reach the latter */
};

static struct level level_of(const struct judged_job *job, size_t rank, size_t first, size_t end,
                             measure_fn measure, double *values)
{
    struct level level = {0};

    for (size_t s = first; s < end; s++)
        if (job->uses[s] == STEP_JUDGED)
            level.mean_ns += values[level.count++] = measure(job_row(job, rank, s));
    if (!level.count)
        return level;
    level.mean_ns /= (double)level.count;
    median_of(values, level.count);
    level.high_ns = MAX(level.mean_ns, values[level.count * 4 / 5]);
    return level;
}

static double wall_ns(const struct step_row *row)
{
    return (double)row->wall_ns;
}

/*
 * The median share by which a step differs from an earlier one. It is the least over several lags,
 * as a fault that comes every few steps is no jitter.
 */
static double jitter_of(const struct judged_job *job, size_t rank, measure_fn measure,
                        double *values)
{
    double least = 1;

    for (size_t lag = 1; lag <= 4; lag++) {
        size_t count = 0;

        for (size_t s = lag; s < job->step_count; s++) {
            double now_ns = measure(job_row(job, rank, s)),
                   then_ns = measure(job_row(job, rank, s - lag));

            if (job->uses[s] == STEP_JUDGED && job->uses[s - lag] == STEP_JUDGED)
                values[count++] = fabs(now_ns - then_ns) / MAX(MIN(now_ns, then_ns), 1);
        }
        least = count ? MIN(least, median_of(values, count)) : least;
    }
    return least;
}

double jitter_of_steps(const struct judged_job *job, double *values)
{
    return jitter_of(job, 0, wall_ns, values) * job->normal_ns;
}

double jitter_bar(const struct judged_job *job, double *values)
{
    double sum = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        sum += jitter_of(job, r, cpu_ns, values);
    return MIN(BAR_BY_JITTER * sum / (double)job->stepping_count, HIGHEST_BAR);
}

static bool is_above(double ns, double usual_ns, double bar)
{
    return usual_ns > 0 && ns >= usual_ns * (1 + bar);
}

bool jitter_is_exceeded(const struct judged_job *job, const struct slowdown *slow, double bar,
                        double *values)
{
    measure_fn measure =
        slow->share == SHARE_JOB_CPU || slow->share == SHARE_OWN_CPU ? cpu_ns : work_ns;
    struct level own = level_of(job, slow->rank, slow->first, slow->last + 1, measure, values);
    struct level earlier = level_of(job, slow->rank, 0, slow->first, measure, values), peers = {0};
    double earlier_ns = earlier.count < LEAST_EARLIER_STEPS ? 0 : earlier.mean_ns;
    double factor =
        MIN(1, MAX(LOWEST_FACTOR,
                   sqrt(MAX(DRIFT_NS / slow->wall_ns, DRIFT_STEPS / (double)own.count))));

    for (size_t r = 0; r < job->stepping_count; r++)
        if (r != slow->rank && !(slow->is_hit && slow->is_hit[r])) {
            struct level peer = level_of(job, r, slow->first, slow->last + 1, measure, values);

            peers.count++;
            peers.mean_ns += (peer.mean_ns - peers.mean_ns) / (double)peers.count;
            peers.high_ns += (peer.high_ns - peers.high_ns) / (double)peers.count;
        }
    bar *= own.count < BRIEF_STEPS ? 2 : factor;
    /*
     * A machine's speed changes for all its ranks, for the most part, so peers tell more. But one
     * CPU may be slow for seconds, and then the peers' have been as slow now and then.
     */
    return is_above(own.mean_ns, earlier_ns, bar) ||
           is_above(own.mean_ns, peers.mean_ns + factor * factor * (peers.high_ns - peers.mean_ns),
                    0.5 * bar) ||
           (is_above(own.mean_ns, earlier_ns, 0.35 * bar) &&
            is_above(own.mean_ns, peers.mean_ns, 0.35 * bar));
}
