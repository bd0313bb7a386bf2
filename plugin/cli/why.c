/* rankscope why: the verdict. */
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/client_options.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/clickhouse/fleet.h"
#include "proto/util/host_list.h"

static const struct argp_option options[] = {
    {"json", 'j', NULL, 0, "Print one JSON object", 0},
    {"job", 256, "JOB", 0, "Without files: only this job", 0},
    {"last", 257, "TIME", 0,
     "Without files: how far back to look (60s, or up to 1h if that holds few steps)", 0},
    {"socket", 258, "PATH", 0, "The monitor's socket", 0},
    {"clickhouse", 300, "URL", 0, "Judge the whole of --job from the rows in this database", 0},
    {"clickhouse-credentials", 301, "FILE", 0, "Its user and password", 0},
    {"clickhouse-ca", 302, "FILE", 0, "The authority of its certificate (the system's)", 0},
    {"clickhouse-database", 303, "NAME", 0, "The database in it (rankscope)", 0},
    {"clickhouse-flush", 304, "TIME", 0, "How often the monitors send to it (10s)", 0},
    HOSTS_OPTIONS_OPTIONS,
    HOSTS_OPTIONS_TIMEOUT_OPTION,
    {0},
};

struct arguments {
    struct rankscope_client_options client;
    struct clickhouse_options database;
    const char *job;
    int64_t last_ns, flush_ns;
    bool json;
};

static void take(void *context, int key, char *value)
{
    struct arguments *arguments = context;

    if (hosts_options_take(&arguments->client, key, value))
        return;
    if (key == 'j')
        arguments->json = true;
    else if (key == 256)
        arguments->job = value;
    else if (key == 300)
        arguments->database.url = value;
    else if (key == 301)
        arguments->database.credentials_path = value;
    else if (key == 302)
        arguments->database.ca_path = value;
    else if (key == 303)
        arguments->database.database = value;
    else if (key == 304)
        arguments->flush_ns = cli_duration("--clickhouse-flush", value);
    else if (key == 257)
        arguments->last_ns = cli_duration("--last", value);
    else
        arguments->client.socket = value;
}

static int ask_monitor(struct verdict *verdict, const struct arguments *arguments,
                       error_text *error)
{
    int64_t last_ns = arguments->last_ns ? arguments->last_ns : DEFAULT_LAST_NS;
    struct rankscope_client *client = NULL;
    int result = rankscope_client_open(&client, &arguments->client, error);
    bool widen, hangs = false;

    if (!result)
        result = judge_monitor(verdict, client, arguments->job, last_ns, false, error);
    widen = !verdict->jobs.size;
    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
        widen |= job_wants_more_steps(*job);
        hangs |= (*job)->outcome == OUTCOME_HUNG;
    }
    widen &= !arguments->last_ns;
    if (!result && (widen || hangs)) {
        verdict_free(verdict);
        result = judge_monitor(verdict, client, arguments->job, widen ? WIDE_LAST_NS : last_ns,
                               hangs, error);
    }
    rankscope_client_close(client);
    return result;
}

static int ask_hosts(struct verdict *verdict, const struct arguments *arguments, error_text *error)
{
    struct rankscope_client *client = NULL;
    int result = rankscope_client_open(&client, &arguments->client, error);

    if (!result)
        result = judge_hosts(verdict, client, arguments->job, arguments->last_ns, error);
    rankscope_client_close(client);
    return result;
}

static int ask_database(struct verdict *verdict, const struct arguments *arguments,
                        error_text *error)
{
    struct table hosts = {0};
    const struct fleet_request request = {arguments->job, arguments->last_ns, arguments->flush_ns,
                                          &hosts};
    struct clickhouse *server = NULL;
    int result =
        arguments->client.hosts ? host_list_parse(&hosts, arguments->client.hosts, error) : 0;

    if (!result)
        result = clickhouse_open(&server, &arguments->database, error);
    if (!result)
        result = fleet_judge(verdict, server, &request, error);
    clickhouse_close(server);
    table_clear(&hosts);
    return result;
}

static int why(const struct command *command, int argc, char **argv)
{
    struct arguments arguments = {.client.size = sizeof(arguments.client),
                                  .flush_ns = 10 * SECOND_NS};
    char **files = cli_parse(command, argc, argv, take, &arguments);
    struct verdict verdict = {0};
    enum outcome outcome;
    error_text error;

    hosts_options_complete(&arguments.client);
    if (arguments.client.hosts && *files)
        cli_die("why: give either --hosts or files");
    if (*files && (arguments.job || arguments.last_ns || arguments.client.socket))
        cli_die("why: --job, --last and --socket are for the running monitor; leave out either "
                "them or the files");
    if (arguments.database.url && (!arguments.job || arguments.client.socket))
        cli_die("why: --clickhouse needs --job, and takes neither files nor --socket");
    if (*files ? judge_files(&verdict, files, &error)
               : (arguments.database.url   ? ask_database
                  : arguments.client.hosts ? ask_hosts
                                           : ask_monitor)(&verdict, &arguments, &error)) {
        verdict_free(&verdict);
        cli_die("%s", error.text);
    }
    (arguments.json ? verdict_print_json : verdict_print)(&verdict, stdout);
    outcome = verdict.outcome;
    verdict_free(&verdict);
    cli_flush_output();
    return outcome == OUTCOME_INSUFFICIENT ? 3 : outcome != OUTCOME_HEALTHY;
}

const struct command why_command = {
    .name = "why",
    .arguments = "[FILE...]",
    .summary = "Name the slow or stuck rank, and the cause.\v"
               "Without files, it asks the running monitor. The exit status is 0 if the job is "
               "healthy, 1 with a finding, and 3 with too little data.",
    .options = options,
    .run = why,
};
