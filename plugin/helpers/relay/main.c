/*
 * rankscope-relay: the process beside a dynolog that has loaded librankscope-dynolog.so. It passes
 * the library's notes to the monitor, hosts a monitor if none runs, and ends with dynolog.
 */
#include "ipc/client/links.h"
#include "ipc/transport/sp.h"
#include "plugin/core/log.h"
#include "plugin/helpers/relay/poll.h"
#include "plugin/private_monitor.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#define CALL_TIMEOUT_MS 2000
#define RETRY_MS 10
#define CHECK_NS SECOND_NS
#define MAX_BACKOFF_NS (60 * SECOND_NS)
/* An external monitor may only be restarting, and could not come back if we took its socket. */
#define MAX_GRACE_NS (30 * SECOND_NS)
/* A poll older than this is not forwarded, because its process has polled again by then. */
#define STALE_POLL_NS (5 * SECOND_NS)

struct relay {
    struct log log;
    const char *socket;
    bool may_start;
    struct rankscope_monitor *own; /* the monitor that this process hosts, or NULL */
    struct links *link;            /* NULL while there is no monitor */
    bool is_unreachable;           /* the latest call got no answer */
    int64_t next_check_ns, connected_ns, next_start_ns, backoff_ns;
    uint32_t logged_pids[1024]; /* pid + 1 of processes whose refused polls have been logged */
};

static void start_monitor(struct relay *relay)
{
    const char *config = getenv("RANKSCOPE_DYNOLOG_CONFIG");
    char socket[sizeof("socket=") + sizeof(struct sockaddr_un)];
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .config_path = config && *config ? config : NULL,
        .settings = (const char *const[]){socket, "dynolog=off", NULL},
        .log = log_to_terminal,
    };
    error_text error;

    snprintf(socket, sizeof(socket), "socket=%s", relay->socket);
    raise_descriptor_limit();
    if (!rankscope_monitor_start(&relay->own, &options, &error)) {
        log_info(&relay->log, "started a monitor for dynolog, as pid %d", getpid());
        return;
    }
    relay->backoff_ns = MIN(MAX(2 * relay->backoff_ns, CHECK_NS), MAX_BACKOFF_NS);
    relay->next_start_ns = monotonic_ns() + relay->backoff_ns;
    log_warning(&relay->log, "cannot start a monitor for dynolog: %s", error.text);
}

static void find_monitor(struct relay *relay)
{
    const struct rankscope_client_options options = {.socket = relay->socket,
                                                     .timeout_ms = CALL_TIMEOUT_MS};
    int64_t now_ns = monotonic_ns();
    bool is_first = !relay->next_check_ns;
    error_text error;
    bool is_listening = relay->own || !socket_check_listening(relay->socket, &error);

    relay->next_check_ns = now_ns + CHECK_NS;
    if (!is_listening && relay->link) {
        log_warning(&relay->log, "dynolog has lost the monitor at %s", relay->socket);
        links_free(relay->link);
        relay->link = NULL;
        /* Wait less after a brief use: that monitor was probably the exiting previous relay's. */
        relay->next_start_ns = now_ns + MIN(now_ns - relay->connected_ns, MAX_GRACE_NS);
    }
    if (!is_listening && !relay->may_start && is_first)
        log_warning(&relay->log, "dynolog waits for a monitor: %s", error.text);
    if (!is_listening && relay->may_start && now_ns >= relay->next_start_ns)
        start_monitor(relay);
    if (relay->link || !(is_listening || relay->own))
        return;
    relay->connected_ns = now_ns;
    if (links_new(&relay->link, &options, &error))
        log_warning(&relay->log, "dynolog: %s", error.text);
    else if (!relay->own)
        log_info(&relay->log, "dynolog uses the monitor at %s", relay->socket);
}

/* Polls repeat every few seconds, so a refused one is logged once for each process. */
static void log_refusal(struct relay *relay, const struct note *note, const char *why)
{
    uint32_t *logged = &relay->logged_pids[note->pid % COUNT_OF(relay->logged_pids)];

    if (note->reply_size) {
        log_warning(&relay->log, "no trace of pid %u beside Kineto's: %s", note->pid, why);
    } else if (*logged != note->pid + 1) {
        log_warning(&relay->log, "pid %u polls dynolog, and is not followed: %s", note->pid, why);
        *logged = note->pid + 1;
    }
}

static bool is_stale(const struct note *note)
{
    return clock_ns(CLOCK_REALTIME) - note->unix_ns > STALE_POLL_NS;
}

static void call_monitor(struct relay *relay, const struct note *note,
                         const struct link_request *call)
{
    error_text error;
    int result = links_call_local(relay->link, call, NULL, &error);

    while (result == -EAGAIN && !is_stale(note)) {
        poll(NULL, 0, RETRY_MS);
        result = links_call_local(relay->link, call, NULL, &error);
    }
    bool is_unreachable = result == -ETIMEDOUT || result == -ECONNRESET;
    if (is_unreachable && note->reply_size)
        log_warning(&relay->log, "pid %u may get no trace beside Kineto's: %s", note->pid,
                    error.text);
    else if (is_unreachable && !relay->is_unreachable)
        log_warning(&relay->log, "dynolog: %s", error.text);
    else if (result && !is_unreachable)
        log_refusal(relay, note, error.text);
    relay->is_unreachable = is_unreachable;
}

static void forward_note(struct relay *relay, const struct note *note, uint8_t *bytes, size_t size)
{
    Rankscope__V1__DynologPoll request;

    if (note->lost_polls || note->lost_replies)
        log_warning(&relay->log, "fell behind dynolog, and missed %u polls and %u trace requests",
                    note->lost_polls, note->lost_replies);
    if (!poll_read(note, bytes, size, &request))
        return;
    if (!note->pid)
        log_refusal(relay, note, "it is outside dynolog's PID namespace");
    else if (note->reply_size && !request.config.len)
        log_refusal(relay, note, "the config is longer than 8 KiB");
    else if (note->reply_size && !relay->link)
        log_refusal(relay, note, "there is no monitor");
    else if (relay->link && (note->reply_size || !is_stale(note)))
        call_monitor(relay, note, LINK_REQUEST(DYNOLOG_POLL, &request, DONE));
}

/* Fails once dynolog has gone. */
static int receive_note(struct relay *relay)
{
    static struct {
        struct note note;
        uint8_t bytes[NOTE_MAX_POLL_BYTES + NOTE_MAX_REPLY_BYTES];
    } packet;
    ssize_t size = recv(STDIN_FILENO, &packet, sizeof(packet), MSG_DONTWAIT);

    if (size < 0)
        return errno == EAGAIN ? 0 : -errno;
    if ((size_t)size < sizeof(packet.note) + packet.note.poll_size)
        return -EPIPE;
    if (!relay->link && packet.note.reply_size)
        find_monitor(relay);
    forward_note(relay, &packet.note, packet.bytes, (size_t)size - sizeof(packet.note));
    return 0;
}

int main(void)
{
    const char *start = getenv("RANKSCOPE_DYNOLOG_START");
    struct relay relay = {.log = {.write = log_to_terminal, .level = RANKSCOPE_LOG_INFO},
                          .socket = socket_path(NULL),
                          .may_start = !start || strcmp(start, "0") != 0};
    struct pollfd fds[] = {{STDIN_FILENO, POLLIN, 0}, {-1, POLLIN, 0}};
    sigset_t exit_signals;
    int type = 0;

    getsockopt(STDIN_FILENO, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof(type)});
    if (type != SOCK_SEQPACKET) {
        fputs("rankscope: this program is for librankscope-dynolog.so to start\n", stderr);
        return 2;
    }
    sigemptyset(&exit_signals);
    sigaddset(&exit_signals, SIGINT);
    sigaddset(&exit_signals, SIGTERM);
    fds[1].fd = signalfd(-1, &exit_signals, SFD_CLOEXEC);
    if (fds[1].fd >= 0)
        sigprocmask(SIG_BLOCK, &exit_signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* the monitor waits for its helpers */
    do {
        if (monotonic_ns() >= relay.next_check_ns)
            find_monitor(&relay);
        poll(fds, COUNT_OF(fds), (int)(CHECK_NS / MS_NS));
        if (fds[1].revents || (fds[0].revents & POLLHUP))
            break;
    } while (!receive_note(&relay));
    links_free(relay.link);
    rankscope_monitor_stop(relay.own);
    return 0;
}
