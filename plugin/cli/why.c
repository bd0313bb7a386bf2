/* rankscope why: prints the verdict on files, a monitor, several hosts, or rows in ClickHouse. */
#include "plugin/cli/common/client_options.h"
#include "plugin/cli/common/live_verdict.h"
#include "plugin/clickhouse/fleet.h"
#include "proto/util/host_list.h"

#define EXIT_TOO_LITTLE_DATA 3

enum {
    OPTION_CLICKHOUSE = FIRST_OWN_OPTION,
    OPTION_CLICKHOUSE_CREDENTIALS,
    OPTION_CLICKHOUSE_CA,
    OPTION_CLICKHOUSE_DATABASE,
    OPTION_CLICKHOUSE_FLUSH,
    OPTION_EACH_STEP,
};

static const struct argp_option options[] = {
    {"json", 'j', NULL, 0, "Print one JSON object", 0},
    {"steps", OPTION_EACH_STEP, NULL, 0, "With --json: also each step's time on each device", 0},
    {"job", OPTION_JOB, "JOB", 0, "Without files: only this job", 0},
    {"last", OPTION_LAST, "TIME", 0,
     "Without files: how far back to look (60s, or 20 steps if they are longer)", 0},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 0},
    {"clickhouse", OPTION_CLICKHOUSE, "URL", 0,
     "Judge the whole of --job from the rows in this database", 0},
    {"clickhouse-credentials", OPTION_CLICKHOUSE_CREDENTIALS, "FILE", 0, "Its user and password",
     0},
    {"clickhouse-ca", OPTION_CLICKHOUSE_CA, "FILE", 0,
     "The authority of its certificate (the system's)", 0},
    {"clickhouse-database", OPTION_CLICKHOUSE_DATABASE, "NAME", 0, "The database in it (rankscope)",
     0},
    {"clickhouse-flush", OPTION_CLICKHOUSE_FLUSH, "TIME", 0,
     "How often the monitors send to it (10s)", 0},
    HOSTS_OPTIONS,
    TIMEOUT_ALIAS_OPTION,
    {0},
};

struct arguments {
    struct rankscope_client_options client;
    const char *job;
    int64_t last_ns, flush_ns;
};

static void on_option(void *context, int key, char *value)
{
    struct arguments *arguments = context;

    if (key == OPTION_CLICKHOUSE_FLUSH)
        arguments->flush_ns = cli_duration("--clickhouse-flush", value);
    else if (key == OPTION_LAST)
        arguments->last_ns = cli_duration("--last", value);
    else
        client_options_parse(&arguments->client, key, value);
}

static int ask_database(struct verdict *verdict, const struct arguments *arguments,
                        const struct command_line *line, error_text *error)
{
    const struct clickhouse_options database = {
        .url = line->values[OPTION_CLICKHOUSE],
        .credentials_path = line->values[OPTION_CLICKHOUSE_CREDENTIALS],
        .ca_path = line->values[OPTION_CLICKHOUSE_CA],
        .database = line->values[OPTION_CLICKHOUSE_DATABASE]};
    struct table hosts = {0};
    const struct fleet_request request = {arguments->job, arguments->last_ns, arguments->flush_ns,
                                          &hosts};
    struct clickhouse *server = NULL;
    int result =
        arguments->client.hosts ? host_list_parse(&hosts, arguments->client.hosts, error) : 0;

    if (!result)
        result = clickhouse_open(&server, &database, error);
    if (!result)
        result = fleet_judge(verdict, server, &request, error);
    clickhouse_close(server);
    table_clear(&hosts);
    return result;
}

static int connect_and_ask(struct verdict *verdict, const struct arguments *arguments,
                           error_text *error)
{
    const struct live_question question = {.job = arguments->job,
                                           .last_ns = arguments->last_ns,
                                           .wants_stacks = true,
                                           .has_hosts = arguments->client.hosts};
    struct rankscope_client *client = NULL;
    int result = rankscope_client_open(&client, &arguments->client, error);

    if (!result)
        result = live_verdict_ask(verdict, client, &question, error);
    rankscope_client_close(client);
    return result;
}

static int why(struct command_line *line)
{
    struct arguments arguments = {.client.size = sizeof(arguments.client),
                                  .flush_ns = 10 * SECOND_NS};
    char **files = cli_parse(line, 0, INT_MAX, on_option, &arguments);
    struct verdict verdict = {0};
    error_text error;
    int result;

    arguments.job = line->values[OPTION_JOB];
    client_options_finish(&arguments.client, line);
    if (line->values[OPTION_EACH_STEP] && !line->values['j'])
        cli_die("why: --steps needs --json");
    if (arguments.client.hosts && *files)
        cli_die("why: give either --hosts or files");
    if (*files && (arguments.job || arguments.last_ns || arguments.client.socket))
        cli_die("why: --job, --last and --socket are for the running monitor; leave out either "
                "them or the files");
    if (line->values[OPTION_CLICKHOUSE] && (!arguments.job || arguments.client.socket))
        cli_die("why: --clickhouse needs --job, and takes neither files nor --socket");
    if (*files)
        result = verdict_from_files(&verdict, files, &error);
    else if (line->values[OPTION_CLICKHOUSE])
        result = ask_database(&verdict, &arguments, line, &error);
    else
        result = connect_and_ask(&verdict, &arguments, &error);
    if (!result && line->values['j'])
        verdict_print_json(&verdict, line->values[OPTION_EACH_STEP], stdout);
    else if (!result)
        verdict_print(&verdict, stdout);
    enum outcome outcome = verdict.outcome;
    verdict_free(&verdict);
    cli_check(result, &error);
    cli_flush_output();
    return outcome == OUTCOME_INSUFFICIENT ? EXIT_TOO_LITTLE_DATA : outcome != OUTCOME_HEALTHY;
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
