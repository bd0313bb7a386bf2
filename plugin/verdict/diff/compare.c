/*
 * Compares two runs. A machine's speed differs between runs, and changes all work alike. So a part
 * of a step counts only for how far it lies outside the range from "as before" to "as before, at
 * the new speed". A change in everything must exceed the noise that the steps themselves show.
 */
#include "plugin/verdict/diff/diff.h"

#include "plugin/verdict/model/profile.h"
#include "plugin/verdict/private.h"

#include <math.h>

/* Steps are not independent, so errors come from the means of so many blocks of them. */
#define BLOCKS 8
#define MIN_DIFF_STEPS 2

struct estimate {
    double ns, variance;
};

struct summary {
    struct step_phases phases;
    struct estimate step, parts[PHASE_COUNT];
};

bool diff_has_step(const struct judged_job *job, size_t step)
{
    return job->uses[step] == STEP_JUDGED || job->uses[step] == STEP_PAUSE;
}

static size_t count_steps(const struct judged_job *job)
{
    size_t count = 0;

    for (size_t s = 0; s < job->step_count; s++)
        count += diff_has_step(job, s);
    return count;
}

bool diff_can_compare(const struct judged_job *job)
{
    return count_steps(job) >= MIN_DIFF_STEPS;
}

const struct judged_job *diff_choose_job(const struct verdict *verdict)
{
    const struct judged_job *found = NULL;

    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs)
        if (found ? count_steps(*job) > count_steps(found) : diff_can_compare(*job))
            found = *job;
    return found;
}

/* `number` is a rank's, or NO_INDEX for all. */
static bool is_chosen(const struct judged_job *job, size_t rank, uint32_t number)
{
    return number == NO_INDEX || job->stepping[rank]->trainer.rank == number;
}

static struct estimate estimate_of(const double *values, size_t count)
{
    struct estimate estimate = {0};

    for (size_t i = 0; i < count; i++)
        estimate.ns += values[i] / (double)count;
    for (size_t i = 0; i < count; i++)
        estimate.variance += pow(values[i] - estimate.ns, 2) / (double)(count * (count - 1));
    return estimate;
}

static struct summary summarize(const struct judged_job *job, size_t first_rank, size_t end_rank)
{
    size_t step_count = count_steps(job), count = MIN(BLOCKS, step_count), taken = 0;
    struct step_phases blocks[BLOCKS] = {0};
    struct summary summary = {0};
    double values[BLOCKS];

    for (size_t s = 0; s < job->step_count; s++) {
        if (!diff_has_step(job, s))
            continue;
        for (size_t r = first_rank; r < end_rank; r++) {
            step_phases_add_row(&blocks[taken * count / step_count], job->stepping[r],
                                job_row(job, r, s));
            step_phases_add_row(&summary.phases, job->stepping[r], job_row(job, r, s));
        }
        taken++;
    }
    for (size_t i = 0; i < count; i++)
        values[i] = step_phases_step_ns(&blocks[i]);
    summary.step = estimate_of(values, count);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        for (size_t i = 0; i < count; i++)
            values[i] = step_phases_mean_ns(&blocks[i], phase);
        summary.parts[phase] = estimate_of(values, count);
    }
    return summary;
}

/* The usual change from one step to the next, as a share of a step. */
static double find_jitter(const struct judged_job *job)
{
    double *changes_ns = calloc(job->step_count, sizeof(double));
    size_t count = 0;

    for (size_t s = 1; changes_ns && s < job->step_count; s++)
        if (job->uses[s] == STEP_JUDGED && job->uses[s - 1] == STEP_JUDGED)
            changes_ns[count++] = fabs(step_wall_ns(job, s) - step_wall_ns(job, s - 1));
    double jitter = count ? median_of(changes_ns, count) / MAX(job->normal_ns, 1) : 0;
    free(changes_ns);
    return jitter;
}

/* How much longer the same work takes: a change in code seldom touches most of these alike. */
static double find_speed_ratio(const struct summary runs[2], double noise_share)
{
    double ratios[PHASE_COUNT];
    size_t count = 0;

    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        if (runs[0].parts[phase].ns > 0 && runs[1].parts[phase].ns > 0)
            ratios[count++] = runs[1].parts[phase].ns / runs[0].parts[phase].ns;
    double ratio =
        count == SEVERAL ? median_of(ratios, count) : runs[1].step.ns / MAX(runs[0].step.ns, 1);
    return MAX(1 / (1 + noise_share), MIN(ratio, 1 + noise_share));
}

/* The part of a change that the speed does not explain. `slack` widens that range by a share. */
static double find_own_change_ns(double before_ns, double after_ns, double ratio, double slack)
{
    double least_ns = before_ns * MIN(1, ratio) / (1 + slack);
    double most_ns = before_ns * MAX(1, ratio) * (1 + slack);

    return after_ns - MAX(least_ns, MIN(after_ns, most_ns));
}

/* Waits for peers and for the loader vary most. A phase's error also has the drift of the speed. */
static double find_phase_change_ns(const struct summary runs[2], enum phase phase, double ratio,
                                   double noise_share)
{
    const struct estimate *before = &runs[0].parts[phase], *after = &runs[1].parts[phase];
    bool is_wait = phase == PHASE_COMMUNICATION || phase == PHASE_DATALOADER;
    double ns =
        find_own_change_ns(before->ns, after->ns, ratio, noise_share * (is_wait ? 2 : 0.25));

    return fabs(after->ns - before->ns) >= DIFF_Z_SCORE * sqrt(before->variance + after->variance)
               ? ns
               : 0;
}

static double find_busy_change_ns(const struct summary runs[2], double noise_share)
{
    double ratio = find_speed_ratio(runs, noise_share), ns = 0;

    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        if (phase != PHASE_COMMUNICATION)
            ns += find_phase_change_ns(runs, phase, ratio, noise_share);
    return ns;
}

/* Where one rank's work changed, the mean of all would show mostly the others' waits. */
static void choose_ranks(struct diff *diff, struct summary runs[2])
{
    const struct judged_job *const *jobs = diff->jobs;
    double most_ns = 1.5 * fabs(find_busy_change_ns(runs, diff->noise_share));
    bool has_grown = runs[1].step.ns >= runs[0].step.ns * find_speed_ratio(runs, diff->noise_share);

    for (size_t r = 0;
         jobs[0]->stepping_count == jobs[1]->stepping_count && r < jobs[0]->stepping_count; r++) {
        const struct summary its[2] = {summarize(jobs[0], r, r + 1), summarize(jobs[1], r, r + 1)};
        double ns = find_busy_change_ns(its, diff->noise_share) * (has_grown ? 1 : -1);

        if (jobs[0]->stepping[r]->trainer.rank != jobs[1]->stepping[r]->trainer.rank ||
            ns <= MAX(most_ns, LEAST_CHANGE_SHARE * diff->steps_ns[0]))
            continue;
        most_ns = ns;
        diff->rank = jobs[0]->stepping[r]->trainer.rank;
        memcpy(runs, its, sizeof(its));
    }
}

static int largest_first(const void *left, const void *right)
{
    const struct change *a = left, *b = right;

    return ORDER_BY(ORDER(fabs(b->after_ns - b->before_ns), fabs(a->after_ns - a->before_ns)),
                    strcmp(a->name, b->name));
}

bool diff_add_change(struct diff *diff, const struct change *change)
{
    bool ok = buffer_append(&diff->changes, change, sizeof(*change));

    buffer_sort(&diff->changes, sizeof(*change), largest_first);
    return ok;
}

static struct profile profile_of(const struct judged_job *job, uint32_t number, unsigned types)
{
    struct profile profile = {.types = types};

    for (size_t r = 0; r < job->stepping_count; r++)
        for (size_t s = 0; is_chosen(job, r, number) && s < job->step_count; s++)
            if (diff_has_step(job, s))
                profile_add_row(&profile, job->stepping[r], job_row(job, r, s));
    return profile;
}

/* Lists the functions that changed by themselves, and adds those changes to `*own_ns`. */
static bool add_functions(struct diff *diff, unsigned types, double *own_ns)
{
    struct profile before = profile_of(diff->jobs[0], diff->rank, types);
    struct profile after = profile_of(diff->jobs[1], diff->rank, types);
    struct table functions = {0};
    bool ok = !before.is_out_of_memory && !after.is_out_of_memory;

    if (before.sampled_ns && after.sampled_ns)
        ok &= profiles_compare(&after, &before, &functions);
    TABLE_EACH(function_change, function, &functions) {
        struct change change = {"function", .stack = function->site->site->site,
                                .before_ns = function->ns[1], .after_ns = function->ns[0]};
        double ns = find_own_change_ns(change.before_ns, change.after_ns, diff->speed_ratio,
                                       diff->noise_share / 4);
        struct stack_frame frame;

        if (!stack_find_own(change.stack, &frame) ||
            fabs(ns) < MAX(LEAST_CHANGE_SHARE * diff->steps_ns[0],
                           DIFF_Z_SCORE * sqrt(function->variance)))
            continue;
        *own_ns += ns;
        snprintf(change.name, sizeof(change.name), "%.*s", frame.function_length, frame.text);
        ok &= diff_add_change(diff, &change);
    }
    table_clear(&functions);
    profile_free(&before);
    profile_free(&after);
    return ok;
}

static bool add_phase(struct diff *diff, enum phase phase)
{
    struct change change = {"phase", .before_ns = step_phases_mean_ns(&diff->phases[0], phase),
                            .after_ns = step_phases_mean_ns(&diff->phases[1], phase)};

    snprintf(change.name, sizeof(change.name), "%s", phase_names[phase]);
    return fabs(change.after_ns - change.before_ns) < LEAST_CHANGE_SHARE * diff->steps_ns[0] ||
           diff_add_change(diff, &change);
}

/* `own_ns` is the sum of the changes that the speed does not explain. */
static enum diff_outcome decide(const struct diff *diff, const struct summary all[2], double own_ns)
{
    double before_ns = MAX(all[0].step.ns, 1), after_ns = MAX(all[1].step.ns, 1);
    double least_ns = LEAST_DIFF_SHARE * before_ns;
    bool is_sure = fabs(after_ns - before_ns) >=
                   DIFF_Z_SCORE * sqrt(all[0].step.variance + all[1].step.variance);

    if (is_sure && MAX(after_ns / before_ns, before_ns / after_ns) > 1 + diff->noise_share)
        return after_ns > before_ns ? DIFF_SLOWER : DIFF_FASTER;
    /* A part that grew matters only if the step did, at one of the two speeds. */
    if (own_ns >= least_ns && after_ns - before_ns * MIN(1, diff->speed_ratio) >= least_ns)
        return DIFF_SLOWER;
    if (own_ns <= -least_ns && before_ns * MAX(1, diff->speed_ratio) - after_ns >= least_ns)
        return DIFF_FASTER;
    return DIFF_SAME;
}

bool diff_compare(struct diff *diff)
{
    double phases_ns = 0, functions_ns = 0, workers_ns = 0, jitter = 0;
    struct summary all[2], runs[2];

    for (int i = 0; i < 2; i++) {
        runs[i] = all[i] = summarize(diff->jobs[i], 0, diff->jobs[i]->stepping_count);
        diff->steps_ns[i] = step_phases_step_ns(&all[i].phases);
        diff->step_counts[i] = count_steps(diff->jobs[i]);
        jitter = MAX(jitter, find_jitter(diff->jobs[i]));
    }
    diff->noise_share = MAX(LEAST_SHARE, MIN(DRIFT_BY_JITTER * jitter, MOST_RUN_NOISE));
    diff->rank = NO_INDEX;
    choose_ranks(diff, runs);
    diff->phases[0] = runs[0].phases;
    diff->phases[1] = runs[1].phases;
    diff->speed_ratio = find_speed_ratio(runs, diff->noise_share);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        if (phase != PHASE_COMMUNICATION || diff->rank == NO_INDEX)
            phases_ns += find_phase_change_ns(runs, phase, diff->speed_ratio, diff->noise_share);

    bool ok = add_functions(diff, SAMPLES_OF_TRAINING, &functions_ns);
    /* The training thread then only waits, at the line of its loop. */
    if (find_phase_change_ns(runs, PHASE_DATALOADER, diff->speed_ratio, diff->noise_share)) {
        struct diff of_workers = *diff;

        of_workers.changes = (struct buffer){0};
        ok &= add_functions(&of_workers, SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER), &workers_ns);
        buffer_free(workers_ns ? &diff->changes : &of_workers.changes);
        diff->changes = workers_ns ? of_workers.changes : diff->changes;
    }
    /* A sample of a thread that waits for its peers is in the function that called them. */
    diff->outcome = decide(diff, all, runs[0].phases.has_passes ? phases_ns : functions_ns);
    bool is_explained = diff->changes.size;
    for (enum phase phase = 0; diff->outcome && !is_explained && phase < PHASE_COUNT; phase++)
        ok &= add_phase(diff, phase);
    return ok;
}
