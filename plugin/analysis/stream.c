/*
 * Merges a trainer's chunks. A chunk joins the merge when time reaches its earliest start. That can
 * be hours or years before most of its records, so the chunks that are needed last are dropped
 * from memory and read again later.
 */
#include "plugin/analysis/stream.h"

#include "plugin/analysis/import_mapping.h"
#include "plugin/analysis/record_order.h"
#include "proto/util/heap.h"

#include <utlist.h>

#define RESIDENT_BYTES (8 * MIB)
/* A chunk that was read this often stays, so that time is linear even if all chunks interleave. */
#define MAX_LOADS 8
#define MAX_TIES 256

/* A chunk that has joined the merge. */
struct piece {
    struct piece *prev, *next; /* among those that may be dropped */
    size_t place;
    const struct import_mapping *mapping;
    struct slot next_slot; /* slots[position], but stale while the piece is on top */
    size_t position, count;
    unsigned loads;

    struct slot *slots; /* NULL while the chunk is not in memory */
    uint64_t lost;
    struct arena arena;
    struct chunk chunk;
};

enum {
    TIE_KIND,
    TIE_TID
}; /* the first of a tie's identity */

/* What tells a record from the others that start at the same time. */
struct tie {
    uint64_t identity[13];
    int64_t end_ns;
    uint32_t trace;
};

struct stream {
    const struct catalog *catalog;
    const struct catalog_shard *shard;
    const struct chunk_place *places;
    size_t place_count, joined;
    uint32_t *order; /* the places by start time */
    uint64_t *read_bytes;

    struct heap pieces;
    struct piece *droppable;
    size_t droppable_bytes;
    struct piece *top;   /* the one on top, which gave the last record */
    int64_t rival_ns;    /* no other piece, joined or not, has a record that starts earlier */
    struct buffer spare; /* for sorting */

    bool may_repeat;    /* it is in several traces */
    struct buffer ties; /* of struct tie, all of tie_ns */
    int64_t tie_ns;
    struct rankscope_holder holders[MAX_HOLDERS];
    struct rankscope_trainer mapped_trainer;
};

static bool piece_is_before(const void *left, const void *right)
{
    const struct piece *a = left, *b = right;
    int order = slot_order(&a->next_slot, &b->next_slot);

    return order ? order < 0 : a->place < b->place;
}

static int places_in_order(const void *left, const void *right, void *context)
{
    const struct chunk_place *places = context;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;

    return places[a].start_ns != places[b].start_ns ? ORDER(places[a].start_ns, places[b].start_ns)
                                                    : ORDER(a, b);
}

struct stream *stream_new(const struct catalog *catalog, const struct catalog_shard *shard,
                          uint64_t *read_bytes)
{
    size_t count = BUFFER_COUNT(&shard->places, struct chunk_place);
    struct stream *stream = calloc(1, sizeof(*stream));

    if (!stream)
        return NULL;
    stream->catalog = catalog;
    stream->shard = shard;
    stream->places = shard->places.data;
    stream->place_count = count;
    stream->may_repeat = shard->may_repeat;
    stream->read_bytes = read_bytes;
    stream->pieces.is_before = piece_is_before;
    stream->order = calloc(count + 1, sizeof(uint32_t));
    if (!stream->order) {
        free(stream);
        return NULL;
    }
    for (uint32_t i = 0; i < count; i++)
        stream->order[i] = i;
    qsort_r(stream->order, count, sizeof(uint32_t), places_in_order, shard->places.data);
    return stream;
}

static size_t bytes_of(const struct piece *piece)
{
    return piece->arena.total + piece->count * sizeof(struct slot);
}

static void unload(struct stream *stream, struct piece *piece)
{
    if (piece->prev) {
        DL_DELETE(stream->droppable, piece);
        stream->droppable_bytes -= bytes_of(piece);
    }
    arena_release(&piece->arena);
    free(piece->slots);
    piece->slots = NULL;
    piece->prev = NULL;
}

static void discard(struct stream *stream, struct piece *piece)
{
    unload(stream, piece);
    free(piece);
}

void stream_free(struct stream *stream)
{
    if (!stream)
        return;
    for (size_t i = 0; i < BUFFER_COUNT(&stream->pieces.items, void *); i++)
        discard(stream, ((void **)stream->pieces.items.data)[i]);
    buffer_free(&stream->pieces.items);
    buffer_free(&stream->spare);
    buffer_free(&stream->ties);
    free(stream->order);
    free(stream);
}

static void make_room(struct stream *stream)
{
    while (stream->droppable && stream->droppable_bytes > RESIDENT_BYTES) {
        struct piece *piece, *last = stream->droppable;

        DL_FOREACH(stream->droppable, piece)
            if (piece_is_before(last, piece))
                last = piece;
        unload(stream, last);
    }
}

static int note_end(void *end_ns, const struct rankscope_trainer *trainer,
                    const activity_t *activity)
{
    *(int64_t *)end_ns = MAX(*(int64_t *)end_ns, activity->end_ns);
    return 0;
}

/* The records of an unreadable chunk had ended by the time that those of the next one did. */
static int64_t end_of_loss(const struct stream *stream, size_t index)
{
    const struct chunk_place *place = &stream->places[index], *next = place + 1;
    int64_t end_ns;
    struct arena arena;
    struct chunk chunk;

    if (index + 1 == stream->place_count)
        return MAX_TIME_NS;
    end_ns = MAX(place->start_ns, next->start_ns);
    arena_init(&arena, CHUNK_ARENA_BYTES);
    if (next->trace == place->trace && !catalog_load(stream->catalog, next, &chunk, &arena, NULL))
        chunk_each(&chunk, note_end, &end_ns);
    arena_release(&arena);
    return end_ns;
}

/* Returns how many slots it has filled. One of no kind stands for the records that are damaged. */
static size_t fill_slots(struct stream *stream, struct piece *piece, size_t records)
{
    struct record_head loss = {.start_ns = stream->places[piece->place].start_ns};
    size_t count = 0;
    activity_t marker;

    for (size_t i = 0; i < records; i++) {
        struct slot *slot = &piece->slots[count];

        if (!chunk_record_head(&piece->chunk, i, &slot->head) ||
            (slot->head.kind == RANKSCOPE_MARKER &&
             !chunk_record(&piece->chunk, &slot->head, &marker, stream->holders))) {
            piece->lost++;
            continue;
        }
        slot->is_step = slot->head.kind == RANKSCOPE_MARKER && activity_is_step(&marker);
        loss.end_ns = MAX(loss.end_ns, slot->head.end_ns);
        count++;
    }
    if (piece->lost) {
        loss.end_ns = count ? loss.end_ns : end_of_loss(stream, piece->place);
        piece->slots[count++] = (struct slot){loss, false};
    }
    return count;
}

static int load(struct stream *stream, struct piece *piece, error_text *error)
{
    size_t records, count;
    int result;

    arena_init(&piece->arena, CHUNK_ARENA_BYTES);
    result = catalog_load(stream->catalog, &stream->places[piece->place], &piece->chunk,
                          &piece->arena, error);
    if (result && result != -EBADMSG)
        return result;
    if (result)
        piece->chunk.trainer = stream->shard->trainer;
    piece->lost = result != 0;
    records = result ? 0 : chunk_count(&piece->chunk);
    piece->slots = malloc((records + 1) * sizeof(struct slot));
    if (!piece->slots)
        return fail_memory(error);
    count = fill_slots(stream, piece, records);
    if (piece->loads && count != piece->count)
        return fail(error, -ESTALE, "a file changed while it was read; try again");
    piece->count = count;
    if (!slots_sort(piece->slots, count, &stream->spare))
        return fail_memory(error);
    if (++piece->loads < MAX_LOADS) {
        DL_APPEND(stream->droppable, piece);
        stream->droppable_bytes += bytes_of(piece);
    }
    return 0;
}

static int join(struct stream *stream, size_t place, error_text *error)
{
    struct piece *piece = calloc(1, sizeof(*piece));
    int result;

    if (!piece)
        return fail_memory(error);
    if (stream->read_bytes)
        __atomic_fetch_add(stream->read_bytes, stream->places[place].size, __ATOMIC_RELAXED);
    piece->place = place;
    piece->mapping = catalog_trace_of(stream->catalog, &stream->places[place])->mapping;
    make_room(stream);
    result = load(stream, piece, error);
    if (!result && piece->count) {
        piece->next_slot = piece->slots[0];
        if (heap_push(&stream->pieces, piece))
            return 0;
        result = fail_memory(error);
    }
    discard(stream, piece);
    return result;
}

static int64_t find_rival_ns(const struct stream *stream)
{
    struct piece *const *pieces = stream->pieces.items.data;
    int64_t ns = stream->joined < stream->place_count
                     ? stream->places[stream->order[stream->joined]].start_ns
                     : INT64_MAX;

    for (size_t i = 1; i < MIN(BUFFER_COUNT(&stream->pieces.items, void *), 3); i++)
        ns = MIN(ns, pieces[i]->next_slot.head.start_ns);
    return ns;
}

/* Leaves the piece with the next record on top, and in memory. */
static __attribute__((noinline)) int advance(struct stream *stream, error_text *error)
{
    struct piece *top = stream->top;

    if (top && top->position < top->count) {
        top->next_slot = top->slots[top->position];
        heap_sink_top(&stream->pieces);
    } else if (top) {
        heap_pop(&stream->pieces);
        discard(stream, top);
    }
    stream->top = NULL;
    for (;;) {
        size_t place = stream->order[stream->joined];
        int result;

        top = heap_top(&stream->pieces);
        if (stream->joined == stream->place_count ||
            (top && top->next_slot.head.start_ns < stream->places[place].start_ns))
            break;
        stream->joined++;
        result = join(stream, place, error);
        if (result)
            return result;
    }
    stream->top = top;
    stream->rival_ns = find_rival_ns(stream);
    if (!top || top->slots)
        return 0;
    make_room(stream);
    return load(stream, top, error);
}

/* Traces of one trainer may overlap, and a span that one left unfinished may end in the next. */
static bool is_repeat(struct stream *stream, const activity_t *record, uint32_t trace)
{
    const struct tie tie = {
        {record->kind, record->tid, record->of, record->pid, record->device_id, record->stream_id,
         record->task_id, record->core_id, record->block_id, record->id, record->seq,
         record->correlation_id, record->lost},
        record->end_ns,
        trace,
    };
    const struct tie *ties = stream->ties.data;

    if (stream->tie_ns != record->start_ns)
        stream->ties.size = 0;
    stream->tie_ns = record->start_ns;
    for (size_t i = 0; i < BUFFER_COUNT(&stream->ties, struct tie); i++)
        if (ties[i].trace != trace && (ties[i].end_ns == tie.end_ns || record->unfinished) &&
            !memcmp(ties[i].identity, tie.identity, sizeof(tie.identity)))
            return true;
    if (BUFFER_COUNT(&stream->ties, struct tie) < MAX_TIES)
        buffer_append(&stream->ties, &tie, sizeof(tie));
    return false;
}

static bool is_first_span(const struct record_head *head, const activity_t *sum)
{
    return head->kind == sum->of && !head->unfinished && head->end_ns <= sum->end_ns;
}

static bool holds_first_span(const struct piece *piece, const activity_t *sum)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    activity_t span;

    for (size_t at = piece->position; at < piece->count; at++) {
        const struct record_head *head = &piece->slots[at].head;

        if (head->start_ns != sum->start_ns)
            break;
        if (!is_first_span(head, sum) || !chunk_record(&piece->chunk, head, &span, holders))
            continue;
        if (span.tid == sum->tid)
            return true;
    }
    return false;
}

/*
 * Returns 1 if a trace with full detail has the spans that this Sum stands for. It has all of them
 * or none, and the first starts when the Sum does.
 */
static int has_detail(struct stream *stream, const activity_t *sum, uint32_t trace,
                      error_text *error)
{
    /* The span of a Sum of one may have been given already. */
    BUFFER_EACH(const struct tie, tie, &stream->ties)
        if (tie->trace != trace && tie->identity[TIE_KIND] == sum->of &&
            tie->identity[TIE_TID] == sum->tid && tie->end_ns == sum->end_ns)
            return 1;
    BUFFER_EACH(struct piece *const, each, &stream->pieces.items) {
        struct piece *piece = *each;
        int result;

        if (stream->places[piece->place].trace == trace)
            continue;
        if (piece->next_slot.head.start_ns != sum->start_ns)
            continue;
        result = piece->slots ? 0 : load(stream, piece, error);
        if (result)
            return result;
        if (holds_first_span(piece, sum))
            return 1;
    }
    return 0;
}

/* Returns 1 if the record on top is to be left out, as another trace has it. */
static int is_elsewhere(struct stream *stream, const activity_t *record, error_text *error)
{
    uint32_t trace = stream->places[stream->top->place].trace;

    if (is_repeat(stream, record, trace))
        return 1;
    return record->kind == RANKSCOPE_SUM ? has_detail(stream, record, trace, error) : 0;
}

int stream_next(struct stream *stream, struct stream_record *record, error_text *error)
{
    const struct import_mapping *mapping;
    const struct record_head *head;
    struct piece *top;
    int is_left_out;

    do {
        top = stream->top;
        if (!top || top->position == top->count ||
            top->slots[top->position].head.start_ns >= stream->rival_ns) {
            int result = advance(stream, error);

            top = stream->top;
            if (result || !top)
                return result;
        }
        mapping = top->mapping;
        record->trainer = mapping ? &stream->mapped_trainer : &top->chunk.trainer;
        head = &top->slots[top->position++].head;
        if (!head->kind || !chunk_record(&top->chunk, head, &record->activity, stream->holders)) {
            record->activity =
                activity_gap("file", head->kind ? 1 : top->lost, head->start_ns, head->end_ns);
            record->activity.unix_time = true;
        }
        is_left_out =
            mapping && !import_mapping_apply(mapping, &stream->mapped_trainer, &record->activity);
        if (!is_left_out && stream->may_repeat)
            is_left_out = is_elsewhere(stream, &record->activity, error);
    } while (is_left_out > 0);
    return is_left_out < 0 ? is_left_out : 1;
}
