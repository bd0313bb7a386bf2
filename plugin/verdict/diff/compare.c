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
    struct estimate step, parts[PHASE_COUNT]; /* communication is of the rank that waits least */
    double luck_ns; /* in minor page faults and behind the job's own threads, as runs differ in */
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
    double values[BLOCKS], transfers_ns[BLOCKS] = {0};
    struct step_phases blocks[BLOCKS] = {0};
    struct summary summary = {0};

    for (size_t s = 0; s < job->step_count; s++) {
        if (!diff_has_step(job, s))
            continue;
        size_t block = taken++ * count / step_count;
        double least_ns = INFINITY;

        for (size_t r = first_rank; r < end_rank; r++) {
            const struct step_row *row = job_row(job, r, s);

            step_phases_add_row(&blocks[block], job->stepping[r], row);
            step_phases_add_row(&summary.phases, job->stepping[r], row);
            least_ns = MIN(least_ns, row->shares[SHARE_PEERS]);
            summary.luck_ns += row->shares[SHARE_MINOR_FAULTS] + row->shares[SHARE_OWN_CPU] +
                               row->shares[SHARE_JOB_CPU];
        }
        transfers_ns[block] += least_ns * (double)(end_rank - first_rank);
    }
    summary.luck_ns /= (double)MAX(summary.phases.row_count, 1);
    for (size_t i = 0; i < count; i++)
        values[i] = step_phases_step_ns(&blocks[i]);
    summary.step = estimate_of(values, count);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        for (size_t i = 0; i < count; i++)
            values[i] = phase == PHASE_COMMUNICATION
                            ? transfers_ns[i] / (double)MAX(blocks[i].row_count, 1)
                            : step_phases_mean_ns(&blocks[i], phase);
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
struct speed {
    double least, ratio, most;
};

static struct speed find_speed(const struct summary runs[2])
{
    double ratios[PHASE_COUNT], ratio = runs[1].step.ns / MAX(runs[0].step.ns, 1);
    size_t count = 0;

    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        if (runs[0].parts[phase].ns > 0 && runs[1].parts[phase].ns > 0)
            ratios[count++] = runs[1].parts[phase].ns / runs[0].parts[phase].ns;
    if (count < SEVERAL)
        return (struct speed){ratio, ratio, ratio};
    return (struct speed){MIN(ratios[0], MIN(ratios[1], ratios[2])), median_of(ratios, count),
                          MAX(ratios[0], MAX(ratios[1], ratios[2]))};
}

static double within_noise(double ratio, double noise_share)
{
    return MAX(1 / (1 + noise_share), MIN(ratio, 1 + noise_share));
}

/* What changed by itself, in one rank or in the mean of all. */
struct scope {
    uint32_t rank; /* or NO_INDEX */
    struct summary runs[2];
    double speed_ratio;
    double phases_ns, functions_ns; /* sums of the changes that the speed does not explain */
    struct buffer changes;
    bool is_out_of_memory;
};

/* The part of a change that speed and luck do not explain. `slack` widens their range by a share.
 */
static double find_own_change_ns(const struct scope *scope, double before_ns, double after_ns,
                                 double slack)
{
    double luck_ns = scope->runs[1].luck_ns - scope->runs[0].luck_ns;
    double least_ns = before_ns * MIN(1, scope->speed_ratio) / (1 + slack);
    double most_ns = before_ns * MAX(1, scope->speed_ratio) * (1 + slack);

    /* Code that was not there cannot have had bad luck. */
    most_ns += MAX(0, MIN(luck_ns, before_ns));
    least_ns -= MAX(0, MIN(-luck_ns, after_ns));
    return after_ns - MAX(least_ns, MIN(after_ns, most_ns));
}

/* Waits for peers and for the loader vary most. */
static double find_phase_change_ns(const struct diff *diff, const struct scope *scope,
                                   enum phase phase)
{
    const struct estimate *before = &scope->runs[0].parts[phase];
    const struct estimate *after = &scope->runs[1].parts[phase];
    bool is_wait = phase == PHASE_COMMUNICATION || phase == PHASE_DATALOADER;

    if (fabs(after->ns - before->ns) < DIFF_Z_SCORE * sqrt(before->variance + after->variance))
        return 0;
    return find_own_change_ns(scope, before->ns, after->ns,
                              diff->noise_share * (is_wait ? WAIT_SLACK : WORK_SLACK));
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

static double find_code_change_ns(const struct diff *diff, const struct scope *scope,
                                  const struct code_change *code)
{
    double ns = find_own_change_ns(scope, code->ns[1], code->ns[0], diff->noise_share * WORK_SLACK);

    return fabs(ns) >= LEAST_CHANGE_SHARE * diff->steps_ns[0] &&
                   fabs(code->ns[0] - code->ns[1]) >= DIFF_Z_SCORE * sqrt(code->variance)
               ? ns
               : 0;
}

/* A new call shows much sooner than a change in the whole of a large function. */
static void add_function(const struct diff *diff, struct scope *scope,
                         const struct profile profiles[2], const struct code_change *function)
{
    struct change change = {.kind = "function", .stack = function->site->site};
    double whole_ns = find_code_change_ns(diff, scope, function), calls_ns = 0, most_ns = 0;
    struct table calls = {0};
    struct stack_frame frame;

    if (MAX(function->ns[0], function->ns[1]) < LEAST_CHANGE_SHARE * diff->steps_ns[0] ||
        !stack_find_own(change.stack, &frame))
        return;
    scope->is_out_of_memory |=
        !profiles_compare_calls(&profiles[1], &profiles[0], function, &calls);
    TABLE_EACH(code_change, call, &calls) {
        double ns = find_code_change_ns(diff, scope, call);

        calls_ns += ns;
        change.before_ns += ns ? call->ns[1] : 0;
        change.after_ns += ns ? call->ns[0] : 0;
        change.stack = fabs(ns) > most_ns ? call->site->site : change.stack;
        most_ns = MAX(most_ns, fabs(ns));
    }
    table_clear(&calls);
    if (fabs(whole_ns) >= fabs(calls_ns)) {
        change.before_ns = function->ns[1];
        change.after_ns = function->ns[0];
    }
    double own_ns = fabs(whole_ns) >= fabs(calls_ns) ? whole_ns : calls_ns;
    if (fabs(own_ns) < LEAST_CHANGE_SHARE * diff->steps_ns[0])
        return;
    scope->functions_ns += own_ns;
    snprintf(change.name, sizeof(change.name), "%.*s", frame.function_length, frame.text);
    scope->is_out_of_memory |= !buffer_append(&scope->changes, &change, sizeof(change));
}

static void add_functions(const struct diff *diff, struct scope *scope, size_t first_rank,
                          size_t rank_count, unsigned types)
{
    struct profile profiles[2] = {{.types = types}, {.types = types}};
    struct table functions = {0};

    for (int i = 0; i < 2; i++) {
        const struct judged_job *job = diff->jobs[i];

        for (size_t r = first_rank; r < MIN(first_rank + rank_count, job->stepping_count); r++)
            for (size_t s = 0; s < job->step_count; s++)
                if (diff_has_step(job, s))
                    profile_add_row(&profiles[i], job->stepping[r], job_row(job, r, s));
        scope->is_out_of_memory |= profiles[i].is_out_of_memory;
    }
    if (profile_has_samples(&profiles[0]) && profile_has_samples(&profiles[1]))
        scope->is_out_of_memory |= !profiles_compare(&profiles[1], &profiles[0], &functions);
    TABLE_EACH(code_change, function, &functions)
        add_function(diff, scope, profiles, function);
    table_clear(&functions);
    profile_free(&profiles[0]);
    profile_free(&profiles[1]);
}

/* `index` is a rank's in `stepping`, or NO_INDEX for all. Free its changes. */
static struct scope compare_scope(const struct diff *diff, uint32_t index)
{
    size_t first = index == NO_INDEX ? 0 : index, count = index == NO_INDEX ? NO_INDEX : 1;
    struct scope scope = {.rank = NO_INDEX};

    if (index != NO_INDEX)
        scope.rank = diff->jobs[0]->stepping[index]->trainer.rank;
    for (int i = 0; i < 2; i++)
        scope.runs[i] =
            summarize(diff->jobs[i], first, MIN(first + count, diff->jobs[i]->stepping_count));
    scope.speed_ratio = find_speed(scope.runs).ratio;
    if (!scope.runs[0].phases.has_passes)
        scope.speed_ratio = within_noise(scope.speed_ratio, diff->noise_share);
    /* One rank's wait for its peers only mirrors their work. */
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        if (phase != PHASE_COMMUNICATION || index == NO_INDEX)
            scope.phases_ns += find_phase_change_ns(diff, &scope, phase);

    if (find_phase_change_ns(diff, &scope, PHASE_DATALOADER))
        add_functions(diff, &scope, first, count, SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER));
    /* Where the workers changed, the training thread only waits, at the line of its loop. */
    unsigned waits = SAMPLES_OF(sample_type_of_phase(PHASE_COMMUNICATION));
    if (scope.changes.size)
        waits |= SAMPLES_OF(sample_type_of_phase(PHASE_DATALOADER));
    scope.functions_ns = 0;
    add_functions(diff, &scope, first, count, SAMPLES_OF_TRAINING & ~waits);
    return scope;
}

static double own_change_ns(const struct scope *scope)
{
    return fabs(scope->phases_ns) > fabs(scope->functions_ns) ? scope->phases_ns
                                                              : scope->functions_ns;
}

/* Where one rank's work changed, the mean of all would show mostly the others' waits. */
static void choose_rank(const struct diff *diff, struct scope *chosen)
{
    const struct judged_job *const *jobs = diff->jobs;
    bool has_grown = own_change_ns(chosen)
                         ? own_change_ns(chosen) > 0
                         : diff->steps_ns[1] >= diff->steps_ns[0] * chosen->speed_ratio;
    double most_ns = MAX(1.5 * fabs(chosen->functions_ns), LEAST_CHANGE_SHARE * diff->steps_ns[0]);

    if (jobs[0]->stepping_count != jobs[1]->stepping_count || jobs[0]->stepping_count == 1)
        return;
    for (uint32_t r = 0; r < jobs[0]->stepping_count; r++) {
        struct scope its = compare_scope(diff, r);
        double ns = own_change_ns(&its) * (has_grown ? 1 : -1);

        if (its.rank != jobs[1]->stepping[r]->trainer.rank || ns <= most_ns) {
            buffer_free(&its.changes);
            continue;
        }
        most_ns = ns;
        buffer_free(&chosen->changes);
        *chosen = its;
    }
}

static bool add_phase(struct diff *diff, enum phase phase)
{
    struct change change = {"phase", .before_ns = step_phases_mean_ns(&diff->phases[0], phase),
                            .after_ns = step_phases_mean_ns(&diff->phases[1], phase)};

    snprintf(change.name, sizeof(change.name), "%s", phase_names[phase]);
    return fabs(change.after_ns - change.before_ns) < LEAST_CHANGE_SHARE * diff->steps_ns[0] ||
           diff_add_change(diff, &change);
}

static enum diff_outcome decide(const struct diff *diff, const struct summary all[2])
{
    double before_ns = MAX(all[0].step.ns, 1), after_ns = MAX(all[1].step.ns, 1);
    double least_ns = LEAST_DIFF_SHARE * before_ns;
    bool is_sure = fabs(after_ns - before_ns) >=
                   DIFF_Z_SCORE * sqrt(all[0].step.variance + all[1].step.variance);

    if (is_sure && MAX(after_ns / before_ns, before_ns / after_ns) > 1 + diff->noise_share)
        return after_ns > before_ns ? DIFF_SLOWER : DIFF_FASTER;
    /* The median leans towards the phase that has changed. */
    const struct speed speed = find_speed(all);
    double ratio = within_noise(diff->own_ns > 0 ? speed.least : speed.most, diff->noise_share);
    /* A part that grew matters only if the step did, at one of the two speeds. */
    if (diff->own_ns >= least_ns && after_ns - before_ns * MIN(1, ratio) >= least_ns)
        return DIFF_SLOWER;
    if (diff->own_ns <= -least_ns && before_ns * MAX(1, ratio) - after_ns >= least_ns)
        return DIFF_FASTER;
    return DIFF_SAME;
}

bool diff_compare(struct diff *diff)
{
    struct summary all[2];
    double jitter = 0;

    for (int i = 0; i < 2; i++) {
        all[i] = summarize(diff->jobs[i], 0, diff->jobs[i]->stepping_count);
        diff->steps_ns[i] = step_phases_step_ns(&all[i].phases);
        diff->step_counts[i] = count_steps(diff->jobs[i]);
        jitter = MAX(jitter, find_jitter(diff->jobs[i]));
    }
    diff->noise_share = MAX(LEAST_SHARE, MIN(DRIFT_BY_JITTER * jitter, MOST_RUN_NOISE));

    struct scope scope = compare_scope(diff, NO_INDEX);
    choose_rank(diff, &scope);
    diff->own_ns = own_change_ns(&scope);
    diff->rank = scope.rank;
    diff->phases[0] = scope.runs[0].phases;
    diff->phases[1] = scope.runs[1].phases;
    diff->changes = scope.changes;
    buffer_sort(&diff->changes, sizeof(struct change), largest_first);
    diff->outcome = decide(diff, all);

    bool ok = !scope.is_out_of_memory, is_explained = diff->changes.size;
    for (enum phase phase = 0; diff->outcome && !is_explained && phase < PHASE_COUNT; phase++)
        ok &= add_phase(diff, phase);
    return ok;
}
