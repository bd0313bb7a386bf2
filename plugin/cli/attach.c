/* rankscope attach: follows a running process that has no agent. */
#include "ipc/identity.h"
#include "plugin/cli/common/cli.h"
#include "proto/util/buffer.h"
#include "proto/util/text.h"

#include <rankscope/client.h>

enum {
    OPTION_RANK = FIRST_OWN_OPTION,
    OPTION_DETACH,
};

static const struct argp_option options[] = {
    {"rank", OPTION_RANK, "N", 0, "Default: what the process's environment says, or 0", 0},
    {"job", OPTION_JOB, "JOB", 0, "Default: what the process's environment says", 0},
    {"detach", OPTION_DETACH, NULL, 0, "Stop following it", 0},
    {"socket", OPTION_SOCKET, "PATH", 0, "The monitor's socket", 0},
    {0},
};

static void on_option(void *context, int key, char *value)
{
    struct rankscope_identity *given = context;
    uint64_t rank;

    if (key == OPTION_RANK) {
        if (!text_to_number(value, INT32_MAX, &rank))
            cli_die("--rank takes a whole number, not \"%s\"", value);
        given->rank = (uint32_t)rank;
        given->given |= RANKSCOPE_GIVEN_RANK;
    } else if (key == OPTION_JOB) {
        given->job = value;
    }
}

/* Takes the identity from the process's environment, if that is readable, as an agent would. */
static void resolve_identity(pid_t pid, const struct rankscope_identity *given,
                             struct identity *identity)
{
    char path[32], *text = NULL;
    struct buffer variables = {0};
    size_t size = 0;

    snprintf(path, sizeof(path), "/proc/%d/environ", pid);
    FILE *file = fopen(path, "re");
    for (ssize_t length; file && (length = getdelim(&text, &size, '\0', file)) > 0;)
        buffer_append(&variables, text, (size_t)length + !!text[length - 1]);
    identity_resolve_of(identity, given, pid, variables.data ? variables.data : "", variables.size);
    buffer_free(&variables);
    free(text);
    if (file)
        fclose(file);
}

static int attach(struct command_line *line)
{
    struct rankscope_identity given = {0};
    char **operands = cli_parse(line, 1, 1, on_option, &given);
    const struct rankscope_client_options target = {sizeof(target),
                                                    .socket = line->values[OPTION_SOCKET]};
    struct rankscope_client *client;
    struct identity identity;
    error_text error;
    uint64_t pid;

    if (!text_to_number(operands[0], INT32_MAX, &pid) || !pid)
        cli_die("attach: \"%s\" is not a process id", operands[0]);
    resolve_identity((pid_t)pid, &given, &identity);
    const struct rankscope_attachment attachment = {.size = sizeof(attachment),
                                                    .pid = (uint32_t)pid,
                                                    .job = identity.job,
                                                    .rank = identity.rank,
                                                    .attempt = identity.attempt,
                                                    .detach = line->values[OPTION_DETACH]};
    cli_check(rankscope_client_open(&client, &target, &error), &error);
    cli_check(rankscope_client_attach(client, &attachment, &error), &error);
    rankscope_client_close(client);
    if (attachment.detach)
        cli_message("no longer following process %s", operands[0]);
    else
        cli_message("following process %s as rank %u of job %s", operands[0], identity.rank,
                    identity.job);
    return 0;
}

const struct command attach_command = {
    .name = "attach",
    .arguments = "PID",
    .summary = "Follow a running process that has no agent, with its threads and children.\v"
               "It gives kernel events, but no steps or markers.",
    .options = options,
    .run = attach,
};
