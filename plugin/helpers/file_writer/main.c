/*
 * The file writer, installed as `scribe UID PID`, writes one recording for the monitor on its
 * standard input. It is a separate program so that a file which a request names is made with the
 * rights of the trainer PID, and in that trainer's view of the file system.
 */
#include "plugin/core/helper.h"
#include "plugin/core/proc.h"
#include "plugin/helpers/file_writer/writer.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static struct file_writer_request request;
static struct file_writer_report report;
static struct buffer payload;

/* Takes on the trainer's user, groups and umask. Returns a descriptor of its root directory. */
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
    /* Check the owner last, in case the pid was reused while the values above were read. */
    if (!proc_ids(pid, &its_uid, &gid) || !proc_belongs_to(pid, uid))
        result = fail(error, -ESRCH, "process %d has ended or changed its user", pid);
    else if (helper_drop_privileges(uid, gid, groups.data, BUFFER_COUNT(&groups, gid_t)))
        result = fail(error, -EPERM,
                      "the monitor may not become user %u; run it as that user, or with "
                      "CAP_SETUID and CAP_SETGID",
                      uid);
    buffer_free(&groups);
    return result ? result : root_fd;
}

/* MSG_WAITALL would return early when the process is stopped and continued. */
static int receive_bytes(void *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = recv(STDIN_FILENO, (char *)out + done, size - done, 0);

        if (got <= 0)
            return -EPIPE;
        done += (size_t)got;
    }
    return 0;
}

/* Fills `payload`, and returns the command. */
static int receive(void)
{
    struct file_writer_header header;

    payload.size = 0;
    if (receive_bytes(&header, sizeof(header)))
        return FILE_WRITER_END;
    if (header.size > FILE_WRITER_MAX_PAYLOAD ||
        (header.size && !buffer_grow(&payload, header.size)))
        return fail_memory(&report.error);
    return receive_bytes(payload.data, header.size) ? FILE_WRITER_END : (int)header.command;
}

static int serve(const struct writer *writer)
{
    int result = 0;

    while (!result) {
        int wait_ms = -1;

        result = writer->on_idle ? writer->on_idle(&wait_ms, &report.error) : 0;
        if (result || !poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, wait_ms))
            continue;
        int command = receive();
        switch (command) {
        case FILE_WRITER_PAGE:
            result = writer->write(payload.data, payload.size, &report.error);
            break;
        case FILE_WRITER_CHANGE:
            if (writer->change && payload.size == sizeof(struct msmonitor_rule))
                writer->change(payload.data);
            break;
        case FILE_WRITER_CANCEL:
            writer->cancel();
            return 0;
        case FILE_WRITER_END:
            return writer->close(&report);
        default:
            return command < 0 ? command : fail(&report.error, -EPROTO, "an unknown message came");
        }
    }
    return result;
}

static void send_report(int result)
{
    report.result = result;
    send(STDIN_FILENO, &report, sizeof(report), MSG_NOSIGNAL);
}

int main(int argc, char **argv)
{
    uint64_t uid, pid;
    sigset_t all;

    /* A ^C or SIGTERM for the monitor comes here too, and the file has yet to be finished. */
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    if (argc != 3 || !text_to_number(argv[1], UINT32_MAX - 1, &uid) ||
        !text_to_number(argv[2], INT32_MAX, &pid))
        return 2;
    if (receive() != FILE_WRITER_REQUEST || payload.size != sizeof(request))
        return 2;
    memcpy(&request, payload.data, sizeof(request));
    const struct writer *writer = request.is_msmonitor ? &msmonitor_writer : &trace_writer;
    int result = become_trainer((uid_t)uid, (pid_t)pid, &report.error);
    if (result >= 0)
        result = writer->open(result, &request, &report);
    send_report(result);
    if (!result)
        send_report(serve(writer));
    return 0;
}
