/* rankscope analyze: runs analysis tools over trace files. */
#include "plugin/analysis/driver.h"
#include "plugin/analysis/tool_table.h"
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/inputs.h"
#include "plugin/verdict/verdict.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <limits.h>

#define MAX_TOOLS 64
#define MAX_WORKERS 1024

static const struct argp_option options[] = {
    {"tool", 't', "NAME", 0,
     "ledger, phases, summary, stacks, offcpu, device, or the path of a shared object. Repeat it "
     "to run several in "
     "one pass",
     0},
    {"interval", 'i', "TIME", 0, "Also report on each interval of this length, such as 1s", 0},
    {"skip-steps", 's', "N", 0, "Leave out each rank's first N steps", 0},
    {"workers", 'w', "N", 0, "How many ranks to analyze at once. Default: one for each CPU", 0},
    {"json", 'j', NULL, 0, "Print JSON Lines", 0},
    {0},
};

struct request {
    struct analysis_options options;
    const struct rankscope_tool *tools[MAX_TOOLS];
};

static uint64_t parse_number(const char *option, const char *value, uint64_t min, uint64_t max)
{
    uint64_t result;

    if (!text_to_number(value, max, &result) || result < min)
        cli_die("%s takes a number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", option, min, max,
                value);
    return result;
}

static void add_tool(struct request *request, const char *name)
{
    size_t *count = &request->options.tool_count;
    const struct rankscope_tool *tool;
    error_text error;

    cli_check(tool_table_find(name, &phases_tool, &tool, &error), &error);
    for (size_t i = 0; i < *count; i++)
        if (request->tools[i] == tool)
            return;
    if (*count == MAX_TOOLS)
        cli_die("analyze: give at most %d tools at a time", MAX_TOOLS);
    request->tools[(*count)++] = tool;
}

static void on_option(void *context, int key, char *value)
{
    struct request *request = context;

    if (key == 't')
        add_tool(request, value);
    else if (key == 'i')
        request->options.interval_ns = cli_duration("--interval", value);
    else if (key == 's')
        request->options.skip_steps = parse_number("--skip-steps", value, 0, UINT32_MAX);
    else if (key == 'w')
        request->options.workers = (unsigned)parse_number("--workers", value, 1, MAX_WORKERS);
    else if (key == 'j')
        request->options.json = true;
}

/* Flushes first, so that on a terminal a note follows the results that came before it. */
static void print_note(void *unused, const char *text)
{
    fflush(stdout);
    cli_message("%s", text);
}

static int analyze(struct command_line *line)
{
    struct request request = {
        .options = {.tools = request.tools,
                    .out = stdout,
                    .listener = {print_note, cli_progress_bytes}},
    };
    char **files = cli_parse(line, 1, INT_MAX, on_option, &request);
    error_text error;

    if (!request.options.tool_count)
        cli_die("analyze: choose a tool, such as --tool ledger; see `rankscope analyze --help`");
    files = inputs_distinct(files);
    request.options.paths = (const char *const *)files;
    request.options.path_count = inputs_count(files);
    int result = analysis_run(&request.options, &error);
    free(files);
    cli_check(result, &error);
    cli_flush_output();
    return 0;
}

const struct command analyze_command = {
    .name = "analyze",
    .arguments = "FILE... --tool NAME...",
    .summary = "Say where the time in trace files went.",
    .options = options,
    .run = analyze,
};
