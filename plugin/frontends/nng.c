/* Listens on the control sockets, and dispatches each request to the service. */
#include "plugin/frontends/nng.h"

#include "ipc/ring/handover.h"
#include "ipc/transport/tls.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/nng_deferred.h"

#include <sys/random.h>
#include <unistd.h>

#define MAX_CONNECTIONS_OF_USER 2304
#define MAX_REMOTE_CONNECTIONS 384
#define PEER_TIMEOUT_MS 10000
#define MAX_RINGS_AT_ONCE 1024

struct nng_frontend {
    struct service *service;
    struct dynolog *dynolog;
    struct server *server, *remote;
    uint64_t instance; /* random; lets a client tell whether two addresses lead to one monitor */
    int ring_socket;   /* on which agents send the descriptors of their rings */
    struct event *on_server, *on_remote, *on_ring;
    struct deferred_calls deferred;
};

/* Replies with Done if `result` is 0. Returns `result`. */
static int reply_done(const struct call *call, int result)
{
    Rankscope__V1__Done done = RANKSCOPE__V1__DONE__INIT;

    if (!result)
        call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_DONE, &done);
    return result;
}

/* Serves ReadTrace, AgreeOnSteps and StopTrace, which each name a trace by its id. */
static int serve_trace(struct nng_frontend *frontend, const struct call *call,
                       const Rankscope__V1__Request *request, uint64_t id, error_text *error)
{
    struct trace *trace = trace_find(frontend->service, call->connection, id);

    if (!trace)
        return fail(
            error, -ENOENT,
            "this connection has no such trace; it has ended, or the monitor has restarted");
    if (request->call_case == RANKSCOPE__V1__REQUEST__CALL_READ_TRACE)
        return deferred_read_trace(&frontend->deferred, call, trace, error);
    if (request->call_case == RANKSCOPE__V1__REQUEST__CALL_AGREE_ON_STEPS)
        return reply_done(call, trace_agree_on_steps(trace, request->agree_on_steps, error));
    trace_stop(trace);
    return reply_done(call, 0);
}

/* The refused calls concern processes on this host, and a remote client has no process here. */
static bool is_allowed_remotely(const Rankscope__V1__Request *request)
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

static int serve(struct nng_frontend *frontend, const struct call *call,
                 const Rankscope__V1__Request *request, struct arena *arena, error_text *error)
{
    Rankscope__V1__Registered registered = RANKSCOPE__V1__REGISTERED__INIT;
    Rankscope__V1__TrainerList list = RANKSCOPE__V1__TRAINER_LIST__INIT;
    Rankscope__V1__Status status = RANKSCOPE__V1__STATUS__INIT;
    struct service *service = frontend->service;
    const struct peer *peer = call_peer(call);
    bool shows_trainers = request->call_case == RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS ||
                          request->call_case == RANKSCOPE__V1__REQUEST__CALL_START_TRACE;
    int result;

    if (peer_is_remote(peer) && !is_allowed_remotely(request))
        return fail(error, -EPERM, "a remote client may only list, trace and ask for the status");
    if (peer->container.serial == UNKNOWN_CONTAINER && shows_trainers)
        return fail(error, -EPERM,
                    "the monitor cannot tell which container this process is in; ask from the "
                    "monitor's own, or run it in the host's PID namespace with CAP_SYS_PTRACE");
    switch (request->call_case) {
    case RANKSCOPE__V1__REQUEST__CALL_REGISTER_TRAINER:
        result = service_register(service, peer, request->register_trainer, &registered, error);
        if (!result)
            call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_REGISTERED, &registered);
        return result;
    case RANKSCOPE__V1__REQUEST__CALL_ATTACH:
        return reply_done(call, service_attach(service, peer, request->attach, error));
    case RANKSCOPE__V1__REQUEST__CALL_DYNOLOG_POLL:
        result = dynolog_on_relayed_poll(frontend->dynolog, peer, request->dynolog_poll, error);
        return reply_done(call, result);
    case RANKSCOPE__V1__REQUEST__CALL_POLL:
        return deferred_poll(&frontend->deferred, call, request->poll->generation, error);
    case RANKSCOPE__V1__REQUEST__CALL_DEVICE_REPORT:
        return reply_done(call,
                          service_report_device(service, peer, request->device_report, error));
    case RANKSCOPE__V1__REQUEST__CALL_DRAIN:
        service_drain(service, peer);
        return reply_done(call, 0);
    case RANKSCOPE__V1__REQUEST__CALL_LIST_TRAINERS:
        if (!service_list(service, peer, arena, &list))
            return fail_memory(error);
        call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_TRAINERS, &list);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_GET_STATUS:
        if (!service_status(service, peer, arena, &status))
            return fail_memory(error);
        status.instance = frontend->instance;
        call_reply(call, RANKSCOPE__V1__RESPONSE__RESULT_STATUS, &status);
        return 0;
    case RANKSCOPE__V1__REQUEST__CALL_START_TRACE:
        return deferred_start_trace(&frontend->deferred, call, request->start_trace, error);
    case RANKSCOPE__V1__REQUEST__CALL_AGREE_ON_STEPS:
        return serve_trace(frontend, call, request, request->agree_on_steps->trace_id, error);
    case RANKSCOPE__V1__REQUEST__CALL_READ_TRACE:
        return serve_trace(frontend, call, request, request->read_trace->trace_id, error);
    case RANKSCOPE__V1__REQUEST__CALL_STOP_TRACE:
        return serve_trace(frontend, call, request, request->stop_trace->trace_id, error);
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

    arena_init(&arena, REPLY_ARENA_BYTES);
    int result = serve(frontend, call, request, &arena, &error);
    if (result)
        call_fail(call, result, error.text);
    arena_release(&arena);
}

static void on_close(void *context, struct connection *connection)
{
    struct nng_frontend *frontend = context;

    deferred_drop(&frontend->deferred, connection);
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

    for (int i = 0; i < MAX_RINGS_AT_ONCE; i++) {
        int fd = handover_receive(frontend->ring_socket, &pid);

        if (fd == -EAGAIN)
            break;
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

static int watch(struct nng_frontend *frontend, struct event **event, int fd, error_text *error)
{
    *event = event_new(frontend->service->events, fd, EV_READ | EV_PERSIST, on_readable, frontend);
    return *event && !event_add(*event, NULL) ? 0 : fail_memory(error);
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
    return watch(frontend, &frontend->on_remote, server_fd(frontend->remote), error);
}

int nng_frontend_new(struct nng_frontend **out, struct service *service, struct dynolog *dynolog,
                     const char *path, error_text *error)
{
    struct nng_frontend *frontend = *out = calloc(1, sizeof(*frontend));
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

    if (!frontend)
        return fail_memory(error);
    frontend->service = frontend->deferred.service = service;
    frontend->dynolog = dynolog;
    if (getrandom(&frontend->instance, sizeof(frontend->instance), GRND_NONBLOCK) < 0)
        frontend->instance = (uint64_t)clock_ns(CLOCK_REALTIME);
    frontend->ring_socket = handover_listen(path, error);
    if (frontend->ring_socket < 0)
        return frontend->ring_socket;
    collector_before_exit(service->collector, take_rings, frontend);
    service_on_agents_changed(service, deferred_on_agents_changed, &frontend->deferred);
    int result = server_new(&frontend->server, &options, error);
    if (!result)
        result = watch(frontend, &frontend->on_ring, frontend->ring_socket, error);
    if (!result)
        result = watch(frontend, &frontend->on_server, server_fd(frontend->server), error);
    if (!result && *service->registry->config->listen)
        result = listen_remotely(frontend, options, error);
    return result;
}

void nng_frontend_free(struct nng_frontend *frontend)
{
    if (!frontend)
        return;
    collector_before_exit(frontend->service->collector, NULL, NULL);
    service_on_agents_changed(frontend->service, NULL, NULL);
    event_destroy(frontend->on_ring);
    event_destroy(frontend->on_server);
    event_destroy(frontend->on_remote);
    server_free(frontend->remote);
    server_free(frontend->server);
    close_if_open(frontend->ring_socket);
    free(frontend);
}
