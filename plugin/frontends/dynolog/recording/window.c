/* Opens and ends a recording's trace. A recording can be scheduled further ahead than a trace. */
#include "plugin/frontends/dynolog/recording/private.h"
#include "plugin/service/devices.h"
#include "plugin/service/trace.h"

/* A trace opens this long before its first step, so that device sources have time to start. */
#define LEAD_NS (6 * DEVICE_TIMEOUT_NS)
#define LEAD_STEPS 3
#define FIRST_STEP_TIMEOUT_NS (600 * SECOND_NS)
#define STEP_TIMEOUT_NS (3600 * SECOND_NS)
#define NO_STEP (UINT64_MAX / 2)

uint64_t recording_first_step(const struct recording *recording)
{
    const struct trainer *own = recording->request.trainer, *peer;
    uint64_t first = recording->request.first_step;

    if (recording->first_step)
        return recording->first_step;
    DL_FOREACH(own->registry->trainers, peer) {
        bool is_peer =
            !peer->exited_ns && peer->tenant == own->tenant && trainer_is_same_job(peer, own);

        if (peer == own || is_peer)
            first = MAX(first, MIN(peer->step, NO_STEP) + 1);
    }
    return first;
}

/* The trace has chosen a first step for its own trainer alone. Setting NO_STEP holds the trace back
 * until choose_first_steps() picks one for the whole job. */
static void on_open(void *context)
{
    struct recording *recording = context;

    if (recording->request.steps)
        trace_set_first_step(recording->trace, NO_STEP);
    recording_wake(recording);
}

static bool awaits_first_step(const struct recording *other, const struct recording *recording)
{
    return other->request.steps && other->trace && !other->first_step &&
           trainer_is_same_job(other->request.trainer, recording->request.trainer);
}

/* Sets the first step of the job's waiting recordings, once none awaits a device source. */
static void choose_first_steps(const struct recording *recording)
{
    struct recorder *recorder = recording->recorder;
    struct recording *other;

    DL_FOREACH(recorder->recordings, other)
        if (awaits_first_step(other, recording) && trace_is_opening(other->trace))
            return;
    collector_drain(recorder->service->collector, DRAIN_NOW);
    DL_FOREACH(recorder->recordings, other) {
        if (awaits_first_step(other, recording)) {
            other->first_step = recording_first_step(other);
            other->began_late = other->named_step && other->first_step != other->named_step;
            trace_set_first_step(other->trace, other->first_step);
            recording_wake(other);
        }
    }
}

static bool has_stopped_stepping(const struct recording *recording)
{
    const struct trainer *trainer = recording->request.trainer;
    int64_t idle_ns = monotonic_ns() - MAX(trainer->step_times.stepped_ns, recording->start_ns);

    return recording->request.steps &&
           idle_ns > (trainer->has_stepped ? STEP_TIMEOUT_NS : FIRST_STEP_TIMEOUT_NS);
}

static bool is_due(const struct recording *recording)
{
    const struct trainer *trainer = recording->request.trainer;
    const struct step_time_detector *step_times = &trainer->step_times;
    int64_t step_ns =
        step_times->steps ? MIN(step_times->usual_ns, step_times->latest_ns) : SECOND_NS;
    uint64_t steps_left = MAX(recording->request.first_step, trainer->step) - trainer->step;

    if (recording->is_stopped || has_stopped_stepping(recording))
        return true;
    if (monotonic_ns() < recording->start_ns)
        return false;
    return !recording->request.steps || steps_left <= LEAD_STEPS ||
           steps_left <= (uint64_t)(LEAD_NS / MAX(1, step_ns));
}

static int begin(struct recording *recording, error_text *error)
{
    const struct recording_request *request = &recording->request;
    /* The file belongs to the trainer's user, so trace with that user's permissions. */
    const struct peer peer = {.pid = request->trainer->pid,
                              .uid = request->trainer->uid,
                              .gid = NO_GROUP,
                              .container = request->trainer->container};
    Rankscope__V1__StartTrace start = RANKSCOPE__V1__START_TRACE__INIT;
    struct service *service = recording->recorder->service;
    char *kinds[KIND_COUNT];
    uint64_t id;

    start.own_trainer = true;
    start.stacks = request->stacks;
    start.device = recording->device;
    start.kinds = kinds;
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        if (request->kinds & KIND_BIT(kind))
            kinds[start.n_kinds++] = (char *)kind_name(kind);
    if (request->steps) {
        start.window_case = RANKSCOPE__V1__START_TRACE__WINDOW_STEPS;
        start.steps = request->steps;
        start.timeout_ns = YEAR_NS;
    } else if (request->duration_ns) {
        start.window_case = RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS;
        start.duration_ns = (uint64_t)request->duration_ns;
    } else {
        start.window_case = RANKSCOPE__V1__START_TRACE__WINDOW_UNTIL_STOPPED;
    }
    int result = trace_start(service, recording, &peer, &start, &id, error);
    if (result)
        return result;
    recording->has_begun = true;
    recording->is_profiling = request->profiler;
    if (recording->is_profiling)
        trainer_begin_profiling(request->trainer, request->profiler);
    recording->trace = trace_find(service, recording, id);
    trace_notify_closed(recording->trace, recording_wake, recording);
    if (trace_is_opening(recording->trace))
        trace_notify_open(recording->trace, on_open, recording);
    else
        on_open(recording);
    return 0;
}

int recording_update_window(struct recording *recording, error_text *error)
{
    const struct trainer *trainer = recording->request.trainer;
    bool is_gone = trainer->exited_ns || trainer->is_detached;
    struct trace *trace = recording->trace;

    if (!recording->has_begun && is_gone) {
        recording->lost_trainer = true;
        return fail(error, -ESRCH, "the trainer ended before the window began");
    }
    if (!recording->has_begun)
        return is_due(recording) ? begin(recording, error) : 0;
    if (!trace)
        return 0;
    if (recording->request.steps && !recording->first_step)
        choose_first_steps(recording);
    if (is_gone && !recording->request.steps && !trace_has_ended(trace))
        recording->lost_trainer = true;
    if (is_gone || recording->is_stopped || has_stopped_stepping(recording))
        trace_stop(trace);
    if (trace_is_short_of_steps(trace) && !recording->is_short) {
        recording->is_short = true;
        recording->lost_trainer = is_gone;
    }
    return 0;
}
