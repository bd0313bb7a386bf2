/* rankscope run: a job under a monitor of its own. */
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/download.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/cli/run/job_process.h"
#include "plugin/cli/run/run_summary.h"
#include "plugin/private_monitor.h"

#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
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
    struct table summary;
    int result; /* of the download */
    bool has_trainers;
    /* For the verdict, if the file does not hold the whole job. */
    bool uses_recorder;
    struct memory_trace recorded;
    int recorder_result;
    error_text recorder_error;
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

static void on_write_failure(const error_text *why)
{
    cli_say("%s; the trace ends here, the job runs on, and the verdict will cover its end",
            why->text);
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
static void allow_interruption(const struct job *job)
{
    static const int numbers[] = {SIGINT, SIGTERM};
    sigset_t signals;

    job_status = job->exit_status;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        /* Discards one that is pending, which was meant for the job. */
        signal(numbers[i], SIG_IGN);
        signal(numbers[i], give_up_verdict);
        sigaddset(&signals, numbers[i]);
    }
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
}

static void print_verdict(const struct run *run)
{
    char *path = (char *)run->download.output.path;
    struct verdict verdict = {0};
    error_text error = run->recorder_error;
    int result = run->recorder_result;

    if (!run->uses_recorder)
        result = judge_files(&verdict, (char *[]){path, NULL}, &error);
    else if (!result)
        result = judge_memory(&verdict, &run->recorded, &error);
    if (result)
        cli_say("no verdict: %s", error.text);
    else
        verdict_print(&verdict, stderr);
    verdict_free(&verdict);
}

/* The job may have removed it, as by emptying its output folder. */
static bool file_holds_whole_trace(const struct download *download)
{
    const struct output *output = &download->output;
    struct stat status;

    if (download->write_result || !output->is_regular || output->is_stdout)
        return false;
    return !stat(output->path, &status) && (uint64_t)status.st_size == output->size;
}

static void fetch_flight_recorder(struct run *run)
{
    const struct rankscope_trace_request all = {.size = sizeof(all), .last_ns = YEAR_NS};
    struct rlimit limit;

    /* The limit on files holds for those in memory too. */
    if (!getrlimit(RLIMIT_FSIZE, &limit))
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    run->uses_recorder = true;
    run->recorder_result =
        memory_trace_fetch(&run->recorded, run->own.client, &all, &run->recorder_error);
}

static void summarize(struct run *run)
{
    run->has_trainers = run->download.last->trainers;
    if (table_count(&run->summary))
        run_summary_print(&run->summary, stderr);
    if (!run->has_trainers)
        cli_say("no process registered; a trainer must use PyTorch and keep PYTHONPATH, or call "
                "rankscope.step()");
    download_report(&run->download);
    if (run->has_trainers && !file_holds_whole_trace(&run->download))
        fetch_flight_recorder(run);
}

/* Fails only if the job has not been started. */
static int watch_job(struct run *run, char **argv, error_text *error)
{
    pthread_t recorder;
    /* A rank may die long before the job ends, and the verdict may need the flight recorder. */
    int result = private_monitor_start(&run->own, run->config_path, "keep_exited=8760h", error);

    if (!result)
        result = rankscope_trace_start(run->own.client, &run->request, error);
    if (!result)
        result = job_start(&run->job, argv, run->own.socket, error);
    if (result)
        return result;
    run->download.client = run->own.client;
    result = pthread_create(&recorder, NULL, record, run);
    if (result)
        cli_say("cannot start a thread: %s; the trace is written when the job has ended",
                strerror(result));
    job_wait(&run->job);
    if (result)
        record(run);
    else
        pthread_join(recorder, NULL);
    if (!run->result)
        summarize(run);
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
    run.download = (struct download){.stop = &run.job.has_exited,
                                     .visit = run_summary_add,
                                     .on_write_failure = on_write_failure,
                                     .context = &run.summary};
    output_open(&run.download.output, run.path ? run.path : default_path);
    job_prepare(&run.job);
    result = watch_job(&run, operands, &error);
    private_monitor_stop(&run.own);
    table_clear(&run.summary);
    if (result) {
        output_abandon(&run.download.output);
        cli_die("%s", error.text);
    }
    if (run.has_trainers) {
        allow_interruption(&run.job);
        print_verdict(&run);
    }
    memory_trace_free(&run.recorded);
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
