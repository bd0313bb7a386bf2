/*
 * Judges or saves a job on a thread. A trace of the past selects the trainers, flushes their
 * sources, and says what is missing. Its records are read only to save an incident.
 */
#include "plugin/watch/verdict_worker.h"

#include "plugin/core/events.h"
#include "plugin/service/trace.h"
#include "plugin/verdict/steps/codec.h"
#include "plugin/watch/incidents.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define NOTES_ARENA_BYTES MIB
/* Where the two share a CPU, the loop that empties the rings comes first. */
#define THREAD_NICENESS 7

static void drop_trace(struct verdict_worker *worker)
{
    traces_drop(worker->service, worker);
    worker->trace = NULL;
    buffer_free(&worker->trainers);
}

static void give_up(struct verdict_worker *worker)
{
    drop_trace(worker);
    eventfd_write(worker->done_fd, 1);
}

static int append_to_file(struct verdict_worker *worker, const struct buffer *bytes)
{
    if (worker->file_fd < 0)
        worker->file_fd = memfd_create("rankscope-incident", MFD_CLOEXEC);
    if (worker->file_fd < 0)
        return fail_errno(&worker->error, "cannot hold the trace in memory");
    if (bytes->size && write(worker->file_fd, bytes->data, bytes->size) != (ssize_t)bytes->size)
        return fail_memory(&worker->error);
    return 0;
}

static int save(struct verdict_worker *worker)
{
    struct buffer rows = {0};
    bool ok = true;

    BUFFER_EACH(struct rank_steps *const, rank, &worker->verdict.rank_list)
        ok = ok && rank_steps_append_to_trace(*rank, &rows);
    int result = ok && trace_append_end(&rows, NULL, 0) ? append_to_file(worker, &rows)
                                                        : fail_memory(&worker->error);
    buffer_free(&rows);
    if (result)
        return result;
    return incident_save(worker->service->registry->config, worker->file_fd,
                         outcome_names[worker->verdict.outcome], worker->viewer.uid,
                         &worker->container, worker->job, worker->path, &worker->error);
}

static int judge(struct verdict_worker *worker)
{
    struct verdict *verdict = &worker->verdict;

    verdict_join_ranks(verdict);
    if (worker->amend && !worker->amend(worker->context, verdict))
        return fail_memory(&worker->error);
    return verdict_judge(verdict, false, &worker->error);
}

static void *work(void *context)
{
    struct verdict_worker *worker = context;

    pthread_setname_np(pthread_self(), "rankscope-why");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS);
    worker->result = worker->is_saving ? save(worker) : judge(worker);
    eventfd_write(worker->done_fd, 1);
    return NULL;
}

static void start_thread(struct verdict_worker *worker)
{
    int result = pthread_create(&worker->thread, NULL, work, worker);

    worker->has_thread = !result;
    if (!result)
        return;
    worker->result = fail(&worker->error, -result, "cannot start a thread: %s", strerror(result));
    give_up(worker);
}

static void join_thread(struct verdict_worker *worker)
{
    if (worker->has_thread)
        pthread_join(worker->thread, NULL);
    worker->has_thread = false;
}

static void on_thread(evutil_socket_t fd, short what, void *context)
{
    struct verdict_worker *worker = context;

    eventfd_read(fd, &(eventfd_t){0});
    join_thread(worker);
    if (!worker->result)
        BUFFER_EACH(struct trainer *const, trainer, &worker->trainers)
            step_table_note_verdict(worker->table, *trainer, &worker->verdict);
    buffer_free(&worker->trainers);
    worker->is_busy = false;
    worker->on_done(worker->context);
}

/* Through the timer, so that the rings and the clients have their turn. */
static void go_on_soon(void *context)
{
    timer_add(((struct verdict_worker *)context)->on_turn, 0);
}

static void start_trace(struct verdict_worker *worker, bool stacks)
{
    Rankscope__V1__StartTrace request = RANKSCOPE__V1__START_TRACE__INIT;
    uint64_t id;

    request.job = worker->job;
    request.stacks = stacks;
    request.step_rows = !stacks;
    request.no_records = !worker->most_bytes;
    request.window_case = stacks ? RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS
                                 : RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    request.duration_ns = (uint64_t)(stacks ? STACKS_MOMENT_NS : worker->last_ns);
    worker->viewer.sees_foreign_names = true;
    worker->stage = stacks ? WORKER_SAMPLING : WORKER_MARKING;
    worker->result =
        trace_start_own(worker->service, worker, &worker->viewer, &request, &id, &worker->error);
    if (worker->result) {
        give_up(worker);
        return;
    }
    worker->trace = trace_find(worker->service, worker, id);
    worker->is_reading = false;
    if (trace_is_closed(worker->trace))
        go_on_soon(worker);
    else
        trace_notify_closed(worker->trace, go_on_soon, worker);
}

/* Once before a trace is read, and again only if the file has grown beyond that estimate. */
static void keep_within_limit(struct verdict_worker *worker)
{
    uint64_t size = worker->file_fd < 0 ? 0 : (uint64_t)lseek(worker->file_fd, 0, SEEK_CUR);
    uint64_t room = worker->most_bytes - MIN(size, worker->most_bytes);

    /* The moment of stacks comes first, and must leave room for the past. */
    if (!worker->is_reading || !room)
        trace_shorten(worker->trace, room / (worker->stage == WORKER_SAMPLING ? 4 : 1));
    worker->is_reading = true;
}

static void add_notes(struct verdict_worker *worker, const Rankscope__V1__TracePage *page)
{
    for (size_t i = 0; i < page->n_notes; i++)
        verdict_note_input(&worker->verdict, page->notes[i]);
}

static void read_page(struct verdict_worker *worker, struct arena *arena)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct buffer data = {0};

    keep_within_limit(worker);
    worker->result = trace_read(worker->trace, &data, arena, &page, &worker->error);
    if (!worker->result)
        worker->result = append_to_file(worker, &data);
    buffer_free(&data);
    if (worker->result) {
        give_up(worker);
    } else if (!page.last) {
        go_on_soon(worker);
    } else if (worker->stage == WORKER_SAMPLING) {
        add_notes(worker, &page);
        start_trace(worker, false);
    } else {
        worker->trace = NULL;
        start_thread(worker);
    }
}

static bool begin_copying(struct verdict_worker *worker, struct arena *arena)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;

    if (!trace_list_trainers(worker->trace, &worker->trainers, arena, &page))
        return false;
    add_notes(worker, &page);
    worker->stage = WORKER_COPYING;
    return true;
}

static bool copy_trainer(struct verdict_worker *worker, struct trainer *trainer)
{
    struct rank_steps *rank = step_table_take(worker->table, trainer, DEFAULT_WINDOW);

    if (rank && buffer_append(&worker->verdict.rank_list, &rank, sizeof(void *)))
        return true;
    rank_steps_free(rank);
    return false;
}

static void copy_next(struct verdict_worker *worker, struct arena *arena)
{
    size_t copied = BUFFER_COUNT(&worker->verdict.rank_list, void *);
    bool ok = worker->stage == WORKER_COPYING || begin_copying(worker, arena);

    if (ok && copied == BUFFER_COUNT(&worker->trainers, void *)) {
        start_thread(worker);
    } else if (ok && copy_trainer(worker, ((struct trainer **)worker->trainers.data)[copied])) {
        go_on_soon(worker);
    } else {
        worker->result = fail_memory(&worker->error);
        give_up(worker);
    }
}

static void on_turn(evutil_socket_t fd, short what, void *context)
{
    struct verdict_worker *worker = context;
    struct arena arena;

    arena_init(&arena, NOTES_ARENA_BYTES);
    if (worker->stage == WORKER_SAMPLING || worker->stage == WORKER_SAVING)
        read_page(worker, &arena);
    else
        copy_next(worker, &arena);
    arena_release(&arena);
}

void verdict_worker_rest(struct verdict_worker *worker)
{
    drop_trace(worker);
    verdict_free(&worker->verdict);
    worker->verdict = (struct verdict){0};
    close_if_open(worker->file_fd);
    worker->file_fd = -1;
}

void verdict_worker_judge(struct verdict_worker *worker, const char *job, int64_t last_ns,
                          bool stacks)
{
    verdict_worker_rest(worker);
    snprintf(worker->job, sizeof(worker->job), "%s", job);
    worker->last_ns = last_ns;
    worker->has_stacks = stacks;
    worker->is_saving = false;
    worker->is_busy = true;
    start_trace(worker, stacks);
}

void verdict_worker_save(struct verdict_worker *worker)
{
    worker->is_saving = worker->is_busy = true;
    worker->stage = WORKER_SAVING;
    go_on_soon(worker);
}

int verdict_worker_open(struct verdict_worker *worker, error_text *error)
{
    struct event_base *events = worker->service->events;

    worker->file_fd = -1;
    worker->done_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (worker->done_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    worker->on_turn = evtimer_new(events, on_turn, worker);
    worker->on_thread = event_new(events, worker->done_fd, EV_READ | EV_PERSIST, on_thread, worker);
    if (!worker->on_turn || !worker->on_thread || event_add(worker->on_thread, NULL))
        return fail_memory(error);
    return 0;
}

void verdict_worker_close(struct verdict_worker *worker)
{
    join_thread(worker);
    verdict_worker_rest(worker);
    event_destroy(worker->on_turn);
    event_destroy(worker->on_thread);
    close_if_open(worker->done_fd);
}
