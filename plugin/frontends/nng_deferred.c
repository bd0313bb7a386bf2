/* Holds a call until what it waits for happens, or its timer expires, and then replies. */
#include "plugin/frontends/nng_deferred.h"

#define READ_WAIT_NS (200 * MS_NS)
#define POLL_WAIT_NS (60 * SECOND_NS)

struct deferred_call {
    struct deferred_call *prev, *next;
    struct deferred_calls *calls;
    struct call call;
    struct trace *trace; /* NULL for a Poll */
    uint64_t generation; /* for a Poll: the version of AgentState that the agent already has */
    uint64_t started_id; /* for a StartTrace: the new trace's id; otherwise 0 */
    struct event *timer;
};

static Rankscope__V1__AgentState agent_state(const struct deferred_call *deferred)
{
    return service_agent_state(deferred->calls->service, call_peer(&deferred->call));
}

static void reply_started(const struct deferred_call *deferred, struct arena *arena)
{
    Rankscope__V1__TraceStarted started = RANKSCOPE__V1__TRACE_STARTED__INIT;

    started.trace_id = deferred->started_id;
    if (trace_propose_steps(deferred->trace, arena, &started))
        call_reply(&deferred->call, RANKSCOPE__V1__RESPONSE__RESULT_TRACE_STARTED, &started);
    else
        call_fail(&deferred->call, -ENOMEM, "out of memory");
}

static void reply_page(const struct deferred_call *deferred, struct arena *arena)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct buffer data = {0};
    error_text error;
    int result = trace_read(deferred->trace, &data, arena, &page, &error);

    if (result)
        call_fail(&deferred->call, result, error.text);
    else
        call_reply(&deferred->call, RANKSCOPE__V1__RESPONSE__RESULT_TRACE_PAGE, &page);
    buffer_free(&data);
}

static void reply(const struct deferred_call *deferred)
{
    struct arena arena;

    arena_init(&arena, REPLY_ARENA_BYTES);
    if (deferred->started_id) {
        reply_started(deferred, &arena);
    } else if (deferred->trace) {
        reply_page(deferred, &arena);
    } else {
        Rankscope__V1__AgentState state = agent_state(deferred);

        call_reply(&deferred->call, RANKSCOPE__V1__RESPONSE__RESULT_AGENT_STATE, &state);
    }
    arena_release(&arena);
}

static void drop_call(struct deferred_call *deferred)
{
    DL_DELETE(deferred->calls->list, deferred);
    if (deferred->started_id)
        trace_notify_open(deferred->trace, NULL, NULL);
    else if (deferred->trace)
        trace_notify_closed(deferred->trace, NULL, NULL);
    event_free(deferred->timer);
    free(deferred);
}

static void on_timer(evutil_socket_t fd, short what, void *deferred)
{
    const struct deferred_call copy = *(struct deferred_call *)deferred;

    drop_call(deferred); /* first, as the reply may free the trace */
    reply(&copy);
}

static void wake(void *deferred)
{
    event_active(((struct deferred_call *)deferred)->timer, EV_TIMEOUT, 0);
}

/* A client that asks again has given up on its earlier call, which then gets no reply. */
static void drop_earlier(const struct deferred_call *call)
{
    struct deferred_call *earlier, *next;

    DL_FOREACH_SAFE(call->calls->list, earlier, next)
        if (earlier->call.connection == call->call.connection && earlier->trace == call->trace)
            drop_call(earlier);
}

/* Replies now if `wait_ns` is 0. Otherwise keeps a copy of the call for at most that long. */
static int reply_within(const struct deferred_call *call, int64_t wait_ns, error_text *error)
{
    if (!wait_ns) {
        reply(call);
        return 0;
    }
    struct deferred_call *deferred = malloc(sizeof(*deferred));
    if (!deferred)
        return fail_memory(error);
    *deferred = *call;
    deferred->timer = evtimer_new(call->calls->service->events, on_timer, deferred);
    if (!deferred->timer) {
        free(deferred);
        return fail_memory(error);
    }
    DL_APPEND(call->calls->list, deferred);
    timer_add(deferred->timer, wait_ns);
    if (call->started_id)
        trace_notify_open(call->trace, wake, deferred);
    else if (call->trace)
        trace_notify_closed(call->trace, wake, deferred);
    return 0;
}

int deferred_poll(struct deferred_calls *calls, const struct call *call, uint64_t generation,
                  error_text *error)
{
    const struct deferred_call poll = {.calls = calls, .call = *call, .generation = generation};

    drop_earlier(&poll);
    return reply_within(&poll, generation == agent_state(&poll).generation ? POLL_WAIT_NS : 0,
                        error);
}

int deferred_start_trace(struct deferred_calls *calls, const struct call *call,
                         const Rankscope__V1__StartTrace *request, error_text *error)
{
    struct deferred_call start = {.calls = calls, .call = *call};
    int result = trace_start(calls->service, call->connection, call_peer(call), request,
                             &start.started_id, error);

    if (result)
        return result;
    start.trace = trace_find(calls->service, call->connection, start.started_id);
    if (!trace_is_opening(start.trace))
        return reply_within(&start, 0, error);
    drop_earlier(&start);
    return reply_within(&start, POLL_WAIT_NS, error);
}

int deferred_read_trace(struct deferred_calls *calls, const struct call *call, struct trace *trace,
                        error_text *error)
{
    const struct deferred_call read = {.calls = calls, .call = *call, .trace = trace};

    drop_earlier(&read);
    return reply_within(&read, trace_is_ready(trace) ? 0 : READ_WAIT_NS, error);
}

void deferred_on_agents_changed(void *calls)
{
    struct deferred_call *deferred;

    DL_FOREACH(((struct deferred_calls *)calls)->list, deferred)
        if (!deferred->trace && deferred->generation != agent_state(deferred).generation)
            wake(deferred);
}

void deferred_drop(struct deferred_calls *calls, const struct connection *connection)
{
    struct deferred_call *deferred, *next;

    DL_FOREACH_SAFE(calls->list, deferred, next)
        if (deferred->call.connection == connection)
            drop_call(deferred);
}
