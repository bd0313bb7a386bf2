/* Uses openat(), because openat2() is missing before Linux 5.6 and under some sandboxes. */
#include "plugin/core/path_walk.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define OPEN_FLAGS (O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

static int check_trust(struct path_walk *walk)
{
    struct stat status;

    if (!walk->is_trusted)
        return 0;
    if (!fstat(walk->fd, &status) && walk->is_trusted(&status, walk->context))
        return 0;
    walk->failed_step = PATH_WALK_TRUST;
    return -EPERM;
}

static int descend(struct path_walk *walk)
{
    size_t used = strlen(walk->path);
    int fd = openat(walk->fd, walk->name, OPEN_FLAGS);

    if (fd < 0 && errno == ENOENT && walk->makes_directories) {
        /* Other ranks may be making it too. */
        if (mkdirat(walk->fd, walk->name, 0750) && errno != EEXIST) {
            walk->failed_step = PATH_WALK_MKDIR;
            return -errno;
        }
        fd = openat(walk->fd, walk->name, OPEN_FLAGS);
    }
    if (fd < 0) {
        walk->failed_step = PATH_WALK_OPEN;
        return -errno;
    }
    close(walk->fd);
    walk->fd = fd;
    snprintf(walk->path + used, sizeof(walk->path) - used, "/%s", walk->name);
    return check_trust(walk);
}

int path_walk(struct path_walk *walk, char *names)
{
    int result = check_trust(walk);

    while (!result && names) {
        walk->name = strsep(&names, "/");
        if (*walk->name)
            result = descend(walk);
    }
    return result;
}
