/*
 * The flight recorder: logs of packed records that share a limit in bytes. At the limit, the tenant
 * with the most blocks loses the oldest block of its fullest log. So a busy trainer cannot evict a
 * quiet trainer's records, nor a tenant with many trainers another tenant's.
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
    /* The record's end on the monotonic clock. For a replayed record, the time it arrived. */
    int64_t at_ns;
    /* The spans of this Sum are also in the trainer's detail log. */
    bool has_detail;
    uint16_t rank_runs_size;
    const uint8_t *rank_runs; /* of a Group: its ranks as they are in the block */
    struct rankscope_holder holders[MAX_HOLDERS];
};

struct store_log *store_log_new(struct store *store, tenant_id tenant);
void store_log_free(struct store_log *log);
/* Returns whether there was room: not if the record exceeds a block, or memory ran out. */
bool store_append(struct store_log *log, const activity_t *activity, int64_t at_ns,
                  bool has_detail);

/* A position in a block, with the values that the next record is relative to. Starts as zeros. */
struct block_place {
    size_t offset;
    uint64_t at_ns, end_delta_ns;            /* the latter is end_ns minus at_ns */
    uint64_t values[sizeof(activity_t) / 4]; /* by a field's offset; for a text, where it is */
};

/* A reader's position in a log. It stays valid as long as the log does, whatever is evicted. */
struct store_cursor {
    struct store_log *log;
    uint64_t next, end; /* numbers of records in the log; `end` is UINT64_MAX until it is closed */
    /* Total weights of the records before `next` and before `end`; see weight_of() in store.c. */
    uint64_t next_weight, end_weight;
    struct block *block;
    uint64_t block_first;
    struct block_place place;
    int64_t read_until_ns;
    activity_t gap; /* returned before the next record, if `gap.lost` is not 0 */
};

/* Starts at the records that are still to come. */
void store_cursor_open(struct store_cursor *cursor, struct store_log *log, int64_t now_ns);
/* Starts no later than the first record that ends at `from_ns` or after. */
void store_cursor_open_past(struct store_cursor *cursor, struct store_log *log, int64_t from_ns);
/* The cursor will return no record appended from now on. A zeroed cursor is already closed. */
void store_cursor_close(struct store_cursor *cursor);
uint64_t store_cursor_backlog(const struct store_cursor *cursor);
/* Roughly what the cursor's unread records would take in a trace file. */
uint64_t store_cursor_backlog_bytes(const struct store_cursor *cursor);
/* Skips old blocks until about `bytes`, or one block, is unread. A Gap counts what is skipped. */
void store_cursor_shorten(struct store_cursor *cursor, uint64_t bytes);
/*
 * Returns whether there was a record. Those that were evicted unread come as one Gap, which
 * includes the counts of the Gaps among them. Text is valid until the store's next append, and a
 * Group's ranks only until its next append or read.
 */
bool store_cursor_next(struct store_cursor *cursor, struct stored *out);
