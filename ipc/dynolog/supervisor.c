/* Runs one thread that starts the relay, waits for it to end, and starts it again. */
#include "ipc/dynolog/supervisor.h"

#include "proto/util/base.h"
#include "proto/util/signals.h"
#include "proto/util/spawn.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define MIN_BACKOFF_NS (250 * MS_NS)
#define MAX_BACKOFF_NS (60 * SECOND_NS)
#define MAX_REPLY_PARTS 8

#define warn(format, ...) dprintf(STDERR_FILENO, "rankscope: warning: " format "\n", __VA_ARGS__)

/* We keep the relay's end of the socket open too, so that notes queue there while it restarts. */
static struct tracked_fd our_end = {.fd = -1}, relay_end = {.fd = -1};
static uint32_t lost_polls, lost_replies; /* atomic */
static char relay_path[PATH_MAX];
static char **relay_environment;

static void run_relay(char *outcome, size_t size)
{
    pid_t pid;
    int status = 0;
    int result =
        spawn_program((char *[]){relay_path, NULL}, relay_environment, relay_end.fd, true, &pid);

    if (result) {
        snprintf(outcome, size, "cannot be started (%s)", strerror(-result));
        return;
    }
    /* If the host ignores SIGCHLD or reaps every child, waitpid() fails when the relay ends. */
    while ((result = waitpid(pid, &status, WUNTRACED)) == pid && WIFSTOPPED(status))
        warn("%s is stopped; dynolog goes on without it until `kill -CONT %d`", relay_path, pid);
    if (result != pid)
        snprintf(outcome, size, "has ended");
    else if (WIFSIGNALED(status))
        snprintf(outcome, size, "was killed by signal %d", WTERMSIG(status));
    else
        snprintf(outcome, size, "exited with status %d", WEXITSTATUS(status));
}

static void *supervise(void *unused)
{
    int64_t backoff_ns = MIN_BACKOFF_NS;

    pthread_setname_np(pthread_self(), "rankscope-keep");
    while (tracked_fd_is_intact(&relay_end)) {
        int64_t started_ns = monotonic_ns();
        char outcome[128];

        run_relay(outcome, sizeof(outcome));
        if (monotonic_ns() - started_ns > MAX_BACKOFF_NS)
            backoff_ns = MIN_BACKOFF_NS;
        warn("%s %s; the next try is in %d ms", relay_path, outcome, (int)(backoff_ns / MS_NS));
        nanosleep(&(struct timespec){backoff_ns / SECOND_NS, backoff_ns % SECOND_NS}, NULL);
        backoff_ns = MIN(2 * backoff_ns, MAX_BACKOFF_NS);
    }
    warn("the host has closed the socket to %s, which is not started again", relay_path);
    return NULL;
}

/* Copies the environment, less LD_PRELOAD, since the host may change it while our thread runs. */
static bool copy_environment(void)
{
    size_t count = 0, kept = 0;

    while (environ && environ[count])
        count++;
    relay_environment = calloc(count + 1, sizeof(char *));
    for (size_t i = 0; relay_environment && i < count; i++)
        if (strncmp(environ[i], "LD_PRELOAD=", strlen("LD_PRELOAD=")) != 0)
            relay_environment[kept++] = environ[i];
    return relay_environment;
}

/* Runs in a forked child too, because the relay exits only when no process has our end open. */
static void close_ends(void)
{
    if (tracked_fd_is_intact(&our_end))
        close(our_end.fd);
    if (tracked_fd_is_intact(&relay_end))
        close(relay_end.fd);
    our_end.fd = relay_end.fd = -1;
}

static int start_supervising(void)
{
    int ends[2], result = spawn_find_program(relay_path, "rankscope-relay");
    pthread_t thread;

    if (result)
        return result;
    if (!copy_environment())
        return -ENOMEM;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return -errno;
    our_end = tracked_fd_of(ends[0]);
    relay_end = tracked_fd_of(ends[1]);
    result = -pthread_atfork(NULL, NULL, close_ends);
    if (!result)
        result = thread_start(&thread, supervise, NULL);
    if (!result)
        pthread_detach(thread);
    return result;
}

int supervisor_start(void)
{
    int result = start_supervising();

    if (result) {
        close_ends();
        warn("dynolog goes on without rankscope: %s", strerror(-result));
    }
    return result;
}

void supervisor_send(struct note note, const void *poll, const struct iovec *reply,
                     size_t reply_parts)
{
    struct iovec parts[2 + MAX_REPLY_PARTS] = {{&note, sizeof(note)},
                                               {(void *)poll, note.poll_size}};
    struct mmsghdr packet = {.msg_hdr = {.msg_iov = parts, .msg_iovlen = 2}};

    if (note.reply_size <= NOTE_MAX_REPLY_BYTES && reply_parts <= MAX_REPLY_PARTS)
        for (size_t i = 0; i < reply_parts; i++)
            parts[packet.msg_hdr.msg_iovlen++] = reply[i];
    note.unix_ns = clock_ns(CLOCK_REALTIME);
    note.lost_polls = __atomic_exchange_n(&lost_polls, 0, __ATOMIC_RELAXED);
    note.lost_replies = __atomic_exchange_n(&lost_replies, 0, __ATOMIC_RELAXED);
    /* Not sendmsg(), which this library interposes. */
    if (tracked_fd_is_intact(&our_end) &&
        sendmmsg(our_end.fd, &packet, 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1)
        return;
    __atomic_add_fetch(&lost_polls, note.lost_polls + !note.reply_size, __ATOMIC_RELAXED);
    __atomic_add_fetch(&lost_replies, note.lost_replies + !!note.reply_size, __ATOMIC_RELAXED);
}
