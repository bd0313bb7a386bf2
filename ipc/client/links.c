/* The REQ end of nng's protocol on its TLS streams, whose errors a REQ socket would hide. */
#include "ipc/client/links.h"

#include "ipc/client/credentials.h"
#include "ipc/transport/sp.h"
#include "proto/util/text.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <utlist.h>

#define TURNS 128
/* A host that is silent for so long gives up its turn, and goes on waiting. */
#define DIAL_TURN_NS (250 * MS_NS)
#define REPLY_TURN_NS SECOND_NS
#define SWEEP_MS 25
#define MAX_REDIALS 16
#define MAX_DIAGNOSES 16
#define SPARE_DESCRIPTORS 64
#define REQUEST_ID "\x80\0\0\1"

struct links {
    struct table hosts;
    struct credentials credentials;
    struct operation_queue queue;
    struct link *all, *queued, *failed;
    size_t count, pending, turns, diagnoses;
    int64_t timeout_ns, swept_ns;
};

static char out_of_memory[] = "out of memory";

static void end_turn(struct link *link)
{
    link->links->turns -= link->has_turn;
    link->has_turn = false;
}

static void hang_up(struct link *link)
{
    if (link->stream)
        nng_stream_close(link->stream);
    (link->phase == LINK_DIALING ? operation_free_with_stream : operation_free)(&link->operation);
    if (link->stream)
        nng_stream_free(link->stream);
    if (link->dialer)
        nng_stream_dialer_free(link->dialer);
    link->stream = NULL;
    link->dialer = NULL;
    buffer_free(&link->bytes);
    end_turn(link);
}

void link_fail(struct link *link, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    if (vasprintf(&link->trouble, format, arguments) < 0)
        link->trouble = out_of_memory;
    va_end(arguments);
    hang_up(link);
    if (link->phase != LINK_IDLE)
        DL_APPEND(link->links->failed, link);
    link->phase = LINK_IDLE;
}

static void fail_with(struct link *link, int code)
{
    struct links *links = link->links;
    bool trusted = true;

    if (link->phase == LINK_DIALING) {
        link_fail(link, "%s",
                  code == NNG_ECONNREFUSED
                      ? "connection refused; does its monitor run with --listen?"
                  : code == NNG_EADDRINVAL ? "no such host"
                                           : nng_strerror(code));
    } else if (link->is_secure) {
        link_fail(link, "the connection was lost");
    } else if (links->diagnoses++ < MAX_DIAGNOSES) {
        link_fail(link, "%s",
                  credentials_diagnose(&links->credentials, link->host, links->timeout_ns));
    } else {
        nng_stream_get_bool(link->stream, NNG_OPT_TLS_VERIFIED, &trusted);
        link_fail(link, "%s; ask for one of these hosts to learn why",
                  trusted ? "the TLS handshake failed" : "its certificate is not accepted");
    }
}

static void transfer(struct link *link)
{
    const nng_iov rest = {(char *)link->bytes.data + link->done, link->bytes.size - link->done};

    nng_aio_set_iov(link->operation.aio, 1, &rest);
    (link->phase == LINK_SENDING ? nng_stream_send : nng_stream_recv)(link->stream,
                                                                      link->operation.aio);
}

static void begin(struct link *link)
{
    const struct credentials *credentials = &link->links->credentials;
    char url[TLS_URL_BYTES];
    int result;

    link->since_ns = monotonic_ns();
    link->phase = link->stream ? LINK_SENDING : LINK_DIALING;
    if (link->stream) {
        transfer(link);
        return;
    }
    tls_url(url, link->host, credentials->port);
    result = tls_dialer_new(&link->dialer, url, &credentials->pem,
                            credentials_name_of(credentials, link->host));
    if (!result)
        result = operation_init(&link->operation, &link->links->queue, link);
    link->operation.busy = !result;
    if (result)
        fail_with(link, result);
    else
        nng_stream_dialer_dial(link->dialer, link->operation.aio);
}

static size_t greeting_bytes(const struct link *link)
{
    return link->is_greeted ? 0 : SP_GREETING_BYTES;
}

void link_call(struct link *link, Rankscope__V1__Request__CallCase call, void *message,
               bool at_once, int64_t extra_ns)
{
    Rankscope__V1__Request request = RANKSCOPE__V1__REQUEST__INIT;
    uint8_t *at;
    size_t size;

    request.call_case = call;
    request.poll = message; /* the members of the oneof share one pointer */
    size = SP_HOP_BYTES + rankscope__v1__request__get_packed_size(&request);
    link->links->pending++;
    link->phase = LINK_QUEUED;
    link->done = 0;
    link->patience_ns = link->links->timeout_ns + extra_ns;
    at = buffer_grow(&link->bytes, greeting_bytes(link) + SP_TLS_HEAD_BYTES + size);
    if (!at) {
        link_fail(link, "%s", out_of_memory);
        return;
    }
    at = mempcpy(at, SP_REQ_GREETING, greeting_bytes(link));
    sp_put_length(at, size);
    rankscope__v1__request__pack(&request,
                                 mempcpy(at + SP_TLS_HEAD_BYTES, REQUEST_ID, SP_HOP_BYTES));
    if (at_once)
        begin(link);
    else
        DL_APPEND(link->links->queued, link);
}

/* The head comes first, and then as many bytes as it says. Returns whether the reply is whole. */
static bool receive_more(struct link *link)
{
    size_t head = greeting_bytes(link) + SP_TLS_HEAD_BYTES;
    uint64_t length = head;

    if (link->bytes.size > head && link->done == link->bytes.size)
        return true;
    if (link->done == head) {
        length = sp_get_length((uint8_t *)link->bytes.data + greeting_bytes(link));
        if (memcmp(link->bytes.data, SP_REP_GREETING, greeting_bytes(link)) != 0 ||
            length < SP_HOP_BYTES || length > MAX_RESPONSE_BYTES) {
            link_fail(link, "what listens there is not a rankscope monitor");
            return false;
        }
    }
    if (link->done == link->bytes.size && !buffer_grow(&link->bytes, length))
        link_fail(link, "%s", out_of_memory);
    else
        transfer(link);
    return false;
}

/*
 * nng 1.5.2 may call a dial done while it is still under way. A host that is down would then seem
 * to have answered, and keep its turn.
 */
static void on_dialed(struct link *link)
{
    nng_stream *stream = nng_aio_get_output(link->operation.aio, 0);
    nng_sockaddr address;

    if (nng_stream_get_addr(stream, NNG_OPT_REMADDR, &address) && link->redials++ < MAX_REDIALS) {
        nng_stream_free(stream);
        link->operation.busy = true;
        nng_stream_dialer_dial(link->dialer, link->operation.aio);
        return;
    }
    link->stream = stream;
    begin(link);
}

static bool on_io(struct link *link)
{
    int result = nng_aio_result(link->operation.aio);

    link->operation.busy = false;
    if (result) {
        fail_with(link, result);
        return false;
    }
    if (link->phase == LINK_DIALING) {
        on_dialed(link);
        return false;
    }
    link->since_ns = monotonic_ns();
    link->is_secure = true;
    link->done += nng_aio_count(link->operation.aio);
    if (link->phase == LINK_SENDING && link->done < link->bytes.size) {
        transfer(link);
        return false;
    }
    if (link->phase == LINK_SENDING) {
        link->phase = LINK_RECEIVING;
        link->done = link->bytes.size = 0;
    }
    return receive_more(link);
}

static const Rankscope__V1__Response *take_reply(struct link *link, struct arena *arena)
{
    size_t head = greeting_bytes(link) + SP_TLS_HEAD_BYTES + SP_HOP_BYTES;
    const Rankscope__V1__Response *reply =
        arena_unpack(arena, &rankscope__v1__response__descriptor, (char *)link->bytes.data + head,
                     link->bytes.size - head);

    link->is_greeted = true;
    link->phase = LINK_IDLE;
    buffer_free(&link->bytes);
    end_turn(link);
    if (!reply)
        link_fail(link, "its answer is damaged or too large");
    return reply;
}

/* Time-outs are ours, as nng cannot end a TLS operation that waits for the other direction. */
static void sweep(struct links *links, int64_t now_ns)
{
    links->swept_ns = now_ns;
    for (struct link *link = links->all; link < links->all + links->count; link++) {
        int64_t silent_ns = now_ns - link->since_ns;

        if (link->phase <= LINK_QUEUED)
            continue;
        if (silent_ns > link->patience_ns)
            link_fail(link, "no answer in %s; %s", text_of_duration(link->patience_ns).text,
                      link->phase == LINK_DIALING ? "the host is down, or cut off"
                      : link->is_secure           ? "its monitor has stopped, or is cut off"
                                                  : "its monitor is stopped, or too busy");
        else if (link->phase == LINK_DIALING
                     ? silent_ns > DIAL_TURN_NS
                     : link->is_secure && !link->done && silent_ns > REPLY_TURN_NS)
            end_turn(link);
    }
}

static void give_turns(struct links *links)
{
    while (links->queued && links->turns < TURNS) {
        struct link *link = links->queued;

        DL_DELETE(links->queued, link);
        link->has_turn = true;
        links->turns++;
        begin(link);
    }
}

struct link *links_next(struct links *links, int64_t until_ns, struct arena *arena,
                        const Rankscope__V1__Response **reply)
{
    *reply = NULL;
    while (links->pending) {
        /* Taken first: only what had not come by then counts as silence. */
        int64_t now_ns = monotonic_ns();
        struct link *link = links->failed;
        struct operation *operation;
        eventfd_t ignored;

        if (link) {
            DL_DELETE(links->failed, link);
            links->pending--;
            return link;
        }
        give_turns(links);
        operation = operation_queue_take(&links->queue);
        if (operation && on_io(operation->owner)) {
            *reply = take_reply(operation->owner, arena);
            links->pending--;
            return operation->owner;
        }
        if (operation || links->failed)
            continue;
        if (now_ns - links->swept_ns >= SWEEP_MS * MS_NS) {
            sweep(links, now_ns);
            continue;
        }
        if (now_ns >= until_ns)
            break;
        poll(&(struct pollfd){links->queue.event_fd, POLLIN, 0}, 1, SWEEP_MS);
        eventfd_read(links->queue.event_fd, &ignored);
    }
    return NULL;
}

size_t links_pending(const struct links *links)
{
    return links->pending;
}

size_t links_count(const struct links *links)
{
    return links->count;
}

struct link *links_at(struct links *links, size_t index)
{
    return &links->all[index];
}

static int make_links(struct links *links, error_text *error)
{
    size_t count = table_count(&links->hosts);
    struct rlimit limit;

    if (!getrlimit(RLIMIT_NOFILE, &limit) && count + SPARE_DESCRIPTORS > limit.rlim_cur)
        return fail(error, -EMFILE, "%zu hosts need %zu descriptors; raise `ulimit -n` from %ju",
                    count, count + SPARE_DESCRIPTORS, (uintmax_t)limit.rlim_cur);
    links->all = calloc(count + 1, sizeof(*links->all));
    if (!links->all)
        return fail_memory(error);
    TABLE_EACH(listed_host, host, &links->hosts) {
        links->all[links->count] = (struct link){
            .label = table_key(host), .index = links->count, .links = links, .host = host};
        links->count++;
    }
    return 0;
}

int links_new(struct links **out, const struct rankscope_client_options *options, error_text *error)
{
    struct links *links = calloc(1, sizeof(*links));
    int result;

    if (!links)
        return fail_memory(error);
    links->timeout_ns = options->timeout_ms < 0 ? INT64_MAX / 2 : options->timeout_ms * MS_NS;
    result = operation_queue_init(&links->queue) ? fail_errno(error, "cannot make an eventfd") : 0;
    if (!result)
        result = host_list_parse(&links->hosts, options->hosts, error);
    if (!result)
        result = credentials_load(&links->credentials, options, error);
    if (!result)
        result = make_links(links, error);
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
        hang_up(&links->all[i]);
        if (links->all[i].trouble != out_of_memory)
            free(links->all[i].trouble);
    }
    free(links->all);
    operation_queue_free(&links->queue);
    tls_unload(&links->credentials.pem);
    table_clear(&links->hosts);
    free(links);
}
