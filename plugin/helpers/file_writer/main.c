/*
 * `file writer UID PID`: writes one recording for the monitor, which is its standard input. It is a
 * program of its own so that a file which a request names is made with the rights of the trainer
 * PID, and where that trainer would find it.
 */
#include "plugin/core/helper.h"
#include "plugin/core/proc.h"
#include "plugin/helpers/file_writer/writer.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static struct file_writer_request order;
static struct file_writer_report report;
static struct buffer payload;

/* Returns the descriptor of the trainer's root. */
static int become_trainer(uid_t uid, pid_t pid, error_text *error)
{
    int root_fd = proc_open(pid, "root", O_PATH | O_DIRECTORY), result = 0;
    struct buffer groups = {0};
    uid_t its_uid;
    gid_t gid;

    if (root_fd < 0)
        return fail_errno(error, "cannot reach the files of process %d", pid);
    proc_groups(pid, &groups);
    umask(proc_umask(pid));
    /* Last, so that what has been read is not of a later process with the same pid. */
    if (!proc_ids(pid, &its_uid, &gid) || !proc_belongs_to(pid, uid))
        result = fail(error, -ESRCH, "process %d has ended or changed its user", pid);
    else if (!helper_become(uid, gid, groups.data, BUFFER_COUNT(&groups, gid_t)))
        result = fail(error, -EPERM,
                      "the monitor may not become user %u; run it as that user, or with "
                      "CAP_SETUID and CAP_SETGID",
                      uid);
    buffer_free(&groups);
    return result ? result : root_fd;
}

static bool receive_bytes(void *out, size_t size)
{
    /* MSG_WAITALL returns early when the process is stopped and continued. */
    for (ssize_t got; size; size -= (size_t)got, out = (char *)out + got)
        if ((got = recv(STDIN_FILENO, out, size, 0)) <= 0)
            return false;
    return true;
}

static int receive(void)
{
    struct file_writer_header header;

    payload.size = 0;
    if (!receive_bytes(&header, sizeof(header)))
        return FILE_WRITER_END;
    if (header.size > FILE_WRITER_MAX_PAYLOAD ||
        (header.size && !buffer_grow(&payload, header.size)))
        return fail_memory(&report.error);
    return receive_bytes(payload.data, header.size) ? (int)header.verb : FILE_WRITER_END;
}

static void send_report(int result)
{
    report.result = result;
    send(STDIN_FILENO, &report, sizeof(report), MSG_NOSIGNAL);
}

static int serve(const struct writer *writer)
{
    int result = 0;

    while (!result) {
        int wait_ms = -1;

        result = writer->tend ? writer->tend(&wait_ms, &report.error) : 0;
        if (result || !poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, wait_ms))
            continue;
        switch (result = receive()) {
        case FILE_WRITER_PAGE:
            result = writer->write(payload.data, payload.size, &report.error);
            break;
        case FILE_WRITER_CHANGE:
            if (writer->change && payload.size == sizeof(struct msmonitor_rule))
                writer->change(payload.data);
            result = 0;
            break;
        case FILE_WRITER_CANCEL:
            writer->cancel();
            return 0;
        case FILE_WRITER_END:
            return writer->close(&report);
        default:
            return result < 0 ? result : fail(&report.error, -EPROTO, "an unknown message came");
        }
    }
    return result;
}

int main(int argc, char **argv)
{
    const struct writer *writer;
    uint64_t uid, pid;
    sigset_t all;
    int result;

    /* A ^C or SIGTERM for the monitor comes here too, and the file has yet to be finished. */
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    if (argc != 3 || !text_to_number(argv[1], UINT32_MAX - 1, &uid) ||
        !text_to_number(argv[2], INT32_MAX, &pid) || receive() != FILE_WRITER_REQUEST ||
        payload.size != sizeof(order))
        return 2;
    memcpy(&order, payload.data, sizeof(order));
    writer = order.is_msmonitor ? &msmonitor_writer : &trace_writer;
    result = become_trainer((uid_t)uid, (pid_t)pid, &report.error);
    if (result >= 0)
        result = writer->open(result, &order, &report);
    send_report(result);
    if (!result)
        send_report(serve(writer));
    return 0;
}
