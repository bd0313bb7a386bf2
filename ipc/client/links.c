/* The REQ end of nng's protocol, on its IPC and TLS streams. A REQ socket would hide the errors. */
#include "ipc/client/links.h"

#include "ipc/client/credentials.h"
#include "ipc/transport/operation.h"
#include "ipc/transport/sp.h"
#include "proto/util/text.h"

#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <utlist.h>

/* A call needs a slot, which bounds the handshakes and the replies in memory at one time. */
#define SLOTS 128
/* A host that is silent for this long releases its slot, and its call goes on. */
#define DIAL_SLOT_NS (250 * MS_NS)
#define REPLY_SLOT_NS SECOND_NS
#define SWEEP_MS 25
#define LOCAL_REDIAL_MS 20
#define MAX_REDIALS 16
#define MAX_DIAGNOSES 16
#define SPARE_DESCRIPTORS 64
#define NOT_A_MONITOR "what listens there is not a rankscope monitor"

/* In the order that a call goes through them. */
enum phase {
    IDLE,
    QUEUED,
    AWAITING_REDIAL,
    DIALING,
    SENDING_GREETING, /* includes the TLS handshake */
    RECEIVING_GREETING,
    SENDING_REQUEST,
    RECEIVING_HEAD,
    RECEIVING_BODY,
};

struct link {
    struct link *prev, *next; /* in `queued` or `ended` */
    struct links *links;
    const struct listed_host *host; /* NULL for the local monitor */
    nng_stream_dialer *dialer;
    nng_stream *stream;
    struct operation operation;
    size_t redials;

    /* The current call. */
    enum phase phase;
    bool has_slot;
    uint32_t request_id;
    Rankscope__V1__Response__ResultCase expected;
    int64_t progress_ns, timeout_ns;
    uint8_t head[SP_HEAD_BYTES]; /* the monitor's greeting, or the head of its reply */
    struct buffer bytes;         /* the request, and then the body of the reply */
    nng_iov rest;                /* what this phase has yet to send or receive */
    struct link_reply reply;
};

struct links {
    char path[sizeof(struct sockaddr_un)]; /* of the local monitor's socket; "" with hosts */
    struct arena arena;                    /* holds the local monitor's last reply */
    struct table hosts;
    struct credentials credentials;
    struct operation_queue queue;
    struct link *all, *queued, *ended;
    size_t head_bytes, count, calls, used_slots, diagnoses;
    int64_t timeout_ns, swept_ns;
};

static bool is_local(const struct link *link)
{
    return !link->host;
}

/* The request is sent, and no byte of a reply has come. */
static bool awaits_reply(const struct link *link)
{
    return link->phase == RECEIVING_HEAD && link->rest.iov_buf == link->head;
}

static void release_slot(struct link *link)
{
    link->links->used_slots -= link->has_slot;
    link->has_slot = false;
}

static void disconnect(struct link *link)
{
    if (link->stream)
        nng_stream_close(link->stream);
    operation_free(&link->operation);
    nng_stream_free(link->stream);
    nng_stream_dialer_free(link->dialer);
    link->stream = NULL;
    link->dialer = NULL;
}

/* A failure's text must be in link->reply.error already. */
static void end_call(struct link *link, int result)
{
    link->reply.result = result;
    link->phase = IDLE;
    release_slot(link);
    DL_APPEND(link->links->ended, link);
}

static void abort_call(struct link *link, int result)
{
    disconnect(link);
    end_call(link, result);
}

static const char *explain_remote_error(struct link *link, int code)
{
    struct links *links = link->links;
    bool is_verified = true;

    if (link->phase == DIALING && code == NNG_ECONNREFUSED)
        return "connection refused; does its monitor run with --listen?";
    if (link->phase == DIALING)
        return code == NNG_EADDRINVAL ? "no such host" : nng_strerror(code);
    if (link->phase > SENDING_GREETING)
        return code == NNG_EPROTO ? NOT_A_MONITOR : "the connection was lost";
    if (links->diagnoses++ < MAX_DIAGNOSES)
        return credentials_diagnose(&links->credentials, link->host, links->timeout_ns);
    nng_stream_get_bool(link->stream, NNG_OPT_TLS_VERIFIED, &is_verified);
    return is_verified ? "the TLS handshake failed; ask for one of these hosts to learn why"
                       : "its certificate is not accepted; ask for one of these hosts to learn why";
}

/* `code` is nng's. No I/O is in progress. */
static void on_error(struct link *link, int code)
{
    const char *path = link->links->path;
    error_text *error = &link->reply.error;

    if (!is_local(link)) {
        abort_call(link, fail(error, -EIO, "%s", explain_remote_error(link, code)));
    } else if (!link->operation.aio) {
        abort_call(link, fail(error, -EIO, "cannot reach the monitor at %s: %s", path,
                              nng_strerror(code)));
    } else if (code == NNG_ETIMEDOUT) {
        /* Traces end with their connection, so keep it if a late reply can be skipped whole. */
        if (!awaits_reply(link))
            disconnect(link);
        end_call(link, fail(error, -ETIMEDOUT,
                            "the monitor at %s does not answer; is it stopped or gone?", path));
    } else if (link->phase > SENDING_REQUEST) {
        /* Sending the request again could start a trace twice, or skip a page. */
        abort_call(link, fail(error, -ECONNRESET,
                              "lost the monitor at %s (Connection reset); see its log", path));
    } else {
        /* The monitor is restarting, or its backlog is full. It has not seen the request. */
        nng_stream_free(link->stream);
        link->stream = NULL;
        link->phase = AWAITING_REDIAL;
        nng_sleep_aio(LOCAL_REDIAL_MS, link->operation.aio);
    }
}

/* nng cannot cancel a TLS operation that waits for the other direction, so a TLS link is closed. */
static void time_out(struct link *link)
{
    const char *cause = "its monitor has stopped, or is cut off";

    if (is_local(link)) {
        nng_aio_abort(link->operation.aio, NNG_ETIMEDOUT);
        return;
    }
    if (link->phase == DIALING)
        cause = "the host is down, or cut off";
    else if (link->phase == SENDING_GREETING)
        cause = "its monitor is stopped, or too busy";
    abort_call(link, fail(&link->reply.error, -ETIMEDOUT, "no answer in %s; %s",
                          text_of_duration(link->timeout_ns).text, cause));
}

static void transfer(struct link *link, enum phase phase, void *data, size_t size)
{
    link->phase = phase;
    link->rest = (nng_iov){data, size};
    /* All attempts to reach the local monitor share one time-out. */
    if (!is_local(link) || phase > SENDING_REQUEST)
        link->progress_ns = monotonic_ns();
    nng_aio_set_iov(link->operation.aio, 1, &link->rest);
    if (phase == SENDING_GREETING || phase == SENDING_REQUEST)
        nng_stream_send(link->stream, link->operation.aio);
    else
        nng_stream_recv(link->stream, link->operation.aio);
}

static void dial(struct link *link)
{
    link->phase = DIALING;
    link->operation.busy = true;
    nng_stream_dialer_dial(link->dialer, link->operation.aio);
}

/* Returns nng's error code. */
static int make_dialer(struct link *link)
{
    const struct credentials *credentials = &link->links->credentials;
    char url[TLS_URL_BYTES];

    if (is_local(link)) {
        snprintf(url, sizeof(url), "ipc://%s", link->links->path);
        return nng_stream_dialer_alloc(&link->dialer, url);
    }
    tls_url(url, link->host, credentials->port);
    return tls_dialer_new(&link->dialer, url, &credentials->pem,
                          credentials_server_name(credentials, link->host));
}

static void begin_call(struct link *link)
{
    link->progress_ns = monotonic_ns();
    if (link->stream) {
        transfer(link, SENDING_REQUEST, link->bytes.data, link->bytes.size);
        return;
    }
    link->phase = DIALING;
    int code = make_dialer(link);
    if (!code)
        code = operation_init(&link->operation, &link->links->queue, link);
    if (code)
        on_error(link, code);
    else
        dial(link);
}

static int pack_request(struct link *link, const struct link_request *call)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;

    request.call_case = call->call;
    request.poll = call->message; /* the members of the oneof share one pointer */
    size_t size = SP_HOP_BYTES + rankscope__v1__request__get_packed_size(&request);
    if (is_local(link) && size > MAX_REQUEST_BYTES)
        return fail(&link->reply.error, -EDQUOT, REQUEST_TOO_LARGE);
    uint8_t *body = sp_append_message(&link->bytes, link->links->head_bytes, size);
    if (!body)
        return fail_memory(&link->reply.error);
    link->request_id = htobe32((be32toh(link->request_id) + 1) | (uint32_t)SP_LAST_HOP << 24);
    rankscope__v1__request__pack(&request, mempcpy(body, &link->request_id, SP_HOP_BYTES));
    return 0;
}

void links_start_call(struct links *links, size_t index, const struct link_request *request)
{
    struct link *link = &links->all[index];
    int result = pack_request(link, request);

    links->calls++;
    link->phase = QUEUED;
    link->expected = request->expected;
    link->timeout_ns = links->timeout_ns + request->extra_ns;
    if (result)
        end_call(link, result);
    else if (request->skips_queue)
        begin_call(link);
    else
        DL_APPEND(links->queued, link);
}

/*
 * nng 1.5.2 may report a TCP dial as done while it is still under way. A host that is down would
 * then seem to have answered, and keep its slot.
 */
static void on_dialed(struct link *link)
{
    nng_stream *stream = nng_aio_get_output(link->operation.aio, 0);
    nng_sockaddr address;
    bool is_connected = is_local(link) || !nng_stream_get_addr(stream, NNG_OPT_REMADDR, &address);

    if (!is_connected && link->redials < MAX_REDIALS) {
        link->redials++;
        nng_stream_free(stream);
        dial(link);
        return;
    }
    link->stream = stream;
    transfer(link, SENDING_GREETING, SP_REQ_GREETING, SP_GREETING_BYTES);
}

static void on_head(struct link *link)
{
    uint64_t length = sp_message_length(link->head, link->links->head_bytes);

    link->bytes.size = 0;
    if (length < SP_HOP_BYTES || length > MAX_RESPONSE_BYTES)
        on_error(link, NNG_EPROTO);
    else if (!buffer_grow(&link->bytes, length))
        abort_call(link, fail_memory(&link->reply.error));
    else
        transfer(link, RECEIVING_BODY, link->bytes.data, length);
}

static void on_transferred(struct link *link)
{
    switch (link->phase) {
    case SENDING_GREETING:
        transfer(link, RECEIVING_GREETING, link->head, SP_GREETING_BYTES);
        break;
    case RECEIVING_GREETING:
        if (!memcmp(link->head, SP_REP_GREETING, SP_GREETING_BYTES))
            transfer(link, SENDING_REQUEST, link->bytes.data, link->bytes.size);
        else
            on_error(link, NNG_EPROTO);
        break;
    case SENDING_REQUEST:
        transfer(link, RECEIVING_HEAD, link->head, link->links->head_bytes);
        break;
    case RECEIVING_HEAD:
        on_head(link);
        break;
    default:
        /* A reply with another id answers a call that has timed out. */
        if (!memcmp(link->bytes.data, &link->request_id, SP_HOP_BYTES))
            end_call(link, 0);
        else
            transfer(link, RECEIVING_HEAD, link->head, link->links->head_bytes);
    }
}

static void on_io(struct link *link)
{
    int code = nng_aio_result(link->operation.aio);
    size_t count = nng_aio_count(link->operation.aio);

    link->operation.busy = false;
    if (code)
        on_error(link, code);
    else if (link->phase == AWAITING_REDIAL)
        dial(link);
    else if (link->phase == DIALING)
        on_dialed(link);
    else if (count < link->rest.iov_len)
        transfer(link, link->phase, (char *)link->rest.iov_buf + count, link->rest.iov_len - count);
    else
        on_transferred(link);
}

static int unpack_reply(const struct link *link, struct arena *arena, struct link_reply *reply)
{
    const Rankscope__V1__Response *response =
        arena_unpack(arena, &rankscope__v1__response__descriptor,
                     (char *)link->bytes.data + SP_HOP_BYTES, link->bytes.size - SP_HOP_BYTES);

    if (response && response->result_case == link->expected) {
        reply->message = response->error; /* the members of the oneof share one pointer */
        return 0;
    }
    reply->is_refusal = response && response->result_case == RANKSCOPE__V1__RESPONSE__RESULT_ERROR;
    if (reply->is_refusal)
        return fail(&reply->error, sp_errno_of(response->error->code), "%s",
                    response->error->message);
    if (is_local(link))
        return fail(&reply->error, -EPROTO, "what listens at %s is not a rankscope monitor",
                    link->links->path);
    return fail(&reply->error, -EPROTO,
                response ? NOT_A_MONITOR : "its answer is damaged or too large");
}

/* Ends the calls that have timed out, and releases the slots of silent hosts. */
static void sweep(struct links *links, int64_t now_ns)
{
    links->swept_ns = now_ns;
    for (struct link *link = links->all; link < links->all + links->count; link++) {
        int64_t silent_ns = now_ns - link->progress_ns;
        bool is_slow_to_connect = link->phase == DIALING && silent_ns > DIAL_SLOT_NS;
        bool awaits_monitor = link->phase == RECEIVING_GREETING || awaits_reply(link);

        if (link->phase > QUEUED && silent_ns > link->timeout_ns)
            time_out(link);
        else if (is_slow_to_connect || (awaits_monitor && silent_ns > REPLY_SLOT_NS))
            release_slot(link);
    }
}

static void begin_queued_calls(struct links *links)
{
    while (links->queued && links->used_slots < SLOTS) {
        struct link *link = links->queued;

        DL_DELETE(links->queued, link);
        link->has_slot = true;
        links->used_slots++;
        begin_call(link);
    }
}

static void wait_for_io(struct links *links, int64_t now_ns)
{
    int64_t wait_ms = SWEEP_MS;

    /* The local link competes for no slot, so it needs no sweep before its time-out. */
    if (*links->path)
        wait_ms = MAX(wait_ms, (links->all->progress_ns + links->all->timeout_ns - now_ns) / MS_NS);
    poll(&(struct pollfd){links->queue.event_fd, POLLIN, 0}, 1, (int)MIN(wait_ms, INT_MAX));
    eventfd_read(links->queue.event_fd, &(eventfd_t){0});
}

bool links_next(struct links *links, int64_t until_ns, struct arena *arena,
                struct link_reply *reply)
{
    while (links->calls && !links->ended) {
        /* Read before the queue, so that I/O which has finished by now never counts as silence. */
        int64_t now_ns = monotonic_ns();

        begin_queued_calls(links);
        struct operation *operation = operation_queue_take(&links->queue);
        if (operation)
            on_io(operation->owner);
        else if (now_ns - links->swept_ns >= SWEEP_MS * MS_NS)
            sweep(links, now_ns);
        else if (now_ns >= until_ns)
            break;
        else if (!links->ended)
            wait_for_io(links, now_ns);
    }
    struct link *link = links->ended;
    if (!link)
        return false;
    DL_DELETE(links->ended, link);
    links->calls--;
    *reply = link->reply;
    reply->index = (size_t)(link - links->all);
    if (!reply->result)
        reply->result = unpack_reply(link, arena, reply);
    buffer_free(&link->bytes);
    return true;
}

int links_call_local(struct links *links, const struct link_request *request, void *message,
                     error_text *error)
{
    struct link_reply reply = {0};

    links_start_call(links, 0, request);
    arena_release(&links->arena);
    links_next(links, INT64_MAX, &links->arena, &reply);
    if (message)
        memcpy(message, &reply.message, sizeof(reply.message));
    return reply.result ? fail(error, reply.result, "%s", reply.error.text) : 0;
}

bool links_have_calls(const struct links *links)
{
    return links->calls;
}

const struct table *links_hosts(const struct links *links)
{
    return &links->hosts;
}

void links_disconnect(struct links *links, size_t index)
{
    disconnect(&links->all[index]);
}

static int load_hosts(struct links *links, const struct rankscope_client_options *options,
                      error_text *error)
{
    int result = host_list_parse(&links->hosts, options->hosts, error);
    size_t count = table_count(&links->hosts);
    struct rlimit limit;

    if (!result)
        result = credentials_load(&links->credentials, options, error);
    if (!result && !getrlimit(RLIMIT_NOFILE, &limit) && count + SPARE_DESCRIPTORS > limit.rlim_cur)
        return fail(error, -EMFILE, "%zu hosts need %zu descriptors; raise `ulimit -n` from %ju",
                    count, count + SPARE_DESCRIPTORS, (uintmax_t)limit.rlim_cur);
    return result;
}

static int add_links(struct links *links, const struct rankscope_client_options *options,
                     error_text *error)
{
    const char *path = options->hosts ? "" : socket_path(options->socket);
    /* A dial would not give the errno of a monitor that does not listen. */
    int result = *path ? socket_check_listening(path, error) : load_hosts(links, options, error);

    if (result)
        return result;
    snprintf(links->path, sizeof(links->path), "%s", path);
    links->all = calloc(table_count(&links->hosts) + 1, sizeof(*links->all));
    if (!links->all)
        return fail_memory(error);
    if (*path)
        links->all[links->count++].links = links;
    TABLE_EACH(listed_host, host, &links->hosts)
        links->all[links->count++] = (struct link){.links = links, .host = host};
    return 0;
}

int links_new(struct links **out, const struct rankscope_client_options *options, error_text *error)
{
    struct links *links = calloc(1, sizeof(*links));

    if (!links)
        return fail_memory(error);
    arena_init(&links->arena, 4 * MAX_RESPONSE_BYTES);
    links->head_bytes = options->hosts ? SP_TLS_HEAD_BYTES : SP_HEAD_BYTES;
    links->timeout_ns = options->timeout_ms < 0 ? INT64_MAX / 2 : options->timeout_ms * MS_NS;
    int result = operation_queue_init(&links->queue) ? fail_errno(error, "cannot make an eventfd")
                                                     : add_links(links, options, error);
    if (result)
        links_free(links);
    else
        *out = links;
    return result;
}

void links_free(struct links *links)
{
    if (!links)
        return;
    for (size_t i = 0; i < links->count; i++) {
        disconnect(&links->all[i]);
        buffer_free(&links->all[i].bytes);
    }
    free(links->all);
    arena_release(&links->arena);
    operation_queue_free(&links->queue);
    tls_unload(&links->credentials.pem);
    table_clear(&links->hosts);
    free(links);
}
