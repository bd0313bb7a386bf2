/* rankscope why: prints the verdict on files, a monitor, several hosts, or rows in ClickHouse. */
#include "plugin/cli/common/client_options.h"
#include "plugin/cli/common/verdict_source.h"
#include "plugin/clickhouse/fleet.h"
#include "proto/util/host_list.h"

#define EXIT_TOO_LITTLE_DATA 3
#define DEFAULT_LAST_NS (60 * SECOND_NS)
/* The widest window: for long steps, and for a hang that began before the default window. */
#define WIDE_LAST_NS (3600 * SECOND_NS)
#define ENOUGH_STEPS 20
#define MAX_SAMPLED_RANKS 16

enum {
    OPTION_CLICKHOUSE = FIRST_OWN_OPTION,
    OPTION_CLICKHOUSE_CREDENTIALS,
    OPTION_CLICKHOUSE_CA,
    OPTION_CLICKHOUSE_DATABASE,
    OPTION_CLICKHOUSE_FLUSH,
};

static const struct argp_option options[] = {
    {"json", 'j', NULL, 0, "Print one JSON object", 0},
    {"job", OPTION_JOB, "JOB", 0, "Without files: only this job", 0},
    {"last", OPTION_LAST, "TIME", 0,
     "Without files: how far back to look (60s, or up to 1h if that holds few steps)", 0},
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

/* Whether the job has too few steps, and a longer window would have more. */
static bool job_needs_more_steps(const struct judged_job *job)
{
    const struct rank_steps *rank = job->ranks[0];
    const struct step_row *first = rank_steps_count(rank) ? rank_steps_at(rank, 0) : &rank->tail;

    /* If the first step is 0, the job is new or has no agent, so a longer window would not help. */
    return job->step_count < ENOUGH_STEPS && first->number;
}

/* Asks again if the default window was too short, or if a hang needs stacks. */
static int ask_monitor(struct verdict *verdict, struct rankscope_client *client, const char *job,
                       int64_t last_ns, error_text *error)
{
    int64_t window_ns = last_ns ? last_ns : DEFAULT_LAST_NS;
    int result = verdict_from_monitor(verdict, client, job, window_ns, false, error);
    bool is_short = !verdict->jobs.size, has_hang = false;

    if (result)
        return result;
    BUFFER_EACH(struct judged_job *const, each, &verdict->jobs) {
        is_short |= job_needs_more_steps(*each);
        has_hang |= (*each)->outcome == OUTCOME_HUNG;
    }
    if (is_short && !last_ns)
        window_ns = WIDE_LAST_NS;
    else if (!has_hang)
        return 0;
    return verdict_from_monitor(verdict, client, job, window_ns, has_hang, error);
}

/*
 * Returns a window that covers the unfinished step and enough steps before it, or 0 if no job needs
 * more steps. Going straight to WIDE_LAST_NS would fetch far more data from every host.
 */
static int64_t next_window_ns(const struct verdict *verdict, int64_t window_ns)
{
    int64_t wanted_ns = verdict->jobs.size ? 0 : WIDE_LAST_NS;

    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
        int64_t open_ns = 0, steps_ns = (int64_t)(2 * ENOUGH_STEPS * (*job)->normal_ns);

        for (size_t i = 0; i < (*job)->rank_count; i++)
            open_ns = MAX(open_ns, (*job)->ranks[i]->tail.wall_ns);
        if (job_needs_more_steps(*job))
            wanted_ns = MAX(wanted_ns, MAX(2 * window_ns, open_ns + steps_ns + DEFAULT_LAST_NS));
    }
    return MIN(wanted_ns, WIDE_LAST_NS);
}

/* Samples the rank that the hang names, or the job's first ranks if it names none. */
static int fetch_stacks(struct temp_trace *trace, struct rankscope_client *client,
                        const struct finding *hang, error_text *error)
{
    uint32_t ranks[MAX_SAMPLED_RANKS];
    const struct rankscope_trace_request request = {
        .size = sizeof(request),
        .job = hang->job->ranks[0]->trainer.job,
        .ranks = ranks,
        .rank_count = hang->rank ? 1 : MIN(hang->job->rank_count, MAX_SAMPLED_RANKS),
        .duration_ns = STACKS_MOMENT_NS,
        .stacks = true};

    for (size_t i = 0; i < request.rank_count; i++)
        ranks[i] = (hang->rank ? hang->rank : hang->job->ranks[i])->trainer.rank;
    return temp_trace_fetch(trace, client, &request, error);
}

/* If `last_ns` is 0, widens the window until it holds enough steps. */
static int ask_hosts(struct verdict *verdict, struct rankscope_client *client, const char *job,
                     int64_t last_ns, error_text *error)
{
    struct rankscope_trace_request past = {.size = sizeof(past), .job = job};
    /* The records of a thousand hosts may not fit in memory. */
    struct temp_trace trace = {.prefers_disk = true};
    int64_t window_ns = last_ns ? last_ns : DEFAULT_LAST_NS;
    bool has_stacks = false;
    int result = 0;

    while (!result && window_ns > (int64_t)past.last_ns) {
        past.last_ns = (uint64_t)window_ns;
        temp_trace_free(&trace);
        result = temp_trace_fetch(&trace, client, &past, error);
        if (!result)
            result = verdict_from_temp_trace(verdict, &trace, error);
        if (!last_ns)
            window_ns = next_window_ns(verdict, window_ns);
    }
    BUFFER_EACH(const struct finding, finding, &verdict->findings) {
        if (result || finding->outcome != OUTCOME_HUNG)
            continue;
        result = fetch_stacks(&trace, client, finding, error);
        has_stacks = true;
    }
    if (!result && has_stacks)
        result = verdict_from_temp_trace(verdict, &trace, error);
    temp_trace_free(&trace);
    return result;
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
    struct rankscope_client *client = NULL;
    int result = rankscope_client_open(&client, &arguments->client, error);

    if (!result && arguments->client.hosts)
        result = ask_hosts(verdict, client, arguments->job, arguments->last_ns, error);
    else if (!result)
        result = ask_monitor(verdict, client, arguments->job, arguments->last_ns, error);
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
    if (!result)
        (line->values['j'] ? verdict_print_json : verdict_print)(&verdict, stdout);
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
