/* rankscope run: runs a job under a private monitor, and saves its whole trace. */
#include "plugin/cli/run/run.h"

#include "plugin/cli/common/client_options.h"
#include "plugin/cli/common/download.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/private_monitor.h"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

static const struct argp_option options[] = {
    {"output", 'o', "FILE", 0, "The trace file (rankscope-DATE-TIME-PID.pb)", 0},
    {"detail", OPTION_DETAIL, "full", 0, "Keep short kernel events one by one, not as Sum records",
     0},
    {"stacks", OPTION_STACKS, NULL, 0,
     "Sample Python's stacks, and take those of long off-CPU spans", 0},
    {"device", OPTION_DEVICE, "SOURCE", OPTION_ARG_OPTIONAL, DEVICE_HELP, 0},
    {"config", 'c', "FILE", 0, "Settings for the monitor, as for `serve`", 0},
    {0},
};

struct run {
    const char *path;
    struct rankscope_trace_request request;
    struct private_monitor own;
    bool job_has_exited; /* atomic */
    struct download_options download;
    struct download_totals totals;
    int download_result;
    struct table summary;
    bool has_verdict;           /* there are records to judge */
    struct temp_trace recorded; /* for the verdict, if the file does not hold the whole job */
};

static int job_status; /* a signal handler reads it */

static void on_write_failure(const error_text *cause)
{
    cli_message("%s; the trace ends here, the job runs on, and the verdict will cover its end",
                cause->text);
}

static void *run_download(void *context)
{
    struct run *run = context;
    error_text error;

    run->download_result = download_to_file(&run->download, &run->totals, &error);
    if (!run->download_result)
        return NULL;
    /* Otherwise stacks, full detail and device sources would go on slowing the job. */
    rankscope_trace_stop(run->download.client, NULL);
    cli_message("%s; the trace ends here, and the job runs on", error.text);
    return NULL;
}

static void exit_with_job_status(int number)
{
    _exit(job_status);
}

/* Lets Ctrl-C interrupt a slow verdict. The exit status is still the job's. */
static void allow_interruption(void)
{
    static const int numbers[] = {SIGINT, SIGTERM};
    sigset_t signals;

    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        /* Ignoring the signal discards a pending one, which was meant for the job. */
        signal(numbers[i], SIG_IGN);
        signal(numbers[i], exit_with_job_status);
        sigaddset(&signals, numbers[i]);
    }
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
}

static void print_verdict(const struct run *run)
{
    struct verdict verdict = {0};
    error_text error;
    int result = run->recorded.fds.size
                     ? verdict_from_temp_trace(&verdict, &run->recorded, &error)
                     : verdict_from_files(&verdict, (char *[]){(char *)run->path, NULL}, &error);

    if (result)
        cli_message("no verdict: %s", error.text);
    else
        verdict_print(&verdict, stderr);
    verdict_free(&verdict);
}

/* The job may have removed the trace file, for example by emptying its output folder. */
static bool file_holds_whole_trace(const struct run *run)
{
    struct stat status;

    if (run->totals.has_write_failure || !run->totals.is_named_file)
        return false;
    return !stat(run->path, &status) && (uint64_t)status.st_size == run->totals.size;
}

static void fetch_step_rows(struct run *run)
{
    const struct rankscope_trace_request all = {
        .size = sizeof(all), .last_ns = YEAR_NS, .step_rows = true, .no_records = true};
    struct rlimit limit;
    error_text error;

    /* RLIMIT_FSIZE applies to files in memory too. */
    if (!getrlimit(RLIMIT_FSIZE, &limit))
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    run->has_verdict = !temp_trace_fetch(&run->recorded, run->own.client, &all, &error);
    if (!run->has_verdict)
        cli_message("no verdict: %s", error.text);
}

static void summarize(struct run *run)
{
    run->has_verdict = run->totals.last->trainers;
    if (table_count(&run->summary))
        run_summary_print(&run->summary, stderr);
    if (!run->has_verdict)
        cli_message("no process registered; a trainer must use PyTorch and keep PYTHONPATH, or "
                    "call rankscope.step()");
    download_print_totals(&run->totals, run->path);
    if (run->has_verdict && !file_holds_whole_trace(run))
        fetch_step_rows(run);
}

/* Fails only if the job has not been started. */
static int trace_job(struct run *run, char **argv, const char *config_path, error_text *error)
{
    pthread_t thread;
    /* A rank may die long before the job ends, and the verdict may need the flight recorder. */
    int result = private_monitor_start(&run->own, config_path, "keep_exited=8760h", error);

    if (!result)
        result = rankscope_trace_start(run->own.client, &run->request, error);
    if (!result)
        result = job_process_start(argv, run->own.socket, error);
    if (result)
        return result;
    run->download.client = run->own.client;
    result = pthread_create(&thread, NULL, run_download, run);
    if (result)
        cli_message("cannot start a thread: %s; the trace is written when the job has ended",
                    strerror(result));
    job_status = job_process_wait();
    __atomic_store_n(&run->job_has_exited, true, __ATOMIC_RELEASE);
    if (result)
        run_download(run);
    else
        pthread_join(thread, NULL);
    if (!run->download_result)
        summarize(run);
    return 0;
}

static int run_job(struct command_line *line)
{
    struct run run = {.request = {.size = sizeof(run.request), .until_stopped = true}};
    char **operands = cli_parse(line, 1, INT_MAX, trace_options_parse, &run.request);
    char stamp[32], default_path[64];
    error_text error;

    strftime(stamp, sizeof(stamp), "%Y%m%d-%H%M%S", localtime(&(time_t){time(NULL)}));
    snprintf(default_path, sizeof(default_path), "rankscope-%s-%d.pb", stamp, getpid());
    run.path = line->values['o'] ?: default_path;
    run.download = (struct download_options){.output = trace_output_open(run.path),
                                             .stop = &run.job_has_exited,
                                             .visit = run_summary_add,
                                             .on_write_failure = on_write_failure,
                                             .context = &run.summary};
    job_process_prepare();
    int result = trace_job(&run, operands, line->values['c'], &error);
    private_monitor_stop(&run.own);
    table_clear(&run.summary);
    if (result) {
        trace_output_close(run.download.output, NULL);
        cli_die("%s", error.text);
    }
    if (run.has_verdict) {
        allow_interruption();
        print_verdict(&run);
    }
    temp_trace_free(&run.recorded);
    /* Even if the trace failed: a scheduler must not rerun a good job because a disk was full. */
    return job_status;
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
