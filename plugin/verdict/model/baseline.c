/*
 * A rank's norm is its own step in the job's best stretch, less what it spent even then beyond its
 * peers, and less any share that no healthy job has so much of.
 */
#include "plugin/verdict/private.h"

#include <math.h>

#define MIN_STRETCH 5
#define MAX_STRETCH 50
/* In the stretch, a step that is so much above the median is a stall, and no part of the norm. */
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

struct survey {
    const struct judged_job *job;
    size_t *steps, count; /* the judged ones, and then only those of the norm */
    double *values;       /* room for one a step, or one a rank */
};

static double median_wall_ns(const struct survey *survey, size_t from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        survey->values[i] = step_wall_ns(survey->job, survey->steps[from + i]);
    return median_of(survey->values, count);
}

static void keep_best_stretch(struct survey *survey)
{
    size_t length = MIN(MAX(survey->count / 5, MIN_STRETCH), MAX_STRETCH), best = 0, kept = 0;
    double best_ns = INFINITY;

    length = MIN(length, (survey->count + 1) / 2);
    for (size_t from = 0; from + length <= survey->count; from += (length + 3) / 4) {
        double wall_ns = median_wall_ns(survey, from, length);

        if (wall_ns < best_ns) {
            best_ns = wall_ns;
            best = from;
        }
    }
    for (size_t i = best; i < best + length; i++)
        if (step_wall_ns(survey->job, survey->steps[i]) <= STALL_RATIO * best_ns)
            survey->steps[kept++] = survey->steps[i];
    survey->count = kept;
}

static void take_means(struct norm *norm, const struct survey *survey)
{
    const struct judged_job *job = survey->job;
    double count = (double)survey->count;

    for (size_t i = 0; i < survey->count; i++) {
        double most_ns = 0;

        for (size_t r = 0; r < job->stepping_count; r++) {
            const struct step_row *row = job_row(job, r, survey->steps[i]);

            for (int share = 0; share < SHARE_COUNT; share++)
                norm->shares[r][share] += row->shares[share] / count;
            norm->arrival_ns[r] += row->arrival_ns / count;
            most_ns = MAX(most_ns, row_busy_ns(row));
        }
        norm->critical_ns += most_ns / count;
        norm->transfer_ns += step_transfer_ns(job, survey->steps[i]) / count;
        norm->wall_ns += step_wall_ns(job, survey->steps[i]) / count;
    }
}

double norm_busy_ns(const struct norm *norm, size_t rank)
{
    double sum_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        sum_ns += norm->shares[rank][share];
    return sum_ns;
}

static double busiest_ns(const struct norm *norm, const struct judged_job *job)
{
    double most_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        most_ns = MAX(most_ns, norm_busy_ns(norm, r));
    return most_ns;
}

/* Beside ranks with device records, one without is taken to wait as long as their busiest does. */
static void guess_waits(struct norm *norm, const struct judged_job *job)
{
    double before_ns = busiest_ns(norm, job), watched_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        watched_ns = MAX(watched_ns, norm->shares[r][SHARE_KERNELS] ? norm_busy_ns(norm, r) : 0);
    for (size_t r = 0; watched_ns && r < job->stepping_count; r++)
        for (int share = SHARE_KERNELS - 1; share >= 0; share--) {
            double ns = MIN(norm->shares[r][share], MAX(0, norm_busy_ns(norm, r) - watched_ns));

            norm->shares[r][share] -= ns;
            norm->shares[r][SHARE_PEERS] += ns;
        }
    norm->critical_ns -= before_ns - busiest_ns(norm, job);
}

/* Brings each rank that is busier than the typical one down to it, in the shares where it is. */
static void level_with_peers(struct norm *norm, const struct survey *survey)
{
    size_t count = survey->job->stepping_count, typical = 0;
    double typical_ns;

    for (size_t r = 0; r < count; r++)
        survey->values[r] = norm_busy_ns(norm, r);
    typical_ns = median_of(survey->values, count);
    while (typical < count - 1 && norm_busy_ns(norm, typical) != typical_ns)
        typical++;
    for (size_t r = 0; r < count; r++) {
        double lead_ns = norm_busy_ns(norm, r) - typical_ns, beyond_ns = 0,
               *shares = norm->shares[r];

        for (int share = 0; share < SHARE_PEERS; share++)
            beyond_ns += MAX(0, shares[share] - norm->shares[typical][share]);
        for (int share = 0; lead_ns > 0 && share < SHARE_PEERS; share++)
            shares[share] -=
                MAX(0, shares[share] - norm->shares[typical][share]) * lead_ns / beyond_ns;
    }
}

static bool is_over_limit(const struct norm *norm, enum share share, double ns)
{
    return limits[share].share &&
           ns >= MAX(limits[share].share * norm->wall_ns, limits[share].ms * MS_NS);
}

static void remove_faults(struct norm *norm, const struct survey *survey)
{
    const struct judged_job *job = survey->job;
    double before_ns = busiest_ns(norm, job),
           transfer_ns = MIN(norm->transfer_ns, norm->wall_ns - norm->critical_ns), saved_ns;

    level_with_peers(norm, survey);
    for (size_t r = 0; r < job->stepping_count; r++)
        for (int share = 0; share < SHARE_PEERS; share++)
            if (is_over_limit(norm, share, norm->shares[r][share]))
                norm->shares[r][share] = 0;
    if (job->stepping_count < 2 || job->stepping_count < job->world_size ||
        !is_over_limit(norm, SHARE_PEERS, transfer_ns))
        transfer_ns = 0;
    saved_ns = before_ns - busiest_ns(norm, job);
    norm->critical_ns -= saved_ns;
    norm->wall_ns -= saved_ns + transfer_ns;
    norm->transfer_ns -= transfer_ns;
}

bool norm_find(struct norm *norm, const struct judged_job *job)
{
    struct survey survey = {
        .job = job,
        .steps = calloc(job->step_count, sizeof(size_t)),
        .values = calloc(MAX(job->step_count, job->stepping_count), sizeof(double)),
    };
    bool has_room;

    *norm = (struct norm){
        .shares = calloc(job->stepping_count, sizeof(*norm->shares)),
        .arrival_ns = calloc(job->stepping_count, sizeof(double)),
    };
    has_room = survey.steps && survey.values && norm->shares && norm->arrival_ns;
    for (size_t s = 0; has_room && s < job->step_count; s++)
        if (job->uses[s] == STEP_JUDGED)
            survey.steps[survey.count++] = s;
    if (survey.count) {
        norm->noise_ns = jitter_of_steps(job, survey.values);
        keep_best_stretch(&survey);
        take_means(norm, &survey);
        guess_waits(norm, job);
        remove_faults(norm, &survey);
    }
    free(survey.steps);
    free(survey.values);
    return has_room;
}

void norm_free(struct norm *norm)
{
    free(norm->shares);
    free(norm->arrival_ns);
}
