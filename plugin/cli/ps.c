/* rankscope ps: lists the registered trainers. */
#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/client_options.h"
#include "proto/util/json.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <rankscope/client.h>

#define OPTION_JSON FIRST_OWN_OPTION

static const struct argp_option options[] = {
    {"json", OPTION_JSON, NULL, 0, "An array of objects, for scripts", 0},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 0},
    HOSTS_OPTIONS,
    TIMEOUT_ALIAS_OPTION,
    {0},
};

struct listing {
    struct rankscope_client_options client;
    bool as_json;
    size_t count;
};

static void on_option(void *context, int key, char *value)
{
    struct listing *listing = context;

    if (key == OPTION_JSON)
        listing->as_json = true;
    else
        client_options_parse(&listing->client, key, value);
}

static void print_json(void *context, const struct rankscope_trainer_status *trainer)
{
    struct listing *listing = context;

    json_raw(stdout, listing->count++ ? ",\n {\"job\":" : "[{\"job\":");
    json_string(stdout, trainer->job);
    printf(",\"rank\":%u,\"attempt\":%u,\"pid\":%u,\"state\":\"%s\",\"step\":%" PRIu64
           ",\"lost\":%" PRIu64 ",\"records\":%" PRIu64 ",\"uid\":%u,\"waitingNs\":%" PRIu64,
           trainer->rank, trainer->attempt, trainer->pid, trainer->state, trainer->step,
           trainer->lost, trainer->records, trainer->uid, trainer->waiting_ns);
    printf(trainer->ring < 0 ? ",\"ring\":null" : ",\"ring\":%d", trainer->ring);
    if (trainer->host) {
        json_key(stdout, "host");
        json_string(stdout, trainer->host);
    }
    json_key(stdout, "detail");
    json_string(stdout, trainer->detail);
    json_raw(stdout, "}");
}

static void print_row(void *context, const struct rankscope_trainer_status *trainer)
{
    struct listing *listing = context;
    char job[1024], detail[2048];

    if (!listing->count && trainer->host)
        printf("%-16s ", "HOST");
    if (!listing->count++)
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

static int ps(const struct command *command, int argc, char **argv)
{
    struct listing listing = {.client.size = sizeof(listing.client)};
    struct rankscope_client *client;
    error_text error;

    cli_expect_operands(command, cli_parse(command, argc, argv, on_option, &listing), 0, 0);
    client_options_finish(&listing.client);
    cli_check(rankscope_client_open(&client, &listing.client, &error), &error);
    cli_check(
        rankscope_client_list(client, listing.as_json ? print_json : print_row, &listing, &error),
        &error);
    cli_check(rankscope_client_troubles(client, cli_note, NULL, &error), &error);
    rankscope_client_close(client);
    if (listing.as_json)
        puts(listing.count ? "]" : "[]");
    else if (!listing.count)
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
