/*
 * rankscope companion: the helper process of Python's Monitor class. It does the work that needs
 * nng, which must not be loaded into a trainer.
 *
 * Standard input is a socket to the trainer. When ready, the companion sends one line there: its
 * pid, a space, and its monitor's socket path if it hosts a monitor. The companion finishes when
 * the trainer shuts down its writing side, and aborts when the trainer closes the socket or dies.
 */
#include "ipc/device_sources.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/download.h"
#include "plugin/cli/common/inputs.h"
#include "plugin/private_monitor.h"

#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

static const struct argp_option options[] = {
    {"device", OPTION_DEVICE, "SOURCE", 0, "The live device source to record: " LIVE_SOURCE_CHOICES,
     0},
    {0},
};

struct companion {
    int trainer_pidfd; /* negative without pidfds; then only the socket shows its exit */
    int ready_fd;      /* the process that the trainer started exits when this closes */
    bool must_finish;  /* atomic */
};

/*
 * Forks, and continues as the trainer's grandchild, which the trainer's wait() does not see. The
 * child stays alive until the grandchild is ready, because a monitor finds the trainer by searching
 * the companion's ancestors.
 */
static void detach(struct companion *companion)
{
    sigset_t all;
    int ends[2];
    char byte;

    /* A batch system signals every process of a job, and the trainer may still want its records. */
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    companion->trainer_pidfd = (int)syscall(SYS_pidfd_open, getppid(), 0);
    pid_t pid = pipe(ends) ? -1 : fork();
    if (pid < 0)
        cli_die("cannot start a process: %s", strerror(errno));
    close(ends[pid ? 1 : 0]);
    if (pid)
        _exit(read(ends[0], &byte, 1) ? EXIT_ERROR : 0);
    companion->ready_fd = ends[1];
}

static void report_ready(const struct companion *companion, const char *socket)
{
    dprintf(STDIN_FILENO, "%d %s\n", getpid(), socket);
    close(companion->ready_fd);
}

/* Waits until the socket has one of `events` or is closed, or until the trainer has died. */
static void await_trainer(const struct companion *companion, short events)
{
    struct pollfd fds[] = {{STDIN_FILENO, events, 0}, {companion->trainer_pidfd, POLLIN, 0}};

    while (poll(fds, COUNT_OF(fds), -1) < 0 && errno == EINTR)
        continue;
}

static void serve_monitor(const struct companion *companion)
{
    struct private_monitor own;
    error_text error;
    /* Python's Monitor offers no kind of record that needs the BPF probes. */
    int result = private_monitor_start(&own, NULL, "bpf=off", &error);

    if (!result) {
        report_ready(companion, own.socket);
        await_trainer(companion, POLLRDHUP);
    }
    private_monitor_stop(&own);
    cli_check(result, &error);
}

static void *watch_trainer(void *context)
{
    struct companion *companion = context;

    await_trainer(companion, POLLRDHUP);
    __atomic_store_n(&companion->must_finish, true, __ATOMIC_RELEASE);
    await_trainer(companion, 0);
    _exit(EXIT_ERROR);
}

static void record(struct companion *companion, char **kinds, const char *device)
{
    /* No time-out: Ctrl-Z stops the monitor of `run` but not us. The trainer has a time-out. */
    const struct rankscope_client_options client = {.size = sizeof(client), .timeout_ms = -1};
    struct rankscope_trace_request request = {.size = sizeof(request),
                                              .until_stopped = true,
                                              .own_trainer = true,
                                              .device = device,
                                              .kinds = (const char *const *)kinds,
                                              .kind_count = inputs_count(kinds)};
    struct download_options download = {.stop = &companion->must_finish};
    struct download_totals totals;
    error_text error;
    pthread_t watcher;
    int result = pthread_create(&watcher, NULL, watch_trainer, companion);

    if (result)
        cli_die("cannot start a thread: %s", strerror(result));
    download.output = trace_output_open("-");
    cli_check(rankscope_client_open(&download.client, &client, &error), &error);
    cli_check(rankscope_trace_start(download.client, &request, &error), &error);
    report_ready(companion, "");
    cli_check(download_to_file(&download, &totals, &error), &error);
    rankscope_client_close(download.client);
}

static int run_companion(struct command_line *line)
{
    static struct companion companion; /* watch_trainer() uses it after this call returns */
    char **operands = cli_parse(line, 1, INT_MAX, NULL, NULL);
    bool serves = !strcmp(operands[0], "serve");

    if (!serves && strcmp(operands[0], "record") != 0)
        cli_die("companion: use `rankscope companion %s`", line->command->arguments);
    detach(&companion);
    if (serves)
        serve_monitor(&companion);
    else
        record(&companion, operands + 1, line->values[OPTION_DEVICE]);
    return 0;
}

const struct command companion_command = {
    .name = "companion",
    .arguments = "(serve | record KIND...)",
    .summary = "Host a monitor for the Python package's Monitor, or write its trace.",
    .options = options,
    .run = run_companion,
};
