/* Walks a name at a time, as openat2() is missing before Linux 5.6 and under some sandboxes. */
#include "plugin/helpers/file_writer/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int folder_fail(const struct folder *folder, const char *verb, const char *name, error_text *error)
{
    return fail_errno(error, "cannot %s %.200s/%.200s", verb, folder->path, name);
}

static int enter(struct folder *folder, const char *name, bool makes_it, error_text *error)
{
    int fd = openat(folder->fd, name, O_PATH | O_NOFOLLOW);
    struct stat status;

    if (fd < 0 && errno == ENOENT && makes_it) {
        /* The other ranks are making it too. */
        if (mkdirat(folder->fd, name, 0750) && errno != EEXIST)
            return folder_fail(folder, "make the directory", name, error);
        fd = openat(folder->fd, name, O_PATH | O_NOFOLLOW);
    }
    if (fd < 0)
        return folder_fail(folder, "open the directory", name, error);
    close(folder->fd);
    folder->fd = fd;
    snprintf(folder->path + strlen(folder->path), sizeof(folder->path) - strlen(folder->path),
             "/%s", name);
    if (fstat(fd, &status))
        return fail_errno(error, "cannot look at %.400s", folder->path);
    if (S_ISLNK(status.st_mode))
        return fail(error, -ELOOP, "%.400s is a symbolic link; name the directory itself",
                    folder->path);
    return S_ISDIR(status.st_mode) ? 0
                                   : fail(error, -ENOTDIR, "%.400s is no directory", folder->path);
}

int folder_open(struct folder *folder, int root_fd, const char *path, size_t length,
                bool makes_directories, error_text *error)
{
    char names[PATH_MAX], *rest = names;
    int result = 0;

    *folder = (struct folder){.fd = root_fd};
    snprintf(names, sizeof(names), "%.*s", (int)length, path);
    for (const char *name; !result && (name = strsep(&rest, "/"));)
        if (*name)
            result = enter(folder, name, makes_directories, error);
    return result;
}

static int refuse_taken(const struct folder *folder, const char *name, error_text *error)
{
    return fail(error, -EEXIST, "%.200s/%.200s exists already; remove it or choose another name",
                folder->path, name);
}

int folder_check_free(const struct folder *folder, const char *name, error_text *error)
{
    struct stat status;

    if (!fstatat(folder->fd, name, &status, AT_SYMLINK_NOFOLLOW))
        return refuse_taken(folder, name, error);
    return errno == ENOENT ? 0 : folder_fail(folder, "create", name, error);
}

int folder_create(const struct folder *folder, const char *name, error_text *error)
{
    int fd = openat(folder->fd, name, O_RDWR | O_CREAT | O_EXCL | O_NOFOLLOW, 0600);

    if (fd >= 0)
        return fd;
    return errno == EEXIST ? refuse_taken(folder, name, error)
                           : folder_fail(folder, "create", name, error);
}

int folder_rename(const struct folder *folder, const char *from, const char *to, error_text *error)
{
    int result;

    if (!renameat2(folder->fd, from, folder->fd, to, RENAME_NOREPLACE))
        return 0;
    /* NFS and Lustre do not know the flag. */
    result = folder_check_free(folder, to, error);
    if (!result && renameat(folder->fd, from, folder->fd, to))
        result = folder_fail(folder, "rename", from, error);
    return result;
}
