/* Writes msMonitor's SQLite tables. Most names are stored as ids into the table STRING_IDS. */
#include "plugin/frontends/dynolog/msmonitor/output.h"

#include <inttypes.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

#define UNKNOWN ((int64_t)UINT32_MAX)
#define UNKNOWN_DATA_TYPE 0xffff
/* The column connectionId holds correlation ids and markers' ids. As in msMonitor, this offset is
 * added to a marker's id to keep the two apart. */
#define MARKER_CONNECTIONS UINT64_C(4000000000)
#define EVENT_INSTANT 0 /* this and EVENT_RANGE are ids in ENUM_MSTX_EVENT_TYPE */
#define EVENT_RANGE 2

#define ADD(db, statement, ...)                                                                    \
    add_row(db, statement, (const int64_t[]){__VA_ARGS__},                                         \
            COUNT_OF(((const int64_t[]){__VA_ARGS__})))

/*
 * With cache_spill off, the database file changes only during a commit. If the writer is killed
 * then, the next program to open the file for writing rolls the commit back from the journal. With
 * synchronous on, SQLite marks the journal as valid only when a commit begins, so a writer that is
 * killed between commits leaves nothing to roll back.
 *
 * MAJOR and MICRO look swapped for a SCHEMA_VERSION of 1.2.0, but msMonitor writes the same values.
 */
static const char schema[] =
    "PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL; PRAGMA cache_spill = OFF; BEGIN;"
    "CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT UNIQUE);"
    "CREATE TABLE SESSION_TIME_INFO (startTimeNs INTEGER, endTimeNs INTEGER);"
    "CREATE TABLE META_DATA (name TEXT, value TEXT);"
    "CREATE TABLE HOST_INFO (hostUid TEXT, hostName TEXT);"
    "CREATE TABLE NPU_INFO (id INTEGER, name TEXT);"
    "CREATE TABLE RANK_DEVICE_MAP (rankId INTEGER, deviceId INTEGER);"
    "CREATE TABLE ENUM_API_TYPE (id INTEGER PRIMARY KEY, name TEXT);"
    "CREATE TABLE ENUM_HCCL_DATA_TYPE (id INTEGER PRIMARY KEY, name TEXT);"
    "CREATE TABLE ENUM_MSTX_EVENT_TYPE (id INTEGER PRIMARY KEY, name TEXT);"
    "CREATE TABLE CANN_API (startNs INTEGER, endNs INTEGER, type INTEGER, globalTid INTEGER,"
    " connectionId INTEGER, name INTEGER);"
    "CREATE TABLE TASK (startNs INTEGER, endNs INTEGER, deviceId INTEGER, connectionId INTEGER,"
    " globalTaskId INTEGER, globalPid INTEGER, taskType INTEGER, contextId INTEGER,"
    " streamId INTEGER, taskId INTEGER, modelId INTEGER);"
    "CREATE TABLE COMPUTE_TASK_INFO (name INTEGER, globalTaskId INTEGER, blockNum INTEGER,"
    " mixBlockNum INTEGER, taskType INTEGER, opType INTEGER, inputFormats INTEGER,"
    " inputDataTypes INTEGER, inputShapes INTEGER, outputFormats INTEGER, outputDataTypes INTEGER,"
    " outputShapes INTEGER, attrInfo INTEGER, opState INTEGER, hf32Eligible INTEGER);"
    "CREATE TABLE COMMUNICATION_OP (opName INTEGER, startNs INTEGER, endNs INTEGER,"
    " connectionId INTEGER, groupName INTEGER, opId INTEGER, relay INTEGER, retry INTEGER,"
    " dataType INTEGER, algType INTEGER, count NUMERIC, opType INTEGER, deviceId INTEGER);"
    "CREATE TABLE MSTX_EVENTS (startNs INTEGER, endNs INTEGER, eventType INTEGER, rangeId INTEGER,"
    " category INTEGER, message INTEGER, globalTid INTEGER, endGlobalTid INTEGER,"
    " domainId INTEGER, connectionId INTEGER);"
    "CREATE TABLE RANKSCOPE_GAPS (startNs INTEGER, endNs INTEGER, source INTEGER, lost INTEGER);"
    "INSERT INTO META_DATA VALUES ('SCHEMA_VERSION', '1.2.0'), ('SCHEMA_VERSION_MAJOR', '0'),"
    " ('SCHEMA_VERSION_MINOR', '2'), ('SCHEMA_VERSION_MICRO', '1');"
    "INSERT INTO ENUM_API_TYPE VALUES (5000, 'runtime'), (5500, 'communication'), (10000, 'node'),"
    " (15000, 'model'), (20000, 'acl'), (50001, 'op'), (50002, 'queue'), (50003, 'trace'),"
    " (50004, 'mstx');"
    "INSERT INTO ENUM_HCCL_DATA_TYPE VALUES (0, 'INT8'), (1, 'INT16'), (2, 'INT32'), (3, 'FP16'),"
    " (4, 'FP32'), (5, 'INT64'), (6, 'UINT64'), (7, 'UINT8'), (8, 'UINT16'), (9, 'UINT32'),"
    " (10, 'FP64'), (11, 'BFP16'), (12, 'INT128'), (14, 'HIF8'), (15, 'FP8E4M3'), (16, 'FP8E5M2'),"
    " (17, 'FP8E8M0'), (65535, 'INVALID_TYPE');"
    "INSERT INTO ENUM_MSTX_EVENT_TYPE VALUES (0, 'marker'), (1, 'push/pop'), (2, 'start/end'),"
    " (3, 'marker_ex');";

enum statement {
    FIND_STRING,
    FIND_API_TYPE,
    FIND_DATA_TYPE,
    ADD_STRING,
    ADD_NOTE,
    ADD_API,
    ADD_TASK,
    ADD_COMPUTE,
    ADD_COMMUNICATION,
    ADD_MARKER,
    ADD_GAP,
    ADD_DEVICE,
    STATEMENT_COUNT,
};

static const char *const statements[STATEMENT_COUNT] = {
    [FIND_STRING] = "SELECT id FROM STRING_IDS WHERE value = ?",
    [FIND_API_TYPE] = "SELECT id FROM ENUM_API_TYPE WHERE name = ?",
    [FIND_DATA_TYPE] = "SELECT id FROM ENUM_HCCL_DATA_TYPE WHERE name = ?",
    [ADD_STRING] = "INSERT INTO STRING_IDS (value) VALUES (?)",
    [ADD_NOTE] = "INSERT INTO META_DATA VALUES ('rankscope_note', ?)",
    [ADD_API] = "INSERT INTO CANN_API VALUES (?,?,?,?,?,?)",
    [ADD_TASK] = "INSERT INTO TASK VALUES (?,?,?,?,?,?,?,?,?,?,?)",
    [ADD_COMPUTE] = "INSERT INTO COMPUTE_TASK_INFO VALUES (?,?,?,?,?,?,?7,?7,?7,?7,?7,?7,?7,?7,?7)",
    [ADD_COMMUNICATION] = "INSERT INTO COMMUNICATION_OP VALUES (?,?,?,?,?,?,0,0,?,?,?,?,?)",
    [ADD_MARKER] = "INSERT INTO MSTX_EVENTS VALUES (?,?,?,?,?,?,?7,?7,?,?)",
    [ADD_GAP] = "INSERT INTO RANKSCOPE_GAPS VALUES (?,?,?,?)",
    [ADD_DEVICE] = "INSERT INTO RANK_DEVICE_MAP VALUES (?,?)",
};

struct msmonitor_db {
    sqlite3 *handle;
    sqlite3_stmt *statements[STATEMENT_COUNT];
    int result; /* of the first failure; later statements do nothing, as with ferror() */
    int64_t rank, pid, tasks, collectives; /* the last two count rows, and give the next row's id */
};

static void check(struct msmonitor_db *db, int code)
{
    int cause = code & 0xff;

    if (db->result || cause == SQLITE_OK || cause == SQLITE_DONE || cause == SQLITE_ROW)
        return;
    if (cause == SQLITE_FULL || cause == SQLITE_NOMEM)
        db->result = cause == SQLITE_FULL ? -ENOSPC : -ENOMEM;
    else
        db->result = -(sqlite3_system_errno(db->handle) ?: EIO);
}

/* Executes `sql`, which comes from sqlite3_mprintf(), and frees it. */
static void run(struct msmonitor_db *db, char *sql)
{
    if (!db->result)
        check(db, sql ? sqlite3_exec(db->handle, sql, NULL, NULL, NULL) : SQLITE_NOMEM);
    sqlite3_free(sql);
}

/* Returns the first column of the first row, or `otherwise`. */
static int64_t step(struct msmonitor_db *db, sqlite3_stmt *statement, int64_t otherwise)
{
    int code = db->result ? SQLITE_DONE : sqlite3_step(statement);
    int64_t value = code == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : otherwise;

    check(db, code);
    sqlite3_reset(statement);
    return value;
}

static int64_t step_with_text(struct msmonitor_db *db, enum statement which, const char *text,
                              int64_t otherwise)
{
    sqlite3_bind_text(db->statements[which], 1, text ?: "", -1, SQLITE_STATIC);
    return step(db, db->statements[which], otherwise);
}

static void add_row(struct msmonitor_db *db, enum statement which, const int64_t *values,
                    size_t count)
{
    for (size_t i = 0; i < count; i++)
        sqlite3_bind_int64(db->statements[which], (int)i + 1, values[i]);
    step(db, db->statements[which], 0);
}

static int64_t string_id(struct msmonitor_db *db, const char *text)
{
    int64_t id = step_with_text(db, FIND_STRING, text, -1);

    if (id >= 0)
        return id;
    step_with_text(db, ADD_STRING, text, 0);
    return sqlite3_last_insert_rowid(db->handle);
}

/* The hash by which Ascend's tools identify a communicator's name. We also use it for hostUid. */
static uint64_t hash_of(const char *text)
{
    uint32_t high = 0, low = 0;

    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        high = high * 29 + *at;
        low = low * 131 + *at;
    }
    return (uint64_t)high << 32 | low;
}

static int64_t global_tid(const activity_t *activity)
{
    return (int64_t)((uint64_t)activity->pid << 32 | activity->tid);
}

/* Ascend's API calls have a layer. An unknown one gets 10000, the id of 'node' in ENUM_API_TYPE. */
static void add_api(struct msmonitor_db *db, const activity_t *call)
{
    const char *layer = call->layer && *call->layer ? call->layer : "node";

    ADD(db, ADD_API, call->start_ns, call->end_ns,
        step_with_text(db, FIND_API_TYPE, strcmp(layer, "hccl") ? layer : "communication", 10000),
        global_tid(call), (int64_t)call->correlation_id, string_id(db, call->name));
}

static void add_task(struct msmonitor_db *db, const activity_t *task, uint64_t connection,
                     int64_t type, int64_t task_id)
{
    ADD(db, ADD_TASK, task->start_ns, task->end_ns, task->device_id, (int64_t)connection, db->tasks,
        db->pid, type, UNKNOWN, task->stream_id, task_id, UNKNOWN);
    db->tasks++;
}

static void add_kernel(struct msmonitor_db *db, const activity_t *kernel)
{
    int64_t type = string_id(db, kernel->type), absent = string_id(db, "N/A");

    ADD(db, ADD_COMPUTE, string_id(db, kernel->name), db->tasks, UNKNOWN, UNKNOWN, type,
        kernel->op_type && *kernel->op_type ? string_id(db, kernel->op_type) : absent, absent);
    add_task(db, kernel, kernel->correlation_id, type, kernel->task_id);
}

static void add_communication(struct msmonitor_db *db, const activity_t *op)
{
    char name[512];

    /* As msMonitor names it: the operation, the group hash's last 3 digits, a serial number, 1. */
    snprintf(name, sizeof(name), "%.400s_%03" PRIu64 "_%" PRIu64 "_1", op->name ?: "",
             hash_of(op->comm_name ?: "") % 1000, op->seq);
    ADD(db, ADD_COMMUNICATION, string_id(db, name), op->start_ns, op->end_ns,
        (int64_t)op->correlation_id, string_id(db, op->comm_name), db->collectives,
        step_with_text(db, FIND_DATA_TYPE, op->data_type, UNKNOWN_DATA_TYPE),
        string_id(db, op->alg_type), (int64_t)op->count, string_id(db, op->name), op->device_id);
    db->collectives++;
}

static void add_marker(struct msmonitor_db *db, const activity_t *marker)
{
    uint64_t connection = marker->id + MARKER_CONNECTIONS;

    if (marker->source_kind == RANKSCOPE_DEVICE)
        add_task(db, marker, connection, string_id(db, "MsTx"), UNKNOWN);
    else
        ADD(db, ADD_MARKER, marker->start_ns, marker->end_ns,
            marker->start_ns == marker->end_ns ? EVENT_INSTANT : EVENT_RANGE, UNKNOWN, UNKNOWN,
            string_id(db, marker->name), global_tid(marker), string_id(db, marker->domain),
            (int64_t)connection);
}

int msmonitor_db_record(struct msmonitor_db *db, const activity_t *activity)
{
    if (activity->kind == RANKSCOPE_API)
        add_api(db, activity);
    else if (activity->kind == RANKSCOPE_KERNEL)
        add_kernel(db, activity);
    else if (activity->kind == RANKSCOPE_COMMUNICATION)
        add_communication(db, activity);
    else if (activity->kind == RANKSCOPE_MARKER)
        add_marker(db, activity);
    else
        ADD(db, ADD_GAP, activity->start_ns, activity->end_ns, string_id(db, activity->source),
            (int64_t)activity->lost);
    return db->result;
}

int msmonitor_db_note(struct msmonitor_db *db, const char *text)
{
    step_with_text(db, ADD_NOTE, text, 0);
    return db->result;
}

int msmonitor_db_commit(struct msmonitor_db *db, uint64_t devices)
{
    run(db, sqlite3_mprintf("DELETE FROM RANK_DEVICE_MAP; DELETE FROM NPU_INFO"));
    if (!devices)
        ADD(db, ADD_DEVICE, db->rank, -1);
    for (; devices; devices &= devices - 1)
        ADD(db, ADD_DEVICE, db->rank, __builtin_ctzll(devices));
    run(db, sqlite3_mprintf("INSERT INTO NPU_INFO SELECT deviceId, 'UNKNOWN' FROM RANK_DEVICE_MAP;"
                            "UPDATE SESSION_TIME_INFO SET endTimeNs = %lld; COMMIT; BEGIN",
                            (long long)clock_ns(CLOCK_REALTIME)));
    return db->result;
}

int msmonitor_db_open(struct msmonitor_db **out, const char *path, const char *host, uint32_t rank,
                      pid_t pid)
{
    struct msmonitor_db *db = *out = calloc(1, sizeof(*db));

    if (!db)
        return -ENOMEM;
    db->rank = rank;
    db->pid = pid;
    check(db,
          sqlite3_open_v2(path, &db->handle, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL));
    run(db, sqlite3_mprintf("%s INSERT INTO HOST_INFO VALUES ('%llu', %Q);"
                            "INSERT INTO SESSION_TIME_INFO VALUES (%lld, 0)",
                            schema, (unsigned long long)hash_of(host), host,
                            (long long)clock_ns(CLOCK_REALTIME)));
    for (size_t i = 0; i < STATEMENT_COUNT && !db->result; i++)
        check(db, sqlite3_prepare_v2(db->handle, statements[i], -1, &db->statements[i], NULL));
    if (db->result)
        return db->result;
    return msmonitor_db_commit(db, 0);
}

void msmonitor_db_free(struct msmonitor_db *db)
{
    if (!db)
        return;
    for (size_t i = 0; i < STATEMENT_COUNT; i++)
        sqlite3_finalize(db->statements[i]);
    sqlite3_close(db->handle);
    free(db);
}
