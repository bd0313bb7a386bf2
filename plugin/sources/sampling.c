/* Decides how often each trainer's stacks are read, and stores what its sampler has read. */
#include "ipc/transport/descriptors.h"
#include "plugin/sources/private.h"

#define FAST_PERIOD_NS (10 * MS_NS)
/* A slowdown gets the fast rate for so long, and at most a share of the time after a burst. */
#define FAST_NS (4 * SECOND_NS)
#define FAST_DUTY_DIVISOR 500
#define FAST_BURST_NS (3 * FAST_NS)
/* `run` is mostly given short jobs, which the usual rate would leave with too few samples. */
#define SHORT_JOB_NS (30 * SECOND_NS)
#define OVERDUE_SWEEP_NS SECOND_NS
/* A process with no Python may load it later, or run it with exec. */
#define FIRST_RETRY_NS (500 * MS_NS)
#define MAX_RETRY_NS (60 * SECOND_NS)
/* Each has a thread and some memory, which a trainer can make it use. */
#define MAX_SAMPLERS_PER_TENANT 64

static bool wants_fast_rate(struct sampling *sampling, const struct trainer *trainer,
                            int64_t now_ns)
{
    if (trainer->step_times.steps < 2 || !trainer->registry->config->sample_period_ns)
        return false;
    if (trainer->registry->config->is_private && !sampling->fast_until_ns)
        sampling->fast_until_ns = now_ns + SHORT_JOB_NS;
    /* A job may have been slow from its start. */
    bool is_suspect =
        !sampling->fast_until_ns || step_time_detector_has_risen(&trainer->step_times);
    if (now_ns >= sampling->fast_until_ns && is_suspect &&
        sampling->fast_debt_ns - now_ns <= (FAST_BURST_NS - FAST_NS) * FAST_DUTY_DIVISOR) {
        sampling->fast_until_ns = now_ns + FAST_NS;
        sampling->fast_debt_ns = MAX(sampling->fast_debt_ns, now_ns) + FAST_NS * FAST_DUTY_DIVISOR;
    }
    return now_ns < sampling->fast_until_ns;
}

static void make_plan(struct trainer_sources *sources, int64_t now_ns)
{
    const struct trainer *trainer = sources->trainer;
    struct sampling *sampling = &sources->sampling;
    struct sampler_plan *plan = &sampling->plan;
    bool is_overdue = trainer->is_attached || step_is_overdue(trainer, now_ns);

    plan->tid = sources->coverage.step_tid;
    plan->has_stepped = trainer->step_times.steps > 1;
    plan->period_ns = trainer->registry->config->sample_period_ns;
    if (wants_fast_rate(sampling, trainer, now_ns))
        plan->period_ns = MIN(plan->period_ns, FAST_PERIOD_NS);
    plan->sweep_ns = plan->period_ns && is_overdue ? OVERDUE_SWEEP_NS : 0;
    if (sampling->traces)
        plan->sweep_ns = TRACE_SAMPLE_PERIOD_NS;
}

static void start(struct trainer_sources *sources, int64_t now_ns)
{
    struct sampling *sampling = &sources->sampling;
    const struct trainer *trainer = sources->trainer;
    const struct process *process = collector_peek(sources->collector, trainer->pid);

    sampling->retry_ns = MIN(MAX(2 * sampling->retry_ns, FIRST_RETRY_NS), MAX_RETRY_NS);
    sampling->start_ns = now_ns + sampling->retry_ns;
    if (!process || !descriptors_are_spare(FOR_A_CONNECTION))
        return;
    if (!sources->tenant->is_trusted && sources->tenant->samplers >= MAX_SAMPLERS_PER_TENANT) {
        facts_add(sources, &(activity_t){.kind = RANKSCOPE_FACT,
                                         .start_ns = now_ns,
                                         .end_ns = now_ns,
                                         .name = FACT_NO_STACKS,
                                         .text = "its user has over 64 trainers on this node"});
        return;
    }
    sampling->sampler =
        sampler_start(trainer->pid, process->start_ticks, trainer->uid, &sampling->plan);
    sources->tenant->samplers += !!sampling->sampler;
}

void sampling_update(struct trainer_sources *sources)
{
    struct sampling *sampling = &sources->sampling;
    int64_t now_ns = monotonic_ns();

    if (sources->trainer->exited_ns ||
        (sampling->sampler && sampler_has_ended(sampling->sampler))) {
        sampling_drain(sources);
        sampling_stop(sources);
        return;
    }
    make_plan(sources, now_ns);
    if (sampling->sampler)
        sampler_set_plan(sampling->sampler, &sampling->plan);
    else if ((sampling->plan.period_ns || sampling->plan.sweep_ns) && now_ns >= sampling->start_ns)
        start(sources, now_ns);
}

void collector_want_samples(struct collector *collector, const struct trainer *trainer, int change)
{
    struct trainer_sources *sources = sources_of(collector, trainer);

    sources->sampling.traces += (unsigned)change;
    sources->sampling.start_ns = MIN(sources->sampling.start_ns, monotonic_ns());
    sampling_update(sources);
}

static void on_record(void *context, const activity_t *record)
{
    struct trainer_sources *sources = context;

    if (record->kind == RANKSCOPE_FACT)
        facts_add(sources, record);
    else
        trainer_add(sources->trainer, record);
}

void sampling_drain(struct trainer_sources *sources)
{
    if (sources->sampling.sampler)
        sampler_drain(sources->sampling.sampler, on_record, sources);
}

void sampling_stop(struct trainer_sources *sources)
{
    sources->tenant->samplers -= !!sources->sampling.sampler;
    sampler_stop(sources->sampling.sampler);
    sources->sampling.sampler = NULL;
}

void sampling_note_process(struct trainer_sources *sources, pid_t pid, bool is_alive)
{
    pid_t *workers = sources->sampling.plan.workers, *free_place = NULL;

    if (pid == sources->trainer->pid)
        return;
    for (size_t i = 0; i < SAMPLER_MAX_WORKERS; i++) {
        if (workers[i] == pid) {
            workers[i] = is_alive ? pid : 0;
            return;
        }
        if (!workers[i] && !free_place)
            free_place = &workers[i];
    }
    if (is_alive && free_place)
        *free_place = pid;
}
