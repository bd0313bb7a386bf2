/* Checks a folder through its descriptor, so that it cannot be swapped afterwards. */
#include "plugin/core/folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

int folder_open_own(const char *path, mode_t mode, error_text *error)
{
    struct stat status;
    int fd;

    if (mkdir(path, mode) && errno != EEXIST)
        return fail_errno(error, "cannot make %s", path);
    fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(error, "cannot open %s, which must be a folder and no link", path);
    if (!fstat(fd, &status) && status.st_uid == geteuid() && !(status.st_mode & S_IWOTH))
        return fd;
    close(fd);
    return fail(error, -EPERM,
                "%s must belong to the monitor's user, and others must not be able to write to it",
                path);
}
