/*
 * Where remote peers come from. A handshake costs milliseconds of CPU before anyone has shown a
 * certificate, so each address may fail only so many a second.
 */
#pragma once

#include "proto/util/table.h"

#include <arpa/inet.h>
#include <nng/nng.h>

struct origin {
    char text[INET6_ADDRSTRLEN];
};

/* All zeros is a fresh one. Free it with table_clear(&origins->debts). */
struct handshake_limit {
    struct table debts;
    int64_t all_until_ns;
};

struct origin origin_of(nng_stream *stream);
bool handshake_limit_admit(const struct handshake_limit *handshake_limit,
                           const struct origin *origin);
/* For a connection that ended before it had greeted. */
void handshake_limit_count_failure(struct handshake_limit *handshake_limit,
                                   const struct origin *origin);
