/* This node's trainers, running and recently exited, and the store that holds their records. */
#pragma once

#include "plugin/core/config.h"
#include "plugin/core/containers.h"
#include "plugin/core/log.h"
#include "plugin/core/trainer.h"

#include <limits.h>
#include <utlist.h>

/* Visits each element of a utlist.h list as `type *name`. The body must not remove `name`. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared. */
#define LIST_EACH(type, name, head) for (type *name = (head); name; name = name->next)

/*
 * How a higher layer keeps state of its own for each trainer, and is notified of its events. Every
 * callback is optional. They are called in the order in which the observers were added.
 */
struct trainer_observer {
    size_t state_size; /* this many zeroed bytes are allocated with each trainer */
    /* May fail, with a negative errno, only for lack of memory. */
    int (*on_add)(void *context, struct trainer *trainer);
    /* For each record, whether or not the store had room for it. */
    void (*on_record)(void *context, struct trainer *trainer, const activity_t *record);
    /* For each step that has ended, once it is in the store. */
    void (*on_step)(void *context, struct trainer *trainer, const activity_t *step);
    /* The trainer is about to be dropped: it retired too long ago, or too many have retired. */
    void (*on_expire)(void *context, struct trainer *trainer);
    /* Frees what the state holds. The state may still be all zeros. */
    void (*on_free)(void *context, struct trainer *trainer);
    void *context;

    /* The registry sets these. */
    struct trainer_observer *prev, *next;
    size_t state_offset;
};

/* Higher layers read the members, and change none. */
struct registry {
    const struct config *config;
    struct log *log;
    char host[HOST_NAME_MAX + 1];
    struct store store;
    struct store scratch; /* for what only live traces need, so that they evict no history */
    struct store groups;  /* for Group records, which must outlast the others */
    struct trainer *trainers;
    struct containers containers;
    struct trainer_observer *observers;
    size_t states_size;
    int64_t expired_until_ns; /* the latest retirement among the trainers that have been dropped */
    int64_t clock_offset_ns;
};

void registry_init(struct registry *registry, const struct config *config, struct log *log);
void registry_free(struct registry *registry);

/* Call it before the first trainer is added. The observer stays the caller's. */
void registry_add_observer(struct registry *registry, struct trainer_observer *observer);
/* Calls the observer's on_free for each trainer. Does nothing if the observer was never added. */
void registry_remove_observer(struct registry *registry, struct trainer_observer *observer);

static inline void *trainer_state(const struct trainer *trainer,
                                  const struct trainer_observer *observer)
{
    return (char *)trainer + observer->state_offset;
}

/* Logs a line for the trainer's tenant that begins "job NAME rank N". */
#define trainer_log(trainer, level, format, ...)                                                   \
    log_for((trainer)->registry->log, (trainer)->tenant, level, "job %s rank %u" format,           \
            (trainer)->identity.job, (trainer)->identity.rank, __VA_ARGS__)
#define trainer_log_info(trainer, ...) trainer_log(trainer, RANKSCOPE_LOG_INFO, __VA_ARGS__)
#define trainer_log_warning(trainer, ...) trainer_log(trainer, RANKSCOPE_LOG_WARNING, __VA_ARGS__)

/* The caller must hold the container. The trainer then holds it too. */
int registry_add(struct registry *registry, const struct identity *identity, uid_t uid,
                 const struct container *container, pid_t pid, struct trainer **trainer,
                 error_text *error);
/* Drops the retired trainers that are too old or too many, unless they have a reference. */
void registry_expire(struct registry *registry);
/* Unix time minus monotonic time. It changes only when the wall clock is set. */
int64_t registry_clock_offset_ns(struct registry *registry);
