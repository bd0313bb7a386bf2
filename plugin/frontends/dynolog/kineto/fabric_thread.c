/* ipcfabric's wire format and its thread, which uses nothing of the service, not even the log. */
#include "plugin/frontends/dynolog/kineto/fabric_thread.h"

#include "plugin/core/proc.h"
#include "proto/util/signals.h"
#include "proto/util/table.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <utlist.h>

#define MAX_PIDS 64
#define MAX_UNCOLLECTED 8192
#define MAX_UNCOLLECTED_OF_USER 2048
#define MAX_CONTEXTS 1024

struct header {
    uint64_t size;
    char type[32];
};

struct datagram {
    struct header header;
    int32_t mask_or_device, count_or_pid;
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

struct held_offer {
    struct held_offer *prev, *next;
    struct offer offer;
    char text[];
};

struct fabric_thread {
    const char *path;
    size_t directory_size; /* with its slash; 0 for the abstract name */
    int fd, event_fd, stop_fd;
    pthread_t id;
    bool is_running;
    struct table contexts; /* by struct context_key */

    pthread_mutex_t lock; /* guards the rest; nothing blocks while it is held */
    struct held_offer *offers;
    struct buffer answered;
    struct table user_counts; /* of `answered`, by uid */
    uint64_t count;
};

/* The sender could have swapped its socket for a link to another, to which root would write. */
static int open_sender_socket(const struct fabric_thread *thread, const struct sender *sender)
{
    const char *path = sender->address.sun_path;
    struct stat status;

    if (!memchr(path, '\0', sizeof(sender->address.sun_path)) ||
        strncmp(path, thread->path, thread->directory_size) != 0 ||
        strchr(path + thread->directory_size, '/'))
        return -EXDEV;
    int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (!fstat(fd, &status) && S_ISSOCK(status.st_mode) && status.st_uid == sender->credentials.uid)
        return fd;
    close(fd);
    return -EPERM;
}

static int answer(const struct fabric_thread *thread, const struct sender *sender, const char *type,
                  const void *payload, size_t size)
{
    struct header header = {.size = size};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)payload, size}};
    struct sockaddr_un to = sender->address;
    struct msghdr message = {
        .msg_name = &to, .msg_namelen = sender->address_size, .msg_iov = parts, .msg_iovlen = 2};
    int fd = -1, result;

    if (thread->directory_size) {
        fd = open_sender_socket(thread, sender);
        if (fd < 0)
            return fd;
        snprintf(to.sun_path, sizeof(to.sun_path), "/proc/self/fd/%d", fd);
        message.msg_namelen = sizeof(to);
    } else if (*to.sun_path) {
        return -EXDEV;
    }
    snprintf(header.type, sizeof(header.type), "%s", type);
    result = sendmsg(thread->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
    close_if_open(fd);
    return result;
}

static struct held_offer *offer_for(const struct fabric_thread *thread,
                                    const struct ucred *credentials)
{
    struct held_offer *held;
    struct proc_stat stat;

    DL_FOREACH(thread->offers, held)
        if (held->offer.pid == credentials->pid && held->offer.uid == credentials->uid &&
            proc_stat(credentials->pid, credentials->pid, &stat) &&
            stat.start_ticks == held->offer.start_ticks)
            return held;
    return NULL;
}

/* Without a start time, each rank would start at its own poll, up to a period after another. */
static int answer_with_config(const struct fabric_thread *thread, const struct sender *sender,
                              const struct held_offer *held, struct answered_poll *answered)
{
    struct kineto_options options = held->offer.options;
    char text[KINETO_MAX_CONFIG_BYTES + 256];

    answered->is_too_late = kineto_options_are_late(&options, answered->unix_ns);
    if (answered->is_too_late)
        return answer(thread, sender, "req", "", 0);
    if (!options.start_unix_ns) {
        options.start_unix_ns = held->offer.shared_start_ns;
        answered->missed_shared_start = kineto_options_are_late(&options, answered->unix_ns);
    }
    if (!options.iterations && (answered->missed_shared_start || !options.start_unix_ns))
        options.start_unix_ns = answered->unix_ns + options.warmup_ns + KINETO_SLACK_NS;
    answered->start_unix_ns = options.start_unix_ns / MS_NS * MS_NS;
    snprintf(text, sizeof(text), "%sPROFILE_START_TIME=%lld\n", held->text,
             (long long)(options.start_unix_ns / MS_NS));
    return answer(thread, sender, "req", text, strlen(text));
}

/* Adds an element to `answered`, or returns NULL if the user or all users have too many. */
static struct answered_poll *queue_poll(struct fabric_thread *thread, uid_t uid)
{
    struct user_count {
        struct entry entry;
        unsigned count;
    } *user = table_get(&thread->user_counts, &uid, sizeof(uid), sizeof(*user), MAX_UNCOLLECTED);

    if (!user || ++user->count > MAX_UNCOLLECTED_OF_USER)
        return NULL;
    if (BUFFER_COUNT(&thread->answered, struct answered_poll) >= MAX_UNCOLLECTED)
        return NULL;
    return buffer_grow(&thread->answered, sizeof(struct answered_poll));
}

/* A poll that cannot be queued gets no config. The next one does. */
static void answer_poll(struct fabric_thread *thread, const struct sender *sender,
                        const struct datagram *poll)
{
    const struct poll_event event = {sender->credentials.pid, poll->job_id, monotonic_ns(),
                                     .is_busy = !(poll->mask_or_device & POLL_PROFILER_IS_FREE)};
    struct answered_poll answered = {event, sender->credentials.uid,
                                     .unix_ns = clock_ns(CLOCK_REALTIME)};

    pthread_mutex_lock(&thread->lock);
    struct answered_poll *queued = queue_poll(thread, answered.uid);
    struct held_offer *held =
        queued && !event.is_busy ? offer_for(thread, &sender->credentials) : NULL;
    answered.result = held ? answer_with_config(thread, sender, held, &answered)
                           : answer(thread, sender, "req", "", 0);
    if (held && !answered.result) {
        answered.request = held->offer.request;
        DL_DELETE(thread->offers, held);
        free(held);
    }
    if (queued) {
        *queued = answered;
        thread->count++;
    }
    pthread_mutex_unlock(&thread->lock);
    eventfd_write(thread->event_fd, 1);
}

/* The answer is how many processes have announced that job and device. */
static void answer_context(struct fabric_thread *thread, const struct sender *sender,
                           const struct datagram *context)
{
    const struct context_key key = {context->job_id, context->mask_or_device,
                                    sender->credentials.pid};
    int32_t count = 0;

    if (table_count(&thread->contexts) >= MAX_CONTEXTS)
        table_remove(&thread->contexts, table_oldest(&thread->contexts));
    table_get(&thread->contexts, &key, sizeof(key), sizeof(struct entry), MAX_CONTEXTS);
    TABLE_EACH(entry, other, &thread->contexts)
        count += !memcmp(table_key(other), &key, offsetof(struct context_key, pid));
    answer(thread, sender, "ctxt", &count, sizeof(count));
}

static void receive_datagram(struct fabric_thread *thread)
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
    ssize_t got = recvmsg(thread->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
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
        answer_poll(thread, &sender, &datagram);
    else if (!strncmp(datagram.header.type, "ctxt", sizeof("ctxt")))
        answer_context(thread, &sender, &datagram);
}

static void *run(void *context)
{
    struct fabric_thread *thread = context;
    struct pollfd waits[] = {{thread->stop_fd, POLLIN, 0}, {thread->fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "rankscope-polls");
    while (!waits[0].revents)
        if (poll(waits, COUNT_OF(waits), -1) > 0 && waits[1].revents)
            receive_datagram(thread);
    return NULL;
}

int fabric_thread_new(struct fabric_thread **out, int fd, const char *path, error_text *error)
{
    struct fabric_thread *thread = *out = malloc(sizeof(*thread));
    int result = -EMFILE;

    if (!thread)
        return fail_memory(error);
    *thread = (struct fabric_thread){.path = path,
                                     .directory_size = (size_t)(basename(path) - path),
                                     .fd = fd,
                                     .event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                     .stop_fd = eventfd(0, EFD_CLOEXEC),
                                     .lock = PTHREAD_MUTEX_INITIALIZER};
    if (thread->event_fd >= 0 && thread->stop_fd >= 0)
        result = thread_start(&thread->id, run, thread);
    if (result)
        return fail(error, result, "cannot start a thread for Kineto's polls: %s",
                    strerror(-result));
    thread->is_running = true;
    return 0;
}

void fabric_thread_free(struct fabric_thread *thread)
{
    struct held_offer *held, *next;

    if (!thread)
        return;
    if (thread->is_running) {
        eventfd_write(thread->stop_fd, 1);
        pthread_join(thread->id, NULL);
    }
    DL_FOREACH_SAFE(thread->offers, held, next)
        free(held);
    close_if_open(thread->event_fd);
    close_if_open(thread->stop_fd);
    buffer_free(&thread->answered);
    table_clear(&thread->user_counts);
    table_clear(&thread->contexts);
    free(thread);
}

int fabric_thread_event_fd(const struct fabric_thread *thread)
{
    return thread->event_fd;
}

void fabric_thread_collect(struct fabric_thread *thread, struct buffer *answered)
{
    eventfd_read(thread->event_fd, &(eventfd_t){0});
    pthread_mutex_lock(&thread->lock);
    *answered = thread->answered;
    thread->answered = (struct buffer){0};
    table_clear(&thread->user_counts);
    pthread_mutex_unlock(&thread->lock);
}

uint64_t fabric_thread_count(struct fabric_thread *thread)
{
    pthread_mutex_lock(&thread->lock);
    uint64_t count = thread->count;
    pthread_mutex_unlock(&thread->lock);
    return count;
}

bool fabric_thread_offer(struct fabric_thread *thread, const struct offer *offer, const char *text)
{
    struct held_offer *held = malloc(sizeof(*held) + strlen(text) + 1);

    if (!held)
        return false;
    held->offer = *offer;
    memcpy(held->text, text, strlen(text) + 1);
    pthread_mutex_lock(&thread->lock);
    DL_APPEND(thread->offers, held);
    pthread_mutex_unlock(&thread->lock);
    return true;
}

int fabric_thread_withdraw(void *context, const struct kineto_request *request)
{
    struct fabric_thread *thread = context;
    struct held_offer *held;

    pthread_mutex_lock(&thread->lock);
    DL_SEARCH_SCALAR(thread->offers, held, offer.request, request);
    if (held)
        DL_DELETE(thread->offers, held);
    pthread_mutex_unlock(&thread->lock);
    if (!held)
        return -ENOENT;
    free(held);
    return 0;
}
