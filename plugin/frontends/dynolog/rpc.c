/* The RPC server. A frame is a 32-bit length in host order, followed by that much JSON. */
#include "plugin/frontends/dynolog/rpc.h"

#include "plugin/core/events.h"
#include "plugin/frontends/dynolog/background_task.h"
#include "plugin/frontends/tcp_listener.h"
#include "plugin/frontends/tcp_peer.h"
#include "proto/util/text.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <unistd.h>

#define MAX_REQUEST_BYTES (64 * KIB)
#define MAX_CALLS 256
#define MAX_CALLS_OF_USER 32
#define MAX_DEPTH 8 /* of nesting in a request's JSON */
#define CLIENT_TIMEOUT_NS (5 * SECOND_NS)
#define NOBODY ((uid_t)-1)
#define TLS_HANDSHAKE "\x16\x03" /* the first two bytes that a TLS client sends */

struct rpc_server {
    struct service *service;
    const struct rpc_handler *handlers;
    void *context;
    struct evconnlistener *listeners[2];
    struct rpc_call *calls;
    uint16_t port;
};

struct rpc_call {
    struct rpc_call *prev, *next;
    struct rpc_server *server;
    struct bufferevent *stream;
    struct event *deadline;         /* for the whole request, and then for the whole reply */
    struct background_task *search; /* for the caller's process */
    bool needs_search;
    struct tcp_peer tcp;
    int identify_result; /* of tcp_peer_identify() */
    struct rpc_caller caller;
    json_object *request;
};

void rpc_add(json_object *object, const char *name, json_object *value)
{
    if (!object || json_object_object_add(object, name, value))
        json_object_put(value);
}

void rpc_add_text(json_object *object, const char *name, const char *text)
{
    char repaired[2 * PATH_MAX];

    rpc_add(object, name, json_object_new_string(text_repair(repaired, sizeof(repaired), text)));
}

void rpc_add_number(json_object *object, const char *name, int64_t number)
{
    rpc_add(object, name, json_object_new_int64(number));
}

void rpc_append(json_object *object, const char *name, json_object *item)
{
    if (!json_object_object_get(object, name))
        rpc_add(object, name, json_object_new_array());
    json_object *array = json_object_object_get(object, name);
    if (!array || json_object_array_add(array, item))
        json_object_put(item);
}

static void end_call(struct rpc_call *call)
{
    DL_DELETE(call->server->calls, call);
    background_task_cancel(call->search);
    containers_release(&call->server->service->registry->containers, &call->caller.peer.container);
    event_destroy(call->deadline);
    bufferevent_free(call->stream);
    json_object_put(call->request);
    free(call);
}

static void on_deadline(evutil_socket_t fd, short what, void *call)
{
    end_call(call);
}

static void on_stream_error(struct bufferevent *stream, short what, void *call)
{
    end_call(call);
}

static void on_written(struct bufferevent *stream, void *call)
{
    end_call(call);
}

const struct rpc_caller *rpc_call_caller(const struct rpc_call *call)
{
    return &call->caller;
}

void rpc_reply(struct rpc_call *call, json_object *reply)
{
    size_t size = 0;
    const char *text = json_object_to_json_string_length(
        reply, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE, &size);
    int result = reply && text ? timer_add(call->deadline, CLIENT_TIMEOUT_NS) : -ENOMEM;

    bufferevent_setcb(call->stream, NULL, on_written, on_stream_error, call);
    if (!result)
        result = bufferevent_write(call->stream, &(int32_t){(int32_t)size}, sizeof(int32_t));
    if (result || bufferevent_write(call->stream, text, size))
        end_call(call);
    json_object_put(reply);
}

void rpc_fail(struct rpc_call *call, const char *reason)
{
    json_object *reply = json_object_new_object();

    rpc_add_text(reply, "status", "failed");
    rpc_add_text(reply, "reason", reason);
    rpc_add(reply, "processesMatched", json_object_new_array());
    rpc_reply(call, reply);
}

static void identify_caller(struct rpc_call *call)
{
    struct service *service = call->server->service;
    struct rpc_caller *caller = &call->caller;

    caller->peer = call->tcp.peer;
    if (call->tcp.is_on_host) {
        caller->is_known = true;
    } else if (!call->identify_result) {
        caller->peer.container =
            containers_hold(&service->registry->containers, caller->peer.pid, caller->peer.uid);
        caller->is_known = caller->peer.container.serial != UNKNOWN_CONTAINER;
    }
    if (caller->is_known)
        caller->viewer = viewer_of(service, &caller->peer);
    else
        caller->viewer = (struct viewer){NOBODY, .sees_all = call->identify_result == -EREMOTE};
}

static void dispatch(struct rpc_call *call)
{
    const struct rpc_server *server = call->server;
    const char *fn = json_object_get_string(json_object_object_get(call->request, "fn"));
    error_text error;

    identify_caller(call);
    for (const struct rpc_handler *handler = server->handlers; fn && handler->fn; handler++)
        if (!strcmp(handler->fn, fn)) {
            handler->handle(server->context, call, call->request);
            return;
        }
    error_format(&error, "rankscope has no call named \"%.64s\" in \"fn\"", fn ? fn : "");
    rpc_fail(call, error.text);
}

static void start_searches(struct rpc_server *server);

static void on_process_found(void *context, const void *tcp_peer)
{
    struct rpc_call *call = context;
    struct rpc_server *server = call->server;

    call->search = NULL;
    if (tcp_peer)
        call->tcp = *(const struct tcp_peer *)tcp_peer;
    dispatch(call);
    start_searches(server);
}

/* A call that gets no thread now is tried again when another search ends, until its deadline. */
static void start_searches(struct rpc_server *server)
{
    struct rpc_call *call;

    DL_FOREACH(server->calls, call) {
        if (!call->needs_search)
            continue;
        call->search = background_task_start(
            server->service->events,
            &(struct background_task_options){tcp_peer_find_process, &call->tcp, sizeof(call->tcp),
                                              on_process_found, call, call->tcp.peer.uid});
        call->needs_search = !call->search;
        if (call->search)
            event_del(call->deadline);
    }
}

static int parse(struct rpc_call *call, const char *text, int size, error_text *error)
{
    json_tokener *tokener = text ? json_tokener_new_ex(MAX_DEPTH) : NULL;

    if (!tokener)
        return fail_memory(error);
    call->request = json_tokener_parse_ex(tokener, text, size);
    enum json_tokener_error status = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (json_object_is_type(call->request, json_type_object))
        return 0;
    const char *why = status ? json_tokener_error_desc(status) : "it is another value";
    return fail(error, -EINVAL,
                "the request is not a JSON object (%s); dyno does not escape a \" or \\ in a name",
                status == json_tokener_continue ? "it ends early" : why);
}

static void on_readable(struct bufferevent *stream, void *context)
{
    struct rpc_call *call = context;
    const struct service *service = call->server->service;
    struct evbuffer *input = bufferevent_get_input(stream);
    error_text error;
    uint32_t size;

    if (evbuffer_copyout(input, &size, sizeof(size)) != (ssize_t)sizeof(size))
        return;
    bool is_size_valid = size && size <= MAX_REQUEST_BYTES;
    if (is_size_valid && evbuffer_get_length(input) < sizeof(size) + size)
        return;
    bufferevent_disable(stream, EV_READ);
    event_del(call->deadline);
    evbuffer_drain(input, sizeof(size));
    if (!is_size_valid) {
        const char *why = memcmp(&size, TLS_HANDSHAKE, strlen(TLS_HANDSHAKE))
                              ? "a request must be from 1 byte to 64 KiB long"
                              : "there is no TLS on this port; leave --certs-dir at NO_CERTS";

        /* Log the reason too, as a client that uses other framing cannot read the reply. */
        log_warning_for(service->registry->log, call->tcp.peer.uid,
                        "dynolog: a request of user %d is refused: %s", (int)call->tcp.peer.uid,
                        why);
        rpc_fail(call, why);
        return;
    }
    if (parse(call, (const char *)evbuffer_pullup(input, size), (int)size, &error)) {
        rpc_fail(call, error.text);
        return;
    }
    if (call->identify_result) {
        dispatch(call);
        return;
    }
    /* The socket gives only a uid. The caller's container and groups need its process. */
    call->needs_search = true;
    if (timer_add(call->deadline, CLIENT_TIMEOUT_NS))
        end_call(call);
    else
        start_searches(call->server);
}

static bool has_room(const struct rpc_server *server, uid_t uid)
{
    const struct rpc_call *call;
    unsigned all = 0, own = 0;

    DL_FOREACH(server->calls, call) {
        all++;
        own += call->tcp.peer.uid == uid;
    }
    return own < MAX_CALLS_OF_USER && (all < MAX_CALLS || !uid);
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *address,
                      int address_size, void *context)
{
    struct rpc_server *server = context;
    struct event_base *events = server->service->events;
    struct tcp_peer tcp = {.peer = {.uid = NOBODY, .gid = NO_GROUP}};
    int identify_result = tcp_peer_identify(fd, &tcp);
    struct rpc_call *call = has_room(server, tcp.peer.uid) ? malloc(sizeof(*call)) : NULL;
    struct bufferevent *stream =
        call ? bufferevent_socket_new(events, fd, BEV_OPT_CLOSE_ON_FREE) : NULL;

    if (!stream) {
        log_warning_for(server->service->registry->log, tcp.peer.uid,
                        "dynolog: too many connections; one of user %d is closed",
                        (int)tcp.peer.uid);
        free(call);
        close(fd);
        return;
    }
    *call = (struct rpc_call){
        .server = server, .stream = stream, .tcp = tcp, .identify_result = identify_result};
    DL_APPEND(server->calls, call);
    call->deadline = evtimer_new(events, on_deadline, call);
    bufferevent_setcb(stream, on_readable, NULL, on_stream_error, call);
    if (timer_add(call->deadline, CLIENT_TIMEOUT_NS) || bufferevent_enable(stream, EV_READ))
        end_call(call);
}

static int listen_on(struct rpc_server *server, size_t index, const char *address,
                     error_text *error)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct evconnlistener **listener = &server->listeners[index];
    struct addrinfo *found;

    if (getaddrinfo(address, "0", &hints, &found))
        return fail(error, -EINVAL, "%s is not a numeric address", address);
    int result = tcp_listen(listener, server->service->events, found, false, &server->port);
    freeaddrinfo(found);
    if (result == -EADDRINUSE)
        return fail(error, result,
                    "port %u of %s is taken, probably by dynolog; stop that, or run inside it with "
                    "librankscope-dynolog.so",
                    server->port, address);
    if (result)
        return fail(error, result, "cannot listen on port %u of %s: %s", server->port, address,
                    strerror(-result));
    evconnlistener_set_cb(*listener, on_accept, server);
    return 0;
}

/* Listens on both IPv4 and IPv6, as dyno tries only the first address of "localhost". */
static int listen_on_loopback(struct rpc_server *server, error_text *error)
{
    int result = listen_on(server, 0, "127.0.0.1", error);

    if (result)
        return result;
    result = listen_on(server, 1, "::1", error);
    return result == -EAFNOSUPPORT || result == -EADDRNOTAVAIL ? 0 : result;
}

int rpc_server_new(struct rpc_server **out, struct service *service,
                   const struct rpc_handler *handlers, void *context, error_text *error)
{
    const struct config *config = service->registry->config;
    const char *address = config->dynolog_address;
    struct rpc_server *server = *out = malloc(sizeof(*server));

    if (!server)
        return fail_memory(error);
    *server = (struct rpc_server){
        .service = service, .handlers = handlers, .context = context, .port = config->dynolog_port};
    return *address ? listen_on(server, 0, address, error) : listen_on_loopback(server, error);
}

void rpc_server_free(struct rpc_server *server)
{
    struct rpc_call *call, *next;

    if (!server)
        return;
    DL_FOREACH_SAFE(server->calls, call, next)
        end_call(call);
    for (size_t i = 0; i < COUNT_OF(server->listeners); i++)
        if (server->listeners[i])
            evconnlistener_free(server->listeners[i]);
    free(server);
}

uint16_t rpc_server_port(const struct rpc_server *server)
{
    return server->port;
}
