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
struct origins {
    struct table debts;
    int64_t all_until_ns;
};

struct origin origin_of(nng_stream *stream);
bool origins_admit(const struct origins *origins, const struct origin *origin);
/* For a connection that ended before it had greeted. */
void origins_charge(struct origins *origins, const struct origin *origin);
