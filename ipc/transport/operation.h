/* A completion queue. It passes nng's finished I/O from nng's threads to the owning thread. */
#pragma once

#include <nng/nng.h>
#include <pthread.h>
#include <stdbool.h>

struct operation_queue {
    int event_fd;         /* readable once an operation has finished; the owner reads it */
    pthread_mutex_t lock; /* guards `finished` */
    struct operation *finished;
};

struct operation {
    struct operation_queue *queue;
    void *owner;
    nng_aio *aio;
    bool busy;                     /* set and cleared by the owner */
    struct operation *prev, *next; /* in the queue's `finished`; prev is NULL otherwise */
};

/*
 * Make a queue before any other use of nng, so that nng's threads start safely. This function and
 * operation_init() return nng's error code. Free the queue or the operation even on failure.
 */
int operation_queue_init(struct operation_queue *queue);
void operation_queue_free(struct operation_queue *queue);
/* The operation that finished first, or NULL. */
struct operation *operation_queue_take(struct operation_queue *queue);

int operation_init(struct operation *operation, struct operation_queue *queue, void *owner);
/*
 * Stops the operation and waits, and frees the stream that a `busy` accept or dial has produced.
 * Close a TLS stream first: its operations cannot always be cancelled.
 */
void operation_free(struct operation *operation);
