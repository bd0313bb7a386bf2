/* The monitor's operations, for all its front ends. Only the loop's thread may call them. */
#pragma once

#include "control.pb-c.h"
#include "ipc/transport/server.h"
#include "plugin/sources/processes.h"
#include "plugin/verdict/window.h"

/* A line of the monitor's status that a higher layer keeps up to date. */
struct service_feature {
    const char *name;
    bool works;
    error_text detail;
};

/* The step table, which is in a higher layer. See step_table_mark() and step_table_take(). */
struct row_source {
    void (*mark)(void *context, struct trainer *trainer);
    struct rank_steps *(*take)(void *context, struct trainer *trainer, struct step_window window);
    void *context;
};

struct service {
    /* Higher layers may read these. */
    struct registry *registry;
    struct collector *collector;
    struct kernel_source *kernel;
    struct event_base *events;
    int64_t started_ns; /* 0 until service_start() */

    /* Only this folder uses the rest. */
    struct trainer_observer observer;
    struct trace *traces;
    uint64_t last_trace_id;
    const struct service_feature *feature;
    struct row_source rows;
    bool is_drain_due;
    void (*on_agents_changed)(void *context);
    void *agents_context;
};

/* Fails unless /proc shows the monitor's PID namespace, as peers are looked up there by pid. */
int service_check_proc(error_text *error);
/* The service holds nothing but traces, which their owners drop, so it needs no freeing. */
void service_init(struct service *service, struct registry *registry, struct collector *collector,
                  struct event_base *events);
/* Call it just before the monitor answers its first request. */
void service_start(struct service *service);
/* Call it after the monitor has answered its last request. */
void service_stop(const struct service *service);
/* Without one, a trace cannot have rows. */
void service_set_row_source(struct service *service, struct row_source source);
/* `feature` stays the caller's. NULL removes it. */
void service_set_feature(struct service *service, const struct service_feature *feature);
/* `call` is called whenever service_agent_state() may give another answer than before. */
void service_on_agents_changed(struct service *service, void (*call)(void *context), void *context);

/* Whose trainers a caller may see. */
struct viewer {
    uid_t uid;
    struct container container;
    bool sees_all;
    bool sees_foreign_names; /* of other users' processes, as it would in /proc */
};

struct viewer viewer_of(const struct service *service, const struct peer *peer);
/* Whether the viewer may see what user `uid` does in `container`. */
bool viewer_sees_user(const struct viewer *viewer, uid_t uid, const struct container *container);
/* Whether the process is the viewer's own, and in its container if it has one. */
bool viewer_owns_process(const struct viewer *viewer, pid_t pid);
/* Whether the process that connected has ended. Its child may still hold the connection. */
bool peer_has_ended(const struct peer *peer);
/* Whether the peer could trace the process with ptrace. */
bool peer_may_watch(const struct peer *peer, pid_t pid);

static inline tenant_id viewer_tenant(const struct viewer *viewer)
{
    return tenant_of(viewer->uid, &viewer->container);
}

static inline bool viewer_sees(const struct viewer *viewer, const struct trainer *trainer)
{
    return viewer_sees_user(viewer, trainer->uid, &trainer->container);
}

int service_register(struct service *service, const struct peer *peer,
                     const Rankscope__V1__Register *request, Rankscope__V1__Registered *reply,
                     error_text *error);
/* The nearest registered process among `pid` and its ancestors, or NULL. */
const struct process *service_nearest_process(struct service *service, pid_t pid);
int service_attach(struct service *service, const struct peer *peer,
                   const Rankscope__V1__Attach *request, error_text *error);
/*
 * Makes a trainer of a watched process that has no agent, for the probes alone to follow. The
 * caller must hold the container.
 */
int service_follow(struct service *service, struct process *process,
                   const struct identity *identity, uid_t uid, const struct container *container,
                   struct trainer **trainer, error_text *error);
/* Checks a job's name from a request, and puts it in the identity. */
int service_read_job(struct identity *identity, const char *job, error_text *error);
/* Takes a ring that `pid` has sent. The descriptor stays the caller's. */
void service_take_ring(struct service *service, pid_t pid, int ring_fd);
/* What the monitor wants of the peer's agent: samples of Python stacks, and a device source. */
Rankscope__V1__AgentState service_agent_state(const struct service *service,
                                              const struct peer *peer);
int service_report_device(struct service *service, const struct peer *peer,
                          const Rankscope__V1__DeviceReport *report, error_text *error);
/* Has all the rings read in this turn of the loop, if the peer is a watched process. */
void service_drain(struct service *service, const struct peer *peer);

/* service_list() and service_status() build the reply in `arena`; false means it ran out. */
bool service_list(struct service *service, const struct peer *peer, struct arena *arena,
                  Rankscope__V1__TrainerList *reply);
bool service_status(struct service *service, const struct peer *peer, struct arena *arena,
                    Rankscope__V1__Status *reply);
