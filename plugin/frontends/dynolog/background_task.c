/* Runs each task on a detached thread, which shares only a socket with the monitor. */
#include "plugin/frontends/dynolog/background_task.h"

#include "plugin/core/events.h"
#include "proto/util/table.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_THREADS_OF_USER 16
#define TIMEOUT_NS (3 * SECOND_NS)

/* The event loop and the thread each have a copy of this struct, and one end of a socket pair. */
struct background_task {
    struct background_task_options options;
    struct event *event; /* NULL in the thread's copy */
    int fd;
    alignas(max_align_t) char data[];
};

struct thread_count {
    struct entry entry;
    int threads;
};

/* Of struct thread_count, by tenant. It is global because the threads may outlive the monitor. */
static struct table thread_counts;
static pthread_mutex_t thread_counts_lock = PTHREAD_MUTEX_INITIALIZER;

/* Adds `change` to the tenant's thread count. Fails, with no change, if that exceeds the limit. */
static int count_thread(tenant_id tenant, int change)
{
    int result = -EAGAIN;

    pthread_mutex_lock(&thread_counts_lock);
    struct thread_count *count =
        table_get(&thread_counts, &tenant, sizeof(tenant), sizeof(*count), SIZE_MAX);
    if (count && count->threads + change <= MAX_THREADS_OF_USER) {
        result = 0;
        count->threads += change;
        if (!count->threads)
            table_remove(&thread_counts, count);
    }
    pthread_mutex_unlock(&thread_counts_lock);
    return result;
}

static void *run(void *context)
{
    struct background_task *task = context;

    task->options.work(task->data);
    count_thread(task->options.tenant, -1);
    send(task->fd, task->data, task->options.size, MSG_NOSIGNAL);
    close(task->fd);
    free(task);
    return NULL;
}

void background_task_cancel(struct background_task *task)
{
    if (!task)
        return;
    event_destroy(task->event);
    close(task->fd);
    free(task);
}

static void on_done(evutil_socket_t fd, short what, void *context)
{
    struct background_task *task = context;
    size_t size = task->options.size;
    bool is_finished = recv(fd, task->data, size, MSG_DONTWAIT) == (ssize_t)size;

    task->options.done(task->options.context, is_finished ? task->data : NULL);
    background_task_cancel(task);
}

/* On success the thread owns `fd`. It inherits the monitor's signal mask, which blocks them all. */
static int start_thread(const struct background_task_options *options, int fd)
{
    struct background_task *worker = malloc(sizeof(*worker) + options->size);
    pthread_t thread;

    if (!worker)
        return -ENOMEM;
    *worker = (struct background_task){.options = *options, .fd = fd};
    memcpy(worker->data, options->data, options->size);
    if (pthread_create(&thread, NULL, run, worker)) {
        free(worker);
        return -EAGAIN;
    }
    pthread_detach(thread);
    return 0;
}

struct background_task *background_task_start(struct event_base *events,
                                              const struct background_task_options *options)
{
    int ends[2];

    if (count_thread(options->tenant, 1))
        return NULL;
    struct background_task *task = malloc(sizeof(*task) + options->size);
    if (!task || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) {
        free(task);
        goto uncount;
    }
    task->options = *options;
    task->fd = ends[0];
    task->event = event_new(events, ends[0], EV_READ, on_done, task);
    if (!timer_add(task->event, TIMEOUT_NS) && !start_thread(options, ends[1]))
        return task;
    close(ends[1]);
    background_task_cancel(task);
uncount:
    count_thread(options->tenant, -1);
    return NULL;
}
