/* A leaky bucket is stored as the time when it will be empty. Each failure makes that later. */
#include "ipc/transport/handshake_limit.h"

#include "proto/util/base.h"

#define FAILURE_NS (100 * MS_NS)
#define CAPACITY_NS (32 * FAILURE_NS)
/* All addresses share another bucket. While it is full, only those that never failed get in. */
#define SHARED_FAILURE_NS (25 * MS_NS)
#define MAX_BUCKETS 4096

struct bucket {
    struct entry entry;
    int64_t empty_ns;
};

void handshake_limit_clear(struct handshake_limit *limit)
{
    table_clear(&limit->buckets);
}

bool handshake_limit_allows(const struct handshake_limit *limit, const char *address)
{
    const struct bucket *bucket = table_find(&limit->buckets, address, strlen(address));

    return !bucket || MAX(bucket->empty_ns, limit->shared_empty_ns) < monotonic_ns() + CAPACITY_NS;
}

void handshake_limit_count_failure(struct handshake_limit *limit, const char *address)
{
    int64_t now_ns = monotonic_ns(), full_ns = now_ns + CAPACITY_NS;

    if (table_count(&limit->buckets) == MAX_BUCKETS)
        table_remove(&limit->buckets, table_oldest(&limit->buckets));
    struct bucket *bucket =
        table_get(&limit->buckets, address, strlen(address), sizeof(*bucket), SIZE_MAX);
    if (bucket)
        bucket->empty_ns = MIN(MAX(bucket->empty_ns, now_ns), full_ns) + FAILURE_NS;
    limit->shared_empty_ns = MIN(MAX(limit->shared_empty_ns, now_ns), full_ns) + SHARED_FAILURE_NS;
}
