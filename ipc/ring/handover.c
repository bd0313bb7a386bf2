/* Sends and receives a ring's descriptor with SCM_RIGHTS. */
#include "ipc/ring/handover.h"

#include "ipc/transport/sp.h"

#include <sys/socket.h>
#include <sys/stat.h>

union control {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(sizeof(int))];
};

int handover_send(const char *path, int ring_fd)
{
    union control control = {.aligned = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct sockaddr_un address;
    const struct msghdr message = {
        .msg_name = &address,
        .msg_namelen = sizeof(address),
        .msg_control = &control,
        .msg_controllen = CMSG_SPACE(sizeof(int)),
    };
    int result = socket_address(&address, path, RING_SOCKET_SUFFIX, NULL);

    if (result)
        return result;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;
    memcpy(CMSG_DATA(&control.aligned), &ring_fd, sizeof(ring_fd));
    result = sendmsg(fd, &message, MSG_NOSIGNAL) < 0 ? -errno : 0;
    close(fd);
    return result;
}

int handover_listen(const char *path, error_text *error)
{
    struct sockaddr_un address;
    int result = socket_address(&address, path, RING_SOCKET_SUFFIX, error);

    if (result)
        return result;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool is_set_up = fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    bool is_bound = is_set_up && !bind(fd, (struct sockaddr *)&address, sizeof(address));
    if (is_bound && !chmod(address.sun_path, 0666))
        return fd;
    result = fail_errno(error, "cannot listen on %s", address.sun_path);
    close_if_open(fd);
    return result;
}

int handover_receive(int socket_fd, pid_t *pid)
{
    union control control;
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof(control)};
    struct ucred sender = {0};
    int ring_fd = -EBADMSG;

    if (recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC) < 0)
        return -EAGAIN;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
        if (part->cmsg_type == SCM_CREDENTIALS)
            memcpy(&sender, CMSG_DATA(part), sizeof(sender));
        for (size_t at = 0; part->cmsg_type == SCM_RIGHTS && CMSG_LEN(at) < part->cmsg_len;
             at += sizeof(int)) {
            close_if_open(ring_fd);
            memcpy(&ring_fd, CMSG_DATA(part) + at, sizeof(ring_fd));
        }
    }
    *pid = sender.pid;
    return ring_fd;
}
