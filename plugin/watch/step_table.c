/* Runs the rounds. A round reads each job through a verdict worker, and adds up its new rows. */
#include "plugin/watch/step_table.h"

#include "plugin/core/events.h"
#include "plugin/watch/history.h"
#include "plugin/watch/verdict_worker.h"

/* By then a step's device records, and the spans that reach past its end, have come. */
#define SETTLE_NS (500 * MS_NS)
/* So much of a step that has not ended is read, to see what the rank is doing. */
#define MAX_TAIL_NS (60 * SECOND_NS)
#define MAX_READ_NS (SECOND_NS * 3600 * 24 * 30)
#define MAX_TOTALS 4096
#define MAX_TOTALS_OF_USER 1024
#define ACTIVE_NS (60 * SECOND_NS)
#define ACTIVE_STEPS 3

/* This layer's state for each trainer: how much of it is in the table. */
struct step_cursor {
    int64_t until_ns;   /* the end of its last step that has a row */
    int64_t retired_ns; /* the retirement up to which all has been read; a worker may revive it */
    uint64_t records, lost, lost_steps; /* its totals, as last added to its rank's */
    uint64_t pending_steps;             /* stored, and not yet made into rows */
    uint64_t unsaved_steps;             /* made into rows or counted as lost, but only in memory */
    bool is_being_read;                 /* the current job has a reference to the trainer */
};

/* How many entries of `totals` a tenant has. */
struct tenant_ranks {
    struct entry entry; /* by tenant_id */
    unsigned count;
};

struct step_table {
    struct registry *registry;
    struct collector *collector;
    struct trainer_observer observer;
    struct verdict_worker worker;
    struct event *timer;
    struct step_table_reader *readers;
    struct table by_job, totals, tenants;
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

static struct step_cursor *cursor_of(const struct step_table *table, const struct trainer *trainer)
{
    return trainer_state(trainer, &table->observer);
}

static bool is_closed(const struct step_table *table, const struct trainer *trainer)
{
    return trainer->retired_ns && trainer->retired_ns == cursor_of(table, trainer)->retired_ns;
}

static struct due_trainer *find_due(struct step_table *table, const struct trainer *trainer,
                                    bool adds)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    const struct trainer_key key = trainer_key_of(&described);

    if (strcmp(trainer->identity.job, table_key(table->job_rows)) != 0)
        return NULL;
    return table_get(&table->due, &key, sizeof(key), sizeof(struct due_trainer),
                     adds ? SIZE_MAX : 0);
}

/* The trainer is not forgotten until the round knows which of its steps are lost. */
static void add_due(struct step_table *table, struct trainer *trainer)
{
    struct due_trainer *due = find_due(table, trainer, true);

    if (!due)
        return;
    cursor_of(table, trainer)->is_being_read = true;
    trainer_ref(trainer);
    due->tenant = trainer->tenant;
    due->pending_steps += cursor_of(table, trainer)->pending_steps;
    due->stepped_ns = MAX(due->stepped_ns, trainer->step_times.stepped_ns + table->offset_ns);
}

static void clear_due(struct step_table *table)
{
    struct trainer *trainer;

    DL_FOREACH(table->registry->trainers, trainer) {
        struct step_cursor *cursor = cursor_of(table, trainer);

        if (cursor->is_being_read)
            trainer_unref(trainer);
        cursor->is_being_read = false;
    }
    table_clear(&table->due);
}

/* Returns how far back the job's records are needed. */
static int64_t gather_due(struct step_table *table)
{
    int64_t from_ns = table->began_ns,
            tail_ns = from_ns - MAX_TAIL_NS - table->registry->config->interval_ns;
    struct trainer *trainer;
    struct due_trainer *due;

    DL_FOREACH(table->registry->trainers, trainer)
        if (!is_closed(table, trainer))
            add_due(table, trainer);
    /* A process that returns to an earlier rank is two trainers, which make one rank's steps. */
    DL_FOREACH(table->registry->trainers, trainer)
        if ((due = find_due(table, trainer, false)))
            due->in_table_until_ns =
                MAX(due->in_table_until_ns, cursor_of(table, trainer)->until_ns + table->offset_ns);
    DL_FOREACH(table->registry->trainers, trainer)
        if (!is_closed(table, trainer) && (due = find_due(table, trainer, false))) {
            int64_t until_ns = due->in_table_until_ns - table->offset_ns;
            bool has_new_steps = trainer->has_stepped && trainer->step_times.stepped_ns > until_ns;

            from_ns = MIN(from_ns, has_new_steps ? until_ns : MAX(until_ns, tail_ns));
        }
    return MIN(table->began_ns - from_ns + SETTLE_NS, MAX_READ_NS);
}

static int join_history(void *context, struct verdict *verdict, error_text *error)
{
    struct step_table *table = context;
    int64_t now_ns = table->began_ns + table->offset_ns;

    return history_join(verdict, &table->job_rows->verdict, &table->due,
                        table->is_closing ? INT64_MAX : now_ns - SETTLE_NS,
                        now_ns - STEP_TABLE_KEEP_NS, error);
}

static struct rank_totals *totals_of(struct step_table *table,
                                     const struct rankscope_trainer *trainer, tenant_id tenant)
{
    char key[MAX_JOB_BYTES + 32];
    int size = snprintf(key, sizeof(key), "%u %u %s", trainer->uid, trainer->rank, trainer->job);
    size_t length = strnlen(key, (size_t)size);
    struct rank_totals *totals = table_find(&table->totals, key, length);

    if (totals || table_count(&table->totals) >= MAX_TOTALS)
        return totals;
    struct tenant_ranks *ranks =
        table_get(&table->tenants, &tenant, sizeof(tenant), sizeof(*ranks), SIZE_MAX);
    if (!ranks || (ranks->count >= MAX_TOTALS_OF_USER && !tenant_is_trusted(tenant)))
        return NULL;
    totals = table_add(&table->totals, key, length, sizeof(*totals));
    if (!totals)
        return NULL;
    totals->tenant = ranks;
    ranks->count++;
    snprintf(totals->job, sizeof(totals->job), "%s", trainer->job);
    totals->uid = trainer->uid;
    totals->rank = trainer->rank;
    return totals;
}

static void add_to_table(struct step_table *table, const struct rank_steps *steps)
{
    const struct trainer_key key = trainer_key_of(&steps->trainer);
    const struct due_trainer *due = table_find(&table->due, &key, sizeof(key));

    if (!due || steps->first_new >= steps->in_table_count)
        return;
    struct rank_totals *totals = totals_of(table, &steps->trainer, due->tenant);
    for (size_t i = steps->first_new; totals && i < steps->in_table_count; i++) {
        const struct step_row *row = rank_steps_at(steps, i);

        totals->steps++;
        totals->step = row->number;
        totals->wall_ns += row->wall_ns;
        totals->last_wall_ns = row->wall_ns;
        totals->stepped_ns = row->start_ns + row->wall_ns - table->offset_ns;
        for (int share = 0; share < SHARE_COUNT; share++)
            totals->shares_ns[share] += row->shares[share];
    }
}

/* Counts so many steps as lost, with those that the sources have missed since the last call. */
static void count_lost_steps(struct step_table *table, struct trainer *trainer, uint64_t count)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    uint64_t lost_steps = collector_coverage(table->collector, trainer)->lost_steps;
    struct step_cursor *cursor = cursor_of(table, trainer);
    const struct step_table_reader *reader;

    count += lost_steps - cursor->lost_steps;
    cursor->lost_steps = lost_steps;
    if (!count)
        return;
    cursor->unsaved_steps += count;
    struct rank_totals *totals = totals_of(table, &described, trainer->tenant);
    if (totals) {
        totals->lost_steps += count;
        totals->seen_ns = monotonic_ns();
    }
    LL_FOREACH(table->readers, reader)
        if (reader->on_lost_steps)
            reader->on_lost_steps(reader->context, count);
}

static void on_step(void *table, struct trainer *trainer, const activity_t *step)
{
    cursor_of(table, trainer)->pending_steps++;
}

/* For a trainer that no round will come to. */
static void give_up_steps(void *table, struct trainer *trainer)
{
    struct step_cursor *cursor = cursor_of(table, trainer);

    count_lost_steps(table, trainer, cursor->pending_steps);
    cursor->pending_steps = 0;
}

/* Takes its share of the round's new rows and lost steps, which may be of several trainers. */
static void note_trainer(struct step_table *table, struct trainer *trainer, struct due_trainer *due)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    struct rank_totals *totals = totals_of(table, &described, trainer->tenant);
    struct step_cursor *cursor = cursor_of(table, trainer);
    uint64_t rows = MIN(cursor->pending_steps, due->new_rows);
    uint64_t lost = MIN(cursor->pending_steps - rows, due->lost_steps);

    due->new_rows -= rows;
    due->lost_steps -= lost;
    cursor->pending_steps -= rows + lost;
    cursor->unsaved_steps += rows;
    count_lost_steps(table, trainer, lost);
    if (totals) {
        if (totals->seen_ns != table->began_ns) {
            totals->is_running = false;
            totals->stepping = 0;
        }
        totals->is_running |= !trainer->exited_ns;
        totals->stepping += !trainer->exited_ns && trainer->has_stepped;
        totals->seen_ns = table->began_ns;
        totals->records += trainer->records - cursor->records;
        totals->lost += trainer->lost - cursor->lost;
    }
    cursor->until_ns = due->in_table_until_ns - table->offset_ns;
    cursor->records = trainer->records;
    cursor->lost = trainer->lost;
    cursor->retired_ns =
        trainer->retired_ns < table->began_ns - SETTLE_NS ? trainer->retired_ns : 0;
}

static void take_verdict(struct step_table *table)
{
    struct job_rows *job_rows = table->job_rows;
    const struct step_table_reader *reader;
    struct trainer *trainer;

    verdict_free(&job_rows->verdict);
    job_rows->verdict = table->worker.verdict;
    job_rows->written_ns = table->began_ns;
    table->worker.verdict = (struct verdict){0};
    BUFFER_EACH(struct rank_steps *const, steps, &job_rows->verdict.rank_list)
        add_to_table(table, *steps);
    DL_FOREACH(table->registry->trainers, trainer) {
        struct due_trainer *due = find_due(table, trainer, false);

        if (due)
            note_trainer(table, trainer, due);
    }
    LL_FOREACH(table->readers, reader)
        if (reader->on_rows)
            reader->on_rows(reader->context, job_rows);
}

void step_table_note_saved(struct step_table *table)
{
    struct trainer *trainer;

    DL_FOREACH(table->registry->trainers, trainer) {
        struct step_cursor *cursor = cursor_of(table, trainer);

        collector_note_saved_steps(table->collector, trainer, cursor->unsaved_steps);
        cursor->unsaved_steps = 0;
    }
}

static void end_round(struct step_table *table)
{
    const struct step_table_reader *reader;

    if (!table->has_saver)
        step_table_note_saved(table);
    TABLE_EACH(job_rows, job_rows, &table->by_job)
        if (job_rows->written_ns < table->round_ns - STEP_TABLE_KEEP_NS) {
            verdict_free(&job_rows->verdict);
            table_remove(&table->by_job, job_rows);
        }
    TABLE_EACH(rank_totals, totals, &table->totals)
        if (totals->seen_ns < table->round_ns - STEP_TABLE_KEEP_NS) {
            if (!--totals->tenant->count)
                table_remove(&table->tenants, totals->tenant);
            table_remove(&table->totals, totals);
        }
    LL_FOREACH(table->readers, reader)
        if (reader->on_round)
            reader->on_round(reader->context);
}

static void next_job(struct step_table *table)
{
    for (table->job_rows = NULL; !table->job_rows && table_count(&table->waiting);) {
        struct entry *job = table_oldest(&table->waiting);
        const char *name = table_key(job);

        table->job_rows =
            table_get(&table->by_job, name, strlen(name), sizeof(struct job_rows), SIZE_MAX);
        table_remove(&table->waiting, job);
    }
    if (!table->job_rows) {
        end_round(table);
        return;
    }
    table->began_ns = monotonic_ns();
    table->offset_ns = registry_clock_offset_ns(table->registry);
    verdict_worker_judge(&table->worker, table_key(table->job_rows), gather_due(table), false);
}

static void on_done(void *context)
{
    struct step_table *table = context;

    /* After a failure, or if the wall clock was set meanwhile, the next round reads it again. */
    if (table->worker.result)
        log_warning(table->registry->log, "job %s: its steps are not in the step table yet: %s",
                    table->worker.job, table->worker.error.text);
    else if (table->offset_ns == registry_clock_offset_ns(table->registry))
        take_verdict(table);
    verdict_worker_rest(&table->worker);
    clear_due(table);
    next_job(table);
}

static void begin_round(struct step_table *table)
{
    const struct trainer *trainer;

    table->round_ns = monotonic_ns();
    DL_FOREACH(table->registry->trainers, trainer)
        if (!is_closed(table, trainer))
            table_get(&table->waiting, trainer->identity.job, strlen(trainer->identity.job),
                      sizeof(struct entry), SIZE_MAX);
    next_job(table);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    struct step_table *table = context;

    if (!table->job_rows)
        begin_round(table);
}

static void wait_for_round(struct step_table *table)
{
    while (table->job_rows && !event_base_loop(event_get_base(table->timer), EVLOOP_ONCE))
        continue;
}

void step_table_close(struct step_table *table)
{
    struct trainer *trainer;

    if (!table)
        return;
    event_del(table->timer);
    wait_for_round(table);
    collector_drain(table->collector, DRAIN_WITH_OPEN);
    /* A step that is read during the last round would come too late for it. */
    collector_pause_agents(table->collector, true);
    table->is_closing = true;
    begin_round(table);
    wait_for_round(table);
    collector_pause_agents(table->collector, false);
    DL_FOREACH(table->registry->trainers, trainer)
        if (trainer->exited_ns)
            give_up_steps(table, trainer);
}

bool finding_is_active(const struct finding *finding)
{
    const struct judged_job *job = finding->job;
    size_t after = finding->end_index ? job->step_count - finding->end_index : 0;

    if (finding->outcome != OUTCOME_SLOW || !job->step_count)
        return true;
    return !job->stepping[0]->exit.kind && job->stepping[0]->has_open_step &&
           (after <= ACTIVE_STEPS || job_row(job, 0, job->step_count - after)->start_ns >
                                         job->stepping[0]->last_ns - ACTIVE_NS);
}

int step_table_new(struct step_table **out, struct service *service, error_text *error)
{
    struct step_table *table = *out = calloc(1, sizeof(*table));

    if (!table)
        return fail_memory(error);
    table->registry = service->registry;
    table->collector = service->collector;
    table->observer = (struct trainer_observer){.state_size = sizeof(struct step_cursor),
                                                .on_step = on_step,
                                                .on_expire = give_up_steps,
                                                .context = table};
    registry_add_observer(service->registry, &table->observer);
    collector_track_unsaved_steps(service->collector);
    table->worker = (struct verdict_worker){.service = service,
                                            .on_done = on_done,
                                            .context = table,
                                            .amend = join_history,
                                            .viewer = {.sees_all = true}};
    int result = verdict_worker_open(&table->worker, error);
    table->timer = event_new(service->events, -1, EV_PERSIST, on_tick, table);
    if (result)
        return result;
    return timer_add(table->timer, service->registry->config->interval_ns) ? fail_memory(error) : 0;
}

void step_table_free(struct step_table *table)
{
    if (!table)
        return;
    verdict_worker_close(&table->worker);
    registry_remove_observer(table->registry, &table->observer);
    event_destroy(table->timer);
    TABLE_EACH(job_rows, job_rows, &table->by_job)
        verdict_free(&job_rows->verdict);
    table_clear(&table->by_job);
    table_clear(&table->totals);
    table_clear(&table->tenants);
    table_clear(&table->waiting);
    table_clear(&table->due);
    free(table);
}

void step_table_add_reader(struct step_table *table, struct step_table_reader *reader)
{
    LL_APPEND(table->readers, reader);
    table->has_saver |= reader->saves_rows;
}

void step_table_set_sink_counts(struct step_table *table, const struct sink_counts *counts)
{
    table->sink_counts = counts;
}

const struct sink_counts *step_table_sink_counts(const struct step_table *table)
{
    return table->sink_counts;
}

const struct service *step_table_service(const struct step_table *table)
{
    return table->worker.service;
}

const struct table *step_table_totals(const struct step_table *table)
{
    return &table->totals;
}

const struct table *step_table_by_job(const struct step_table *table)
{
    return &table->by_job;
}
