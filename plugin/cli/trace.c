/* rankscope trace: saves a trace from the monitor, of the future or the past. */
#include "plugin/cli/common/client_options.h"
#include "plugin/cli/common/download.h"
#include "proto/util/buffer.h"
#include "proto/util/text.h"

#include <signal.h>
#include <string.h>

#define MAX_RANKS 16384

enum {
    OPTION_DURATION = FIRST_OWN_OPTION,
    OPTION_STEPS,
    OPTION_TIMEOUT,
    OPTION_RANKS,
    OPTION_KINDS,
    OPTION_FILTER,
};

static const struct argp_option options[] = {
    {"duration", OPTION_DURATION, "TIME", 0, "From now, such as 2s", 1},
    {"steps", OPTION_STEPS, "N", 0, "The next N whole steps, the same on each rank", 1},
    {"last", OPTION_LAST, "TIME", 0, "Up to now, from the flight recorder", 1},
    {"output", 'o', "FILE", 0, "The trace file", 2},
    {"job", OPTION_JOB, "JOB", 0, "Only this job", 3},
    {"ranks", OPTION_RANKS, "LIST", 0, "Only these ranks, such as 0,3,8-11", 3},
    {"kinds", OPTION_KINDS, "LIST", 0, "Only these kinds, such as Marker,OffCpu", 3},
    {"filter", OPTION_FILTER, "KIND:WORD", 0,
     "Of that kind, only names with the word; repeat it for more", 3},
    {"detail", OPTION_DETAIL, "full", 0, "Keep short kernel events one by one; not with --last", 3},
    {"stacks", OPTION_STACKS, NULL, 0,
     "Sample Python's stacks, and take those of long off-CPU spans; not with --last", 3},
    {"device", OPTION_DEVICE, "SOURCE", OPTION_ARG_OPTIONAL, DEVICE_HELP "; not with --last", 3},
    {"timeout", OPTION_TIMEOUT, "TIME", 0,
     "How long to wait for --steps (10m); without that, for a host", 3},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 3},
    HOSTS_OPTIONS,
    {0},
};

struct arguments {
    struct rankscope_client_options client;
    struct rankscope_trace_request request;
    struct buffer ranks, kinds, filters;
};

static bool interrupted;

static char *next_item(char **list)
{
    char *item = strsep(list, ",");

    item += strspn(item, " ");
    for (size_t length = strlen(item); length && item[length - 1] == ' ';)
        item[--length] = '\0';
    return item;
}

static void parse_ranks(struct buffer *ranks, char *list)
{
    while (list) {
        char *last = next_item(&list);
        const char *first = strsep(&last, "-");
        uint64_t from, to;

        if (!text_to_number(first, INT32_MAX, &from) ||
            !text_to_number(last ? last : first, INT32_MAX, &to) || to < from)
            cli_die("--ranks takes numbers and ranges, such as 0,3,8-11, not \"%s%s%s\"", first,
                    last ? "-" : "", last ? last : "");
        if (BUFFER_COUNT(ranks, uint32_t) + to - from >= MAX_RANKS)
            cli_die("--ranks takes at most %d ranks; leave it out to get all", MAX_RANKS);
        for (uint32_t rank = (uint32_t)from; rank <= to; rank++)
            cli_check_memory(buffer_append(ranks, &rank, sizeof(rank)));
    }
}

static void parse_kinds(struct buffer *kinds, char *list)
{
    while (list)
        cli_check_memory(buffer_append(kinds, &(char *){next_item(&list)}, sizeof(char *)));
}

static void parse_filter(struct buffer *filters, char *value)
{
    const char *kind = strsep(&value, ":");
    const struct rankscope_filter filter = {kind, value};

    if (!value || !*value)
        cli_die("--filter takes a kind and a word, such as Marker:forward, not \"%s\"", kind);
    cli_check_memory(buffer_append(filters, &filter, sizeof(filter)));
}

static void on_option(void *context, int key, char *value)
{
    struct arguments *arguments = context;
    struct rankscope_trace_request *request = &arguments->request;

    client_options_parse(&arguments->client, key, value);
    trace_options_parse(request, key, value);
    if (key == OPTION_DURATION)
        request->duration_ns = (uint64_t)cli_duration("--duration", value);
    else if (key == OPTION_LAST)
        request->last_ns = (uint64_t)cli_duration("--last", value);
    else if (key == OPTION_TIMEOUT)
        request->timeout_ns = (uint64_t)cli_duration("--timeout", value);
    else if (key == OPTION_RANKS)
        parse_ranks(&arguments->ranks, value);
    else if (key == OPTION_KINDS)
        parse_kinds(&arguments->kinds, value);
    else if (key == OPTION_FILTER)
        parse_filter(&arguments->filters, value);
    else if (key == OPTION_STEPS)
        if (!text_to_number(value, INT32_MAX, &request->steps) || !request->steps)
            cli_die("--steps takes a whole number above zero, not \"%s\"", value);
}

static void complete_request(struct arguments *arguments, const struct command_line *line)
{
    struct rankscope_trace_request *request = &arguments->request;

    if (!!request->duration_ns + !!request->steps + !!request->last_ns != 1)
        cli_die("trace: give exactly one of --duration, --steps and --last");
    if (request->last_ns && request->full_detail)
        cli_die("trace: --detail full cannot be combined with --last, since past spans are already "
                "summed; use --duration");
    if (request->timeout_ns && !request->steps && !arguments->client.hosts)
        cli_die("trace: --timeout goes only with --steps or --hosts");
    if (request->timeout_ns && !request->steps && !arguments->client.timeout_ms)
        client_options_set_timeout(&arguments->client, (int64_t)request->timeout_ns);
    client_options_finish(&arguments->client, line);
    if (!line->values['o'])
        cli_die("trace: name the file to write, with -o FILE");
    request->job = line->values[OPTION_JOB];
    request->ranks = arguments->ranks.data;
    request->rank_count = BUFFER_COUNT(&arguments->ranks, uint32_t);
    request->kinds = arguments->kinds.data;
    request->kind_count = BUFFER_COUNT(&arguments->kinds, char *);
    request->filters = arguments->filters.data;
    request->filter_count = BUFFER_COUNT(&arguments->filters, struct rankscope_filter);
}

static void on_interrupt(int number)
{
    __atomic_store_n(&interrupted, true, __ATOMIC_RELEASE);
}

static int trace(struct command_line *line)
{
    struct arguments arguments = {.client.size = sizeof(arguments.client),
                                  .request.size = sizeof(arguments.request)};
    /* The first signal ends the window and keeps the trace. A second ends the command. */
    const struct sigaction action = {.sa_handler = on_interrupt,
                                     .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    struct download_options download = {.stop = &interrupted, .shows_progress = true};
    struct download_totals totals;
    error_text error;

    cli_parse(line, 0, 0, on_option, &arguments);
    complete_request(&arguments, line);
    const char *path = line->values['o'];
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGXFSZ, SIG_IGN);
    cli_check(rankscope_client_open(&download.client, &arguments.client, &error), &error);
    int result = rankscope_trace_start(download.client, &arguments.request, &error);
    /* The job or ranks that were not found may be on a host that has not answered. */
    if (result == -ENOENT)
        rankscope_client_troubles(download.client, cli_note, NULL, NULL);
    cli_check(result, &error);
    download.output = trace_output_open(path);
    download.needs_trainer = arguments.request.job || arguments.request.rank_count;
    result = download_to_file(&download, &totals, &error);
    if (result == -ESRCH) {
        rankscope_client_troubles(download.client, cli_note, NULL, NULL);
        cli_die("no trainer that you may see matches --job and --ranks; see `rankscope ps`");
    }
    if (result && !totals.size)
        cli_die("%s; %s is not written", error.text, path);
    if (result)
        cli_die("%s; %s %s", error.text, path,
                totals.has_write_failure ? "ends early" : "is cut short");
    if (!totals.last->trainers)
        cli_message("no trainer that you may see was registered in this window");
    download_print_totals(&totals, path);
    rankscope_client_close(download.client);
    buffer_free(&arguments.ranks);
    buffer_free(&arguments.kinds);
    buffer_free(&arguments.filters);
    return 0;
}

const struct command trace_command = {
    .name = "trace",
    .arguments = "(--duration TIME | --steps N | --last TIME) -o FILE",
    .summary = "Ask the monitor for a trace, of the future or the past.\v"
               "Ctrl-C ends the window early, and keeps what it holds.",
    .options = options,
    .run = trace,
};
