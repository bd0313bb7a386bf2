/* rankscope ps: lists the registered trainers. */
#include "plugin/cli/common/client_options.h"
#include "proto/util/json.h"
#include "proto/util/text.h"

#include <inttypes.h>

#define OPTION_JSON FIRST_OWN_OPTION

static const struct argp_option options[] = {
    {"json", OPTION_JSON, NULL, 0, "An array of objects, for scripts", 0},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 0},
    HOSTS_OPTIONS,
    TIMEOUT_ALIAS_OPTION,
    {0},
};

static void print_json(void *context, const struct rankscope_trainer_status *trainer)
{
    size_t *count = context;

    json_raw(stdout, (*count)++ ? ",\n {\"job\":" : "[{\"job\":");
    json_string(stdout, trainer->job);
    printf(",\"rank\":%u,\"attempt\":%u,\"pid\":%u,\"state\":\"%s\",\"step\":%" PRIu64
           ",\"lost\":%" PRIu64 ",\"records\":%" PRIu64 ",\"uid\":%u,\"waitingNs\":%" PRIu64,
           trainer->rank, trainer->attempt, trainer->pid, trainer->state, trainer->step,
           trainer->lost, trainer->records, trainer->uid, trainer->waiting_ns);
    printf(trainer->ring < 0 ? ",\"ring\":null" : ",\"ring\":%d", trainer->ring);
    if (trainer->host)
        json_text_member(stdout, "host", trainer->host);
    json_text_member(stdout, "detail", trainer->detail);
    json_raw(stdout, "}");
}

static void print_row(void *context, const struct rankscope_trainer_status *trainer)
{
    size_t *count = context;
    char job[1024], detail[2048];

    if (!*count && trainer->host)
        printf("%-16s ", "HOST");
    if (!(*count)++)
        printf("%-16s %5s %7s %8s %-8s %9s %6s  %s\n", "JOB", "RANK", "ATTEMPT", "PID", "STATE",
               "STEP", "LOST", "DETAIL");
    if (trainer->host)
        printf("%-16s ", text_printable(job, sizeof(job), trainer->host));
    printf("%-16s %5u %7u %8u %-8s %9" PRIu64 " %6" PRIu64,
           text_printable(job, sizeof(job), trainer->job), trainer->rank, trainer->attempt,
           trainer->pid, trainer->state, trainer->step, trainer->lost);
    if (*trainer->detail)
        printf("  %s", text_printable(detail, sizeof(detail), trainer->detail));
    if (trainer->waiting_ns)
        printf("%s for %s", *trainer->detail ? "" : " ",
               text_of_duration((int64_t)trainer->waiting_ns).text);
    putchar('\n');
}

static int ps(struct command_line *line)
{
    struct rankscope_client_options target = {.size = sizeof(target)};
    struct rankscope_client *client;
    error_text error;
    size_t count = 0;

    cli_parse(line, 0, 0, client_options_parse, &target);
    client_options_finish(&target, line);
    bool json = line->values[OPTION_JSON];
    cli_check(rankscope_client_open(&client, &target, &error), &error);
    cli_check(rankscope_client_list(client, json ? print_json : print_row, &count, &error), &error);
    cli_check(rankscope_client_troubles(client, cli_note, NULL, &error), &error);
    rankscope_client_close(client);
    if (json)
        puts(count ? "]" : "[]");
    else if (!count)
        puts("No trainer that you may see is registered.");
    cli_flush_output();
    return 0;
}

const struct command ps_command = {
    .name = "ps",
    .summary = "List the registered trainers.",
    .options = options,
    .run = ps,
};
