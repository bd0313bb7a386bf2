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

static void finish(struct inquest *inquest)
{
    traces_drop(inquest->service, inquest);
    inquest->trace = NULL;
    eventfd_write(inquest->done_fd, 1);
}

static void *work(void *context)
{
    struct inquest *inquest = context;
    char path[64];

    pthread_setname_np(pthread_self(), "rankscope-why");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", inquest->copy_fd);
    inquest->result =
        inquest->is_saving
            ? incident_save(inquest->service->registry->config, inquest->copy_fd,
                            outcome_names[inquest->verdict.outcome], inquest->viewer.uid,
                            &inquest->container, inquest->job, inquest->path, &inquest->error)
            : verdict_read(&inquest->verdict, (const char *const[]){path}, 1, 1, NULL,
                           &inquest->error);
    if (!inquest->result && inquest->amend)
        inquest->result = inquest->amend(inquest->context, &inquest->verdict, &inquest->error);
    eventfd_write(inquest->done_fd, 1);
    return NULL;
}

static void start_thread(struct inquest *inquest)
{
    int result = pthread_create(&inquest->thread, NULL, work, inquest);

    inquest->has_thread = !result;
    if (!result)
        return;
    inquest->result = fail(&inquest->error, -result, "cannot start a thread: %s", strerror(result));
    finish(inquest);
}

static void join_thread(struct inquest *inquest)
{
    if (inquest->has_thread)
        pthread_join(inquest->thread, NULL);
    inquest->has_thread = false;
}

static void on_thread(evutil_socket_t fd, short what, void *context)
{
    struct inquest *inquest = context;

    eventfd_read(fd, &(eventfd_t){0});
    join_thread(inquest);
    inquest->is_busy = false;
    inquest->on_done(inquest->context);
}

/* Through the timer, so that the rings and the clients have their turn between pages. */
static void read_soon(void *context)
{
    event_add(((struct inquest *)context)->on_page, &(struct timeval){0});
}

static void start_trace(struct inquest *inquest, bool stacks)
{
    Rankscope__V1__StartTrace request = RANKSCOPE__V1__START_TRACE__INIT;
    uint64_t id;

    request.job = inquest->job;
    request.stacks = stacks;
    request.window_case = stacks ? RANKSCOPE__V1__START_TRACE__WINDOW_DURATION_NS
                                 : RANKSCOPE__V1__START_TRACE__WINDOW_LAST_NS;
    request.duration_ns = (uint64_t)(stacks ? STACKS_MOMENT_NS : inquest->last_ns);
    inquest->viewer.sees_foreign_names = true;
    inquest->last_ns = stacks ? inquest->last_ns : 0;
    inquest->result = trace_start_own(inquest->service, inquest, &inquest->viewer, &request, &id,
                                      &inquest->error);
    if (inquest->result) {
        finish(inquest);
        return;
    }
    inquest->trace = trace_find(inquest->service, inquest, id);
    inquest->is_reading = false;
    if (trace_is_closed(inquest->trace))
        read_soon(inquest);
    else
        trace_notify(inquest->trace, read_soon, inquest);
}

/* Once before a trace is read, and again only if the copy has grown beyond that estimate. */
static void keep_within_limit(struct inquest *inquest)
{
    uint64_t size = (uint64_t)lseek(inquest->copy_fd, 0, SEEK_CUR);
    uint64_t room = inquest->most_bytes - MIN(size, inquest->most_bytes);

    /* The moment of stacks comes first, and must leave room for the past. */
    if (inquest->most_bytes && (!inquest->is_reading || !room))
        trace_shorten(inquest->trace, room / (inquest->last_ns ? 4 : 1));
    inquest->is_reading = true;
}

static void on_page(evutil_socket_t fd, short what, void *context)
{
    Rankscope__V1__TracePage page = RANKSCOPE__V1__TRACE_PAGE__INIT;
    struct inquest *inquest = context;
    struct buffer data = {0};
    struct arena arena;

    keep_within_limit(inquest);
    arena_init(&arena, NOTES_ARENA_BYTES);
    inquest->result = trace_read(inquest->trace, &data, &arena, &page, &inquest->error);
    if (!inquest->result && data.size &&
        write(inquest->copy_fd, data.data, data.size) != (ssize_t)data.size)
        inquest->result = fail_memory(&inquest->error);
    buffer_free(&data);
    arena_release(&arena);
    if (inquest->result)
        finish(inquest);
    else if (!page.last)
        read_soon(inquest);
    else if (inquest->last_ns)
        start_trace(inquest, false);
    else
        start_thread(inquest);
}

void inquest_rest(struct inquest *inquest)
{
    verdict_free(&inquest->verdict);
    if (inquest->copy_fd >= 0)
        close(inquest->copy_fd);
    inquest->copy_fd = -1;
}

void inquest_judge(struct inquest *inquest, const char *job, int64_t last_ns, bool stacks)
{
    inquest_rest(inquest);
    snprintf(inquest->job, sizeof(inquest->job), "%s", job);
    inquest->last_ns = last_ns;
    inquest->has_stacks = stacks;
    inquest->is_saving = false;
    inquest->is_busy = true;
    inquest->copy_fd = memfd_create("rankscope-trace", MFD_CLOEXEC);
    if (inquest->copy_fd >= 0) {
        start_trace(inquest, stacks);
        return;
    }
    inquest->result = fail_errno(&inquest->error, "cannot hold the trace in memory");
    finish(inquest);
}

void inquest_save(struct inquest *inquest)
{
    inquest->is_saving = inquest->is_busy = true;
    start_thread(inquest);
}

int inquest_open(struct inquest *inquest, error_text *error)
{
    struct event_base *events = inquest->service->collector->events;

    inquest->copy_fd = -1;
    inquest->done_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (inquest->done_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    inquest->on_page = evtimer_new(events, on_page, inquest);
    inquest->on_thread =
        event_new(events, inquest->done_fd, EV_READ | EV_PERSIST, on_thread, inquest);
    return inquest->on_page && inquest->on_thread && !event_add(inquest->on_thread, NULL)
               ? 0
               : fail_memory(error);
}

void inquest_close(struct inquest *inquest)
{
    join_thread(inquest);
    traces_drop(inquest->service, inquest);
    inquest_rest(inquest);
    if (inquest->on_page)
        event_free(inquest->on_page);
    if (inquest->on_thread)
        event_free(inquest->on_thread);
    if (inquest->done_fd >= 0)
        close(inquest->done_fd);
}
