/* Makes nodes record the same steps: each proposes a first step, and is told the highest. */
#include "plugin/service/private.h"

/* A process that a restart has replaced may live on for a while, at a far higher step. */
static bool is_replaced(const struct trace *trace, const struct trainer *trainer)
{
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        const struct trainer *other = stream->trainer;

        if (other->uid != trainer->uid || other->identity.rank != trainer->identity.rank)
            continue;
        if (other->identity.attempt > trainer->identity.attempt &&
            !strcmp(other->identity.job, trainer->identity.job))
            return true;
    }
    return false;
}

/* Each node counts a job's restarts by itself, so the attempt is not in a proposal. */
static Rankscope__V1__FirstStep *find_first_step(const struct trainer *trainer,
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
    if (!trace->awaits_agreement)
        return true;
    reply->first_steps = arena_alloc(arena, trace->trainers * sizeof(void *));
    if (!reply->first_steps)
        return false;
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        const struct trainer *trainer = stream->trainer;
        Rankscope__V1__FirstStep *first =
            find_first_step(trainer, reply->first_steps, reply->n_first_steps);

        if (is_replaced(trace, trainer))
            continue;
        if (!first) {
            first = reply->first_steps[reply->n_first_steps++] = arena_alloc(arena, sizeof(*first));
            if (!first)
                return false;
            rankscope__v1__first_step__init(first);
            first->job = (char *)trainer->identity.job;
            first->uid = trainer->uid;
        }
        first->step = MAX(first->step, stream->first_step);
    }
    return true;
}

/* Applies the steps that ended before the agreement to the window, through a separate cursor. */
static void catch_up(struct trace_stream *stream)
{
    /* A step that ended just before the trace may have been stored only after it began. */
    int64_t since_ns = stream->trace->from_ns - 100 * MS_NS;
    struct store_cursor cursor = {0};
    struct stored record;

    if (stream->trainer->step < stream->first_step)
        return;
    store_cursor_open_past(&cursor, stream->trainer->log, since_ns);
    while (stream->to_ns == NOT_YET && store_cursor_next(&cursor, &record))
        if (activity_is_step(&record.activity) && !record.activity.unfinished &&
            record.at_ns >= since_ns)
            trace_stream_on_step(stream, &record.activity);
}

int trace_agree_on_steps(struct trace *trace, const Rankscope__V1__AgreeOnSteps *request,
                         error_text *error)
{
    if (!trace->awaits_agreement || trace->state == WINDOW_OPENING)
        return fail(error, -EINVAL, "this trace awaits no agreement on its steps");
    for (size_t i = 0; i < request->n_first_steps; i++)
        if (request->first_steps[i]->step > UINT64_MAX - trace->steps)
            return fail(error, -EINVAL, "a first step is too high");
    collector_drain(trace->service->collector, DRAIN_NOW);
    trace->awaits_agreement = false;
    if (trace_has_ended(trace))
        return 0;
    LIST_EACH(struct trace_stream, stream, trace->streams) {
        const Rankscope__V1__FirstStep *first =
            find_first_step(stream->trainer, request->first_steps, request->n_first_steps);

        if (first && !is_replaced(trace, stream->trainer))
            stream->first_step = MAX(stream->first_step, first->step);
        catch_up(stream);
    }
    return 0;
}
