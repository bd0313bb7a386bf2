/* rankscope serve: runs the monitor. Its flags come from the table of settings. */
#include "plugin/cli/common/cli.h"
#include "plugin/core/settings.h"
#include "plugin/private_monitor.h"

#include <malloc.h>
#include <signal.h>

/* A flag for each setting, then --config. Their memory is kept until the process exits. */
static struct argp_option options[OPTION_KEY_LIMIT];

static void fill_options(void)
{
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        char *flag = cli_format("%s", setting->name);

        for (char *at = flag; *at; at++)
            if (*at == '_')
                *at = '-';
        options[i] = (struct argp_option){
            .name = flag,
            .key = FIRST_OWN_OPTION + (int)i,
            .arg = setting->argument,
            .flags = setting->argument_is_optional ? OPTION_ARG_OPTIONAL : 0,
            .doc = setting->help,
        };
        if (setting->default_text)
            options[i].doc = cli_format("%s (%s)", setting->help, setting->default_text);
    }
    options[setting_count] = (struct argp_option){
        "config", 'c', "FILE", 0, "A JSON file of these settings; flags override it", 0};
}

static int serve(struct command_line *line)
{
    static const char *pairs[OPTION_KEY_LIMIT]; /* "key=value"; never freed */
    struct rankscope_monitor_options setup = {
        .size = sizeof(setup), .settings = pairs, .log = log_to_terminal};
    struct rankscope_monitor *monitor;
    error_text error;
    sigset_t stop_signals;
    int number;

    fill_options();
    cli_parse(line, 0, 0, NULL, NULL);
    setup.config_path = line->values['c'];
    for (size_t i = 0, count = 0; i < setting_count; i++) {
        const char *value = line->values[FIRST_OWN_OPTION + i];

        if (value)
            pairs[count++] = cli_format("%s=%s", setting_table[i].name, value);
    }

    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop_signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    mallopt(M_ARENA_MAX, 1); /* malloc_trim() cannot shrink the threads' own heaps */
    cli_check(rankscope_monitor_start(&monitor, &setup, &error), &error);
    sigwait(&stop_signals, &number);
    rankscope_monitor_stop(monitor);
    return 0;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "Run the monitor in the foreground.",
    .options = options,
    .run = serve,
};
