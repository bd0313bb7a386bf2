/* Logs of blocks, fair eviction, and cursors that count what they missed. */
#include "plugin/core/block.h"

#include "proto/record/rank_runs.h"
#include "proto/util/buffer.h"

#include <stdlib.h>
#include <utlist.h>

#define MAX_EVICTED_RANGES 32
/* About how much larger a record is in a trace file, which repeats unchanged fields. */
#define FILE_EXTRA_BYTES 18

/* A time range of evicted records, so that a trace of the past can count those that it lacks. */
struct range {
    uint64_t count;
    int64_t min_at_ns, max_at_ns;
};

/* One tenant's logs. */
struct store_share {
    struct entry entry;
    size_t block_count;
    struct store_log *logs;
    struct buffer ranks; /* room to read the largest Group that was appended */
};

struct store_log {
    struct store_log *prev, *next;
    struct store *store;
    struct store_share *share;
    struct block *oldest, *newest;
    size_t block_count;
    uint64_t first, end;               /* the numbers of the records that it holds */
    uint64_t first_weight, end_weight; /* total weight before `first` and before `end` */
    struct block_writer writer;
    struct range evicted[MAX_EVICTED_RANGES];
    size_t evicted_count;
};

struct store_log *store_log_new(struct store *store, tenant_id tenant)
{
    struct store_log *log = calloc(1, sizeof(*log));
    struct store_share *share =
        log ? table_get(&store->shares, &tenant, sizeof(tenant), sizeof(*share), SIZE_MAX) : NULL;

    if (!share) {
        free(log);
        return NULL;
    }
    log->store = store;
    log->share = share;
    DL_APPEND(share->logs, log);
    return log;
}

/* A record's weight is how many records count as lost if it is evicted: 1, or a Gap's count. */
static uint64_t weight_of(const activity_t *activity)
{
    return activity->kind == RANKSCOPE_GAP ? activity->lost : 1;
}

static void extend_range(struct range *range, const struct range *more)
{
    range->min_at_ns = range->count ? MIN(range->min_at_ns, more->min_at_ns) : more->min_at_ns;
    range->max_at_ns = MAX(range->max_at_ns, more->max_at_ns);
    range->count += more->count;
}

/* Joins the two adjacent ranges that are shortest for their age, so recent ones stay precise. */
static void join_ranges(struct store_log *log)
{
    int64_t latest_ns = log->evicted[MAX_EVICTED_RANGES - 1].max_at_ns;
    double best_ratio = 0;
    size_t best = 0;

    for (size_t i = 0; i + 1 < MAX_EVICTED_RANGES; i++) {
        int64_t end_ns = log->evicted[i + 1].max_at_ns;
        double ratio =
            (double)(latest_ns - end_ns) / (double)MAX(end_ns - log->evicted[i].min_at_ns, 1);

        if (ratio > best_ratio) {
            best_ratio = ratio;
            best = i;
        }
    }
    extend_range(&log->evicted[best], &log->evicted[best + 1]);
    log->evicted_count--;
    memmove(&log->evicted[best + 1], &log->evicted[best + 2],
            (log->evicted_count - best - 1) * sizeof(struct range));
}

static struct block *evict_oldest(struct store_log *log)
{
    struct block *block = log->oldest;

    if (log->evicted_count == MAX_EVICTED_RANGES)
        join_ranges(log);
    if (block->count)
        log->evicted[log->evicted_count++] =
            (struct range){block->weight, block->min_at_ns, block->max_at_ns};
    log->first += block->count;
    log->first_weight += block->weight;
    log->oldest = block->next;
    if (!log->oldest)
        log->newest = NULL;
    log->block_count--;
    log->share->block_count--;
    log->store->used_bytes -= sizeof(*block);
    return block;
}

void store_log_free(struct store_log *log)
{
    if (!log)
        return;
    while (log->oldest)
        free(evict_oldest(log));
    DL_DELETE(log->share->logs, log);
    if (!log->share->logs) {
        buffer_free(&log->share->ranks);
        table_remove(&log->store->shares, log->share);
    }
    free(log);
}

static bool should_evict_before(const struct store_log *log, const struct store_log *other)
{
    if (log->block_count != other->block_count)
        return log->block_count > other->block_count;
    return log->oldest->max_at_ns < other->oldest->max_at_ns;
}

static struct block *get_block(struct store *store)
{
    const struct store_share *largest = table_oldest(&store->shares);
    struct store_log *log, *fullest = NULL;

    if (store->used_bytes + sizeof(struct block) <= store->limit_bytes)
        return malloc(sizeof(struct block));
    TABLE_EACH(store_share, share, &store->shares)
        if (share->block_count > largest->block_count)
            largest = share;
    DL_FOREACH(largest->logs, log)
        if (log->oldest && (!fullest || should_evict_before(log, fullest)))
            fullest = log;
    return fullest ? evict_oldest(fullest) : NULL;
}

static bool add_block(struct store_log *log)
{
    struct block *block = get_block(log->store);

    if (!block)
        return false;
    memset(block, 0, offsetof(struct block, bytes));
    block->first = log->end;
    *(log->newest ? &log->newest->next : &log->oldest) = block;
    log->newest = block;
    log->block_count++;
    log->share->block_count++;
    log->store->used_bytes += sizeof(*block);
    return true;
}

static bool reserve_ranks(struct buffer *ranks, size_t count)
{
    size_t size = count * sizeof(uint32_t);

    return size <= ranks->size || buffer_grow(ranks, size - ranks->size);
}

bool store_append(struct store_log *log, const activity_t *activity, int64_t at_ns, bool has_detail)
{
    if (!reserve_ranks(&log->share->ranks, activity->rank_count))
        return false;
    if (!log->newest || !block_append(log->newest, &log->writer, activity, at_ns, has_detail)) {
        bool has_empty_block = log->newest && !log->newest->count;

        if (!has_empty_block && !add_block(log))
            return false;
        if (!block_append(log->newest, &log->writer, activity, at_ns, has_detail))
            return false;
    }
    log->end++;
    log->end_weight += weight_of(activity);
    log->newest->weight += weight_of(activity);
    return true;
}

void store_cursor_open(struct store_cursor *cursor, struct store_log *log, int64_t now_ns)
{
    *cursor = (struct store_cursor){.log = log,
                                    .next = log->end,
                                    .next_weight = log->end_weight,
                                    .end = UINT64_MAX,
                                    .read_until_ns = now_ns};
}

void store_cursor_open_past(struct store_cursor *cursor, struct store_log *log, int64_t from_ns)
{
    const struct block *block = log->oldest;
    struct range missed = {0};

    store_cursor_open(cursor, log, from_ns);
    for (cursor->next_weight = log->first_weight; block && block->max_at_ns < from_ns;
         block = block->next)
        cursor->next_weight += block->weight;
    if (block)
        cursor->next = block->first;
    for (size_t i = 0; i < log->evicted_count; i++)
        if (log->evicted[i].max_at_ns >= from_ns)
            extend_range(&missed, &log->evicted[i]);
    cursor->gap = activity_gap("store", missed.count, missed.min_at_ns, missed.max_at_ns);
}

void store_cursor_close(struct store_cursor *cursor)
{
    if (cursor->end != UINT64_MAX)
        return;
    cursor->end = cursor->log->end;
    cursor->end_weight = cursor->log->end_weight;
}

uint64_t store_cursor_backlog(const struct store_cursor *cursor)
{
    return cursor->log ? MIN(cursor->end, cursor->log->end) - cursor->next + !!cursor->gap.lost : 0;
}

uint64_t store_cursor_backlog_bytes(const struct store_cursor *cursor)
{
    const struct store_log *log = cursor->log;
    uint64_t held = log->end - log->first;

    return held ? MIN(store_cursor_backlog(cursor), held) *
                      (log->block_count * BLOCK_BYTES / held + FILE_EXTRA_BYTES)
                : 0;
}

/* Moves on to the record `next`, and adds the skipped records to the cursor's pending Gap. */
static void skip_to(struct store_cursor *cursor, uint64_t next, uint64_t weight, int64_t until_ns)
{
    const activity_t *gap = &cursor->gap;
    /* A trainer may claim any loss, and so make the weight wrap around. */
    uint64_t lost = MAX(gap->lost + weight - cursor->next_weight, next - cursor->next);

    cursor->gap = activity_gap("store", lost, gap->lost ? gap->start_ns : cursor->read_until_ns,
                               MAX(gap->lost ? gap->end_ns : cursor->read_until_ns, until_ns));
    cursor->next = next;
    cursor->next_weight = weight;
}

void store_cursor_shorten(struct store_cursor *cursor, uint64_t bytes)
{
    const struct store_log *log = cursor->log;
    uint64_t end = MIN(cursor->end, log->end), weight = log->first_weight;

    for (const struct block *block = log->oldest;
         block && block->first + block->count < end && store_cursor_backlog_bytes(cursor) > bytes;
         block = block->next) {
        weight += block->weight;
        if (block->first + block->count > cursor->next)
            skip_to(cursor, block->first + block->count, weight, block->max_at_ns);
    }
}

/* The cursor's block may have been evicted and reused, so `block_first` is checked first. */
static void seek(struct store_cursor *cursor, struct stored *scratch)
{
    struct block *block =
        cursor->block && cursor->block_first >= cursor->log->first ? cursor->block : NULL;

    if (block && cursor->next < block->first + block->count)
        return;
    if (!block)
        block = cursor->log->oldest;
    while (cursor->next >= block->first + block->count)
        block = block->next;
    cursor->block = block;
    cursor->block_first = block->first;
    cursor->place = (struct block_place){0};
    for (uint64_t skipped = block->first; skipped < cursor->next; skipped++)
        block_read(block, &cursor->place, scratch);
}

bool store_cursor_next(struct store_cursor *cursor, struct stored *out)
{
    const struct store_log *log = cursor->log;

    if (!store_cursor_backlog(cursor))
        return false;
    if (!cursor->gap.lost && cursor->next < log->first)
        skip_to(cursor, MIN(log->first, cursor->end),
                log->first < cursor->end ? log->first_weight : cursor->end_weight,
                log->evicted[log->evicted_count - 1].max_at_ns);
    if (cursor->gap.lost) {
        out->activity = cursor->gap;
        out->at_ns = cursor->gap.end_ns;
        out->has_detail = false;
        cursor->gap.lost = 0;
        return true;
    }
    seek(cursor, out);
    block_read(cursor->block, &cursor->place, out);
    if (out->activity.rank_count) {
        out->activity.ranks = log->share->ranks.data;
        rank_runs_decode(out->rank_runs, out->rank_runs_size, log->share->ranks.data,
                         out->activity.rank_count);
    }
    cursor->next++;
    cursor->next_weight += weight_of(&out->activity);
    cursor->read_until_ns = MAX(cursor->read_until_ns, out->at_ns);
    return true;
}
