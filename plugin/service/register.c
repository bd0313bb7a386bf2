/* Decides whether a process is a trainer or a worker, and takes its ring. */
#include "ipc/ring/ring.h"
#include "plugin/core/proc.h"
#include "plugin/service/private.h"
#include "proto/util/text.h"

#include <unistd.h>

#define MAX_ANCESTORS 64
/* Every running agent finds a new monitor within this time. */
#define DISCOVERY_NS (1200 * MS_NS)
#define MAX_PROCESSES_OF_USER 2048
/* How long after a trainer's exit a child that it forked still counts as its worker. */
#define ORPHAN_NS (60 * SECOND_NS)

int service_read_job(struct identity *identity, const char *job, error_text *error)
{
    if (strlen(job) > MAX_JOB_BYTES)
        return fail(error, -EINVAL, "the job's name is longer than %d bytes", MAX_JOB_BYTES);
    text_repair(identity->job, sizeof(identity->job), *job ? job : DEFAULT_JOB);
    return 0;
}

static int read_identity(const Rankscope__V1__Register *request, struct identity *identity,
                         error_text *error)
{
    *identity = (struct identity){
        .rank = request->rank,
        .attempt = request->attempt,
        .local_rank = request->local_rank,
        .world_size = request->world_size,
        .device_id = request->device_id,
        .has_device = request->device_case,
        .environment_rank = request->environment_rank,
        .has_environment_rank = request->environment_case,
        .rank_is_default = request->rank_is_default,
        .automatic = request->automatic,
        .forked = request->forked,
    };
    return service_read_job(identity, request->job, error);
}

static bool has_key(const struct trainer *trainer, uid_t uid, const struct identity *identity)
{
    return trainer->uid == uid && trainer->identity.rank == identity->rank &&
           trainer->identity.attempt == identity->attempt &&
           !strcmp(trainer->identity.job, identity->job);
}

/* Whether the rank in a descendant's environment, if any, may be inherited from the trainer. */
static bool inherits_rank(const struct identity *child, const struct identity *trainer)
{
    return !child->has_environment_rank ||
           (!trainer->rank_is_default && child->environment_rank == trainer->rank) ||
           (trainer->has_environment_rank && child->environment_rank == trainer->environment_rank);
}

static bool is_alive_or_recent(int64_t ended_ns)
{
    return !ended_ns || monotonic_ns() - ended_ns < ORPHAN_NS;
}

/* The latest trainer whose worker the peer may be, judged by identity when ancestry is unknown. */
static struct trainer *find_by_identity(const struct service *service, const struct peer *peer,
                                        const struct identity *identity, bool peer_is_gone)
{
    struct trainer *found = NULL;

    LIST_EACH(struct trainer, trainer, service->registry->trainers) {
        bool matches;

        if (peer_is_gone)
            matches = identity->forked || (identity->automatic && !trainer->exited_ns);
        else
            matches = identity->forked && trainer->container.serial == peer->container.serial &&
                      is_alive_or_recent(trainer->retired_ns);
        if (matches && has_key(trainer, peer->uid, identity))
            found = trainer;
    }
    return found;
}

/* Whether `pid` has an agent that may yet register here. A process that is older than a private
 * monitor looks for another monitor, and so never will. */
static bool may_yet_register(const struct service *service, pid_t pid)
{
    struct proc_stat theirs, ours;

    if (service->registry->config->is_private && proc_stat(pid, pid, &theirs) &&
        proc_stat(getpid(), 0, &ours) && theirs.start_ticks < ours.start_ticks)
        return false;
    return proc_has_descriptor(pid, "/memfd:" RING_MEMFD_NAME);
}

/* Finds the trainer whose worker the peer is. Leaves `*found` NULL if the peer is a trainer. */
static int find_own_trainer(struct service *service, const struct peer *peer,
                            const struct identity *identity, bool was_worker,
                            struct trainer **found, error_text *error)
{
    /* When a monitor starts, a worker may find it before its trainer does. */
    bool may_be_early =
        was_worker || identity->forked || monotonic_ns() - service->started_ns < DISCOVERY_NS;
    pid_t pid = proc_parent(peer->pid);
    struct trainer *trainer = NULL;

    for (int depth = 0; pid && depth < MAX_ANCESTORS; depth++) {
        trainer = process_trainer(collector_find(service->collector, pid));
        if (trainer || pid == getpid())
            break;
        if (may_be_early && may_yet_register(service, pid))
            return fail(error, -EAGAIN,
                        "process %d, an ancestor, has an agent and has yet to register", pid);
        pid = proc_parent(pid);
    }
    /* The peer's parent may have exited, but the probes still know which trainer forked it. */
    if (!trainer)
        trainer = kernel_trainer_of(service->kernel, peer->pid);
    if (!trainer)
        *found = find_by_identity(service, peer, identity, false);
    /* An attached process may be a launcher, whose children are the real trainers. */
    else if (!trainer->is_attached && trainer->uid == peer->uid &&
             inherits_rank(identity, &trainer->identity))
        *found = trainer;
    return 0;
}

const struct process *service_nearest_process(struct service *service, pid_t pid)
{
    const struct process *process = collector_find(service->collector, pid);

    for (int depth = 0; pid && !process && depth < MAX_ANCESTORS; depth++) {
        pid = proc_parent(pid);
        process = collector_find(service->collector, pid);
    }
    return process;
}

static bool descends_from_us(pid_t pid)
{
    for (int depth = 0; pid && pid != getpid() && depth < MAX_ANCESTORS; depth++)
        pid = proc_parent(pid);
    return pid == getpid();
}

static int check_peer(const struct service *service, const struct peer *peer, error_text *error)
{
    if (service->registry->config->is_private && peer->uid != geteuid() &&
        !descends_from_us(peer->pid))
        return fail(error, -EPERM, "this monitor is private to another user's job");
    /* The uid dates from the connection. The process may since have run a setuid program. */
    if (peer_has_ended(peer) || (!peer_is_root(peer) && !proc_belongs_to(peer->pid, peer->uid)))
        return fail(error, -EPERM, "process %d is not, or no longer, a plain process of user %u",
                    peer->pid, peer->uid);
    unsigned count = collector_count_processes(service->collector, peer_tenant(peer), peer->pid);
    if (!peer_is_root(peer) && count >= MAX_PROCESSES_OF_USER)
        return fail(error, -EDQUOT, "one user may register at most %d processes",
                    MAX_PROCESSES_OF_USER);
    return 0;
}

/* Renames in place, so that a default name given before register() does not stay as a dead rank. */
static void rename_trainer(struct service *service, struct trainer *trainer,
                           const struct identity *identity)
{
    trainer_log_info(trainer, " (pid %d) is now job %s rank %u", trainer->pid, identity->job,
                     identity->rank);
    trainer_set_identity(trainer, identity);
    kernel_follow(service->kernel, trainer);
    traces_add_trainer(service, trainer);
}

/*
 * A script may register, set MASTER_ADDR, and only then start its ranks, as with Lightning or
 * mp.spawn. Their job is named after that address, and the script joins it.
 */
static void name_after_child(struct service *service, struct trainer *parent,
                             const struct trainer *child)
{
    if (parent->tenant != child->tenant || parent->exited_ns || child->exited_ns)
        return;
    if (!job_name_adds_address(child->identity.job, parent->identity.job))
        return;
    if (proc_parent(child->pid) != parent->pid)
        return;
    struct identity identity = parent->identity;
    memcpy(identity.job, child->identity.job, sizeof(identity.job));
    rename_trainer(service, parent, &identity);
}

/* Returns whether a process that registers again stays with its trainer, which it may rename. */
static bool keeps_trainer(struct service *service, const struct peer *peer,
                          const struct identity *identity, struct trainer *trainer)
{
    if (trainer->pid != peer->pid)
        return identity->automatic && inherits_rank(identity, &trainer->identity);
    if (has_key(trainer, peer->uid, identity))
        trainer_set_identity(trainer, identity);
    else if (trainer->uid == peer->uid && trainer->identity.automatic && !trainer->has_stepped)
        rename_trainer(service, trainer, identity);
    else
        return false;
    return true;
}

/* Makes the process a trainer, or assigns it as a worker to an existing trainer. */
static int assign_trainer(struct service *service, const struct peer *peer,
                          const Rankscope__V1__Register *request, struct process *process,
                          error_text *error)
{
    struct trainer *current = process_trainer(process), *trainer = NULL;
    struct identity identity;
    int result = read_identity(request, &identity, error);

    if (result)
        return result;
    if (current && keeps_trainer(service, peer, &identity, current))
        return 0;
    if (identity.automatic)
        result = find_own_trainer(service, peer, &identity, request->was_worker, &trainer, error);
    if (result)
        return result;
    bool was_running = trainer && !trainer->retired_ns;
    if (!trainer) {
        result = registry_add(service->registry, &identity, peer->uid, &peer->container, peer->pid,
                              &trainer, error);
        if (result)
            return result;
        trainer_log_info(trainer, " (pid %d) has registered", peer->pid);
    }
    if (trainer == current)
        return 0;
    process_assign(process, trainer);
    if (!was_running)
        traces_add_trainer(service, trainer);
    return 0;
}

/* `ring_fd` is our copy of the ring's descriptor, or -1. */
static int admit(struct service *service, const struct peer *peer,
                 const Rankscope__V1__Register *request, struct process *process, int ring_fd,
                 Rankscope__V1__Registered *reply, error_text *error)
{
    if (process_trainer(process))
        collector_drain(service->collector, DRAIN_NOW);
    int result = assign_trainer(service, peer, request, process, error);
    if (result)
        return result;
    struct trainer *trainer = process_trainer(process);
    reply->worker = trainer->pid != peer->pid;
    if (!reply->worker) {
        trainer_set_attached(trainer, false);
        /* After a restart of the monitor, a child may come before its parent. */
        LIST_EACH(struct trainer, other, service->registry->trainers) {
            name_after_child(service, other, trainer);
            name_after_child(service, trainer, other);
        }
    }

    result = process_register_ring(process, request, ring_fd, error);
    if (result)
        return result;
    reply->hand_over_ring = request->ring_case && ring_fd < 0;
    if (request->ring_case && !reply->worker)
        devices_on_register(service, trainer);
    return 0;
}

static int register_process(struct service *service, const struct peer *peer,
                            const Rankscope__V1__Register *request,
                            Rankscope__V1__Registered *reply, error_text *error)
{
    struct process *process = collector_find(service->collector, peer->pid);
    bool is_new = !process;
    int result = process ? 0 : collector_watch(service->collector, peer->pid, &process, error);
    int ring_fd = -1;

    if (result)
        return result;
    /* Check after the pidfd is open, so that a reused pid cannot swap the process in between. */
    result = check_peer(service, peer, error);
    /* Copy the ring before admit(): a brief process may exit while the probes are attaching. */
    if (!result && request->ring_case)
        result = process_copy_ring_fd(process, (int)request->ring_fd, &ring_fd, error);
    if (!result)
        result = admit(service, peer, request, process, ring_fd, reply, error);
    close_if_open(ring_fd);
    if (result && is_new)
        process_drop(process);
    return result;
}

/* Records the loss of a process, and of its ring, that ended while its request to register was
 * waiting, as when the monitor was suspended. */
static int note_missed_process(struct service *service, const struct peer *peer,
                               const Rankscope__V1__Register *request, error_text *error)
{
    struct registry *registry = service->registry;
    struct identity identity;
    int result = read_identity(request, &identity, error);

    if (result)
        return result;
    if (registry->config->is_private && peer->uid != geteuid())
        return fail(error, -ENOENT, "it has ended");
    /* If the process had registered before, under another name, its ring has been read. */
    LIST_EACH(const struct trainer, other, registry->trainers)
        if (other->pid == peer->pid && is_alive_or_recent(other->exited_ns))
            return 0;
    struct trainer *trainer = find_by_identity(service, peer, &identity, true);
    /* Anyone may claim to be this trainer's worker, so require the same, known container. */
    if (trainer && (trainer->container.serial != peer->container.serial ||
                    peer->container.serial == UNKNOWN_CONTAINER))
        return fail(error, -ENOENT, "it has ended, and its records as a worker of pid %d are lost",
                    trainer->pid);
    bool is_new = !trainer;
    if (is_new) {
        result = registry_add(registry, &identity, peer->uid, &peer->container, peer->pid, &trainer,
                              error);
        if (result)
            return result;
        traces_add_trainer(service, trainer);
    }
    collector_note_lost_ring(service->collector, trainer, peer->pid,
                             "it ended before the monitor could answer it");
    if (is_new) {
        trainer_note_exited(trainer, monotonic_ns());
        trainer_set_retired(trainer, trainer->exited_ns);
    }
    collector_tick_soon(service->collector);
    return 0;
}

int service_register(struct service *service, const struct peer *peer,
                     const Rankscope__V1__Register *request, Rankscope__V1__Registered *reply,
                     error_text *error)
{
    int result;

    if (!peer->pid)
        result = fail(error, -EPERM,
                      "the monitor cannot see this process; run it in the host's PID namespace");
    else if (peer_has_ended(peer))
        result = note_missed_process(service, peer, request, error);
    else
        result = register_process(service, peer, request, reply, error);
    if (result && result != -EAGAIN)
        log_warning_for(service->registry->log, peer_tenant(peer),
                        "pid %d of user %u may not register: %s", peer->pid, peer->uid,
                        error->text);
    return result;
}

void service_take_ring(struct service *service, pid_t pid, int ring_fd)
{
    struct process *process = collector_peek(service->collector, pid);

    if (process_trainer(process))
        process_take_ring(process, ring_fd);
}
