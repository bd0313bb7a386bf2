/*
 * The witness is `cat`, copying its own signalfd to a pipe. It is not rankscope, so that pkill,
 * killall and pidof do not take it for us.
 */
#include "plugin/cli/run/group_signals.h"

#include "proto/util/base.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define ANSWER_TIMEOUT_MS 2000
/* So that a `cat` that cannot read a signalfd is not started for ever. */
#define MAX_STARTS_OF_CAT 3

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
    /* With no environment, or a preloaded hook would take it for a trainer. */
    if (tries_cat)
        execvpe("cat", (char *[]){"cat", NULL}, (char *[]){NULL});
    prctl(PR_SET_NAME, "signal-witness");
    while (read(STDIN_FILENO, &info, sizeof(info)) == sizeof(info))
        if (write(STDOUT_FILENO, &info, sizeof(info)) < 0)
            break;
    _exit(0);
}

void group_signals_start(struct group_signals *group_signals)
{
    pid_t parent = getpid(), pid;
    int ends[2];

    group_signals->pid = 0;
    group_signals->fd = -1;
    if (pipe2(ends, O_CLOEXEC))
        return;
    pid = fork();
    if (!pid)
        become_listener(parent, ends[1], group_signals->starts < MAX_STARTS_OF_CAT);
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return;
    }
    group_signals->starts++;
    group_signals->pid = pid;
    group_signals->fd = ends[0];
}

void group_signals_stop(struct group_signals *group_signals)
{
    if (!group_signals->pid)
        return;
    kill(group_signals->pid, SIGKILL);
    waitpid(group_signals->pid, NULL, 0);
    close(group_signals->fd);
    group_signals->pid = 0;
    group_signals->fd = -1;
}

/* Pending signals are read lowest first, so our own SIGRTMAX comes back after all the others. */
static bool read_reports(struct group_signals *group_signals)
{
    struct pollfd reports = {group_signals->fd, POLLIN, 0};
    struct signalfd_siginfo info;

    kill(group_signals->pid, SIGRTMAX);
    while (TEMP_FAILURE_RETRY(poll(&reports, 1, ANSWER_TIMEOUT_MS)) > 0) {
        if (read(group_signals->fd, &info, sizeof(info)) != sizeof(info))
            return false;
        if (info.ssi_pid == (uint32_t)getpid())
            return true;
        if (info.ssi_signo < NSIG)
            group_signals->seen[info.ssi_signo]++;
    }
    return false;
}

void group_signals_update(struct group_signals *group_signals)
{
    if (group_signals->pid && read_reports(group_signals))
        return;
    group_signals_stop(group_signals);
    group_signals_start(group_signals);
}
