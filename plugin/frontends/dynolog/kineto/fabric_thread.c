/* The wire format, and the thread. It touches nothing of the service, not even the log. */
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

#define WANTS_ACTIVITIES 2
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
    int32_t pids[MAX_PIDS]; /* never believed */
};

#define FIXED_BYTES offsetof(struct datagram, pids)
_Static_assert(FIXED_BYTES == 56, "the layout is dynolog's");

struct sender {
    struct sockaddr_un address;
    socklen_t address_size;
    struct ucred who;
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
    int fd, news_fd, stop_fd;
    pthread_t thread;
    bool is_running;
    struct table contexts; /* by struct context_key */

    pthread_mutex_t lock; /* guards the rest; nothing that waits is done under it */
    struct held_offer *offers;
    struct buffer answered;
    struct table shares; /* of `answered`, by uid */
    uint64_t count;
};

/* The sender could have swapped its socket for a link to another, to which root would then write.
 */
static int open_own_socket(const struct fabric_thread *fabric_thread, const struct sender *sender)
{
    const char *path = sender->address.sun_path;
    struct stat status;
    int fd;

    if (!memchr(path, '\0', sizeof(sender->address.sun_path)) ||
        strncmp(path, fabric_thread->path, fabric_thread->directory_size) != 0 ||
        strchr(path + fabric_thread->directory_size, '/')) {
        errno = EXDEV;
        return -1;
    }
    fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 ||
        (!fstat(fd, &status) && S_ISSOCK(status.st_mode) && status.st_uid == sender->who.uid))
        return fd;
    close(fd);
    errno = EPERM;
    return -1;
}

/* Returns 0, or why not as an errno. */
static int answer(const struct fabric_thread *fabric_thread, const struct sender *sender,
                  const char *type, const void *payload, size_t size)
{
    struct header header = {.size = size};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)payload, size}};
    struct sockaddr_un to = sender->address;
    struct msghdr message = {
        .msg_name = &to, .msg_namelen = sender->address_size, .msg_iov = parts, .msg_iovlen = 2};
    int fd = fabric_thread->directory_size ? open_own_socket(fabric_thread, sender) : -1;
    int result = 0;

    if (fabric_thread->directory_size ? fd < 0 : *to.sun_path)
        return fabric_thread->directory_size ? errno : EXDEV;
    snprintf(header.type, sizeof(header.type), "%s", type);
    if (fd >= 0) {
        snprintf(to.sun_path, sizeof(to.sun_path), "/proc/self/fd/%d", fd);
        message.msg_namelen = sizeof(to);
    }
    if (sendmsg(fabric_thread->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        result = errno;
    if (fd >= 0)
        close(fd);
    return result;
}

static struct held_offer *offer_for(const struct fabric_thread *fabric_thread,
                                    const struct ucred *who)
{
    struct held_offer *held;
    struct proc_stat stat;

    DL_FOREACH(fabric_thread->offers, held)
        if (held->offer.pid == who->pid && held->offer.uid == who->uid &&
            proc_stat(who->pid, who->pid, &stat) && stat.start_ticks == held->offer.start_ticks)
            return held;
    return NULL;
}

/* Left alone, each rank would start at its own poll, up to a period after another. */
static int hand_over(const struct fabric_thread *fabric_thread, const struct sender *sender,
                     const struct held_offer *held, struct answered *answered)
{
    struct kineto_options request = held->offer.request;
    char text[KINETO_MAX_CONFIG_BYTES + 256];

    answered->is_too_late = kineto_options_are_late(&request, answered->unix_ns);
    if (answered->is_too_late)
        return answer(fabric_thread, sender, "req", "", 0);
    if (!request.start_unix_ns) {
        request.start_unix_ns = held->offer.shared_start_ns;
        answered->is_behind = kineto_options_are_late(&request, answered->unix_ns);
    }
    if (!request.iterations && (answered->is_behind || !request.start_unix_ns))
        request.start_unix_ns = answered->unix_ns + request.warmup_ns + KINETO_SLACK_NS;
    answered->start_unix_ns = request.start_unix_ns / MS_NS * MS_NS;
    snprintf(text, sizeof(text), "%sPROFILE_START_TIME=%lld\n", held->text,
             (long long)(request.start_unix_ns / MS_NS));
    return answer(fabric_thread, sender, "req", text, strlen(text));
}

static bool has_room(struct fabric_thread *fabric_thread, uid_t uid)
{
    struct share {
        struct entry entry;
        unsigned count;
    } *share =
        table_get(&fabric_thread->shares, &uid, sizeof(uid), sizeof(*share), MAX_UNCOLLECTED);

    return share && ++share->count <= MAX_UNCOLLECTED_OF_USER &&
           BUFFER_COUNT(&fabric_thread->answered, struct answered) < MAX_UNCOLLECTED;
}

/* A poll that cannot be queued gets no config. The next one does. */
static void answer_poll(struct fabric_thread *fabric_thread, const struct sender *sender,
                        const struct datagram *poll)
{
    struct answered answered = {.pid = sender->who.pid,
                                .uid = sender->who.uid,
                                .is_free = poll->mask_or_device & WANTS_ACTIVITIES,
                                .job_id = poll->job_id,
                                .at_ns = monotonic_ns(),
                                .unix_ns = clock_ns(CLOCK_REALTIME)};
    struct answered *queued = NULL;
    struct held_offer *held;

    pthread_mutex_lock(&fabric_thread->lock);
    if (has_room(fabric_thread, sender->who.uid))
        queued = buffer_grow(&fabric_thread->answered, sizeof(*queued));
    held = queued && answered.is_free ? offer_for(fabric_thread, &sender->who) : NULL;
    answered.error = held ? hand_over(fabric_thread, sender, held, &answered)
                          : answer(fabric_thread, sender, "req", "", 0);
    if (held && !answered.error) {
        answered.kineto_request = held->offer.kineto_request;
        DL_DELETE(fabric_thread->offers, held);
        free(held);
    }
    if (queued) {
        *queued = answered;
        fabric_thread->count++;
    }
    pthread_mutex_unlock(&fabric_thread->lock);
    eventfd_write(fabric_thread->news_fd, 1);
}

/* The answer is how many processes have announced that job and device. */
static void answer_context(struct fabric_thread *fabric_thread, const struct sender *sender,
                           const struct datagram *context)
{
    const struct context_key key = {context->job_id, context->mask_or_device, sender->who.pid};
    int32_t count = 0;

    if (table_count(&fabric_thread->contexts) >= MAX_CONTEXTS)
        table_remove(&fabric_thread->contexts, table_oldest(&fabric_thread->contexts));
    table_get(&fabric_thread->contexts, &key, sizeof(key), sizeof(struct entry), MAX_CONTEXTS);
    TABLE_EACH(entry, other, &fabric_thread->contexts)
        count += !memcmp(table_key(other), &key, offsetof(struct context_key, pid));
    answer(fabric_thread, sender, "ctxt", &count, sizeof(count));
}

static void take_datagram(struct fabric_thread *fabric_thread)
{
    /* There is no room for descriptors, which the kernel therefore closes. */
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
    ssize_t got = recvmsg(fabric_thread->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    size_t size = (size_t)got;
    bool is_whole = got >= (ssize_t)FIXED_BYTES && !(message.msg_flags & MSG_TRUNC) &&
                    datagram.header.size == size - sizeof(datagram.header) &&
                    control.header.cmsg_type == SCM_CREDENTIALS &&
                    message.msg_namelen > sizeof(sa_family_t);

    if (!is_whole)
        return;
    memcpy(&sender.who, control.bytes + CMSG_LEN(0), sizeof(sender.who));
    sender.address_size = message.msg_namelen;
    if (!strncmp(datagram.header.type, "req", sizeof("req")) && size > FIXED_BYTES &&
        size - FIXED_BYTES == (size_t)datagram.count_or_pid * sizeof(int32_t))
        answer_poll(fabric_thread, &sender, &datagram);
    else if (!strncmp(datagram.header.type, "ctxt", sizeof("ctxt")))
        answer_context(fabric_thread, &sender, &datagram);
}

static void *run(void *context)
{
    struct fabric_thread *fabric_thread = context;
    struct pollfd waits[] = {{fabric_thread->stop_fd, POLLIN, 0}, {fabric_thread->fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "rankscope-polls");
    while (!waits[0].revents)
        if (poll(waits, COUNT_OF(waits), -1) > 0 && waits[1].revents)
            take_datagram(fabric_thread);
    return NULL;
}

int fabric_thread_new(struct fabric_thread **out, int fd, const char *path, error_text *error)
{
    struct fabric_thread *fabric_thread = malloc(sizeof(*fabric_thread));
    sigset_t signals;
    int result;

    if (!fabric_thread)
        return fail_memory(error);
    *fabric_thread = (struct fabric_thread){.path = path,
                                            .directory_size = (size_t)(basename(path) - path),
                                            .fd = fd,
                                            .news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                            .stop_fd = eventfd(0, EFD_CLOEXEC),
                                            .lock = PTHREAD_MUTEX_INITIALIZER};
    signals_block(&signals);
    result = fabric_thread->news_fd < 0 || fabric_thread->stop_fd < 0
                 ? EMFILE
                 : pthread_create(&fabric_thread->thread, NULL, run, fabric_thread);
    signals_restore(&signals);
    fabric_thread->is_running = !result;
    if (result) {
        fabric_thread_free(fabric_thread);
        return fail(error, -result, "cannot start a thread for Kineto's polls: %s",
                    strerror(result));
    }
    *out = fabric_thread;
    return 0;
}

void fabric_thread_free(struct fabric_thread *fabric_thread)
{
    struct held_offer *held, *next;

    if (!fabric_thread)
        return;
    if (fabric_thread->is_running) {
        eventfd_write(fabric_thread->stop_fd, 1);
        pthread_join(fabric_thread->thread, NULL);
    }
    DL_FOREACH_SAFE(fabric_thread->offers, held, next)
        free(held);
    if (fabric_thread->news_fd >= 0)
        close(fabric_thread->news_fd);
    if (fabric_thread->stop_fd >= 0)
        close(fabric_thread->stop_fd);
    buffer_free(&fabric_thread->answered);
    table_clear(&fabric_thread->shares);
    table_clear(&fabric_thread->contexts);
    free(fabric_thread);
}

int fabric_thread_news_fd(const struct fabric_thread *fabric_thread)
{
    return fabric_thread->news_fd;
}

void fabric_thread_collect(struct fabric_thread *fabric_thread, struct buffer *answered)
{
    eventfd_read(fabric_thread->news_fd, &(eventfd_t){0});
    pthread_mutex_lock(&fabric_thread->lock);
    *answered = fabric_thread->answered;
    fabric_thread->answered = (struct buffer){0};
    table_clear(&fabric_thread->shares);
    pthread_mutex_unlock(&fabric_thread->lock);
}

uint64_t fabric_thread_count(struct fabric_thread *fabric_thread)
{
    uint64_t count;

    pthread_mutex_lock(&fabric_thread->lock);
    count = fabric_thread->count;
    pthread_mutex_unlock(&fabric_thread->lock);
    return count;
}

bool fabric_thread_offer(struct fabric_thread *fabric_thread, const struct offer *offer,
                         const char *text)
{
    struct held_offer *held = malloc(sizeof(*held) + strlen(text) + 1);

    if (!held)
        return false;
    held->offer = *offer;
    memcpy(held->text, text, strlen(text) + 1);
    pthread_mutex_lock(&fabric_thread->lock);
    DL_APPEND(fabric_thread->offers, held);
    pthread_mutex_unlock(&fabric_thread->lock);
    return true;
}

bool fabric_thread_withdraw(struct fabric_thread *fabric_thread,
                            const struct kineto_request *kineto_request)
{
    struct held_offer *held;
    bool is_found;

    pthread_mutex_lock(&fabric_thread->lock);
    DL_SEARCH_SCALAR(fabric_thread->offers, held, offer.kineto_request, kineto_request);
    is_found = held;
    if (held)
        DL_DELETE(fabric_thread->offers, held);
    pthread_mutex_unlock(&fabric_thread->lock);
    free(held);
    return is_found;
}
