/* Owns the socket, and tells the service of the polls that the fabric thread has answered. */
#include "plugin/frontends/dynolog/kineto/fabric.h"

#include "plugin/frontends/dynolog/kineto/fabric_thread.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME "dynolog"
#define BACKLOG_TURN_NS (5 * MS_NS)
/* An answer counts against this until it is read. */
#define SEND_BUFFER_BYTES (16 << 20)

struct fabric {
    struct pollers *pollers;
    struct sockaddr_un address;
    int fd;
    bool is_bound;
    struct fabric_thread *fabric_thread;
    struct event *on_news, *on_backlog;
    struct buffer backlog; /* of struct answered */
    uint64_t told;
};

static bool withdraw(void *fabric_thread, const struct kineto_request *kineto_request)
{
    return fabric_thread_withdraw(fabric_thread, kineto_request);
}

bool fabric_offer(struct fabric *fabric, struct kineto_request *kineto_request, const char *text)
{
    const struct offer offer = {kineto_request,           kineto_request->file.pid,
                                kineto_request->file.uid, kineto_request->start_ticks,
                                kineto_request->request,  kineto_request->shared_start_ns};

    kineto_request->withdraw = withdraw;
    kineto_request->withdraw_context = fabric->fabric_thread;
    return fabric_thread_offer(fabric->fabric_thread, &offer, text);
}

static void tell_of_poll(struct pollers *pollers, const struct answered *answered)
{
    struct poller *poller = table_find(&pollers->table, &answered->pid, sizeof(pid_t));
    int64_t before_ns = poller ? poller->polled_ns : 0;
    error_text error;
    int result = pollers_on_poll(pollers, answered->pid, answered->job_id, &poller, &error);

    if (result) {
        log_for(pollers->service->registry->log, answered->uid,
                result == -ENOENT && answered->pid ? RANKSCOPE_LOG_DEBUG : RANKSCOPE_LOG_WARNING,
                "dynolog: a poll counts for nothing: %s",
                answered->pid ? error.text : "it is from outside the monitor's PID namespace");
        return;
    }
    /* Its next poll is foretold from these, so the time in the queue must not count. */
    poller->polled_ns = answered->at_ns;
    if (poller->period_ns)
        poller->period_ns = answered->at_ns - before_ns;
    poller->is_free = answered->is_free;
    poller->is_busy = !answered->is_free;
}

static void tell(struct pollers *pollers, const struct answered *answered)
{
    struct kineto_request *kineto_request = answered->kineto_request;

    if (!answered->error)
        tell_of_poll(pollers, answered);
    else if (answered->error != ECONNREFUSED && answered->error != ENOENT)
        log_warning_for(pollers->service->registry->log, answered->uid,
                        "dynolog: cannot answer pid %d: %s", answered->pid,
                        answered->error == EXDEV
                            ? "its KINETO_IPC_SOCKET_DIR is not spelled as dynolog_sockets is"
                            : strerror(answered->error));
    if (kineto_request && answered->is_too_late) {
        kineto_request_end(kineto_request, KINETO_REQUEST_TOO_LATE, KINETO_TOO_LATE);
    } else if (kineto_request) {
        if (answered->is_behind)
            error_format(&kineto_request->note,
                         "it polled late, so its window is later than the others'");
        kineto_request->request.start_unix_ns = answered->start_unix_ns;
        kineto_request_begin(kineto_request, answered->unix_ns);
    }
}

static void work_off_backlog(evutil_socket_t fd, short what, void *context)
{
    struct fabric *fabric = context;
    int64_t until_ns = monotonic_ns() + BACKLOG_TURN_NS;
    size_t done = 0;

    if (!fabric->backlog.size) {
        buffer_free(&fabric->backlog);
        fabric_thread_collect(fabric->fabric_thread, &fabric->backlog);
    }
    BUFFER_EACH(const struct answered, answered, &fabric->backlog) {
        tell(fabric->pollers, answered);
        fabric->told++;
        done += sizeof(*answered);
        if (monotonic_ns() > until_ns)
            break;
    }
    if (done)
        buffer_drop_front(&fabric->backlog, done);
    if (fabric->backlog.size)
        event_add(fabric->on_backlog, &(struct timeval){0});
}

uint64_t fabric_polls_answered(const struct fabric *fabric)
{
    return fabric_thread_count(fabric->fabric_thread);
}

uint64_t fabric_polls_told(const struct fabric *fabric)
{
    return fabric->told;
}

/* dynolog leaves its socket's file behind when it ends. */
static void remove_if_stale(const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct stat status;

    if (fd < 0)
        return;
    if (connect(fd, (const struct sockaddr *)address, sizeof(*address)) && errno == ECONNREFUSED &&
        !lstat(address->sun_path, &status) && S_ISSOCK(status.st_mode))
        unlink(address->sun_path);
    close(fd);
}

static int bind_name(struct fabric *fabric, const char *directory, error_text *error)
{
    char *path = fabric->address.sun_path;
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
    if (bind(fabric->fd, (struct sockaddr *)&fabric->address, size))
        return errno == EADDRINUSE
                   ? fail(
                         error, -EADDRINUSE,
                         "the socket %s is taken, probably by dynolog; stop that, or run inside it "
                         "with librankscope-dynolog.so",
                         *path ? path : "@" NAME)
                   : fail_errno(error, "cannot make the socket %s", *path ? path : "@" NAME);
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

int fabric_new(struct fabric **out, struct pollers *pollers, const char *directory,
               error_text *error)
{
    struct fabric *fabric = calloc(1, sizeof(*fabric));
    int result;

    if (!fabric)
        return fail_memory(error);
    fabric->pollers = pollers;
    result = open_socket(fabric, directory, error);
    if (!result)
        result =
            fabric_thread_new(&fabric->fabric_thread, fabric->fd, fabric->address.sun_path, error);
    if (!result) {
        fabric->on_news =
            event_new(pollers->service->events, fabric_thread_news_fd(fabric->fabric_thread),
                      EV_READ | EV_PERSIST, work_off_backlog, fabric);
        fabric->on_backlog = evtimer_new(pollers->service->events, work_off_backlog, fabric);
        if (!fabric->on_news || !fabric->on_backlog || event_add(fabric->on_news, NULL))
            result = fail_memory(error);
    }
    if (result)
        fabric_free(fabric);
    else
        *out = fabric;
    return result;
}

void fabric_free(struct fabric *fabric)
{
    if (!fabric)
        return;
    if (fabric->on_news)
        event_free(fabric->on_news);
    if (fabric->on_backlog)
        event_free(fabric->on_backlog);
    fabric_thread_free(fabric->fabric_thread);
    if (fabric->is_bound && *fabric->address.sun_path)
        unlink(fabric->address.sun_path);
    if (fabric->fd >= 0)
        close(fabric->fd);
    buffer_free(&fabric->backlog);
    free(fabric);
}
