/* Tells ranks from their launchers and workers, all of which poll, and follows the ranks. */
#include "plugin/frontends/dynolog/kineto/pollers.h"

#include "plugin/core/events.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/background_task.h"

#include <signal.h>
#include <unistd.h>

#define MAX_POLLERS 8192
#define MAX_POLLERS_OF_USER 2048
#define MAX_JOBS_SHOWN 256
#define SWEEP_NS SECOND_NS
/* An agent that can reach the monitor registers within this time. */
#define AGENT_WAIT_NS (3 * SECOND_NS)
#define LOADER_COMM "pt_data_worker"

struct pollers {
    struct service *service;
    struct trainer_observer observer; /* keeps a bool for each trainer: follow() added it */
    struct table table;
    struct event *sweep;
};

static void read_next(struct pollers *pollers);

static void remove_poller(struct poller *poller)
{
    background_task_cancel(poller->read_task);
    containers_release(&poller->pollers->service->registry->containers,
                       &poller->ancestry.container);
    table_remove(&poller->pollers->table, poller);
}

struct poller *pollers_find(struct pollers *pollers, pid_t pid)
{
    struct poller *poller = table_find(&pollers->table, &pid, sizeof(pid));
    struct proc_stat stat;

    if (!poller)
        return NULL;
    if (!proc_stat(pid, pid, &stat) || stat.has_ended ||
        stat.start_ticks != poller->ancestry.start_ticks) {
        remove_poller(poller);
        return NULL;
    }
    /* Check the name each time, as a DataLoader worker takes it only after its first poll. */
    poller->is_loader = !strcmp(stat.comm, LOADER_COMM);
    if (poller->role == POLLER_CHILD && poller->is_loader)
        poller->role = POLLER_HELPER;
    return poller;
}

const struct table *pollers_table(const struct pollers *pollers)
{
    return &pollers->table;
}

struct trainer *poller_trainer(const struct poller *poller)
{
    const struct process *process =
        service_nearest_process(poller->pollers->service, poller->ancestry.pid);
    struct trainer *trainer = process_trainer(process);

    return trainer && trainer->uid == poller->ancestry.uid ? trainer : NULL;
}

bool poller_is_silent(const struct poller *poller)
{
    return monotonic_ns() - poller->polled_ns > 3 * MAX(poller->period_ns, DEFAULT_POLL_PERIOD_NS);
}

/* The trainer whose main process is this poller, or NULL. */
static struct trainer *own_trainer(const struct poller *poller)
{
    pid_t pid = poller->ancestry.pid;
    const struct process *process = collector_find(poller->pollers->service->collector, pid);
    struct trainer *trainer = process_trainer(process);

    return trainer && trainer->pid == pid ? trainer : NULL;
}

static bool has_agent(const struct trainer *trainer)
{
    return trainer && !trainer->is_attached;
}

/* Gives `role` to a poller that proved to be no rank. If it was followed as a trainer, discards
 * that trainer, which would otherwise show as a rank that died. */
static void demote(struct poller *poller, enum poller_role role)
{
    struct service *service = poller->pollers->service;
    struct trainer *trainer = own_trainer(poller);

    if (has_agent(trainer))
        return;
    poller->role = role;
    poller->is_classified = true;
    if (!trainer || !*(bool *)trainer_state(trainer, &poller->pollers->observer))
        return;
    log_info_for(service->registry->log, trainer->tenant, "pid %d is no rank, but a %s",
                 trainer->pid, role == POLLER_LAUNCHER ? "launcher" : "worker");
    trainer_discard(trainer);
    process_drop(collector_peek(service->collector, trainer->pid));
    registry_expire(service->registry);
}

static struct poller *polling_ancestor(const struct poller *poller)
{
    const struct proc_ancestry *ancestry = &poller->ancestry;

    for (size_t i = 1; i < PROC_ANCESTRY_DEPTH && ancestry->pids[i]; i++) {
        struct poller *found =
            table_find(&poller->pollers->table, &ancestry->pids[i], sizeof(pid_t));

        if (found && found->ancestry.uid == ancestry->uid &&
            found->ancestry.start_ticks <= ancestry->start_ticks)
            return found;
    }
    return NULL;
}

/* A parent may be a rank that starts its peers. It is a launcher only if it has no rank, or if its
 * rank is from an outer level such as Slurm: the same as the child's, or in another world size. */
static bool is_launcher_of(const struct identity *parent, const struct identity *child)
{
    return !parent->has_environment_rank || parent->rank == child->rank ||
           parent->world_size != child->world_size;
}

static void compare_with_parent(struct poller *poller, struct poller *parent)
{
    const struct identity *own = &poller->ancestry.identity, *theirs = &parent->ancestry.identity;

    if (has_agent(own_trainer(poller))) {
        if (!parent->ancestry.has_agent)
            demote(parent, POLLER_LAUNCHER);
    } else if (own->has_environment_rank && !identity_equals(own, theirs)) {
        if (is_launcher_of(theirs, own))
            demote(parent, POLLER_LAUNCHER);
    } else {
        demote(poller, poller->is_loader ? POLLER_HELPER : POLLER_CHILD);
        parent->has_children |= !poller->is_loader;
    }
}

/* Whether a descendant's agent has registered with the job and rank that `own` seemed to have. */
static bool is_displaced(const struct trainer *own)
{
    const struct trainer *other;
    pid_t pids[PROC_ANCESTRY_DEPTH + 1];

    DL_FOREACH(own->registry->trainers, other) {
        if (other->is_attached || other->exited_ns || other->identity.rank != own->identity.rank ||
            other->uid != own->uid || strcmp(other->identity.job, own->identity.job) != 0)
            continue;
        for (size_t i = proc_ancestry_list(other->pid, pids, COUNT_OF(pids)); i > 0; i--)
            if (pids[i - 1] == own->pid)
                return true;
    }
    return false;
}

static bool works_for_agent(const struct poller *poller)
{
    const struct identity *identity = &poller->ancestry.identity;
    const struct trainer *trainer = poller_trainer(poller);

    return has_agent(trainer) &&
           (!identity->has_environment_rank || identity->rank == trainer->identity.rank);
}

static int follow(struct pollers *pollers, const struct proc_ancestry *ancestry, error_text *error)
{
    struct service *service = pollers->service;
    struct process *process;
    struct trainer *trainer;
    int result = collector_watch(service->collector, ancestry->pid, &process, error);

    if (result)
        return result;
    /* Check only after collector_watch() has opened the pidfd, in case the pid has been reused. */
    if (process_start_ticks(process) != ancestry->start_ticks ||
        (ancestry->uid && !proc_belongs_to(ancestry->pid, ancestry->uid)))
        result = fail(error, -EPERM, "it is no longer a plain process of user %u", ancestry->uid);
    else if (!ancestry->has_environment)
        result = fail(error, -EPERM, "its environment, and so its rank, cannot be read");
    else
        result = service_follow(service, process, &ancestry->identity, ancestry->uid,
                                &ancestry->container, &trainer, error);
    if (result) {
        process_drop(process);
        return result;
    }
    *(bool *)trainer_state(trainer, &pollers->observer) = true;
    log_info_for(service->registry->log, trainer->tenant,
                 "job %s rank %u (pid %d) polls dynolog, and is followed", trainer->identity.job,
                 trainer->identity.rank, trainer->pid);
    return 0;
}

static void classify(struct poller *poller)
{
    struct service *service = poller->pollers->service;
    const struct proc_ancestry *ancestry = &poller->ancestry;
    struct poller *parent = polling_ancestor(poller);
    const struct trainer *trainer = own_trainer(poller);
    error_text error;

    if (poller->role == POLLER_UNREAD || (parent && parent->role == POLLER_UNREAD))
        return;
    if (has_agent(trainer))
        poller->role = POLLER_RANK;
    else if (trainer && is_displaced(trainer))
        demote(poller, POLLER_LAUNCHER);
    if (poller->role == POLLER_RANK && parent && parent->role != POLLER_LAUNCHER)
        compare_with_parent(poller, parent);
    if (poller->is_classified)
        return;
    if (ancestry->has_agent && monotonic_ns() - poller->added_ns < AGENT_WAIT_NS)
        return;
    poller->is_classified = true;
    if (poller->role != POLLER_RANK || kernel_why_missing(service->kernel))
        return;
    if (service->registry->config->is_private && ancestry->uid != geteuid())
        return;
    if (collector_find(service->collector, ancestry->pid) || works_for_agent(poller))
        return;
    if (follow(poller->pollers, ancestry, &error))
        log_warning_for(service->registry->log, proc_ancestry_tenant(ancestry),
                        "pid %d polls dynolog, and is not followed: %s", ancestry->pid, error.text);
}

static void on_read(void *context, const void *ancestry)
{
    struct poller *poller = context;

    poller->read_task = NULL;
    if (ancestry)
        poller->ancestry = *(const struct proc_ancestry *)ancestry;
    if (poller->ancestry.runs_launcher)
        poller->role = POLLER_LAUNCHER;
    else
        poller->role = poller->ancestry.runs_compiler ? POLLER_HELPER : POLLER_RANK;
    classify(poller);
    read_next(poller->pollers);
}

/* Starts reading /proc for the unread pollers. It reads one at a time for each user, so that a job
 * that is starting does not delay the answers to polls. */
static void read_next(struct pollers *pollers)
{
    struct table users = {0};

    TABLE_EACH(poller, poller, &pollers->table) {
        const struct proc_ancestry *ancestry = &poller->ancestry;
        tenant_id tenant = proc_ancestry_tenant(ancestry);

        if (poller->role != POLLER_UNREAD || table_find(&users, &tenant, sizeof(tenant)))
            continue;
        table_add(&users, &tenant, sizeof(tenant), sizeof(struct entry));
        if (!poller->read_task)
            poller->read_task = background_task_start(
                pollers->service->events,
                &(struct background_task_options){proc_ancestry_read, ancestry, sizeof(*ancestry),
                                                  on_read, poller, tenant});
    }
    table_clear(&users);
}

static void on_sweep(evutil_socket_t fd, short what, void *context)
{
    struct pollers *pollers = context;

    TABLE_EACH(poller, poller, &pollers->table) {
        if (kill(poller->ancestry.pid, 0) && errno == ESRCH)
            remove_poller(poller);
        else if (!poller->is_classified)
            classify(poller);
    }
    read_next(pollers);
    if (!table_count(&pollers->table))
        event_del(pollers->sweep);
}

static int add_poller(struct pollers *pollers, pid_t pid, struct poller **out, error_text *error)
{
    struct containers *containers = &pollers->service->registry->containers;
    struct poller *poller = NULL;
    struct proc_stat stat;
    unsigned own = 0;
    uid_t uid;
    gid_t gid;

    if (pid <= 0 || pid == getpid() || !proc_stat(pid, pid, &stat) || stat.has_ended ||
        !proc_ids(pid, &uid, &gid) || proc_process_of(pid) != pid)
        return fail(error, -ENOENT, "the monitor sees no process %d", pid);
    if (uid && !proc_belongs_to(pid, uid))
        return fail(error, -EPERM, "process %d is not a plain process of user %u", pid, uid);
    struct container container = containers_hold(containers, pid, uid);
    tenant_id tenant = tenant_of(uid, &container);
    TABLE_EACH(poller, other, &pollers->table)
        own += proc_ancestry_tenant(&other->ancestry) == tenant;
    if (tenant_is_root(tenant) || own < MAX_POLLERS_OF_USER)
        poller = table_get(&pollers->table, &pid, sizeof(pid), sizeof(*poller), MAX_POLLERS);
    if (!poller) {
        containers_release(containers, &container);
        return fail(error, -EDQUOT, "at most %d processes may poll, and %d of one user",
                    MAX_POLLERS, MAX_POLLERS_OF_USER);
    }
    poller->pollers = pollers;
    poller->ancestry = (struct proc_ancestry){.pid = pid,
                                              .uid = uid,
                                              .container = container,
                                              .start_ticks = stat.start_ticks,
                                              .pids = {pid},
                                              .own_pids = {proc_own_thread_id(pid, 0) ?: pid}};
    poller->is_loader = !strcmp(stat.comm, LOADER_COMM);
    poller->added_ns = monotonic_ns();
    if (!event_pending(pollers->sweep, EV_TIMEOUT, NULL))
        timer_add(pollers->sweep, SWEEP_NS);
    read_next(pollers);
    *out = poller;
    return 0;
}

int pollers_on_poll(struct pollers *pollers, const struct poll_event *poll, struct poller **out,
                    error_text *error)
{
    struct poller *poller = pollers_find(pollers, poll->pid);
    bool was_reported = poller && poll->is_repeat;
    int result = poller ? 0 : add_poller(pollers, poll->pid, &poller, error);

    if (result)
        return result;
    *out = poller;
    poller->is_busy = poll->is_busy;
    if (was_reported)
        return 0;
    if (poller->polled_ns)
        poller->period_ns = poll->at_ns - poller->polled_ns;
    poller->polled_ns = poll->at_ns;
    poller->job_id = poll->job_id;
    classify(poller);
    return 0;
}

void pollers_add_status(const struct pollers *pollers, const struct viewer *viewer,
                        json_object *reply)
{
    struct job {
        struct entry entry;
        int64_t id, ranks, processes;
    } * job;
    struct table jobs = {0};

    TABLE_EACH(poller, poller, &pollers->table) {
        if (poller->role == POLLER_UNREAD || !poller_is_visible(poller, viewer))
            continue;
        job = table_get(&jobs, &poller->job_id, sizeof(int64_t), sizeof(*job), MAX_JOBS_SHOWN);
        if (!job)
            continue;
        job->id = poller->job_id;
        job->ranks += poller->role == POLLER_RANK;
        job->processes++;
    }
    TABLE_EACH(job, each, &jobs) {
        json_object *object = json_object_new_object();

        rpc_add_number(object, "jobId", each->id);
        rpc_add_number(object, "ranks", each->ranks);
        rpc_add_number(object, "otherProcesses", each->processes - each->ranks);
        rpc_append(reply, "jobs", object);
    }
    table_clear(&jobs);
}

struct pollers *pollers_new(struct service *service)
{
    struct pollers *pollers = calloc(1, sizeof(*pollers));

    if (!pollers)
        return NULL;
    pollers->service = service;
    pollers->observer.state_size = sizeof(bool);
    registry_add_observer(service->registry, &pollers->observer);
    pollers->sweep = event_new(service->events, -1, EV_PERSIST, on_sweep, pollers);
    if (pollers->sweep)
        return pollers;
    pollers_free(pollers);
    return NULL;
}

void pollers_free(struct pollers *pollers)
{
    if (!pollers)
        return;
    TABLE_EACH(poller, poller, &pollers->table)
        remove_poller(poller);
    event_destroy(pollers->sweep);
    registry_remove_observer(pollers->service->registry, &pollers->observer);
    free(pollers);
}
