/* Connects the publisher to the ClickHouse writer, and logs and publishes the writer's status. */
#include "plugin/watch/clickhouse_sink.h"

#include "plugin/clickhouse/writer.h"
#include "plugin/core/events.h"

#include <inttypes.h>
#include <sys/eventfd.h>

#define LOSS_LOG_INTERVAL_NS (60 * SECOND_NS)

struct clickhouse_sink {
    struct service *service;
    struct service_feature feature;
    struct sink_counts counts;
    struct publisher *publisher;
    struct publisher_reader reader;
    struct clickhouse_writer *writer;
    int saved_fd;
    struct event *on_saved;
    bool is_running;

    uint64_t logged_dropped, logged_refused;
    int64_t next_loss_log_ns;
    int logged_result;
    bool has_logged_disk;
};

static void on_rows(void *context, const struct job_rows *job_rows)
{
    struct clickhouse_sink *sink = context;

    BUFFER_EACH(struct rank_steps *const, rank, &job_rows->verdict.rank_list)
        clickhouse_writer_add_steps(sink->writer, *rank, (*rank)->first_new,
                                    (*rank)->in_table_count, (*rank)->has_new_standstill);
    BUFFER_EACH(const struct finding, finding, &job_rows->verdict.findings)
        clickhouse_writer_add_finding(sink->writer, *finding);
}

static void on_lost_steps(void *context, uint64_t count)
{
    struct clickhouse_sink *sink = context;

    clickhouse_writer_count_lost_steps(sink->writer, count);
}

static void check_saved(struct clickhouse_sink *sink)
{
    if (!clickhouse_writer_status(sink->writer).counts.unsaved_steps)
        publisher_note_saved(sink->publisher);
}

static void on_saved(evutil_socket_t fd, short what, void *context)
{
    eventfd_read(fd, &(eventfd_t){0});
    check_saved(context);
}

static void log_changes(struct clickhouse_sink *sink, const struct clickhouse_status *latest)
{
    struct log *log = sink->service->registry->log;
    const struct spool_counts *counts = &latest->counts;
    bool has_drops = counts->dropped > sink->logged_dropped;
    bool has_refusals = counts->refused > sink->logged_refused;

    if (latest->result && latest->result != sink->logged_result)
        log_warning(log, "rows wait in the spool: %s", latest->error.text);
    else if (!latest->result && sink->logged_result)
        log_info(log, "ClickHouse takes rows again");
    if (*counts->disk_error.text && !sink->has_logged_disk)
        log_warning(log, "rows for ClickHouse wait in memory: %s", counts->disk_error.text);
    sink->logged_result = latest->result;
    sink->has_logged_disk = *counts->disk_error.text;

    sink->logged_refused = MIN(sink->logged_refused, counts->refused);
    if (!(has_drops || has_refusals) || monotonic_ns() < sink->next_loss_log_ns)
        return;
    if (has_drops)
        log_warning(log, "dropped %" PRIu64 " rows for ClickHouse: %s",
                    counts->dropped - sink->logged_dropped, counts->drop_reason.text);
    if (has_refusals)
        log_warning(log, "%" PRIu64 " refused rows are set aside in the spool: %s", counts->refused,
                    latest->refusal.text);
    sink->logged_dropped = counts->dropped;
    sink->logged_refused = counts->refused;
    sink->next_loss_log_ns = monotonic_ns() + LOSS_LOG_INTERVAL_NS;
}

static void report(struct clickhouse_sink *sink, struct clickhouse_status latest)
{
    const struct spool_counts *counts = &latest.counts;
    const char *worst = counts->refused ? latest.refusal.text : counts->disk_error.text;

    if (latest.result)
        worst = latest.error.text;
    log_changes(sink, &latest);
    sink->counts =
        (struct sink_counts){counts->sent, counts->spooled, counts->refused, counts->dropped};
    sink->feature = (struct service_feature){.name = "ClickHouse", .works = !*worst};
    publisher_set_sink_counts(sink->publisher, &sink->counts);
    service_set_feature(sink->service, &sink->feature);
    error_format(&sink->feature.detail,
                 "%" PRIu64 " rows sent, %" PRIu64 " spooled (%" PRIu64 " refused), %" PRIu64
                 " dropped%s%s",
                 counts->sent, counts->spooled, counts->refused, counts->dropped,
                 *worst || counts->dropped ? ": " : "", *worst ? worst : counts->drop_reason.text);
}

static void on_round(void *context)
{
    struct clickhouse_sink *sink = context;

    report(sink, clickhouse_writer_status(sink->writer));
    clickhouse_writer_end_round(
        sink->writer, 3 * MAX(PUBLISHER_KEEP_NS, sink->service->registry->config->interval_ns));
    check_saved(sink);
}

int clickhouse_sink_new(struct clickhouse_sink **out, struct service *service,
                        struct publisher *publisher, error_text *error)
{
    const struct config *config = service->registry->config;
    struct clickhouse_sink *sink = *out = malloc(sizeof(*sink));

    if (!sink)
        return fail_memory(error);
    *sink = (struct clickhouse_sink){.service = service,
                                     .publisher = publisher,
                                     .reader = {.on_rows = on_rows,
                                                .on_lost_steps = on_lost_steps,
                                                .on_round = on_round,
                                                .context = sink,
                                                .saves_rows = true},
                                     .saved_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (sink->saved_fd < 0)
        return fail_errno(error, "cannot make an eventfd");
    sink->on_saved =
        event_new(service->events, sink->saved_fd, EV_READ | EV_PERSIST, on_saved, sink);
    if (!sink->on_saved || event_add(sink->on_saved, NULL))
        return fail_memory(error);
    int result = clickhouse_writer_new(&sink->writer, config, sink->saved_fd, error);
    if (result)
        return result;
    sink->is_running = true;
    publisher_add_reader(publisher, &sink->reader);
    report(sink, clickhouse_writer_status(sink->writer));
    return 0;
}

void clickhouse_sink_free(struct clickhouse_sink *sink)
{
    if (!sink)
        return;
    event_destroy(sink->on_saved);
    if (sink->is_running) {
        clickhouse_writer_drain(sink->writer);
        check_saved(sink);
    }
    struct clickhouse_status last = clickhouse_writer_free(sink->writer);
    if (sink->is_running && sink->service->started_ns) {
        /* Each row is now sent, on disk, or counted as dropped. */
        publisher_note_saved(sink->publisher);
        sink->next_loss_log_ns = 0;
        report(sink, last);
        log_info(sink->service->registry->log, "ClickHouse: %s", sink->feature.detail.text);
    }
    close_if_open(sink->saved_fd);
    service_set_feature(sink->service, NULL);
    publisher_set_sink_counts(sink->publisher, NULL);
    free(sink);
}
