/* A detached thread for each errand. It shares only a socket with the monitor, so neither waits. */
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

struct errand {
    struct errand_order order;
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
    bool fits;

    pthread_mutex_lock(&running_lock);
    tally = table_get(&running, &tenant, sizeof(tenant), sizeof(*tally), SIZE_MAX);
    fits = tally && tally->threads + change <= MAX_THREADS_OF_USER;
    if (fits && !(tally->threads += change))
        table_remove(&running, tally);
    pthread_mutex_unlock(&running_lock);
    return fits;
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

static void release(struct errand *errand)
{
    if (errand->on_answer)
        event_free(errand->on_answer);
    close(errand->fd);
}

void errand_cancel(struct errand *errand)
{
    if (errand)
        release(errand);
    free(errand);
}

static void on_answer(evutil_socket_t fd, short what, void *context)
{
    struct errand *errand = context;
    size_t size = errand->order.size;
    bool has_come = recv(fd, errand->data, size, MSG_DONTWAIT) == (ssize_t)size;

    release(errand);
    errand->order.done(errand->order.context, has_come ? errand->data : NULL);
    free(errand);
}

/* The thread inherits the monitor's mask, which blocks every signal. */
static bool start_thread(const struct errand_order *order, int fd)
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

static struct errand *send_off(struct event_base *events, const struct errand_order *order)
{
    struct errand *errand;
    int ends[2];

    errand = malloc(sizeof(*errand) + order->size);
    if (!errand || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) {
        free(errand);
        return NULL;
    }
    errand->order = *order;
    errand->fd = ends[0];
    errand->on_answer = event_new(events, ends[0], EV_READ, on_answer, errand);
    if (errand->on_answer && !event_add(errand->on_answer, &(struct timeval){TIMEOUT_S, 0}) &&
        start_thread(order, ends[1]))
        return errand;
    close(ends[1]);
    errand_cancel(errand);
    return NULL;
}

struct errand *errand_start(struct event_base *events, const struct errand_order *order)
{
    struct errand *errand;

    if (!count_thread(order->tenant, 1))
        return NULL;
    errand = send_off(events, order);
    if (!errand)
        count_thread(order->tenant, -1);
    return errand;
}
