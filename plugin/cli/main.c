/* The rankscope command: finds the subcommand and parses its arguments. */
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/inputs.h"
#include "proto/util/text.h"

#include <string.h>

static const struct command *const commands[] = {
    &run_command,    &why_command,    &serve_command,   &ps_command,     &attach_command,
    &trace_command,  &export_command, &analyze_command, &decode_command, &replay_command,
    &doctor_command, &top_command,    &report_command,  &diff_command,
};

struct parsing {
    struct command_line *line;
    option_fn on_option;
    void *context;
    char **operands;
    int accepted_until; /* the index in argv after the last valid option */
};

static error_t on_help(int key, char *value, struct argp_state *state)
{
    char name[64];

    if (key != 'h')
        return ARGP_ERR_UNKNOWN;
    snprintf(name, sizeof(name), "rankscope %s", state->argv[0]);
    argp_help(state->root_argp, stdout, ARGP_HELP_STD_HELP & ~ARGP_HELP_EXIT_OK, name);
    cli_flush_output();
    exit(0);
}

static error_t on_argument(int key, char *value, struct argp_state *state)
{
    struct parsing *parsing = state->input;
    const char *name = parsing->line->command->name;

    /* Inside a cluster such as -zz, getopt has not yet advanced past the word. */
    if (key == ARGP_KEY_ERROR)
        cli_die(
            "%s: \"%s\" is an unknown option, or lacks its value; see `rankscope %s --help`", name,
            state->argv[MIN(MAX(state->next - 1, parsing->accepted_until), state->argc - 1)], name);
    if (key == ARGP_KEY_ARGS) {
        parsing->operands = state->argv + state->next;
        state->next = state->argc;
        return 0;
    }
    if (key == ARGP_KEY_ARG || key >= OPTION_KEY_LIMIT)
        return ARGP_ERR_UNKNOWN;
    parsing->accepted_until = state->next;
    parsing->line->values[key] = value ?: "on";
    if (parsing->on_option)
        parsing->on_option(parsing->context, key, value);
    return 0;
}

char **cli_parse(struct command_line *line, int min_operands, int max_operands, option_fn on_option,
                 void *context)
{
    static const struct argp_option help[] = {{"help", 'h', NULL, 0, "Show this help", -1}, {0}};
    const struct argp_child children[] = {{.argp = &(struct argp){help, .parser = on_help}}, {0}};
    const struct command *command = line->command;
    const struct argp all = {command->options, on_argument, command->arguments, command->summary,
                             .children = children};
    struct parsing parsing = {line, on_option, context, line->argv + line->argc, 1};
    /* argp's own errors take two lines and exit with the wrong status, so we print our own. */
    unsigned flags = ARGP_NO_ERRS | ARGP_NO_HELP | (command->ends_at_operand ? ARGP_IN_ORDER : 0);

    argp_parse(&all, line->argc, line->argv, flags, NULL, &parsing);
    int count = (int)inputs_count(parsing.operands);
    if (count < min_operands)
        cli_die("%s: an argument is missing; use `rankscope %s %s`", command->name, command->name,
                command->arguments);
    if (count > max_operands)
        cli_die("%s: unexpected argument \"%s\"; see `rankscope %s --help`", command->name,
                parsing.operands[max_operands], command->name);
    return parsing.operands;
}

int64_t cli_duration(const char *option, const char *value)
{
    int64_t ns;

    if (!text_to_duration(value, &ns) || !ns)
        cli_die("%s takes a time above zero with its unit, such as 500ms, 2s or 5m, not \"%s\"",
                option, value);
    return ns;
}

static void print_commands(void)
{
    puts("Usage: rankscope COMMAND [OPTION...]\n"
         "Records what each rank of a training job did, and what the kernel did to it.\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %-8s %.*s\n", commands[i]->name, (int)strcspn(commands[i]->summary, "\v"),
               commands[i]->summary);
    puts("\n`rankscope COMMAND --help` gives a command's options.");
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    struct command_line line = {.argc = argc - 1, .argv = argv + 1};

    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(name, commands[i]->name))
            line.command = commands[i];
    /* Not in the table, since it is for the Python package and not for people. */
    if (!strcmp(name, companion_command.name))
        line.command = &companion_command;
    if (line.command)
        return line.command->run(&line);
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help"))
        print_commands();
    else if (!strcmp(name, "--version") || !strcmp(name, "version"))
        puts("rankscope " RANKSCOPE_VERSION);
    else if (argc > 1)
        cli_die("unknown command \"%s\"; see `rankscope --help`", name);
    else
        cli_die("no command was given; see `rankscope --help`");
    cli_flush_output();
    return 0;
}
