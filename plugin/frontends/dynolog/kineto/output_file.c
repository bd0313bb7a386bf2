/* Checks the output path before Kineto gets it, as Kineto follows links and only logs failures. */
#include "plugin/frontends/dynolog/kineto/output_file.h"

#include "plugin/core/path_walk.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/background_task.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)
#define MAX_GROUPS 1024
#define MAX_OPEN_TRIES 64

struct location {
    int folder;
    char names[2][NAME_MAX + 1]; /* NAME and NAME.tmp */
};

void kineto_output_init(struct kineto_output *file, const struct proc_ancestry *process,
                        const struct kineto_options *options)
{
    *file = (struct kineto_output){process->pid, process->uid, process->container,
                                   .is_written_in_place = options->is_memory_snapshot};
    kineto_options_file(options, process->own_pids[0], file->path);
}

/* Whether /proc/PID/`name`, such as "root" or "ns/mnt", is the same as the monitor's own. */
static bool shares_with_us(pid_t pid, const char *name)
{
    char their_path[64], our_path[64];
    struct stat theirs, ours;

    snprintf(their_path, sizeof(their_path), "/proc/%d/%s", pid, name);
    snprintf(our_path, sizeof(our_path), "/proc/%d/%s", getpid(), name);
    if (stat(their_path, &theirs) || stat(our_path, &ours))
        return false;
    return theirs.st_dev == ours.st_dev && theirs.st_ino == ours.st_ino;
}

/* Takes the trainer's file permissions, on this thread only, unlike libc's setgroups(). */
static int take_rights(const struct kineto_output *file)
{
    bool was_dumpable = prctl(PR_GET_DUMPABLE) == 1;
    struct buffer groups = {0};
    uid_t uid;
    gid_t gid;

    if (file->uid == geteuid())
        return 0;
    if (proc_ids(file->pid, &uid, &gid) && uid == file->uid)
        proc_groups(file->pid, &groups);
    else
        gid = (gid_t)-2;
    long result =
        syscall(SYS_setgroups, MIN(BUFFER_COUNT(&groups, gid_t), MAX_GROUPS), groups.data);
    buffer_free(&groups);
    if (result)
        return -EPERM;
    setfsgid(gid);
    setfsuid(file->uid);
    if (was_dumpable)
        prctl(PR_SET_DUMPABLE, 1);
    return (uid_t)setfsuid((uid_t)-1) == file->uid ? 0 : -EPERM;
}

static int make_absolute(struct kineto_output *file)
{
    char link[32], folder[PATH_MAX / 2], name[PATH_MAX / 2];

    if (*file->path == '/')
        return 0;
    snprintf(link, sizeof(link), "/proc/%d/cwd", file->pid);
    ssize_t size = readlink(link, folder, sizeof(folder) - 1);
    if (size <= 0)
        return -ENOENT;
    folder[size] = '\0';
    snprintf(name, sizeof(name), "%.2000s", file->path);
    snprintf(file->path, sizeof(file->path), "%s/%s", folder, name);
    return 0;
}

/* Takes the trainer's rights, and returns the descriptor of its root. */
static int enter_trainer(struct kineto_output *file)
{
    int root = proc_open(file->pid, "root", FOLDER_FLAGS);

    if (root >= 0)
        file->shares_our_root |=
            shares_with_us(file->pid, "root") && shares_with_us(file->pid, "ns/mnt");
    else if (file->shares_our_root) /* the trainer has ended, perhaps after writing the file */
        root = open("/", FOLDER_FLAGS);
    if (root < 0)
        return -EPERM;
    if (make_absolute(file) || take_rights(file)) {
        close(root);
        return -EPERM;
    }
    return root;
}

static int open_folder(int root, const char *path)
{
    struct open_how how = {.flags = FOLDER_FLAGS, .resolve = RESOLVE_IN_ROOT};
    int fd, tries = 0;

    /* Any rename can cause EAGAIN. Retry, since the fallback below could leave the root. */
    do
        fd = (int)syscall(SYS_openat2, root, path, &how, sizeof(how));
    while (fd < 0 && errno == EAGAIN && ++tries < MAX_OPEN_TRIES);
    if (fd < 0 && (errno == ENOSYS || errno == EPERM))
        fd = openat(root, path[1] ? path + strspn(path, "/") : ".", FOLDER_FLAGS);
    return fd;
}

static bool is_shared(const struct stat *folder)
{
    return folder->st_mode & (S_IWGRP | S_IWOTH);
}

/* Whether only root and the trainer's user could replace the trainer's entries in this folder. */
static bool is_trusted(const struct stat *folder, const void *context)
{
    const struct kineto_output *file = context;

    if (folder->st_uid && folder->st_uid != file->uid)
        return false;
    return !is_shared(folder) || folder->st_mode & S_ISVTX;
}

/* Moves `*folder` down through `names`, by trusted folders only. */
static int descend(struct kineto_output *file, int *folder, char *names)
{
    struct path_walk walk = {.fd = *folder, .is_trusted = is_trusted, .context = file};
    int result = path_walk(&walk, names);

    *folder = walk.fd;
    if (!result)
        return 0;
    if (walk.failed_step == PATH_WALK_TRUST)
        return fail(&file->error, -EPERM,
                    "another user could put a link on the way to %.300s; use a folder that is "
                    "root's or the trainer's, and sticky if others may write it",
                    file->path);
    if (result == -ENOTDIR)
        return fail(&file->error, -EPERM, "\"%.100s\" in %.300s is a link, or no folder", walk.name,
                    file->path);
    errno = -result;
    return fail_errno(&file->error, "the trainer cannot reach %.300s", file->path);
}

static int open_location(struct kineto_output *file, struct location *location)
{
    size_t confined = strlen(file->confined_to);
    int root = enter_trainer(file), result = 0;
    char folder[PATH_MAX], *name;

    location->folder = -1;
    file->is_inaccessible = root < 0;
    if (root < 0)
        return fail(&file->error, -EPERM, "the monitor may not look at the files of process %d",
                    file->pid);
    memcpy(folder, file->path, sizeof(folder));
    name = strrchr(folder, '/');
    *name++ = '\0';
    const char *start = confined ? file->confined_to : folder;
    if (!*name || strlen(name) + strlen(".tmp") > NAME_MAX)
        result = fail(&file->error, -EINVAL, "%.300s is no name for a file", file->path);
    else
        location->folder = open_folder(root, *start ? start : "/");
    if (!result && location->folder < 0)
        result = fail_errno(&file->error, "the trainer cannot reach %.300s", file->path);
    close(root);
    if (result)
        return result;
    snprintf(location->names[0], sizeof(location->names[0]), "%.251s", name);
    snprintf(location->names[1], sizeof(location->names[1]), "%.251s.tmp", name);
    return confined ? descend(file, &location->folder, folder + MIN(confined, strlen(folder))) : 0;
}

static bool is_reservation(const struct kineto_output *file, const struct stat *status)
{
    return S_ISREG(status->st_mode) && !status->st_size && status->st_nlink == 1 &&
           status->st_uid == file->uid;
}

/* Whether the file is another user's. Only a sticky folder counts, because elsewhere the trainer's
 * own files may show another uid. */
static bool is_other_users(const struct kineto_output *file, const struct stat *folder,
                           const struct stat *status)
{
    return folder->st_mode & S_ISVTX && status->st_uid != file->uid;
}

static bool can_replace(const struct kineto_output *file, const struct stat *folder,
                        const struct stat *status)
{
    if (S_ISDIR(status->st_mode))
        return false;
    return !is_other_users(file, folder, status) || !file->uid || folder->st_uid == file->uid;
}

static int check_name(struct kineto_output *file, const struct location *location,
                      bool is_temporary)
{
    const char *name = location->names[is_temporary], *suffix = is_temporary ? ".tmp" : "";
    bool is_opened = is_temporary || file->is_written_in_place;
    struct stat folder, status;

    if (fstat(location->folder, &folder))
        return fail_errno(&file->error, "cannot look at %.300s", file->path);
    bool exists = !fstatat(location->folder, name, &status, AT_SYMLINK_NOFOLLOW);
    /* This also refuses another request's reserved file, which that request may remove too soon. */
    if (exists && *file->confined_to)
        return fail(&file->error, -EEXIST,
                    "%.300s%s exists, and only the trainer's own user may have it replaced",
                    file->path, suffix);
    if (exists && !can_replace(file, &folder, &status))
        return fail(&file->error, -EACCES, "the trainer cannot replace %.300s%s", file->path,
                    suffix);
    if (!*file->confined_to || !is_opened || !is_shared(&folder))
        return 0;
    /* In a sticky folder, nobody can put a link in the place of the trainer's own file. */
    int fd = openat(location->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(&file->error, "the trainer cannot make %.300s%s", file->path, suffix);
    /* Kineto's trace will keep this mode, so use the mode that Kineto would have given it. */
    fchmod(fd, 0666 & ~proc_umask(file->pid));
    close(fd);
    file->is_reserved = true;
    return 0;
}

void kineto_output_check(void *data)
{
    struct kineto_output *file = data;
    /* A trainer in its own user namespace may have rights that its uid does not show. */
    bool may_do_more = !shares_with_us(file->pid, "ns/user");
    struct location location;
    int result = open_location(file, &location);

    /* Old versions of Linux lack this call, and a container's seccomp filter may refuse it. */
    if (!result && syscall(SYS_faccessat2, location.folder, ".", W_OK | X_OK, AT_EACCESS) &&
        errno != ENOSYS && errno != EPERM)
        result = fail_errno(&file->error, "the trainer cannot write %.300s", file->path);
    for (int is_temporary = 0; is_temporary < 2 && !result; is_temporary++)
        result = check_name(file, &location, is_temporary);
    close_if_open(location.folder);
    if (!*file->confined_to && (file->is_inaccessible || (result == -EACCES && may_do_more)))
        result = 0;
    file->result = result;
}

void kineto_output_stat(void *data)
{
    struct kineto_output *file = data;
    struct location location;
    struct stat folder, status;
    int result = open_location(file, &location);

    file->changed_ns = 0;
    if (!result)
        result = fstat(location.folder, &folder);
    if (!result)
        result = fstatat(location.folder, location.names[0], &status, AT_SYMLINK_NOFOLLOW);
    if (!result && status.st_size && !is_other_users(file, &folder, &status))
        file->changed_ns = (int64_t)((uint64_t)status.st_ctim.tv_sec * SECOND_NS +
                                     (uint64_t)status.st_ctim.tv_nsec);
    close_if_open(location.folder);
}

static void remove_reservation(void *data)
{
    struct kineto_output *file = data;
    struct location location;
    struct stat status;
    int result = open_location(file, &location);

    for (int is_temporary = !file->is_written_in_place; is_temporary < 2 && !result; is_temporary++)
        if (!fstatat(location.folder, location.names[is_temporary], &status, AT_SYMLINK_NOFOLLOW) &&
            is_reservation(file, &status))
            unlinkat(location.folder, location.names[is_temporary], 0);
    close_if_open(location.folder);
}

void kineto_output_release(const struct kineto_output *file, struct event_base *events)
{
    if (file->is_reserved)
        background_task_cancel(background_task_start(
            events, &(struct background_task_options){.work = remove_reservation,
                                                      .data = file,
                                                      .size = sizeof(*file),
                                                      .tenant = kineto_output_tenant(file)}));
}
