/* Compares input files, and intersects their permissions. */
#include "plugin/cli/common/inputs.h"

#include "plugin/cli/common/cli.h"

#include <fcntl.h>
#include <sys/xattr.h>

/* With an access control list, the mode no longer says who may read. */
#define ACL_ATTRIBUTE "system.posix_acl_access"

bool file_is_standard_output(const struct stat *file)
{
    struct stat output;

    return !fstat(STDOUT_FILENO, &output) && files_are_same(&output, file);
}

size_t inputs_count(char *const *paths)
{
    size_t count = 0;

    while (paths[count])
        count++;
    return count;
}

struct input {
    const char *path;
    struct stat status;
};

static bool inputs_are_equal(const struct input *a, const struct input *b)
{
    if (files_are_same(&a->status, &b->status))
        return true;
    if (!S_ISREG(a->status.st_mode) || !S_ISREG(b->status.st_mode))
        return false;
    if (a->status.st_size != b->status.st_size)
        return false;
    int a_fd = open(a->path, O_RDONLY | O_CLOEXEC);
    int b_fd = open(b->path, O_RDONLY | O_CLOEXEC);
    bool are_equal = a_fd >= 0 && b_fd >= 0 && files_have_same_bytes(a_fd, b_fd);
    close_if_open(a_fd);
    close_if_open(b_fd);
    return are_equal;
}

static bool is_among(const struct input *input, const struct input *others, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (inputs_are_equal(input, &others[i]))
            return true;
    return false;
}

char **inputs_distinct(char *const *paths)
{
    size_t count = inputs_count(paths), kept = 0;
    char **distinct = cli_calloc(count + 1, sizeof(*distinct));
    struct input *seen = cli_calloc(count + 1, sizeof(*seen));

    for (size_t i = 0; i < count; i++) {
        struct input input = {.path = paths[i]};

        if (!stat(input.path, &input.status) && is_among(&input, seen, kept))
            continue;
        seen[kept] = input;
        distinct[kept++] = paths[i];
    }
    free(seen);
    return distinct;
}

void permissions_limit(struct permissions *permissions, const char *path)
{
    struct stat file;

    if (stat(path, &file) || !S_ISREG(file.st_mode) || getxattr(path, ACL_ATTRIBUTE, NULL, 0) > 0) {
        permissions->mode = 0;
        return;
    }
    /* What the file denies its own group must not be given to everyone. */
    permissions->mode &= file.st_mode & (S_IRWXG | (file.st_mode & S_IRWXG) >> 3);
    /* For a file of another group, the members of our group count as others. */
    if (file.st_gid != permissions->group)
        permissions->mode &= S_IRWXO;
}

struct permissions inputs_permissions(char *const *paths)
{
    struct permissions permissions = {0};
    mode_t mask = umask(0);
    struct stat first;

    umask(mask);
    if (stat(paths[0], &first))
        return permissions;
    permissions.mode = 0066 & ~mask;
    permissions.group = first.st_gid;
    for (char *const *path = paths; *path; path++)
        permissions_limit(&permissions, *path);
    return permissions;
}

void permissions_apply(const struct permissions *permissions, int fd)
{
    mode_t mode = permissions->mode;
    struct stat file;

    if (fstat(fd, &file))
        return;
    if (file.st_gid != permissions->group || fgetxattr(fd, ACL_ATTRIBUTE, NULL, 0) > 0)
        mode &= S_IRWXO;
    /* Whoever may list a folder may enter it. */
    if (S_ISDIR(file.st_mode))
        mode |= (mode & (S_IRGRP | S_IROTH)) >> 2;
    /* Some file systems have no modes, and refuse. */
    fchmod(fd, (file.st_mode & (S_ISGID | S_IRWXU)) | mode);
}
