/* The monitor as a client of its own service. */
#include "plugin/watch/verdict_worker.h"

#include "plugin/service/trace.h"
#include "plugin/watch/incidents.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define NOTES_ARENA_BYTES MIB
/* Where the two share a CPU, the loop that empties the rings comes first. */
#define THREAD_NICENESS 7

static void finish(struct verdict_worker *verdict_worker)
{
    traces_drop(verdict_worker->service, verdict_worker);
    verdict_worker->trace = NULL;
    eventfd_write(verdict_worker->done_fd, 1);
}

static void *work(void *context)
{
    struct verdict_worker *verdict_worker = context;
    char path[64];

    pthread_setname_np(pthread_self(), "rankscope-why");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", verdict_worker->copy_fd);
    verdict_worker->result =
        verdict_worker->is_saving
            ? incident_save(verdict_worker->service->registry->config, verdict_worker->copy_fd,
                            outcome_names[verdict_worker->verdict.outcome],
                            verdict_worker->viewer.uid, &verdict_worker->container,
                            verdict_worker->job, verdict_worker->path, &verdict_worker->error)
            : verdict_read(&verdict_worker->verdict, (const char *const[]){path}, 1, 1, NULL,
                           &verdict_worker->error);
    if (!verdict_worker->result && verdict_worker->amend)
        verdict_worker->result = verdict_worker->amend(
            verdict_worker->context, &verdict_worker->verdict, &verdict_worker->error);
    eventfd_write(verdict_worker->done_fd, 1);
    return NULL;
}

static void start_thread(struct verdict_worker *verdict_worker)
{
    int result = pthread_create(&verdict_worker->thread, NULL, work, verdict_worker);

    verdict_worker->has_thread = !result;
    if (!result)
        return;
    verdict_worker->result =
        fail(&verdict_worker->error, -result, "cannot start a thread: %s", strerror(result));
    finish(verdict_worker);
}

static void join_thread(struct verdict_worker *verdict_worker)
{
    if (verdict_worker->has_thread)
        pthread_join(verdict_worker->thread, NULL);
    verdict_worker->has_thread = false;
}

static void on_thread(evutil_socket_t fd, short what, void *context)
{
    struct verdict_worker *verdict_worker = context;

    eventfd_read(fd, &(eventfd_t){0});
    join_thread(verdict_worker);
    verdict_worker->is_busy = false;
    verdict_worker->on_done(verdict_worker->context);
}

/* Through the timer, so that the rings and the clients have their turn between pages. */
static void read_soon(void *context)
{
    event_add(((struct verdict_worker *)context)->on_page, &(struct timeval){0});
}

static void start_trace(struct verdict_worker *verdict_worker, bool stacks)
{
    Rankscope__V1__StartTrace request = RANKSCOPE__V1__START_TRACE__INIT;
    uint64_t id;

    request.job = verdict_worker->job;
    request.stacks = stacks;
    request.window_case = stacks ? RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS
                                 : RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    request.duration_ns = (uint64_t)(stacks ? STACKS_MOMENT_NS : verdict_worker->last_ns);
    verdict_worker->viewer.sees_foreign_names = true;
    verdict_worker->last_ns = stacks ? verdict_worker->last_ns : 0;
    verdict_worker->result =
        trace_start_own(verdict_worker->service, verdict_worker, &verdict_worker->viewer, &request,
                        &id, &verdict_worker->error);
    if (verdict_worker->result) {
        finish(verdict_worker);
        return;
    }
    verdict_worker->trace = trace_find(verdict_worker->service, verdict_worker, id);
    verdict_worker->is_reading = false;
    if (trace_is_closed(verdict_worker->trace))
        read_soon(verdict_worker);
    else
        trace_notify(verdict_worker->trace, read_soon, verdict_worker);
}

/* Once before a trace is read, and again only if the copy has grown beyond that estimate. */
static void keep_within_limit(struct verdict_worker *verdict_worker)
{
    uint64_t size = (uint64_t)lseek(verdict_worker->copy_fd, 0, SEEK_CUR);
    uint64_t room = verdict_worker->most_bytes - MIN(size, verdict_worker->most_bytes);

    /* The moment of stacks comes first, and must leave room for the past. */
    if (verdict_worker->most_bytes && (!verdict_worker->is_reading || !room))
        trace_shorten(verdict_worker->trace, room / (verdict_worker->last_ns ? 4 : 1));
    verdict_worker->is_reading = true;
}

static void on_page(evutil_socket_t fd, short what, void *context)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct verdict_worker *verdict_worker = context;
    struct buffer data = {0};
    struct arena arena;

    keep_within_limit(verdict_worker);
    arena_init(&arena, NOTES_ARENA_BYTES);
    verdict_worker->result =
        trace_read(verdict_worker->trace, &data, &arena, &page, &verdict_worker->error);
    if (!verdict_worker->result && data.size &&
        write(verdict_worker->copy_fd, data.data, data.size) != (ssize_t)data.size)
        verdict_worker->result = fail_memory(&verdict_worker->error);
    buffer_free(&data);
    arena_release(&arena);
    if (verdict_worker->result)
        finish(verdict_worker);
    else if (!page.last)
        read_soon(verdict_worker);
    else if (verdict_worker->last_ns)
        start_trace(verdict_worker, false);
    else
        start_thread(verdict_worker);
}

void verdict_worker_rest(struct verdict_worker *verdict_worker)
{
    verdict_free(&verdict_worker->verdict);
    if (verdict_worker->copy_fd >= 0)
        close(verdict_worker->copy_fd);
    verdict_worker->copy_fd = -1;
}

void verdict_worker_judge(struct verdict_worker *verdict_worker, const char *job, int64_t last_ns,
                          bool stacks)
{
    verdict_worker_rest(verdict_worker);
    snprintf(verdict_worker->job, sizeof(verdict_worker->job), "%s", job);
    verdict_worker->last_ns = last_ns;
    verdict_worker->has_stacks = stacks;
    verdict_worker->is_saving = false;
    verdict_worker->is_busy = true;
    verdict_worker->copy_fd = memfd_create("rankscope-trace", MFD_CLOEXEC);
    if (verdict_worker->copy_fd >= 0) {
        start_trace(verdict_worker, stacks);
        return;
    }
    verdict_worker->result = fail_errno(&verdict_worker->error, "cannot hold the trace in memory");
    finish(verdict_worker);
}

void verdict_worker_save(struct verdict_worker *verdict_worker)
{
    verdict_worker->is_saving = verdict_worker->is_busy = true;
    start_thread(verdict_worker);
}

int verdict_worker_open(struct verdict_worker *verdict_worker, error_text *error)
{
    struct event_base *events = verdict_worker->service->events;

    verdict_worker->copy_fd = -1;
    verdict_worker->done_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (verdict_worker->done_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    verdict_worker->on_page = evtimer_new(events, on_page, verdict_worker);
    verdict_worker->on_thread =
        event_new(events, verdict_worker->done_fd, EV_READ | EV_PERSIST, on_thread, verdict_worker);
    return verdict_worker->on_page && verdict_worker->on_thread &&
                   !event_add(verdict_worker->on_thread, NULL)
               ? 0
               : fail_memory(error);
}

void verdict_worker_close(struct verdict_worker *verdict_worker)
{
    join_thread(verdict_worker);
    traces_drop(verdict_worker->service, verdict_worker);
    verdict_worker_rest(verdict_worker);
    if (verdict_worker->on_page)
        event_free(verdict_worker->on_page);
    if (verdict_worker->on_thread)
        event_free(verdict_worker->on_thread);
    if (verdict_worker->done_fd >= 0)
        close(verdict_worker->done_fd);
}
