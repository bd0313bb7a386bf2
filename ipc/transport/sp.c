/* Framing, error codes and socket addresses that the monitor and its clients share. */
#include "ipc/transport/sp.h"

#include <stdio.h>
#include <sys/socket.h>

static const int errno_of_code[] = {
    [RANKSCOPE__V1__ERROR__CODE__INTERNAL] = EIO,
    [RANKSCOPE__V1__ERROR__CODE__BAD_REQUEST] = EINVAL,
    [RANKSCOPE__V1__ERROR__CODE__DENIED] = EPERM,
    [RANKSCOPE__V1__ERROR__CODE__NOT_FOUND] = ENOENT,
    [RANKSCOPE__V1__ERROR__CODE__LIMIT] = EDQUOT,
    [RANKSCOPE__V1__ERROR__CODE__TRY_AGAIN] = EAGAIN,
};

Rankscope__V1__Error__Code sp_error_code_of(int result)
{
    for (size_t code = 0; code < COUNT_OF(errno_of_code); code++)
        if (errno_of_code[code] == -result)
            return (Rankscope__V1__Error__Code)code;
    return RANKSCOPE__V1__ERROR__CODE__INTERNAL;
}

int sp_errno_of(Rankscope__V1__Error__Code code)
{
    return (size_t)code < COUNT_OF(errno_of_code) ? -errno_of_code[code] : -EIO;
}

uint8_t *sp_append_message(struct buffer *out, size_t head_bytes, size_t length)
{
    uint8_t head[SP_HEAD_BYTES], *message = buffer_grow(out, head_bytes + length);

    sp_put_head(head, length);
    return message ? mempcpy(message, head + SP_HEAD_BYTES - head_bytes, head_bytes) : NULL;
}

const char *socket_path(const char *given)
{
    const char *path = given ?: secure_getenv("RANKSCOPE_SOCKET");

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
    int result = socket_address(&address, path, "", error);

    if (result)
        return result;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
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

int socket_check_listening(const char *path, error_text *error)
{
    int fd = socket_connect(path, error);

    close_if_open(fd);
    return fd >= 0 || fd == -EAGAIN ? 0 : fd;
}
