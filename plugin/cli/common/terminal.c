/* Messages, fatal errors and progress, on standard error. */
#include "plugin/cli/common/cli.h"
#include "proto/util/text.h"

#include <stdarg.h>
#include <string.h>

#define PROGRESS_DELAY_NS (300 * MS_NS)
#define PROGRESS_PERIOD_NS (100 * MS_NS)

static int64_t next_progress_ns;
static bool progress_is_shown;

void cli_progress_end(void)
{
    if (progress_is_shown)
        fputs("\r\033[K", stderr);
    progress_is_shown = false;
}

void cli_message(const char *format, ...)
{
    char raw[2048], line[4096];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    cli_progress_end();
    fprintf(stderr, "rankscope: %s\n", text_printable(line, sizeof(line), raw));
}

void cli_check(int result, const error_text *error)
{
    if (result)
        cli_die("%s", error->text);
}

void cli_note(void *unused, const char *text)
{
    cli_message("%s", text);
}

void cli_flush_output(void)
{
    if (fflush(stdout) || ferror(stdout))
        cli_die("cannot write to standard output: %s", strerror(errno));
}

void cli_check_memory(bool has_memory)
{
    if (!has_memory)
        cli_die("out of memory");
}

void *cli_calloc(size_t count, size_t size)
{
    void *memory = calloc(count, size);

    cli_check_memory(memory);
    return memory;
}

char *cli_format(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    cli_check_memory(vasprintf(&text, format, arguments) >= 0);
    va_end(arguments);
    return text;
}

void cli_progress(const char *format, ...)
{
    int64_t now_ns = monotonic_ns();
    va_list arguments;
    char line[80];

    if (!next_progress_ns)
        next_progress_ns = isatty(STDERR_FILENO) ? now_ns + PROGRESS_DELAY_NS : INT64_MAX;
    if (now_ns < next_progress_ns)
        return;
    next_progress_ns = now_ns + PROGRESS_PERIOD_NS;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    fprintf(stderr, "\r%s\033[K", line);
    progress_is_shown = true;
}

void cli_progress_bytes(void *unused, const char *verb, uint64_t done, uint64_t total)
{
    if (!verb)
        cli_progress_end();
    else if (total)
        cli_progress("%s: %u%% of %s", verb, (unsigned)(MIN(done, total) * 100 / total),
                     text_of_size(total).text);
    else
        cli_progress("%s: %s", verb, text_of_size(done).text);
}
