/* rankscope serve: runs the monitor. Its flags come from the table of settings. */
#include "plugin/cli/common/cli.h"
#include "plugin/core/settings.h"
#include "plugin/private_monitor.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>

struct arguments {
    struct argp_option *options;
    const char *config_path;
    char **pairs; /* "key=value" or NULL for each row of the table, while parsing */
};

static struct argp_option option_of_setting(size_t index)
{
    const struct setting *setting = &setting_table[index];
    char *flag = cli_format("%s", setting->name);

    for (char *at = flag; *at; at++)
        if (*at == '_')
            *at = '-';
    return (struct argp_option){
        .name = flag,
        .key = FIRST_OWN_OPTION + (int)index,
        .arg = setting->argument,
        .flags = setting->argument_is_optional ? OPTION_ARG_OPTIONAL : 0,
        .doc = setting->default_text ? cli_format("%s (%s)", setting->help, setting->default_text)
                                     : setting->help,
    };
}

static void on_option(void *context, int key, char *value)
{
    struct arguments *arguments = context;
    int index = key - FIRST_OWN_OPTION;

    if (key == 'c') {
        arguments->config_path = value;
        return;
    }
    free(arguments->pairs[index]);
    arguments->pairs[index] = cli_format("%s=%s", setting_table[index].name, value ? value : "on");
}

/* Leaves the pairs that were given at the front, in the table's order, ended by NULL. */
static void parse_arguments(struct command command, int argc, char **argv,
                            struct arguments *arguments)
{
    size_t count = 0;

    arguments->pairs = cli_calloc(setting_count + 1, sizeof(*arguments->pairs));
    arguments->options = cli_calloc(setting_count + 2, sizeof(*arguments->options));
    for (size_t i = 0; i < setting_count; i++)
        arguments->options[i] = option_of_setting(i);
    arguments->options[setting_count] = (struct argp_option){
        "config", 'c', "FILE", 0, "A JSON file of these settings; flags override it", 0};
    command.options = arguments->options;
    cli_expect_operands(&command, cli_parse(&command, argc, argv, on_option, arguments), 0, 0);
    for (size_t i = 0; i < setting_count; i++)
        if (arguments->pairs[i])
            arguments->pairs[count++] = arguments->pairs[i];
    arguments->pairs[count] = NULL;
}

static int serve(const struct command *command, int argc, char **argv)
{
    static struct arguments arguments; /* its memory is kept until the process exits */
    struct rankscope_monitor_options options = {.size = sizeof(options), .log = log_to_terminal};
    struct rankscope_monitor *monitor;
    error_text error;
    sigset_t stop_signals;
    int number;

    parse_arguments(*command, argc, argv, &arguments);
    options.settings = (const char *const *)arguments.pairs;
    options.config_path = arguments.config_path;

    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop_signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    mallopt(M_ARENA_MAX, 1); /* malloc_trim() cannot shrink the threads' own heaps */
    cli_check(rankscope_monitor_start(&monitor, &options, &error), &error);
    sigwait(&stop_signals, &number);
    rankscope_monitor_stop(monitor);
    return 0;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "Run the monitor in the foreground.",
    .run = serve,
};
