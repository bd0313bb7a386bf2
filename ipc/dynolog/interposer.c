/*
 * librankscope-dynolog.so: interposes on dynolog's libc calls, and copies the datagrams of its
 * ipcfabric socket. It parses nothing, and is inert in a process that does not bind that socket.
 */
#include "ipc/dynolog/supervisor.h"
#include "proto/util/base.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define ABSTRACT_NAME "\0dynolog" /* the final NUL is part of the name */
#define PATH_ENDING "/dynolog"
/* More than the kernel ever has for one datagram, which carries at most 253 descriptors. */
#define MAX_CONTROL_BYTES 2048

/* libc's definition. Looked up on first use: another library's constructor may run before ours. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *cached;                                                                       \
        (__typeof__(&(name)))find_next(&cached, #name);                                            \
    })

static struct tracked_fd fabric;
static bool is_watching;                        /* atomic; set after `fabric` is filled in */
static bool is_claimed, host_wants_credentials; /* atomic */

/* dynolog answers each datagram before it takes the next, on the same thread. */
static __thread struct {
    struct note note;
    struct sockaddr_un address;
    socklen_t address_size; /* 0: no poll awaits its reply */
    char bytes[NOTE_MAX_POLL_BYTES];
} last_poll;

static void *find_next(void **cached, const char *name)
{
    void *function = __atomic_load_n(cached, __ATOMIC_RELAXED);
    int saved = errno;

    if (!function) {
        function = dlsym(RTLD_NEXT, name);
        __atomic_store_n(cached, function, __ATOMIC_RELAXED);
    }
    errno = saved;
    return function;
}

/* True also in a forked child, which sends no notes but must not see the credentials either. */
static bool is_fabric(int fd)
{
    int saved = errno;
    bool matches = __atomic_load_n(&is_watching, __ATOMIC_ACQUIRE) && fd == fabric.fd &&
                   tracked_fd_is_intact(&fabric);

    errno = saved;
    return matches;
}

static int option_of(int fd, int name)
{
    int value = 0;

    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof(value)});
    return value;
}

static bool has_fabric_name(int fd)
{
    struct sockaddr_un address = {0};
    socklen_t size = sizeof(address);

    if (getsockname(fd, (struct sockaddr *)&address, &size) || address.sun_family != AF_UNIX ||
        option_of(fd, SO_TYPE) != SOCK_DGRAM)
        return false;
    size_t length = strnlen(address.sun_path, sizeof(address.sun_path));
    if (!length)
        return size == offsetof(struct sockaddr_un, sun_path) + sizeof(ABSTRACT_NAME) &&
               !memcmp(address.sun_path, ABSTRACT_NAME, sizeof(ABSTRACT_NAME));
    return length >= strlen(PATH_ENDING) && !memcmp(address.sun_path + length - strlen(PATH_ENDING),
                                                    PATH_ENDING, strlen(PATH_ENDING));
}

static void enable_credentials(int fd)
{
    __atomic_store_n(&host_wants_credentials, option_of(fd, SO_PASSCRED), __ATOMIC_RELAXED);
    NEXT(setsockopt)(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
}

/* Only the first ipcfabric socket that the process binds is watched. */
static void start_watching(int fd)
{
    if (__atomic_exchange_n(&is_claimed, true, __ATOMIC_RELAXED))
        return;
    if (supervisor_start())
        return;
    enable_credentials(fd);
    fabric = tracked_fd_of(fd);
    __atomic_store_n(&is_watching, true, __ATOMIC_RELEASE);
}

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
    int result = NEXT(bind)(fd, address, size), saved = errno;

    if (!result && has_fabric_name(fd))
        start_watching(fd);
    errno = saved;
    return result;
}

int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
    int result = NEXT(setsockopt)(fd, level, name, value, size), saved = errno;

    if (!result && level == SOL_SOCKET && name == SO_PASSCRED && is_fabric(fd))
        enable_credentials(fd);
    errno = saved;
    return result;
}

/* Finds the sender among the control messages, and removes that message if `hide`. */
static struct ucred take_sender(struct msghdr *message, bool hide)
{
    struct ucred sender = {0};

    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        size_t left =
            message->msg_controllen - (size_t)((char *)part - (char *)message->msg_control);
        size_t size = MIN(left, CMSG_SPACE(sizeof(sender)));

        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_CREDENTIALS)
            continue;
        if (part->cmsg_len == CMSG_LEN(sizeof(sender)))
            memcpy(&sender, CMSG_DATA(part), sizeof(sender));
        if (hide) {
            memmove(part, (char *)part + size, left - size);
            message->msg_controllen -= size;
        }
        break;
    }
    return sender;
}

static void report_poll(const struct msghdr *message, size_t size, socklen_t room_for_name,
                        struct ucred sender)
{
    size_t copied = 0;

    size = MIN(size, sizeof(last_poll.bytes));
    for (size_t i = 0; i < message->msg_iovlen && copied < size; i++) {
        size_t length = MIN(message->msg_iov[i].iov_len, size - copied);

        if (length)
            memcpy(last_poll.bytes + copied, message->msg_iov[i].iov_base, length);
        copied += length;
    }
    last_poll.note = (struct note){.pid = (uint32_t)sender.pid, .poll_size = (uint32_t)copied};
    last_poll.address_size = message->msg_name ? MIN(message->msg_namelen, room_for_name) : 0;
    if (last_poll.address_size)
        memcpy(&last_poll.address, message->msg_name,
               MIN(last_poll.address_size, sizeof(last_poll.address)));
    supervisor_send(last_poll.note, last_poll.bytes, NULL, 0);
}

/* Receives with room for the sender's credentials, and gives dynolog what recvmsg() would have. */
static ssize_t receive(int fd, struct msghdr *theirs, int flags)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred)) + MAX_CONTROL_BYTES];
    bool hide = !__atomic_load_n(&host_wants_credentials, __ATOMIC_RELAXED);
    size_t room = theirs->msg_control ? MIN(theirs->msg_controllen, MAX_CONTROL_BYTES) : 0;
    socklen_t room_for_name = theirs->msg_namelen;
    struct msghdr ours = *theirs;

    /* With any more room, the kernel would pass descriptors that dynolog has no room for. */
    ours.msg_controllen = room + (hide ? CMSG_SPACE(sizeof(struct ucred)) : 0);
    ours.msg_control = memset(control, 0, ours.msg_controllen);
    ssize_t size = NEXT(recvmsg)(fd, &ours, flags);
    if (size < 0)
        return size;
    int saved = errno;
    struct ucred sender = take_sender(&ours, hide);
    theirs->msg_namelen = ours.msg_namelen;
    theirs->msg_flags = ours.msg_flags;
    theirs->msg_controllen = MIN(ours.msg_controllen, room);
    if (room)
        memcpy(theirs->msg_control, control, theirs->msg_controllen);
    if (!(flags & MSG_PEEK))
        report_poll(theirs, (size_t)size, room_for_name, sender);
    errno = saved;
    return size;
}

ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    return is_fabric(fd) && message ? receive(fd, message, flags)
                                    : NEXT(recvmsg)(fd, message, flags);
}

static bool answers_last_poll(const struct msghdr *message)
{
    return last_poll.address_size && message->msg_name &&
           message->msg_namelen == last_poll.address_size &&
           !memcmp(message->msg_name, &last_poll.address,
                   MIN(last_poll.address_size, sizeof(last_poll.address)));
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    ssize_t size = NEXT(sendmsg)(fd, message, flags);
    int saved = errno;

    if (size > NOTE_HEADER_BYTES && is_fabric(fd) && answers_last_poll(message)) {
        last_poll.note.reply_size = (uint32_t)size;
        last_poll.address_size = 0;
        supervisor_send(last_poll.note, last_poll.bytes, message->msg_iov, message->msg_iovlen);
    }
    errno = saved;
    return size;
}
