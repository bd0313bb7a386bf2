/* Runs the rounds. A round reads each job through a verdict worker, and adds up its new rows. */
#include "plugin/watch/publisher.h"

#include "plugin/core/events.h"
#include "plugin/watch/verdict_worker.h"

/* By then a step's device records, and the spans that reach past its end, have come. */
#define SETTLE_NS (500 * MS_NS)

struct trainer_key {
    uint32_t uid, pid, rank, attempt;
};

/* A trainer whose new rows are to be published in this round. */
struct due_trainer {
    struct entry entry;         /* by struct trainer_key */
    int64_t published_until_ns; /* in Unix time: the end of its last step that has been */
    tenant_id tenant;
    bool is_exit_published;
    /* The steps that had been read but not published when the round began; the last one's end. */
    uint64_t pending_steps;
    int64_t stepped_ns;
    uint64_t new_rows, lost_steps; /* what became of steps in this round */
};

/* This file's state for each trainer: how much of it has been published. */
struct step_cursor {
    int64_t until_ns;   /* the end of its last published step */
    int64_t retired_ns; /* the retirement up to which all has been read; a worker may revive it */
    uint64_t records, lost, lost_steps; /* its totals, as last added to its rank's */
    uint64_t pending_steps;             /* read, and not yet published */
    uint64_t unsaved_steps;             /* published or counted as lost, but only in memory */
    bool is_exit_published;
    bool is_being_read; /* the current job has a reference to the trainer */
};

struct publisher {
    struct registry *registry;
    struct collector *collector;
    struct trainer_observer observer;
    struct verdict_worker worker;
    struct event *timer;
    struct publisher_reader *readers;
    struct table by_job;
    struct totals_table totals;
    struct table waiting; /* the names of the jobs that this round has yet to come to */
    int64_t round_ns;     /* when it began */
    const struct sink_counts *sink_counts;
    bool is_closing;
    bool has_saver; /* a reader that saves rows */

    /* The current job. While the worker's thread runs, it owns these and reads the job's rows. */
    struct job_rows *job_rows;
    struct table due;
    int64_t began_ns, offset_ns;
};

static struct step_cursor *cursor_of(const struct publisher *publisher,
                                     const struct trainer *trainer)
{
    return trainer_state(trainer, &publisher->observer);
}

static struct trainer_key trainer_key_of(const struct rankscope_trainer *trainer)
{
    return (struct trainer_key){trainer->uid, trainer->pid, trainer->rank, trainer->attempt};
}

static bool is_closed(const struct publisher *publisher, const struct trainer *trainer)
{
    return trainer->retired_ns && trainer->retired_ns == cursor_of(publisher, trainer)->retired_ns;
}

static struct due_trainer *find_due(struct publisher *publisher, const struct trainer *trainer,
                                    bool adds)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    const struct trainer_key key = trainer_key_of(&described);

    if (strcmp(trainer->identity.job, table_key(publisher->job_rows)) != 0)
        return NULL;
    return table_get(&publisher->due, &key, sizeof(key), sizeof(struct due_trainer),
                     adds ? SIZE_MAX : 0);
}

/* The trainer is not forgotten until the round knows which of its steps are lost. */
static void add_due(struct publisher *publisher, struct trainer *trainer)
{
    struct due_trainer *due = find_due(publisher, trainer, true);

    if (!due)
        return;
    cursor_of(publisher, trainer)->is_being_read = true;
    trainer_ref(trainer);
    due->tenant = trainer->tenant;
    due->is_exit_published |= cursor_of(publisher, trainer)->is_exit_published;
    due->pending_steps += cursor_of(publisher, trainer)->pending_steps;
    due->lost_steps = due->pending_steps; /* until their rows are found */
    due->stepped_ns = MAX(due->stepped_ns, trainer->step_times.stepped_ns + publisher->offset_ns);
}

static void clear_due(struct publisher *publisher)
{
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers) {
        struct step_cursor *cursor = cursor_of(publisher, trainer);

        if (cursor->is_being_read)
            trainer_unref(trainer);
        cursor->is_being_read = false;
    }
    table_clear(&publisher->due);
}

/* Returns how far back the job's trainers are needed. */
static int64_t gather_due(struct publisher *publisher)
{
    int64_t from_ns = publisher->began_ns - PUBLISHER_KEEP_NS;

    LIST_EACH(struct trainer, trainer, publisher->registry->trainers)
        if (!is_closed(publisher, trainer))
            add_due(publisher, trainer);
    /* A process that returns to an earlier rank is two trainers, which make one rank's steps. */
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers) {
        struct due_trainer *due = find_due(publisher, trainer, false);
        int64_t until_ns = cursor_of(publisher, trainer)->until_ns + publisher->offset_ns;

        if (due)
            due->published_until_ns = MAX(due->published_until_ns, until_ns);
        if (due && trainer->retired_ns)
            from_ns = MIN(from_ns, trainer->retired_ns - SETTLE_NS);
    }
    return MIN(publisher->began_ns - from_ns, YEAR_NS);
}

static void find_new_rows(const struct publisher *publisher, struct due_trainer *due,
                          struct rank_steps *rank)
{
    int64_t settled_ns =
        publisher->is_closing ? INT64_MAX : publisher->began_ns + publisher->offset_ns - SETTLE_NS;
    size_t first = rank_steps_count_ended(rank, due->published_until_ns);
    size_t end = MAX(first, rank_steps_count_ended(rank, settled_ns));
    size_t read_end = MAX(first, rank_steps_count_ended(rank, due->stepped_ns));

    /* The step table had no room for the steps that were read and have no row. */
    due->lost_steps -= MIN(due->lost_steps, read_end - first);
    due->new_rows = end - first;
    if (due->new_rows)
        due->published_until_ns =
            rank_steps_at(rank, end - 1)->start_ns + rank_steps_at(rank, end - 1)->wall_ns;
    rank->first_new = first;
    rank->in_table_count = end;
    if (due->is_exit_published)
        return;
    due->is_exit_published = rank->exit.kind && end == rank_steps_count(rank);
    rank->has_new_standstill = rank->exit.kind ? due->is_exit_published : !due->new_rows;
}

/* A trainer that the registry has dropped, such as a dead one, stays in the verdict a while. */
static bool carry_over(const struct publisher *publisher, struct verdict *verdict,
                       const struct table *present)
{
    int64_t since_ns = publisher->began_ns + publisher->offset_ns - PUBLISHER_KEEP_NS;

    BUFFER_EACH(struct rank_steps *const, earlier, &publisher->job_rows->verdict.rank_list) {
        const struct trainer_key key = trainer_key_of(&(*earlier)->trainer);

        if ((*earlier)->last_ns <= since_ns || table_find(present, &key, sizeof(key)))
            continue;
        struct rank_steps *rank = rank_steps_copy(*earlier, &(*earlier)->trainer);
        if (!rank || !buffer_append(&verdict->rank_list, &rank, sizeof(void *))) {
            rank_steps_free(rank);
            return false;
        }
        rank->first_new = rank->in_table_count;
        rank->has_new_standstill = false;
    }
    verdict_join_ranks(verdict);
    return true;
}

static bool amend(void *context, struct verdict *verdict)
{
    struct publisher *publisher = context;
    struct table present = {0};
    bool ok = true;

    BUFFER_EACH(struct rank_steps *const, rank, &verdict->rank_list) {
        const struct trainer_key key = trainer_key_of(&(*rank)->trainer);
        struct due_trainer *due = table_find(&publisher->due, &key, sizeof(key));

        if (due)
            find_new_rows(publisher, due, *rank);
        else
            (*rank)->first_new = (*rank)->in_table_count = rank_steps_count(*rank);
        ok = ok && table_get(&present, &key, sizeof(key), sizeof(struct entry), SIZE_MAX);
    }
    ok = ok && carry_over(publisher, verdict, &present);
    table_clear(&present);
    return ok;
}

static void add_to_totals(struct publisher *publisher, const struct rank_steps *steps)
{
    const struct trainer_key key = trainer_key_of(&steps->trainer);
    const struct due_trainer *due = table_find(&publisher->due, &key, sizeof(key));

    if (!due || steps->first_new >= steps->in_table_count)
        return;
    struct rank_totals *totals = totals_table_get(&publisher->totals, &steps->trainer, due->tenant);
    for (size_t i = steps->first_new; totals && i < steps->in_table_count; i++)
        rank_totals_add_row(totals, rank_steps_at(steps, i), publisher->offset_ns);
}

/* Counts so many steps as lost, with those that the sources have missed since the last call. */
static void count_lost_steps(struct publisher *publisher, struct trainer *trainer, uint64_t count)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    uint64_t lost_steps = collector_coverage(publisher->collector, trainer)->lost_steps;
    struct step_cursor *cursor = cursor_of(publisher, trainer);
    const struct publisher_reader *reader;

    count += lost_steps - cursor->lost_steps;
    cursor->lost_steps = lost_steps;
    if (!count)
        return;
    cursor->unsaved_steps += count;
    struct rank_totals *totals = totals_table_get(&publisher->totals, &described, trainer->tenant);
    if (totals) {
        totals->lost_steps += count;
        totals->seen_ns = monotonic_ns();
    }
    LL_FOREACH(publisher->readers, reader)
        if (reader->on_lost_steps)
            reader->on_lost_steps(reader->context, count);
}

static int on_add(void *context, struct trainer *trainer)
{
    step_table_keep_after(((struct publisher *)context)->worker.table, trainer, 0);
    return 0;
}

static void on_step(void *publisher, struct trainer *trainer, const activity_t *step)
{
    cursor_of(publisher, trainer)->pending_steps++;
}

/* For a trainer that no round will come to. */
static void give_up_steps(void *publisher, struct trainer *trainer)
{
    struct step_cursor *cursor = cursor_of(publisher, trainer);

    count_lost_steps(publisher, trainer, cursor->pending_steps);
    cursor->pending_steps = 0;
}

/* Takes its share of the round's new rows and lost steps, which may be of several trainers. */
static void note_trainer(struct publisher *publisher, struct trainer *trainer,
                         struct due_trainer *due)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    struct rank_totals *totals = totals_table_get(&publisher->totals, &described, trainer->tenant);
    struct step_cursor *cursor = cursor_of(publisher, trainer);
    uint64_t rows = MIN(cursor->pending_steps, due->new_rows);
    uint64_t lost = MIN(cursor->pending_steps - rows, due->lost_steps);

    due->new_rows -= rows;
    due->lost_steps -= lost;
    cursor->pending_steps -= rows + lost;
    cursor->unsaved_steps += rows;
    count_lost_steps(publisher, trainer, lost);
    if (totals) {
        if (totals->seen_ns != publisher->began_ns) {
            totals->is_running = false;
            totals->stepping = 0;
        }
        totals->is_running |= !trainer->exited_ns;
        totals->stepping += !trainer->exited_ns && trainer->has_stepped;
        totals->seen_ns = publisher->began_ns;
        totals->records += trainer->records - cursor->records;
        totals->lost += trainer->lost - cursor->lost;
    }
    cursor->until_ns = due->published_until_ns - publisher->offset_ns;
    cursor->is_exit_published = due->is_exit_published;
    step_table_keep_after(publisher->worker.table, trainer, cursor->until_ns);
    cursor->records = trainer->records;
    cursor->lost = trainer->lost;
    cursor->retired_ns =
        trainer->retired_ns < publisher->began_ns - SETTLE_NS ? trainer->retired_ns : 0;
}

static void take_verdict(struct publisher *publisher)
{
    struct job_rows *job_rows = publisher->job_rows;
    const struct publisher_reader *reader;

    verdict_free(&job_rows->verdict);
    job_rows->verdict = publisher->worker.verdict;
    job_rows->written_ns = publisher->began_ns;
    publisher->worker.verdict = (struct verdict){0};
    BUFFER_EACH(struct rank_steps *const, steps, &job_rows->verdict.rank_list)
        add_to_totals(publisher, *steps);
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers) {
        struct due_trainer *due = find_due(publisher, trainer, false);

        if (due)
            note_trainer(publisher, trainer, due);
    }
    LL_FOREACH(publisher->readers, reader)
        if (reader->on_rows)
            reader->on_rows(reader->context, job_rows);
}

void publisher_note_saved(struct publisher *publisher)
{
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers) {
        struct step_cursor *cursor = cursor_of(publisher, trainer);

        collector_note_saved_steps(publisher->collector, trainer, cursor->unsaved_steps);
        cursor->unsaved_steps = 0;
    }
}

static void end_round(struct publisher *publisher)
{
    const struct publisher_reader *reader;

    if (!publisher->has_saver)
        publisher_note_saved(publisher);
    TABLE_EACH(job_rows, job_rows, &publisher->by_job)
        if (job_rows->written_ns < publisher->round_ns - PUBLISHER_KEEP_NS) {
            verdict_free(&job_rows->verdict);
            table_remove(&publisher->by_job, job_rows);
        }
    totals_table_expire(&publisher->totals, publisher->round_ns - PUBLISHER_KEEP_NS);
    LL_FOREACH(publisher->readers, reader)
        if (reader->on_round)
            reader->on_round(reader->context);
}

static void next_job(struct publisher *publisher)
{
    for (publisher->job_rows = NULL; !publisher->job_rows && table_count(&publisher->waiting);) {
        struct entry *job = table_oldest(&publisher->waiting);
        const char *name = table_key(job);

        publisher->job_rows =
            table_get(&publisher->by_job, name, strlen(name), sizeof(struct job_rows), SIZE_MAX);
        table_remove(&publisher->waiting, job);
    }
    if (!publisher->job_rows) {
        end_round(publisher);
        return;
    }
    publisher->began_ns = monotonic_ns();
    publisher->offset_ns = registry_clock_offset_ns(publisher->registry);
    verdict_worker_judge(&publisher->worker, table_key(publisher->job_rows), gather_due(publisher),
                         false);
}

static void on_done(void *context)
{
    struct publisher *publisher = context;

    /* After a failure, or if the wall clock was set meanwhile, the next round reads it again. */
    if (publisher->worker.result)
        log_warning(publisher->registry->log, "job %s: its steps are not published yet: %s",
                    publisher->worker.job, publisher->worker.error.text);
    else if (publisher->offset_ns == registry_clock_offset_ns(publisher->registry))
        take_verdict(publisher);
    verdict_worker_rest(&publisher->worker);
    clear_due(publisher);
    next_job(publisher);
}

static void begin_round(struct publisher *publisher)
{
    publisher->round_ns = monotonic_ns();
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers)
        if (!is_closed(publisher, trainer))
            table_get(&publisher->waiting, trainer->identity.job, strlen(trainer->identity.job),
                      sizeof(struct entry), SIZE_MAX);
    next_job(publisher);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    struct publisher *publisher = context;

    if (!publisher->job_rows)
        begin_round(publisher);
}

static void wait_for_round(struct publisher *publisher)
{
    while (publisher->job_rows && !event_base_loop(event_get_base(publisher->timer), EVLOOP_ONCE))
        continue;
}

void publisher_close(struct publisher *publisher)
{
    if (!publisher)
        return;
    event_del(publisher->timer);
    wait_for_round(publisher);
    collector_drain(publisher->collector, DRAIN_WITH_OPEN);
    /* A step that is read during the last round would come too late for it. */
    collector_pause_agents(publisher->collector, true);
    publisher->is_closing = true;
    begin_round(publisher);
    wait_for_round(publisher);
    collector_pause_agents(publisher->collector, false);
    LIST_EACH(struct trainer, trainer, publisher->registry->trainers)
        if (trainer->exited_ns)
            give_up_steps(publisher, trainer);
}

int publisher_new(struct publisher **out, struct service *service, struct step_table *table,
                  error_text *error)
{
    struct publisher *publisher = *out = calloc(1, sizeof(*publisher));

    if (!publisher)
        return fail_memory(error);
    publisher->registry = service->registry;
    publisher->collector = service->collector;
    publisher->observer = (struct trainer_observer){.state_size = sizeof(struct step_cursor),
                                                    .on_add = on_add,
                                                    .on_step = on_step,
                                                    .on_expire = give_up_steps,
                                                    .context = publisher};
    registry_add_observer(service->registry, &publisher->observer);
    collector_track_unsaved_steps(service->collector);
    publisher->worker = (struct verdict_worker){.service = service,
                                                .table = table,
                                                .on_done = on_done,
                                                .context = publisher,
                                                .amend = amend,
                                                .viewer = {.sees_all = true}};
    int result = verdict_worker_open(&publisher->worker, error);
    publisher->timer = event_new(service->events, -1, EV_PERSIST, on_tick, publisher);
    if (result)
        return result;
    return timer_add(publisher->timer, service->registry->config->interval_ns) ? fail_memory(error)
                                                                               : 0;
}

void publisher_free(struct publisher *publisher)
{
    if (!publisher)
        return;
    verdict_worker_close(&publisher->worker);
    registry_remove_observer(publisher->registry, &publisher->observer);
    event_destroy(publisher->timer);
    TABLE_EACH(job_rows, job_rows, &publisher->by_job)
        verdict_free(&job_rows->verdict);
    table_clear(&publisher->by_job);
    totals_table_free(&publisher->totals);
    table_clear(&publisher->waiting);
    table_clear(&publisher->due);
    free(publisher);
}

void publisher_add_reader(struct publisher *publisher, struct publisher_reader *reader)
{
    LL_APPEND(publisher->readers, reader);
    publisher->has_saver |= reader->saves_rows;
}

void publisher_set_sink_counts(struct publisher *publisher, const struct sink_counts *counts)
{
    publisher->sink_counts = counts;
}

const struct sink_counts *publisher_sink_counts(const struct publisher *publisher)
{
    return publisher->sink_counts;
}

size_t publisher_table_bytes(const struct publisher *publisher)
{
    return step_table_bytes(publisher->worker.table);
}

const struct service *publisher_service(const struct publisher *publisher)
{
    return publisher->worker.service;
}

const struct table *publisher_totals(const struct publisher *publisher)
{
    return &publisher->totals.ranks;
}

const struct table *publisher_by_job(const struct publisher *publisher)
{
    return &publisher->by_job;
}
