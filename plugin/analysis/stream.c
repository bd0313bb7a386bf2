/*
 * A k-way merge of a trainer's chunks. A chunk enters the heap when time reaches its earliest
 * start. That can be hours or years before most of its records, so the chunks that are needed last
 * are evicted and read again later.
 */
#include "plugin/analysis/stream.h"

#include "plugin/analysis/import_mapping.h"
#include "plugin/analysis/record_order.h"
#include "proto/util/heap.h"

#include <utlist.h>

#define RESIDENT_BYTES (8 * MIB)
/* A chunk loaded this often is not evicted, so reading takes linear time even if all interleave. */
#define MAX_LOADS 8
#define MAX_SEEN_RECORDS 256

/* A position in one chunk of the merge. */
struct cursor {
    struct cursor *prev, *next; /* in the stream's `evictable` list */
    size_t place;
    const struct import_mapping *mapping;
    struct record_key next_key; /* keys[position], but stale while the cursor is on top */
    size_t position, count;
    unsigned loads;

    struct record_key *keys; /* NULL while the chunk is not in memory */
    uint64_t lost;
    struct arena arena;
    struct chunk chunk;
};

/* Indexes into a seen_record's identity. */
#define IDENTITY_KIND 0
#define IDENTITY_TID 1

/* What tells a record from the others that start at the same time. */
struct seen_record {
    uint64_t identity[13];
    int64_t end_ns;
    uint32_t trace;
};

struct stream {
    const struct catalog *catalog;
    const struct catalog_shard *shard;
    const struct chunk_place *places;
    size_t place_count, opened;
    uint64_t *read_bytes;

    struct heap cursors;
    struct cursor *evictable;
    size_t evictable_bytes;
    struct cursor *top;      /* the top of the heap, which gave the last record */
    int64_t others_start_ns; /* no other chunk, open or not, has a record that starts earlier */
    struct buffer spare;     /* for sorting */

    struct buffer seen_records; /* of struct seen_record, which all start at seen_start_ns */
    int64_t seen_start_ns;
    struct rankscope_holder holders[MAX_HOLDERS];
    struct rankscope_trainer mapped_trainer;
    uint32_t order[]; /* the places by start time, and one spare */
};

static bool cursor_is_before(const void *left, const void *right)
{
    const struct cursor *a = left, *b = right;
    int order = record_key_order(&a->next_key, &b->next_key);

    return order ? order < 0 : a->place < b->place;
}

static int places_in_order(const void *left, const void *right, void *context)
{
    const struct chunk_place *places = context;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;

    return ORDER_BY(ORDER(places[a].start_ns, places[b].start_ns), ORDER(a, b));
}

struct stream *stream_new(const struct catalog *catalog, const struct catalog_shard *shard,
                          uint64_t *read_bytes)
{
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);
    struct stream *stream = calloc(1, sizeof(*stream) + (count + 1) * sizeof(uint32_t));

    if (!stream)
        return NULL;
    stream->catalog = catalog;
    stream->shard = shard;
    stream->places = shard->places.data;
    stream->place_count = count;
    stream->read_bytes = read_bytes;
    stream->cursors.is_before = cursor_is_before;
    for (uint32_t i = 0; i < count; i++)
        stream->order[i] = i;
    qsort_r(stream->order, count, sizeof(uint32_t), places_in_order, shard->places.data);
    return stream;
}

static size_t bytes_of(const struct cursor *cursor)
{
    return cursor->arena.total + cursor->count * sizeof(struct record_key);
}

static void cursor_unload(struct stream *stream, struct cursor *cursor)
{
    if (cursor->prev) {
        DL_DELETE(stream->evictable, cursor);
        stream->evictable_bytes -= bytes_of(cursor);
    }
    arena_release(&cursor->arena);
    free(cursor->keys);
    cursor->keys = NULL;
    cursor->prev = NULL;
}

static void cursor_free(struct stream *stream, struct cursor *cursor)
{
    cursor_unload(stream, cursor);
    free(cursor);
}

void stream_free(struct stream *stream)
{
    if (!stream)
        return;
    BUFFER_EACH(struct cursor *, cursor, &stream->cursors.items)
        cursor_free(stream, *cursor);
    buffer_free(&stream->cursors.items);
    buffer_free(&stream->spare);
    buffer_free(&stream->seen_records);
    free(stream);
}

static void evict(struct stream *stream)
{
    while (stream->evictable && stream->evictable_bytes > RESIDENT_BYTES) {
        struct cursor *cursor, *last = stream->evictable;

        DL_FOREACH(stream->evictable, cursor)
            if (cursor_is_before(last, cursor))
                last = cursor;
        cursor_unload(stream, last);
    }
}

static int raise_to_end(void *end_ns, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    *(int64_t *)end_ns = MAX(*(int64_t *)end_ns, activity->end_ns);
    return 0;
}

/* The records of an unreadable chunk ended no later than the last record of the next chunk. */
static int64_t end_of_loss(const struct stream *stream, size_t index)
{
    const struct chunk_place *place = &stream->places[index], *next = place + 1;
    struct arena arena;
    struct chunk chunk;

    if (index + 1 == stream->place_count)
        return MAX_TIME_NS;
    int64_t end_ns = MAX(place->start_ns, next->start_ns);
    arena_init(&arena, CHUNK_ARENA_BYTES);
    if (next->trace == place->trace && !catalog_load(stream->catalog, next, &chunk, &arena, NULL))
        chunk_each(&chunk, raise_to_end, &end_ns);
    arena_release(&arena);
    return end_ns;
}

/* Returns how many keys it has filled. A key of kind 0 stands for the damaged records. */
static size_t fill_keys(struct stream *stream, struct cursor *cursor, size_t records)
{
    struct record_head loss = {.start_ns = stream->places[cursor->place].start_ns};
    size_t count = 0;
    activity_t marker;

    for (size_t i = 0; i < records; i++) {
        struct record_key *key = &cursor->keys[count];
        bool is_readable = chunk_record_head(&cursor->chunk, i, &key->head);
        bool is_marker = is_readable && key->head.kind == RANKSCOPE_MARKER;

        if (is_marker)
            is_readable = chunk_record(&cursor->chunk, &key->head, &marker, stream->holders);
        if (!is_readable) {
            cursor->lost++;
            continue;
        }
        key->is_step = is_marker && activity_is_step(&marker);
        loss.end_ns = MAX(loss.end_ns, key->head.end_ns);
        count++;
    }
    if (cursor->lost) {
        loss.end_ns = count ? loss.end_ns : end_of_loss(stream, cursor->place);
        cursor->keys[count++] = (struct record_key){loss, false};
    }
    return count;
}

static int cursor_load(struct stream *stream, struct cursor *cursor, error_text *error)
{
    arena_init(&cursor->arena, CHUNK_ARENA_BYTES);
    int result = catalog_load(stream->catalog, &stream->places[cursor->place], &cursor->chunk,
                              &cursor->arena, error);
    if (result && result != -EBADMSG)
        return result;
    if (result)
        cursor->chunk.trainer = stream->shard->trainer;
    cursor->lost = result != 0;
    size_t records = result ? 0 : chunk_count(&cursor->chunk);
    cursor->keys = malloc((records + 1) * sizeof(struct record_key));
    if (!cursor->keys)
        return fail_memory(error);
    size_t count = fill_keys(stream, cursor, records);
    if (cursor->loads && count != cursor->count)
        return fail(error, -ESTALE, "a file changed while it was read; try again");
    cursor->count = count;
    if (!record_keys_sort(cursor->keys, count, &stream->spare))
        return fail_memory(error);
    if (++cursor->loads < MAX_LOADS) {
        DL_APPEND(stream->evictable, cursor);
        stream->evictable_bytes += bytes_of(cursor);
    }
    return 0;
}

static int open_chunk(struct stream *stream, size_t place, error_text *error)
{
    struct cursor *cursor = calloc(1, sizeof(*cursor));

    if (!cursor)
        return fail_memory(error);
    if (stream->read_bytes)
        __atomic_fetch_add(stream->read_bytes, stream->places[place].size, __ATOMIC_RELAXED);
    cursor->place = place;
    cursor->mapping = catalog_trace_of(stream->catalog, &stream->places[place])->mapping;
    evict(stream);
    int result = cursor_load(stream, cursor, error);
    if (!result && cursor->count) {
        cursor->next_key = cursor->keys[0];
        if (heap_push(&stream->cursors, cursor))
            return 0;
        result = fail_memory(error);
    }
    cursor_free(stream, cursor);
    return result;
}

static int64_t find_others_start_ns(const struct stream *stream)
{
    struct cursor *const *cursors = stream->cursors.items.data;
    int64_t ns = stream->opened < stream->place_count
                     ? stream->places[stream->order[stream->opened]].start_ns
                     : INT64_MAX;

    for (size_t i = 1; i < MIN(BUFFER_COUNT(&stream->cursors.items, void *), 3); i++)
        ns = MIN(ns, cursors[i]->next_key.head.start_ns);
    return ns;
}

/* Leaves the cursor with the next record on top, and its chunk in memory. */
static __attribute__((noinline)) int advance(struct stream *stream, error_text *error)
{
    struct cursor *top = stream->top;

    if (top && top->position < top->count) {
        top->next_key = top->keys[top->position];
        heap_sift_down(&stream->cursors);
    } else if (top) {
        heap_pop(&stream->cursors);
        cursor_free(stream, top);
    }
    stream->top = NULL;
    for (;;) {
        size_t place = stream->order[stream->opened];

        top = heap_top(&stream->cursors);
        if (stream->opened == stream->place_count)
            break;
        if (top && top->next_key.head.start_ns < stream->places[place].start_ns)
            break;
        stream->opened++;
        int result = open_chunk(stream, place, error);
        if (result)
            return result;
    }
    stream->top = top;
    stream->others_start_ns = find_others_start_ns(stream);
    if (!top || top->keys)
        return 0;
    evict(stream);
    return cursor_load(stream, top, error);
}

/* Traces of one trainer may overlap, and a span that one left unfinished may end in the next. */
static bool is_repeat(struct stream *stream, const activity_t *record, uint32_t trace)
{
    const struct seen_record seen = {
        {record->kind, record->tid, record->of, record->pid, record->device_id, record->stream_id,
         record->task_id, record->core_id, record->block_id, record->id, record->seq,
         record->correlation_id, record->lost},
        record->end_ns,
        trace,
    };

    if (stream->seen_start_ns != record->start_ns)
        stream->seen_records.size = 0;
    stream->seen_start_ns = record->start_ns;
    BUFFER_EACH(const struct seen_record, other, &stream->seen_records) {
        bool ends_agree = other->end_ns == seen.end_ns || record->unfinished;

        if (other->trace != trace && ends_agree &&
            !memcmp(other->identity, seen.identity, sizeof(seen.identity)))
            return true;
    }
    if (BUFFER_COUNT(&stream->seen_records, struct seen_record) < MAX_SEEN_RECORDS)
        buffer_append(&stream->seen_records, &seen, sizeof(seen));
    return false;
}

static bool holds_first_span(const struct cursor *cursor, const activity_t *sum)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    activity_t span;

    for (size_t at = cursor->position; at < cursor->count; at++) {
        const struct record_head *head = &cursor->keys[at].head;

        if (head->start_ns != sum->start_ns)
            break;
        if (head->kind != sum->of || head->unfinished || head->end_ns > sum->end_ns)
            continue;
        if (chunk_record(&cursor->chunk, head, &span, holders) && span.tid == sum->tid)
            return true;
    }
    return false;
}

/*
 * Returns 1 if another trace, taken with full detail, has the spans that this Sum stands for. Such
 * a trace has all of the spans or none, so it is enough to find the first, at the Sum's start.
 */
static int has_detail(struct stream *stream, const activity_t *sum, uint32_t trace,
                      error_text *error)
{
    /* If the Sum stands for a single span, that span may have been returned already. */
    BUFFER_EACH(const struct seen_record, seen, &stream->seen_records)
        if (seen->trace != trace && seen->identity[IDENTITY_KIND] == sum->of &&
            seen->identity[IDENTITY_TID] == sum->tid && seen->end_ns == sum->end_ns)
            return 1;
    BUFFER_EACH(struct cursor *const, each, &stream->cursors.items) {
        struct cursor *cursor = *each;

        if (stream->places[cursor->place].trace == trace)
            continue;
        if (cursor->next_key.head.start_ns != sum->start_ns)
            continue;
        int result = cursor->keys ? 0 : cursor_load(stream, cursor, error);
        if (result)
            return result;
        if (holds_first_span(cursor, sum))
            return 1;
    }
    return 0;
}

/* Returns 1 if the record on top is to be left out, as another trace has it. */
static int is_in_other_trace(struct stream *stream, const activity_t *record, error_text *error)
{
    uint32_t trace = stream->places[stream->top->place].trace;

    if (is_repeat(stream, record, trace))
        return 1;
    return record->kind == RANKSCOPE_SUM ? has_detail(stream, record, trace, error) : 0;
}

int stream_next(struct stream *stream, struct stream_record *record, error_text *error)
{
    int is_left_out;

    do {
        struct cursor *top = stream->top;

        if (!top || top->position == top->count ||
            top->keys[top->position].head.start_ns >= stream->others_start_ns) {
            int result = advance(stream, error);

            top = stream->top;
            if (result || !top)
                return result;
        }
        const struct import_mapping *mapping = top->mapping;
        record->trainer = mapping ? &stream->mapped_trainer : &top->chunk.trainer;
        const struct record_head *head = &top->keys[top->position++].head;
        if (!head->kind || !chunk_record(&top->chunk, head, &record->activity, stream->holders)) {
            record->activity =
                activity_gap("file", head->kind ? 1 : top->lost, head->start_ns, head->end_ns);
            record->activity.unix_time = true;
        }
        is_left_out =
            mapping && !import_mapping_apply(mapping, &stream->mapped_trainer, &record->activity);
        if (!is_left_out && stream->shard->may_repeat)
            is_left_out = is_in_other_trace(stream, &record->activity, error);
    } while (is_left_out > 0);
    return is_left_out < 0 ? is_left_out : 1;
}
