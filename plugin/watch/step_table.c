/* Queues each trainer's records, and decides when they have settled and can become rows. */
#include "plugin/analysis/stream_span.h"
#include "plugin/core/events.h"
#include "plugin/verdict/steps/codec.h"
#include "plugin/watch/step_table_private.h"

/* By then, the spans that reach a little past an instant have come. A device's take longer. */
#define SETTLE_NS (100 * MS_NS)
#define DEVICE_SETTLE_NS SECOND_NS
#define DEVICE_MEMORY_NS (60 * SECOND_NS)
/* Records wait for the end of their step, unless they are so many or have waited so long. */
#define MAX_WAITING_RECORDS 4096
#define MAX_WAIT_NS (30 * SECOND_NS)
/* So many new records of all trainers do not wait for the next check. */
#define RECORDS_PER_CHECK 16384
/* So many of one trainer wait neither for a reader nor for their step's end. */
#define BURST_RECORDS 65536
/* A device's task cannot be added in parts, so a round stops before one that is not this old. */
#define MAX_HOLD_NS (30 * SECOND_NS)
/* A reader has so long to take a mark, before a round replaces it. */
#define MARK_NS (500 * MS_NS)
/* A turn of the loop builds so many records more than have come since its last. */
#define RECORDS_PER_TURN 4096
/* Of one trainer it builds at most so many, in less time than a flood takes to fill its ring. */
#define TRAINER_RECORDS_PER_TURN 8192
/* A token bucket for each trainer, so that a flood leaves the loop time for the rings. */
#define MAX_RECORDS_PER_SECOND 400000
#define MAX_CREDIT_RECORDS 100000
/* A stack says where a rank stands, and is forgotten at a step that ends so much later. */
#define STACK_NS (5 * SECOND_NS)

static int64_t now_in_table(const struct step_table *table)
{
    return monotonic_ns() + table->offset_ns;
}

static int64_t shift_of(const struct step_table *table, const activity_t *record)
{
    return table->offset_ns - (record->unix_time ? table->registry->clock_offset_ns : 0);
}

static struct rankscope_trainer describe(const struct step_table *table,
                                         const struct trainer *trainer)
{
    const struct config *config = table->registry->config;
    struct rankscope_trainer described = trainer_describe(trainer);
    int64_t followed_ns = collector_coverage(table->collector, trainer)->followed_ns;

    /* Events that are on only during traces cover no step for sure. */
    if (followed_ns && config->scheduler)
        described.scheduler_since_ns = followed_ns + table->offset_ns;
    if (followed_ns && config->memory)
        described.memory_since_ns = followed_ns + table->offset_ns;
    return described;
}

/* Keeps a few ends of steps, far enough apart that one of them has settled. */
static void note_step(struct table_rank *rank, int64_t end_ns)
{
    int64_t *ends_ns = rank->step_ends_ns;
    int64_t apart_ns = (rank->device_ns ? DEVICE_SETTLE_NS : SETTLE_NS) / 2;

    if (ends_ns[0] - ends_ns[1] >= apart_ns)
        memmove(ends_ns + 1, ends_ns, sizeof(rank->step_ends_ns) - sizeof(*ends_ns));
    ends_ns[0] = end_ns;
}

/* The Gap ends when it is queued. */
static void note_dropped(const struct step_table *table, struct table_rank *rank,
                         const activity_t *record)
{
    int64_t start_ns = record->end_ns + shift_of(table, record);

    if (!rank->dropped || start_ns < rank->dropped_from_ns)
        rank->dropped_from_ns = start_ns;
    rank->dropped += record->kind == RANKSCOPE_GAP ? record->lost : 1;
}

static bool enqueue(struct step_table *table, struct table_rank *rank, const activity_t *record)
{
    int64_t shift_ns = shift_of(table, record);

    if (!record_queue_add(&rank->feed.queue, record, shift_ns))
        return false;
    table_memory_count_queue(table, rank);
    if (record->kind == RANKSCOPE_GAP)
        rank->lost_until_ns = MAX(rank->lost_until_ns, record->end_ns + shift_ns);
    else if (record->kind == RANKSCOPE_SAMPLE)
        rank->sampled_ns = record->end_ns + shift_ns;
    else if (record->unix_time)
        rank->device_ns = record->end_ns + shift_ns;
    else if (record->kind == RANKSCOPE_MARKER && !record->unfinished && activity_is_step(record))
        note_step(rank, record->end_ns + shift_ns);
    table->arrived++;
    rank->added++;
    if (++table->unchecked == RECORDS_PER_CHECK)
        timer_add(table->on_work, 0);
    return true;
}

/* Without the rest, a step still has its length, and a rank its groups and its end. */
static bool is_essential(const activity_t *record)
{
    return record->kind == RANKSCOPE_EXIT || activity_stays_valid(record) ||
           (record->kind == RANKSCOPE_MARKER && activity_is_step(record));
}

static void on_record(void *context, struct trainer *trainer, const activity_t *record)
{
    struct step_table *table = context;
    struct table_rank *rank = rank_of(table, trainer);
    bool is_own_exit = record->kind == RANKSCOPE_EXIT && (pid_t)record->pid == trainer->pid;

    if (!rank->tenant || record->kind == RANKSCOPE_DEVICE_BLOCK)
        return;
    bool is_admitted = (rank->credit > 0 || is_essential(record)) &&
                       (is_own_exit || table_memory_has_room(table, rank));
    if (is_admitted && enqueue(table, rank, record))
        rank->credit--;
    else
        note_dropped(table, rank, record);
}

static void add_credit(struct table_rank *rank, int64_t elapsed_ns)
{
    int64_t earned = elapsed_ns / (SECOND_NS / MAX_RECORDS_PER_SECOND);

    rank->credit = MIN(MAX(rank->credit, 0) + earned, MAX_CREDIT_RECORDS);
}

static void work(struct step_table *table, const struct trainer *trainer, size_t *budget)
{
    const struct rankscope_trainer described = describe(table, trainer);
    struct table_rank *rank = rank_of(table, trainer);

    if (step_feed_work(&rank->feed, &described, budget)) {
        table_memory_reset(table, trainer, "out of memory");
        return;
    }
    if (rank->feed.horizon_ns)
        return;
    if (rank->sampled_ns && rank->step_ends_ns[0] > rank->sampled_ns + STACK_NS) {
        rank->sampled_ns = 0;
        TABLE_EACH(contributor, thread, &live_builder_steps(rank->feed.builder)->threads)
            contributor_free_stacks(thread);
    }
    if (!rank->marked_ns)
        step_feed_forget_mark(&rank->feed);
    table_memory_count_queue(table, rank);
    table_memory_count_rows(table, rank);
    table_memory_enforce(table);
}

struct marking {
    struct step_table *table;
    struct table_rank *rank;
    bool has_threads; /* the threads' open spans are up to date */
};

/* Linux's stack of a wait can be read only while a trace asks, so it is kept for later readers. */
static void keep_stack(struct marking *marking, const activity_t *span)
{
    struct rank_steps_builder *builder = marking->rank->feed.builder;
    struct contributor *thread =
        builder ? rank_steps_get_thread(live_builder_steps(builder), span->pid, span->tid, NULL)
                : NULL;

    if (!thread)
        return;
    free(thread->native_stack);
    thread->native_stack = strdup(span->kernel_stack);
    marking->rank->sampled_ns = marking->rank->drained_ns;
}

/* Records that begin with it, or after it, are yet to come. */
static bool holds_round(const activity_t *span)
{
    if (activity_is_stream_span(span))
        return !stream_span_is(span, STREAM_UNWATCHED);
    return span->unix_time || span->kind == RANKSCOPE_GAP || activity_is_timed_collective(span);
}

static void on_open_span(void *context, const activity_t *span)
{
    struct marking *marking = context;
    int64_t shift_ns = shift_of(marking->table, span), start_ns = span->start_ns + shift_ns;

    if (span->kind == RANKSCOPE_OFF_CPU && !marking->has_threads)
        return;
    if (span->kernel_stack && *span->kernel_stack)
        keep_stack(marking, span);
    if (holds_round(span) && start_ns > marking->rank->drained_ns - MAX_HOLD_NS)
        marking->rank->held_at_ns = MIN(marking->rank->held_at_ns, start_ns);
    if (!table_memory_has_room(marking->table, marking->rank) ||
        !record_queue_add(&marking->rank->feed.open, span, shift_ns))
        note_dropped(marking->table, marking->rank, span);
    table_memory_count_queue(marking->table, marking->rank);
}

static void mark(struct step_table *table, const struct trainer *trainer, bool has_threads)
{
    struct table_rank *rank = rank_of(table, trainer);
    struct marking marking = {table, rank, has_threads};
    const activity_t gap = activity_gap("table", rank->dropped,
                                        rank->dropped_from_ns - table->offset_ns, monotonic_ns());

    if (gap.lost && enqueue(table, rank, &gap))
        rank->dropped = 0;
    /* Inside a step, no boundary has ended the Sums that are still growing. */
    if (has_threads)
        collector_flush_sums(table->collector, trainer);
    step_feed_mark(&rank->feed);
    rank->drained_ns = collector_drained_ns(table->collector) + table->offset_ns;
    rank->held_at_ns = INT64_MAX;
    rank->marked_ns = 0;
    collector_each_waiting(table->collector, trainer, on_open_span, &marking);
    collector_each_open(table->collector, trainer, on_open_span, &marking);
}

static int64_t last_step_end_by(const struct table_rank *rank, int64_t ns)
{
    for (size_t i = 0; i < COUNT_OF(rank->step_ends_ns); i++)
        if (rank->step_ends_ns[i] <= ns)
            return rank->step_ends_ns[i];
    return 0;
}

static int64_t settled_ns(const struct table_rank *rank, int64_t now_ns)
{
    bool has_device = rank->device_ns > now_ns - DEVICE_MEMORY_NS;

    return now_ns - (has_device ? DEVICE_SETTLE_NS : SETTLE_NS);
}

enum round_type {
    ROUND_NONE,
    ROUND_TO_STEP_END,
    ROUND_INTO_STEP, /* it needs the threads' open spans, which cost a walk of the probes' map */
    ROUND_TO_LAST_RECORD,
};

static enum round_type round_due(const struct step_table *table, const struct trainer *trainer,
                                 int64_t now_ns)
{
    const struct table_rank *rank = rank_of(table, trainer);
    size_t count = record_queue_count(&rank->feed.queue);
    int64_t until_ns = settled_ns(rank, now_ns);
    bool is_being_read =
        now_ns - rank->marked_ns < MARK_NS && now_ns - rank->round_ns < 2 * MARK_NS;

    if (rank->feed.horizon_ns || (!count && !rank->dropped))
        return ROUND_NONE;
    if (is_being_read && rank->added < BURST_RECORDS)
        return ROUND_NONE;
    if (trainer->retired_ns)
        return trainer->retired_ns + table->offset_ns < until_ns ? ROUND_TO_LAST_RECORD
                                                                 : ROUND_NONE;
    if (last_step_end_by(rank, until_ns) > rank->reached_ns)
        return ROUND_TO_STEP_END;
    /* The end of a step that is about to settle makes the cheaper round. */
    if (rank->step_ends_ns[0] > until_ns && rank->added < BURST_RECORDS)
        return ROUND_NONE;
    if (rank->added >= MAX_WAITING_RECORDS || rank->dropped ||
        now_ns - rank->round_ns > MAX_WAIT_NS)
        return ROUND_INTO_STEP;
    return ROUND_NONE;
}

/* Begins a round from the rank's mark. */
static void begin_round(struct table_rank *rank, enum round_type type, int64_t now_ns)
{
    int64_t horizon_ns = settled_ns(rank, rank->drained_ns);

    if (record_queue_count(&rank->feed.queue) < 2 * (size_t)BURST_RECORDS)
        horizon_ns = MIN(horizon_ns, rank->held_at_ns);
    if (type == ROUND_TO_STEP_END)
        horizon_ns = last_step_end_by(rank, horizon_ns);
    rank->reached_ns = MAX(rank->reached_ns, horizon_ns);
    rank->added = 0;
    rank->round_ns = now_ns;
    step_feed_begin_round(&rank->feed,
                          type == ROUND_TO_LAST_RECORD ? INT64_MAX : MAX(rank->reached_ns, 1));
}

static void forget_old_mark(struct step_table *table, struct table_rank *rank, int64_t now_ns)
{
    if (!rank->marked_ns || now_ns - rank->marked_ns <= 2 * MARK_NS)
        return;
    rank->marked_ns = 0;
    step_feed_forget_mark(&rank->feed);
    table_memory_count_queue(table, rank);
}

/* Returns whether an exited trainer has records that are not rows yet. */
static bool begin_rounds(struct step_table *table)
{
    int64_t now_ns = collector_drained_ns(table->collector) + table->offset_ns;
    bool has_threads = false, has_leftovers = false;

    LIST_EACH(const struct trainer, trainer, table->registry->trainers) {
        enum round_type type = round_due(table, trainer, now_ns);
        struct table_rank *rank = rank_of(table, trainer);

        add_credit(rank, now_ns - table->credited_ns);
        if (type == ROUND_INTO_STEP && !has_threads) {
            collector_drain(table->collector, DRAIN_WITH_OPEN);
            has_threads = true;
        }
        if (type == ROUND_NONE) {
            forget_old_mark(table, rank, now_ns);
            has_leftovers |= trainer->retired_ns && record_queue_count(&rank->feed.queue);
            continue;
        }
        mark(table, trainer, type == ROUND_INTO_STEP);
        begin_round(rank, type, now_ns);
        timer_add(table->on_work, 0);
    }
    table->credited_ns = now_ns;
    table->unchecked = 0;
    return has_leftovers;
}

static void on_work(evutil_socket_t fd, short what, void *context)
{
    struct step_table *table = context;
    size_t budget = RECORDS_PER_TURN + table->arrived;
    bool has_more = false;

    if (table->unchecked >= RECORDS_PER_CHECK)
        begin_rounds(table);
    table->arrived = 0;
    LIST_EACH(const struct trainer, trainer, table->registry->trainers) {
        const struct step_feed *feed = &rank_of(table, trainer)->feed;
        size_t share = MIN(budget, TRAINER_RECORDS_PER_TURN), left = share;

        if (feed->horizon_ns && share)
            work(table, trainer, &left);
        budget -= share - left;
        has_more |= feed->horizon_ns != 0;
    }
    if (has_more)
        timer_add(table->on_work, 0);
}

static bool on_check(void *context)
{
    struct step_table *table = context;
    bool wants_more = table->check && table->check(table->check_context);

    return begin_rounds(table) || wants_more;
}

void step_table_mark(struct step_table *table, struct trainer *trainer)
{
    struct table_rank *rank = rank_of(table, trainer);
    size_t budget = SIZE_MAX;

    if (rank->feed.horizon_ns)
        work(table, trainer, &budget);
    if (!rank->feed.builder) {
        const struct rankscope_trainer described = describe(table, trainer);

        rank->feed.builder = rank_steps_builder_new(&described, NULL);
    }
    mark(table, trainer, true);
    rank->marked_ns = now_in_table(table);
}

struct rank_steps *step_table_take(struct step_table *table, struct trainer *trainer,
                                   struct step_window window)
{
    struct table_rank *rank = rank_of(table, trainer);

    if (now_in_table(table) - rank->marked_ns > 2 * MARK_NS || !rank->feed.has_mark) {
        if (!trainer->retired_ns)
            collector_drain(table->collector, DRAIN_WITH_OPEN);
        step_table_mark(table, trainer);
    }
    /* What has settled is built once, and not again after the copy. */
    if (rank->feed.marked_count >= MAX_WAITING_RECORDS && !trainer->retired_ns) {
        begin_round(rank, ROUND_INTO_STEP, rank->round_ns);
        work(table, trainer, &(size_t){SIZE_MAX});
    }
    const struct rankscope_trainer described = describe(table, trainer);
    struct rank_steps *steps = step_feed_take(&rank->feed, &described);
    if (!steps)
        return NULL;
    steps->since_ns = step_window_start_ns(window, steps, rank->marked_ns);
    if (rank->lost_until_ns < steps->since_ns)
        steps->lost = 0;
    int64_t shift_ns = registry_clock_offset_ns(table->registry) - table->offset_ns;
    if (shift_ns)
        rank_steps_shift_times(steps, shift_ns);
    return steps;
}

static bool has_trainer(const struct judged_job *job, const struct trainer *trainer)
{
    for (size_t r = 0; r < job->rank_count; r++)
        if (job->ranks[r]->trainer.pid == (uint32_t)trainer->pid)
            return true;
    return false;
}

void step_table_note_verdict(struct step_table *table, const struct trainer *trainer,
                             const struct verdict *verdict)
{
    struct retention *retention = &rank_of(table, trainer)->feed.retention;

    retention_age_onsets(retention);
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->outcome == OUTCOME_SLOW && has_trainer(finding->job, trainer))
            retention_keep_onset(retention, finding->first_step);
}

void step_table_keep_after(struct step_table *table, const struct trainer *trainer, int64_t ns)
{
    rank_of(table, trainer)->feed.retention.unpublished_from_ns = MAX(ns + table->offset_ns, 1);
}

static int on_add(void *context, struct trainer *trainer)
{
    struct step_table *table = context;

    rank_of(table, trainer)->round_ns = now_in_table(table);
    rank_of(table, trainer)->credit = MAX_CREDIT_RECORDS;
    return table_memory_add_rank(table, trainer) ? 0 : -ENOMEM;
}

static void on_free(void *table, struct trainer *trainer)
{
    table_memory_remove_rank(table, rank_of(table, trainer));
}

static void mark_for_service(void *table, struct trainer *trainer)
{
    step_table_mark(table, trainer);
}

static struct rank_steps *take_for_service(void *table, struct trainer *trainer,
                                           struct step_window window)
{
    return step_table_take(table, trainer, window);
}

int step_table_new(struct step_table **out, struct service *service, error_text *error)
{
    struct step_table *table = *out = malloc(sizeof(*table));

    if (!table)
        return fail_memory(error);
    *table = (struct step_table){
        .registry = service->registry,
        .collector = service->collector,
        .observer = {.state_size = sizeof(struct table_rank),
                     .on_add = on_add,
                     .on_record = on_record,
                     .on_free = on_free,
                     .context = table},
        .on_work = evtimer_new(service->events, on_work, table),
        .offset_ns = registry_clock_offset_ns(service->registry),
    };
    registry_add_observer(table->registry, &table->observer);
    collector_on_check(table->collector, on_check, table);
    service_set_row_source(service, (struct row_source){mark_for_service, take_for_service, table});
    return table->on_work ? 0 : fail_memory(error);
}

void step_table_free(struct step_table *table)
{
    if (!table)
        return;
    collector_on_check(table->collector, NULL, NULL);
    registry_remove_observer(table->registry, &table->observer);
    event_destroy(table->on_work);
    free(table);
}

void step_table_on_check(struct step_table *table, bool (*check)(void *context), void *context)
{
    table->check = check;
    table->check_context = context;
}
