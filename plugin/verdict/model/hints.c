/* Finds what a job could gain, or what may go wrong, although nothing changed and no rank differs.
 */
#include "plugin/verdict/model/pause_costs.h"
#include "plugin/verdict/model/profile.h"
#include "plugin/verdict/model/step_phases.h"
#include "plugin/verdict/window.h"

#include <float.h>

struct hinting {
    struct verdict *verdict;
    const struct judged_job *job;
    const struct pause_costs *costs;
    struct step_phases phases;  /* of all ranks */
    double step_ns, step_count; /* of the judged steps in the window */
};

/* `ranks` is NULL for all. The gain is over the window. */
static void add_hint(const struct hinting *hinting, struct hint hint, const struct buffer *ranks)
{
    const struct judged_job *job = hinting->job;

    hint.job = job;
    for (size_t r = 0; !ranks && r < job->stepping_count; r++)
        verdict_append(hinting->verdict, &hint.ranks, &job->stepping[r]->trainer.rank,
                       sizeof(uint32_t));
    if (ranks)
        verdict_append(hinting->verdict, &hint.ranks, ranks->data, ranks->size);
    if (buffer_append(&hinting->verdict->hints, &hint, sizeof(hint)))
        return;
    hinting->verdict->is_out_of_memory = true;
    buffer_free(&hint.ranks);
}

static struct hint hint_of_steps(const struct hinting *hinting, const char *kind,
                                 double step_gain_ns)
{
    /* A step with a pause has that waste too. */
    double gain_ns = step_gain_ns * (double)hinting->costs->step_count;

    return (struct hint){.kind = kind,
                         .gain_ns = whole_ns(gain_ns),
                         .step_gain_ns = whole_ns(step_gain_ns),
                         .share = gain_ns / MAX(hinting->costs->wall_ns, 1)};
}

static bool is_in_steps(const struct judged_job *job, size_t rank, size_t step)
{
    return job->uses[step] == STEP_JUDGED &&
           row_is_in_window(job->stepping[rank], job_row(job, rank, step));
}

static struct profile profile_of_job(const struct judged_job *job, unsigned types)
{
    struct profile profile = {.types = types};

    for (size_t r = 0; r < job->stepping_count; r++)
        for (size_t s = 0; s < job->step_count; s++)
            if (is_in_steps(job, r, s))
                profile_add_row(&profile, job->stepping[r], job_row(job, r, s));
    return profile;
}

/* Whether a finding already names that function, or one that it calls. */
static bool is_a_finding(const struct hinting *hinting, const char *stack)
{
    struct stack_frame frame, its;

    if (!stack_find_own(stack, &frame))
        return false;
    BUFFER_EACH(const struct finding, finding, &hinting->verdict->findings)
        for (const char *at = finding->place.stack; finding->job == hinting->job &&
                                                    finding->outcome == OUTCOME_SLOW &&
                                                    stack_next_frame(&at, &its);)
            if (frame.function_length == its.function_length &&
                !memcmp(frame.text, its.text, (size_t)frame.function_length))
                return true;
    return false;
}

static void hint_outside_model(const struct hinting *hinting)
{
    double outside_ns = step_phases_outside_ns(&hinting->phases);

    if (!hinting->phases.ns[PHASE_FORWARD] || outside_ns < LEAST_HINT_SHARE * hinting->step_ns)
        return;
    struct profile profile = profile_of_job(hinting->job, SAMPLES_OF(CONTRIBUTION_SAMPLE_OUTSIDE));
    /* On a device, only the part that leaves it idle is lost. */
    double lost_share = MIN(1, outside_ns / MAX(step_phases_outside_ns(&profile.phases), 1));
    const struct caller caller =
        profile_find_caller(&profile, LEAST_HINT_SHARE * hinting->step_ns / lost_share);

    profile_free(&profile);
    if (!caller.site)
        return;
    double ns = lost_share * caller.ns;
    struct hint hint = hint_of_steps(hinting, "outside-model", ns);
    hint.stack = verdict_printf(hinting->verdict, "%.*s", caller.length, caller.site->site);
    if (hint.share < LEAST_SHARE || is_a_finding(hinting, hint.stack))
        return;
    bool is_between = 2 * step_phases_mean_ns(&hinting->phases, PHASE_BETWEEN) > outside_ns;
    hint.summary = verdict_printf(
        hinting->verdict, "%s of each step is in one function %s", TIME(ns),
        is_between ? "between the optimizer and the next forward" : "outside the model");
    hint.advice = "make it cheaper, do it less often, or move it to the loader's workers";
    add_hint(hinting, hint, NULL);
}

/* In each step, the rank that came last waited only for the transfers. A backend that runs on the
 * CPU also keeps the rank from it, which counts with `with_cpu`. */
static double find_transfers_ns(const struct hinting *hinting, bool with_cpu)
{
    const struct judged_job *job = hinting->job;
    double sum_ns = 0;

    for (size_t s = 0; s < job->step_count; s++) {
        float least_ns = FLT_MAX;

        if (!is_in_steps(job, 0, s))
            continue;
        for (size_t r = 0; r < job->stepping_count; r++) {
            const float *shares = job_row(job, r, s)->shares;
            float cpu_ns = with_cpu ? shares[SHARE_OWN_CPU] + shares[SHARE_JOB_CPU] : 0;

            least_ns = MIN(least_ns, shares[SHARE_PEERS] + cpu_ns);
        }
        sum_ns += least_ns;
    }
    return sum_ns / hinting->step_count;
}

static double count_extra_syncs(const struct hinting *hinting)
{
    const struct judged_job *job = hinting->job;
    double count = 0;

    for (size_t s = 0; s < job->step_count; s++)
        if (is_in_steps(job, 0, s))
            count +=
                row_find_range(job->stepping[0], job_row(job, 0, s), DOMAIN_LOOP, LOOP_EXTRA_SYNC)
                    .count;
    return count / hinting->step_count;
}

static bool has_slowdown(const struct hinting *hinting)
{
    BUFFER_EACH(const struct finding, finding, &hinting->verdict->findings)
        if (finding->job == hinting->job && finding->outcome == OUTCOME_SLOW)
            return true;
    return false;
}

static void hint_communication(const struct hinting *hinting)
{
    const struct judged_job *job = hinting->job;
    double extra = count_extra_syncs(hinting),
           ns = extra > 0 ? find_transfers_ns(hinting, true) : 0;
    struct hint hint = hint_of_steps(hinting, "extra-syncs", ns * extra / (extra + 1));

    if (hint.share >= LEAST_SHARE) {
        hint.summary = verdict_printf(
            hinting->verdict, "gradients are averaged %.0f times a step, where once would do",
            extra + 1);
        hint.advice = "run all but the last micro-batch of a step under the model's no_sync()";
        add_hint(hinting, hint, NULL);
        return;
    }
    /* A pipeline's stages, and ranks with absent peers, also wait for each other's work. */
    ns = find_transfers_ns(hinting, false);
    hint = hint_of_steps(hinting, "exposed-communication", ns);
    if (hint.share < LEAST_HINT_SHARE || job->stage_count > 1 || job->stepping_count < 2 ||
        job->stepping_count < job->world_size || has_slowdown(hinting))
        return;
    hint.summary = verdict_printf(
        hinting->verdict, "transfers take %s of each step, with no work beside them", TIME(ns));
    hint.advice = "give each rank more work between transfers, or send gradients in 16 bits";
    add_hint(hinting, hint, NULL);
}

/* Anomaly detection saves a traceback for each operator. */
static double find_tracebacks_ns(const struct judged_job *job)
{
    struct profile profile = profile_of_job(job, SAMPLES_OF_TRAINING);
    double ns = 0;

    TABLE_EACH(profile_site, sum, &profile.sites)
        if (strstr(sum->site->site, "traceback.py)") || strstr(sum->site->site, "linecache.py)"))
            ns += profile_site_ns(&profile, sum);
    profile_free(&profile);
    return ns;
}

/* A host that waits for each kernel leaves its device idle while it launches the next. */
static double find_idle_ns(const struct judged_job *job)
{
    double ns = 0, count = 0;

    for (size_t s = 0; s < job->step_count; s++) {
        const float *shares = job_row(job, 0, s)->shares;

        if (is_in_steps(job, 0, s) && shares[SHARE_KERNELS] > 0) {
            ns += shares[SHARE_WORK] + shares[SHARE_IN_API];
            count++;
        }
    }
    return ns / MAX(count, 1);
}

static void hint_debug_modes(const struct hinting *hinting)
{
    static const struct {
        const char *fact, *value, *name;
        double (*find_cost_ns)(const struct judged_job *job);
    } modes[] = {
        {"torch anomaly detection", "True", "autograd's anomaly detection", find_tracebacks_ns},
        {"CUDA_LAUNCH_BLOCKING", "1", "CUDA_LAUNCH_BLOCKING=1", find_idle_ns},
        {"ASCEND_LAUNCH_BLOCKING", "1", "ASCEND_LAUNCH_BLOCKING=1", find_idle_ns},
        {"TORCH_DISTRIBUTED_DEBUG", "DETAIL", "TORCH_DISTRIBUTED_DEBUG=DETAIL", NULL},
        {"python tracemalloc", "True", "tracemalloc", NULL},
        {"python tracing", "True", "a debugger or a coverage tool", NULL},
    };
    const struct judged_job *job = hinting->job;

    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        struct buffer ranks = {0};

        for (size_t r = 0; r < job->stepping_count; r++)
            if (!strcasecmp(rank_steps_fact(job->stepping[r], modes[i].fact) ?: "", modes[i].value))
                verdict_append(hinting->verdict, &ranks, &job->stepping[r]->trainer.rank,
                               sizeof(uint32_t));
        if (!ranks.size)
            continue;
        struct hint hint = hint_of_steps(hinting, "debug-mode",
                                         modes[i].find_cost_ns ? modes[i].find_cost_ns(job) : 0);
        /* What was measured is only a part of its cost, so a small figure would mislead. */
        if (hint.share < LEAST_SHARE)
            hint = hint_of_steps(hinting, hint.kind, 0);
        hint.summary = verdict_printf(hinting->verdict, "%s is on", modes[i].name);
        hint.advice = "turn it off, unless you are looking for a bug";
        add_hint(hinting, hint, &ranks);
        buffer_free(&ranks);
    }
}

static void hint_pauses(const struct hinting *hinting, enum pause_kind kind, struct hint hint)
{
    const struct pause_cost *cost = &hinting->costs->kinds[kind];

    if (!cost->count || cost->ns < LEAST_SHARE * hinting->costs->wall_ns)
        return;
    hint.gain_ns = whole_ns(cost->ns);
    hint.share = cost->ns / hinting->costs->wall_ns;
    hint.stack = pause_find_place(hinting->job, cost, kind).stack;
    hint.summary = verdict_printf(hinting->verdict, "%zu %s took %s each", cost->count,
                                  hint.summary, TIME(cost->ns / (double)cost->count));
    add_hint(hinting, hint, &cost->ranks);
}

static void hint_start_up(const struct hinting *hinting)
{
    const struct judged_job *job = hinting->job;
    struct profile profile = {.types = SAMPLES_OF_TRAINING};
    double ns = 0;

    if (!row_is_in_window(job->stepping[0], job_row(job, 0, 0)))
        return;
    for (size_t s = 0; s < job->step_count && job->uses[s] == STEP_WARM_UP; s++) {
        ns += MAX(0, step_wall_ns(job, s) - job->normal_ns);
        /* The others wait for the last, so a rank that waits says nothing of the cause. */
        size_t busiest = 0;
        for (size_t r = 1; r < job->stepping_count; r++)
            if (row_busy_ns(job_row(job, r, s)) > row_busy_ns(job_row(job, busiest, s)))
                busiest = r;
        profile_add_row(&profile, job->stepping[busiest], job_row(job, busiest, s));
    }
    struct hint hint = {
        .kind = "start-up",
        .gain_ns = whole_ns(ns),
        .share = ns / MAX(ns + hinting->costs->wall_ns, 1),
        .stack = place_of(profile_find_excess(&profile, NULL)).stack,
        .advice = "it is paid again at each restart: cache what it prepares or compiles",
    };
    profile_free(&profile);
    if (ns < LEAST_START_UP_NS || hint.share < LEAST_HINT_SHARE)
        return;
    hint.summary =
        verdict_printf(hinting->verdict, "the job took %s to reach its usual step", TIME(ns));
    add_hint(hinting, hint, NULL);
}

static void hint_memory(const struct hinting *hinting)
{
    const struct judged_job *job = hinting->job;
    struct buffer ranks = {0};
    struct growth most = {0};

    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct growth growth = memory_find_growth(job->stepping[r]);

        if (growth.step_bytes)
            verdict_append(hinting->verdict, &ranks, &job->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
        most = growth.step_bytes > most.step_bytes ? growth : most;
    }
    if (ranks.size)
        add_hint(hinting,
                 (struct hint){
                     .kind = "memory-growth",
                     .summary = verdict_printf(hinting->verdict, "%s", text_of_growth(most).text),
                     .advice = ADVICE_FOR_LEAK},
                 &ranks);
    buffer_free(&ranks);
}

void hints_find(struct verdict *verdict, const struct judged_job *job,
                const struct pause_costs *costs)
{
    struct hinting hinting = {verdict, job, costs, .phases = step_phases_of_role(job, NULL)};

    hinting.step_ns = MAX(step_phases_step_ns(&hinting.phases), 1);
    for (size_t s = 0; s < job->step_count; s++)
        hinting.step_count += is_in_steps(job, 0, s);
    if (hinting.step_count >= MIN_STEPS) {
        hint_outside_model(&hinting);
        hint_communication(&hinting);
        hint_debug_modes(&hinting);
        hint_start_up(&hinting);
    }
    hint_pauses(&hinting, PAUSE_CHECKPOINT,
                (struct hint){.kind = "checkpoints",
                              .summary = "save(s)",
                              .advice = "save less often, or in the background, as "
                                        "torch.distributed.checkpoint.async_save does"});
    hint_pauses(&hinting, PAUSE_EVALUATION,
                (struct hint){.kind = "evaluation",
                              .summary = "evaluation(s)",
                              .advice = "evaluate less often or on fewer samples, and share the "
                                        "samples among all ranks"});
    hint_memory(&hinting);
}
