/* Finding and reaching the monitor's socket. */
#include "ipc/transport/sp.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

const char *socket_path(const char *given)
{
    const char *path = given ? given : secure_getenv("RANKSCOPE_SOCKET");

    return path && *path ? path : RANKSCOPE_DEFAULT_SOCKET;
}

int socket_address(struct sockaddr_un *address, const char *path, const char *suffix,
                   error_text *error)
{
    size_t limit = sizeof(address->sun_path) - sizeof(RING_SOCKET_SUFFIX);

    if (strlen(path) > limit)
        return fail(error, -ENAMETOOLONG,
                    "the socket path is too long, at %zu bytes; choose one of at most %zu: %s",
                    strlen(path), limit, path);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path, sizeof(address->sun_path), "%s%s", path, suffix);
    return 0;
}

int socket_connect(const char *path, error_text *error)
{
    struct sockaddr_un address;
    int fd, result = socket_address(&address, path, "", error);

    if (result)
        return result;
    fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return fail_errno(error, "cannot make a socket");
    if (!connect(fd, (struct sockaddr *)&address, sizeof(address)))
        return fd;
    result = errno;
    close(fd);
    if (result == EAGAIN)
        return fail(error, -result, "the monitor at %s is not accepting; is it stopped?", path);
    return fail(error, -result,
                "no monitor at %s (%s); start `rankscope serve`, or set RANKSCOPE_SOCKET", path,
                strerror(result));
}
