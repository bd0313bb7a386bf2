/*
 * Rate-limits failed TLS handshakes for each address (a leaky bucket). A handshake costs
 * milliseconds of CPU before the peer has shown a certificate.
 */
#pragma once

#include "proto/util/table.h"

#include <stdbool.h>

/* All zeros is a fresh one. */
struct handshake_limit {
    struct table buckets; /* by address */
    int64_t shared_empty_ns;
};

void handshake_limit_clear(struct handshake_limit *limit);
bool handshake_limit_allows(const struct handshake_limit *limit, const char *address);
void handshake_limit_count_failure(struct handshake_limit *limit, const char *address);
