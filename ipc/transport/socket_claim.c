/* Checks and locks the socket's path. nng alone would silently delete a regular file there. */
#include "ipc/transport/socket_claim.h"

#include "ipc/transport/sp.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <sys/stat.h>

#define LOCK_SUFFIX ".lock"
#define OTHER_PATH "choose another with --socket or RANKSCOPE_SOCKET"

/* The caller has checked the length. */
static struct sockaddr_un path_with_suffix(const char *path, const char *suffix)
{
    struct sockaddr_un address = {0};

    socket_address(&address, path, suffix, NULL);
    return address;
}

static int take_lock(const char *path, error_text *error)
{
    const struct sockaddr_un name = path_with_suffix(path, LOCK_SUFFIX);

    for (;;) {
        int fd = open(name.sun_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
        struct stat status;

        if (fd < 0)
            return fail(error, -errno, "cannot listen on %s (%s); " OTHER_PATH, path,
                        strerror(errno));
        if (flock(fd, LOCK_EX | LOCK_NB)) {
            close(fd);
            return fail(error, -EADDRINUSE,
                        "a monitor is already running on %s; stop it, or " OTHER_PATH, path);
        }
        /* The monitor before us may have removed the file between our open and our lock. */
        if (fstat(fd, &status) || status.st_nlink)
            return fd;
        close(fd);
    }
}

static int remove_stale(const char *path, error_text *error)
{
    struct stat status;

    if (lstat(path, &status))
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return fail(error, -EEXIST, "%s exists and is not a socket; remove it, or " OTHER_PATH,
                    path);
    return unlink(path) ? fail_errno(error, "cannot remove the stale socket %s", path) : 0;
}

static void unlock(const char *path, int lock_fd)
{
    unlink(path_with_suffix(path, LOCK_SUFFIX).sun_path);
    close(lock_fd);
}

int socket_claim(const char *path, error_text *error)
{
    struct sockaddr_un address;
    int result = socket_address(&address, path, "", error);

    if (result)
        return result;
    const char *folder = dirname(address.sun_path);
    if (!mkdir(folder, 0755))
        chmod(folder, 0755); /* whatever the umask: any user may register */
    else if (errno != EEXIST)
        return fail(error, -errno, "cannot make the socket's folder %s (%s); " OTHER_PATH, folder,
                    strerror(errno));
    int lock_fd = take_lock(path, error);
    if (lock_fd < 0)
        return lock_fd;
    if (!socket_check_listening(path, NULL))
        result = fail(error, -EADDRINUSE, "another program is listening on %s; " OTHER_PATH, path);
    if (!result)
        result = remove_stale(path, error);
    if (!result)
        result = remove_stale(path_with_suffix(path, RING_SOCKET_SUFFIX).sun_path, error);
    if (result)
        unlock(path, lock_fd);
    return result ? result : lock_fd;
}

void socket_release(const char *path, int lock_fd)
{
    remove_stale(path, NULL);
    remove_stale(path_with_suffix(path, RING_SOCKET_SUFFIX).sun_path, NULL);
    unlock(path, lock_fd);
}
