/* Owns the socket, and processes on the loop the polls that the fabric thread has answered. */
#include "plugin/frontends/dynolog/kineto/fabric.h"

#include "plugin/core/events.h"
#include "plugin/frontends/dynolog/kineto/fabric_thread.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME "dynolog"
#define BACKLOG_TURN_NS (5 * MS_NS)
/* An answer takes up the send buffer until its receiver reads it. */
#define SEND_BUFFER_BYTES (16 << 20)

struct fabric {
    struct log *log;
    struct kineto_requests *requests;
    struct sockaddr_un address;
    int fd;
    bool is_bound;
    struct fabric_thread *thread;
    struct event *on_answered, *on_backlog;
    struct buffer backlog; /* of struct answered_poll */
    uint64_t processed;
};

int fabric_submit(struct fabric *fabric, struct kineto_request_params params, const char *text,
                  struct kineto_request **request, error_text *error)
{
    const struct proc_ancestry *process = &params.poller->ancestry;
    struct offer offer = {.pid = process->pid,
                          .uid = process->uid,
                          .start_ticks = process->start_ticks,
                          .options = *params.options,
                          .shared_start_ns = params.shared_start_ns};

    params.withdraw = fabric_thread_withdraw;
    params.context = fabric->thread;
    int result = kineto_request_new(request, fabric->requests, &params, error);
    if (result)
        return result;
    offer.request = *request;
    if (fabric_thread_offer(fabric->thread, &offer, text))
        return 0;
    kineto_request_abort(*request, "out of memory");
    return fail_memory(error);
}

static void update_poller(const struct fabric *fabric, const struct poll_event *event, uid_t uid)
{
    struct poller *poller;
    error_text error;
    int result = pollers_on_poll(fabric->requests->pollers, event, &poller, &error);

    if (result)
        log_for(fabric->log, uid,
                result == -ENOENT && event->pid ? RANKSCOPE_LOG_DEBUG : RANKSCOPE_LOG_WARNING,
                "dynolog: a poll is ignored: %s",
                event->pid ? error.text : "it is from outside the monitor's PID namespace");
}

static void process_poll(const struct fabric *fabric, const struct answered_poll *poll)
{
    const char *late = "it polled late, so its window is later than the others'";

    if (!poll->result)
        update_poller(fabric, &poll->event, poll->uid);
    else if (poll->result != -ECONNREFUSED && poll->result != -ENOENT)
        log_warning_for(fabric->log, poll->uid, "dynolog: cannot answer pid %d: %s",
                        poll->event.pid,
                        poll->result == -EXDEV
                            ? "its KINETO_IPC_SOCKET_DIR is not spelled as dynolog_sockets is"
                            : strerror(-poll->result));
    if (!poll->request)
        return;
    if (poll->is_too_late)
        kineto_request_on_too_late(poll->request);
    else
        kineto_request_on_delivered(poll->request, poll->unix_ns, poll->start_unix_ns,
                                    poll->missed_shared_start ? late : NULL);
}

static void process_backlog(evutil_socket_t fd, short what, void *context)
{
    struct fabric *fabric = context;
    int64_t until_ns = monotonic_ns() + BACKLOG_TURN_NS;
    size_t done = 0;

    if (!fabric->backlog.size) {
        buffer_free(&fabric->backlog);
        fabric_thread_collect(fabric->thread, &fabric->backlog);
    }
    BUFFER_EACH(const struct answered_poll, poll, &fabric->backlog) {
        process_poll(fabric, poll);
        fabric->processed++;
        done += sizeof(*poll);
        if (monotonic_ns() > until_ns)
            break;
    }
    if (done)
        buffer_drop_front(&fabric->backlog, done);
    if (fabric->backlog.size)
        timer_add(fabric->on_backlog, 0);
}

uint64_t fabric_polls_answered(const struct fabric *fabric)
{
    return fabric_thread_count(fabric->thread);
}

uint64_t fabric_polls_processed(const struct fabric *fabric)
{
    return fabric->processed;
}

/* dynolog leaves its socket's file behind when it ends. */
static void remove_if_stale(const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct stat status;

    if (fd < 0)
        return;
    if (connect(fd, (const struct sockaddr *)address, sizeof(*address)) && errno == ECONNREFUSED) {
        if (!lstat(address->sun_path, &status) && S_ISSOCK(status.st_mode))
            unlink(address->sun_path);
    }
    close(fd);
}

static int bind_name(struct fabric *fabric, const char *directory, error_text *error)
{
    char *path = fabric->address.sun_path;
    const char *shown = *directory ? path : "@" NAME;
    /* The final NUL belongs to the abstract name. */
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + sizeof("\0" NAME);

    fabric->address.sun_family = AF_UNIX;
    if (*directory) {
        if (snprintf(path, sizeof(fabric->address.sun_path), "%s/" NAME, directory) >=
            (int)sizeof(fabric->address.sun_path))
            return fail(error, -ENAMETOOLONG, "KINETO_IPC_SOCKET_DIR is too long for a socket");
        size = sizeof(fabric->address);
        remove_if_stale(&fabric->address);
    } else {
        memcpy(path + 1, NAME, sizeof(NAME));
    }
    if (bind(fabric->fd, (struct sockaddr *)&fabric->address, size)) {
        if (errno != EADDRINUSE)
            return fail_errno(error, "cannot make the socket %s", shown);
        return fail(error, -EADDRINUSE,
                    "the socket %s is taken, probably by dynolog; stop that, or run inside it "
                    "with librankscope-dynolog.so",
                    shown);
    }
    fabric->is_bound = true;
    if (*path && fchmodat(AT_FDCWD, path, 0666, AT_SYMLINK_NOFOLLOW))
        return fail_errno(error, "cannot open %s to all users", path);
    return 0;
}

static int open_socket(struct fabric *fabric, const char *directory, error_text *error)
{
    const int on = 1, bytes = SEND_BUFFER_BYTES;

    fabric->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fabric->fd < 0 || setsockopt(fabric->fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)))
        return fail_errno(error, "cannot make a socket for Kineto");
    if (setsockopt(fabric->fd, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof(bytes)))
        setsockopt(fabric->fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));
    return bind_name(fabric, directory, error);
}

int fabric_new(struct fabric **out, struct kineto_requests *requests, const char *directory,
               error_text *error)
{
    const struct service *service = requests->service;
    struct fabric *fabric = *out = calloc(1, sizeof(*fabric));

    if (!fabric)
        return fail_memory(error);
    fabric->log = service->registry->log;
    fabric->requests = requests;
    int result = open_socket(fabric, directory, error);
    if (!result)
        result = fabric_thread_new(&fabric->thread, fabric->fd, fabric->address.sun_path, error);
    if (result)
        return result;
    fabric->on_answered = event_new(service->events, fabric_thread_event_fd(fabric->thread),
                                    EV_READ | EV_PERSIST, process_backlog, fabric);
    fabric->on_backlog = evtimer_new(service->events, process_backlog, fabric);
    if (!fabric->on_answered || !fabric->on_backlog || event_add(fabric->on_answered, NULL))
        return fail_memory(error);
    return 0;
}

void fabric_free(struct fabric *fabric)
{
    if (!fabric)
        return;
    event_destroy(fabric->on_answered);
    event_destroy(fabric->on_backlog);
    fabric_thread_free(fabric->thread);
    if (fabric->is_bound && *fabric->address.sun_path)
        unlink(fabric->address.sun_path);
    close_if_open(fabric->fd);
    buffer_free(&fabric->backlog);
    free(fabric);
}
