/* The processes whose Kineto polls a dynolog, be it a real one or this monitor in its place. */
#pragma once

#include "plugin/frontends/dynolog/proc_ancestry.h"
#include "plugin/service/service.h"

#define DEFAULT_POLL_PERIOD_NS (5 * SECOND_NS)

enum poller_role {
    POLLER_UNREAD, /* its environment is still being read */
    POLLER_RANK,   /* followed as a trainer, where there are probes */
    POLLER_CHILD,  /* of a rank, with no rank of its own to show, as after multiprocessing.spawn */
    POLLER_HELPER, /* a loader's or a compiler's worker */
    POLLER_LAUNCHER, /* such as torchrun */
};

struct poller {
    struct entry entry;
    struct pollers *pollers;
    struct proc_ancestry ancestry;
    int64_t job_id;
    enum poller_role role;
    bool has_children;     /* of the role POLLER_CHILD, so it may be only their launcher */
    bool is_busy, is_free; /* what its last poll said; the front end sets both */
    bool has_requests, is_loader;
    bool is_settled; /* it has been followed, or never will be */
    int64_t first_ns, polled_ns;
    int64_t period_ns; /* 0 until it has polled twice */
    struct background_task *reading;
};

struct pollers {
    struct service *service;
    struct trainer_observer observer; /* its state is a bool: followed only because it polls */
    struct table table;               /* by pid */
    struct event *sweep;
};

int pollers_new(struct pollers **out, struct service *service, error_text *error);
void pollers_free(struct pollers *pollers);

/*
 * "This process has polled." The kernel must vouch for `pid`. It is soon followed as a trainer,
 * unless it has an agent or is a launcher or a worker. Never blocks. `poller` may be NULL.
 */
int pollers_on_poll(struct pollers *pollers, pid_t pid, int64_t job_id, struct poller **poller,
                    error_text *error);
/* The living poller with this pid. It is valid until the next call here, or return to the loop. */
struct poller *pollers_find(struct pollers *pollers, pid_t pid);
/* The trainer that it is or works for, or NULL. */
struct trainer *poller_trainer(const struct poller *poller);
/* Whether it has missed three polls, over 15 s at least. */
bool poller_is_silent(const struct poller *poller);
