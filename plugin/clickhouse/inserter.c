/*
 * A failed insert may have stored all, some or none of its rows, since each partition and shard
 * commits by itself. So the server is asked which of them it has, and only the rest go again. The
 * question has the insert's id, and the server refuses it for as long as that insert runs.
 */
#include "plugin/clickhouse/inserter.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/codec.h"
#include "proto/util/table.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#define INSERT_BYTES (4 * MIB)
#define MAX_KEY_BYTES (64 * MIB)
#define TIMEOUT_NS (30 * SECOND_NS)
/* A server that answers again has by then begun the requests that had queued up for it. */
#define CALM_SECONDS 1
/* After so many failures that name no lasting cause, the rows themselves are suspected. */
#define MAX_STRIKES 4
#define DAY_SECONDS 86400

static const struct {
    const char *name, *time, *version;
} tables[BATCH_TABLES] = {
    [BATCH_STEPS] = {"steps", "start_ns", "0"},
    [BATCH_STANDSTILLS] = {"standstills", "start_ns", "wall_ns + exit_ns"},
    [BATCH_FINDINGS] = {"findings", "found_ns", "seen_ns"},
};

struct row {
    struct row_key key;
    const uint8_t *bytes;
    bool is_stored;
};

struct insert {
    enum batch_table table;
    struct buffer raw, rows; /* the latter of struct row */
    struct row heading;
    size_t missing;
    bool was_posted;
};

/* The rows of one job that are asked for. */
struct question {
    struct entry entry; /* by the job */
    struct buffer rows; /* of struct row * */
};

struct stored {
    struct entry entry; /* by struct row_key, with no size or version */
    int64_t version;
};

static bool are_equal(const struct row *a, const struct row *b)
{
    return a->key.size == b->key.size && memcmp(a->bytes, b->bytes, a->key.size) == 0;
}

/* Batches with different columns cannot go together. They are refused, and so halved. */
static int split(struct insert *insert, error_text *error)
{
    struct codec in = codec_reader(&insert->raw);

    while (codec_has_more(&in)) {
        struct row row = {0};

        CODEC_NUMBER(&in, NULL, row.key);
        if (in.has_failed || row.key.size > (size_t)(in.end - in.at))
            return fail(error, -EINVAL, "a file in the spool has no whole rows");
        row.bytes = in.at;
        in.at += row.key.size;
        if (!insert->heading.bytes)
            insert->heading = row;
        if (insert->heading.key.version != HEADING ||
            (row.key.version == HEADING && !are_equal(&row, &insert->heading)))
            return fail(error, -EINVAL, "the spool has rows of another version of rankscope");
        if (row.key.version != HEADING && !buffer_append(&insert->rows, &row, sizeof(row)))
            return fail_memory(error);
    }
    insert->missing = BUFFER_COUNT(&insert->rows, struct row);
    return 0;
}

static bool put_set(struct buffer *sql, const char *column, const struct question *question)
{
    struct table seen = {0};
    bool ok = sql_printf(sql, " AND %s IN (", column);

    BUFFER_EACH(struct row *const, row, &question->rows) {
        const struct row_key *key = &(*row)->key;
        int64_t value = strcmp(column, "uid") == 0       ? key->uid
                        : strcmp(column, "attempt") == 0 ? key->attempt
                        : strcmp(column, "pid") == 0     ? key->pid
                                                         : key->rank;

        if (!table_find(&seen, &value, sizeof(value)))
            ok &= sql_printf(sql, "%s%" PRId64, table_count(&seen) ? ", " : "", value) &&
                  table_add(&seen, &value, sizeof(value), sizeof(struct entry));
    }
    table_clear(&seen);
    return ok && sql_printf(sql, ")");
}

static bool put_question(struct buffer *sql, enum batch_table table,
                         const struct question *question)
{
    int64_t from_ns = INT64_MAX, to_ns = 0;

    BUFFER_EACH(struct row *const, row, &question->rows) {
        from_ns = MIN(from_ns, (*row)->key.time_ns);
        to_ns = MAX(to_ns, (*row)->key.time_ns);
    }
    /* The columns are those of struct row_key. */
    return sql_printf(sql,
                      "SELECT uid, attempt, pid, toUInt32(0), toInt64(rank), %s, toInt64(%s) FROM "
                      "%s WHERE job = ",
                      tables[table].time, tables[table].version, tables[table].name) &&
           sql_quote(sql, table_key(question)) && put_set(sql, "uid", question) &&
           put_set(sql, "attempt", question) && put_set(sql, "rank", question) &&
           put_set(sql, "pid", question) &&
           sql_printf(sql,
                      " AND %s BETWEEN %" PRId64 " AND %" PRId64
                      " AND day >= toDate(toDateTime(%" PRId64 ")) FORMAT RowBinary",
                      tables[table].time, from_ns, to_ns,
                      MAX(from_ns / SECOND_NS - DAY_SECONDS, 0));
}

static int take_answer(struct insert *insert, const struct question *question,
                       const struct buffer *reply, error_text *error)
{
    struct table keys = {0};
    bool ok = true;

    if (reply->size % sizeof(struct row_key))
        return fail(error, -EIO, "ClickHouse's table %s has other columns than schema.sql gives it",
                    tables[insert->table].name);
    BUFFER_EACH(struct row_key, key, reply) {
        int64_t version = key->version;
        struct stored *stored;

        key->version = 0;
        stored = table_get(&keys, key, sizeof(*key), sizeof(*stored), SIZE_MAX);
        ok &= !!stored;
        if (stored)
            stored->version = MAX(stored->version, version);
    }
    BUFFER_EACH(struct row *const, row, &question->rows) {
        struct row_key key = (*row)->key;
        const struct stored *stored;

        key.version = key.size = 0;
        stored = table_find(&keys, &key, sizeof(key));
        (*row)->is_stored = stored && stored->version >= (*row)->key.version;
        insert->missing -= (*row)->is_stored;
    }
    table_clear(&keys);
    return ok ? 0 : fail_memory(error);
}

static int ask(struct inserter *inserter, struct insert *insert, error_text *error)
{
    struct clickhouse_query query = {
        .id = inserter->id, .timeout_ns = TIMEOUT_NS, .max_bytes = MAX_KEY_BYTES};
    struct buffer sql = {0}, reply = {0};
    struct table questions = {0};
    int result = 0;

    BUFFER_EACH(struct row, row, &insert->rows) {
        struct codec in = {.mode = CODEC_READ, .at = row->bytes, .end = row->bytes + row->key.size};
        char job[MAX_JOB_BYTES + 1];
        struct question *question;

        if (row->is_stored)
            continue;
        CODEC_TEXT(&in, NULL, job);
        question = table_get(&questions, job, strlen(job), sizeof(*question), SIZE_MAX);
        if (!question || !buffer_append(&question->rows, &row, sizeof(void *)))
            result = fail_memory(error);
    }
    TABLE_EACH(question, question, &questions) {
        sql.size = 0;
        if (!result && !put_question(&sql, insert->table, question))
            result = fail_memory(error);
        query.sql = sql.data;
        if (!result)
            result = clickhouse_query(inserter->server, &query, &reply, error);
        if (!result)
            result = take_answer(insert, question, &reply, error);
        buffer_free(&question->rows);
    }
    table_clear(&questions);
    buffer_free(&sql);
    buffer_free(&reply);
    return result;
}

static int find_missing(struct inserter *inserter, struct insert *insert, error_text *error)
{
    int result = ask(inserter, insert, error);

    if (!result && insert->missing && !inserter->is_calm) {
        sleep(CALM_SECONDS);
        result = ask(inserter, insert, error);
        inserter->is_calm = !result;
    }
    return result;
}

static int send_insert(struct inserter *inserter, struct insert *insert, error_text *error)
{
    struct buffer sql = {0}, plain = {0}, body = {0};
    bool ok = sql_printf(&sql, "INSERT INTO %s (", tables[insert->table].name) &&
              buffer_append(&sql, insert->heading.bytes, insert->heading.key.size) &&
              sql_printf(&sql, ") FORMAT RowBinary");
    const struct clickhouse_query query = {.sql = sql.data,
                                           .body = &body,
                                           .is_gzipped = true,
                                           .id = inserter->id,
                                           .timeout_ns = TIMEOUT_NS};
    int result;

    BUFFER_EACH(const struct row, row, &insert->rows)
        ok &= row->is_stored || buffer_append(&plain, row->bytes, row->key.size);
    ok = ok && gzip_pack(&body, &plain);
    buffer_free(&plain);
    result = ok ? clickhouse_query(inserter->server, &query, NULL, error) : fail_memory(error);
    insert->was_posted = ok && result != -ENOTCONN;
    if (result && insert->was_posted && result != -EINVAL)
        inserter->is_calm = false;
    buffer_free(&sql);
    buffer_free(&body);
    return result;
}

/* Whether the rows are at fault, and not the server, the way to it or the set-up. */
static bool is_refusal(struct inserter *inserter, const struct insert *insert, int result)
{
    unsigned *strikes = &inserter->strikes[insert->table];

    if (!result || result == -EINVAL ||
        (result == -EIO && insert->was_posted && ++*strikes == MAX_STRIKES)) {
        *strikes = 0;
        return result;
    }
    return false;
}

/* A list that is refused is halved until one batch is left, which is set aside. */
static int deliver(struct inserter *inserter, struct batch *list, error_text *error)
{
    struct insert insert = {.table = list->table};
    unsigned *halvings = &inserter->halvings[insert.table];
    int result = spool_read(inserter->spool, &list, &insert.raw, error);
    enum batch_fate fate = FATE_LATER;
    bool is_doubtful = false;
    struct batch *batch;

    DL_FOREACH(list, batch)
        is_doubtful |= batch->is_doubtful;
    if (!result)
        result = split(&insert, error);
    if (!result && is_doubtful)
        result = find_missing(inserter, &insert, error);
    if (!result && insert.missing)
        result = send_insert(inserter, &insert, error);
    DL_FOREACH(list, batch)
        batch->is_doubtful |= insert.was_posted;
    if (is_refusal(inserter, &insert, result) && list) {
        inserter->refusal = *error;
        fate = list->next ? FATE_LATER : FATE_REFUSED;
        while (list->next && INSERT_BYTES >> *halvings > insert.raw.size / 2)
            ++*halvings;
        result = result == -EINVAL ? -EAGAIN : result;
    } else if (!result) {
        fate = FATE_SENT;
        *halvings -= *halvings > 0;
    }
    spool_settle(inserter->spool, list, fate);
    buffer_free(&insert.raw);
    buffer_free(&insert.rows);
    return result;
}

/* So that a wrong address or password, or a missing table, shows before the first job runs. */
static int check(struct inserter *inserter, error_text *error)
{
    struct buffer sql = {0};
    int result = 0;

    for (enum batch_table table = 0; !result && table < BATCH_TABLES; table++) {
        sql.size = 0;
        result = sql_printf(&sql, "SELECT ") && batch_put_columns(&sql, table) &&
                         sql_printf(&sql, " FROM %s WHERE job = '' LIMIT 1", tables[table].name)
                     ? clickhouse_query(
                           inserter->server,
                           &(struct clickhouse_query){.sql = sql.data, .timeout_ns = TIMEOUT_NS},
                           NULL, error)
                     : fail_memory(error);
    }
    buffer_free(&sql);
    inserter->has_checked = !result;
    return result;
}

int inserter_flush(struct inserter *inserter, error_text *error)
{
    struct batch *list;
    error_text trouble;
    int failure = 0;

    /* Trouble with one table does not hold up the others. */
    for (enum batch_table table = 0;
         table < BATCH_TABLES && failure != -ENOTCONN && failure != -ETIMEDOUT; table++) {
        int result = 0;

        while ((!result || result == -EAGAIN) &&
               (list = spool_take(inserter->spool, table,
                                  INSERT_BYTES >> inserter->halvings[table]))) {
            bool is_last = !spool_has(inserter->spool, table);

            result = deliver(inserter, list, &trouble);
            if (!result && is_last)
                break; /* what has come meanwhile waits for the next flush */
        }
        if (result && result != -EAGAIN && !failure)
            failure = fail(error, result, "%s", trouble.text);
    }
    while (!failure && (list = spool_take_refused(inserter->spool)) &&
           !deliver(inserter, list, &trouble))
        continue;
    return failure || inserter->has_checked ? failure : check(inserter, error);
}
