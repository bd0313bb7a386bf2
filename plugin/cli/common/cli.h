/* What the commands share: their table, their arguments, and how they talk to a person. */
#pragma once

#include "proto/util/base.h"

#include <argp.h>

#define EXIT_ERROR 2
/* The keys of options without a short form begin here, above every character. */
#define FIRST_LONG_OPTION 256

struct command {
    const char *name;
    const char *arguments; /* for the usage line */
    const char *summary;
    const struct argp_option *options;
    int (*run)(const struct command *command, int argc, char **argv);
    bool ends_at_operand; /* what follows the first operand is another program's */
};

extern const struct command serve_command, run_command, ps_command, trace_command, replay_command,
    decode_command, export_command, doctor_command, attach_command, analyze_command, why_command,
    companion_command, top_command, report_command;

/* Gives each option to `take`, and exits on --help or a mistake. Returns the operands, ended by
 * NULL. */
char **cli_parse(const struct command *command, int argc, char **argv,
                 void (*take)(void *context, int key, char *value), void *context);
void cli_expect_operands(const struct command *command, char **operands, int least, int most);
/* Both exit on a value that is wrong. */
int64_t cli_duration(const char *option, const char *value);
bool cli_is_full_detail(const char *value);

/* One line on standard error, safe for a terminal whatever it quotes. */
void cli_say(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void cli_die(const char *format, ...) PRINTF_LIKE(1, 2);
/* cli_say(), in the shape of a callback. */
void cli_note(void *unused, const char *text);
/* Exits with an error if standard output could not be written. */
void cli_flush_output(void);

/* These exit when out of memory. The caller frees what they return. */
void cli_check_memory(bool has_memory);
void *cli_calloc(size_t count, size_t size);
char *cli_format(const char *format, ...) PRINTF_LIKE(1, 2);

/* A line that rewrites itself, only on a terminal and only once the work has taken a while. */
void cli_progress(const char *format, ...) PRINTF_LIKE(1, 2);
void cli_progress_bytes(void *verb, uint64_t done, uint64_t total);
/* In the shape of an analysis_listener's. */
void cli_progress_of_analysis(void *unused, const char *verb, uint64_t done, uint64_t total);
void cli_progress_end(void);
