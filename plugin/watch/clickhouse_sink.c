/* The loop only encodes rows. The outbox's thread writes them down, and the one here sends them. */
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

struct feed {
    struct service *service;
    struct books *books;
    struct books_reader reader;
    struct event *on_saved;
    struct findings findings;
    struct parcel *open[PARCEL_TABLES];
    uint64_t logged_dropped, logged_refused;
    int64_t logged_losses_ns;
    int logged_result;
    bool has_logged_disk;

    struct courier courier; /* the sender's */
    int64_t flush_ns;
    pthread_t sender;
    bool is_sending;
    _Atomic int64_t deadline_ns; /* 0 until the stop */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t on_stop;
    int result; /* of the last flush */
    error_text trouble, refusal;
};

static void close_parcel(struct feed *feed, enum parcel_table table)
{
    if (feed->open[table] && feed->open[table]->rows) {
        outbox_put(feed->courier.outbox, feed->open[table]);
        feed->open[table] = NULL;
    }
}

static struct parcel *open_parcel(enum parcel_table table)
{
    struct parcel *parcel = calloc(1, sizeof(*parcel));
    struct row_key key = {.version = HEADING};

    if (!parcel)
        return NULL;
    if (!buffer_grow(&parcel->bytes, sizeof(key)) || !parcel_put_columns(&parcel->bytes, table)) {
        parcel_free(parcel);
        return NULL;
    }
    key.size = (uint32_t)(parcel->bytes.size - sizeof(key));
    memcpy(parcel->bytes.data, &key, sizeof(key));
    parcel->table = table;
    return parcel;
}

/* Takes the row's bytes, and leaves `row` empty. */
static void add_row(struct feed *feed, enum parcel_table table, struct row_key key,
                    struct buffer *row, bool is_whole)
{
    struct parcel *parcel = feed->open[table] ? feed->open[table] : open_parcel(table);
    char *place = parcel && is_whole ? buffer_grow(&parcel->bytes, sizeof(key) + row->size) : NULL;

    feed->open[table] = parcel;
    key.size = (uint32_t)row->size;
    row->size = 0;
    if (!place) {
        outbox_count_dropped(feed->courier.outbox, 1, "out of memory");
        return;
    }
    memcpy(mempcpy(place, &key, sizeof(key)), row->data, key.size);
    parcel->rows++;
    if (parcel->bytes.size >= PARCEL_BYTES)
        close_parcel(feed, table);
}

static void add_account(struct feed *feed, const struct account *account, struct buffer *row)
{
    const struct rankscope_trainer *trainer = &account->trainer;
    struct row_key key = {.uid = trainer->uid,
                          .attempt = trainer->attempt,
                          .pid = trainer->pid,
                          .rank = trainer->rank};

    for (size_t i = account->first_new; i < account->booked_count; i++) {
        key.time_ns = account_step(account, i)->start_ns;
        add_row(feed, PARCEL_STEPS, key, row,
                rows_put_step(row, account, account_step(account, i)));
    }
    if (account->has_new_standstill && account->began_ns) {
        key.time_ns = account->tail.start_ns;
        key.version = account->tail.wall_ns + account->exit.end_ns;
        add_row(feed, PARCEL_STANDSTILLS, key, row, rows_put_standstill(row, account));
    }
}

static void on_book(void *context, const struct book *book)
{
    struct feed *feed = context;
    struct buffer row = {0};

    BUFFER_EACH(struct account *const, account, &book->verdict.accounts)
        add_account(feed, *account, &row);
    BUFFER_EACH(const struct finding, finding, &book->verdict.findings) {
        uint64_t first_step;
        struct row_key key;

        if (findings_note(&feed->findings, finding, &key, &first_step))
            add_row(feed, PARCEL_FINDINGS, key, &row,
                    findings_put_row(&row, finding, &key, first_step));
    }
    buffer_free(&row);
}

static void on_lost_steps(void *context, uint64_t count)
{
    struct feed *feed = context;

    outbox_count_dropped(feed->courier.outbox, count,
                         "their steps were lost in a full ring or store, past keep_exited, or with "
                         "an earlier monitor");
}

/* Tells the books if no row of a step is left in memory alone. */
static void check_saved(struct feed *feed)
{
    const struct parcel *open = feed->open[PARCEL_STEPS];

    if (open && open->rows)
        return;
    if (!outbox_counts(feed->courier.outbox).unsaved_steps)
        books_note_saved(feed->books);
}

static void on_saved(evutil_socket_t fd, short what, void *context)
{
    eventfd_read(fd, &(eventfd_t){0});
    check_saved(context);
}

static void log_news(struct feed *feed, const struct outbox_counts *counts, int result,
                     const char *trouble, const char *refusal)
{
    struct log *log = feed->service->registry->log;
    bool has_losses =
        counts->dropped > feed->logged_dropped || counts->refused > feed->logged_refused;

    if (result && result != feed->logged_result)
        log_warning(log, "rows wait in the spool: %s", trouble);
    else if (!result && feed->logged_result)
        log_info(log, "ClickHouse takes rows again");
    if (*counts->disk_trouble.text && !feed->has_logged_disk)
        log_warning(log, "rows for ClickHouse wait in memory: %s", counts->disk_trouble.text);
    feed->logged_result = result;
    feed->has_logged_disk = *counts->disk_trouble.text;
    feed->logged_refused = MIN(feed->logged_refused, counts->refused);
    if (!has_losses || (!feed->deadline_ns && feed->logged_losses_ns &&
                        monotonic_ns() < feed->logged_losses_ns + LOG_AGAIN_NS))
        return;
    if (counts->dropped > feed->logged_dropped)
        log_warning(log, "dropped %" PRIu64 " rows for ClickHouse: %s",
                    counts->dropped - feed->logged_dropped, counts->why_dropped.text);
    if (counts->refused > feed->logged_refused)
        log_warning(log, "%" PRIu64 " refused rows are set aside in the spool: %s", counts->refused,
                    refusal);
    feed->logged_dropped = counts->dropped;
    feed->logged_refused = counts->refused;
    feed->logged_losses_ns = monotonic_ns();
}

static void report(struct feed *feed, const struct outbox_counts *counts)
{
    struct feed_status *status = &feed->service->feed;
    error_text trouble, refusal;
    const char *worst;
    int result;

    pthread_mutex_lock(&feed->lock);
    result = feed->result;
    trouble = feed->trouble;
    refusal = feed->refusal;
    pthread_mutex_unlock(&feed->lock);
    log_news(feed, counts, result, trouble.text, refusal.text);
    worst = result ? trouble.text : counts->refused ? refusal.text : counts->disk_trouble.text;
    *status = (struct feed_status){.is_on = true,
                                   .works = !*worst,
                                   .sent = counts->sent,
                                   .spooled = counts->spooled,
                                   .refused = counts->refused,
                                   .dropped = counts->dropped};
    error_format(&status->detail,
                 "%" PRIu64 " rows sent, %" PRIu64 " spooled (%" PRIu64 " refused), %" PRIu64
                 " dropped%s%s",
                 counts->sent, counts->spooled, counts->refused, counts->dropped,
                 *worst || counts->dropped ? ": " : "", *worst ? worst : counts->why_dropped.text);
}

static void on_round(void *context)
{
    struct feed *feed = context;
    const struct outbox_counts counts = outbox_counts(feed->courier.outbox);

    for (enum parcel_table table = 0; table < PARCEL_TABLES; table++)
        close_parcel(feed, table);
    check_saved(feed);
    findings_forget(&feed->findings,
                    monotonic_ns() -
                        3 * MAX(BOOKS_KEEP_NS, feed->service->registry->config->interval_ns));
    report(feed, &counts);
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
    struct feed *feed = context;
    int64_t wait_ns = MIN(feed->flush_ns, SECOND_NS);
    unsigned failures = 0;

    pthread_setname_np(pthread_self(), "rankscope-send");
    for (bool is_last = false; !is_last;) {
        const struct timespec due = after_about(wait_ns);
        error_text trouble = {""};
        int result;

        pthread_mutex_lock(&feed->lock);
        while (!feed->deadline_ns &&
               !pthread_cond_clockwait(&feed->on_stop, &feed->lock, CLOCK_MONOTONIC, &due))
            continue;
        is_last = feed->deadline_ns;
        pthread_mutex_unlock(&feed->lock);
        feed->courier.has_checked |= is_last;
        result = courier_flush(&feed->courier, &trouble);
        failures = result ? MIN(failures + 1, MAX_DOUBLINGS) : 0;
        wait_ns = MAX(feed->flush_ns, MIN(feed->flush_ns << failures, MAX_BACK_OFF_NS));
        pthread_mutex_lock(&feed->lock);
        feed->result = result;
        feed->trouble = trouble;
        feed->refusal = feed->courier.refusal;
        pthread_mutex_unlock(&feed->lock);
    }
    return NULL;
}

static int open_spool(struct feed *feed, const struct config *config, error_text *error)
{
    const char *path = config->clickhouse_spool;
    char host[HOST_NAME_MAX + 1] = "";
    error_text cause;
    int result;

    result = outbox_open(&feed->courier.outbox, path, config->clickhouse_spool_bytes, &cause);
    gethostname(host, sizeof(host) - 1);
    snprintf(feed->courier.id, sizeof(feed->courier.id), "rankscope-%s-%08lx", host,
             crc32(0, (const Bytef *)path, (uInt)strlen(path)));
    return result ? fail(error, result,
                         "%s; set clickhouse_spool to a folder for this monitor alone", cause.text)
                  : 0;
}

int feed_new(struct feed **out, struct service *service, struct books *books, error_text *error)
{
    const struct config *config = service->registry->config;
    struct clickhouse_options options = {.url = config->clickhouse,
                                         .credentials_path = config->clickhouse_credentials,
                                         .ca_path = config->clickhouse_ca,
                                         .database = config->clickhouse_database};
    struct feed *feed = *out = malloc(sizeof(*feed));
    struct outbox_counts counts;
    sigset_t signals;
    int result;

    if (!feed)
        return fail_memory(error);
    *feed = (struct feed){.service = service,
                          .books = books,
                          .reader = {.on_book = on_book,
                                     .on_lost_steps = on_lost_steps,
                                     .on_round = on_round,
                                     .context = feed,
                                     .saves_rows = true},
                          .flush_ns = config->clickhouse_flush_ns,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .on_stop = PTHREAD_COND_INITIALIZER};
    options.deadline_ns = &feed->deadline_ns;
    if ((result = clickhouse_open(&feed->courier.server, &options, error)) ||
        (result = open_spool(feed, config, error)))
        return result;
    feed->on_saved = event_new(service->collector->events, outbox_saved_fd(feed->courier.outbox),
                               EV_READ | EV_PERSIST, on_saved, feed);
    if (!feed->on_saved || event_add(feed->on_saved, NULL))
        return fail_memory(error);
    signals_block(&signals);
    result = pthread_create(&feed->sender, NULL, send_all, feed);
    signals_restore(&signals);
    if (result)
        return fail(error, -result, "cannot start a thread for ClickHouse: %s", strerror(result));
    feed->is_sending = true;
    books_add_reader(books, &feed->reader);
    counts = outbox_counts(feed->courier.outbox);
    report(feed, &counts);
    return 0;
}

void feed_free(struct feed *feed)
{
    struct outbox_counts counts = {0};

    if (!feed)
        return;
    if (feed->on_saved)
        event_free(feed->on_saved);
    if (feed->is_sending) {
        outbox_drain(feed->courier.outbox);
        check_saved(feed);
        pthread_mutex_lock(&feed->lock);
        feed->deadline_ns = monotonic_ns() + STOP_NS;
        pthread_cond_signal(&feed->on_stop);
        pthread_mutex_unlock(&feed->lock);
        pthread_join(feed->sender, NULL);
    }
    outbox_free(feed->courier.outbox, &counts);
    if (feed->is_sending && feed->service->started_ns) {
        /* Each row is now sent, on disk, or counted as dropped. */
        books_note_saved(feed->books);
        report(feed, &counts);
        log_info(feed->service->registry->log, "ClickHouse: %s", feed->service->feed.detail.text);
    }
    for (enum parcel_table table = 0; table < PARCEL_TABLES; table++)
        parcel_free(feed->open[table]);
    clickhouse_close(feed->courier.server);
    findings_forget(&feed->findings, INT64_MAX);
    free(feed);
}
