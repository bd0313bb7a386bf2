/* Runs the rounds: one job at a time, through an inquest of its own, and then adds up the rows. */
#include "plugin/watch/step_table.h"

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

struct books {
    struct registry *registry;
    struct inquest inquest;
    struct event *timer;
    struct books_reader *readers;
    struct table by_job, totals;
    struct table waiting; /* the names of the jobs that this round has yet to come to */
    int64_t round_ns;     /* when it began */
    bool is_closing;
    bool has_saver; /* a reader that saves rows */

    /* The job in hand. The inquest's thread has these, and reads its book, while it runs. */
    struct book *book;
    struct table due;
    int64_t began_ns, offset_ns;
};

static bool is_closed(const struct trainer *trainer)
{
    return trainer->retired_ns && trainer->retired_ns == trainer->booking.retired_ns;
}

static struct due_trainer *find_due(struct books *books, const struct trainer *trainer, bool adds)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    const struct trainer_key key = trainer_key_of(&described);

    if (strcmp(trainer->identity.job, table_key(books->book)) != 0)
        return NULL;
    return table_get(&books->due, &key, sizeof(key), sizeof(struct due_trainer),
                     adds ? SIZE_MAX : 0);
}

/* The trainer is not forgotten until the round knows which of its steps are lost. */
static void add_due(struct books *books, struct trainer *trainer)
{
    struct due_trainer *due = find_due(books, trainer, true);

    if (!due)
        return;
    trainer->is_being_booked = true;
    trainer->readers++;
    due->tenant = trainer->tenant;
    due->unbooked_steps += trainer->steps.unbooked;
    due->stepped_ns = MAX(due->stepped_ns, trainer->pace.stepped_ns + books->offset_ns);
}

static void clear_due(struct books *books)
{
    struct trainer *trainer;

    DL_FOREACH(books->registry->trainers, trainer) {
        trainer->readers -= trainer->is_being_booked;
        trainer->is_being_booked = false;
    }
    table_clear(&books->due);
}

/* Returns how far back the job's records are needed. */
static int64_t gather_due(struct books *books)
{
    int64_t from_ns = books->began_ns,
            tail_ns = from_ns - MAX_TAIL_NS - books->registry->config->interval_ns;
    struct trainer *trainer;
    struct due_trainer *due;

    DL_FOREACH(books->registry->trainers, trainer)
        if (!is_closed(trainer))
            add_due(books, trainer);
    /* A process that returns to an earlier rank is two trainers, whose records make one account. */
    DL_FOREACH(books->registry->trainers, trainer)
        if ((due = find_due(books, trainer, false)))
            due->booked_until_ns =
                MAX(due->booked_until_ns, trainer->booking.until_ns + books->offset_ns);
    DL_FOREACH(books->registry->trainers, trainer)
        if (!is_closed(trainer) && (due = find_due(books, trainer, false))) {
            int64_t until_ns = due->booked_until_ns - books->offset_ns;
            bool has_news = trainer->has_stepped && trainer->pace.stepped_ns > until_ns;

            from_ns = MIN(from_ns, has_news ? until_ns : MAX(until_ns, tail_ns));
        }
    return MIN(books->began_ns - from_ns + SETTLE_NS, MAX_READ_NS);
}

static int join_history(void *context, struct verdict *verdict, error_text *error)
{
    struct books *books = context;
    int64_t now_ns = books->began_ns + books->offset_ns;

    return history_join(verdict, &books->book->verdict, &books->due,
                        books->is_closing ? INT64_MAX : now_ns - SETTLE_NS, now_ns - BOOKS_KEEP_NS,
                        error);
}

static struct rank_totals *totals_of(struct books *books, const struct rankscope_trainer *trainer,
                                     struct tenant *tenant)
{
    char key[MAX_JOB_BYTES + 32];
    int size = snprintf(key, sizeof(key), "%u %u %s", trainer->uid, trainer->rank, trainer->job);
    bool has_room = tenant->is_trusted || tenant->listed_ranks < MAX_TOTALS_OF_USER;
    struct rank_totals *totals = table_get(&books->totals, key, strnlen(key, (size_t)size),
                                           sizeof(*totals), has_room ? MAX_TOTALS : 0);

    if (totals && has_room && !totals->tenant) {
        totals->tenant = tenant;
        tenant->listed_ranks++;
        snprintf(totals->job, sizeof(totals->job), "%s", trainer->job);
        totals->uid = trainer->uid;
        totals->rank = trainer->rank;
    }
    return totals;
}

static void add_rows(struct books *books, const struct account *account)
{
    const struct trainer_key key = trainer_key_of(&account->trainer);
    const struct due_trainer *due = table_find(&books->due, &key, sizeof(key));
    struct rank_totals *totals;

    if (!due || account->first_new >= account->booked_count)
        return;
    totals = totals_of(books, &account->trainer, due->tenant);
    for (size_t i = account->first_new; totals && i < account->booked_count; i++) {
        const struct step_row *row = account_step(account, i);

        totals->steps++;
        totals->step = row->number;
        totals->wall_ns += row->wall_ns;
        totals->last_wall_ns = row->wall_ns;
        totals->stepped_ns = row->start_ns + row->wall_ns - books->offset_ns;
        for (int share = 0; share < SHARE_COUNT; share++)
            totals->shares_ns[share] += row->shares[share];
    }
}

static void count_lost_steps(struct books *books, struct trainer *trainer)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    const struct books_reader *reader;
    uint64_t count = trainer->steps.lost;
    struct rank_totals *totals;

    if (!count)
        return;
    trainer->steps.lost = 0;
    trainer->steps.unsaved += count;
    totals = totals_of(books, &described, trainer->tenant);
    if (totals) {
        totals->lost_steps += count;
        totals->seen_ns = monotonic_ns();
    }
    LL_FOREACH(books->readers, reader)
    if (reader->on_lost_steps)
        reader->on_lost_steps(reader->context, count);
}

/* For a trainer that no round will come to. */
static void give_up_steps(void *context, struct trainer *trainer)
{
    trainer->steps.lost += trainer->steps.unbooked;
    trainer->steps.unbooked = 0;
    count_lost_steps(context, trainer);
}

/* Takes its share of the round's new rows and lost steps, which may be of several trainers. */
static void move_steps(struct step_counts *steps, struct due_trainer *due)
{
    uint64_t booked = MIN(steps->unbooked, due->new_rows);
    uint64_t lost = MIN(steps->unbooked - booked, due->lost_steps);

    due->new_rows -= booked;
    due->lost_steps -= lost;
    steps->unbooked -= booked + lost;
    steps->unsaved += booked;
    steps->lost += lost;
}

static void note_trainer(struct books *books, struct trainer *trainer, struct due_trainer *due)
{
    const struct rankscope_trainer described = trainer_describe(trainer);
    struct rank_totals *totals = totals_of(books, &described, trainer->tenant);
    struct booking *booking = &trainer->booking;

    move_steps(&trainer->steps, due);
    count_lost_steps(books, trainer);
    if (totals) {
        if (totals->seen_ns != books->began_ns) {
            totals->is_running = false;
            totals->stepping = 0;
        }
        totals->is_running |= !trainer->exited_ns;
        totals->stepping += !trainer->exited_ns && trainer->has_stepped;
        totals->seen_ns = books->began_ns;
        totals->records += trainer->records - booking->records;
        totals->lost += trainer->lost - booking->lost;
    }
    *booking = (struct booking){
        .until_ns = due->booked_until_ns - books->offset_ns,
        .records = trainer->records,
        .lost = trainer->lost,
        .retired_ns = trainer->retired_ns < books->began_ns - SETTLE_NS ? trainer->retired_ns : 0,
    };
}

static void take_verdict(struct books *books)
{
    struct book *book = books->book;
    const struct books_reader *reader;
    struct trainer *trainer;

    verdict_free(&book->verdict);
    book->verdict = books->inquest.verdict;
    book->written_ns = books->began_ns;
    books->inquest.verdict = (struct verdict){0};
    BUFFER_EACH(struct account *const, account, &book->verdict.accounts)
        add_rows(books, *account);
    DL_FOREACH(books->registry->trainers, trainer) {
        struct due_trainer *due = find_due(books, trainer, false);

        if (due)
            note_trainer(books, trainer, due);
    }
    LL_FOREACH(books->readers, reader)
    if (reader->on_book)
        reader->on_book(reader->context, book);
}

void books_note_saved(struct books *books)
{
    struct trainer *trainer;
    struct process *process;

    DL_FOREACH(books->registry->trainers, trainer) {
        trainer->steps.unsaved = 0;
        DL_FOREACH(trainer->processes, process)
            agent_source_note_unsaved(&process->source);
    }
}

static void end_round(struct books *books)
{
    const struct books_reader *reader;

    if (!books->has_saver)
        books_note_saved(books);
    TABLE_EACH(book, book, &books->by_job)
        if (book->written_ns < books->round_ns - BOOKS_KEEP_NS) {
            verdict_free(&book->verdict);
            table_remove(&books->by_job, book);
        }
    TABLE_EACH(rank_totals, totals, &books->totals)
        if (totals->seen_ns < books->round_ns - BOOKS_KEEP_NS) {
            totals->tenant->listed_ranks--;
            table_remove(&books->totals, totals);
        }
    LL_FOREACH(books->readers, reader)
    if (reader->on_round)
        reader->on_round(reader->context);
}

static void next_job(struct books *books)
{
    for (books->book = NULL; !books->book && table_count(&books->waiting);) {
        struct entry *job = table_oldest(&books->waiting);
        const char *name = table_key(job);

        books->book = table_get(&books->by_job, name, strlen(name), sizeof(struct book), SIZE_MAX);
        table_remove(&books->waiting, job);
    }
    if (!books->book) {
        end_round(books);
        return;
    }
    books->began_ns = monotonic_ns();
    books->offset_ns = registry_clock_offset_ns(books->registry);
    inquest_judge(&books->inquest, table_key(books->book), gather_due(books), false);
}

static void on_done(void *context)
{
    struct books *books = context;

    /* After a failure, or if the wall clock was set meanwhile, the next round reads it all again.
     */
    if (books->inquest.result)
        log_warning(books->registry->log, "job %s: its steps are not booked yet: %s",
                    books->inquest.job, books->inquest.error.text);
    else if (books->offset_ns == registry_clock_offset_ns(books->registry))
        take_verdict(books);
    inquest_rest(&books->inquest);
    clear_due(books);
    next_job(books);
}

static void begin_round(struct books *books)
{
    const struct trainer *trainer;

    books->round_ns = monotonic_ns();
    DL_FOREACH(books->registry->trainers, trainer)
        if (!is_closed(trainer))
            table_get(&books->waiting, trainer->identity.job, strlen(trainer->identity.job),
                      sizeof(struct entry), SIZE_MAX);
    next_job(books);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    struct books *books = context;

    if (!books->book)
        begin_round(books);
}

static void wait_for_round(struct books *books)
{
    while (books->book && !event_base_loop(event_get_base(books->timer), EVLOOP_ONCE))
        continue;
}

void books_close(struct books *books)
{
    struct trainer *trainer;

    if (!books)
        return;
    event_del(books->timer);
    wait_for_round(books);
    collector_drain(books->inquest.service->collector, DRAIN_WITH_OPEN);
    /* A step that is read during the last round would come too late for it. */
    books->registry->is_stopping = true;
    books->is_closing = true;
    begin_round(books);
    wait_for_round(books);
    books->registry->is_stopping = false;
    DL_FOREACH(books->registry->trainers, trainer)
        if (trainer->exited_ns)
            give_up_steps(books, trainer);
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

int books_new(struct books **out, struct service *service, error_text *error)
{
    const struct timeval interval = timeval_of(service->registry->config->interval_ns);
    struct books *books = *out = calloc(1, sizeof(*books));
    int result;

    if (!books)
        return fail_memory(error);
    books->registry = service->registry;
    books->registry->on_forget = give_up_steps;
    books->registry->books = books;
    books->inquest = (struct inquest){.service = service,
                                      .on_done = on_done,
                                      .context = books,
                                      .amend = join_history,
                                      .viewer = {.sees_all = true}};
    result = inquest_open(&books->inquest, error);
    books->timer = event_new(service->collector->events, -1, EV_PERSIST, on_tick, books);
    return result || (books->timer && !event_add(books->timer, &interval)) ? result
                                                                           : fail_memory(error);
}

void books_free(struct books *books)
{
    if (!books)
        return;
    inquest_close(&books->inquest);
    books->registry->on_forget = NULL;
    books->registry->books = NULL;
    if (books->timer)
        event_free(books->timer);
    TABLE_EACH(book, book, &books->by_job)
        verdict_free(&book->verdict);
    table_clear(&books->by_job);
    table_clear(&books->totals);
    table_clear(&books->waiting);
    table_clear(&books->due);
    free(books);
}

void books_add_reader(struct books *books, struct books_reader *reader)
{
    LL_APPEND(books->readers, reader);
    books->has_saver |= reader->saves_rows;
}

const struct service *books_service(const struct books *books)
{
    return books->inquest.service;
}

const struct table *books_totals(const struct books *books)
{
    return &books->totals;
}

const struct table *books_by_job(const struct books *books)
{
    return &books->by_job;
}
