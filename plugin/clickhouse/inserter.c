/*
 * A failed insert may have stored all, some or none of its rows, since each partition and shard
 * commits by itself. So a retry first looks up which rows the server has, and sends only the rest.
 * The lookup has the insert's query id, so the server refuses it while that insert still runs.
 */
#include "plugin/clickhouse/inserter.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/codec.h"
#include "proto/util/table.h"

#include <inttypes.h>
#include <utlist.h>

#define INSERT_BYTES (4 * MIB)
#define MAX_LOOKUP_BYTES (64 * MIB)
#define TIMEOUT_NS (30 * SECOND_NS)
/* After so many failed inserts in a row with no known cause, the rows count as refused. */
#define MAX_UNEXPLAINED_FAILURES 4
#define DAY_SECONDS 86400

static const struct {
    const char *name, *time, *version; /* the last two: SQL for row_key's time_ns and version */
} tables[TABLE_COUNT] = {
    [TABLE_STEPS] = {"steps", "start_ns", "0"},
    [TABLE_STANDSTILLS] = {"standstills", "start_ns", "wall_ns + exit_ns"},
    [TABLE_FINDINGS] = {"findings", "found_ns", "seen_ns"},
};

struct inserter {
    struct clickhouse *server;
    struct spool *spool;
    const char *query_id;
    unsigned grace_s;
    bool is_quiescent; /* no earlier insert can still be on its way to the server */
    unsigned unexplained_failures[TABLE_COUNT];
    unsigned halvings[TABLE_COUNT]; /* of INSERT_BYTES, to isolate a refused batch */
};

struct row {
    struct row_key key;
    const uint8_t *bytes;
    bool is_stored;
};

struct insert {
    enum row_table table;
    struct buffer raw, rows; /* the batches' bytes, and a struct row for each row in them */
    struct row header;
    size_t missing; /* the rows that are not known to be stored */
    bool was_posted;
};

/* One job's rows, which one query looks up. */
struct lookup {
    struct entry entry; /* by the job */
    struct buffer rows; /* of struct row * */
};

struct stored {
    struct entry entry; /* by struct row_key, with no size or version */
    int64_t version;
};

struct inserter *inserter_new(struct clickhouse *server, struct spool *spool, const char *query_id,
                              unsigned grace_s)
{
    struct inserter *inserter = malloc(sizeof(*inserter));

    if (inserter)
        *inserter = (struct inserter){
            .server = server, .spool = spool, .query_id = query_id, .grace_s = grace_s};
    return inserter;
}

static bool is_same_header(const struct row *a, const struct row *b)
{
    return a->key.size == b->key.size && memcmp(a->bytes, b->bytes, a->key.size) == 0;
}

/* Batches with different columns fail like refused rows, so that halving separates them. */
static int parse_rows(struct insert *insert, error_text *error)
{
    struct codec in = codec_reader(&insert->raw);

    while (codec_has_more(&in)) {
        struct row row = {0};

        CODEC_NUMBER(&in, NULL, row.key);
        if (in.has_failed || row.key.size > (size_t)(in.end - in.at))
            return fail(error, -EINVAL, "a file in the spool has no whole rows");
        row.bytes = in.at;
        in.at += row.key.size;
        bool is_header = row.key.version == HEADER_VERSION;
        if (is_header && !insert->header.bytes)
            insert->header = row;
        if (!insert->header.bytes || (is_header && !is_same_header(&row, &insert->header)))
            return fail(error, -EINVAL, "the spool has rows of another version of rankscope");
        if (!is_header && !buffer_append(&insert->rows, &row, sizeof(row)))
            return fail_memory(error);
    }
    insert->missing = BUFFER_COUNT(&insert->rows, struct row);
    return 0;
}

/* Appends " AND uid IN (...)" and so on, with the distinct values that the rows have. */
static bool put_key_filters(struct buffer *sql, const struct lookup *lookup)
{
    static const char *const columns[] = {"uid", "attempt", "rank", "pid"};
    bool ok = true;

    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        struct table seen = {0};

        ok &= sql_printf(sql, " AND %s IN (", columns[i]);
        BUFFER_EACH(struct row *const, row, &lookup->rows) {
            const struct row_key *key = &(*row)->key;
            const int64_t values[] = {key->uid, key->attempt, key->rank, key->pid};

            if (table_find(&seen, &values[i], sizeof(values[i])))
                continue;
            ok &= sql_printf(sql, "%s%" PRId64, table_count(&seen) ? ", " : "", values[i]);
            ok &= !!table_add(&seen, &values[i], sizeof(values[i]), sizeof(struct entry));
        }
        ok &= sql_printf(sql, ")");
        table_clear(&seen);
    }
    return ok;
}

static bool put_lookup(struct buffer *sql, enum row_table table, const struct lookup *lookup)
{
    int64_t from_ns = INT64_MAX, to_ns = 0;

    BUFFER_EACH(struct row *const, row, &lookup->rows) {
        from_ns = MIN(from_ns, (*row)->key.time_ns);
        to_ns = MAX(to_ns, (*row)->key.time_ns);
    }
    /* The columns are those of struct row_key. */
    return sql_printf(sql,
                      "SELECT uid, attempt, pid, toUInt32(0), toInt64(rank), %s, toInt64(%s) FROM "
                      "%s WHERE job = ",
                      tables[table].time, tables[table].version, tables[table].name) &&
           sql_quote(sql, table_key(lookup)) && put_key_filters(sql, lookup) &&
           sql_printf(sql,
                      " AND %s BETWEEN %" PRId64 " AND %" PRId64
                      " AND day >= toDate(toDateTime(%" PRId64 ")) FORMAT RowBinary",
                      tables[table].time, from_ns, to_ns,
                      MAX(from_ns / SECOND_NS - DAY_SECONDS, 0));
}

static int mark_stored_rows(struct insert *insert, const struct lookup *lookup,
                            const struct buffer *reply, error_text *error)
{
    struct table keys = {0};
    bool ok = true;

    if (reply->size % sizeof(struct row_key))
        return fail(error, -EIO, "ClickHouse's table %s has other columns than schema.sql gives it",
                    tables[insert->table].name);
    BUFFER_EACH(struct row_key, key, reply) {
        int64_t version = key->version;

        key->version = 0;
        struct stored *stored = table_get(&keys, key, sizeof(*key), sizeof(*stored), SIZE_MAX);
        ok &= !!stored;
        if (stored)
            stored->version = MAX(stored->version, version);
    }
    BUFFER_EACH(struct row *const, row, &lookup->rows) {
        struct row_key key = (*row)->key;

        key.version = key.size = 0;
        const struct stored *stored = table_find(&keys, &key, sizeof(key));
        (*row)->is_stored = stored && stored->version >= (*row)->key.version;
        insert->missing -= (*row)->is_stored;
    }
    table_clear(&keys);
    return ok ? 0 : fail_memory(error);
}

static int look_up_rows(struct inserter *inserter, struct insert *insert, error_text *error)
{
    struct clickhouse_query query = {
        .id = inserter->query_id, .timeout_ns = TIMEOUT_NS, .max_bytes = MAX_LOOKUP_BYTES};
    struct buffer sql = {0}, reply = {0};
    struct table lookups = {0};
    int result = 0;

    BUFFER_EACH(struct row, row, &insert->rows) {
        struct codec in = {.mode = CODEC_READ, .at = row->bytes, .end = row->bytes + row->key.size};
        char job[MAX_JOB_BYTES + 1];

        if (row->is_stored)
            continue;
        CODEC_TEXT(&in, NULL, job);
        struct lookup *lookup = table_get(&lookups, job, strlen(job), sizeof(*lookup), SIZE_MAX);
        if (!lookup || !buffer_append(&lookup->rows, &row, sizeof(void *)))
            result = fail_memory(error);
    }
    TABLE_EACH(lookup, lookup, &lookups) {
        sql.size = 0;
        if (!result && !put_lookup(&sql, insert->table, lookup))
            result = fail_memory(error);
        query.sql = sql.data;
        if (!result)
            result = clickhouse_query(inserter->server, &query, &reply, error);
        if (!result)
            result = mark_stored_rows(insert, lookup, &reply, error);
        buffer_free(&lookup->rows);
    }
    table_clear(&lookups);
    buffer_free(&sql);
    buffer_free(&reply);
    return result;
}

/*
 * After an outage, an earlier insert may still be queued at the server. So if rows are missing,
 * wait for that insert to start, and look them up again.
 */
static int find_missing(struct inserter *inserter, struct insert *insert, error_text *error)
{
    int result = look_up_rows(inserter, insert, error);

    if (!result && insert->missing && !inserter->is_quiescent) {
        sleep(inserter->grace_s);
        result = look_up_rows(inserter, insert, error);
        inserter->is_quiescent = !result;
    }
    return result;
}

static int send_insert(struct inserter *inserter, struct insert *insert, error_text *error)
{
    struct buffer sql = {0}, plain = {0}, body = {0};
    bool ok = sql_printf(&sql, "INSERT INTO %s (", tables[insert->table].name) &&
              buffer_append(&sql, insert->header.bytes, insert->header.key.size) &&
              sql_printf(&sql, ") FORMAT RowBinary");
    const struct clickhouse_query query = {
        .sql = sql.data, .body = &body, .id = inserter->query_id, .timeout_ns = TIMEOUT_NS};

    BUFFER_EACH(const struct row, row, &insert->rows)
        ok &= row->is_stored || buffer_append(&plain, row->bytes, row->key.size);
    ok = ok && gzip_pack(&body, &plain);
    buffer_free(&plain);
    int result = ok ? clickhouse_query(inserter->server, &query, NULL, error) : fail_memory(error);
    insert->was_posted = ok && result != -ENOTCONN;
    if (result && insert->was_posted && result != -EINVAL)
        inserter->is_quiescent = false;
    buffer_free(&sql);
    buffer_free(&body);
    return result;
}

/* Counts unexplained failures. Returns whether the rows are at fault, not the server or network. */
static bool is_refusal(struct inserter *inserter, const struct insert *insert, int result)
{
    unsigned *failures = &inserter->unexplained_failures[insert->table];

    *failures += result == -EIO && insert->was_posted;
    bool is_refused = result == -EINVAL || *failures == MAX_UNEXPLAINED_FAILURES;
    if (!result || is_refused)
        *failures = 0;
    return is_refused;
}

/* Sends and releases the list. A refused list is bisected down to one batch, which is set aside. */
static int send_batches(struct inserter *inserter, struct batch *list, error_text *refusal,
                        error_text *error)
{
    struct insert insert = {.table = list->table};
    unsigned *halvings = &inserter->halvings[insert.table];
    int result = spool_read(inserter->spool, &list, &insert.raw, error);
    enum batch_outcome outcome = BATCH_RETRY;
    bool may_be_stored = false;
    struct batch *batch;

    DL_FOREACH(list, batch)
        may_be_stored |= batch->may_be_stored;
    if (!result)
        result = parse_rows(&insert, error);
    if (!result && may_be_stored)
        result = find_missing(inserter, &insert, error);
    if (!result && insert.missing)
        result = send_insert(inserter, &insert, error);
    if (is_refusal(inserter, &insert, result) && list) {
        *refusal = *error;
        outcome = list->next ? BATCH_RETRY : BATCH_REFUSED;
        while (list->next && INSERT_BYTES >> *halvings > insert.raw.size / 2)
            ++*halvings;
    } else if (!result) {
        outcome = BATCH_SENT;
        *halvings -= *halvings > 0;
    }
    spool_release(inserter->spool, list, outcome, insert.was_posted);
    buffer_free(&insert.raw);
    buffer_free(&insert.rows);
    return result;
}

/* Batches that arrive during the last insert wait for the next flush. */
static int flush_table(struct inserter *inserter, enum row_table table, error_text *refusal,
                       error_text *error)
{
    for (;;) {
        bool has_more;
        size_t max_bytes = INSERT_BYTES >> inserter->halvings[table];
        struct batch *list = spool_take(inserter->spool, table, max_bytes, &has_more);
        int result = list ? send_batches(inserter, list, refusal, error) : 0;

        /* After -EINVAL the rows have been set aside, or the next list is smaller. */
        if (result != -EINVAL && (result || !has_more))
            return result;
    }
}

int inserter_flush(struct inserter *inserter, error_text *refusal, error_text *error)
{
    error_text ignored;
    bool has_more;
    int first_failure = 0;

    /* One table's failure does not hold up the others, unless the server is out of reach. */
    for (enum row_table table = 0; table < TABLE_COUNT; table++) {
        int result = flush_table(inserter, table, refusal, first_failure ? &ignored : error);

        if (!first_failure)
            first_failure = result;
        if (first_failure == -ENOTCONN || first_failure == -ETIMEDOUT)
            break;
    }
    /* Refused batches are retried one at a time, until one fails again. */
    while (!first_failure) {
        struct batch *batch = spool_take(inserter->spool, REFUSED_QUEUE, 0, &has_more);

        if (!batch || send_batches(inserter, batch, refusal, &ignored))
            break;
    }
    return first_failure;
}

int inserter_check_tables(struct inserter *inserter, error_text *error)
{
    int result = 0;

    for (enum row_table table = 0; !result && table < TABLE_COUNT; table++) {
        struct buffer sql = {0};
        bool ok = sql_printf(&sql, "SELECT ") && batch_put_columns(&sql, table) &&
                  sql_printf(&sql, " FROM %s WHERE job = '' LIMIT 1", tables[table].name);
        const struct clickhouse_query query = {.sql = sql.data, .timeout_ns = TIMEOUT_NS};

        result = ok ? clickhouse_query(inserter->server, &query, NULL, error) : fail_memory(error);
        buffer_free(&sql);
    }
    return result;
}
