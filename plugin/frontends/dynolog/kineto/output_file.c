/* Kineto opens whatever it is told to, follows links, and reports a failure only in its own log. */
#include "plugin/frontends/dynolog/kineto/output_file.h"

#include "plugin/core/path_walk.h"
#include "plugin/core/proc.h"
#include "plugin/frontends/dynolog/background_task.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)
#define MAX_GROUPS 1024
#define MAX_OPEN_TRIES 64

struct place {
    int folder;
    char names[2][NAME_MAX + 1]; /* the file, and its draft */
};

static bool shares_with_us(pid_t pid, const char *name)
{
    struct stat theirs, ours;
    int their_fd = proc_open(pid, name, O_PATH), our_fd = proc_open(getpid(), name, O_PATH);
    bool same = their_fd >= 0 && our_fd >= 0 && !fstat(their_fd, &theirs) &&
                !fstat(our_fd, &ours) && theirs.st_dev == ours.st_dev &&
                theirs.st_ino == ours.st_ino;

    if (their_fd >= 0)
        close(their_fd);
    if (our_fd >= 0)
        close(our_fd);
    return same;
}

/* These calls change only this thread, unlike libc's setgroups(). */
static bool take_rights(const struct kineto_file *file)
{
    char status[16 * KIB], *at, *end;
    gid_t groups[MAX_GROUPS], gid;
    bool was_dumpable = prctl(PR_GET_DUMPABLE) == 1;
    size_t count = 0;
    uid_t uid;

    if (file->uid == geteuid())
        return true;
    if (!proc_ids(file->pid, &uid, &gid) || uid != file->uid)
        gid = (gid_t)-2;
    else if (proc_read(file->pid, 0, "status", status, sizeof(status)) &&
             (at = strstr(status, "\nGroups:")))
        for (at += strlen("\nGroups:"); count < MAX_GROUPS; at = end, count++) {
            groups[count] = (gid_t)strtoul(at, &end, 10);
            if (end == at)
                break;
        }
    if (syscall(SYS_setgroups, count, groups))
        return false;
    setfsgid(gid);
    setfsuid(file->uid);
    if (was_dumpable)
        prctl(PR_SET_DUMPABLE, 1);
    return (uid_t)setfsuid((uid_t)-1) == file->uid;
}

static bool make_absolute(struct kineto_file *file)
{
    char link[32], folder[PATH_MAX / 2], name[PATH_MAX / 2];
    ssize_t size;

    if (*file->path == '/')
        return true;
    snprintf(link, sizeof(link), "/proc/%d/cwd", file->pid);
    size = readlink(link, folder, sizeof(folder) - 1);
    if (size <= 0)
        return false;
    folder[size] = '\0';
    snprintf(name, sizeof(name), "%.2000s", file->path);
    snprintf(file->path, sizeof(file->path), "%s/%s", folder, name);
    return true;
}

/* Returns the trainer's root, or -1. */
static int enter(struct kineto_file *file)
{
    int root = proc_open(file->pid, "root", FOLDER_FLAGS);

    if (root >= 0)
        file->shares_our_root |=
            shares_with_us(file->pid, "root") && shares_with_us(file->pid, "ns/mnt");
    else if (file->shares_our_root) /* it has ended, perhaps just after writing the file */
        root = open("/", FOLDER_FLAGS);
    if (root >= 0 && !(make_absolute(file) && take_rights(file))) {
        close(root);
        root = -1;
    }
    file->is_unseen = root < 0;
    return root;
}

static int open_folder(int root, const char *path)
{
    struct open_how how = {.flags = FOLDER_FLAGS, .resolve = RESOLVE_IN_ROOT};
    int fd, tries = 0;

    /* Anyone's rename can cause EAGAIN, so that must not lead to the open that leaves the root. */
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

/* Whether nobody but root and the trainer's user could replace one of its entries. */
static bool is_trusted(const struct stat *folder, const void *context)
{
    const struct kineto_file *file = context;

    if (folder->st_uid && folder->st_uid != file->uid)
        return false;
    return !is_shared(folder) || folder->st_mode & S_ISVTX;
}

/* Moves `*folder` down through `names`, by trusted folders only. */
static int descend(struct kineto_file *file, int *folder, char *names)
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

static int find_place(struct kineto_file *file, struct place *place)
{
    size_t confined = strlen(file->confined_to);
    int root = enter(file), result = 0;
    char folder[PATH_MAX], *name;

    place->folder = -1;
    if (root < 0)
        return fail(&file->error, -EPERM, "the monitor may not look at the files of process %d",
                    file->pid);
    memcpy(folder, file->path, sizeof(folder));
    name = strrchr(folder, '/');
    *name++ = '\0';
    if (!*name || strlen(name) + strlen(".tmp") > NAME_MAX)
        result = fail(&file->error, -EINVAL, "%.300s is no name for a file", file->path);
    else
        place->folder = open_folder(root, confined ? file->confined_to : *folder ? folder : "/");
    if (!result && place->folder < 0)
        result = fail_errno(&file->error, "the trainer cannot reach %.300s", file->path);
    close(root);
    if (result)
        return result;
    snprintf(place->names[0], sizeof(place->names[0]), "%.251s", name);
    snprintf(place->names[1], sizeof(place->names[1]), "%.251s.tmp", name);
    return confined ? descend(file, &place->folder, folder + MIN(confined, strlen(folder))) : 0;
}

static bool is_reservation(const struct kineto_file *file, const struct stat *status)
{
    return S_ISREG(status->st_mode) && !status->st_size && status->st_nlink == 1 &&
           status->st_uid == file->uid;
}

/* Elsewhere, a file system may show the trainer's own files under another uid. */
static bool is_anothers(const struct kineto_file *file, const struct stat *folder,
                        const struct stat *status)
{
    return folder->st_mode & S_ISVTX && status->st_uid != file->uid;
}

static int check_name(struct kineto_file *file, const struct place *place, bool is_draft)
{
    const char *name = place->names[is_draft], *suffix = is_draft ? ".tmp" : "";
    bool is_opened = is_draft || file->is_written_in_place, exists;
    struct stat folder, status;
    int fd;

    if (fstat(place->folder, &folder))
        return fail_errno(&file->error, "cannot look at %.300s", file->path);
    exists = !fstatat(place->folder, name, &status, AT_SYMLINK_NOFOLLOW);
    /* Also another request's reservation, which could end before this one's. */
    if (exists && *file->confined_to)
        return fail(&file->error, -EEXIST,
                    "%.300s%s exists, and only the trainer's own user may have it replaced",
                    file->path, suffix);
    if (exists && (S_ISDIR(status.st_mode) || (is_anothers(file, &folder, &status) && file->uid &&
                                               folder.st_uid != file->uid)))
        return fail(&file->error, -EACCES, "the trainer cannot replace %.300s%s", file->path,
                    suffix);
    if (!*file->confined_to || !is_opened || !is_shared(&folder))
        return 0;
    /* In a sticky folder, nobody can put a link in the place of the trainer's own file. */
    fd = openat(place->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(&file->error, "the trainer cannot make %.300s%s", file->path, suffix);
    /* The trace keeps this mode, so it is the one that Kineto would have given it. */
    fchmod(fd, 0666 & ~proc_umask(file->pid));
    close(fd);
    file->is_reserved = true;
    return 0;
}

void kineto_file_check(void *data)
{
    struct kineto_file *file = data;
    /* In a user namespace of its own, it may have rights that its uid does not show. */
    bool may_do_more = !shares_with_us(file->pid, "ns/user");
    struct place place;
    int result = find_place(file, &place);

    /* An old kernel, or a container's filter, does not have this call. */
    if (!result && syscall(SYS_faccessat2, place.folder, ".", W_OK | X_OK, AT_EACCESS) &&
        errno != ENOSYS && errno != EPERM)
        result = fail_errno(&file->error, "the trainer cannot write %.300s", file->path);
    for (int is_draft = 0; is_draft < 2 && !result; is_draft++)
        result = check_name(file, &place, is_draft);
    if (place.folder >= 0)
        close(place.folder);
    if (!*file->confined_to && (file->is_unseen || (result == -EACCES && may_do_more)))
        result = 0;
    file->result = result;
}

void kineto_file_look(void *data)
{
    struct kineto_file *file = data;
    struct place place;
    struct stat folder, status;

    file->changed_ns = 0;
    if (!find_place(file, &place) && !fstat(place.folder, &folder) &&
        !fstatat(place.folder, place.names[0], &status, AT_SYMLINK_NOFOLLOW) && status.st_size &&
        !is_anothers(file, &folder, &status))
        file->changed_ns = (int64_t)((uint64_t)status.st_ctim.tv_sec * SECOND_NS +
                                     (uint64_t)status.st_ctim.tv_nsec);
    if (place.folder >= 0)
        close(place.folder);
}

static void remove_reservation(void *data)
{
    struct kineto_file *file = data;
    struct place place;
    struct stat status;
    int result = find_place(file, &place);

    for (int is_draft = !file->is_written_in_place; is_draft < 2 && !result; is_draft++)
        if (!fstatat(place.folder, place.names[is_draft], &status, AT_SYMLINK_NOFOLLOW) &&
            is_reservation(file, &status))
            unlinkat(place.folder, place.names[is_draft], 0);
    if (place.folder >= 0)
        close(place.folder);
}

void kineto_file_release(const struct kineto_file *file, struct event_base *events)
{
    if (file->is_reserved)
        background_task_cancel(background_task_start(
            events, &(struct background_task_options){.work = remove_reservation,
                                                      .data = file,
                                                      .size = sizeof(*file),
                                                      .tenant = kineto_file_tenant(file)}));
}
