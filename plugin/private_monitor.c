/* What a program needs to host a monitor in its own process. */
#include "plugin/private_monitor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

void raise_descriptor_limit(void)
{
    struct rlimit limit;

    if (!getrlimit(RLIMIT_NOFILE, &limit)) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

void log_to_terminal(void *unused, enum rankscope_log_level level, const char *line)
{
    static unsigned unwritten; /* lines that failed; guarded by stderr's lock */

    flockfile(stderr);
    /* Start a new line, since the last one may have been written in part. */
    if (unwritten &&
        fprintf(stderr, "\nrankscope: warning: %u log lines could not be written\n", unwritten) > 0)
        unwritten = 0;
    unwritten += fprintf(stderr, "rankscope: %s%s\n",
                         level <= RANKSCOPE_LOG_WARNING ? "warning: " : "", line) < 0;
    funlockfile(stderr);
}

/* Drops the warnings of start-up, which the trace's notes and `doctor` report anyway. */
static void log_once_started(void *context, enum rankscope_log_level level, const char *line)
{
    const struct private_monitor *own = context;

    if (__atomic_load_n(&own->client, __ATOMIC_ACQUIRE))
        log_to_terminal(NULL, level, line);
}

/* A full disk must not keep a job from starting, so this falls back to /tmp and /dev/shm. */
static int make_folder(struct private_monitor *own, error_text *error)
{
    const char *places[] = {getenv("TMPDIR"), "/tmp", "/dev/shm"};
    int result = 0;

    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (!places[i] || *places[i] != '/')
            continue;
        if (strlen(places[i]) >= sizeof(own->folder) - sizeof("/rankscope-XXXXXX"))
            continue;
        snprintf(own->folder, sizeof(own->folder), "%s/rankscope-XXXXXX", places[i]);
        /* Others may enter, since the job may change its user. */
        if (mkdtemp(own->folder) && !chmod(own->folder, 0711))
            return 0;
        result =
            fail_errno(error, "cannot make a folder for the socket in %s (set TMPDIR)", places[i]);
        if (result != -ENOSPC && result != -EDQUOT)
            break;
    }
    return result;
}

int private_monitor_start(struct private_monitor *own, const char *config_path, const char *setting,
                          error_text *error)
{
    char socket_setting[sizeof(own->socket) + sizeof("socket=")];
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .config_path = config_path,
        .settings = (const char *const[]){socket_setting, "log_level=warning", "keep_exited=1m",
                                          "private=on", "triggers=hangs", "incident_quota=0",
                                          setting, NULL},
        .log = log_once_started,
        .log_context = own,
    };
    /* No time-out, since Ctrl-Z stops the client together with the monitor. */
    const struct rankscope_client_options client_options = {
        .size = sizeof(client_options), .socket = own->socket, .timeout_ms = -1};
    struct rankscope_client *client;

    *own = (struct private_monitor){0};
    int result = make_folder(own, error);
    if (result)
        return result;
    snprintf(own->socket, sizeof(own->socket), "%s/monitor.sock", own->folder);
    snprintf(socket_setting, sizeof(socket_setting), "socket=%s", own->socket);
    raise_descriptor_limit();
    result = rankscope_monitor_start(&own->monitor, &options, error);
    if (!result)
        result = rankscope_client_open(&client, &client_options, error);
    if (!result)
        __atomic_store_n(&own->client, client, __ATOMIC_RELEASE);
    return result;
}

void private_monitor_stop(struct private_monitor *own)
{
    rankscope_client_close(own->client);
    rankscope_monitor_stop(own->monitor);
    if (*own->socket)
        rmdir(own->folder);
}
