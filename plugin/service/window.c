/* Opens, ends and closes a trace's window: the state machine of enum window_state. */
#include "plugin/service/private.h"

#define DEFAULT_STEPS_TIMEOUT_NS (600 * SECOND_NS)
/* How often a trace that waits for trainers checks whether they have exited. */
#define EXIT_CHECK_NS (200 * MS_NS)
/* How often a trace that has ended checks whether its device records have come. */
#define DECODER_CHECK_NS (10 * MS_NS)

/* An attached process has no steps, and is recorded until the other trainers finish theirs. */
static bool needs_more_steps(const struct trace_stream *stream)
{
    return stream->to_ns == NOT_YET && !stream->trainer->is_attached;
}

static bool waits_for_devices(const struct trace *trace)
{
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        if (stream->is_closed || !trace_stream_awaits_device(stream))
            continue;
        if (trace->state == WINDOW_OPENING || stream->device->state == LIVE_ON)
            return monotonic_ns() < trace->device_deadline_ns;
    }
    return false;
}

static void close_window(struct trace *trace)
{
    LIST_EACH(struct trace_stream, stream, trace->streams)
        if (!stream->is_closed)
            trace_stream_close(stream);
    trace->state = WINDOW_CLOSED;
    event_del(trace->timer);
    kernel_demand(trace->service->kernel, &trace->demand, -1);
    if (trace->on_closed)
        trace->on_closed(trace->context);
}

/* Closes the window once the decoders have emitted its tasks. A source that is on has flushed them
 * all. Otherwise, only a task that ends after the window shows that all have come. */
static void close_once_decoded(struct trace *trace)
{
    struct collector *collector = trace->service->collector;
    bool is_done = true;

    /* Do not drain again before closing: a task ending between would be neither open nor stored. */
    collector_drain(collector, DRAIN_WITH_OPEN);
    LIST_EACH(const struct trace_stream, stream, trace->streams)
        if (!stream->is_closed)
            is_done &= collector_emit_device_records(
                collector, stream->trainer, stream->device->state == LIVE_ON ? 0 : stream->to_ns);
    if (is_done || monotonic_ns() >= trace->device_deadline_ns)
        close_window(trace);
    else
        timer_add(trace->timer, DECODER_CHECK_NS);
}

/* Device records from inside the window may still be in a source, or wait for their names. */
static void close_after_devices(struct trace *trace)
{
    struct collector *collector = trace->service->collector;

    if (waits_for_devices(trace)) {
        trace->state = WINDOW_FLUSHING;
        timer_add(trace->timer, EXIT_CHECK_NS);
        return;
    }
    if (trace->state == WINDOW_FLUSHING)
        collector_drain(collector, DRAIN_NOW);
    trace->state = WINDOW_DECODING;
    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        if (collector_has_waiting(collector, stream->trainer)) {
            trace->device_deadline_ns = monotonic_ns() + DEVICE_DELAY_NS;
            timer_add(trace->timer, DECODER_CHECK_NS);
            return;
        }
    }
    collector_drain(collector, DRAIN_WITH_OPEN);
    close_window(trace);
}

static void end_window(struct trace *trace)
{
    struct collector *collector = trace->service->collector;

    /* Flush the probes first, or their batched spans would start a Sum that outlasts the window. */
    LIST_EACH(struct trace_stream, stream, trace->streams)
        kernel_flush(trace->service->kernel, stream->trainer);
    collector_drain(collector, DRAIN_NOW);
    trace->to_ns = MIN(trace->to_ns, monotonic_ns());
    LIST_EACH(struct trace_stream, stream, trace->streams) {
        trace->short_of_steps += trace->steps && needs_more_steps(stream);
        stream->to_ns = MIN(stream->to_ns, trace->to_ns);
        kernel_flush(trace->service->kernel, stream->trainer);
        collector_flush_sums(collector, stream->trainer);
        if (!stream->is_closed)
            devices_flush(trace->service, stream->trainer, trace->device_source);
        stream->device_serial = stream->device->serial;
    }
    trace->state = WINDOW_DECODING;
    trace->device_deadline_ns = monotonic_ns() + DEVICE_TIMEOUT_NS;
    close_after_devices(trace);
}

static bool waits_for_steps(const struct trace *trace)
{
    LIST_EACH(const struct trace_stream, stream, trace->streams)
        if (needs_more_steps(stream) && !stream->trainer->exited_ns)
            return monotonic_ns() < trace->steps_deadline_ns;
    return false;
}

/* Starts at the first step that no rank of the job has begun, so all record the same steps. */
static void choose_steps(struct trace *trace)
{
    LIST_EACH(struct trace_stream, stream, trace->streams)
        LIST_EACH(struct trace_stream, peer, trace->streams)
            if (trainer_is_same_job(stream->trainer, peer->trainer))
                stream->first_step = MAX(stream->first_step, peer->trainer->step + 1);
}

static void begin_window(struct trace *trace, int64_t from_ns)
{
    trace->state = WINDOW_OPEN;
    trace->from_ns = from_ns;
    event_del(trace->timer);
    if (trace->steps) {
        trace->steps_deadline_ns = from_ns + trace->length_ns;
        choose_steps(trace);
        timer_add(trace->timer, EXIT_CHECK_NS);
    } else if (trace->length_ns) {
        trace->to_ns = from_ns + trace->length_ns;
        timer_add(trace->timer, trace->length_ns);
    }
    LIST_EACH(struct trace_stream, stream, trace->streams) {
        stream->from_ns = MAX(stream->from_ns, from_ns);
        stream->to_ns = trace->to_ns;
    }
    if (trace->on_open)
        trace->on_open(trace->context);
}

static void begin_when_ready(struct trace *trace, int64_t from_ns)
{
    if (!kernel_prepare(trace->service->kernel, &trace->demand))
        timer_add(trace->timer, 0);
    else if (trace->device_source && waits_for_devices(trace))
        timer_add(trace->timer, EXIT_CHECK_NS);
    else
        begin_window(trace, from_ns);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct trace *trace = context;
    int64_t left_ns = trace->to_ns - monotonic_ns();

    if (trace->state == WINDOW_OPENING)
        begin_when_ready(trace, monotonic_ns());
    else if (trace->state == WINDOW_FLUSHING)
        close_after_devices(trace);
    else if (trace->state == WINDOW_DECODING)
        close_once_decoded(trace);
    else if (trace->steps && waits_for_steps(trace))
        timer_add(trace->timer, EXIT_CHECK_NS);
    else if (!trace->steps && left_ns > 0)
        timer_add(trace->timer, left_ns);
    else
        end_window(trace);
}

void traces_on_device_report(const struct service *service)
{
    LIST_EACH(struct trace, trace, service->traces)
        if (trace->state == WINDOW_OPENING || trace->state == WINDOW_FLUSHING)
            timer_add(trace->timer, 0);
}

void trace_stop(struct trace *trace)
{
    if (trace->state == WINDOW_OPENING)
        begin_window(trace, monotonic_ns());
    if (!trace_has_ended(trace))
        end_window(trace);
}

void trace_stream_on_step(struct trace_stream *stream, const activity_t *step)
{
    struct trace *trace = stream->trace;
    uint64_t last_step = stream->first_step + trace->steps - 1;

    if (stream->to_ns != NOT_YET)
        return;
    /* A step's record may have been lost, so both tests below also accept a later step. */
    if (stream->from_ns == NOT_YET && step->id + 1 >= stream->first_step)
        stream->from_ns = step->id < stream->first_step ? step->end_ns : step->start_ns;
    if (step->id >= last_step) {
        stream->to_ns = step->id == last_step ? step->end_ns : step->start_ns;
        trace->short_of_steps += step->id > last_step;
        timer_add(trace->timer, 0);
    }
}

void traces_on_step(const struct service *service, const struct trainer *trainer,
                    const activity_t *step)
{
    LIST_EACH(struct trace, trace, service->traces) {
        if (!trace->steps || trace->state != WINDOW_OPEN || trace->awaits_agreement)
            continue;
        LIST_EACH(struct trace_stream, stream, trace->streams)
            if (stream->trainer == trainer)
                trace_stream_on_step(stream, step);
    }
}

static void read_demand(struct trace *trace, const Rankscope__V1__StartTrace *request)
{
    for (int i = 0; i < CLASS_COUNT; i++) {
        trace->demand.classes[i] = selection_wants_any_of(&trace->selection, i);
        trace->demand.full_detail |= request->full_detail && trace->demand.classes[i];
    }
    trace->demand.stacks = request->stacks && trace->demand.classes[CLASS_SCHEDULER];
    if (request->stacks || request->n_kinds)
        trace->with_samples = trace->selection.kinds & KIND_BIT(RANKSCOPE_SAMPLE);
}

static bool may_have_records(const struct trace *trace, const struct trainer *trainer)
{
    if (trace->steps && trainer->exited_ns)
        return false;
    return !trainer->retired_ns || (trace->is_past && trainer->retired_ns >= trace->from_ns);
}

int window_open(struct trace *trace, const Rankscope__V1__StartTrace *request, error_text *error)
{
    struct service *service = trace->service;

    trace->timer = evtimer_new(service->events, on_timer, trace);
    if (!trace->timer)
        return fail_memory(error);
    registry_expire(service->registry);
    if (!trace->is_past)
        read_demand(trace, request);
    kernel_demand(service->kernel, &trace->demand, 1);
    collector_drain(service->collector, DRAIN_NOW);

    trace->clock_offset_ns = registry_clock_offset_ns(service->registry);
    trace->from_ns = monotonic_ns();
    trace->to_ns = trace->steps_deadline_ns = NOT_YET;
    if (trace->is_past) {
        trace->from_ns = MAX(0, trace->from_ns - (int64_t)request->last_ns);
    } else if (request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS) {
        trace->length_ns = (int64_t)request->duration_ns;
    } else if (request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_STEPS) {
        trace->steps = request->steps;
        trace->awaits_agreement = request->is_one_of_many;
        trace->length_ns = (int64_t)request->timeout_ns ?: DEFAULT_STEPS_TIMEOUT_NS;
    }
    LIST_EACH(struct trainer, trainer, service->registry->trainers)
        if (selection_has_trainer(&trace->selection, trainer) && may_have_records(trace, trainer))
            trace_add_stream(trace, trainer);
    trace->device_deadline_ns = trace->from_ns + DEVICE_TIMEOUT_NS;
    if (trace->is_past)
        end_window(trace);
    else
        begin_when_ready(trace, trace->from_ns);
    if (trace->steps && !waits_for_steps(trace))
        return fail(error, -ENOENT,
                    "no running trainer with an agent matches, so there are no steps to wait "
                    "for; see `rankscope ps`");
    return 0;
}
