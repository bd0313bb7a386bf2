/* Serves /metrics. The page is rebuilt at each update of the step table, and scrapes share it. */
#include "plugin/frontends/prometheus.h"

#include "plugin/core/events.h"
#include "plugin/frontends/tcp_listener.h"
#include "plugin/frontends/tcp_peer.h"
#include "plugin/frontends/token.h"
#include "plugin/watch/metrics.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <locale.h>
#include <pwd.h>
#include <unistd.h>

#define MAX_CLIENTS 64
#define MAX_HEADER_BYTES (8 * KIB)
#define CLIENT_TIMEOUT_NS (10 * SECOND_NS)
#define MAX_SYSTEM_UID 999
#define NOBODY_UID 65534
#define STATUS_UNAUTHORIZED 401
#define STATUS_FORBIDDEN 403
#define REMEDIES                                                                                   \
    "give --metrics-token-file a file with a token for the scraper, or show every user's jobs "    \
    "to all with --metrics-public=on"

struct prometheus {
    const struct config *config;
    struct publisher *publisher;
    struct publisher_reader reader;
    struct log *log;
    struct evhttp *http;
    struct evbuffer *page;  /* NULL if there was no memory for it */
    struct client *clients; /* the oldest first */
    uint16_t port;
    uid_t prometheus_uid;     /* of the user named "prometheus"; 0 if there is none */
    bool token_is_unreadable; /* so that the failure is logged only once */
};

/* One HTTP connection. libevent 2.1 limits neither their number nor their lifetime, so we do. */
struct client {
    struct client *prev, *next;
    struct prometheus *server;
    struct bufferevent *stream;
    struct evhttp_connection *connection; /* while it is NULL, we hold a reference to `stream` */
    struct event *timer;
};

static bool write_label(struct evbuffer *page, char before, const struct rankscope_label *label)
{
    char escaped[2 * MAX_JOB_BYTES + 1], *to = escaped; /* a job's name is the longest */

    for (const char *at = label->value; *at && at < label->value + MAX_JOB_BYTES; at++) {
        if (strchr("\\\"\n", *at))
            *to++ = '\\';
        *to++ = (char)(*at == '\n' ? 'n' : *at);
    }
    *to = '\0';
    return evbuffer_add_printf(page, "%c%s=\"%s\"", before, label->name, escaped) > 0;
}

static bool write_metric(struct evbuffer *page, const struct rankscope_metric *metric,
                         bool is_first)
{
    bool ok = !is_first ||
              evbuffer_add_printf(page, "# HELP %s %s\n# TYPE %s %s\n", metric->name, metric->help,
                                  metric->name, metric->is_counter ? "counter" : "gauge") > 0;

    ok = ok && !evbuffer_add(page, metric->name, strlen(metric->name));
    for (size_t i = 0; ok && i < metric->label_count; i++)
        ok = write_label(page, i ? ',' : '{', &metric->labels[i]);
    return ok && evbuffer_add_printf(page, "%s %.15g\n", metric->label_count ? "}" : "",
                                     metric->value) > 0;
}

static void drop_page(struct prometheus *server)
{
    if (server->page)
        evbuffer_free(server->page); /* replies that are being sent have a reference */
    server->page = NULL;
}

static void write_page(void *context, const struct rankscope_metric *metrics, size_t count)
{
    struct prometheus *server = context;
    /* A host daemon may have a locale with a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL), before = uselocale(plain);

    server->page = evbuffer_new();
    for (size_t i = 0; server->page && i < count; i++)
        if (!write_metric(server->page, &metrics[i],
                          !i || strcmp(metrics[i].name, metrics[i - 1].name) != 0))
            drop_page(server);
    uselocale(before);
    if (plain)
        freelocale(plain);
}

static void on_round(void *context)
{
    struct prometheus *server = context;

    drop_page(server);
    metrics_report(server->publisher, write_page, server);
}

/* The file is read each time, so that a new token needs no restart. Returns an HTTP status. */
static int check_token(struct prometheus *server, struct evhttp_request *request)
{
    const char *header =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    struct token given = {0}, wanted = {0};
    error_text error;

    if (!header || strncasecmp(header, "Bearer ", strlen("Bearer ")) != 0)
        return STATUS_UNAUTHORIZED;
    if (token_parse(&given, header + strlen("Bearer ")))
        return STATUS_UNAUTHORIZED;
    if (token_read(&wanted, server->config->metrics_token_file, &error)) {
        if (!server->token_is_unreadable)
            log_warning(server->log, "no metrics are served: %s", error.text);
        server->token_is_unreadable = true;
        return HTTP_SERVUNAVAIL;
    }
    server->token_is_unreadable = false;
    return token_equals(&given, &wanted) ? HTTP_OK : STATUS_UNAUTHORIZED;
}

/* Scrapers and proxies run under service accounts, and the users who run jobs do not. */
static bool is_from_service_account(const struct prometheus *server, struct evhttp_request *request)
{
    struct bufferevent *stream =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    struct tcp_peer client;

    if (tcp_peer_identify(bufferevent_getfd(stream), &client))
        return false;
    uid_t uid = client.peer.uid;
    return uid <= MAX_SYSTEM_UID || uid == NOBODY_UID || uid == server->prometheus_uid ||
           uid == geteuid();
}

static void send_text(struct evhttp_request *request, int status, const char *text)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);

    evhttp_add_header(headers, "Content-Type", "text/plain; charset=utf-8");
    evhttp_add_header(headers, "Connection", "close");
    if (status == STATUS_UNAUTHORIZED)
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer realm=\"rankscope\"");
    if (evhttp_request_get_command(request) == EVHTTP_REQ_GET)
        evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s\n", text);
    evhttp_send_reply(request, status, NULL, NULL);
}

static void send_page(const struct prometheus *server, struct evhttp_request *request)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    bool wants_body = evhttp_request_get_command(request) == EVHTTP_REQ_GET;

    if (!server->page || (wants_body && evbuffer_add_buffer_reference(body, server->page))) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, "The monitor is out of memory");
    } else {
        evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
        evhttp_add_header(headers, "Connection", "close");
        evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    }
}

static void answer_scrape(struct prometheus *server, struct evhttp_request *request)
{
    int status = HTTP_OK;

    if (*server->config->metrics_token_file)
        status = check_token(server, request);
    else if (!server->config->metrics_public && !is_from_service_account(server, request))
        status = STATUS_FORBIDDEN;

    if (status == HTTP_OK)
        send_page(server, request);
    else if (status == STATUS_UNAUTHORIZED)
        send_text(request, status, "Send the token of metrics_token_file as a bearer token.");
    else if (status == STATUS_FORBIDDEN)
        send_text(request, status, "Only service accounts may read this. For others, " REMEDIES);
    else
        send_text(request, status, "The monitor cannot read its token file; see its log.");
}

static void on_request(struct evhttp_request *request, void *server)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));

    if (path && !strcmp(path, "/metrics"))
        answer_scrape(server, request);
    else if (path && !strcmp(path, "/healthz"))
        send_text(request, HTTP_OK, "ok");
    else
        evhttp_send_error(request, HTTP_NOTFOUND, "Not Found: the metrics are at /metrics");
}

/* Drops a client that sends too much. libevent sets no limit on the bytes that follow a request, or
 * on the size line of a chunked body. */
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *client)
{
    if (evbuffer_get_length(input) > 2 * MAX_HEADER_BYTES)
        event_active(((struct client *)client)->timer, EV_TIMEOUT, 0);
}

static void free_client(struct client *client)
{
    evbuffer_remove_cb(bufferevent_get_input(client->stream), on_input, client);
    DL_DELETE(client->server->clients, client);
    event_free(client->timer);
    free(client);
}

static void on_closed(struct evhttp_connection *connection, void *client)
{
    free_client(client);
}

static void disconnect(struct client *client)
{
    struct evhttp_connection *connection = client->connection;
    struct bufferevent *stream = client->stream;

    free_client(client);
    if (connection) {
        evhttp_connection_set_closecb(connection, NULL, NULL);
        evhttp_connection_free(connection);
    } else {
        bufferevent_decref(stream);
    }
}

/* Evicts the oldest idle client, so that silent clients cannot keep a scraper out. */
static void limit_clients(struct prometheus *server, const struct client *newcomer)
{
    struct client *client, *idle = NULL;
    size_t count = 0;

    DL_FOREACH(server->clients, client) {
        count++;
        if (!idle && client != newcomer && client->connection &&
            !evbuffer_get_length(bufferevent_get_output(client->stream)))
            idle = client;
    }
    if (count > MAX_CLIENTS)
        disconnect(idle ? idle : server->clients);
}

static void switch_listener(struct evhttp_bound_socket *socket, void *is_on)
{
    if (*(bool *)is_on)
        evconnlistener_enable(evhttp_bound_socket_get_listener(socket));
    else
        evconnlistener_disable(evhttp_bound_socket_get_listener(socket));
}

/* Runs just after the accept, to get the connection from the stream, and then at the timeout. */
static void on_timer(evutil_socket_t fd, short what, void *context)
{
    struct client *client = context;
    void *connection;

    evhttp_foreach_bound_socket(client->server->http, switch_listener, &(bool){true});
    bufferevent_getcb(client->stream, NULL, NULL, NULL, &connection);
    if (client->connection || !connection || timer_add(client->timer, CLIENT_TIMEOUT_NS)) {
        disconnect(client);
        return;
    }
    client->connection = connection;
    evhttp_connection_set_closecb(connection, on_closed, client);
    bufferevent_decref(client->stream);
    limit_clients(client->server, client);
}

static struct bufferevent *on_accept(struct event_base *events, void *context)
{
    struct prometheus *server = context;
    struct client *client = calloc(1, sizeof(*client));
    struct event *timer = client ? evtimer_new(events, on_timer, client) : NULL;
    struct bufferevent *stream =
        timer ? bufferevent_socket_new(events, -1, BEV_OPT_CLOSE_ON_FREE) : NULL;

    if (!stream) {
        event_destroy(timer);
        free(client);
        return NULL;
    }
    *client = (struct client){.server = server, .stream = stream, .timer = timer};
    DL_APPEND(server->clients, client);
    bufferevent_incref(stream);
    evbuffer_add_cb(bufferevent_get_input(stream), on_input, client);
    /* Pause until on_timer(), or libevent would keep accepting for as long as clients arrive. */
    evhttp_foreach_bound_socket(server->http, switch_listener, &(bool){false});
    event_active(timer, EV_TIMEOUT, 0);
    return stream;
}

static int listen_on(struct prometheus *server, const struct addrinfo *address, bool is_only)
{
    bool is_v6 = address->ai_family == AF_INET6;
    struct evconnlistener *listener;
    char host[NI_MAXHOST] = "";
    struct event_base *events = publisher_service(server->publisher)->events;
    int result = tcp_listen(&listener, events, address, is_v6 && !is_only, &server->port);

    if (result)
        return result;
    if (!evhttp_bind_listener(server->http, listener)) {
        evconnlistener_free(listener);
        return -ENOMEM;
    }
    getnameinfo(address->ai_addr, address->ai_addrlen, host, sizeof(host), NULL, 0, NI_NUMERICHOST);
    log_info(server->log, "metrics are at http://%s%s%s:%u/metrics", is_v6 ? "[" : "", host,
             is_v6 ? "]" : "", server->port);
    return 0;
}

static bool is_duplicate(const struct addrinfo *address)
{
    for (const struct addrinfo *other = address->ai_next; other; other = other->ai_next)
        if (other->ai_addrlen == address->ai_addrlen &&
            !memcmp(other->ai_addr, address->ai_addr, address->ai_addrlen))
            return true;
    return false;
}

static bool are_all_loopback(const struct addrinfo *addresses)
{
    for (const struct addrinfo *address = addresses; address; address = address->ai_next)
        if (!tcp_address_is_loopback(address->ai_addr))
            return false;
    return true;
}

/* Listens on each address that `metrics_host` resolves to, except those that this host lacks. */
static int listen_on_all(struct prometheus *server, const struct config *config, error_text *error)
{
    const char *host = config->metrics_host;
    const struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    int result = getaddrinfo(*host ? host : NULL, "0", &hints, &found);
    bool has_any = false;

    if (result)
        return fail(error, -EINVAL, "cannot serve metrics on %s (%s); give --metrics an address",
                    host, gai_strerror(result));
    if (!*config->metrics_token_file && !config->metrics_public && !are_all_loopback(found)) {
        freeaddrinfo(found);
        return fail(error, -EPERM, "metrics off loopback need a token; " REMEDIES);
    }
    for (const struct addrinfo *address = found; address && !result; address = address->ai_next) {
        if (is_duplicate(address))
            continue;
        result = listen_on(server, address, !found->ai_next);
        has_any |= !result;
        if ((result == -EAFNOSUPPORT || result == -EADDRNOTAVAIL) && (has_any || address->ai_next))
            result = 0;
    }
    freeaddrinfo(found);
    if (!result)
        return 0;
    return fail(error, result,
                "cannot serve metrics on port %u of %s (%s); choose another with --metrics",
                server->port, *host ? host : "this host", strerror(-result));
}

/* A "prometheus" account that was made by hand may have a uid above MAX_SYSTEM_UID. */
static uid_t find_prometheus_uid(void)
{
    char strings[16 * KIB];
    struct passwd entry, *found = NULL;

    getpwnam_r("prometheus", &entry, strings, sizeof(strings), &found);
    return found ? entry.pw_uid : 0;
}

int prometheus_new(struct prometheus **out, struct publisher *publisher, error_text *error)
{
    const struct service *service = publisher_service(publisher);
    const struct config *config = service->registry->config;
    struct prometheus *server = *out = malloc(sizeof(*server));

    if (!server)
        return fail_memory(error);
    *server = (struct prometheus){
        .config = config,
        .publisher = publisher,
        .reader = {.on_round = on_round, .context = server},
        .log = service->registry->log,
        .http = evhttp_new(service->events),
        .port = config->metrics_port,
    };
    if (!server->http)
        return fail_memory(error);
    if (*config->metrics_token_file) {
        int result = token_read(&(struct token){0}, config->metrics_token_file, error);

        if (result)
            return result;
    } else {
        server->prometheus_uid = find_prometheus_uid();
    }
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, 0);
    evhttp_set_bevcb(server->http, on_accept, server);
    evhttp_set_gencb(server->http, on_request, server);
    publisher_add_reader(publisher, &server->reader);
    on_round(server);
    return listen_on_all(server, config, error);
}

void prometheus_free(struct prometheus *server)
{
    struct client *client, *next;

    if (!server)
        return;
    DL_FOREACH_SAFE(server->clients, client, next)
        disconnect(client);
    if (server->http)
        evhttp_free(server->http);
    drop_page(server);
    free(server);
}
