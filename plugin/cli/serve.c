/* rankscope serve: the monitor's thinnest host. */
#include "plugin/cli/common/cli.h"
#include "plugin/private_monitor.h"
#include "proto/util/buffer.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* Every option but --config is a key of the file, spelled with dashes. */
static const struct argp_option options[] = {
    {"config", 'c', "FILE", 0, "A JSON file of these settings; flags override it", 0},
    {"socket", 256, "PATH", 0, "Default: $RANKSCOPE_SOCKET, or " RANKSCOPE_DEFAULT_SOCKET, 0},
    {"group", 257, "GROUP", 0, "Its members may see every user's trainers", 0},
    {"store-size", 258, "SIZE", 0, "Of the flight recorder (48MiB)", 0},
    {"ring-size", 259, "SIZE", 0, "Of each of the 16 kernel rings (2MiB)", 0},
    {"max-trainers", 260, "N", 0, "Running at once (1024)", 0},
    {"sum-below", 261, "TIME", 0, "Shorter kernel spans become Sum records (100us)", 0},
    {"keep-exited", 262, "TIME", 0, "How long an exited trainer's records stay (1h)", 0},
    {"scheduler", 263, "on|off", 0, "Record off-CPU spans and interrupts when no trace asks (on)",
     0},
    {"memory", 264, "on|off", 0,
     "Record faults, swap, reclaim and compaction when no trace asks (on)", 0},
    {"private", 265, "on|off", 0, "Other users may register only the monitor's descendants (off)",
     0},
    {"bpf", 266, "MODE", 0, "auto, required or off (auto)", 0},
    {"device", 267, "SOURCE", 0,
     "Keep a live Ascend source on when no trace asks: off, auto, driver or mspti (off)", 0},
    {"triggers", 268, "WHICH", 0,
     "Log a verdict by itself on all faults, only on hangs, or off (all)", 0},
    {"incident-dir", 269, "PATH", 0,
     "Where the triggers save traces (/var/lib/rankscope/incidents for the usual socket)", 0},
    {"incident-quota", 270, "SIZE", 0, "For the triggers' traces together; 0 saves none (256MiB)",
     0},
    {"incident-interval", 271, "TIME", 0, "The least time between two saved traces of a job (5m)",
     0},
    {"dynolog", 272, "PORT", OPTION_ARG_OPTIONAL,
     "Take dynolog's place for dyno and PyTorch, on port 1778 or as --dynolog=PORT (off)", 0},
    {"dynolog-address", 273, "ADDRESS", 0, "Where dyno is answered; :: is everywhere (loopback)",
     0},
    {"dynolog-sockets", 274, "PATH", 0,
     "The trainers' KINETO_IPC_SOCKET_DIR (the monitor's own, else the abstract name)", 0},
    {"dynolog-dir", 275, "PATH", 0, "Files that dyno's requests name must be under it (/tmp)", 0},
    {"dynolog-user", 276, "USER", 0, "Runs a real dynolog, which may then speak for every trainer",
     0},
    {"metrics", 277, "ADDRESS:PORT", 0,
     "Serve metrics for Prometheus; :PORT is every address (off)", 0},
    {"metrics-token-file", 292, "FILE", 0,
     "Has the bearer token that a scrape must send; needed off loopback (none)", 0},
    {"metrics-public", 293, "on|off", 0,
     "With no token, show every user's jobs to whoever reaches the metrics (off)", 0},
    {"interval", 278, "TIME", 0, "How often metrics are brought up to date (5s)", 0},
    {"listen", 279, "ADDRESS", 0,
     "Answer --hosts there, over TLS, such as 0.0.0.0 or [::]:9743 (off)", 0},
    {"tls-cert", 280, "FILE", 0, "This node's certificate (/etc/rankscope/tls/node.crt)", 0},
    {"tls-key", 281, "FILE", 0, "This node's key (/etc/rankscope/tls/node.key)", 0},
    {"tls-ca", 282, "FILE", 0,
     "Its clients may see every user's trainers (/etc/rankscope/tls/ca.crt)", 0},
    {"tls-crl", 283, "FILE", 0, "The CA's list of revoked certificates", 0},
    {"clickhouse", 284, "URL", 0, "Send each rank's steps, and findings, to this server (off)", 0},
    {"clickhouse-database", 285, "NAME", 0, "Where schema.sql's tables are (rankscope)", 0},
    {"clickhouse-credentials", 286, "FILE", 0, "Has one line, USER:PASSWORD (none)", 0},
    {"clickhouse-ca", 287, "FILE", 0, "Who signed the server's certificate (the system's CAs)", 0},
    {"clickhouse-flush", 288, "TIME", 0, "The average time between inserts (10s)", 0},
    {"clickhouse-spool", 289, "PATH", 0,
     "Where rows wait (/var/lib/rankscope/spool for the usual socket)", 0},
    {"clickhouse-spool-size", 290, "SIZE", 0, "Past it, the oldest rows are dropped (256MiB)", 0},
    {"log-level", 291, "LEVEL", 0, "error, warning, info or debug (info)", 0},
    {0},
};

struct arguments {
    const char *config_path;
    char *settings[COUNT_OF(options)]; /* by option, with gaps */
};

static void take(void *context, int key, char *value)
{
    struct arguments *arguments = context;
    size_t index = 0;
    char **setting;

    if (key == 'c') {
        arguments->config_path = value;
        return;
    }
    while (options[index].key != key)
        index++;
    setting = &arguments->settings[index];
    free(*setting);
    if (asprintf(setting, "%s=%s", options[index].name, value ? value : "on") < 0)
        cli_die("out of memory");
    for (char *at = *setting; *at != '='; at++)
        if (*at == '-')
            *at = '_';
}

static int serve(const struct command *command, int argc, char **argv)
{
    const char *settings[COUNT_OF(options)] = {0};
    struct rankscope_monitor_options monitor_options = {
        .size = sizeof(monitor_options), .settings = settings, .log = log_to_terminal};
    struct arguments arguments = {0};
    struct rankscope_monitor *monitor;
    error_text error;
    sigset_t ending;
    int number;

    cli_expect_operands(command, cli_parse(command, argc, argv, take, &arguments), 0, 0);
    for (size_t i = 0, count = 0; i < COUNT_OF(options); i++)
        if (arguments.settings[i])
            settings[count++] = arguments.settings[i];
    monitor_options.config_path = arguments.config_path;

    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    sigprocmask(SIG_BLOCK, &ending, NULL);
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    mallopt(M_ARENA_MAX, 1); /* malloc_trim() cannot shrink the threads' own heaps */
    if (rankscope_monitor_start(&monitor, &monitor_options, &error))
        cli_die("%s", error.text);
    for (size_t i = 0; i < COUNT_OF(options); i++)
        free(arguments.settings[i]);
    sigwait(&ending, &number);
    rankscope_monitor_stop(monitor);
    return 0;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "Run the monitor in the foreground.",
    .options = options,
    .run = serve,
};
