/* Reads a job's trace from the monitor's own service, and judges or saves it on a thread. */
#include "plugin/watch/verdict_worker.h"

#include "plugin/core/events.h"
#include "plugin/service/trace.h"
#include "plugin/watch/incidents.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define NOTES_ARENA_BYTES MIB
/* Where the two share a CPU, the loop that empties the rings comes first. */
#define THREAD_NICENESS 7

static void finish(struct verdict_worker *worker)
{
    traces_drop(worker->service, worker);
    worker->trace = NULL;
    eventfd_write(worker->done_fd, 1);
}

static void *work(void *context)
{
    struct verdict_worker *worker = context;
    char path[64];

    pthread_setname_np(pthread_self(), "rankscope-why");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", worker->copy_fd);
    worker->result =
        worker->is_saving
            ? incident_save(worker->service->registry->config, worker->copy_fd,
                            outcome_names[worker->verdict.outcome], worker->viewer.uid,
                            &worker->container, worker->job, worker->path, &worker->error)
            : verdict_read(&worker->verdict, (const char *const[]){path}, 1, 1, NULL,
                           &worker->error);
    if (!worker->result && worker->amend)
        worker->result = worker->amend(worker->context, &worker->verdict, &worker->error);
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
    finish(worker);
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
    worker->is_busy = false;
    worker->on_done(worker->context);
}

/* Through the timer, so that the rings and the clients have their turn between pages. */
static void read_soon(void *context)
{
    timer_add(((struct verdict_worker *)context)->on_page, 0);
}

static void start_trace(struct verdict_worker *worker, bool stacks)
{
    Rankscope__V1__StartTrace request = RANKSCOPE__V1__START_TRACE__INIT;
    uint64_t id;

    request.job = worker->job;
    request.stacks = stacks;
    request.window_case = stacks ? RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS
                                 : RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    request.duration_ns = (uint64_t)(stacks ? STACKS_MOMENT_NS : worker->last_ns);
    worker->viewer.sees_foreign_names = true;
    worker->last_ns = stacks ? worker->last_ns : 0;
    worker->result =
        trace_start_own(worker->service, worker, &worker->viewer, &request, &id, &worker->error);
    if (worker->result) {
        finish(worker);
        return;
    }
    worker->trace = trace_find(worker->service, worker, id);
    worker->is_reading = false;
    if (trace_is_closed(worker->trace))
        read_soon(worker);
    else
        trace_notify_closed(worker->trace, read_soon, worker);
}

/* Once before a trace is read, and again only if the copy has grown beyond that estimate. */
static void keep_within_limit(struct verdict_worker *worker)
{
    uint64_t size = (uint64_t)lseek(worker->copy_fd, 0, SEEK_CUR);
    uint64_t room = worker->most_bytes - MIN(size, worker->most_bytes);

    /* The moment of stacks comes first, and must leave room for the past. */
    if (worker->most_bytes && (!worker->is_reading || !room))
        trace_shorten(worker->trace, room / (worker->last_ns ? 4 : 1));
    worker->is_reading = true;
}

static void on_page(evutil_socket_t fd, short what, void *context)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct verdict_worker *worker = context;
    struct buffer data = {0};
    struct arena arena;

    keep_within_limit(worker);
    arena_init(&arena, NOTES_ARENA_BYTES);
    worker->result = trace_read(worker->trace, &data, &arena, &page, &worker->error);
    if (!worker->result && data.size &&
        write(worker->copy_fd, data.data, data.size) != (ssize_t)data.size)
        worker->result = fail_memory(&worker->error);
    buffer_free(&data);
    arena_release(&arena);
    if (worker->result)
        finish(worker);
    else if (!page.last)
        read_soon(worker);
    else if (worker->last_ns)
        start_trace(worker, false);
    else
        start_thread(worker);
}

void verdict_worker_rest(struct verdict_worker *worker)
{
    verdict_free(&worker->verdict);
    close_if_open(worker->copy_fd);
    worker->copy_fd = -1;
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
    worker->copy_fd = memfd_create("rankscope-trace", MFD_CLOEXEC);
    if (worker->copy_fd >= 0) {
        start_trace(worker, stacks);
        return;
    }
    worker->result = fail_errno(&worker->error, "cannot hold the trace in memory");
    finish(worker);
}

void verdict_worker_save(struct verdict_worker *worker)
{
    worker->is_saving = worker->is_busy = true;
    start_thread(worker);
}

int verdict_worker_open(struct verdict_worker *worker, error_text *error)
{
    struct event_base *events = worker->service->events;

    worker->copy_fd = -1;
    worker->done_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (worker->done_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    worker->on_page = evtimer_new(events, on_page, worker);
    worker->on_thread = event_new(events, worker->done_fd, EV_READ | EV_PERSIST, on_thread, worker);
    if (!worker->on_page || !worker->on_thread || event_add(worker->on_thread, NULL))
        return fail_memory(error);
    return 0;
}

void verdict_worker_close(struct verdict_worker *worker)
{
    join_thread(worker);
    traces_drop(worker->service, worker);
    verdict_worker_rest(worker);
    event_destroy(worker->on_page);
    event_destroy(worker->on_thread);
    close_if_open(worker->done_fd);
}
