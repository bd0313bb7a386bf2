/*
 * TLS connections to many monitors, on one thread. Each has one call at a time, and only some are
 * in a handshake or receive a reply at once, which bounds the memory and the work in hand.
 */
#pragma once

#include "control.pb-c.h"
#include "ipc/transport/operation.h"
#include "ipc/transport/tls.h"
#include "proto/util/buffer.h"

#include <rankscope/client.h>

struct links;

struct link {
    const char *label; /* as in the host list */
    size_t index;
    char *trouble; /* NULL until it has failed, which is for good; it does not name the host */

    /* The rest is private. */
    struct link *prev, *next; /* in the queue for a turn, or of those that failed */
    struct links *links;
    const struct listed_host *host;
    nng_stream_dialer *dialer;
    nng_stream *stream;
    struct operation operation;
    enum {
        LINK_IDLE,
        LINK_QUEUED,
        LINK_DIALING,
        LINK_SENDING,
        LINK_RECEIVING
    } phase;
    bool is_secure, is_greeted, has_turn;
    struct buffer bytes; /* the request, and then the reply */
    size_t done, redials;
    int64_t since_ns, patience_ns;
};

/* Reads the host list and the certificates, and connects to nobody yet. */
int links_new(struct links **links, const struct rankscope_client_options *options,
              error_text *error);
void links_free(struct links *links);
size_t links_count(const struct links *links);
struct link *links_at(struct links *links, size_t index);

/*
 * Begins a call on a link that has no trouble and no call. With `at_once` it waits for no turn,
 * which suits a short reply. The monitor may take `extra_ns` more than the time-out.
 */
void link_call(struct link *link, Rankscope__V1__Request__CallCase call, void *message,
               bool at_once, int64_t extra_ns);
/* How many calls links_next() has yet to give. */
size_t links_pending(const struct links *links);
/*
 * A link whose call has ended: with its reply in the arena, or with NULL and its `trouble`. Returns
 * NULL at `until_ns`, or if no call is pending.
 */
struct link *links_next(struct links *links, int64_t until_ns, struct arena *arena,
                        const Rankscope__V1__Response **reply);
/* Gives up on a link that has no call. */
void link_fail(struct link *link, const char *format, ...) PRINTF_LIKE(2, 3);
