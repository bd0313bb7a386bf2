/* Runs the job as a shell would have, except for three environment variables. */
#include "plugin/cli/run/run.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* A batch system signals a job's processes one after another. */
#define GROUP_SIGNALS_WAIT_MS 30
#define MAX_SIGNALS_AT_ONCE 256

/* The job's state is global, as are the signal mask and the limits that this file changes. */
static struct {
    pid_t pid;
    int exit_status;

    /* Our original settings, which the job inherits. */
    sigset_t mask;
    struct sigaction on_child;
    struct rlimit descriptors, locked_memory, cpu_time;

    int signal_fd;    /* readable while this process has a signal pending */
    int stopped_by;   /* the signal that has stopped the job; 0 while the job runs */
    int stop_request; /* the last SIGTSTP, SIGTTIN or SIGTTOU for us, until a SIGCONT; or 0 */
    bool stop_is_from_terminal;
} job;

void job_process_prepare(void)
{
    sigset_t all;

    getrlimit(RLIMIT_NOFILE, &job.descriptors);
    getrlimit(RLIMIT_MEMLOCK, &job.locked_memory);
    getrlimit(RLIMIT_CPU, &job.cpu_time);
    /* If SIGCHLD were ignored, Linux would discard the job's exit status. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &job.on_child);
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &job.mask);
    /* The soft limit is meant for the job's CPU time, and must not signal us for ours. */
    setrlimit(RLIMIT_CPU, &(struct rlimit){job.cpu_time.rlim_max, job.cpu_time.rlim_max});
}

/* Prepends the package to PYTHONPATH. It is in the build tree, or where `make install` puts it. */
static void add_python_package(void)
{
    static const char *const places[] = {"python", "lib/rankscope/python"};
    const char *before = getenv("PYTHONPATH") ?: "";
    char *program = realpath("/proc/self/exe", NULL), *path;
    const char *prefix = program ? dirname(dirname(program)) : NULL;

    for (size_t i = 0; prefix && i < COUNT_OF(places); i++) {
        char package[PATH_MAX];

        snprintf(package, sizeof(package), "%s/%s/rankscope/__init__.py", prefix, places[i]);
        if (access(package, R_OK))
            continue;
        if (asprintf(&path, "%s/%s%s%s", prefix, places[i], *before ? ":" : "", before) < 0)
            continue;
        setenv("PYTHONPATH", path, 1);
        free(path);
        break;
    }
    free(program);
}

int job_process_start(char **argv, const char *socket, error_text *error)
{
    int report[2], number = 0;
    sigset_t all;

    sigfillset(&all);
    job.signal_fd = signalfd(-1, &all, SFD_NONBLOCK | SFD_CLOEXEC);
    if (job.signal_fd < 0 || pipe2(report, O_CLOEXEC))
        return fail_errno(error, "cannot run %s", argv[0]);
    /* Before the fork, since the child of a process with threads should not allocate. */
    setenv("RANKSCOPE_SOCKET", socket, 1);
    setenv("RANKSCOPE_HOOK", "1", 0);
    add_python_package();
    job.pid = fork();
    if (!job.pid) {
        setrlimit(RLIMIT_NOFILE, &job.descriptors);
        setrlimit(RLIMIT_MEMLOCK, &job.locked_memory);
        setrlimit(RLIMIT_CPU, &job.cpu_time);
        sigaction(SIGCHLD, &job.on_child, NULL);
        sigprocmask(SIG_SETMASK, &job.mask, NULL);
        execvp(argv[0], argv);
        number = errno;
        _exit(write(report[1], &number, sizeof(number)) < 0 ? 126 : 127);
    }
    number = job.pid < 0 ? errno : 0;
    close(report[1]);
    /* After the job, so that the listener receives no signal that the job has missed. */
    group_signals_start();
    if (job.pid > 0 && read(report[0], &number, sizeof(number)) > 0)
        waitpid(job.pid, NULL, 0);
    close(report[0]);
    if (!number)
        return 0;
    group_signals_stop();
    return fail(error, -number, "cannot run %s: %s", argv[0], strerror(number));
}

static bool is_pending(int number)
{
    sigset_t pending;

    sigpending(&pending);
    return sigismember(&pending, number);
}

static bool is_stop_signal(int number)
{
    return number == SIGTSTP || number == SIGTTIN || number == SIGTTOU;
}

/* The SIGCHLD of our own children, and the SIGPIPE or SIGXFSZ of our own writes. */
static bool is_our_own(const struct signalfd_siginfo *info)
{
    if (info->ssi_signo == SIGCHLD && info->ssi_code > 0)
        return true;
    return info->ssi_pid == (uint32_t)getpid();
}

/*
 * Passes a signal on to the job. A signal that was sent to our process group has reached a job in
 * that group already, and is not repeated, since a second signal could interrupt a checkpoint.
 */
static void relay(const struct signalfd_siginfo *info)
{
    int number = (int)info->ssi_signo;
    pid_t group = getpgid(job.pid);

    if (is_our_own(info))
        return;
    bool was_for_group = group_signals_consume(number);
    if (number == SIGCONT)
        job.stop_request = 0;
    if (is_stop_signal(number)) {
        /* As in Linux, a later SIGCONT cancels a stop signal. */
        if (is_pending(SIGCONT))
            return;
        job.stop_request = number;
        job.stop_is_from_terminal = info->ssi_code == SI_KERNEL;
    }
    if (was_for_group && group == getpgrp())
        return;
    if (was_for_group && group == job.pid)
        killpg(group, number); /* the job has left our process group for its own */
    else if (info->ssi_code == SI_QUEUE)
        sigqueue(job.pid, number, (union sigval){.sival_int = info->ssi_int});
    else
        kill(job.pid, number);
}

static void relay_pending(void)
{
    struct signalfd_siginfo infos[MAX_SIGNALS_AT_ONCE];

    poll(NULL, 0, GROUP_SIGNALS_WAIT_MS);
    ssize_t size = read(job.signal_fd, infos, sizeof(infos));
    group_signals_update();
    for (ssize_t i = 0; i < size / (ssize_t)sizeof(*infos); i++)
        relay(&infos[i]);
    /* Drop the other counts: those signals reached only the listener, or merged while pending. */
    for (int number = 1; number < NSIG; number++)
        while (!is_pending(number) && group_signals_consume(number))
            continue;
}

/*
 * Stops this process too, since that is how a shell learns that the job has stopped. If only the
 * job was signalled, as by a debugger, we keep running, since nobody would continue us.
 */
static void stop_with_job(void)
{
    int number = job.stop_request;
    sigset_t only;

    if (!number || !job.stopped_by)
        return;
    if (job.stopped_by != number && !job.stop_is_from_terminal)
        return;
    if (is_pending(SIGCONT))
        return;
    job.stop_request = 0;
    sigemptyset(&only);
    sigaddset(&only, number);
    raise(number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
}

/* Updates the job's state from waitpid(). */
static bool is_alive(void)
{
    int status = 0;

    while (waitpid(job.pid, &status, WNOHANG | WUNTRACED | WCONTINUED)) {
        if (WIFSTOPPED(status)) {
            job.stopped_by = WSTOPSIG(status);
        } else if (WIFCONTINUED(status)) {
            job.stopped_by = 0;
        } else {
            job.exit_status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
            return false;
        }
        status = 0;
    }
    return true;
}

int job_process_wait(void)
{
    while (is_alive()) {
        struct pollfd fds[] = {{job.signal_fd, POLLIN, 0}, {group_signals_fd(), POLLIN, 0}};

        stop_with_job();
        poll(fds, COUNT_OF(fds), -1);
        if (!is_alive())
            break;
        relay_pending();
    }
    group_signals_stop();
    close(job.signal_fd);
    return job.exit_status;
}
