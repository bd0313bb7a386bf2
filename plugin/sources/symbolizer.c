/* Starts, asks and ends the helpers. */
#include "plugin/sources/symbolizer.h"

#include "plugin/core/helper.h"
#include "plugin/core/proc.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#define WAIT_A_SECOND_NS (250 * MS_NS)
#define MAX_HELPERS 64

struct helper {
    struct entry entry;
    pid_t pid;
    int socket;   /* -1 once it has failed */
    bool is_late; /* it still owes the answer to an earlier question */
};

static struct helper *helper_for(struct symbolizer *symbolizer, uid_t uid, pid_t pid)
{
    struct helper *helper = table_find(&symbolizer->helpers, &uid, sizeof(uid));
    uid_t real_uid;
    gid_t gid;
    int result;

    if (helper || !proc_ids(pid, &real_uid, &gid))
        return helper;
    helper = table_get(&symbolizer->helpers, &uid, sizeof(uid), sizeof(*helper), MAX_HELPERS);
    if (!helper)
        return NULL;
    result = helper_start("symbolize", uid, gid, SOCK_SEQPACKET, &helper->pid, &helper->socket);
    if (result)
        log_warning(symbolizer->log,
                    "user stacks get no names: cannot start lib/rankscope/symbolize: %s",
                    strerror(-result));
    return helper;
}

static bool send_question(const struct helper *helper, const struct question *question)
{
    union question_descriptors control = {
        .header = {CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    const struct msghdr message = {
        .msg_iov = &(struct iovec){(void *)question, sizeof(*question)},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    /* Rights are checked as these are opened. Reading the first can block, so the helper does it.
     */
    const int fds[] = {proc_open(question->pid, "maps", O_RDONLY),
                       proc_open(question->pid, "root", O_PATH)};
    bool sent;

    memcpy(CMSG_DATA(&control.header), fds, sizeof(fds));
    sent = fds[0] >= 0 && fds[1] >= 0 &&
           sendmsg(helper->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    return sent;
}

/* The helper has parsed a user's files, so its answer is not trusted to have its NULs. */
static bool receive_answer(struct symbolizer *symbolizer, struct helper *helper, int64_t wait_ns,
                           char *names, size_t size)
{
    ssize_t got;

    poll(&(struct pollfd){.fd = helper->socket, .events = POLLIN}, 1, (int)(wait_ns / MS_NS));
    memset(names, 0, size);
    got = recv(helper->socket, names, size - SYMBOLIZER_FRAMES, MSG_DONTWAIT);
    helper->is_late = got < 0 && errno == EAGAIN;
    if (got <= 0 && !helper->is_late) {
        log_warning(symbolizer->log, "user stacks get no names: the symbolizer has ended; it needs "
                                     "the right to become the trainer's user");
        close(helper->socket);
        helper->socket = -1;
    }
    return got > 0;
}

bool symbolizer_ask(struct symbolizer *symbolizer, uid_t uid, const struct question *question,
                    char names[SYMBOLIZER_FRAMES * SYMBOL_BYTES])
{
    const size_t size = SYMBOLIZER_FRAMES * SYMBOL_BYTES;
    int64_t began_ns = monotonic_ns();
    struct helper *helper;
    bool answered;

    if (began_ns - symbolizer->second_began_ns >= SECOND_NS) {
        symbolizer->second_began_ns = began_ns;
        symbolizer->waited_ns = 0;
    }
    helper = symbolizer->waited_ns < WAIT_A_SECOND_NS ? helper_for(symbolizer, uid, question->pid)
                                                      : NULL;
    if (!helper || helper->socket < 0 ||
        (helper->is_late && !receive_answer(symbolizer, helper, 0, names, size)))
        return false;
    answered =
        send_question(helper, question) &&
        receive_answer(symbolizer, helper, WAIT_A_SECOND_NS - symbolizer->waited_ns, names, size);
    symbolizer->waited_ns += monotonic_ns() - began_ns;
    return answered;
}

void symbolizer_rest(struct symbolizer *symbolizer)
{
    TABLE_EACH(helper, helper, &symbolizer->helpers) {
        helper_kill(helper->pid, &symbolizer->killed);
        if (helper->socket >= 0)
            close(helper->socket);
    }
    table_clear(&symbolizer->helpers);
    helpers_reap(&symbolizer->killed, 50);
}
