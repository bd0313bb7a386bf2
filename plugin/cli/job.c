/* Starts the job so that it cannot tell it is being watched, but for three variables. */
#include "plugin/cli/job.h"

#include "plugin/core/proc.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define WITNESS_WAIT_MS 30

void job_prepare(struct job *job)
{
    static const int relayed[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD};
    sigset_t blocked;

    *job = (struct job){0};
    getrlimit(RLIMIT_NOFILE, &job->descriptors);
    getrlimit(RLIMIT_MEMLOCK, &job->locked_memory);
    /* If it were ignored, the job's status would be thrown away. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &job->on_child);
    sigemptyset(&job->awaited);
    for (size_t i = 0; i < COUNT_OF(relayed); i++)
        sigaddset(&job->awaited, relayed[i]);
    /* A trace that cannot be written must not end the wait for the job. */
    blocked = job->awaited;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, &job->mask);
}

/* Beside the command: in a build tree, or where `make install` puts it. */
static void add_python_package(void)
{
    static const char *const places[] = {"python", "lib/rankscope/python"};
    const char *before = getenv("PYTHONPATH");
    char *program = realpath("/proc/self/exe", NULL), *path;
    const char *prefix = program ? dirname(dirname(program)) : NULL;

    for (size_t i = 0; prefix && i < COUNT_OF(places); i++) {
        char package[PATH_MAX];

        snprintf(package, sizeof(package), "%s/%s/rankscope/__init__.py", prefix, places[i]);
        if (access(package, R_OK) ||
            asprintf(&path, "%s/%s%s%s", prefix, places[i], before && *before ? ":" : "",
                     before ? before : "") < 0)
            continue;
        setenv("PYTHONPATH", path, 1);
        free(path);
        break;
    }
    free(program);
}

int job_start(struct job *job, char **argv, const char *socket, error_text *error)
{
    int report[2], number = 0;

    if (pipe2(report, O_CLOEXEC))
        return fail_errno(error, "cannot run %s", argv[0]);
    /* Before the fork, since the child of a process with threads should not allocate. */
    setenv("RANKSCOPE_SOCKET", socket, 1);
    setenv("RANKSCOPE_HOOK", "1", 0);
    add_python_package();
    job->pid = fork();
    if (!job->pid) {
        setrlimit(RLIMIT_NOFILE, &job->descriptors);
        setrlimit(RLIMIT_MEMLOCK, &job->locked_memory);
        sigaction(SIGCHLD, &job->on_child, NULL);
        sigprocmask(SIG_SETMASK, &job->mask, NULL);
        execvp(argv[0], argv);
        number = errno;
        _exit(write(report[1], &number, sizeof(number)) < 0 ? 126 : 127);
    }
    number = job->pid < 0 ? errno : 0;
    close(report[1]);
    if (job->pid > 0 && read(report[0], &number, sizeof(number)) > 0)
        waitpid(job->pid, NULL, 0);
    close(report[0]);
    return number ? fail(error, -number, "cannot run %s: %s", argv[0], strerror(number)) : 0;
}

/*
 * A signal that was sent to our whole group has reached the job already, and a second could break
 * into its checkpoint. Nothing in a signal says how it was sent, so an idle process stands by in
 * the group with all of them blocked. It is not rankscope, so that pkill does not mistake it for
 * us.
 */
struct witness {
    pid_t pid;
    int input;     /* it ends when this closes */
    uint64_t seen; /* signals that an earlier witness had, and that we have yet to take */
};

static void witness_start(struct witness *witness)
{
    posix_spawn_file_actions_t actions;
    int ends[2];

    witness->pid = 0;
    witness->input = -1;
    if (pipe2(ends, O_CLOEXEC))
        return;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    /* With no environment, or a preloaded hook would take it for a trainer. */
    if (posix_spawnp(&witness->pid, "cat", &actions, NULL, (char *[]){"cat", NULL},
                     (char *[]){NULL}))
        witness->pid = 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[0]);
    witness->input = ends[1];
}

static void witness_stop(const struct witness *witness)
{
    if (witness->pid && !kill(witness->pid, SIGKILL))
        waitpid(witness->pid, NULL, 0);
    if (witness->input >= 0)
        close(witness->input);
}

static bool witness_saw(struct witness *witness, int number)
{
    const struct witness before = *witness;
    char status[4096];
    uint64_t signals, bit = UINT64_C(1) << (number - 1);
    const char *pending;

    /* A batch system signals a job's processes one after another. */
    poll(NULL, 0, WITNESS_WAIT_MS);
    pending = proc_read(witness->pid, 0, "status", status, sizeof(status))
                  ? strstr(status, "ShdPnd:")
                  : NULL;
    signals = pending ? strtoull(pending + strlen("ShdPnd:"), NULL, 16) : 0;
    if (signals) {
        witness_start(witness);
        witness_stop(&before);
    }
    signals |= witness->seen;
    witness->seen = signals & ~bit;
    return signals & bit;
}

void job_wait(struct job *job)
{
    struct witness witness = {0};
    int status = 0;

    witness_start(&witness);
    while (!waitpid(job->pid, &status, WNOHANG)) {
        int number = sigwaitinfo(&job->awaited, NULL);

        if (number <= 0 || number == SIGCHLD)
            continue;
        if (!witness_saw(&witness, number))
            kill(job->pid, number);
        else if (getpgid(job->pid) == job->pid)
            killpg(job->pid, number); /* it has left our group for one of its own */
    }
    witness_stop(&witness);
    job->exit_status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    __atomic_store_n(&job->has_exited, true, __ATOMIC_RELEASE);
}
