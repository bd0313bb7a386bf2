/* Collects rows into batches for the spool, and runs the thread that flushes the spool. */
#include "plugin/clickhouse/writer.h"

#include "plugin/clickhouse/findings.h"
#include "plugin/clickhouse/inserter.h"
#include "plugin/clickhouse/rows.h"
#include "proto/util/signals.h"

#include <limits.h>
#include <sys/random.h>
#include <zlib.h>

#define STOP_NS (3 * SECOND_NS)
#define GRACE_SECONDS 1
#define MAX_DOUBLINGS 3
#define MAX_BACK_OFF_NS (120 * SECOND_NS)

struct clickhouse_writer {
    struct batch *open[TABLE_COUNT];
    struct buffer row; /* the one being encoded */
    struct table finding_history;
    int64_t finding_version_ns;

    struct clickhouse *server;
    struct spool *spool;
    struct inserter *inserter;
    char query_id[128];
    int64_t flush_ns;
    pthread_t thread;
    bool has_thread;
    _Atomic int64_t deadline_ns; /* for the last flush; 0 until the writer is told to stop */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t on_stop;
    struct clickhouse_status last_flush; /* without the counts */
};

static void close_batch(struct clickhouse_writer *writer, enum row_table table)
{
    if (writer->open[table] && writer->open[table]->rows) {
        spool_put(writer->spool, writer->open[table]);
        writer->open[table] = NULL;
    }
}

/* Moves `writer->row` into the table's open batch. */
static void add_row(struct clickhouse_writer *writer, enum row_table table, struct row_key key,
                    bool is_encoded)
{
    struct batch **batch = &writer->open[table];

    if (!*batch)
        *batch = batch_new(table);
    if (!*batch || !is_encoded || !batch_add_row(*batch, key, &writer->row))
        spool_count_dropped(writer->spool, 1, "out of memory");
    else if ((*batch)->bytes.size >= BATCH_BYTES)
        close_batch(writer, table);
    writer->row.size = 0;
}

void clickhouse_writer_add_steps(struct clickhouse_writer *writer, const struct rank_steps *rank,
                                 size_t first, size_t end, bool with_standstill)
{
    const struct rankscope_trainer *trainer = &rank->trainer;
    struct row_key key = {.uid = trainer->uid,
                          .attempt = trainer->attempt,
                          .pid = trainer->pid,
                          .rank = trainer->rank};

    for (size_t i = first; i < end; i++) {
        const struct step_row *step = rank_steps_at(rank, i);

        key.time_ns = step->start_ns;
        add_row(writer, TABLE_STEPS, key, rows_put_step(&writer->row, rank, step));
    }
    if (with_standstill && rank->began_ns) {
        key.time_ns = rank->tail.start_ns;
        key.version = rank->tail.wall_ns + rank->exit.end_ns;
        add_row(writer, TABLE_STANDSTILLS, key, rows_put_standstill(&writer->row, rank));
    }
}

void clickhouse_writer_add_finding(struct clickhouse_writer *writer, struct finding finding)
{
    /* Versions must rise, even if the clock is set back. */
    int64_t version_ns = MAX(writer->finding_version_ns + 1, clock_ns(CLOCK_REALTIME));
    struct row_key key;

    if (!findings_update(&writer->finding_history, &finding, version_ns, &key))
        return;
    writer->finding_version_ns = version_ns;
    add_row(writer, TABLE_FINDINGS, key, findings_put_row(&writer->row, finding, key));
}

void clickhouse_writer_count_lost_steps(struct clickhouse_writer *writer, uint64_t count)
{
    spool_count_dropped(writer->spool, count,
                        "their steps were lost in a full ring or store, past keep_exited, or with "
                        "an earlier monitor");
}

void clickhouse_writer_end_round(struct clickhouse_writer *writer, int64_t keep_ns)
{
    for (enum row_table table = 0; table < TABLE_COUNT; table++)
        close_batch(writer, table);
    findings_forget(&writer->finding_history, monotonic_ns() - keep_ns);
}

struct clickhouse_status clickhouse_writer_status(struct clickhouse_writer *writer)
{
    pthread_mutex_lock(&writer->lock);
    struct clickhouse_status status = writer->last_flush;
    pthread_mutex_unlock(&writer->lock);
    status.counts = spool_counts(writer->spool);
    if (writer->open[TABLE_STEPS])
        status.counts.unsaved_steps += writer->open[TABLE_STEPS]->rows;
    return status;
}

/* Waits for 0.5 to 1.5 times `wait_ns`, so that nodes drift apart. Returns whether to stop. */
static bool wait_with_jitter(struct clickhouse_writer *writer, int64_t wait_ns)
{
    int64_t due_ns = monotonic_ns();
    uint64_t jitter = (uint64_t)due_ns;

    (void)!getrandom(&jitter, sizeof(jitter), GRND_NONBLOCK);
    due_ns += wait_ns / 2 + (int64_t)(jitter % (uint64_t)wait_ns);
    struct timespec due = {due_ns / SECOND_NS, due_ns % SECOND_NS};
    pthread_mutex_lock(&writer->lock);
    while (!writer->deadline_ns)
        if (pthread_cond_clockwait(&writer->on_stop, &writer->lock, CLOCK_MONOTONIC, &due))
            break;
    pthread_mutex_unlock(&writer->lock);
    return writer->deadline_ns;
}

/* Flushes at intervals, with exponential back-off after failures, and once more at the stop. */
static void *run_sender(void *context)
{
    struct clickhouse_writer *writer = context;
    struct clickhouse_status status = {0};
    int64_t wait_ns = MIN(writer->flush_ns, SECOND_NS);
    unsigned failures = 0;

    pthread_setname_np(pthread_self(), "rankscope-send");
    for (bool is_last = false, are_tables_checked = false; !is_last;) {
        is_last = wait_with_jitter(writer, wait_ns);
        status.result = inserter_flush(writer->inserter, &status.refusal, &status.error);
        if (!status.result && !are_tables_checked && !is_last) {
            status.result = inserter_check_tables(writer->inserter, &status.error);
            are_tables_checked = !status.result;
        }
        failures = status.result ? MIN(failures + 1, MAX_DOUBLINGS) : 0;
        wait_ns = MAX(writer->flush_ns, MIN(writer->flush_ns << failures, MAX_BACK_OFF_NS));
        pthread_mutex_lock(&writer->lock);
        writer->last_flush = status;
        pthread_mutex_unlock(&writer->lock);
    }
    return NULL;
}

int clickhouse_writer_new(struct clickhouse_writer **out, const struct config *config, int saved_fd,
                          error_text *error)
{
    struct clickhouse_writer *writer = *out = malloc(sizeof(*writer));
    const char *path = config->clickhouse_spool;
    char host[HOST_NAME_MAX + 1] = "";
    error_text cause;

    if (!writer)
        return fail_memory(error);
    *writer = (struct clickhouse_writer){.flush_ns = config->clickhouse_flush_ns,
                                         .lock = PTHREAD_MUTEX_INITIALIZER,
                                         .on_stop = PTHREAD_COND_INITIALIZER};
    const struct clickhouse_options options = {.url = config->clickhouse,
                                               .credentials_path = config->clickhouse_credentials,
                                               .ca_path = config->clickhouse_ca,
                                               .database = config->clickhouse_database,
                                               .deadline_ns = &writer->deadline_ns};
    int result = clickhouse_open(&writer->server, &options, error);
    if (result)
        return result;
    result = spool_open(&writer->spool, path, config->clickhouse_spool_bytes, saved_fd, &cause);
    if (result)
        return fail(error, result, "%s; set clickhouse_spool to a folder for this monitor alone",
                    cause.text);

    gethostname(host, sizeof(host) - 1);
    snprintf(writer->query_id, sizeof(writer->query_id), "rankscope-%s-%08lx", host,
             crc32(0, (const Bytef *)path, (uInt)strlen(path)));
    writer->inserter = inserter_new(writer->server, writer->spool, writer->query_id, GRACE_SECONDS);
    if (!writer->inserter)
        return fail_memory(error);
    result = thread_start(&writer->thread, run_sender, writer);
    if (result)
        return fail(error, result, "cannot start a thread for ClickHouse: %s", strerror(-result));
    writer->has_thread = true;
    return 0;
}

void clickhouse_writer_drain(struct clickhouse_writer *writer)
{
    spool_drain(writer->spool);
}

struct clickhouse_status clickhouse_writer_free(struct clickhouse_writer *writer)
{
    if (!writer)
        return (struct clickhouse_status){0};
    if (writer->has_thread) {
        pthread_mutex_lock(&writer->lock);
        writer->deadline_ns = monotonic_ns() + STOP_NS;
        pthread_cond_signal(&writer->on_stop);
        pthread_mutex_unlock(&writer->lock);
        pthread_join(writer->thread, NULL);
    }
    struct clickhouse_status status = writer->last_flush;
    spool_free(writer->spool, &status.counts);
    for (enum row_table table = 0; table < TABLE_COUNT; table++)
        batch_free(writer->open[table]);
    free(writer->inserter);
    clickhouse_close(writer->server);
    table_clear(&writer->finding_history);
    buffer_free(&writer->row);
    free(writer);
    return status;
}
