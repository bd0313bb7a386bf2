/*
 * Uses an ipcfabric socket as dynolog does, and prints as JSON all that each call gives it.
 *
 * For each line of input it peeks at a datagram's header, receives the datagram, and answers with
 * the line's bytes, which are in hex. A line may begin with letters that change this:
 *   R  leave room for one descriptor    P  ask for credentials first
 *   F  do it in a forked child          S  only leave a forked child behind, until the input ends
 */
#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define HEADER_BYTES 40
#define MAX_BYTES 65536

static struct sockaddr_un sender;
static socklen_t sender_size;
static uint8_t header[HEADER_BYTES], payload[MAX_BYTES];

static void print_hex(const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        printf("%02x", ((const uint8_t *)bytes)[i]);
}

static void receive(int fd, size_t payload_size, size_t control_size, int flags)
{
    _Alignas(struct cmsghdr) char control[64] = {0};
    struct iovec parts[] = {{header, sizeof(header)}, {payload, payload_size}};
    struct msghdr message = {.msg_name = &sender,
                             .msg_namelen = sizeof(sender),
                             .msg_iov = parts,
                             .msg_iovlen = flags & MSG_PEEK ? 1 : 2,
                             .msg_control = control_size ? control : NULL,
                             .msg_controllen = control_size};
    const struct cmsghdr *first;
    ssize_t size;

    errno = EDOM;
    size = recvmsg(fd, &message, MSG_DONTWAIT | flags);
    printf("[%zd, %d, %d, %zu, ", size, errno, message.msg_flags, message.msg_controllen);
    first = size < 0 ? NULL : CMSG_FIRSTHDR(&message);
    sender_size = message.msg_namelen;
    printf("%d, %u, \"", first ? first->cmsg_type : 0, sender_size);
    print_hex(header, size < 0 ? 0 : size < HEADER_BYTES ? (size_t)size : HEADER_BYTES);
    print_hex(payload, size > HEADER_BYTES ? (size_t)size - HEADER_BYTES : 0);
    printf("\"], ");
}

static void answer(int fd, const char *hex)
{
    size_t size = 0;
    struct iovec parts[] = {{payload, HEADER_BYTES}, {payload + HEADER_BYTES, 0}};
    const struct msghdr message = {
        .msg_name = &sender, .msg_namelen = sender_size, .msg_iov = parts, .msg_iovlen = 2};
    ssize_t sent = 0;

    for (; size < sizeof(payload) && hex[0] && hex[1]; hex += 2)
        payload[size++] = (uint8_t)strtoul((char[]){hex[0], hex[1], 0}, NULL, 16);
    errno = EDOM;
    if (size >= HEADER_BYTES) {
        parts[1].iov_len = size - HEADER_BYTES;
        sent = sendmsg(fd, &message, MSG_DONTWAIT);
    }
    printf("[%zd, %d]]\n", sent, errno);
}

static void exchange(int fd, size_t control_size, const char *hex)
{
    uint64_t size;

    poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1);
    printf("[");
    memset(header, 0, sizeof(header));
    receive(fd, 0, 0, MSG_PEEK);
    memcpy(&size, header, sizeof(size));
    receive(fd, size < MAX_BYTES ? size : MAX_BYTES, control_size, 0);
    answer(fd, hex);
}

static void obey(int fd, const char *line)
{
    size_t control_size = strchr(line, 'R') ? CMSG_SPACE(sizeof(int)) : 0;
    pid_t child = strpbrk(line, "FS") ? fork() : -1;

    if (strchr(line, 'P')) {
        setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
        control_size += CMSG_SPACE(sizeof(struct ucred));
    }
    if (strchr(line, 'S') && child)
        printf("%d\n", child);
    else if (strchr(line, 'S'))
        poll(&(struct pollfd){STDIN_FILENO, 0, 0}, 1, -1);
    else if (child > 0)
        waitpid(child, NULL, 0);
    else
        exchange(fd, control_size, line + strspn(line, "RPF"));
    fflush(stdout);
    if (!child)
        _exit(0);
}

/* The argument is the socket's path; with "@" in front, an abstract name and its final NUL. */
int main(int argc, char **argv)
{
    static char line[2 * MAX_BYTES + 8];
    struct sockaddr_un address = {AF_UNIX, ""};
    int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    size_t size;

    if (argc != 2)
        return 2;
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", argv[1]);
    size = offsetof(struct sockaddr_un, sun_path) + strlen(address.sun_path) + 1;
    if (*argv[1] == '@')
        address.sun_path[0] = '\0';
    else
        unlink(argv[1]);
    if (bind(fd, (struct sockaddr *)&address, (socklen_t)size))
        return 1;
    if (*argv[1] != '@')
        chmod(argv[1], 0666);
    printf("[");
    receive(fd, 0, 0, MSG_PEEK);
    printf("true]\n");
    fflush(stdout);
    while (fgets(line, sizeof(line), stdin))
        obey(fd, line);
    return 0;
}
