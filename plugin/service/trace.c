/* Checks a trace request, and starts, finds and frees traces. */
#include "plugin/service/private.h"

#include <strings.h>

#define MAX_TRACES 256
#define MAX_TRACES_OF_USER 32
/* A trace keeps an exited trainer in memory until its client has read it. */
#define MAX_UNREAD_TRAINERS 2048

static int check_window(const Rankscope__V1__StartTrace *request, bool is_past, error_text *error)
{
    bool is_endless = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_UNTIL_STOPPED;
    /* duration_ns, steps and last_ns are one union. */
    uint64_t length = is_endless ? 1 : request->duration_ns;

    if (!request->window_case)
        return fail(error, -EINVAL,
                    "the trace has no window; set duration_ns, steps, last_ns or until_stopped");
    if (is_past && (request->full_detail || request->stacks))
        return fail(error, -EINVAL,
                    "the past has neither full detail nor stacks; trace the future for those");
    if (request->step_rows && !is_past)
        return fail(error, -EINVAL, "step rows are of the past; set last_ns");
    if (!length || length > YEAR_NS || request->timeout_ns > YEAR_NS)
        return fail(error, -EINVAL,
                    "the trace's window must be more than nothing, and at most a year");
    return 0;
}

static int read_device_source(struct trace *trace, const Rankscope__V1__StartTrace *request,
                              error_text *error)
{
    if (!*request->device) {
        trace->lacks_device_option = request->n_kinds && trace->selection.kinds & DEVICE_ONLY_KINDS;
        return 0;
    }
    while (strcasecmp(request->device, device_source_names[trace->device_source]) != 0)
        if (++trace->device_source == LIVE_SOURCE_COUNT)
            return fail(error, -EINVAL,
                        "the device source must be " LIVE_SOURCE_CHOICES ", not \"%.64s\"",
                        request->device);
    if (trace->is_past && trace->device_source)
        return fail(error, -EINVAL,
                    "a device source cannot be started in the past; trace the future, or set the "
                    "monitor's \"device\"");
    return 0;
}

static int read_request(struct trace *trace, const struct peer *peer, const struct viewer *viewer,
                        const Rankscope__V1__StartTrace *request, error_text *error)
{
    int result = selection_parse(&trace->selection, viewer, request, error);

    trace->selection.job_is_exact = trace->is_monitors_own;
    if (!result)
        result = read_device_source(trace, request, error);
    if (result)
        return result;
    if (!buffer_grow(&trace->ranks_found, request->is_one_of_many ? 0 : request->n_ranks))
        return fail_memory(error);
    memset(trace->ranks_found.data, 0, trace->ranks_found.size);
    if (!peer || !request->own_trainer)
        return 0;

    /* Select by process: a job and rank need not be unique, and a container knows no host pid. */
    const struct process *process = service_nearest_process(trace->service, peer->pid);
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
    bool is_past = request->window_case == RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    int result = check_window(request, is_past, error);

    if (result)
        return result;
    struct trace *trace = malloc(sizeof(*trace));
    if (!trace)
        return fail_memory(error);
    *trace = (struct trace){.service = service,
                            .owner = owner,
                            .request_id = request->request_id,
                            .is_past = is_past,
                            .with_rows = request->step_rows && service->rows.take,
                            .without_records = request->no_records,
                            .step_window = {(int64_t)request->last_ns, request->min_steps},
                            .is_monitors_own = !peer};
    DL_APPEND(service->traces, trace);
    result = read_request(trace, peer, viewer, request, error);
    if (!result)
        result = window_open(trace, request, error);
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

    LIST_EACH(struct trace, trace, service->traces) {
        if (trace->is_monitors_own)
            continue;
        /* A client that got no reply sends the same request again. */
        if (trace->owner == owner && request->request_id &&
            trace->request_id == request->request_id) {
            *id = trace->id;
            return 0;
        }
        all++;
        own += viewer_tenant(&trace->selection.viewer) == peer_tenant(peer);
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
    LIST_EACH(struct trace, trace, service->traces)
        if (trace->id == id && trace->owner == owner)
            return trace;
    return NULL;
}

static void add_trainer(struct trace *trace, struct trainer *trainer)
{
    unsigned unread = 0;

    LIST_EACH(const struct trace_stream, stream, trace->streams) {
        if (stream->trainer == trainer && !stream->is_closed)
            return;
        unread += stream->trainer->retired_ns != 0;
    }
    if (unread < MAX_UNREAD_TRAINERS)
        trace_add_stream(trace, trainer);
    else
        trace->over_limit++;
}

void traces_add_trainer(struct service *service, struct trainer *trainer)
{
    LIST_EACH(struct trace, trace, service->traces)
        if (trace->state != WINDOW_CLOSED && !trace->is_past && !trace->steps &&
            selection_has_trainer(&trace->selection, trainer))
            add_trainer(trace, trainer);
}

bool trace_is_opening(const struct trace *trace)
{
    return trace->state == WINDOW_OPENING;
}

bool trace_is_closed(const struct trace *trace)
{
    return trace->state == WINDOW_CLOSED;
}

bool trace_has_ended(const struct trace *trace)
{
    return trace->state > WINDOW_OPEN;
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
    LIST_EACH(struct trace_stream, stream, trace->streams)
        stream->first_step = first_step;
}

void trace_notify_open(struct trace *trace, void (*on_open)(void *context), void *context)
{
    trace->on_open = on_open;
    trace->context = context;
}

void trace_notify_closed(struct trace *trace, void (*on_closed)(void *context), void *context)
{
    trace->on_closed = on_closed;
    trace->context = context;
}

void trace_free(struct trace *trace)
{
    struct service *service = trace->service;
    struct trace_stream *stream, *next;

    DL_DELETE(service->traces, trace);
    DL_FOREACH_SAFE(trace->streams, stream, next)
        trace_stream_free(stream);
    if (trace->state != WINDOW_CLOSED)
        kernel_demand(service->kernel, &trace->demand, -1);
    event_destroy(trace->timer);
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
