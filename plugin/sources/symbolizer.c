/* Runs one symbolizer process for each user, and exchanges requests and replies with it. */
#include "plugin/sources/symbolizer.h"

#include "plugin/core/helper.h"
#include "plugin/core/proc.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#define MAX_WAIT_PER_SECOND_NS (250 * MS_NS)
#define MAX_HELPERS 64

struct helper {
    struct entry entry;
    pid_t pid;
    int socket;   /* -1 once it has failed */
    bool is_late; /* the reply to an earlier request has yet to come */
};

static struct helper *helper_for(struct symbolizer *symbolizer, uid_t uid, pid_t pid)
{
    struct helper *helper = table_find(&symbolizer->helpers, &uid, sizeof(uid));
    uid_t its_uid;
    gid_t gid;

    if (helper || !proc_ids(pid, &its_uid, &gid))
        return helper;
    helper = table_get(&symbolizer->helpers, &uid, sizeof(uid), sizeof(*helper), MAX_HELPERS);
    if (!helper)
        return NULL;
    int result = helper_start("symbolize", uid, gid, SOCK_SEQPACKET, &helper->pid, &helper->socket);
    if (result)
        log_warning(symbolizer->log,
                    "user stacks get no names: cannot start lib/rankscope/symbolize: %s",
                    strerror(-result));
    return helper;
}

static int send_request(const struct helper *helper, const struct symbolizer_request *request)
{
    union symbolizer_descriptors control = {
        .header = {CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    const struct msghdr message = {
        .msg_iov = &(struct iovec){(void *)request, sizeof(*request)},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    /* Permissions are checked at open. Reading the maps can block, so the helper does that. */
    const int fds[] = {proc_open(request->pid, "maps", O_RDONLY),
                       proc_open(request->pid, "root", O_PATH)};
    int result = -ESRCH;

    memcpy(CMSG_DATA(&control.header), fds, sizeof(fds));
    if (fds[0] >= 0 && fds[1] >= 0)
        result = sendmsg(helper->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? -errno : 0;
    close_if_open(fds[0]);
    close_if_open(fds[1]);
    return result;
}

/* The helper parses a user's files, so its reply is untrusted. Zeroing `names` ends each name. */
static int receive_reply(struct symbolizer *symbolizer, struct helper *helper, int64_t wait_ns,
                         char *names)
{
    poll(&(struct pollfd){.fd = helper->socket, .events = POLLIN}, 1, (int)(wait_ns / MS_NS));
    memset(names, 0, NAMES_BYTES);
    ssize_t got = recv(helper->socket, names, NAMES_BYTES - SYMBOLIZER_FRAMES, MSG_DONTWAIT);
    helper->is_late = got < 0 && errno == EAGAIN;
    if (got > 0)
        return 0;
    if (helper->is_late)
        return -ETIMEDOUT;
    log_warning(symbolizer->log, "user stacks get no names: the symbolizer has ended; it needs "
                                 "the right to become the trainer's user");
    close(helper->socket);
    helper->socket = -1;
    return -EPIPE;
}

int symbolizer_resolve(struct symbolizer *symbolizer, uid_t uid,
                       const struct symbolizer_request *request, char names[NAMES_BYTES])
{
    int64_t began_ns = monotonic_ns();

    if (began_ns - symbolizer->second_began_ns >= SECOND_NS) {
        symbolizer->second_began_ns = began_ns;
        symbolizer->waited_ns = 0;
    }
    if (symbolizer->waited_ns >= MAX_WAIT_PER_SECOND_NS)
        return -EBUSY;
    struct helper *helper = helper_for(symbolizer, uid, request->pid);
    if (!helper || helper->socket < 0)
        return -ESRCH;
    if (helper->is_late && receive_reply(symbolizer, helper, 0, names))
        return -EBUSY;
    int result = send_request(helper, request);
    if (!result)
        result = receive_reply(symbolizer, helper, MAX_WAIT_PER_SECOND_NS - symbolizer->waited_ns,
                               names);
    symbolizer->waited_ns += monotonic_ns() - began_ns;
    return result;
}

void symbolizer_stop(struct symbolizer *symbolizer)
{
    TABLE_EACH(helper, helper, &symbolizer->helpers) {
        helper_kill(helper->pid, &symbolizer->killed);
        close_if_open(helper->socket);
    }
    table_clear(&symbolizer->helpers);
    helpers_reap(&symbolizer->killed, 50);
}
