/* Dispatches requests, and keeps the calls that are answered later. */
#include "plugin/frontends/nng.h"

#include "ipc/ring/handover.h"
#include "ipc/transport/tls.h"
#include "plugin/core/proc.h"
#include "plugin/service/trace.h"

#include <sys/random.h>
#include <unistd.h>

#define MAX_CONNECTIONS_OF_USER 2304
#define MAX_REMOTE_CONNECTIONS 384
#define PEER_TIMEOUT_MS 10000
#define READ_WAIT_NS (200 * MS_NS)
#define POLL_WAIT_NS (60 * SECOND_NS)
#define REPLY_ARENA_BYTES (8 * MIB)
#define MAX_RINGS_AT_ONCE 1024

#define REPLY(call, which, message)                                                                \
    call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_##which, message)

struct nng_frontend {
    struct service *service;
    struct dynolog *dynolog;
    struct server *server, *remote;
    uint64_t instance;
    int ring_socket;
    struct event *on_server, *on_remote, *on_ring;
    struct parked *parked;
};

/* A StartTrace that waits for its window, a ReadTrace that waits for records, or a Poll. */
struct parked {
    struct parked *prev, *next;
    struct nng_frontend *frontend;
    struct call call;
    struct trace *trace; /* NULL for a Poll */
    uint64_t generation; /* the one that a Poll knows */
    uint64_t started_id; /* not 0 for a StartTrace */
    struct event *timer;
};

static void reply_done(const struct call *call)
{
    Rankscope__V1__Done done = RANKSCOPE__V1__DONE__INIT;

    REPLY(call, DONE, &done);
}

static void reply_agent_state(const struct service *service, const struct call *call)
{
    Rankscope__V1__AgentState state = service_agent_state(service, call_peer(call));

    REPLY(call, AGENT_STATE, &state);
}

static void reply_started(const struct call *call, const struct trace *trace, uint64_t id)
{
    Rankscope__V1__TraceStarted started = RANKSCOPE__V1__TRACE_STARTED__INIT;
    struct arena arena;

    arena_init(&arena, REPLY_ARENA_BYTES);
    started.trace_id = id;
    if (trace_propose_steps(trace, &arena, &started))
        REPLY(call, TRACE_STARTED, &started);
    else
        call_fail(call, -ENOMEM, "out of memory");
    arena_release(&arena);
}

static void reply_page(const struct call *call, struct trace *trace)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct buffer data = {0};
    struct arena arena;
    error_text error;
    int result;

    arena_init(&arena, REPLY_ARENA_BYTES);
    result = trace_read(trace, &data, &arena, &page, &error);
    if (result)
        call_fail(call, result, error.text);
    else
        REPLY(call, TRACE_PAGE, &page);
    buffer_free(&data);
    arena_release(&arena);
}

static void unpark(struct parked *parked)
{
    DL_DELETE(parked->frontend->parked, parked);
    if (parked->started_id)
        trace_notify_open(parked->trace, NULL, NULL);
    else if (parked->trace)
        trace_notify(parked->trace, NULL, NULL);
    event_free(parked->timer);
    free(parked);
}

static void on_due(evutil_socket_t fd, short what, void *context)
{
    struct parked *parked = context;
    const struct call call = parked->call;
    const struct service *service = parked->frontend->service;
    struct trace *trace = parked->trace;
    uint64_t started_id = parked->started_id;

    unpark(parked);
    if (started_id)
        reply_started(&call, trace, started_id);
    else if (trace)
        reply_page(&call, trace);
    else
        reply_agent_state(service, &call);
}

static void on_trace_changed(void *parked)
{
    event_active(((struct parked *)parked)->timer, EV_TIMEOUT, 0);
}

static void on_agents_changed(void *context)
{
    struct nng_frontend *frontend = context;
    struct parked *parked;

    DL_FOREACH(frontend->parked, parked)
        if (!parked->trace &&
            parked->generation !=
                service_agent_state(frontend->service, call_peer(&parked->call)).generation)
            event_active(parked->timer, EV_TIMEOUT, 0);
}

/* A client that asks again has given up on its earlier call, which then gets no answer. */
static void drop_earlier(struct nng_frontend *frontend, const struct call *call,
                         const struct trace *trace)
{
    struct parked *parked, *next;

    DL_FOREACH_SAFE(frontend->parked, parked, next)
        if (parked->call.connection == call->connection && parked->trace == trace)
            unpark(parked);
}

static int park(struct nng_frontend *frontend, const struct call *call, struct trace *trace,
                uint64_t started_id, error_text *error)
{
    const struct timeval wait = timeval_of(trace && !started_id ? READ_WAIT_NS : POLL_WAIT_NS);
    struct parked *parked = malloc(sizeof(*parked));
    struct event *timer = parked ? evtimer_new(frontend->service->events, on_due, parked) : NULL;

    if (!timer) {
        free(parked);
        return fail_memory(error);
    }
    *parked = (struct parked){.frontend = frontend,
                              .call = *call,
                              .trace = trace,
                              .started_id = started_id,
                              .timer = timer};
    DL_APPEND(frontend->parked, parked);
    event_add(timer, &wait);
    if (started_id)
        trace_notify_open(trace, on_trace_changed, parked);
    else if (trace)
        trace_notify(trace, on_trace_changed, parked);
    else
        parked->generation = service_agent_state(frontend->service, call_peer(call)).generation;
    return 0;
}

static int start_trace(struct nng_frontend *frontend, const struct call *call,
                       const Rankscope__V1__StartTrace *request, error_text *error)
{
    struct trace *trace;
    uint64_t id;
    int result =
        trace_start(frontend->service, call->connection, call_peer(call), request, &id, error);

    if (result)
        return result;
    trace = trace_find(frontend->service, call->connection, id);
    if (trace_is_opening(trace)) {
        drop_earlier(frontend, call, trace);
        return park(frontend, call, trace, id, error);
    }
    reply_started(call, trace, id);
    return 0;
}

static int no_such_trace(error_text *error)
{
    return fail(error, -ENOENT,
                "this connection has no such trace; it has ended, or the monitor has restarted");
}

static int agree_on_steps(struct nng_frontend *frontend, const struct call *call,
                          const Rankscope__V1__AgreeOnSteps *request, error_text *error)
{
    struct trace *trace = trace_find(frontend->service, call->connection, request->trace_id);
    int result = trace ? trace_agree_on_steps(trace, request, error) : no_such_trace(error);

    if (!result)
        reply_done(call);
    return result;
}

static int serve_trace(struct nng_frontend *frontend, const struct call *call, uint64_t id,
                       bool stop, error_text *error)
{
    struct trace *trace = trace_find(frontend->service, call->connection, id);

    if (!trace)
        return no_such_trace(error);
    if (stop) {
        trace_stop(trace);
        reply_done(call);
        return 0;
    }
    drop_earlier(frontend, call, trace);
    if (!trace_is_ready(trace))
        return park(frontend, call, trace, 0, error);
    reply_page(call, trace);
    return 0;
}

/* The other calls speak for a process, and a remote client has none here. */
static bool is_for_anywhere(const Rankscope__V1__Request *request)
{
    switch (request->call_case) {
    case RANKSCOPE__V1__REQUEST__CALL_START_TRACE:
        return !request->start_trace->own_trainer;
    case RANKSCOPE__V1__REQUEST__CALL__NOT_SET:
    case RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS:
    case RANKSCOPE__V1__REQUEST__CALL_GET_STATUS:
    case RANKSCOPE__V1__REQUEST__CALL_AGREE_ON_STEPS:
    case RANKSCOPE__V1__REQUEST__CALL_READ_TRACE:
    case RANKSCOPE__V1__REQUEST__CALL_STOP_TRACE:
        return true;
    default:
        return false;
    }
}

static bool shows_trainers(const Rankscope__V1__Request *request)
{
    return request->call_case == RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS ||
           request->call_case == RANKSCOPE__V1__REQUEST__CALL_START_TRACE;
}

static int serve(struct nng_frontend *frontend, const struct call *call,
                 const Rankscope__V1__Request *request, struct arena *arena, error_text *error)
{
    Rankscope__V1__Registered registered = RANKSCOPE__V1__REGISTERED__INIT;
    Rankscope__V1__TrainerList list = RANKSCOPE__V1__TRAINER_LIST__INIT;
    Rankscope__V1__Status status = RANKSCOPE__V1__STATUS__INIT;
    struct service *service = frontend->service;
    const struct peer *peer = call_peer(call);
    int result;

    if (peer_is_remote(peer) && !is_for_anywhere(request))
        return fail(error, -EPERM, "a remote client may only list, trace and ask for the status");
    if (peer->container.serial == UNKNOWN_CONTAINER && shows_trainers(request))
        return fail(error, -EPERM,
                    "the monitor cannot tell which container this process is in; ask from the "
                    "monitor's own, or run it in the host's PID namespace with CAP_SYS_PTRACE");
    switch (request->call_case) {
    case RANKSCOPE__V1__REQUEST__CALL_REGISTER_TRAINER:
        result = service_register(service, peer, request->register_trainer, &registered, error);
        if (!result)
            REPLY(call, REGISTERED, &registered);
        return result;
    case RANKSCOPE__V1__REQUEST__CALL_ATTACH:
        result = service_attach(service, peer, request->attach, error);
        if (!result)
            reply_done(call);
        return result;
    case RANKSCOPE__V1__REQUEST__CALL_DYNOLOG_POLL:
        result = dynolog_on_relayed_poll(frontend->dynolog, peer, request->dynolog_poll, error);
        if (!result)
            reply_done(call);
        return result;
    case RANKSCOPE__V1__REQUEST__CALL_POLL:
        drop_earlier(frontend, call, NULL);
        if (request->poll->generation == service_agent_state(service, peer).generation)
            return park(frontend, call, NULL, 0, error);
        reply_agent_state(service, call);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_DEVICE_REPORT:
        result = service_report_device(service, peer, request->device_report, error);
        if (!result)
            reply_done(call);
        return result;
    case RANKSCOPE__V1__REQUEST__CALL_DRAIN:
        service_drain(service, peer);
        reply_done(call);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS:
        if (!service_list(service, peer, arena, &list))
            return fail_memory(error);
        REPLY(call, TRAINERS, &list);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_GET_STATUS:
        if (!service_status(service, peer, arena, &status))
            return fail_memory(error);
        status.host = arena_text(arena, service->registry->host);
        status.instance = frontend->instance;
        REPLY(call, STATUS, &status);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_START_TRACE:
        return start_trace(frontend, call, request->start_trace, error);
    case RANKSCOPE__V1__REQUEST__CALL_AGREE_ON_STEPS:
        return agree_on_steps(frontend, call, request->agree_on_steps, error);
    case RANKSCOPE__V1__REQUEST__CALL_READ_TRACE:
        return serve_trace(frontend, call, request->read_trace->trace_id, false, error);
    case RANKSCOPE__V1__REQUEST__CALL_STOP_TRACE:
        return serve_trace(frontend, call, request->stop_trace->trace_id, true, error);
    default:
        return fail(error, -EINVAL,
                    "the request names no call that monitor " RANKSCOPE_VERSION
                    " knows; see control.proto");
    }
}

static void on_request(void *frontend, const struct call *call,
                       const Rankscope__V1__Request *request)
{
    struct arena arena;
    error_text error;
    int result;

    arena_init(&arena, REPLY_ARENA_BYTES);
    result = serve(frontend, call, request, &arena, &error);
    if (result)
        call_fail(call, result, error.text);
    arena_release(&arena);
}

static void on_close(void *context, struct connection *connection)
{
    struct nng_frontend *frontend = context;
    struct parked *parked, *next;

    DL_FOREACH_SAFE(frontend->parked, parked, next)
        if (parked->call.connection == connection)
            unpark(parked);
    traces_drop(frontend->service, connection);
}

static void hold_container(void *context, struct peer *peer)
{
    const struct nng_frontend *frontend = context;
    struct proc_stat stat;

    peer->start_ticks = proc_stat(peer->pid, peer->pid, &stat) ? stat.start_ticks : UINT64_MAX;
    peer->container =
        containers_hold(&frontend->service->registry->containers, peer->pid, peer->uid);
}

static void release_container(void *context, const struct peer *peer)
{
    const struct nng_frontend *frontend = context;

    containers_release(&frontend->service->registry->containers, &peer->container);
}

static void take_rings(void *context)
{
    struct nng_frontend *frontend = context;
    pid_t pid;

    for (int i = 0, fd;
         i < MAX_RINGS_AT_ONCE && (fd = handover_receive(frontend->ring_socket, &pid)) != -EAGAIN;
         i++) {
        if (fd < 0)
            continue;
        service_take_ring(frontend->service, pid, fd);
        close(fd);
    }
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
    struct nng_frontend *frontend = context;

    if (fd == frontend->ring_socket)
        take_rings(frontend);
    else
        server_run(fd == server_fd(frontend->server) ? frontend->server : frontend->remote);
}

static struct event *watch(struct nng_frontend *frontend, int fd)
{
    struct event *event =
        event_new(frontend->service->events, fd, EV_READ | EV_PERSIST, on_readable, frontend);

    if (event && event_add(event, NULL)) {
        event_free(event);
        return NULL;
    }
    return event;
}

static void on_refusal(void *context, const char *address, const char *why)
{
    const struct nng_frontend *frontend = context;

    log_info_for(frontend->service->registry->log, REMOTE_PEER.uid, "no TLS connection with %s: %s",
                 address, why);
}

static void on_shortage(void *context, bool is_short)
{
    const struct nng_frontend *frontend = context;

    log_warning(frontend->service->registry->log, "%s",
                is_short ? "nearly out of descriptors, so new trainers and clients wait; raise "
                           "the monitor's limit (ulimit -n, LimitNOFILE)"
                         : "there are descriptors again");
}

static int listen_remotely(struct nng_frontend *frontend, struct server_options options,
                           error_text *error)
{
    const struct config *config = frontend->service->registry->config;
    const struct tls_files paths = {config->tls_cert, config->tls_key, config->tls_ca,
                                    *config->tls_crl ? config->tls_crl : NULL};
    struct table address = {0};
    char url[TLS_URL_BYTES];
    struct tls_files pem;
    int result = tls_load(&pem, &paths, error);

    if (!result)
        result = host_list_parse(&address, config->listen, error);
    if (!result) {
        tls_url(url, table_oldest(&address), DEFAULT_TLS_PORT);
        options.path = url;
        options.tls = &pem;
        options.max_connections_per_user = MAX_REMOTE_CONNECTIONS;
        options.on_refusal = on_refusal;
        result = server_new(&frontend->remote, &options, error);
    }
    tls_unload(&pem);
    table_clear(&address);
    if (result)
        return result;
    log_info(frontend->service->registry->log, "answering remote clients at %s", url);
    frontend->on_remote = watch(frontend, server_fd(frontend->remote));
    return frontend->on_remote ? 0 : fail_memory(error);
}

int nng_frontend_new(struct nng_frontend **out, struct service *service, struct dynolog *dynolog,
                     const char *path, error_text *error)
{
    struct nng_frontend *frontend = calloc(1, sizeof(*frontend));
    const struct server_options options = {
        .path = path,
        .max_connections_per_user = MAX_CONNECTIONS_OF_USER,
        .timeout_ms = PEER_TIMEOUT_MS,
        .hold_container = hold_container,
        .release_container = release_container,
        .on_request = on_request,
        .on_close = on_close,
        .on_shortage = on_shortage,
        .context = frontend,
    };
    int result;

    if (!frontend)
        return fail_memory(error);
    frontend->service = service;
    frontend->dynolog = dynolog;
    if (getrandom(&frontend->instance, sizeof(frontend->instance), GRND_NONBLOCK) < 0)
        frontend->instance = (uint64_t)clock_ns(CLOCK_REALTIME);
    frontend->ring_socket = handover_listen(path, error);
    result = frontend->ring_socket < 0 ? frontend->ring_socket
                                       : server_new(&frontend->server, &options, error);
    if (!result) {
        frontend->on_ring = watch(frontend, frontend->ring_socket);
        frontend->on_server = watch(frontend, server_fd(frontend->server));
        result = frontend->on_ring && frontend->on_server ? 0 : fail_memory(error);
    }
    if (!result && *service->registry->config->listen)
        result = listen_remotely(frontend, options, error);
    if (result) {
        nng_frontend_free(frontend);
        return result;
    }
    collector_before_exit(service->collector, take_rings, frontend);
    service_on_agents_changed(service, on_agents_changed, frontend);
    *out = frontend;
    return 0;
}

void nng_frontend_free(struct nng_frontend *frontend)
{
    if (!frontend)
        return;
    collector_before_exit(frontend->service->collector, NULL, NULL);
    service_on_agents_changed(frontend->service, NULL, NULL);
    if (frontend->on_ring)
        event_free(frontend->on_ring);
    if (frontend->on_server)
        event_free(frontend->on_server);
    if (frontend->on_remote)
        event_free(frontend->on_remote);
    server_free(frontend->remote);
    server_free(frontend->server);
    if (frontend->ring_socket >= 0)
        close(frontend->ring_socket);
    free(frontend);
}
