/* rankscope top: a live table of each rank's step time and ledger. */
#include "plugin/cli/top/top.h"

#include "plugin/cli/common/cli.h"
#include "proto/util/text.h"

#include <string.h>

#define MIN_INTERVAL_NS (50 * MS_NS)
/* Short, so that a stale frame does not stay on the screen for long. */
#define LIVE_TIMEOUT_MS 3000

enum {
    OPTION_INTERVAL = FIRST_OWN_OPTION,
    OPTION_ONCE,
};

static const struct argp_option options[] = {
    {"interval", OPTION_INTERVAL, "TIME", 0, "Between refreshes (1s)", 0},
    {"job", OPTION_JOB, "JOB", 0, "Only this job", 0},
    {"once", OPTION_ONCE, NULL, 0, "Print one plain table and exit, as it does without a terminal",
     0},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 0},
    {0},
};

static void on_option(void *interval_ns, int key, char *value)
{
    if (key == OPTION_INTERVAL)
        *(int64_t *)interval_ns = cli_duration("--interval", value);
}

static void print_line(enum line_style style, const char *line)
{
    puts(line);
}

static void draw(struct job_list *list, const error_text *failure)
{
    struct canvas canvas = screen_begin();
    char line[4 * sizeof(failure->text)];
    time_t now = time(NULL);
    struct tm parts;

    strftime(line, sizeof(line), "rankscope top  %T  q quits", localtime_r(&now, &parts));
    canvas.on_line(LINE_PLAIN, line);
    canvas.height--;
    if (failure) {
        canvas.on_line(LINE_MARKED, text_printable(line, sizeof(line), failure->text));
        canvas.on_line(LINE_PLAIN, "Trying again.");
    } else {
        table_draw(&canvas, list);
    }
    screen_end();
}

static _Noreturn void show_live(struct job_list *list, int64_t interval_ns)
{
    error_text error;
    int result = 0;

    list->client.timeout_ms = LIVE_TIMEOUT_MS;
    screen_open();
    for (;;) {
        int64_t next_ns = monotonic_ns() + MAX(interval_ns, MIN_INTERVAL_NS);

        do
            draw(list, result ? &error : NULL);
        while (screen_wait(next_ns));
        result = job_list_refresh(list, &error);
    }
}

static int top(struct command_line *line)
{
    struct job_list list = {.client.size = sizeof(list.client)};
    int64_t interval_ns = SECOND_NS;
    const char *terminal = getenv("TERM");
    bool is_dumb = terminal && !strcmp(terminal, "dumb");
    error_text error;

    cli_parse(line, 0, 0, on_option, &interval_ns);
    const char *job = line->values[OPTION_JOB];
    list.only_job = job && *job ? job : NULL;
    list.client.socket = line->values[OPTION_SOCKET];
    cli_check(job_list_refresh(&list, &error), &error);
    if (!line->values[OPTION_ONCE] && isatty(STDOUT_FILENO) && !is_dumb)
        show_live(&list, interval_ns);
    if (list.only_job && !list.jobs.size)
        cli_die("no trainer that you may see matches --job; see `rankscope ps`");
    table_draw(&(struct canvas){SIZE_MAX, SIZE_MAX, print_line}, &list);
    job_list_clear(&list);
    cli_flush_output();
    return 0;
}

const struct command top_command = {
    .name = "top",
    .summary = "Show each rank's step time and ledger, live.\v"
               "> marks the rank that the verdict names, and + others with the same cause. BUSY is "
               "the share of a step not spent waiting for peers. In a step that is overdue, MEAN "
               "is > its age, and the shares are its own.",
    .options = options,
    .run = top,
};
