/* An SQLite database: a table for each kind, the trainers, the notes, and views across them. */
#include "plugin/sinks/fields.h"
#include "plugin/sinks/sink.h"

#include <inttypes.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

/* The file is temporary until it is complete, so it needs no journal. */
static const char schema[] =
    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA user_version = 1; BEGIN;"
    "CREATE TABLE trainers (trainer INTEGER PRIMARY KEY, host TEXT, job TEXT, attempt INTEGER,"
    " rank INTEGER, uid INTEGER, pid INTEGER, localRank INTEGER, worldSize INTEGER,"
    " schedulerSinceNs INTEGER, memorySinceNs INTEGER);"
    "CREATE TABLE notes (note TEXT);"
    "CREATE VIEW steps AS SELECT trainer, rank, id AS step, startNs, endNs,"
    " endNs - startNs AS durationNs, unfinished, tid FROM Marker"
    " WHERE domain = '" DOMAIN_STEP "' AND sourceKind = 'Host';"
    "CREATE VIEW losses AS SELECT trainer, rank, startNs, endNs, source, lost, NULL AS note"
    " FROM Gap UNION ALL SELECT NULL, NULL, NULL, NULL, NULL, NULL, note FROM notes;";

struct database {
    const struct sink_setup *setup;
    sqlite3 *handle;
    sqlite3_stmt *inserts[KIND_COUNT], *insert_trainer, *insert_note;
};

static int check_code(const struct database *database, int code)
{
    int cause = code & 0xff;

    if (cause == SQLITE_OK || cause == SQLITE_DONE)
        return 0;
    int system = cause == SQLITE_IOERR ? sqlite3_system_errno(database->handle) : 0;
    return fail(database->setup->error, cause == SQLITE_NOMEM ? -ENOMEM : -EIO, "%s",
                system ? strerror(system) : sqlite3_errmsg(database->handle));
}

/* Prepares the SQL in `text` into `statement`, or runs it if `statement` is NULL. Frees `text`. */
static int prepare_or_run(struct database *database, sqlite3_str *text, sqlite3_stmt **statement)
{
    char *sql = sqlite3_str_finish(text);

    if (!sql)
        return -ENOMEM;
    int code = statement ? sqlite3_prepare_v2(database->handle, sql, -1, statement, NULL)
                         : sqlite3_exec(database->handle, sql, NULL, NULL, NULL);
    sqlite3_free(sql);
    return check_code(database, code);
}

static int prepare_insert(struct database *database, const char *table, size_t columns,
                          sqlite3_stmt **statement)
{
    sqlite3_str *sql = sqlite3_str_new(database->handle);

    sqlite3_str_appendf(sql, "INSERT INTO \"%w\" VALUES (?", table);
    while (--columns)
        sqlite3_str_appendall(sql, ", ?");
    sqlite3_str_appendall(sql, ")");
    return prepare_or_run(database, sql, statement);
}

static int insert(const struct database *database, sqlite3_stmt *statement)
{
    int result = check_code(database, sqlite3_step(statement));

    sqlite3_reset(statement);
    return result;
}

static const char *column_type(const struct field *field)
{
    /* No type: a value of 2^63 or more is stored as text, which INTEGER would round to a double. */
    if (field->type == FIELD_U64)
        return "";
    if (field->type == FIELD_TEXT || field->type == FIELD_ENUM || field_is_list(field))
        return " TEXT";
    return " INTEGER";
}

/* GROUP is a keyword, which every query would have to quote. */
static const char *table_name(uint32_t kind)
{
    return kind == RANKSCOPE_GROUP ? "Groups" : kind_name(kind);
}

static int create_kind(struct database *database, uint32_t kind)
{
    sqlite3_str *sql = sqlite3_str_new(database->handle);
    const char *table = table_name(kind);

    sqlite3_str_appendf(sql,
                        "CREATE TABLE \"%w\" (trainer INTEGER REFERENCES trainers, rank INTEGER,"
                        " startNs INTEGER, endNs INTEGER, unfinished INTEGER",
                        table);
    FIELD_EACH(field, kind)
        sqlite3_str_appendf(sql, ", \"%w\"%s", field->label, column_type(field));
    /* Records come in this order, so the index only ever grows at its end. */
    sqlite3_str_appendf(sql, "); CREATE INDEX \"%w_by_time\" ON \"%w\" (trainer, startNs)", table,
                        table);
    int result = prepare_or_run(database, sql, NULL);
    if (result)
        return result;
    return prepare_insert(database, table, 5 + activity_kinds[kind].field_count,
                          &database->inserts[kind]);
}

static const char *column_or_null(uint32_t kind, const char *label)
{
    FIELD_EACH(field, kind)
        if (!strcmp(field->label, label))
            return label;
    return "NULL";
}

static int create_views(struct database *database)
{
    sqlite3_str *sql = sqlite3_str_new(database->handle);
    const char *separator = "";

    sqlite3_str_appendall(sql,
                          "CREATE VIEW \"Group\" AS SELECT * FROM Groups; CREATE VIEW records AS");
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        sqlite3_str_appendf(sql,
                            "%s SELECT %Q AS kind, trainer, rank, startNs, endNs, endNs - startNs"
                            " AS durationNs, unfinished, %s AS name, %s AS tid FROM \"%w\"",
                            kind > 1 ? " UNION ALL" : "", kind_name(kind),
                            column_or_null(kind, "name"), column_or_null(kind, "tid"),
                            table_name(kind));
    sqlite3_str_appendall(sql, "; CREATE VIEW holders AS");
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        FIELD_EACH(field, kind) {
            if (field->type != FIELD_HOLDERS)
                continue;
            sqlite3_str_appendf(
                sql,
                "%s SELECT %Q AS kind, trainer, rank, startNs, endNs, %s AS tid,"
                " json_extract(h.value, '$.pid') AS pid, json_extract(h.value, '$.comm') AS comm,"
                " json_extract(h.value, '$.heldNs') AS heldNs"
                " FROM \"%w\" AS r, json_each(r.\"%w\") AS h",
                separator, kind_name(kind), column_or_null(kind, "tid"), table_name(kind),
                field->label);
            separator = " UNION ALL";
        }
    return prepare_or_run(database, sql, NULL);
}

static int insert_trainer(const struct database *database, size_t index)
{
    const struct rankscope_trainer *trainer = &database->setup->trainers[index];
    sqlite3_stmt *statement = database->insert_trainer;

    sqlite3_bind_int64(statement, 1, (int64_t)index + 1);
    sqlite3_bind_text(statement, 2, trainer->host, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 3, trainer->job, -1, SQLITE_STATIC);
    sqlite3_bind_int64(statement, 4, trainer->attempt);
    sqlite3_bind_int64(statement, 5, trainer->rank);
    sqlite3_bind_int64(statement, 6, trainer->uid);
    sqlite3_bind_int64(statement, 7, trainer->pid);
    sqlite3_bind_int64(statement, 8, trainer->local_rank);
    sqlite3_bind_int64(statement, 9, trainer->world_size);
    sqlite3_bind_int64(statement, 10, trainer->scheduler_since_ns);
    sqlite3_bind_int64(statement, 11, trainer->memory_since_ns);
    return insert(database, statement);
}

static int create_all(struct database *database)
{
    int result = check_code(database, sqlite3_exec(database->handle, schema, NULL, NULL, NULL));

    for (uint32_t kind = 1; !result && kind < KIND_COUNT; kind++)
        result = create_kind(database, kind);
    if (!result)
        result = create_views(database);
    if (!result)
        result = prepare_insert(database, "notes", 1, &database->insert_note);
    if (!result)
        result = prepare_insert(database, "trainers", 11, &database->insert_trainer);
    for (size_t i = 0; !result && i < database->setup->trainer_count; i++)
        result = insert_trainer(database, i);
    return result;
}

static void free_database(struct database *database)
{
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        sqlite3_finalize(database->inserts[kind]);
    sqlite3_finalize(database->insert_trainer);
    sqlite3_finalize(database->insert_note);
    sqlite3_close(database->handle);
    free(database);
}

static int open_sqlite(const struct sink_setup *setup, void **sink)
{
    struct database *database = calloc(1, sizeof(*database));

    if (!database)
        return -ENOMEM;
    *sink = database;
    database->setup = setup;
    /* A temporary file needs no locks, and they fail on some clusters' file systems. */
    int code = sqlite3_open_v2(setup->path, &database->handle,
                               SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, "unix-none");
    int result = check_code(database, code);
    if (!result)
        result = create_all(database);
    if (result)
        free_database(database);
    return result;
}

static int bind_field(sqlite3_stmt *statement, int column, const activity_t *activity,
                      const struct field *field)
{
    char digits[24];

    /* Amounts and flags are 0 and not NULL, which would spoil any sum that they are part of. */
    if (field_is_left_out(activity, field) && field->type != FIELD_U64 && field->type != FIELD_BOOL)
        return sqlite3_bind_null(statement, column);
    if (field_as_text(activity, field))
        return sqlite3_bind_text(statement, column, field_as_text(activity, field), -1,
                                 SQLITE_STATIC);
    if (field_is_list(field)) {
        char *list = field_list_to_json(activity, field);
        return list ? sqlite3_bind_text(statement, column, list, -1, free) : SQLITE_NOMEM;
    }
    if (field_number(activity, field) <= INT64_MAX)
        return sqlite3_bind_int64(statement, column, (int64_t)field_number(activity, field));
    snprintf(digits, sizeof(digits), "%" PRIu64, field_number(activity, field));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): SQLite's own constant. */
    return sqlite3_bind_text(statement, column, digits, -1, SQLITE_TRANSIENT);
}

static int write_sqlite(void *context, const struct rankscope_trainer *trainer,
                        const activity_t *activity)
{
    const struct database *database = context;
    sqlite3_stmt *statement = database->inserts[activity->kind];
    int column = 1;

    sqlite3_bind_int64(statement, column++, trainer - database->setup->trainers + 1);
    sqlite3_bind_int64(statement, column++, trainer->rank);
    sqlite3_bind_int64(statement, column++, activity->start_ns);
    sqlite3_bind_int64(statement, column++, activity->end_ns);
    sqlite3_bind_int(statement, column++, activity->unfinished);
    FIELD_EACH(field, activity->kind)
        if (bind_field(statement, column++, activity, field) != SQLITE_OK)
            return -ENOMEM;
    return insert(database, statement);
}

static int note_sqlite(void *context, const char *text)
{
    const struct database *database = context;

    sqlite3_bind_text(database->insert_note, 1, text, -1, SQLITE_STATIC);
    return insert(database, database->insert_note);
}

static int close_sqlite(void *context)
{
    struct database *database = context;
    int result = check_code(database, sqlite3_exec(database->handle, "COMMIT", NULL, NULL, NULL));

    free_database(database);
    return result;
}

const struct sink_format sqlite_format = {
    .name = "sqlite",
    .extension = "sqlite",
    .is_binary = true,
    .needs_path = true,
    .needs_order = true,
    .open = open_sqlite,
    .write = write_sqlite,
    .note = note_sqlite,
    .close = close_sqlite,
};
