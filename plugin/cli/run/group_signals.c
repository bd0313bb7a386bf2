/*
 * Detects signals that were sent to our process group; see run.h. The listener runs `cat` to copy
 * its own signalfd to a pipe, so that pkill, killall and pidof of rankscope do not match it.
 */
#include "plugin/cli/run/run.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define ANSWER_TIMEOUT_MS 2000
/* After this many starts, the listener copies by itself, in case `cat` cannot read a signalfd. */
#define MAX_STARTS_OF_CAT 3

static struct {
    pid_t pid; /* 0 if it is not running */
    int fd;
    unsigned starts;
    unsigned counts[NSIG]; /* by signal */
} listener;

/* In a child of a process with threads, so it must not allocate. */
static _Noreturn void become_listener(pid_t parent, int output, bool tries_cat)
{
    struct signalfd_siginfo info;
    sigset_t all;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(0);
    sigfillset(&all);
    dup2(output, STDOUT_FILENO);
    closefrom(STDERR_FILENO + 1);
    dup2(signalfd(-1, &all, 0), STDIN_FILENO);
    /* The environment is empty, or a preloaded hook would take `cat` for a trainer. */
    if (tries_cat)
        execvpe("cat", (char *[]){"cat", NULL}, (char *[]){NULL});
    prctl(PR_SET_NAME, "signal-witness");
    while (read(STDIN_FILENO, &info, sizeof(info)) == sizeof(info))
        if (write(STDOUT_FILENO, &info, sizeof(info)) < 0)
            break;
    _exit(0);
}

void group_signals_start(void)
{
    pid_t parent = getpid();
    int ends[2];

    if (pipe2(ends, O_CLOEXEC))
        return;
    pid_t pid = fork();
    if (!pid)
        become_listener(parent, ends[1], listener.starts < MAX_STARTS_OF_CAT);
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return;
    }
    listener.starts++;
    listener.pid = pid;
    listener.fd = ends[0];
}

void group_signals_stop(void)
{
    if (!listener.pid)
        return;
    kill(listener.pid, SIGKILL);
    waitpid(listener.pid, NULL, 0);
    close(listener.fd);
    listener.pid = 0;
}

int group_signals_fd(void)
{
    return listener.pid ? listener.fd : -1;
}

/* Pending signals are read lowest first, so our own SIGRTMAX comes back after all the others. */
static int read_reports(void)
{
    struct pollfd reports = {listener.fd, POLLIN, 0};
    struct signalfd_siginfo info;

    kill(listener.pid, SIGRTMAX);
    while (TEMP_FAILURE_RETRY(poll(&reports, 1, ANSWER_TIMEOUT_MS)) > 0) {
        if (read(listener.fd, &info, sizeof(info)) != sizeof(info))
            return -EPIPE;
        if (info.ssi_pid == (uint32_t)getpid())
            return 0;
        if (info.ssi_signo < NSIG)
            listener.counts[info.ssi_signo]++;
    }
    return -ETIMEDOUT;
}

void group_signals_update(void)
{
    if (listener.pid && !read_reports())
        return;
    group_signals_stop();
    group_signals_start();
}

bool group_signals_consume(int number)
{
    if (!listener.counts[number])
        return false;
    listener.counts[number]--;
    return true;
}
