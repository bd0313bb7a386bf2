/* Opens and closes the window of a trace. */
#include "plugin/service/trace_private.h"

#define MAX_TRACES 256
#define MAX_TRACES_OF_USER 32
/* A trace keeps an exited trainer in memory until its client has read it. */
#define MAX_UNREAD_TRAINERS 2048
#define DEFAULT_STEPS_TIMEOUT_NS (600 * SECOND_NS)
/* How often a trace that waits for trainers looks whether they have exited. */
#define STEPS_CHECK_NS (200 * MS_NS)
/* How often a trace that has ended looks whether its device records have come. */
#define DEVICE_CHECK_NS (10 * MS_NS)

static void set_timer(struct trace *trace, int64_t delay_ns)
{
    const struct timeval delay = timeval_of(delay_ns);

    event_add(trace->timer, &delay);
}

static void add_part(struct trace *trace, struct trainer *trainer)
{
    const uint32_t *ranks = trace->selection.ranks.data;
    struct part *part = part_new(
        trace->service, trainer, trace->steps && !trainer->is_attached ? NOT_YET : trace->from_ns,
        trace->is_past, &trace->demand, trace->with_samples, trace->device.source);

    if (!part) {
        trace->out_of_memory++;
        return;
    }
    part->to_ns = trace->to_ns;
    part->device_serial = devices_of(trace->service, trainer)->serial;
    DL_APPEND(trace->parts, part);
    trace->trainers++;
    trace->unfollowed += !collector_coverage(trace->service->collector, trainer)->followed_ns;
    for (size_t i = 0; i < trace->ranks_found.size; i++)
        ((bool *)trace->ranks_found.data)[i] |= ranks[i] == trainer->identity.rank;
}

void traces_add_trainer(struct service *service, struct trainer *trainer)
{
    struct trace *trace;
    struct part *part;

    DL_FOREACH(service->traces, trace) {
        unsigned unread = 0;

        if (trace->is_closed || trace->is_past || trace->steps ||
            !selection_has_trainer(&trace->selection, trainer))
            continue;
        DL_FOREACH(trace->parts, part) {
            if (part->trainer == trainer && !part->is_closed)
                break;
            unread += part->trainer->retired_ns != 0;
        }
        if (!part && unread < MAX_UNREAD_TRAINERS)
            add_part(trace, trainer);
        else if (!part)
            trace->turned_away++;
    }
}

/* An attached process cannot step, and is recorded for as long as the others take. */
static bool is_to_step(const struct part *part)
{
    return part->to_ns == NOT_YET && !part->trainer->is_attached;
}

void trace_close_part(struct trace *trace, struct part *part)
{
    devices_note(trace->service, &trace->device_notes, part->trainer, &trace->device,
                 &trace->selection, part->from_ns == NOT_YET ? trace->from_ns : part->from_ns,
                 devices_are_awaited(trace->service, part->trainer, part->device_serial));
    part_close(part);
}

static bool waits_for_devices(const struct trace *trace)
{
    const struct part *part;

    DL_FOREACH(trace->parts, part)
        if (!part->is_closed &&
            devices_are_awaited(trace->service, part->trainer, part->device_serial) &&
            (trace->is_opening || devices_of(trace->service, part->trainer)->state == LIVE_ON))
            return monotonic_ns() < trace->patience_ns;
    return false;
}

static void close_window(struct trace *trace)
{
    struct part *part;

    DL_FOREACH(trace->parts, part)
        if (!part->is_closed)
            trace_close_part(trace, part);
    trace->is_closed = true;
    event_del(trace->timer);
    kernel_demand(trace->service->kernel, &trace->demand, -1);
    if (trace->on_closed)
        trace->on_closed(trace->context);
}

/* A source that has flushed has sent the window's tasks. Of others, a later task shows that. */
static void close_once_decoded(struct trace *trace)
{
    struct collector *collector = trace->service->collector;
    const struct part *part;
    bool is_done = true;

    /* Not again before closing: a task that ended in between would be neither open nor stored. */
    collector_drain(collector, DRAIN_WITH_OPEN);
    DL_FOREACH(trace->parts, part)
        if (!part->is_closed)
            is_done &= collector_hurry_devices(
                collector, part->trainer,
                devices_of(trace->service, part->trainer)->state == LIVE_ON ? 0 : part->to_ns);
    if (is_done || monotonic_ns() >= trace->patience_ns)
        close_window(trace);
    else
        set_timer(trace, DEVICE_CHECK_NS);
}

/* Device records from inside the window may still be in a source, or wait for their names. */
static void close_after_devices(struct trace *trace)
{
    struct collector *collector = trace->service->collector;
    const struct part *part;

    if (waits_for_devices(trace)) {
        trace->is_flushing = true;
        set_timer(trace, STEPS_CHECK_NS);
        return;
    }
    if (trace->is_flushing)
        collector_drain(collector, DRAIN_NOW);
    trace->is_flushing = false;
    DL_FOREACH(trace->parts, part) {
        if (collector_holds_device_records(collector, part->trainer)) {
            trace->patience_ns = monotonic_ns() + DEVICE_DELAY_NS;
            set_timer(trace, DEVICE_CHECK_NS);
            return;
        }
    }
    collector_drain(collector, DRAIN_WITH_OPEN);
    close_window(trace);
}

static void end_window(struct trace *trace)
{
    struct collector *collector = trace->service->collector;
    struct part *part;

    /* Batches first, or their stalls would open a Sum that runs on past the window. */
    DL_FOREACH(trace->parts, part)
        kernel_flush(trace->service->kernel, part->trainer);
    collector_drain(collector, DRAIN_NOW);
    trace->to_ns = MIN(trace->to_ns, monotonic_ns());
    DL_FOREACH(trace->parts, part) {
        trace->short_of_steps += trace->steps && is_to_step(part);
        part->to_ns = MIN(part->to_ns, trace->to_ns);
        kernel_flush(trace->service->kernel, part->trainer);
        collector_flush_sums(collector, part->trainer);
        if (!part->is_closed)
            devices_flush(trace->service, part->trainer, part->device);
        part->device_serial = devices_of(trace->service, part->trainer)->serial;
    }
    trace->is_ended = true;
    trace->patience_ns = monotonic_ns() + DEVICE_PATIENCE_NS;
    close_after_devices(trace);
}

static bool waits_for_steps(const struct trace *trace)
{
    const struct part *part;

    DL_FOREACH(trace->parts, part)
        if (is_to_step(part) && !part->trainer->exited_ns)
            return monotonic_ns() < trace->deadline_ns;
    return false;
}

/* The first step that no rank of the job has begun, so that all of them record the same ones. */
static void choose_steps(struct trace *trace)
{
    struct part *part, *peer;

    DL_FOREACH(trace->parts, part) {
        DL_FOREACH(trace->parts, peer)
            if (trainer_is_same_job(part->trainer, peer->trainer))
                part->first_step = MAX(part->first_step, peer->trainer->step + 1);
        part->last_step = part->first_step + trace->steps - 1;
    }
}

static void begin_window(struct trace *trace, int64_t from_ns)
{
    struct part *part;

    trace->is_opening = false;
    trace->from_ns = from_ns;
    event_del(trace->timer);
    if (trace->steps) {
        trace->deadline_ns = from_ns + trace->length_ns;
        choose_steps(trace);
        set_timer(trace, STEPS_CHECK_NS);
    } else if (trace->length_ns) {
        trace->to_ns = from_ns + trace->length_ns;
        set_timer(trace, trace->length_ns);
    }
    DL_FOREACH(trace->parts, part) {
        part->from_ns = MAX(part->from_ns, from_ns);
        part->to_ns = trace->to_ns;
    }
    if (trace->on_open)
        trace->on_open(trace->context);
}

static void begin_when_ready(struct trace *trace, int64_t from_ns)
{
    if (!kernel_prepare(trace->service->kernel, &trace->demand))
        set_timer(trace, 0);
    else if (trace->device.source && waits_for_devices(trace))
        set_timer(trace, STEPS_CHECK_NS);
    else
        begin_window(trace, from_ns);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct trace *trace = context;
    int64_t left_ns = trace->to_ns - monotonic_ns();

    if (trace->is_opening)
        begin_when_ready(trace, monotonic_ns());
    else if (trace->is_flushing)
        close_after_devices(trace);
    else if (trace->is_ended)
        close_once_decoded(trace);
    else if (trace->steps ? waits_for_steps(trace) : left_ns > 0)
        set_timer(trace, trace->steps ? STEPS_CHECK_NS : left_ns);
    else
        end_window(trace);
}

void traces_on_device_report(const struct service *service)
{
    struct trace *trace;

    DL_FOREACH(service->traces, trace)
        if (trace->is_opening || trace->is_flushing)
            set_timer(trace, 0);
}

void trace_stop(struct trace *trace)
{
    if (trace->is_opening)
        begin_window(trace, monotonic_ns());
    if (!trace->is_ended)
        end_window(trace);
}

bool trace_is_opening(const struct trace *trace)
{
    return trace->is_opening;
}

bool trace_is_closed(const struct trace *trace)
{
    return trace->is_closed;
}

bool trace_has_ended(const struct trace *trace)
{
    return trace->is_ended;
}

bool trace_is_short_of_steps(const struct trace *trace)
{
    return trace->short_of_steps;
}

void trace_set_kinds(struct trace *trace, uint32_t kinds)
{
    trace->selection.kinds = kinds;
}

void trace_set_first_step(struct trace *trace, uint64_t first_step)
{
    struct part *part;

    DL_FOREACH(trace->parts, part) {
        part->first_step = first_step;
        part->last_step = first_step + trace->steps - 1;
    }
}

void trace_take_step(struct trace *trace, struct part *part, const activity_t *step)
{
    if (part->to_ns != NOT_YET)
        return;
    /* A step's record may have been lost, so none of these waits for an exact number. */
    if (part->from_ns == NOT_YET && step->id + 1 >= part->first_step)
        part->from_ns = step->id < part->first_step ? step->end_ns : step->start_ns;
    if (step->id >= part->last_step) {
        part->to_ns = step->id == part->last_step ? step->end_ns : step->start_ns;
        trace->short_of_steps += step->id > part->last_step;
        set_timer(trace, 0);
    }
}

void traces_on_step(const struct service *service, const struct trainer *trainer,
                    const activity_t *step)
{
    struct trace *trace;
    struct part *part;

    DL_FOREACH(service->traces, trace) {
        if (!trace->steps || trace->is_opening || trace->is_ended || trace->awaits_agreement)
            continue;
        DL_FOREACH(trace->parts, part)
            if (part->trainer == trainer)
                trace_take_step(trace, part, step);
    }
}

static int check_window(const Rankscope__V1__StartTrace *request, error_text *error)
{
    bool is_past = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    /* The three numbers of the oneof share their place. */
    uint64_t length = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_UNTIL_STOPPED
                          ? 1
                          : request->duration_ns;

    if (!request->window_case)
        return fail(error, -EINVAL,
                    "the trace has no window; set duration_ns, steps, last_ns or until_stopped");
    if (is_past && (request->full_detail || request->stacks))
        return fail(error, -EINVAL,
                    "the past has neither full detail nor stacks; trace the future for those");
    if (!length || length > YEAR_NS || request->timeout_ns > YEAR_NS)
        return fail(error, -EINVAL,
                    "the trace's window must be more than nothing, and at most a year");
    return 0;
}

static void open_window(struct trace *trace, const Rankscope__V1__StartTrace *request)
{
    struct service *service = trace->service;
    struct trainer *trainer;

    trace->is_past = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    for (int i = 0; i < CLASS_COUNT && !trace->is_past; i++) {
        trace->demand.classes[i] = selection_wants_any_of(&trace->selection, i);
        trace->demand.full_detail |= request->full_detail && trace->demand.classes[i];
    }
    trace->demand.stacks = request->stacks && trace->demand.classes[CLASS_SCHEDULER];
    trace->with_samples = !trace->is_past && (request->stacks || request->n_kinds) &&
                          trace->selection.kinds & KIND_BIT(RANKSCOPE_SAMPLE);
    kernel_demand(service->kernel, &trace->demand, 1);
    collector_drain(service->collector, DRAIN_NOW);

    trace->clock_offset_ns = registry_clock_offset_ns(service->registry);
    trace->from_ns = monotonic_ns();
    trace->to_ns = NOT_YET;
    if (trace->is_past) {
        trace->from_ns = MAX(0, trace->from_ns - (int64_t)request->last_ns);
    } else if (request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS) {
        trace->length_ns = (int64_t)request->duration_ns;
    } else if (request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_STEPS) {
        trace->steps = request->steps;
        trace->awaits_agreement = request->is_one_of_many;
        trace->length_ns =
            request->timeout_ns ? (int64_t)request->timeout_ns : DEFAULT_STEPS_TIMEOUT_NS;
        trace->deadline_ns = NOT_YET;
    }
    DL_FOREACH(service->registry->trainers, trainer)
        if (selection_has_trainer(&trace->selection, trainer) &&
            !(trace->steps && trainer->exited_ns) &&
            (!trainer->retired_ns || (trace->is_past && trainer->retired_ns >= trace->from_ns)))
            add_part(trace, trainer);
    trace->patience_ns = trace->from_ns + DEVICE_PATIENCE_NS;
    trace->is_opening = trace->device.source || trace->demand.stacks;
    if (trace->is_past)
        end_window(trace);
    else
        begin_when_ready(trace, trace->from_ns);
}

/* By process, since a job and a rank need not be unique, and a container knows no host's pid. */
static int select_own(struct trace *trace, pid_t pid, error_text *error)
{
    const struct process *process = service_nearest_process(trace->service, pid);

    if (!process)
        return fail(error, -ENOENT, "neither the caller nor an ancestor of it has registered");
    trace->selection.own_pid = process_pid(process);
    trace->selection.own_trainer_pid = process_trainer(process)->pid;
    return 0;
}

/* `peer` is NULL for the monitor itself. */
static int start(struct service *service, const void *owner, const struct peer *peer,
                 const struct viewer *viewer, const Rankscope__V1__StartTrace *request,
                 uint64_t *id, error_text *error)
{
    struct trace *trace;
    int result = check_window(request, error);

    if (result)
        return result;
    trace = calloc(1, sizeof(*trace));
    if (!trace)
        return fail_memory(error);
    *trace = (struct trace){.service = service,
                            .owner = owner,
                            .request_id = request->request_id,
                            .is_monitors_own = !peer};
    DL_APPEND(service->traces, trace);
    result = selection_parse(&trace->selection, viewer, request, error);
    trace->selection.job_is_exact = trace->is_monitors_own;
    if (!result)
        result = device_demand_parse(&trace->device, &trace->selection, request, error);
    if (!result && peer && request->own_trainer)
        result = select_own(trace, peer->pid, error);
    trace->timer = evtimer_new(service->events, on_timer, trace);
    if (!result && (!trace->timer || !buffer_grow(&trace->ranks_found,
                                                  request->is_one_of_many ? 0 : request->n_ranks)))
        result = fail_memory(error);
    if (!result) {
        memset(trace->ranks_found.data, 0, trace->ranks_found.size);
        registry_expire(service->registry);
        open_window(trace, request);
    }
    if (!result && trace->steps && !waits_for_steps(trace))
        result = fail(error, -ENOENT,
                      "no running trainer with an agent matches, so there are no steps to wait "
                      "for; see `rankscope ps`");
    if (result)
        trace_free(trace);
    else
        *id = trace->id = ++service->last_trace_id;
    return result;
}

int trace_start(struct service *service, const void *owner, const struct peer *peer,
                const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error)
{
    const struct viewer viewer = viewer_of(service, peer);
    unsigned all = 0, own = 0;
    struct trace *trace;

    DL_FOREACH(service->traces, trace) {
        if (request->request_id && trace->request_id == request->request_id &&
            trace->owner == owner) {
            *id = trace->id;
            return 0;
        }
        all += !trace->is_monitors_own;
        own +=
            !trace->is_monitors_own && viewer_tenant(&trace->selection.viewer) == peer_tenant(peer);
    }
    if (own >= MAX_TRACES_OF_USER || (!peer_is_root(peer) && all >= MAX_TRACES))
        return fail(error, -EDQUOT,
                    "too many traces at once; the limit is %d for a user and %d in all",
                    MAX_TRACES_OF_USER, MAX_TRACES);
    return start(service, owner, peer, &viewer, request, id, error);
}

int trace_start_own(struct service *service, const void *owner, const struct viewer *viewer,
                    const Rankscope__V1__StartTrace *request, uint64_t *id, error_text *error)
{
    return start(service, owner, NULL, viewer, request, id, error);
}

struct trace *trace_find(const struct service *service, const void *owner, uint64_t id)
{
    struct trace *trace;

    DL_FOREACH(service->traces, trace)
        if (trace->id == id && trace->owner == owner)
            break;
    return trace;
}

void trace_notify_open(struct trace *trace, void (*on_open)(void *context), void *context)
{
    trace->on_open = on_open;
    trace->context = context;
}

void trace_notify(struct trace *trace, void (*on_closed)(void *context), void *context)
{
    trace->on_closed = on_closed;
    trace->context = context;
}

void trace_free(struct trace *trace)
{
    struct service *service = trace->service;
    struct part *part, *next;

    DL_DELETE(service->traces, trace);
    DL_FOREACH_SAFE(trace->parts, part, next)
        part_free(part);
    if (!trace->is_closed)
        kernel_demand(service->kernel, &trace->demand, -1);
    if (trace->timer)
        event_free(trace->timer);
    selection_free(&trace->selection);
    buffer_free(&trace->ranks_found);
    free(trace);
}

void traces_drop(struct service *service, const void *owner)
{
    struct trace *trace, *next;

    DL_FOREACH_SAFE(service->traces, trace, next)
        if (trace->owner == owner)
            trace_free(trace);
}
