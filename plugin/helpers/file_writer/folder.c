/* Opens the output directory, and creates and renames files in it without replacing any. */
#include "plugin/helpers/file_writer/folder.h"

#include "plugin/core/path_walk.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int folder_fail(const struct folder *folder, const char *verb, const char *name, error_text *error)
{
    return fail_errno(error, "cannot %s %.200s/%.200s", verb, folder->path, name);
}

static int describe_failure(const struct folder *folder, const struct path_walk *walk, int result,
                            error_text *error)
{
    char path[PATH_MAX + NAME_MAX + 1];
    struct stat status;

    errno = -result;
    if (walk->failed_step == PATH_WALK_MKDIR)
        return folder_fail(folder, "make the directory", walk->name, error);
    if (result != -ENOTDIR)
        return folder_fail(folder, "open the directory", walk->name, error);
    snprintf(path, sizeof(path), "%s/%.255s", folder->path, walk->name);
    if (fstatat(folder->fd, walk->name, &status, AT_SYMLINK_NOFOLLOW))
        return fail_errno(error, "cannot look at %.400s", path);
    if (S_ISLNK(status.st_mode))
        return fail(error, -ELOOP, "%.400s is a symbolic link; name the directory itself", path);
    return fail(error, -ENOTDIR, "%.400s is no directory", path);
}

int folder_open(struct folder *folder, int root_fd, const char *path, size_t length,
                bool makes_directories, error_text *error)
{
    struct path_walk walk = {.fd = root_fd, .makes_directories = makes_directories};
    char names[PATH_MAX];

    snprintf(names, sizeof(names), "%.*s", (int)length, path);
    int result = path_walk(&walk, names);
    folder->fd = walk.fd;
    memcpy(folder->path, walk.path, sizeof(folder->path));
    return result ? describe_failure(folder, &walk, result, error) : 0;
}

static int fail_exists(const struct folder *folder, const char *name, error_text *error)
{
    return fail(error, -EEXIST, "%.200s/%.200s exists already; remove it or choose another name",
                folder->path, name);
}

int folder_check_free(const struct folder *folder, const char *name, error_text *error)
{
    struct stat status;

    if (!fstatat(folder->fd, name, &status, AT_SYMLINK_NOFOLLOW))
        return fail_exists(folder, name, error);
    return errno == ENOENT ? 0 : folder_fail(folder, "create", name, error);
}

int folder_create(const struct folder *folder, const char *name, error_text *error)
{
    int fd = openat(folder->fd, name, O_RDWR | O_CREAT | O_EXCL | O_NOFOLLOW, 0600);

    if (fd >= 0)
        return fd;
    return errno == EEXIST ? fail_exists(folder, name, error)
                           : folder_fail(folder, "create", name, error);
}

int folder_rename(const struct folder *folder, const char *from, const char *to, error_text *error)
{
    if (!renameat2(folder->fd, from, folder->fd, to, RENAME_NOREPLACE))
        return 0;
    /* NFS and Lustre do not support RENAME_NOREPLACE. */
    int result = folder_check_free(folder, to, error);
    if (!result && renameat(folder->fd, from, folder->fd, to))
        result = folder_fail(folder, "rename", from, error);
    return result;
}
