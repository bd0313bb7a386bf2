/* Reads one trainer's records into chunks. */
#include "plugin/service/part.h"

#include "plugin/service/private.h"

static void want(struct part *part, int change)
{
    /* A Sum is either wholly in the log of full detail or not at all, so sums end with a window. */
    collector_flush_sums(part->service->collector, part->trainer);
    trainer_want_detail(part->trainer, part->in_full * change);
    kernel_want_stacks(part->service->kernel, part->trainer, part->with_stacks * change);
    service_want_samples(part->service, part->trainer, part->with_samples * change);
    devices_want(part->service, part->trainer, part->device, change);
}

struct part *part_new(struct service *service, struct trainer *trainer, int64_t from_ns, bool past,
                      const struct kernel_demand *demand, bool with_samples,
                      enum live_source device)
{
    bool in_full = demand->full_detail;
    struct part *part = calloc(1, sizeof(*part));
    struct store_log *detail = part && in_full ? trainer_open_detail(trainer) : NULL;
    int64_t followed_ns = collector_coverage(service->collector, trainer)->followed_ns;
    int64_t now_ns = monotonic_ns();

    if (!part || (in_full && !detail)) {
        free(part);
        return NULL;
    }
    *part = (struct part){.service = service,
                          .with_samples = with_samples,
                          .device = device,
                          .with_stacks = demand->stacks,
                          .trainer = trainer,
                          .from_ns = from_ns,
                          .to_ns = NOT_YET,
                          .in_full = in_full};
    for (int i = 0; i < CLASS_COUNT; i++)
        if (followed_ns && kernel_on_since_ns(service->kernel, i))
            part->since_ns[i] = MAX(followed_ns, kernel_on_since_ns(service->kernel, i));
    trainer_ref(trainer);
    want(part, 1);
    if (in_full)
        store_cursor_open(&part->detail, detail, now_ns);
    if (past)
        store_cursor_open_past(&part->records, trainer->log, from_ns);
    else
        store_cursor_open(&part->records, trainer->log, now_ns);
    return part;
}

void part_free(struct part *part)
{
    struct trainer *trainer = part->trainer;

    if (!part->is_closed)
        want(part, -1);
    if (part->in_full)
        trainer_close_detail(trainer);
    store_log_free(part->unfinished.log);
    trainer_unref(trainer);
    free(part);
}

static void keep(struct part *part, const activity_t *span, int64_t at_ns)
{
    if (!part->unfinished.log || !store_append(part->unfinished.log, span, at_ns, false))
        part->records.gap = activity_gap("store", part->records.gap.lost + 1,
                                         at_ns - (span->end_ns - span->start_ns), at_ns);
}

static void keep_unfinished(void *part, const activity_t *span)
{
    keep(part, span, span->unix_time ? monotonic_ns() : span->end_ns);
}

struct closing {
    struct part *part;
    int64_t clock_offset_ns;
};

/* Most of those that still wait for their names came after the window. */
static void keep_waiting(void *context, const activity_t *task)
{
    const struct closing *closing = context;

    if (task->start_ns - closing->clock_offset_ns < closing->part->to_ns)
        keep(closing->part, task, MIN(task->end_ns - closing->clock_offset_ns, monotonic_ns()));
}

void part_close(struct part *part)
{
    struct store_log *log = store_log_new(&part->service->registry->scratch, part->trainer->tenant);

    if (log)
        store_cursor_open(&part->unfinished, log, MIN(part->from_ns, monotonic_ns()));

    collector_each_waiting(
        part->service->collector, part->trainer, keep_waiting,
        &(struct closing){part, registry_clock_offset_ns(part->trainer->registry)});
    collector_each_open(part->service->collector, part->trainer, keep_unfinished, part);
    want(part, -1);
    part->is_closed = true;
    store_cursor_close(&part->records);
    if (part->in_full)
        store_cursor_close(&part->detail);
}

uint64_t part_backlog(const struct part *part)
{
    return store_cursor_backlog(&part->records) + store_cursor_backlog(&part->detail) +
           store_cursor_backlog(&part->unfinished);
}

bool part_is_spent(const struct part *part)
{
    return part->is_closed && part->has_chunk && !part_backlog(part);
}

/* A span that only touches the window, as the step before it does, is outside. */
static bool is_in_window(const struct part *part, const struct stored *record)
{
    int64_t start_ns = record->at_ns - (record->activity.end_ns - record->activity.start_ns);
    /* A device source may learn of the window's losses only in the flush that follows its end. */
    bool may_be_late = part->to_ns && record->activity.kind == RANKSCOPE_GAP &&
                       !strcmp(record->activity.source ?: "", "device");

    return (record->at_ns > part->from_ns || start_ns >= part->from_ns) &&
           (start_ns < part->to_ns || may_be_late);
}

static int finish_chunk(struct part *part, const struct selection *selection,
                        int64_t clock_offset_ns, struct chunk_builder *builder, struct buffer *page)
{
    struct rankscope_trainer trainer = trainer_describe(part->trainer);
    int64_t *since_ns[CLASS_COUNT] = {&trainer.scheduler_since_ns, &trainer.memory_since_ns};

    for (int i = 0; i < CLASS_COUNT; i++)
        if (part->since_ns[i] && part->from_ns != NOT_YET && selection_wants_all_of(selection, i))
            *since_ns[i] = MAX(part->since_ns[i], part->from_ns) + clock_offset_ns;
    part->has_chunk = true;
    return chunk_builder_finish(builder, &trainer, clock_offset_ns, page);
}

int part_read(struct part *part, struct selection *selection, int64_t clock_offset_ns,
              struct chunk_builder *builder, size_t *budget, struct buffer *page,
              struct page_totals *totals)
{
    struct stored record;

    /* It may have been renamed since it was chosen. */
    if (!selection_has_trainer(selection, part->trainer)) {
        part->to_ns = 0;
        part->has_chunk = true;
    }
    while (*budget && !chunk_builder_is_full(builder)) {
        /* The longer queue first, so that neither waits until it is evicted. */
        bool detail_first =
            store_cursor_backlog(&part->detail) > store_cursor_backlog(&part->records);

        if (!store_cursor_next(detail_first ? &part->detail : &part->records, &record) &&
            !store_cursor_next(&part->unfinished, &record))
            break;
        --*budget;
        if ((record.has_detail && part->in_full) || !is_in_window(part, &record) ||
            !selection_has_record(selection, &record.activity))
            continue;
        if (record.activity.kind == RANKSCOPE_SAMPLE)
            part->has_sample = true;
        else if (!part->with_stacks)
            record.activity.user_stack = record.activity.kernel_stack = NULL;
        selection_redact(selection, &record);
        activity_to_unix_time(&record.activity, clock_offset_ns);
        if (chunk_builder_add(builder, &record.activity))
            return -ENOMEM;
        totals->records += record.activity.kind != RANKSCOPE_GAP;
        totals->lost += record.activity.lost;
    }
    /* A trainer with no records still gets a chunk, which says that it was there. */
    if (chunk_builder_count(builder) ||
        (part->is_closed && !part->has_chunk && !part_backlog(part)))
        return finish_chunk(part, selection, clock_offset_ns, builder, page);
    return 0;
}
