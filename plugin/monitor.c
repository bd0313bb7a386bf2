/* Wires the monitor together, and runs it on one thread. */
#include "ipc/transport/socket_claim.h"
#include "plugin/core/folder.h"
#include "plugin/frontends/dynolog/dynolog.h"
#include "plugin/frontends/nng.h"
#include "plugin/frontends/prometheus.h"
#include "plugin/watch/clickhouse_sink.h"
#include "plugin/watch/incidents.h"
#include "plugin/watch/metrics.h"
#include "plugin/watch/triggers.h"
#include "proto/util/signals.h"
#include "proto/util/text.h"

#include <malloc.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <unistd.h>

struct rankscope_monitor {
    struct config config;
    struct log log;
    struct registry registry;
    struct collector *collector;
    struct service service;
    struct triggers *triggers;
    struct step_table *step_table;
    struct clickhouse_sink *sink;
    struct step_table_reader for_host;
    struct rankscope_monitor_options options;
    struct nng_frontend *frontend;
    struct dynolog *dynolog;
    struct prometheus *prometheus;
    struct event_base *events;
    struct event *on_stop;
    int lock_fd, stop_fd;
    pthread_t thread;
    bool is_running, has_default_spool;
};

/* In a host with another allocator, two threads' first trims would both set glibc's up, and abort.
 */
__attribute__((constructor)) static void on_load(void)
{
    malloc_trim(0);
}

static void on_stop(evutil_socket_t fd, short what, void *events)
{
    event_base_loopbreak(events);
}

static void report_to_host(void *context)
{
    struct rankscope_monitor *monitor = context;

    if (!metrics_report(monitor->step_table, monitor->options.metrics,
                        monitor->options.metrics_context))
        log_warning(&monitor->log, "no metrics this time: out of memory");
}

/* Takes the rows that version 0.1.0 left in its default spool, so that they are still sent. */
static void empty_old_spool(const struct config *config, int spool, struct log *log)
{
    char path[sizeof(config->socket) + sizeof(".spool")] = STATE_FOLDER "/spool";
    error_text error;
    int old, moved;

    if (strcmp(config->socket, RANKSCOPE_DEFAULT_SOCKET) != 0)
        snprintf(path, sizeof(path), "%s.spool", config->socket);
    if (!strcmp(path, config->clickhouse_spool))
        return;
    old = folder_open_existing(path, &error);
    if (old == -ENOENT)
        return;
    if (old < 0)
        moved = old;
    else if (flock(old, LOCK_EX | LOCK_NB))
        moved = fail_errno(&error, "another monitor may be using it");
    else
        moved = folder_move_files(old, spool, "*.rows", &error);
    if (moved < 0)
        log_warning(log, "rows in %s are not sent until a later start can move them: %s", path,
                    error.text);
    else
        rmdir(path);
    if (old >= 0)
        close(old);
}

static int make_default_spool(struct rankscope_monitor *monitor, error_text *error)
{
    const struct config *config = &monitor->config;
    error_text cause;
    int result = folder_make_state(config, &cause);
    int spool = result ? result : folder_open_own(config->clickhouse_spool, 0700, &cause);

    if (spool < 0)
        return fail(error, spool, "%s; set clickhouse_spool to a folder for this monitor alone",
                    cause.text);
    monitor->has_default_spool = true;
    empty_old_spool(config, spool, &monitor->log);
    close(spool);
    return 0;
}

/* A job's own monitor has a new socket each time, so no later one would use its spool. */
static void remove_private_spool(struct rankscope_monitor *monitor)
{
    const struct config *config = &monitor->config;

    if (!monitor->has_default_spool || !config->is_private)
        return;
    if (rmdir(config->clickhouse_spool) && errno == ENOTEMPTY)
        log_warning(&monitor->log,
                    "rows for ClickHouse stay in %s; to send them, give that to a monitor as "
                    "clickhouse_spool",
                    config->clickhouse_spool);
    folder_remove_state(config);
}

static int open_step_table(struct rankscope_monitor *monitor, error_text *error)
{
    bool are_wanted =
        monitor->options.metrics || monitor->config.metrics || *monitor->config.clickhouse;
    int result = are_wanted ? step_table_new(&monitor->step_table, &monitor->service, error) : 0;

    if (!result && *monitor->config.clickhouse && monitor->config.spool_is_default)
        result = make_default_spool(monitor, error);
    if (!result && *monitor->config.clickhouse)
        result = clickhouse_sink_new(&monitor->sink, &monitor->service, monitor->step_table, error);
    monitor->for_host = (struct step_table_reader){.on_round = report_to_host, .context = monitor};
    if (!result && monitor->options.metrics)
        step_table_add_reader(monitor->step_table, &monitor->for_host);
    if (!result && monitor->config.metrics)
        result = prometheus_new(&monitor->prometheus, monitor->step_table, error);
    return result;
}

static void *run(void *context)
{
    struct rankscope_monitor *monitor = context;

    pthread_setname_np(pthread_self(), "rankscope-mon");
    event_base_dispatch(monitor->events);
    step_table_close(monitor->step_table);
    return NULL;
}

static int open_loop(struct rankscope_monitor *monitor, error_text *error)
{
    struct event_config *config = event_config_new();

    if (config) {
        event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV |
                                          EVENT_BASE_FLAG_NO_CACHE_TIME);
        monitor->events = event_base_new_with_config(config);
        event_config_free(config);
    }
    monitor->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (monitor->events && monitor->stop_fd >= 0)
        monitor->on_stop =
            event_new(monitor->events, monitor->stop_fd, EV_READ, on_stop, monitor->events);
    if (!monitor->on_stop || event_add(monitor->on_stop, NULL))
        return fail_errno(error, "cannot make the event loop");
    return 0;
}

/* Peers are known by pid, and looked up in /proc, so the two must count alike. */
static int check_proc(error_text *error)
{
    char link[32] = "";
    uint64_t pid;

    if (readlink("/proc/self", link, sizeof(link) - 1) > 0 &&
        text_to_number(link, INT32_MAX, &pid) && (pid_t)pid == getpid())
        return 0;
    return fail(error, -ENOTSUP, "/proc is not that of the monitor's PID namespace; mount it");
}

static int start(struct rankscope_monitor *monitor, const struct rankscope_monitor_options *options,
                 error_text *error)
{
    int result = config_load(&monitor->config, options->config_path, options->settings, error);
    bool follows_another;
    sigset_t signals;

    if (!result)
        result = check_proc(error);
    if (result)
        return result;
    monitor->log = (struct log){
        .write = options->log, .context = options->log_context, .level = monitor->config.log_level};
    /* A monitor that is killed leaves its socket behind. */
    follows_another = !access(monitor->config.socket, F_OK);
    monitor->lock_fd = socket_claim(monitor->config.socket, error);
    if (monitor->lock_fd < 0)
        return monitor->lock_fd;
    incidents_prepare(&monitor->config, &monitor->log);
    registry_init(&monitor->registry, &monitor->config, &monitor->log);

    result = open_loop(monitor, error);
    if (!result)
        result = collector_new(&monitor->collector, &monitor->registry, monitor->events,
                               follows_another, error);
    if (result)
        return result;
    service_init(&monitor->service, &monitor->registry, monitor->collector, monitor->events);
    result = triggers_new(&monitor->triggers, &monitor->service, error);
    if (!result)
        result = dynolog_new(&monitor->dynolog, &monitor->service, error);
    if (!result)
        result = open_step_table(monitor, error);
    if (!result)
        result = nng_frontend_new(&monitor->frontend, &monitor->service, monitor->dynolog,
                                  monitor->config.socket, error);
    if (result)
        return result;
    malloc_trim(0); /* reading the kernel's BTF took some megabytes */
    service_start(&monitor->service);
    log_info(&monitor->log, "listening on %s", monitor->config.socket);
    signals_block(&signals);
    result = pthread_create(&monitor->thread, NULL, run, monitor);
    signals_restore(&signals);
    monitor->is_running = !result;
    return result ? fail(error, -result, "cannot start the monitor's thread: %s", strerror(result))
                  : 0;
}

int rankscope_monitor_start(struct rankscope_monitor **out,
                            const struct rankscope_monitor_options *options,
                            struct rankscope_error *error)
{
    struct rankscope_monitor_options given;
    struct rankscope_monitor *monitor;
    int result;

    if (!options_copy(&given, sizeof(given), options))
        return fail(error, -EINVAL, "rankscope_monitor_options.size is not set");
    monitor = calloc(1, sizeof(*monitor));
    if (!monitor)
        return fail_memory(error);
    monitor->lock_fd = monitor->stop_fd = -1;
    monitor->options = given;
    result = start(monitor, &given, error);
    if (result)
        rankscope_monitor_stop(monitor);
    else
        *out = monitor;
    return result;
}

/* The next monitor will not hear of them. A private one has given its records to its trace. */
static void log_dropped_trainers(struct rankscope_monitor *monitor)
{
    const struct trainer *trainer;
    unsigned exited = 0;

    DL_FOREACH(monitor->registry.trainers, trainer)
        exited += trainer->exited_ns != 0;
    if (exited && !monitor->config.is_private)
        log_info(&monitor->log, "stopping, which drops the records of %u exited trainer(s)",
                 exited);
}

void rankscope_monitor_stop(struct rankscope_monitor *monitor)
{
    if (!monitor)
        return;
    if (monitor->is_running) {
        eventfd_write(monitor->stop_fd, 1);
        pthread_join(monitor->thread, NULL);
        log_dropped_trainers(monitor);
    }
    dynolog_free(monitor->dynolog);
    nng_frontend_free(monitor->frontend);
    triggers_free(monitor->triggers);
    prometheus_free(monitor->prometheus);
    clickhouse_sink_free(monitor->sink);
    remove_private_spool(monitor);
    step_table_free(monitor->step_table);
    collector_free(monitor->collector);
    registry_free(&monitor->registry);
    if (monitor->on_stop)
        event_free(monitor->on_stop);
    if (monitor->events)
        event_base_free(monitor->events);
    if (monitor->stop_fd >= 0)
        close(monitor->stop_fd);
    if (monitor->lock_fd >= 0)
        socket_release(monitor->config.socket, monitor->lock_fd);
    free(monitor);
}
