/* The queue of finished operations. */
#include "ipc/transport/operation.h"

#include "proto/util/base.h"
#include "proto/util/signals.h"

#include <sys/eventfd.h>
#include <utlist.h>

/* The only code of ours that runs on nng's threads. */
static void on_finished(void *argument)
{
    struct operation *operation = argument;
    struct operation_queue *queue = operation->queue;

    pthread_mutex_lock(&queue->lock);
    DL_APPEND(queue->finished, operation);
    pthread_mutex_unlock(&queue->lock);
    eventfd_write(queue->event_fd, 1);
}

/* Removes `operation` from the queue if it is there. NULL stands for the first. */
static struct operation *take(struct operation_queue *queue, struct operation *operation)
{
    pthread_mutex_lock(&queue->lock);
    operation = operation ?: queue->finished;
    if (operation && operation->prev) {
        DL_DELETE(queue->finished, operation);
        operation->prev = NULL;
    }
    pthread_mutex_unlock(&queue->lock);
    return operation;
}

int operation_queue_init(struct operation_queue *queue)
{
    static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
    sigset_t signals;
    nng_aio *aio;

    *queue = (struct operation_queue){.event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    pthread_mutex_init(&queue->lock, NULL);
    if (queue->event_fd < 0)
        return NNG_ENOFILES;
    /* nng's first call starts threads with the caller's signal mask, and is not thread-safe. */
    pthread_mutex_lock(&start_lock);
    signals_block(&signals);
    int result = nng_aio_alloc(&aio, NULL, NULL);
    signals_restore(&signals);
    pthread_mutex_unlock(&start_lock);
    if (!result)
        nng_aio_free(aio);
    return result;
}

void operation_queue_free(struct operation_queue *queue)
{
    close_if_open(queue->event_fd);
    pthread_mutex_destroy(&queue->lock);
}

struct operation *operation_queue_take(struct operation_queue *queue)
{
    return take(queue, NULL);
}

int operation_init(struct operation *operation, struct operation_queue *queue, void *owner)
{
    *operation = (struct operation){.queue = queue, .owner = owner};
    int result = nng_aio_alloc(&operation->aio, on_finished, operation);
    if (!result)
        nng_aio_set_timeout(operation->aio, NNG_DURATION_INFINITE);
    return result;
}

void operation_free(struct operation *operation)
{
    if (!operation->aio)
        return;
    nng_aio_stop(operation->aio);
    if (operation->busy && !nng_aio_result(operation->aio))
        nng_stream_free(nng_aio_get_output(operation->aio, 0));
    take(operation->queue, operation);
    nng_aio_free(operation->aio);
    operation->aio = NULL;
}
