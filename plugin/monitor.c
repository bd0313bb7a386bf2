/* Wires the monitor together, and runs it on one thread. */
#include "ipc/transport/socket_claim.h"
#include "plugin/clickhouse/default_spool.h"
#include "plugin/frontends/dynolog/dynolog.h"
#include "plugin/frontends/nng.h"
#include "plugin/frontends/prometheus.h"
#include "plugin/watch/clickhouse_sink.h"
#include "plugin/watch/incidents.h"
#include "plugin/watch/metrics.h"
#include "plugin/watch/triggers.h"
#include "proto/util/signals.h"

#include <malloc.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct rankscope_monitor {
    struct config config;
    struct log log;
    struct registry registry;
    struct collector *collector;
    struct service service;
    struct step_table *step_table;
    struct triggers *triggers;
    struct publisher *publisher;
    struct clickhouse_sink *sink;
    struct publisher_reader for_host;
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

/* If malloc is replaced, the first malloc_trim() sets up glibc's own. Two threads that did that at
 * once could abort, so do it at load time. */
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

    if (!metrics_report(monitor->publisher, monitor->options.metrics,
                        monitor->options.metrics_context))
        log_warning(&monitor->log, "no metrics this time: out of memory");
}

/* The publisher runs only if it has a reader: ClickHouse, the host process or Prometheus. */
static int open_publisher(struct rankscope_monitor *monitor, error_text *error)
{
    const struct config *config = &monitor->config;

    if (!*config->clickhouse && !monitor->options.metrics && !config->metrics)
        return 0;
    int result = publisher_new(&monitor->publisher, &monitor->service, monitor->step_table, error);
    if (!result && *config->clickhouse && config->spool_is_default) {
        result = default_spool_make(config, &monitor->log, error);
        monitor->has_default_spool = !result;
    }
    if (!result && *config->clickhouse)
        result = clickhouse_sink_new(&monitor->sink, &monitor->service, monitor->publisher, error);
    if (result)
        return result;
    monitor->for_host = (struct publisher_reader){.on_round = report_to_host, .context = monitor};
    if (monitor->options.metrics)
        publisher_add_reader(monitor->publisher, &monitor->for_host);
    return config->metrics ? prometheus_new(&monitor->prometheus, monitor->publisher, error) : 0;
}

static void *run(void *context)
{
    struct rankscope_monitor *monitor = context;

    pthread_setname_np(pthread_self(), "rankscope-mon");
    event_base_dispatch(monitor->events);
    publisher_close(monitor->publisher);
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

static int start(struct rankscope_monitor *monitor, const struct rankscope_monitor_options *given,
                 error_text *error)
{
    struct rankscope_monitor_options *options = &monitor->options;

    if (!options_copy(options, sizeof(*options), given))
        return fail(error, -EINVAL, "rankscope_monitor_options.size is not set");
    int result = config_load(&monitor->config, options->config_path, options->settings, error);
    if (!result)
        result = service_check_proc(error);
    if (result)
        return result;
    monitor->log = (struct log){
        .write = options->log, .context = options->log_context, .level = monitor->config.log_level};
    /* A monitor that is killed leaves its socket behind. */
    bool follows_another = !access(monitor->config.socket, F_OK);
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
    result = step_table_new(&monitor->step_table, &monitor->service, error);
    if (!result)
        result = triggers_new(&monitor->triggers, &monitor->service, monitor->step_table, error);
    if (!result)
        result = dynolog_new(&monitor->dynolog, &monitor->service, error);
    if (!result)
        result = open_publisher(monitor, error);
    if (!result)
        result = nng_frontend_new(&monitor->frontend, &monitor->service, monitor->dynolog,
                                  monitor->config.socket, error);
    if (result)
        return result;
    malloc_trim(0); /* reading Linux's BTF took some megabytes */
    service_start(&monitor->service);
    log_info(&monitor->log, "listening on %s", monitor->config.socket);
    result = thread_start(&monitor->thread, run, monitor);
    if (result)
        return fail(error, result, "cannot start the monitor's thread: %s", strerror(-result));
    monitor->is_running = true;
    return 0;
}

int rankscope_monitor_start(struct rankscope_monitor **out,
                            const struct rankscope_monitor_options *options,
                            struct rankscope_error *error)
{
    struct rankscope_monitor *monitor = calloc(1, sizeof(*monitor));

    if (!monitor)
        return fail_memory(error);
    monitor->lock_fd = monitor->stop_fd = -1;
    int result = start(monitor, options, error);
    if (result)
        rankscope_monitor_stop(monitor);
    else
        *out = monitor;
    return result;
}

void rankscope_monitor_stop(struct rankscope_monitor *monitor)
{
    if (!monitor)
        return;
    if (monitor->is_running) {
        eventfd_write(monitor->stop_fd, 1);
        pthread_join(monitor->thread, NULL);
        service_stop(&monitor->service);
    }
    dynolog_free(monitor->dynolog);
    nng_frontend_free(monitor->frontend);
    triggers_free(monitor->triggers);
    prometheus_free(monitor->prometheus);
    clickhouse_sink_free(monitor->sink);
    if (monitor->has_default_spool)
        default_spool_remove(&monitor->config, &monitor->log);
    publisher_free(monitor->publisher);
    step_table_free(monitor->step_table);
    collector_free(monitor->collector);
    registry_free(&monitor->registry);
    event_destroy(monitor->on_stop);
    if (monitor->events)
        event_base_free(monitor->events);
    close_if_open(monitor->stop_fd);
    if (monitor->lock_fd >= 0)
        socket_release(monitor->config.socket, monitor->lock_fd);
    free(monitor);
}
