/*
 * The flight recorder: logs of packed records that share a limit in bytes. When it is reached, the
 * fullest log of the tenant that has most loses its oldest block. So a busy trainer cannot evict a
 * quiet one, nor a tenant with many trainers another tenant.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/table.h"
#include "proto/util/tenant.h"

struct store {
    size_t limit_bytes, used_bytes;
    struct table shares; /* by tenant */
};

/* A record, and what the store keeps beside it. */
struct stored {
    activity_t activity;
    /* Its end on the monotonic clock; for a replayed record, which keeps its times, its arrival. */
    int64_t at_ns;
    /* The spans of this Sum are also in the trainer's detail log. */
    bool has_detail;
    struct rankscope_holder holders[MAX_HOLDERS];
};

struct store_log *store_log_new(struct store *store, tenant_id tenant);
void store_log_free(struct store_log *log);
/* Returns whether there was room: not if the record exceeds a block, or memory ran out. */
bool store_append(struct store_log *log, const activity_t *activity, int64_t at_ns,
                  bool has_detail);

/* Between two records of a block, with what the next is coded against. All zeros is the start. */
struct block_place {
    size_t offset;
    uint64_t at_ns, end_delta_ns;            /* the latter is end_ns minus at_ns */
    uint64_t values[sizeof(activity_t) / 4]; /* by a field's offset; for a text, where it is */
};

/* It stays valid as long as its log does, whatever is evicted. */
struct store_cursor {
    struct store_log *log;
    uint64_t next, end; /* numbers of records in the log; `end` is UINT64_MAX until it is closed */
    uint64_t next_weight, end_weight; /* of the log's records before those two */
    struct block *block;
    uint64_t block_first;
    struct block_place place;
    int64_t read_until_ns;
    activity_t gap; /* to be returned first, if it has a count */
};

/* Starts at the records that are still to come. */
void store_cursor_open(struct store_cursor *cursor, struct store_log *log, int64_t now_ns);
/* Starts no later than the first record that ends at `from_ns` or after. */
void store_cursor_open_past(struct store_cursor *cursor, struct store_log *log, int64_t from_ns);
/* It will return no record that is appended from now on. A zeroed one is closed already. */
void store_cursor_close(struct store_cursor *cursor);
uint64_t store_cursor_backlog(const struct store_cursor *cursor);
/* Roughly what those records would take in a trace file. */
uint64_t store_cursor_backlog_bytes(const struct store_cursor *cursor);
/* Skips to the newest `bytes` of those, or to its last block. What is skipped comes as a Gap. */
void store_cursor_shorten(struct store_cursor *cursor, uint64_t bytes);
/*
 * Returns whether there was a record. Those that were evicted unread come as one Gap, which
 * includes the counts of the Gaps among them. Text is valid until the store's next append.
 */
bool store_cursor_next(struct store_cursor *cursor, struct stored *out);
