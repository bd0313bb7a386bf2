/*
 * The protocol client, for one thread. A link is a connection to one monitor, with one call at a
 * time. There is either one link to the local monitor, or a TLS link to each host of a list.
 */
#pragma once

#include "control.pb-c.h"
#include "proto/util/base.h"
#include "proto/util/buffer.h"

#include <rankscope/client.h>

struct links;

struct link_request {
    Rankscope__V1__Request__CallCase call;
    void *message; /* that member of Request's oneof */
    Rankscope__V1__Response__ResultCase expected;
    bool skips_queue; /* ignore the limit on concurrent calls; for calls with a short reply */
    int64_t extra_ns; /* added to the time-out */
};

/* Further arguments are designated initializers. */
#define LINK_REQUEST(call_name, body, result_name, ...)                                            \
    (&(struct link_request){.call = RANKSCOPE__V1__REQUEST__CALL_##call_name,                      \
                            .message = (body),                                                     \
                            .expected = RANKSCOPE__V1__RESPONSE__RESULT_##result_name,             \
                            __VA_ARGS__})

struct link_reply {
    size_t index;    /* of the link */
    void *message;   /* the expected member of Response's oneof, or NULL */
    int result;      /* 0 or a negative errno */
    bool is_refusal; /* the monitor answered with an error, and the link is still good */
    error_text error;
};

/*
 * Checks that the local monitor listens, or reads `hosts` and the certificates. Each link connects
 * at its first call.
 */
int links_new(struct links **links, const struct rankscope_client_options *options,
              error_text *error);
void links_free(struct links *links);

/*
 * Calls the local monitor and waits. Unless `message` is NULL, `*message` gets the reply, which is
 * valid until the next call.
 */
int links_call_local(struct links *links, const struct link_request *request, void *message,
                     error_text *error);

/* A struct listed_host for each link, in the order of their indexes. */
const struct table *links_hosts(const struct links *links);
/* Starts a call on an idle link. links_next() reports its end, whether it fails or not. */
void links_start_call(struct links *links, size_t index, const struct link_request *request);
bool links_have_calls(const struct links *links);
/* Waits for a call to end, and unpacks its reply in `arena`. False if none has by `until_ns`. */
bool links_next(struct links *links, int64_t until_ns, struct arena *arena,
                struct link_reply *reply);
/* Closes an idle link's connection. */
void links_disconnect(struct links *links, size_t index);
