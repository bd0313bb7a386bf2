/* Decides which trainers and processes a client may see. */
#include "plugin/core/proc.h"
#include "plugin/service/service.h"
#include "proto/util/text.h"

#include <signal.h>
#include <unistd.h>

int service_check_proc(error_text *error)
{
    char link[32] = "";
    uint64_t pid;

    if (readlink("/proc/self", link, sizeof(link) - 1) > 0 &&
        text_to_number(link, INT32_MAX, &pid) && (pid_t)pid == getpid())
        return 0;
    return fail(error, -ENOTSUP, "/proc is not that of the monitor's PID namespace; mount it");
}

bool peer_has_ended(const struct peer *peer)
{
    struct proc_stat stat;

    if (!proc_stat(peer->pid, peer->pid, &stat))
        return kill(peer->pid, 0) && errno == ESRCH;
    return stat.has_ended || (peer->start_ticks && stat.start_ticks != peer->start_ticks);
}

static bool is_in_group(const struct peer *peer, gid_t group, bool pid_is_valid)
{
    struct buffer groups = {0};
    bool found = peer->gid == group;

    /* Whoever starts a container chooses its groups. */
    if (group == NO_GROUP || !container_is_host(&peer->container))
        return false;
    if (!found && pid_is_valid)
        proc_groups(peer->pid, &groups);
    BUFFER_EACH(const gid_t, each, &groups)
        found |= *each == group;
    buffer_free(&groups);
    return found;
}

struct viewer viewer_of(const struct service *service, const struct peer *peer)
{
    struct viewer viewer = {.uid = peer->uid, .container = peer->container};

    if (peer_is_root(peer) || peer_is_remote(peer)) {
        viewer.sees_all = viewer.sees_foreign_names = true;
        return viewer;
    }
    /* The pid identifies the peer only while it still belongs to that user. */
    bool pid_is_valid =
        peer->pid > 0 && !peer_has_ended(peer) && proc_belongs_to(peer->pid, peer->uid);
    viewer.sees_all = is_in_group(peer, service->registry->config->group, pid_is_valid);
    viewer.sees_foreign_names =
        viewer.sees_all || (pid_is_valid && !proc_hides_others_from(peer->pid));
    return viewer;
}

bool viewer_sees_user(const struct viewer *viewer, uid_t uid, const struct container *container)
{
    if (viewer->sees_all)
        return true;
    if (container_is_host(&viewer->container))
        return viewer->uid == uid || (container->maker && container->maker == viewer->uid);
    if (viewer->container.serial == UNKNOWN_CONTAINER ||
        viewer->container.serial != container->serial)
        return false;
    return viewer->uid == uid || !viewer->uid;
}

bool viewer_owns_process(const struct viewer *viewer, pid_t pid)
{
    if (!proc_belongs_to(pid, viewer->uid))
        return false;
    return container_is_host(&viewer->container) || container_has_process(&viewer->container, pid);
}

bool peer_may_watch(const struct peer *peer, pid_t pid)
{
    const struct viewer viewer = {.uid = peer->uid, .container = peer->container};

    if (peer_is_root(peer))
        return true;
    return viewer_owns_process(&viewer, pid) && proc_is_dumpable_by(pid, peer->uid);
}
