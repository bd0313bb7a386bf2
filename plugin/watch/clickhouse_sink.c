/* The loop only encodes rows. The spool's thread writes them down, and the one here sends them. */
#include "plugin/watch/clickhouse_sink.h"

#include "plugin/clickhouse/findings.h"
#include "plugin/clickhouse/inserter.h"
#include "plugin/clickhouse/rows.h"
#include "proto/util/signals.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>
#include <zlib.h>

#define STOP_NS (3 * SECOND_NS)
#define MAX_DOUBLINGS 3
#define MAX_BACK_OFF_NS (120 * SECOND_NS)
#define LOG_AGAIN_NS (60 * SECOND_NS)

struct clickhouse_sink {
    struct service *service;
    struct service_feature feature;
    struct sink_counts counts;
    struct step_table *step_table;
    struct step_table_reader reader;
    struct event *on_saved;
    struct findings findings;
    struct batch *open[BATCH_TABLES];
    uint64_t logged_dropped, logged_refused;
    int64_t logged_losses_ns;
    int logged_result;
    bool has_logged_disk;

    struct inserter inserter; /* the sender's */
    int64_t flush_ns;
    pthread_t sender;
    bool is_sending;
    _Atomic int64_t deadline_ns; /* 0 until the stop */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t on_stop;
    int result; /* of the last flush */
    error_text trouble, refusal;
};

static void close_batch(struct clickhouse_sink *sink, enum batch_table table)
{
    if (sink->open[table] && sink->open[table]->rows) {
        spool_put(sink->inserter.spool, sink->open[table]);
        sink->open[table] = NULL;
    }
}

static struct batch *open_batch(enum batch_table table)
{
    struct batch *batch = calloc(1, sizeof(*batch));
    struct row_key key = {.version = HEADING};

    if (!batch)
        return NULL;
    if (!buffer_grow(&batch->bytes, sizeof(key)) || !batch_put_columns(&batch->bytes, table)) {
        batch_free(batch);
        return NULL;
    }
    key.size = (uint32_t)(batch->bytes.size - sizeof(key));
    memcpy(batch->bytes.data, &key, sizeof(key));
    batch->table = table;
    return batch;
}

/* Takes the row's bytes, and leaves `row` empty. */
static void add_row(struct clickhouse_sink *sink, enum batch_table table, struct row_key key,
                    struct buffer *row, bool is_whole)
{
    struct batch *batch = sink->open[table] ? sink->open[table] : open_batch(table);
    char *place = batch && is_whole ? buffer_grow(&batch->bytes, sizeof(key) + row->size) : NULL;

    sink->open[table] = batch;
    key.size = (uint32_t)row->size;
    row->size = 0;
    if (!place) {
        spool_count_dropped(sink->inserter.spool, 1, "out of memory");
        return;
    }
    memcpy(mempcpy(place, &key, sizeof(key)), row->data, key.size);
    batch->rows++;
    if (batch->bytes.size >= BATCH_BYTES)
        close_batch(sink, table);
}

static void add_rank_steps(struct clickhouse_sink *sink, const struct rank_steps *rank_steps,
                           struct buffer *row)
{
    const struct rankscope_trainer *trainer = &rank_steps->trainer;
    struct row_key key = {.uid = trainer->uid,
                          .attempt = trainer->attempt,
                          .pid = trainer->pid,
                          .rank = trainer->rank};

    for (size_t i = rank_steps->first_new; i < rank_steps->in_table_count; i++) {
        key.time_ns = rank_steps_at(rank_steps, i)->start_ns;
        add_row(sink, BATCH_STEPS, key, row,
                rows_put_step(row, rank_steps, rank_steps_at(rank_steps, i)));
    }
    if (rank_steps->has_new_standstill && rank_steps->began_ns) {
        key.time_ns = rank_steps->tail.start_ns;
        key.version = rank_steps->tail.wall_ns + rank_steps->exit.end_ns;
        add_row(sink, BATCH_STANDSTILLS, key, row, rows_put_standstill(row, rank_steps));
    }
}

static void on_rows(void *context, const struct job_rows *job_rows)
{
    struct clickhouse_sink *sink = context;
    struct buffer row = {0};

    BUFFER_EACH(struct rank_steps *const, rank_steps, &job_rows->verdict.rank_list)
        add_rank_steps(sink, *rank_steps, &row);
    BUFFER_EACH(const struct finding, finding, &job_rows->verdict.findings) {
        uint64_t first_step;
        struct row_key key;

        if (findings_note(&sink->findings, finding, &key, &first_step))
            add_row(sink, BATCH_FINDINGS, key, &row,
                    findings_put_row(&row, finding, &key, first_step));
    }
    buffer_free(&row);
}

static void on_lost_steps(void *context, uint64_t count)
{
    struct clickhouse_sink *sink = context;

    spool_count_dropped(sink->inserter.spool, count,
                        "their steps were lost in a full ring or store, past keep_exited, or with "
                        "an earlier monitor");
}

/* Tells the books if no row of a step is left in memory alone. */
static void check_saved(struct clickhouse_sink *sink)
{
    const struct batch *open = sink->open[BATCH_STEPS];

    if (open && open->rows)
        return;
    if (!spool_counts(sink->inserter.spool).unsaved_steps)
        step_table_note_saved(sink->step_table);
}

static void on_saved(evutil_socket_t fd, short what, void *context)
{
    eventfd_read(fd, &(eventfd_t){0});
    check_saved(context);
}

static void log_news(struct clickhouse_sink *sink, const struct spool_counts *counts, int result,
                     const char *trouble, const char *refusal)
{
    struct log *log = sink->service->registry->log;
    bool has_losses =
        counts->dropped > sink->logged_dropped || counts->refused > sink->logged_refused;

    if (result && result != sink->logged_result)
        log_warning(log, "rows wait in the spool: %s", trouble);
    else if (!result && sink->logged_result)
        log_info(log, "ClickHouse takes rows again");
    if (*counts->disk_trouble.text && !sink->has_logged_disk)
        log_warning(log, "rows for ClickHouse wait in memory: %s", counts->disk_trouble.text);
    sink->logged_result = result;
    sink->has_logged_disk = *counts->disk_trouble.text;
    sink->logged_refused = MIN(sink->logged_refused, counts->refused);
    if (!has_losses || (!sink->deadline_ns && sink->logged_losses_ns &&
                        monotonic_ns() < sink->logged_losses_ns + LOG_AGAIN_NS))
        return;
    if (counts->dropped > sink->logged_dropped)
        log_warning(log, "dropped %" PRIu64 " rows for ClickHouse: %s",
                    counts->dropped - sink->logged_dropped, counts->why_dropped.text);
    if (counts->refused > sink->logged_refused)
        log_warning(log, "%" PRIu64 " refused rows are set aside in the spool: %s", counts->refused,
                    refusal);
    sink->logged_dropped = counts->dropped;
    sink->logged_refused = counts->refused;
    sink->logged_losses_ns = monotonic_ns();
}

static void report(struct clickhouse_sink *sink, const struct spool_counts *counts)
{
    error_text trouble, refusal;
    const char *worst;
    int result;

    pthread_mutex_lock(&sink->lock);
    result = sink->result;
    trouble = sink->trouble;
    refusal = sink->refusal;
    pthread_mutex_unlock(&sink->lock);
    log_news(sink, counts, result, trouble.text, refusal.text);
    worst = result ? trouble.text : counts->refused ? refusal.text : counts->disk_trouble.text;
    sink->counts =
        (struct sink_counts){counts->sent, counts->spooled, counts->refused, counts->dropped};
    sink->feature = (struct service_feature){.name = "ClickHouse", .works = !*worst};
    step_table_set_sink_counts(sink->step_table, &sink->counts);
    service_set_feature(sink->service, &sink->feature);
    error_format(&sink->feature.detail,
                 "%" PRIu64 " rows sent, %" PRIu64 " spooled (%" PRIu64 " refused), %" PRIu64
                 " dropped%s%s",
                 counts->sent, counts->spooled, counts->refused, counts->dropped,
                 *worst || counts->dropped ? ": " : "", *worst ? worst : counts->why_dropped.text);
}

static void on_round(void *context)
{
    struct clickhouse_sink *sink = context;
    const struct spool_counts counts = spool_counts(sink->inserter.spool);

    for (enum batch_table table = 0; table < BATCH_TABLES; table++)
        close_batch(sink, table);
    check_saved(sink);
    findings_forget(&sink->findings,
                    monotonic_ns() -
                        3 * MAX(STEP_TABLE_KEEP_NS, sink->service->registry->config->interval_ns));
    report(sink, &counts);
}

/* From a half to one and a half of the time, so that nodes that began together drift apart. */
static struct timespec after_about(int64_t wait_ns)
{
    int64_t due_ns = monotonic_ns();
    uint64_t chance = (uint64_t)due_ns;

    (void)!getrandom(&chance, sizeof(chance), GRND_NONBLOCK);
    due_ns += wait_ns / 2 + (int64_t)(chance % (uint64_t)wait_ns);
    return (struct timespec){due_ns / SECOND_NS, due_ns % SECOND_NS};
}

static void *send_all(void *context)
{
    struct clickhouse_sink *sink = context;
    int64_t wait_ns = MIN(sink->flush_ns, SECOND_NS);
    unsigned failures = 0;

    pthread_setname_np(pthread_self(), "rankscope-send");
    for (bool is_last = false; !is_last;) {
        const struct timespec due = after_about(wait_ns);
        error_text trouble = {""};
        int result;

        pthread_mutex_lock(&sink->lock);
        while (!sink->deadline_ns &&
               !pthread_cond_clockwait(&sink->on_stop, &sink->lock, CLOCK_MONOTONIC, &due))
            continue;
        is_last = sink->deadline_ns;
        pthread_mutex_unlock(&sink->lock);
        sink->inserter.has_checked |= is_last;
        result = inserter_flush(&sink->inserter, &trouble);
        failures = result ? MIN(failures + 1, MAX_DOUBLINGS) : 0;
        wait_ns = MAX(sink->flush_ns, MIN(sink->flush_ns << failures, MAX_BACK_OFF_NS));
        pthread_mutex_lock(&sink->lock);
        sink->result = result;
        sink->trouble = trouble;
        sink->refusal = sink->inserter.refusal;
        pthread_mutex_unlock(&sink->lock);
    }
    return NULL;
}

static int open_spool(struct clickhouse_sink *sink, const struct config *config, error_text *error)
{
    const char *path = config->clickhouse_spool;
    char host[HOST_NAME_MAX + 1] = "";
    error_text cause;
    int result;

    result = spool_open(&sink->inserter.spool, path, config->clickhouse_spool_bytes, &cause);
    gethostname(host, sizeof(host) - 1);
    snprintf(sink->inserter.id, sizeof(sink->inserter.id), "rankscope-%s-%08lx", host,
             crc32(0, (const Bytef *)path, (uInt)strlen(path)));
    return result ? fail(error, result,
                         "%s; set clickhouse_spool to a folder for this monitor alone", cause.text)
                  : 0;
}

int clickhouse_sink_new(struct clickhouse_sink **out, struct service *service,
                        struct step_table *step_table, error_text *error)
{
    const struct config *config = service->registry->config;
    struct clickhouse_options options = {.url = config->clickhouse,
                                         .credentials_path = config->clickhouse_credentials,
                                         .ca_path = config->clickhouse_ca,
                                         .database = config->clickhouse_database};
    struct clickhouse_sink *sink = *out = malloc(sizeof(*sink));
    struct spool_counts counts;
    sigset_t signals;
    int result;

    if (!sink)
        return fail_memory(error);
    *sink = (struct clickhouse_sink){.service = service,
                                     .step_table = step_table,
                                     .reader = {.on_rows = on_rows,
                                                .on_lost_steps = on_lost_steps,
                                                .on_round = on_round,
                                                .context = sink,
                                                .saves_rows = true},
                                     .flush_ns = config->clickhouse_flush_ns,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .on_stop = PTHREAD_COND_INITIALIZER};
    options.deadline_ns = &sink->deadline_ns;
    if ((result = clickhouse_open(&sink->inserter.server, &options, error)) ||
        (result = open_spool(sink, config, error)))
        return result;
    sink->on_saved = event_new(service->events, spool_saved_fd(sink->inserter.spool),
                               EV_READ | EV_PERSIST, on_saved, sink);
    if (!sink->on_saved || event_add(sink->on_saved, NULL))
        return fail_memory(error);
    signals_block(&signals);
    result = pthread_create(&sink->sender, NULL, send_all, sink);
    signals_restore(&signals);
    if (result)
        return fail(error, -result, "cannot start a thread for ClickHouse: %s", strerror(result));
    sink->is_sending = true;
    step_table_add_reader(step_table, &sink->reader);
    counts = spool_counts(sink->inserter.spool);
    report(sink, &counts);
    return 0;
}

void clickhouse_sink_free(struct clickhouse_sink *sink)
{
    struct spool_counts counts = {0};

    if (!sink)
        return;
    if (sink->on_saved)
        event_free(sink->on_saved);
    if (sink->is_sending) {
        spool_drain(sink->inserter.spool);
        check_saved(sink);
        pthread_mutex_lock(&sink->lock);
        sink->deadline_ns = monotonic_ns() + STOP_NS;
        pthread_cond_signal(&sink->on_stop);
        pthread_mutex_unlock(&sink->lock);
        pthread_join(sink->sender, NULL);
    }
    spool_free(sink->inserter.spool, &counts);
    if (sink->is_sending && sink->service->started_ns) {
        /* Each row is now sent, on disk, or counted as dropped. */
        step_table_note_saved(sink->step_table);
        report(sink, &counts);
        log_info(sink->service->registry->log, "ClickHouse: %s", sink->feature.detail.text);
    }
    for (enum batch_table table = 0; table < BATCH_TABLES; table++)
        batch_free(sink->open[table]);
    clickhouse_close(sink->inserter.server);
    findings_forget(&sink->findings, INT64_MAX);
    service_set_feature(sink->service, NULL);
    step_table_set_sink_counts(sink->step_table, NULL);
    free(sink);
}
