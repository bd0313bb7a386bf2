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

struct answerer {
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
static int open_own_socket(const struct answerer *answerer, const struct sender *sender)
{
    const char *path = sender->address.sun_path;
    struct stat status;
    int fd;

    if (!memchr(path, '\0', sizeof(sender->address.sun_path)) ||
        strncmp(path, answerer->path, answerer->directory_size) != 0 ||
        strchr(path + answerer->directory_size, '/')) {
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
static int answer(const struct answerer *answerer, const struct sender *sender, const char *type,
                  const void *payload, size_t size)
{
    struct header header = {.size = size};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)payload, size}};
    struct sockaddr_un to = sender->address;
    struct msghdr message = {
        .msg_name = &to, .msg_namelen = sender->address_size, .msg_iov = parts, .msg_iovlen = 2};
    int fd = answerer->directory_size ? open_own_socket(answerer, sender) : -1;
    int result = 0;

    if (answerer->directory_size ? fd < 0 : *to.sun_path)
        return answerer->directory_size ? errno : EXDEV;
    snprintf(header.type, sizeof(header.type), "%s", type);
    if (fd >= 0) {
        snprintf(to.sun_path, sizeof(to.sun_path), "/proc/self/fd/%d", fd);
        message.msg_namelen = sizeof(to);
    }
    if (sendmsg(answerer->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        result = errno;
    if (fd >= 0)
        close(fd);
    return result;
}

static struct held_offer *offer_for(const struct answerer *answerer, const struct ucred *who)
{
    struct held_offer *held;
    struct proc_stat stat;

    DL_FOREACH(answerer->offers, held)
        if (held->offer.pid == who->pid && held->offer.uid == who->uid &&
            proc_stat(who->pid, who->pid, &stat) && stat.start_ticks == held->offer.start_ticks)
            return held;
    return NULL;
}

/* Left alone, each rank would start at its own poll, up to a period after another. */
static int hand_over(const struct answerer *answerer, const struct sender *sender,
                     const struct held_offer *held, struct answered *answered)
{
    struct kineto_request request = held->offer.request;
    char text[KINETO_MAX_CONFIG_BYTES + 256];

    answered->is_too_late = kineto_request_is_late(&request, answered->unix_ns);
    if (answered->is_too_late)
        return answer(answerer, sender, "req", "", 0);
    if (!request.start_unix_ns) {
        request.start_unix_ns = held->offer.shared_start_ns;
        answered->is_behind = kineto_request_is_late(&request, answered->unix_ns);
    }
    if (!request.iterations && (answered->is_behind || !request.start_unix_ns))
        request.start_unix_ns = answered->unix_ns + request.warmup_ns + KINETO_SLACK_NS;
    answered->start_unix_ns = request.start_unix_ns / MS_NS * MS_NS;
    snprintf(text, sizeof(text), "%sPROFILE_START_TIME=%lld\n", held->text,
             (long long)(request.start_unix_ns / MS_NS));
    return answer(answerer, sender, "req", text, strlen(text));
}

static bool has_room(struct answerer *answerer, uid_t uid)
{
    struct share {
        struct entry entry;
        unsigned count;
    } *share = table_get(&answerer->shares, &uid, sizeof(uid), sizeof(*share), MAX_UNCOLLECTED);

    return share && ++share->count <= MAX_UNCOLLECTED_OF_USER &&
           BUFFER_COUNT(&answerer->answered, struct answered) < MAX_UNCOLLECTED;
}

/* A poll that cannot be queued gets no config. The next one does. */
static void answer_poll(struct answerer *answerer, const struct sender *sender,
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

    pthread_mutex_lock(&answerer->lock);
    if (has_room(answerer, sender->who.uid))
        queued = buffer_grow(&answerer->answered, sizeof(*queued));
    held = queued && answered.is_free ? offer_for(answerer, &sender->who) : NULL;
    answered.error = held ? hand_over(answerer, sender, held, &answered)
                          : answer(answerer, sender, "req", "", 0);
    if (held && !answered.error) {
        answered.delivery = held->offer.delivery;
        DL_DELETE(answerer->offers, held);
        free(held);
    }
    if (queued) {
        *queued = answered;
        answerer->count++;
    }
    pthread_mutex_unlock(&answerer->lock);
    eventfd_write(answerer->news_fd, 1);
}

/* The answer is how many processes have announced that job and device. */
static void answer_context(struct answerer *answerer, const struct sender *sender,
                           const struct datagram *context)
{
    const struct context_key key = {context->job_id, context->mask_or_device, sender->who.pid};
    int32_t count = 0;

    if (table_count(&answerer->contexts) >= MAX_CONTEXTS)
        table_remove(&answerer->contexts, table_oldest(&answerer->contexts));
    table_get(&answerer->contexts, &key, sizeof(key), sizeof(struct entry), MAX_CONTEXTS);
    TABLE_EACH(entry, other, &answerer->contexts)
        count += !memcmp(table_key(other), &key, offsetof(struct context_key, pid));
    answer(answerer, sender, "ctxt", &count, sizeof(count));
}

static void take_datagram(struct answerer *answerer)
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
    ssize_t got = recvmsg(answerer->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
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
        answer_poll(answerer, &sender, &datagram);
    else if (!strncmp(datagram.header.type, "ctxt", sizeof("ctxt")))
        answer_context(answerer, &sender, &datagram);
}

static void *run(void *context)
{
    struct answerer *answerer = context;
    struct pollfd waits[] = {{answerer->stop_fd, POLLIN, 0}, {answerer->fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "rankscope-polls");
    while (!waits[0].revents)
        if (poll(waits, COUNT_OF(waits), -1) > 0 && waits[1].revents)
            take_datagram(answerer);
    return NULL;
}

int answerer_new(struct answerer **out, int fd, const char *path, error_text *error)
{
    struct answerer *answerer = malloc(sizeof(*answerer));
    sigset_t signals;
    int result;

    if (!answerer)
        return fail_memory(error);
    *answerer = (struct answerer){.path = path,
                                  .directory_size = (size_t)(basename(path) - path),
                                  .fd = fd,
                                  .news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                  .stop_fd = eventfd(0, EFD_CLOEXEC),
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    signals_block(&signals);
    result = answerer->news_fd < 0 || answerer->stop_fd < 0
                 ? EMFILE
                 : pthread_create(&answerer->thread, NULL, run, answerer);
    signals_restore(&signals);
    answerer->is_running = !result;
    if (result) {
        answerer_free(answerer);
        return fail(error, -result, "cannot start a thread for Kineto's polls: %s",
                    strerror(result));
    }
    *out = answerer;
    return 0;
}

void answerer_free(struct answerer *answerer)
{
    struct held_offer *held, *next;

    if (!answerer)
        return;
    if (answerer->is_running) {
        eventfd_write(answerer->stop_fd, 1);
        pthread_join(answerer->thread, NULL);
    }
    DL_FOREACH_SAFE(answerer->offers, held, next)
        free(held);
    if (answerer->news_fd >= 0)
        close(answerer->news_fd);
    if (answerer->stop_fd >= 0)
        close(answerer->stop_fd);
    buffer_free(&answerer->answered);
    table_clear(&answerer->shares);
    table_clear(&answerer->contexts);
    free(answerer);
}

int answerer_news_fd(const struct answerer *answerer)
{
    return answerer->news_fd;
}

void answerer_collect(struct answerer *answerer, struct buffer *answered)
{
    eventfd_read(answerer->news_fd, &(eventfd_t){0});
    pthread_mutex_lock(&answerer->lock);
    *answered = answerer->answered;
    answerer->answered = (struct buffer){0};
    table_clear(&answerer->shares);
    pthread_mutex_unlock(&answerer->lock);
}

uint64_t answerer_count(struct answerer *answerer)
{
    uint64_t count;

    pthread_mutex_lock(&answerer->lock);
    count = answerer->count;
    pthread_mutex_unlock(&answerer->lock);
    return count;
}

bool answerer_offer(struct answerer *answerer, const struct offer *offer, const char *text)
{
    struct held_offer *held = malloc(sizeof(*held) + strlen(text) + 1);

    if (!held)
        return false;
    held->offer = *offer;
    memcpy(held->text, text, strlen(text) + 1);
    pthread_mutex_lock(&answerer->lock);
    DL_APPEND(answerer->offers, held);
    pthread_mutex_unlock(&answerer->lock);
    return true;
}

bool answerer_withdraw(struct answerer *answerer, const struct delivery *delivery)
{
    struct held_offer *held;
    bool is_found;

    pthread_mutex_lock(&answerer->lock);
    DL_SEARCH_SCALAR(answerer->offers, held, offer.delivery, delivery);
    is_found = held;
    if (held)
        DL_DELETE(answerer->offers, held);
    pthread_mutex_unlock(&answerer->lock);
    free(held);
    return is_found;
}
