/*
 * Threads of one host each start a monitor and ask it things, and others stop them. The process is
 * also a trainer under the first. Its arguments are the monitors' "socket=PATH" settings.
 */
#include <err.h>
#include <pthread.h>
#include <rankscope/agent.h>
#include <rankscope/client.h>
#include <rankscope/monitor.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MAX_HOSTS 8
#define CLIENTS 2

struct host {
    const char *setting;
    pthread_t thread;
    struct rankscope_monitor *monitor;
    /* Plain, since the callbacks of one monitor come one at a time. */
    unsigned lines, reports;
    atomic_uint markers;
    bool has_trainer;
};

static void check(int result, const struct rankscope_error *error)
{
    if (result)
        errx(1, "%s", error->text);
}

static void on_log(void *host, enum rankscope_log_level level, const char *line)
{
    ((struct host *)host)->lines++;
}

static void on_metrics(void *host, const struct rankscope_metric *metrics, size_t count)
{
    ((struct host *)host)->reports++;
}

static int on_record(void *host, const struct rankscope_trainer *trainer,
                     const struct rankscope_activity *activity)
{
    ((struct host *)host)->markers += activity->kind == RANKSCOPE_MARKER && !activity->unfinished;
    return 0;
}

static void *trace(void *context)
{
    struct host *host = context;
    const struct rankscope_client_options options = {
        .size = sizeof(options), .socket = strchr(host->setting, '=') + 1, .timeout_ms = 60000};
    const struct rankscope_trace_request request = {.size = sizeof(request),
                                                    .last_ns = UINT64_C(1000000000000)};
    const struct rankscope_page *page;
    struct rankscope_client *client;
    struct rankscope_error error;

    check(rankscope_client_open(&client, &options, &error), &error);
    check(rankscope_trace_start(client, &request, &error), &error);
    do {
        check(rankscope_trace_next(client, &page, &error), &error);
        check(rankscope_page_read(page, on_record, host, &error), &error);
    } while (!page->last);
    rankscope_client_close(client);
    return NULL;
}

static void *start(void *context)
{
    struct host *host = context;
    const struct rankscope_monitor_options options = {
        .size = sizeof(options),
        .settings = (const char *const[]){host->setting, "interval=100ms", "bpf=off", NULL},
        .log = on_log,
        .log_context = host,
        .metrics = on_metrics,
        .metrics_context = host,
    };
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = 60000};
    struct rankscope_error error;
    pthread_t clients[CLIENTS];

    check(rankscope_monitor_start(&host->monitor, &options, &error), &error);
    if (host->has_trainer)
        check(rankscope_register(&identity, &error), &error);
    for (int i = 0; host->has_trainer && i < 100; i++)
        rankscope_step();
    for (int i = 0; i < CLIENTS; i++)
        pthread_create(&clients[i], NULL, trace, host);
    for (int i = 0; i < CLIENTS; i++)
        pthread_join(clients[i], NULL);
    return NULL;
}

static void *stop(void *host)
{
    rankscope_monitor_stop(((struct host *)host)->monitor);
    return NULL;
}

int main(int argc, char **argv)
{
    static struct host hosts[MAX_HOSTS];
    int count = argc <= MAX_HOSTS ? argc - 1 : 0;

    for (int i = 0; i < count; i++) {
        hosts[i].setting = argv[i + 1];
        hosts[i].has_trainer = !i;
        pthread_create(&hosts[i].thread, NULL, start, &hosts[i]);
    }
    for (int i = 0; i < count; i++) {
        pthread_join(hosts[i].thread, NULL);
        pthread_create(&hosts[i].thread, NULL, stop, &hosts[i]);
    }
    for (int i = 0; i < count; i++) {
        pthread_join(hosts[i].thread, NULL);
        printf("[%u, %u, %u]\n", hosts[i].markers / CLIENTS, hosts[i].lines, hosts[i].reports);
    }
    return 0;
}
