/* rankscope top: a live table of each rank's step time and ledger. */
#include "plugin/cli/top/top.h"

#include "plugin/cli/common/cli.h"
#include "proto/util/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIN_INTERVAL_NS (50 * MS_NS)
/* Once there is a picture, it must not stand for long as if it were current. */
#define LIVE_TIMEOUT_MS 3000

static const struct argp_option options[] = {
    {"interval", 256, "TIME", 0, "Between refreshes (1s)", 0},
    {"job", 257, "JOB", 0, "Only this job", 0},
    {"once", 258, NULL, 0, "Print one plain table and exit, as it does without a terminal", 0},
    {"socket", 259, "PATH", 0, "The monitor's socket", 0},
    {0},
};

struct top {
    struct watch watch;
    int64_t interval_ns;
    bool once;
};

static void take(void *context, int key, char *value)
{
    struct top *top = context;

    if (key == 256)
        top->interval_ns = cli_duration("--interval", value);
    else if (key == 257)
        top->watch.only_job = *value ? value : NULL;
    else if (key == 258)
        top->once = true;
    else
        top->watch.client.socket = value;
}

static void print_line(enum line_style style, const char *line)
{
    puts(line);
}

static void draw(struct top *top, const error_text *failure)
{
    struct sheet sheet = screen_begin();
    char line[4 * sizeof(failure->text)];
    time_t now = time(NULL);
    struct tm parts;

    strftime(line, sizeof(line), "rankscope top  %T  q quits", localtime_r(&now, &parts));
    sheet.on_line(LINE_PLAIN, line);
    sheet.height--;
    if (failure) {
        sheet.on_line(LINE_MARKED, text_printable(line, sizeof(line), failure->text));
        sheet.on_line(LINE_PLAIN, "Trying again.");
    } else {
        table_draw(&sheet, &top->watch);
    }
    screen_end();
}

static _Noreturn void show_live(struct top *top)
{
    error_text error;
    int result = 0;

    top->watch.client.timeout_ms = LIVE_TIMEOUT_MS;
    screen_open();
    for (;;) {
        int64_t next_ns = monotonic_ns() + MAX(top->interval_ns, MIN_INTERVAL_NS);

        do
            draw(top, result ? &error : NULL);
        while (screen_wait(next_ns));
        result = watch_refresh(&top->watch, &error);
    }
}

static int top(const struct command *command, int argc, char **argv)
{
    struct top top = {.watch.client.size = sizeof(top.watch.client), .interval_ns = SECOND_NS};
    const char *terminal = getenv("TERM");
    error_text error;

    cli_expect_operands(command, cli_parse(command, argc, argv, take, &top), 0, 0);
    if (watch_refresh(&top.watch, &error))
        cli_die("%s", error.text);
    if (!top.once && isatty(STDOUT_FILENO) && !(terminal && !strcmp(terminal, "dumb")))
        show_live(&top);
    if (top.watch.only_job && !top.watch.jobs.size)
        cli_die("no trainer that you may see matches --job; see `rankscope ps`");
    table_draw(&(struct sheet){SIZE_MAX, SIZE_MAX, print_line}, &top.watch);
    watch_clear(&top.watch);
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
