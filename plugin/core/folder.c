/* Creates folders, and checks them through descriptors so that they cannot be swapped later. */
#include "plugin/core/folder.h"

#include "proto/util/file_compare.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

#define UNFINISHED_COPY ".moving"

static int refuse_unsafe_folder(const char *path, error_text *error)
{
    return fail(error, -EPERM,
                "%s must belong to the monitor's user, and others must not be able to write to it",
                path);
}

int folder_open_existing(const char *path, error_text *error)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;

    if (fd < 0)
        return fail_errno(error, "cannot open %s, which must be a folder and no link", path);
    if (!fstat(fd, &status) && status.st_uid == geteuid() && !(status.st_mode & S_IWOTH))
        return fd;
    close(fd);
    return refuse_unsafe_folder(path, error);
}

int folder_open_own(const char *path, mode_t mode, error_text *error)
{
    if (mkdir(path, mode) && errno != EEXIST)
        return fail_errno(error, "cannot make %s", path);
    return folder_open_existing(path, error);
}

int folder_make_private(int folder, const char *path, gid_t group, error_text *error)
{
    bool has_group = group != NO_GROUP && !fchown(folder, (uid_t)-1, group);

    if (fchmod(folder, has_group ? 0750 : 0700))
        return fail_errno(error, "cannot make %s private", path);
    return 0;
}

/* Mode 0711 lets the group reach subfolders. `path` may be the user's symlink to another disk. */
static int make_state_folder(const char *path, error_text *error)
{
    struct stat link, target;

    if (!mkdir(path, 0711))
        chmod(path, 0711); /* whatever the umask */
    else if (errno != EEXIST)
        return fail_errno(error, "cannot make %s", path);
    if (lstat(path, &link) || stat(path, &target))
        return fail_errno(error, "cannot open %s", path);
    if (link.st_uid != geteuid() && link.st_uid != 0)
        return refuse_unsafe_folder(path, error);
    if (target.st_uid != geteuid() || (target.st_mode & S_IWOTH))
        return refuse_unsafe_folder(path, error);
    return 0;
}

int folder_make_state(const struct config *config, error_text *error)
{
    char parent[sizeof(config->state_root)];

    /* Make the parents, such as ~/.local. make_state_folder() reports any failure below. */
    for (const char *end = config->state_root; (end = strchr(end + 1, '/'));) {
        snprintf(parent, sizeof(parent), "%.*s", (int)(end - config->state_root),
                 config->state_root);
        mkdir(parent, 0700);
    }
    int result = make_state_folder(config->state_root, error);
    if (result)
        return result;
    return make_state_folder(config->state_dir, error);
}

void folder_remove_state(const struct config *config)
{
    /* STATE_FOLDER is a mount point in the systemd service and in the DaemonSet. */
    if (strcmp(config->state_dir, STATE_FOLDER) != 0)
        rmdir(config->state_dir);
    if (strcmp(config->state_root, STATE_FOLDER) != 0)
        rmdir(config->state_root);
}

static int open_to_read(int folder, const char *name)
{
    return openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

static int write_copy(int source, const struct stat *status, int copy)
{
    for (off_t done = 0; done < status->st_size;) {
        ssize_t size = sendfile(copy, source, &done, (size_t)(status->st_size - done));

        if (size < 0)
            return -errno;
        if (!size)
            return -EIO;
    }
    if (!fchown(copy, (uid_t)-1, status->st_gid))
        fchmod(copy, status->st_mode & 0640);
    futimens(copy, (const struct timespec[]){status->st_atim, status->st_mtim});
    return fsync(copy) ? -errno : 0;
}

/* Writes to a temporary name, and renames the copy when it is complete. */
static int copy_file(int source, const struct stat *status, int to, const char *name)
{
    unlinkat(to, UNFINISHED_COPY, 0);
    int copy = openat(to, UNFINISHED_COPY, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (copy < 0)
        return -errno;
    int result = write_copy(source, status, copy);
    close(copy);
    if (!result && renameat(to, UNFINISHED_COPY, to, name))
        result = -errno;
    if (result)
        unlinkat(to, UNFINISHED_COPY, 0);
    return result;
}

static int move_file(int from, int to, const char *name, const struct stat *status)
{
    int source = open_to_read(from, name), result = 0;

    if (source < 0)
        return -errno;
    int existing = open_to_read(to, name);
    if (existing >= 0) {
        /* An earlier move may have been stopped just before it removed the original. */
        result = files_have_same_bytes(source, existing) ? 0 : -EEXIST;
        close(existing);
    } else if (errno != ENOENT) {
        result = -errno;
    } else if (linkat(from, name, to, name, 0)) {
        result = copy_file(source, status, to, name);
    }
    close(source);
    if (result)
        return result;
    if (fsync(to))
        return -errno;
    return unlinkat(from, name, 0) ? -errno : 0;
}

int folder_move_files(int from, int to, const char *pattern, error_text *error)
{
    struct stat source, target;
    struct dirent **entries;
    int moved = 0, failure = 0;

    if (fstat(from, &source) || fstat(to, &target) || files_are_same(&source, &target))
        return 0;
    int count = scandirat(from, ".", &entries, NULL, alphasort);
    if (count < 0)
        return fail_errno(error, "cannot list the folder");
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        struct stat status;
        bool matches =
            !fnmatch(pattern, name, 0) && !fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW);

        if (matches && S_ISREG(status.st_mode) && status.st_uid == geteuid()) {
            int result = move_file(from, to, name, &status);

            if (result)
                failure = fail(error, result, "cannot move %s: %s", name, strerror(-result));
            else
                moved++;
        }
        free(entries[i]);
    }
    free(entries);
    return failure ? failure : moved;
}
