/* What the commands share: their table, argument parsing, messages and progress. */
#pragma once

#include "proto/util/base.h"

#include <argp.h>
#include <stdlib.h>

#define EXIT_ERROR 2

/* The argp keys of the long options that several commands have. They lie above every character. */
enum {
    OPTION_SOCKET = 256,
    OPTION_HOSTS,
    OPTION_HOST_TIMEOUT,
    OPTION_TLS_CERT,
    OPTION_TLS_KEY,
    OPTION_TLS_CA,
    OPTION_TLS_NAME,
    OPTION_JOB,
    OPTION_LAST,
    OPTION_DETAIL,
    OPTION_STACKS,
    OPTION_DEVICE,
    FIRST_OWN_OPTION, /* a command numbers its other long options from here */
    OPTION_KEY_LIMIT = 512,
};

struct command_line {
    const struct command *command;
    int argc;
    char **argv;
    /* By key, after cli_parse(): an option's last value, "on" if it had none, or NULL if absent. */
    const char *values[OPTION_KEY_LIMIT];
};

struct command {
    const char *name;
    const char *arguments; /* for the usage line */
    const char *summary;
    const struct argp_option *options;
    int (*run)(struct command_line *line);
    bool ends_at_operand; /* the arguments after the first operand belong to another program */
};

extern const struct command serve_command, run_command, ps_command, trace_command, replay_command,
    decode_command, export_command, doctor_command, attach_command, analyze_command, why_command,
    companion_command, top_command, report_command, diff_command;

/* Called for each option as it is parsed, to check a value or to collect a repeated option. */
typedef void (*option_fn)(void *context, int key, char *value);

/* Returns the operands, ending with NULL. Exits on --help or a mistake. */
char **cli_parse(struct command_line *line, int min_operands, int max_operands, option_fn on_option,
                 void *context);
/* Parses a time such as "2s" into nanoseconds. Exits unless it is valid and above zero. */
int64_t cli_duration(const char *option, const char *value);

/* One line on standard error, safe for a terminal whatever it quotes. */
void cli_message(const char *format, ...) PRINTF_LIKE(1, 2);
#define cli_die(...) (cli_message(__VA_ARGS__), exit(EXIT_ERROR))
/* Exits with the error's text if `result` is not 0. */
void cli_check(int result, const error_text *error);
/* cli_message() as a callback. */
void cli_note(void *unused, const char *text);
/* Exits with an error if standard output could not be written. */
void cli_flush_output(void);

/* The next three functions exit when out of memory. The caller frees what they return. */
void cli_check_memory(bool has_memory);
void *cli_calloc(size_t count, size_t size);
char *cli_format(const char *format, ...) PRINTF_LIKE(1, 2);

/* A line that rewrites itself, only on a terminal and only once the work has taken a while. */
void cli_progress(const char *format, ...) PRINTF_LIKE(1, 2);
/* A callback for analysis_listener.progress. A NULL verb erases the progress line. */
void cli_progress_bytes(void *unused, const char *verb, uint64_t done, uint64_t total);
void cli_progress_end(void);
