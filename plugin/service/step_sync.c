/* Has several nodes record the same steps: each proposes a first one, and is told the highest. */
#include "plugin/service/trace_private.h"

/* A process that a restart has replaced may live on for a while, at a far higher step. */
static bool is_replaced(const struct trace *trace, const struct trainer *trainer)
{
    const struct part *part;

    DL_FOREACH(trace->parts, part) {
        const struct trainer *other = part->trainer;

        if (other->uid != trainer->uid || other->identity.rank != trainer->identity.rank)
            continue;
        if (other->identity.attempt > trainer->identity.attempt &&
            !strcmp(other->identity.job, trainer->identity.job))
            return true;
    }
    return false;
}

/* Each node counts a job's restarts by itself, so the attempt is no part of a proposal. */
static Rankscope__V1__FirstStep *step_of(const struct trainer *trainer,
                                         Rankscope__V1__FirstStep **steps, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (steps[i]->uid == trainer->uid && !strcmp(steps[i]->job, trainer->identity.job))
            return steps[i];
    return NULL;
}

bool trace_propose_steps(const struct trace *trace, struct arena *arena,
                         Rankscope__V1__TraceStarted *reply)
{
    const struct part *part;

    if (!trace->awaits_agreement)
        return true;
    reply->first_steps = arena_alloc(arena, trace->trainers * sizeof(void *));
    if (!reply->first_steps)
        return false;
    DL_FOREACH(trace->parts, part) {
        const struct trainer *trainer = part->trainer;
        Rankscope__V1__FirstStep *first =
            step_of(trainer, reply->first_steps, reply->n_first_steps);

        if (is_replaced(trace, trainer))
            continue;
        if (first) {
            first->step = MAX(first->step, part->first_step);
            continue;
        }
        first = reply->first_steps[reply->n_first_steps++] = arena_alloc(arena, sizeof(*first));
        if (!first)
            return false;
        rankscope__v1__first_step__init(first);
        first->job = (char *)trainer->identity.job;
        first->uid = trainer->uid;
        first->step = part->first_step;
    }
    return true;
}

/* The part's own cursor has not moved, so it will still come by these steps' records. */
static void catch_up(struct trace *trace, struct part *part)
{
    /* A step that ended just before the trace may have been stored only after it began. */
    int64_t since_ns = trace->from_ns - 100 * MS_NS;
    struct store_cursor cursor = {0};
    struct stored record;

    if (part->trainer->step < part->first_step)
        return;
    store_cursor_open_past(&cursor, part->trainer->log, since_ns);
    while (part->to_ns == NOT_YET && store_cursor_next(&cursor, &record))
        if (activity_is_step(&record.activity) && !record.activity.unfinished &&
            record.at_ns >= since_ns)
            trace_take_step(trace, part, &record.activity);
}

int trace_agree_on_steps(struct trace *trace, const Rankscope__V1__AgreeOnSteps *request,
                         error_text *error)
{
    struct part *part;

    if (!trace->awaits_agreement || trace->is_opening)
        return fail(error, -EINVAL, "this trace awaits no agreement on its steps");
    for (size_t i = 0; i < request->n_first_steps; i++)
        if (request->first_steps[i]->step > UINT64_MAX - trace->steps)
            return fail(error, -EINVAL, "a first step is too high");
    collector_drain(trace->service->collector, DRAIN_NOW);
    trace->awaits_agreement = false;
    DL_FOREACH(trace->is_ended ? NULL : trace->parts, part) {
        const Rankscope__V1__FirstStep *first =
            step_of(part->trainer, request->first_steps, request->n_first_steps);

        if (first && !is_replaced(trace, part->trainer))
            part->first_step = MAX(part->first_step, first->step);
        part->last_step = part->first_step + trace->steps - 1;
        catch_up(trace, part);
    }
    return 0;
}
