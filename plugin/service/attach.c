/* Makes a trainer of a running process that has no agent. */
#include "plugin/core/proc.h"
#include "plugin/service/private.h"

#include <unistd.h>

static int check_target(const struct peer *peer, pid_t pid, uid_t *uid, error_text *error)
{
    struct proc_stat stat;
    gid_t gid;

    if (!proc_stat(pid, pid, &stat) || !proc_ids(pid, uid, &gid) || stat.has_ended)
        return fail(error, -ENOENT, "there is no process %d", pid);
    if (!peer_may_watch(peer, pid))
        return fail(error, -EPERM, "process %d is not a plain process of yours; attach it as root",
                    pid);
    if (proc_process_of(pid) != pid)
        return fail(error, -EINVAL, "%d is a thread; attach its process, %d", pid,
                    proc_process_of(pid));
    /* If the monitor followed itself, reading each of its events would cause another event. */
    if (pid == getpid())
        return fail(error, -EINVAL, "process %d is the monitor itself", pid);
    return 0;
}

int service_follow(struct service *service, struct process *process,
                   const struct identity *identity, uid_t uid, const struct container *container,
                   struct trainer **trainer, error_text *error)
{
    int result = registry_add(service->registry, identity, uid, container, process_pid(process),
                              trainer, error);

    if (result)
        return result;
    trainer_set_attached(*trainer, true);
    process_assign(process, *trainer);
    traces_add_trainer(service, *trainer);
    return 0;
}

static int attach(struct service *service, const struct peer *peer,
                  const Rankscope__V1__Attach *request, struct process *process, error_text *error)
{
    struct identity identity = {
        .rank = request->rank, .attempt = request->attempt, .automatic = true};
    struct trainer *trainer = process_trainer(process);
    pid_t pid = process_pid(process);
    uid_t uid;
    int result = check_target(peer, pid, &uid, error);

    if (!result)
        result = service_read_job(&identity, request->job, error);
    if (result)
        return result;
    if (trainer && (!trainer->is_attached || !request->detach))
        return fail(error, -EINVAL, "process %d is already rank %u of job %s%s", pid,
                    trainer->identity.rank, trainer->identity.job,
                    trainer->is_attached ? "; detach it first" : ", through its agent");
    if (request->detach) {
        if (!trainer)
            return fail(error, -ENOENT, "process %d is not attached", pid);
        trainer_detach(trainer);
        return 0;
    }
    /* Attaching a worker would take it from its rank, whose steps would then lack its records. */
    trainer = kernel_trainer_of(service->kernel, pid);
    if (trainer && !trainer->is_attached)
        return fail(error, -EINVAL, "process %d is already followed, as a worker of process %d",
                    pid, trainer->pid);
    struct container container = containers_hold(&service->registry->containers, pid, uid);
    result = service_follow(service, process, &identity, uid, &container, &trainer, error);
    containers_release(&service->registry->containers, &container);
    if (!result)
        trainer_log_info(trainer, " (pid %d) is attached", pid);
    return result;
}

int service_attach(struct service *service, const struct peer *peer,
                   const Rankscope__V1__Attach *request, error_text *error)
{
    const char *why_missing = kernel_why_missing(service->kernel);
    pid_t pid = (pid_t)MIN(request->pid, INT32_MAX);
    uid_t uid;

    if (why_missing)
        return fail(error, -EPERM,
                    "without an agent there are only kernel events, and this monitor has none: %s",
                    why_missing);
    if (!peer->pid || proc_own_thread_id(peer->pid, 0))
        return fail(error, -EPERM,
                    "a pid from inside a container means another process to the monitor; attach "
                    "from the host");
    /* Checking first gives a better error. attach() checks again, in case the pid is reused. */
    int result = check_target(peer, pid, &uid, error);
    if (result)
        return result;
    struct process *process = collector_find(service->collector, pid);
    result = process ? 0 : collector_watch(service->collector, pid, &process, error);
    if (result)
        return result;
    result = attach(service, peer, request, process, error);
    if (!process_trainer(process) || process_trainer(process)->is_detached)
        process_drop(process);
    return result;
}
