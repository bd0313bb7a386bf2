/* Tracks pollers: the processes whose Kineto polls dynolog, or this monitor in its place. */
#pragma once

#include "plugin/frontends/dynolog/proc_ancestry.h"
#include "plugin/frontends/dynolog/rpc.h"

#define DEFAULT_POLL_PERIOD_NS (5 * SECOND_NS)
/* The bit of a poll's mask that says that the activity profiler can take a config. */
#define POLL_PROFILER_IS_FREE 2

struct pollers;

enum poller_role {
    POLLER_UNREAD,   /* its environment is still being read */
    POLLER_RANK,     /* followed as a trainer, where there are probes */
    POLLER_CHILD,    /* a rank's child with no rank of its own, as from multiprocessing.spawn */
    POLLER_HELPER,   /* a data loader's or a compiler's worker */
    POLLER_LAUNCHER, /* such as torchrun */
};

/* Only pollers.c writes the members. */
struct poller {
    struct entry entry;
    struct pollers *pollers;
    struct proc_ancestry ancestry;
    int64_t job_id;
    enum poller_role role;
    bool has_children;  /* it has POLLER_CHILD children, so it may be only their launcher */
    bool is_busy;       /* its last poll said that its profiler was busy */
    bool is_loader;     /* it is a worker of PyTorch's DataLoader */
    bool is_classified; /* whether to follow it as a trainer has been decided */
    int64_t added_ns, polled_ns;
    int64_t period_ns; /* 0 until it has polled twice */
    struct background_task *read_task;
};

struct poll_event {
    pid_t pid; /* as Linux reports it, never as the message claims */
    int64_t job_id, at_ns;
    bool is_busy;
    bool is_repeat; /* this poll has been reported before, so a known poller keeps its times */
};

/* NULL when out of memory. */
struct pollers *pollers_new(struct service *service);
void pollers_free(struct pollers *pollers);

/* Never blocks. A rank that has no agent is soon followed as a trainer. */
int pollers_on_poll(struct pollers *pollers, const struct poll_event *poll, struct poller **poller,
                    error_text *error);
/* The living poller with this pid, or NULL. Valid until the next pollers_*() call or loop turn. */
struct poller *pollers_find(struct pollers *pollers, pid_t pid);
/* Of struct poller, by pid. Some of the processes may have just ended. */
const struct table *pollers_table(const struct pollers *pollers);
/* Adds "jobs" to the reply of getStatus, unless the viewer has none. */
void pollers_add_status(const struct pollers *pollers, const struct viewer *viewer,
                        json_object *reply);

/* The trainer that the poller is, or is a worker of; or NULL. */
struct trainer *poller_trainer(const struct poller *poller);
/* Whether the poller has not polled for three of its periods, and for at least 15 s. */
bool poller_is_silent(const struct poller *poller);

static inline bool poller_is_visible(const struct poller *poller, const struct viewer *viewer)
{
    return viewer_sees_user(viewer, poller->ancestry.uid, &poller->ancestry.container);
}
