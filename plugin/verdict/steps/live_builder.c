/* Lets the builder take a span before its end is known, and go on for a job's whole life. */
#include "plugin/verdict/steps/live_builder.h"

#include "plugin/analysis/stream_span.h"
#include "plugin/verdict/steps/rank_steps_builder.h"

/* Beyond so many threads, those that no row names and that have been quiet so long are dropped. */
#define MAX_IDLE_THREADS 1024
#define IDLE_NS (60 * SECOND_NS)
/* The sites that no row has are dropped when all have doubled, and grown by so many more. */
#define SPARE_SITES 64

static bool is_late(const struct rank_steps_builder *builder, const activity_t *record)
{
    return record->start_ns < builder->horizon_ns;
}

static bool is_host_marker(const activity_t *record)
{
    return record->kind == RANKSCOPE_MARKER && record->source_kind == RANKSCOPE_HOST;
}

static bool is_profiler(const activity_t *record)
{
    return is_host_marker(record) && !strcmp(record->domain, DOMAIN_PROFILER);
}

static bool is_host_operation(const struct rank_steps_builder *builder, const activity_t *record)
{
    return record->kind == RANKSCOPE_COMMUNICATION && record->tid &&
           record->pid == builder->rank->trainer.pid;
}

static int add_step(struct rank_steps_builder *builder, const struct rankscope_trainer *trainer,
                    const activity_t *marker)
{
    struct ledger *ledger = &builder->ledger;
    bool starts_with_tail = builder->in_tail && ledger->step.start_ns == marker->start_ns;

    if (!starts_with_tail || !is_late(builder, marker)) {
        /* A late record has begun a tail here, which must not pass for this step seen before. */
        if (starts_with_tail)
            ledger->step.number = marker->id + 1;
        return rank_steps_builder_add(builder, trainer, marker);
    }
    builder->rank->last_ns = MAX(builder->rank->last_ns, marker->end_ns);
    builder->rank->has_open_step = marker->unfinished;
    ledger->step.number = marker->id;
    if (marker->unfinished)
        return 0;
    ledger->step.end_ns = MAX(marker->end_ns, ledger->now_ns);
    builder->in_tail = false;
    builder->steps = HOST_STEPS;
    return 0;
}

/* It was added whole when it was first seen open, so only its end is new. */
static int continue_operation(struct rank_steps_builder *builder,
                              const struct rankscope_trainer *trainer, const activity_t *record,
                              int64_t end_ns)
{
    segments_move_end(builder, record, end_ns);
    communicators_update_operation(builder->rank, record);
    return rank_steps_builder_add_time(builder, trainer, record);
}

/* A range counts in the step in which it began, and that step has its row already. */
static int add_enclosing_range(struct rank_steps_builder *builder,
                               const struct rankscope_trainer *trainer, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;
    struct contributor *range = rank_steps_get_range(rank, record->domain, record->name);

    if (range)
        range->last_ns = MAX(range->last_ns, record->end_ns);
    if (!record->unfinished && !strcmp(record->domain, DOMAIN_CHECKPOINT))
        rank->saved_ns = MAX(rank->saved_ns, record->end_ns);
    return rank_steps_builder_add_time(builder, trainer, record);
}

int live_builder_add(struct rank_steps_builder *builder, const struct rankscope_trainer *trainer,
                     const activity_t *record)
{
    const struct ledger *ledger = &builder->ledger;
    struct rank_steps *rank = builder->rank;

    if (activity_is_step(record)) {
        builder->has_unfinished_step = record->unfinished;
        return add_step(builder, trainer, record);
    }
    if (!is_late(builder, record))
        return rank_steps_builder_add(builder, trainer, record);
    if (is_host_operation(builder, record))
        return continue_operation(builder, trainer, record, record->end_ns);
    if (is_host_marker(record) && record->tid == rank->tid && !is_profiler(record) &&
        record->start_ns < (ledger->in_step ? ledger->step.start_ns : ledger->step.end_ns))
        return add_enclosing_range(builder, trainer, record);
    int64_t began_ns = rank->began_ns;
    int result = rank_steps_builder_add(builder, trainer, record);
    rank->began_ns = MAX(rank->began_ns, began_ns);
    return result;
}

int live_builder_add_open(struct rank_steps_builder *builder,
                          const struct rankscope_trainer *trainer, const activity_t *span,
                          int64_t horizon_ns)
{
    struct rank_steps *rank = builder->rank;
    activity_t part = *span;

    /* The ledger skips what it has divided, so a span that ends at the horizon counts only once. */
    part.end_ns = MIN(span->end_ns, horizon_ns);
    part.run_delay_ns -= MIN(part.run_delay_ns, (uint64_t)(span->end_ns - part.end_ns));
    part.lead_ns = 0;
    if (activity_is_step(&part))
        return add_step(builder, trainer, &part);
    if (is_profiler(&part) ||
        (activity_is_stream_span(span) && stream_span_is(span, STREAM_UNWATCHED)))
        return rank_steps_builder_add(builder, trainer, &part);
    if (is_host_operation(builder, &part)) {
        if (is_late(builder, &part))
            return continue_operation(builder, trainer, &part, MAX_TIME_NS);
        int result = rank_steps_builder_add(builder, trainer, &part);
        segments_move_end(builder, &part, MAX_TIME_NS);
        return result;
    }
    if (!part.tid)
        return 0;
    if (is_host_marker(&part) && part.tid == rank->tid && strcmp(part.domain, DOMAIN_GC) != 0) {
        rank->began_ns = MAX(rank->began_ns, part.start_ns);
        communicators_add_range(&builder->calls, &part);
    }
    return rank_steps_builder_add_time(builder, trainer, &part);
}

int live_builder_reach(struct rank_steps_builder *builder, int64_t horizon_ns)
{
    struct rank_steps *rank = builder->rank;
    int64_t ns = MIN(horizon_ns, rank->exit.kind ? rank->exit.end_ns : rank->last_ns);

    segments_reach(builder, ns);
    device_reach(builder, ns);
    ledger_finish_step(&builder->ledger, ns);
    if (builder->ledger.in_step)
        ledger_advance(&builder->ledger, ns);
    builder->horizon_ns = MAX(builder->horizon_ns, MIN(horizon_ns, rank->last_ns + 1));
    /* A step that is still open comes again. After a normal exit, it was no step. */
    if (builder->steps != DEVICE_STEPS && !builder->has_unfinished_step)
        rank->has_open_step = false;
    return builder->is_out_of_memory ? -ENOMEM : 0;
}

struct rank_steps_builder *live_builder_copy(const struct rank_steps_builder *builder,
                                             const struct rankscope_trainer *trainer)
{
    struct rank_steps_builder *copy = malloc(sizeof(*copy));

    if (!copy)
        return NULL;
    *copy = *builder;
    memset(copy->recent, 0, sizeof(copy->recent));
    copy->channels = copy->open_operations = copy->stream.pending = (struct buffer){0};
    bool ok = ledger_copy(&copy->ledger, &builder->ledger, copy);
    ok &= buffer_append(&copy->stream.pending, builder->stream.pending.data,
                        builder->stream.pending.size);
    copy->rank = rank_steps_copy(builder->rank, trainer);
    if (ok && copy->rank && segments_copy(copy, builder) &&
        communicators_copy_usual(copy->rank, builder->rank))
        return copy;
    rank_steps_builder_free(copy);
    return NULL;
}

struct rank_steps *live_builder_steps(const struct rank_steps_builder *builder)
{
    return builder->rank;
}

static size_t text_bytes(const char *text)
{
    return text ? strlen(text) : 0;
}

size_t live_builder_bytes(const struct rank_steps_builder *builder)
{
    const struct rank_steps *rank = builder->rank;
    size_t bytes = sizeof(*builder) + sizeof(*rank) + rank->steps.size + rank->contributions.size +
                   rank->segments.size + rank->facts.size + builder->stream.pending.size +
                   builder->ledger.other_spans.size +
                   table_count(&rank->ranges) * sizeof(struct contributor);

    TABLE_EACH(contributor, thread, &rank->threads)
        bytes += sizeof(*thread) + text_bytes(thread->native_stack) +
                 text_bytes(thread->python_stack) + text_bytes(thread->python_name);
    TABLE_EACH(contributor, site, &rank->sites)
        bytes += sizeof(*site) + site->entry.hh.keylen + text_bytes(site->wait_name);
    TABLE_EACH(communicator, communicator, &rank->communicators)
        bytes += communicator_bytes(communicator);
    return bytes;
}

/* Moves `count` items down to `*kept`, and returns where they now begin. */
static uint32_t move_down(struct buffer *items, size_t size, size_t first, size_t count,
                          size_t *kept)
{
    if (count && first != *kept)
        memmove((char *)items->data + *kept * size, (char *)items->data + first * size,
                count * size);
    *kept += count;
    return (uint32_t)(*kept - count);
}

static void move_row_down(struct rank_steps *rank, struct step_row *row, size_t *contributions,
                          size_t *segments)
{
    row->first_contribution =
        move_down(&rank->contributions, sizeof(struct contribution), row->first_contribution,
                  row->contribution_count, contributions);
    row->first_segment = move_down(&rank->segments, sizeof(struct segment), row->first_segment,
                                   row->segment_count, segments);
}

static void cut_to(struct buffer *buffer, size_t size)
{
    void *data = size && size < buffer->capacity / 4 ? realloc(buffer->data, size) : NULL;

    buffer->size = size;
    if (data)
        *buffer = (struct buffer){data, size, size};
}

static bool add_id(struct table *ids, uint32_t id)
{
    return table_get(ids, &id, sizeof(id), sizeof(struct entry), SIZE_MAX);
}

/* A process's main thread stays while any of its threads does: it says whose the process is. */
static void drop_idle_threads(struct rank_steps_builder *builder)
{
    struct rank_steps *rank = builder->rank;
    struct table needed = {0};
    bool ok = add_id(&needed, rank->tid) && add_id(&needed, rank->trainer.pid);

    BUFFER_EACH(const struct contribution, item, &rank->contributions)
        ok = ok && add_id(&needed, item->contributor->tid) &&
             add_id(&needed, item->contributor->pid);
    TABLE_EACH(contributor, thread, &rank->threads)
        if (MAX(MAX(thread->back_ns, thread->sampled_ns), thread->last_ns) >
            builder->horizon_ns - IDLE_NS)
            ok = ok && add_id(&needed, thread->tid) && add_id(&needed, thread->pid);
    TABLE_EACH(contributor, thread, &rank->threads) {
        if (!ok || table_find(&needed, &thread->tid, sizeof(thread->tid)))
            continue;
        contributor_free_stacks(thread);
        table_remove(&rank->threads, thread);
    }
    memset(builder->recent, 0, sizeof(builder->recent));
    table_clear(&needed);
}

static void drop_unused_sites(struct rank_steps_builder *builder)
{
    struct rank_steps *rank = builder->rank;

    TABLE_EACH(contributor, site, &rank->sites)
        site->steps_seen = 0;
    BUFFER_EACH(const struct contribution, item, &rank->contributions)
        item->contributor->steps_seen += contribution_is_sample(item->type);
    TABLE_EACH(contributor, site, &rank->sites) {
        if (site->steps_seen)
            continue;
        contributor_free_stacks(site);
        table_remove(&rank->sites, site);
    }
    builder->needed_sites = table_count(&rank->sites);
}

void live_builder_thin(struct rank_steps_builder *builder,
                       bool (*keeps)(const void *context, const struct step_row *row, size_t index),
                       const void *context)
{
    struct rank_steps *rank = builder->rank;
    size_t rows = 0, contributions = 0, segments = 0;
    size_t ended_count = rank_steps_count(rank) - stream_pending_rows(builder);
    bool has_dropped = false;

    for (size_t i = 0; i < rank_steps_count(rank); i++) {
        struct step_row row = *rank_steps_at(rank, i);

        row.follows_dropped |= has_dropped;
        has_dropped = i < ended_count && !keeps(context, &row, i);
        if (has_dropped)
            continue;
        move_row_down(rank, &row, &contributions, &segments);
        *rank_steps_at(rank, rows++) = row;
    }
    /* The tail is filled anew before it is read, and the step in hand has no row yet. */
    rank->tail = (struct step_row){0};
    builder->first_contribution = move_down(
        &rank->contributions, sizeof(struct contribution), builder->first_contribution,
        BUFFER_COUNT(&rank->contributions, struct contribution) - builder->first_contribution,
        &contributions);
    for (size_t i = builder->first_contribution; i < contributions; i++) {
        const struct contribution *item = (const struct contribution *)rank->contributions.data + i;

        item->contributor->contributions[item->type] = (uint32_t)i;
    }
    cut_to(&rank->steps, rows * sizeof(struct step_row));
    cut_to(&rank->contributions, contributions * sizeof(struct contribution));
    cut_to(&rank->segments, segments * sizeof(struct segment));
    if (table_count(&rank->threads) > MAX_IDLE_THREADS)
        drop_idle_threads(builder);
    if (table_count(&rank->sites) > 2 * builder->needed_sites + SPARE_SITES)
        drop_unused_sites(builder);
}
