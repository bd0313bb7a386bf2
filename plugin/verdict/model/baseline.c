/*
 * Finds each rank's baseline: its mean step in the job's best stretch, less its excess over its
 * peers, and less any share that is too large for a healthy job.
 */
#include "plugin/verdict/private.h"

#include <math.h>

#define MIN_STRETCH 5
#define MAX_STRETCH 50
/* A step this far above the stretch's median is a stall, and no part of the baseline. */
#define STALL_RATIO 1.25

/* So much of a step, and so long, is a fault even where every rank has always had it. 0: never. */
static const struct {
    double share, ms;
} limits[SHARE_COUNT] = {
    [SHARE_FOREIGN_CPU] = {0.05, 0.5},
    [SHARE_OWN_CPU] = {0.30, 5},
    [SHARE_THROTTLED] = {0.03, 0},
    [SHARE_IRQ] = {0.06, 0.5},
    [SHARE_MAJOR_FAULTS] = {0.03, 0},
    [SHARE_SWAP] = {0.03, 0},
    [SHARE_RECLAIM] = {0.03, 0},
    [SHARE_COMPACTION] = {0.03, 0},
    [SHARE_IO] = {0.05, 1},
    [SHARE_GC] = {0.05, 0.5},
    [SHARE_GIL] = {0.05, 0},
    [SHARE_DATA] = {0.25, 5},
    [SHARE_STOPPED] = {0.03, 0},
    [SHARE_PEERS] = {0.50, 20},
};

struct step_sample {
    const struct judged_job *job;
    size_t *steps, count; /* the judged ones, and then only those of the baseline */
    double *values;       /* room for one a step, or one a rank */
};

static double median_wall_ns(const struct step_sample *sample, size_t from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sample->values[i] = step_wall_ns(sample->job, sample->steps[from + i]);
    return median_of(sample->values, count);
}

static void keep_best_stretch(struct step_sample *sample)
{
    size_t length = MIN(MAX(sample->count / 5, MIN_STRETCH), MAX_STRETCH), best = 0, kept = 0;
    double best_ns = INFINITY;

    length = MIN(length, (sample->count + 1) / 2);
    for (size_t from = 0; from + length <= sample->count; from += (length + 3) / 4) {
        double wall_ns = median_wall_ns(sample, from, length);

        if (wall_ns < best_ns) {
            best_ns = wall_ns;
            best = from;
        }
    }
    for (size_t i = best; i < best + length; i++)
        if (step_wall_ns(sample->job, sample->steps[i]) <= STALL_RATIO * best_ns)
            sample->steps[kept++] = sample->steps[i];
    sample->count = kept;
}

static void take_means(struct baseline *base, const struct step_sample *sample)
{
    const struct judged_job *job = sample->job;
    double count = (double)sample->count;

    for (size_t i = 0; i < sample->count; i++) {
        double most_ns = 0;

        for (size_t r = 0; r < job->stepping_count; r++) {
            const struct step_row *row = job_row(job, r, sample->steps[i]);

            for (int share = 0; share < SHARE_COUNT; share++)
                base->shares[r][share] += row->shares[share] / count;
            base->arrival_ns[r] += row->arrival_ns / count;
            most_ns = MAX(most_ns, row_busy_ns(row));
        }
        base->critical_ns += most_ns / count;
        base->transfer_ns += step_transfer_ns(job, sample->steps[i]) / count;
        base->wall_ns += step_wall_ns(job, sample->steps[i]) / count;
    }
}

double baseline_busy_ns(const struct baseline *base, size_t rank)
{
    double sum_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        sum_ns += base->shares[rank][share];
    return sum_ns;
}

static double busiest_ns(const struct baseline *base, const struct judged_job *job)
{
    double most_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        most_ns = MAX(most_ns, baseline_busy_ns(base, r));
    return most_ns;
}

/* Beside ranks with device records, one without is taken to wait as long as their busiest does. */
static void guess_waits(struct baseline *base, const struct judged_job *job)
{
    double before_ns = busiest_ns(base, job), watched_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        watched_ns =
            MAX(watched_ns, base->shares[r][SHARE_KERNELS] ? baseline_busy_ns(base, r) : 0);
    for (size_t r = 0; watched_ns && r < job->stepping_count; r++)
        for (int share = SHARE_KERNELS - 1; share >= 0; share--) {
            double ns = MIN(base->shares[r][share], MAX(0, baseline_busy_ns(base, r) - watched_ns));

            base->shares[r][share] -= ns;
            base->shares[r][SHARE_PEERS] += ns;
        }
    base->critical_ns -= before_ns - busiest_ns(base, job);
}

/* Brings each rank that is busier than the typical one down to it, in the shares where it is. */
static void level_with_peers(struct baseline *base, const struct step_sample *sample)
{
    size_t count = sample->job->stepping_count, typical = 0;

    for (size_t r = 0; r < count; r++)
        sample->values[r] = baseline_busy_ns(base, r);
    double typical_ns = median_of(sample->values, count);
    while (typical < count - 1 && baseline_busy_ns(base, typical) != typical_ns)
        typical++;
    for (size_t r = 0; r < count; r++) {
        double lead_ns = baseline_busy_ns(base, r) - typical_ns, beyond_ns = 0,
               *shares = base->shares[r];

        for (int share = 0; share < SHARE_PEERS; share++)
            beyond_ns += MAX(0, shares[share] - base->shares[typical][share]);
        for (int share = 0; lead_ns > 0 && share < SHARE_PEERS; share++)
            shares[share] -=
                MAX(0, shares[share] - base->shares[typical][share]) * lead_ns / beyond_ns;
    }
}

static bool is_over_limit(const struct baseline *base, enum share share, double ns)
{
    return limits[share].share &&
           ns >= MAX(limits[share].share * base->wall_ns, limits[share].ms * MS_NS);
}

static void remove_faults(struct baseline *base, const struct step_sample *sample)
{
    const struct judged_job *job = sample->job;
    double before_ns = busiest_ns(base, job),
           transfer_ns = MIN(base->transfer_ns, base->wall_ns - base->critical_ns), saved_ns;

    level_with_peers(base, sample);
    for (size_t r = 0; r < job->stepping_count; r++)
        for (int share = 0; share < SHARE_PEERS; share++)
            if (is_over_limit(base, share, base->shares[r][share]))
                base->shares[r][share] = 0;
    if (job->stepping_count < 2 || job->stepping_count < job->world_size ||
        !is_over_limit(base, SHARE_PEERS, transfer_ns))
        transfer_ns = 0;
    saved_ns = before_ns - busiest_ns(base, job);
    base->critical_ns -= saved_ns;
    base->wall_ns -= saved_ns + transfer_ns;
    base->transfer_ns -= transfer_ns;
}

bool baseline_find(struct baseline *base, const struct judged_job *job)
{
    struct step_sample sample = {
        .job = job,
        .steps = calloc(job->step_count, sizeof(size_t)),
        .values = calloc(MAX(job->step_count, job->stepping_count), sizeof(double)),
    };

    *base = (struct baseline){
        .shares = calloc(job->stepping_count, sizeof(*base->shares)),
        .arrival_ns = calloc(job->stepping_count, sizeof(double)),
    };
    bool has_room = sample.steps && sample.values && base->shares && base->arrival_ns;
    for (size_t s = 0; has_room && s < job->step_count; s++)
        if (job->uses[s] == STEP_JUDGED)
            sample.steps[sample.count++] = s;
    if (sample.count) {
        base->noise_ns = jitter_of_steps(job, sample.values);
        keep_best_stretch(&sample);
        take_means(base, &sample);
        guess_waits(base, job);
        remove_faults(base, &sample);
    }
    free(sample.steps);
    free(sample.values);
    return has_room;
}

void baseline_free(struct baseline *base)
{
    free(base->shares);
    free(base->arrival_ns);
}
