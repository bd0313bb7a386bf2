/* rankscope run: a job under a monitor of its own. */
#include "plugin/cli/cli.h"
#include "plugin/cli/download.h"
#include "plugin/cli/job.h"
#include "plugin/cli/judge.h"
#include "plugin/cli/private_monitor.h"
#include "plugin/cli/tally.h"

#include <limits.h>
#include <pthread.h>
#include <unistd.h>

static const struct argp_option options[] = {
    {"output", 'o', "FILE", 0, "The trace file (rankscope-DATE-TIME-PID.pb)", 0},
    {"detail", 256, "full", 0, "Keep short kernel spans one by one, not as Sum records", 0},
    {"stacks", 257, NULL, 0, "Sample Python's stacks, and take those of long off-CPU spans", 0},
    {"device", 258, "SOURCE", OPTION_ARG_OPTIONAL,
     "Start a live Ascend source: auto, driver, mspti or off (auto)", 0},
    {"config", 'c', "FILE", 0, "Settings for the monitor, as for `serve`", 0},
    {0},
};

struct run {
    const char *path, *config_path;
    struct rankscope_trace_request request;
    struct private_monitor own;
    struct job job;
    struct download download;
    struct table tally;
    int result;
    bool has_trainers; /* and its trace is whole */
};

static void take(void *context, int key, char *value)
{
    struct run *run = context;

    if (key == 'o')
        run->path = value;
    else if (key == 'c')
        run->config_path = value;
    else if (key == 258)
        run->request.device = value ? value : "auto";
    else if (value)
        run->request.full_detail = cli_is_full_detail(value);
    else
        run->request.stacks = true;
}

static void *record(void *context)
{
    struct run *run = context;

    run->result = download_run(&run->download);
    if (!run->result)
        return NULL;
    /* Or the job would go on paying for stacks, full detail and device sources. */
    rankscope_trace_stop(run->download.client, NULL);
    cli_say("%s; the trace ends here, and the job runs on", run->download.error.text);
    return NULL;
}

static int job_status;

static void give_up_verdict(int number)
{
    _exit(job_status);
}

/* The job's status stands whatever comes of this, even if Ctrl-C cuts a long reading short. */
static void print_verdict(const struct run *run)
{
    char *path = (char *)run->download.output.path;
    struct verdict verdict = {0};
    error_text error;
    sigset_t signals;

    job_status = run->job.exit_status;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    signal(SIGINT, give_up_verdict);
    signal(SIGTERM, give_up_verdict);
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
    if (!strcmp(path, "-"))
        cli_say("no verdict, as the trace went to standard output; give it to `rankscope why`");
    else if (judge_files(&verdict, (char *[]){path, NULL}, &error))
        cli_say("no verdict: %s", error.text);
    else
        verdict_print(&verdict, stderr);
    verdict_free(&verdict);
}

static int watch_job(struct run *run, char **argv, error_text *error)
{
    pthread_t recorder;
    int result = private_monitor_start(&run->own, run->config_path, NULL, error);

    if (!result)
        result = rankscope_trace_start(run->own.client, &run->request, error);
    if (!result)
        result = job_start(&run->job, argv, run->own.socket, error);
    if (result)
        return result;
    run->download.client = run->own.client;
    result = pthread_create(&recorder, NULL, record, run);
    job_wait(&run->job);
    if (result)
        return fail(error, -result, "cannot start a thread to write the trace: %s",
                    strerror(result));
    pthread_join(recorder, NULL);
    if (run->result)
        return 0;
    if (table_count(&run->tally))
        tally_print(&run->tally, stderr);
    if (!run->download.last->trainers)
        cli_say("no process registered; a trainer must use PyTorch and keep PYTHONPATH, or call "
                "rankscope.step()");
    download_report(&run->download);
    run->has_trainers = run->download.last->trainers;
    return 0;
}

static int run_job(const struct command *command, int argc, char **argv)
{
    struct run run = {.request = {.size = sizeof(run.request), .until_stopped = true}};
    char **operands = cli_parse(command, argc, argv, take, &run);
    char stamp[32], default_path[64];
    error_text error;
    int result;

    cli_expect_operands(command, operands, 1, INT_MAX);
    strftime(stamp, sizeof(stamp), "%Y%m%d-%H%M%S", localtime(&(time_t){time(NULL)}));
    snprintf(default_path, sizeof(default_path), "rankscope-%s-%d.pb", stamp, getpid());
    run.download =
        (struct download){.stop = &run.job.has_exited, .visit = tally_add, .context = &run.tally};
    output_open(&run.download.output, run.path ? run.path : default_path);
    job_prepare(&run.job);
    result = watch_job(&run, operands, &error);
    private_monitor_stop(&run.own);
    table_clear(&run.tally);
    if (result) {
        output_abandon(&run.download.output);
        cli_die("%s", error.text);
    }
    if (run.has_trainers)
        print_verdict(&run);
    /* Even if the trace failed: a scheduler must not rerun a good job for want of disk space. */
    return run.job.exit_status;
}

const struct command run_command = {
    .name = "run",
    .arguments = "-- COMMAND [ARGUMENT...]",
    .summary =
        "Run a job under a monitor of its own, write its whole trace, and give the verdict.\v"
        "PyTorch is traced as it is, and the job can `import rankscope`. The exit status is "
        "the job's.",
    .options = options,
    .run = run_job,
    .ends_at_operand = true,
};
