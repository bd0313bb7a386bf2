/* Walks a process's namespaces up to the monitor's own; see ioctl_ns(2). */
#include "plugin/core/containers.h"

#include "plugin/core/proc.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/* Returned in place of a descriptor. */
#define SAME_AS_OURS (-1)
#define NOT_KNOWN (-2)

struct held_container {
    struct entry entry;
    struct container container;
    unsigned holders;
    int fd;
};

static uint32_t inode_of(int fd)
{
    struct stat status;

    return fstat(fd, &status) ? 0 : (uint32_t)status.st_ino;
}

/* Takes over the namespace `fd`. Returns its ancestor just below the monitor's, `own_path`. */
static int outermost(int fd, const char *own_path)
{
    struct stat own;
    int child = SAME_AS_OURS;

    /* A kernel built without this kind of namespace has no such file, and all processes match. */
    if (stat(own_path, &own))
        return errno == ENOENT && fd < 0 ? SAME_AS_OURS : NOT_KNOWN;
    while (fd >= 0 && inode_of(fd) != own.st_ino) {
        close_if_open(child);
        child = fd;
        fd = ioctl(child, NS_GET_PARENT);
    }
    if (fd >= 0) {
        close(fd);
        return child;
    }
    close_if_open(child);
    return NOT_KNOWN;
}

static int outermost_user_namespace(int fd)
{
    return outermost(fd, "/proc/self/ns/user");
}

/* A descriptor of the namespace that identifies the process's container. */
static int open_container(pid_t pid)
{
    int fd = outermost(proc_open(pid, "ns/pid", O_RDONLY), "/proc/self/ns/pid");

    if (fd != SAME_AS_OURS)
        return fd;
    return outermost_user_namespace(proc_open(pid, "ns/user", O_RDONLY));
}

static uid_t creator_of(int fd)
{
    bool is_user_namespace = ioctl(fd, NS_GET_NSTYPE) == CLONE_NEWUSER;
    int users = is_user_namespace ? fd : outermost_user_namespace(ioctl(fd, NS_GET_USERNS));
    uid_t maker = 0;

    if (users < 0)
        return 0;
    ioctl(users, NS_GET_OWNER_UID, &maker);
    if (users != fd)
        close(users);
    return maker;
}

/* For a monitor without CAP_SYS_PTRACE, which may not open another user's namespaces. */
static bool looks_like_host(pid_t pid)
{
    char ours[512], theirs[512];

    if (proc_own_thread_id(pid, 0))
        return false;
    proc_read(getpid(), 0, "uid_map", ours, sizeof(ours));
    /* Read the process's map last, so that the check fails if the process has ended meanwhile. */
    return proc_read(pid, 0, "uid_map", theirs, sizeof(theirs)) && !strcmp(ours, theirs);
}

/* The process that had this pid may have ended, and the pid may have been reused. */
static bool is_process_of(pid_t pid, uid_t uid)
{
    struct proc_stat stat;
    uid_t its_uid;
    gid_t gid;

    if (pid <= 0 || !proc_stat(pid, pid, &stat) || stat.is_kernel_thread)
        return false;
    return proc_ids(pid, &its_uid, &gid) && its_uid == uid && proc_process_of(pid) == pid;
}

struct container containers_hold(struct containers *containers, pid_t pid, uid_t uid)
{
    const struct container unknown = {.serial = UNKNOWN_CONTAINER, .maker = uid};

    if (!is_process_of(pid, uid))
        return (struct container){.serial = UNKNOWN_CONTAINER};
    int fd = open_container(pid);
    if (fd == SAME_AS_OURS || (fd == NOT_KNOWN && looks_like_host(pid)))
        return (struct container){0};
    if (fd == NOT_KNOWN)
        return unknown;
    uint32_t inode = inode_of(fd);
    struct held_container *held =
        table_get(&containers->held, &inode, sizeof(inode), sizeof(*held), SIZE_MAX);
    if (held && !held->holders++) {
        containers->last_serial = containers->last_serial % (UNKNOWN_CONTAINER - 1) + 1;
        held->container = (struct container){containers->last_serial, inode, creator_of(fd)};
        held->fd = fd;
    } else {
        close(fd);
    }
    return held ? held->container : unknown;
}

/* NULL for the host, and for a container that is not known. */
static struct held_container *find(struct containers *containers, const struct container *container)
{
    return table_find(&containers->held, &container->inode, sizeof(container->inode));
}

void containers_hold_again(struct containers *containers, const struct container *container)
{
    struct held_container *held = find(containers, container);

    if (held)
        held->holders++;
}

void containers_release(struct containers *containers, const struct container *container)
{
    struct held_container *held = find(containers, container);

    if (!held || --held->holders)
        return;
    close(held->fd);
    table_remove(&containers->held, held);
}

/* Each network namespace has entries of its own in /proc, which anyone may read. */
static bool may_share_our_network(pid_t pid)
{
    int fd = proc_open(pid, "net/unix", O_PATH);
    struct proc_stat process;
    struct stat ours, theirs;
    bool is_known = fd >= 0 && !fstat(fd, &theirs) && !stat("/proc/self/net/unix", &ours);

    close_if_open(fd);
    if (is_known)
        return theirs.st_ino == ours.st_ino;
    /* A process has no net/ once its main thread has ended. If other threads run, assume yes. */
    return proc_stat(pid, pid, &process) && !process.has_ended;
}

bool containers_may_share_our_network(void)
{
    struct buffer pids = {0};
    bool may_share = proc_hides_others_from(getpid());

    proc_list(0, &pids);
    BUFFER_EACH(const pid_t, pid, &pids)
        may_share = may_share || (!looks_like_host(*pid) && may_share_our_network(*pid));
    buffer_free(&pids);
    return may_share;
}

bool container_has_process(const struct container *container, pid_t pid)
{
    int fd = open_container(pid);
    bool has_it = fd >= 0 && inode_of(fd) == container->inode;

    close_if_open(fd);
    return has_it;
}
