/* Work that may block, as on a user's memory or file system, done off the monitor's thread. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/tenant.h"

#include <event2/event.h>
#include <sys/types.h>

struct background_task;

struct background_task_options {
    /* Runs on a thread of its own, which may outlive the monitor. It may touch only `data`. */
    void (*work)(void *data);
    const void *data; /* copied; at most 64 KiB */
    size_t size;
    /* Runs on the event loop, with the copy as `work` left it, or with NULL if `work` has not
     * finished in 3 s. The task is freed afterwards. */
    void (*done)(void *context, const void *data);
    void *context;
    tenant_id tenant; /* the user who could make `work` block; each has at most 16 threads */
};

/* NULL if no thread is available now: try again later. */
struct background_task *background_task_start(struct event_base *events,
                                              const struct background_task_options *options);
/* `done` will not be called. Accepts NULL. */
void background_task_cancel(struct background_task *task);
