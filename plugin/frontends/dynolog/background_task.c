/* A detached thread for each background task. It shares only a socket with the monitor, so neither
 * waits. */
#include "plugin/frontends/dynolog/background_task.h"

#include "proto/util/table.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_THREADS_OF_USER 16
#define TIMEOUT_S 3

struct background_task {
    struct background_task_options order;
    struct event *on_answer;
    int fd;
    alignas(max_align_t) char data[];
};

struct runner {
    void (*work)(void *data);
    tenant_id tenant;
    size_t size;
    int fd;
    alignas(max_align_t) char data[];
};

/* How many threads each user has. It is not the monitor's, as they may outlive that. */
static struct table running;
static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;

/* False, and nothing changes, if the user has no room for another thread. */
static bool count_thread(tenant_id tenant, int change)
{
    struct tally {
        struct entry entry;
        int threads;
    } * tally;
    bool ok;

    pthread_mutex_lock(&running_lock);
    tally = table_get(&running, &tenant, sizeof(tenant), sizeof(*tally), SIZE_MAX);
    ok = tally && tally->threads + change <= MAX_THREADS_OF_USER;
    if (ok && !(tally->threads += change))
        table_remove(&running, tally);
    pthread_mutex_unlock(&running_lock);
    return ok;
}

static void *run(void *context)
{
    struct runner *runner = context;

    runner->work(runner->data);
    count_thread(runner->tenant, -1);
    send(runner->fd, runner->data, runner->size, MSG_NOSIGNAL);
    close(runner->fd);
    free(runner);
    return NULL;
}

static void release(struct background_task *task)
{
    if (task->on_answer)
        event_free(task->on_answer);
    close(task->fd);
}

void background_task_cancel(struct background_task *task)
{
    if (task)
        release(task);
    free(task);
}

static void on_answer(evutil_socket_t fd, short what, void *context)
{
    struct background_task *task = context;
    size_t size = task->order.size;
    bool has_come = recv(fd, task->data, size, MSG_DONTWAIT) == (ssize_t)size;

    release(task);
    task->order.done(task->order.context, has_come ? task->data : NULL);
    free(task);
}

/* The thread inherits the monitor's mask, which blocks every signal. */
static bool start_thread(const struct background_task_options *order, int fd)
{
    struct runner *runner = malloc(sizeof(*runner) + order->size);
    pthread_t thread;

    if (!runner)
        return false;
    *runner = (struct runner){
        .work = order->work, .tenant = order->tenant, .size = order->size, .fd = fd};
    memcpy(runner->data, order->data, order->size);
    if (pthread_create(&thread, NULL, run, runner)) {
        free(runner);
        return false;
    }
    pthread_detach(thread);
    return true;
}

static struct background_task *send_off(struct event_base *events,
                                        const struct background_task_options *order)
{
    struct background_task *task;
    int ends[2];

    task = malloc(sizeof(*task) + order->size);
    if (!task || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) {
        free(task);
        return NULL;
    }
    task->order = *order;
    task->fd = ends[0];
    task->on_answer = event_new(events, ends[0], EV_READ, on_answer, task);
    if (task->on_answer && !event_add(task->on_answer, &(struct timeval){TIMEOUT_S, 0}) &&
        start_thread(order, ends[1]))
        return task;
    close(ends[1]);
    background_task_cancel(task);
    return NULL;
}

struct background_task *background_task_start(struct event_base *events,
                                              const struct background_task_options *order)
{
    struct background_task *task;

    if (!count_thread(order->tenant, 1))
        return NULL;
    task = send_off(events, order);
    if (!task)
        count_thread(order->tenant, -1);
    return task;
}
