/*
 * Answers Kineto's polls on a thread of its own, and then processes them on the event loop. A turn
 * of the loop can take longer than the 80 ms that Kineto waits. After one late answer, Kineto would
 * read every later answer one poll late.
 */
#include "plugin/frontends/dynolog/kineto/fabric.h"

#include "plugin/core/events.h"
#include "plugin/core/proc.h"
#include "proto/util/signals.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/un.h>

#define NAME "dynolog"
#define BACKLOG_TURN_NS (5 * MS_NS)
/* An answer takes up the send buffer until its receiver reads it. */
#define SEND_BUFFER_BYTES (16 << 20)
#define MAX_PIDS 64
#define MAX_UNCOLLECTED 8192 /* answered polls that the event loop has yet to take */
#define MAX_UNCOLLECTED_OF_USER 2048
#define MAX_CONTEXTS 1024

struct header {
    uint64_t size;
    char type[32];
};

struct datagram {
    struct header header;
    int32_t mask_or_device, count_or_pid; /* "req": mask and count; "ctxt": device and pid */
    int64_t job_id;
    int32_t pids[MAX_PIDS]; /* ignored: the sender could claim any */
};

#define FIXED_BYTES offsetof(struct datagram, pids)
_Static_assert(FIXED_BYTES == 56, "the layout is dynolog's");

struct sender {
    struct sockaddr_un address;
    socklen_t address_size;
    struct ucred credentials;
};

struct context_key {
    int64_t job_id;
    int32_t device, pid;
};

/* A config for one process's next poll. */
struct offer {
    struct offer *prev, *next;
    struct kineto_request *request; /* the thread never dereferences it */
    struct proc_ancestry process;
    struct kineto_options options; /* its log_file is not valid */
    int64_t shared_start_ns;       /* the Unix time at which all ranks should start, or 0 */
    char text[];                   /* without the start time */
};

struct answered_poll {
    struct poll_event event; /* timed on arrival, so that queueing does not distort the period */
    uid_t uid;
    int64_t unix_ns;
    int result; /* of sending the answer; -EXDEV for a sender with another directory */
    struct kineto_request *request; /* the request whose config this poll took, or NULL */
    int64_t start_unix_ns;          /* the start time that was sent with the config */
    bool is_too_late;               /* for the start time that the user asked for */
    bool missed_shared_start;
};

struct fabric {
    /* Only the loop uses these. The thread must touch nothing of the service, not even the log. */
    struct log *log;
    struct kineto_requests *requests;
    struct event *on_answered, *on_backlog;
    struct buffer backlog; /* of struct answered_poll */
    uint64_t processed_count;
    bool is_bound, is_running;

    /* These are constant while the thread runs. */
    struct sockaddr_un address;
    size_t directory_size; /* with its slash; 0 for the abstract name */
    int fd, event_fd, stop_fd;
    pthread_t thread;

    struct table contexts; /* by struct context_key; only the thread uses it */

    pthread_mutex_t lock; /* guards the rest; nothing blocks while it is held */
    struct offer *offers;
    struct buffer answered;
    struct table user_counts; /* of `answered`, by uid */
    uint64_t answered_count;
};

/* Opens the sender's socket file, and checks that the sender owns it. Otherwise the sender could
 * replace it with a link, and have the monitor write to another socket as root. */
static int open_sender_socket(const struct fabric *fabric, const struct sender *sender)
{
    const char *path = sender->address.sun_path;
    struct stat status;

    if (!memchr(path, '\0', sizeof(sender->address.sun_path)) ||
        strncmp(path, fabric->address.sun_path, fabric->directory_size) != 0 ||
        strchr(path + fabric->directory_size, '/'))
        return -EXDEV;
    int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (!fstat(fd, &status) && S_ISSOCK(status.st_mode) && status.st_uid == sender->credentials.uid)
        return fd;
    close(fd);
    return -EPERM;
}

static int answer(const struct fabric *fabric, const struct sender *sender, const char *type,
                  const void *payload, size_t size)
{
    struct header header = {.size = size};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)payload, size}};
    struct sockaddr_un to = sender->address;
    struct msghdr message = {
        .msg_name = &to, .msg_namelen = sender->address_size, .msg_iov = parts, .msg_iovlen = 2};
    int fd = -1;

    if (fabric->directory_size) {
        fd = open_sender_socket(fabric, sender);
        if (fd < 0)
            return fd;
        snprintf(to.sun_path, sizeof(to.sun_path), "/proc/self/fd/%d", fd);
        message.msg_namelen = sizeof(to);
    } else if (*to.sun_path) {
        return -EXDEV;
    }
    snprintf(header.type, sizeof(header.type), "%s", type);
    int result = sendmsg(fabric->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
    close_if_open(fd);
    return result;
}

static struct offer *offer_for(const struct fabric *fabric, pid_t pid, uid_t uid)
{
    struct offer *offer;
    struct proc_stat stat;

    DL_FOREACH(fabric->offers, offer)
        if (offer->process.pid == pid && offer->process.uid == uid && proc_stat(pid, pid, &stat) &&
            stat.start_ticks == offer->process.start_ticks)
            return offer;
    return NULL;
}

/* Without a start time, each rank would start at its own poll, up to a period after another. */
static int answer_with_config(const struct fabric *fabric, const struct sender *sender,
                              const struct offer *offer, struct answered_poll *answered)
{
    struct kineto_options options = offer->options;
    char text[KINETO_MAX_CONFIG_BYTES + 256];

    answered->is_too_late = kineto_options_are_late(&options, answered->unix_ns);
    if (answered->is_too_late)
        return answer(fabric, sender, "req", "", 0);
    if (!options.start_unix_ns) {
        options.start_unix_ns = offer->shared_start_ns;
        answered->missed_shared_start = kineto_options_are_late(&options, answered->unix_ns);
    }
    if (!options.iterations && (answered->missed_shared_start || !options.start_unix_ns))
        options.start_unix_ns = answered->unix_ns + options.warmup_ns + KINETO_SLACK_NS;
    answered->start_unix_ns = options.start_unix_ns / MS_NS * MS_NS;
    snprintf(text, sizeof(text), "%sPROFILE_START_TIME=%lld\n", offer->text,
             (long long)(options.start_unix_ns / MS_NS));
    return answer(fabric, sender, "req", text, strlen(text));
}

/* Adds an element to `answered`, or returns NULL if the user or all users have too many. */
static struct answered_poll *queue_poll(struct fabric *fabric, uid_t uid)
{
    struct user_count {
        struct entry entry;
        unsigned count;
    } *user = table_get(&fabric->user_counts, &uid, sizeof(uid), sizeof(*user), MAX_UNCOLLECTED);

    if (!user || ++user->count > MAX_UNCOLLECTED_OF_USER)
        return NULL;
    if (BUFFER_COUNT(&fabric->answered, struct answered_poll) >= MAX_UNCOLLECTED)
        return NULL;
    return buffer_grow(&fabric->answered, sizeof(struct answered_poll));
}

/* If the queue is full, the answer is empty, and any config waits for the process's next poll. */
static void answer_poll(struct fabric *fabric, const struct sender *sender,
                        const struct datagram *poll)
{
    const struct poll_event event = {sender->credentials.pid, poll->job_id, monotonic_ns(),
                                     .is_busy = !(poll->mask_or_device & POLL_PROFILER_IS_FREE)};
    uid_t uid = sender->credentials.uid;
    struct answered_poll answered = {event, uid, .unix_ns = clock_ns(CLOCK_REALTIME)};

    pthread_mutex_lock(&fabric->lock);
    struct answered_poll *queued = queue_poll(fabric, uid);
    struct offer *offer = queued && !event.is_busy ? offer_for(fabric, event.pid, uid) : NULL;
    answered.result = offer ? answer_with_config(fabric, sender, offer, &answered)
                            : answer(fabric, sender, "req", "", 0);
    if (offer && !answered.result) {
        answered.request = offer->request;
        DL_DELETE(fabric->offers, offer);
        free(offer);
    }
    if (queued) {
        *queued = answered;
        fabric->answered_count++;
    }
    pthread_mutex_unlock(&fabric->lock);
    eventfd_write(fabric->event_fd, 1);
}

/* A "ctxt" announces a process's job and device. The answer counts the processes with both. */
static void answer_context(struct fabric *fabric, const struct sender *sender,
                           const struct datagram *context)
{
    const struct context_key key = {context->job_id, context->mask_or_device,
                                    sender->credentials.pid};
    int32_t count = 0;

    if (table_count(&fabric->contexts) >= MAX_CONTEXTS)
        table_remove(&fabric->contexts, table_oldest(&fabric->contexts));
    table_get(&fabric->contexts, &key, sizeof(key), sizeof(struct entry), MAX_CONTEXTS);
    TABLE_EACH(entry, other, &fabric->contexts)
        count += !memcmp(table_key(other), &key, offsetof(struct context_key, pid));
    answer(fabric, sender, "ctxt", &count, sizeof(count));
}

static void receive_datagram(struct fabric *fabric)
{
    /* There is no room for passed descriptors, so Linux closes them. */
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct ucred))];
    } control = {0};
    struct datagram datagram = {0};
    struct sender sender = {0};
    struct msghdr message = {.msg_name = &sender.address,
                             .msg_namelen = sizeof(sender.address),
                             .msg_iov = &(struct iovec){&datagram, sizeof(datagram)},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    ssize_t got = recvmsg(fabric->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    size_t size = (size_t)got;

    if (got < (ssize_t)FIXED_BYTES || message.msg_flags & MSG_TRUNC)
        return;
    if (datagram.header.size != size - sizeof(datagram.header))
        return;
    if (control.header.cmsg_type != SCM_CREDENTIALS || message.msg_namelen <= sizeof(sa_family_t))
        return;
    memcpy(&sender.credentials, control.bytes + CMSG_LEN(0), sizeof(sender.credentials));
    sender.address_size = message.msg_namelen;
    if (!strncmp(datagram.header.type, "req", sizeof("req")) && size > FIXED_BYTES &&
        size - FIXED_BYTES == (size_t)datagram.count_or_pid * sizeof(int32_t))
        answer_poll(fabric, &sender, &datagram);
    else if (!strncmp(datagram.header.type, "ctxt", sizeof("ctxt")))
        answer_context(fabric, &sender, &datagram);
}

static void *run_thread(void *context)
{
    struct fabric *fabric = context;
    struct pollfd waits[] = {{fabric->stop_fd, POLLIN, 0}, {fabric->fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "rankscope-polls");
    while (!waits[0].revents)
        if (poll(waits, COUNT_OF(waits), -1) > 0 && waits[1].revents)
            receive_datagram(fabric);
    return NULL;
}

/* All that follows runs on the loop. */
static int withdraw(void *context, const struct kineto_request *request)
{
    struct fabric *fabric = context;
    struct offer *offer;

    pthread_mutex_lock(&fabric->lock);
    DL_SEARCH_SCALAR(fabric->offers, offer, request, request);
    if (offer)
        DL_DELETE(fabric->offers, offer);
    pthread_mutex_unlock(&fabric->lock);
    int result = offer ? 0 : -ENOENT;
    free(offer);
    return result;
}

int fabric_submit(struct fabric *fabric, struct kineto_request_params params, const char *text,
                  struct kineto_request **request, error_text *error)
{
    struct offer *offer = malloc(sizeof(*offer) + strlen(text) + 1);

    params.withdraw = withdraw;
    params.context = fabric;
    int result =
        offer ? kineto_request_new(request, fabric->requests, &params, error) : fail_memory(error);
    if (result) {
        free(offer);
        return result;
    }
    *offer = (struct offer){.request = *request,
                            .process = params.poller->ancestry,
                            .options = *params.options,
                            .shared_start_ns = params.shared_start_ns};
    memcpy(offer->text, text, strlen(text) + 1);
    pthread_mutex_lock(&fabric->lock);
    DL_APPEND(fabric->offers, offer);
    pthread_mutex_unlock(&fabric->lock);
    return 0;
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
    const char *misspelled = "its KINETO_IPC_SOCKET_DIR is not spelled as dynolog_sockets is";
    const char *late = "it polled late, so its window is later than the others'";

    if (!poll->result)
        update_poller(fabric, &poll->event, poll->uid);
    else if (poll->result != -ECONNREFUSED && poll->result != -ENOENT)
        log_warning_for(fabric->log, poll->uid, "dynolog: cannot answer pid %d: %s",
                        poll->event.pid,
                        poll->result == -EXDEV ? misspelled : strerror(-poll->result));
    if (poll->request && poll->is_too_late)
        kineto_request_on_too_late(poll->request);
    else if (poll->request)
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
        eventfd_read(fabric->event_fd, &(eventfd_t){0});
        pthread_mutex_lock(&fabric->lock);
        fabric->backlog = fabric->answered;
        fabric->answered = (struct buffer){0};
        table_clear(&fabric->user_counts);
        pthread_mutex_unlock(&fabric->lock);
    }
    BUFFER_EACH(const struct answered_poll, poll, &fabric->backlog) {
        process_poll(fabric, poll);
        fabric->processed_count++;
        done += sizeof(*poll);
        if (monotonic_ns() > until_ns)
            break;
    }
    if (done)
        buffer_drop_front(&fabric->backlog, done);
    if (fabric->backlog.size)
        timer_add(fabric->on_backlog, 0);
}

uint64_t fabric_polls_answered(struct fabric *fabric)
{
    pthread_mutex_lock(&fabric->lock);
    uint64_t count = fabric->answered_count;
    pthread_mutex_unlock(&fabric->lock);
    return count;
}

uint64_t fabric_polls_processed(const struct fabric *fabric)
{
    return fabric->processed_count;
}

/* dynolog leaves its socket's file behind when it ends. */
static void remove_if_stale(const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct stat status;

    if (fd < 0)
        return;
    bool is_refused = connect(fd, (const void *)address, sizeof(*address)) && errno == ECONNREFUSED;
    if (is_refused && !lstat(address->sun_path, &status) && S_ISSOCK(status.st_mode))
        unlink(address->sun_path);
    close(fd);
}

static int open_socket(struct fabric *fabric, const char *directory, error_text *error)
{
    const int on = 1, bytes = SEND_BUFFER_BYTES;
    char *path = fabric->address.sun_path;
    const char *shown = *directory ? path : "@" NAME;
    /* The final NUL belongs to the abstract name. */
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + sizeof("\0" NAME);

    fabric->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fabric->fd < 0 || setsockopt(fabric->fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)))
        return fail_errno(error, "cannot make a socket for Kineto");
    if (setsockopt(fabric->fd, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof(bytes)))
        setsockopt(fabric->fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));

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

int fabric_new(struct fabric **out, struct kineto_requests *requests, const char *directory,
               error_text *error)
{
    struct event_base *events = requests->service->events;
    struct fabric *fabric = *out = malloc(sizeof(*fabric));

    if (!fabric)
        return fail_memory(error);
    *fabric = (struct fabric){.log = requests->service->registry->log,
                              .requests = requests,
                              .directory_size = *directory ? strlen(directory) + 1 : 0,
                              .event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                              .stop_fd = eventfd(0, EFD_CLOEXEC),
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = open_socket(fabric, directory, error);
    if (result)
        return result;
    bool has_fds = fabric->event_fd >= 0 && fabric->stop_fd >= 0;
    result = has_fds ? thread_start(&fabric->thread, run_thread, fabric) : -EMFILE;
    if (result)
        return fail(error, result, "cannot start a thread for Kineto's polls: %s",
                    strerror(-result));
    fabric->is_running = true;
    fabric->on_answered =
        event_new(events, fabric->event_fd, EV_READ | EV_PERSIST, process_backlog, fabric);
    fabric->on_backlog = evtimer_new(events, process_backlog, fabric);
    if (!fabric->on_answered || !fabric->on_backlog || event_add(fabric->on_answered, NULL))
        return fail_memory(error);
    return 0;
}

void fabric_free(struct fabric *fabric)
{
    struct offer *offer, *next;

    if (!fabric)
        return;
    event_destroy(fabric->on_answered);
    event_destroy(fabric->on_backlog);
    if (fabric->is_running) {
        eventfd_write(fabric->stop_fd, 1);
        pthread_join(fabric->thread, NULL);
    }
    if (fabric->is_bound && fabric->directory_size)
        unlink(fabric->address.sun_path);
    close_if_open(fabric->fd);
    close_if_open(fabric->event_fd);
    close_if_open(fabric->stop_fd);
    DL_FOREACH_SAFE(fabric->offers, offer, next)
        free(offer);
    buffer_free(&fabric->answered);
    buffer_free(&fabric->backlog);
    table_clear(&fabric->user_counts);
    table_clear(&fabric->contexts);
    free(fabric);
}
