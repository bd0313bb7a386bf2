/* A test double for Ascend's libprofapi.so: records each report, and passes it to a collector. */
#define RANKSCOPE_DECLARE_MSPROF
#include "ipc/agent/devices/ascend/runtime_abi.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <pthread.h>
#include <rankscope/device.h>
#include <rankscope/reporter_double.h>

#define MAX_RECORDED_BYTES (256 * MIB)
#define MAX_HANDLERS 64
#define MAX_LEGACY_BYTES (64 * KIB)
#define KIND_REPORTER 2

typedef int32_t (*handler_fn)(uint32_t kind, void *data, uint32_t length);

struct text {
    struct entry entry;
    const char *text;
};

/* `lock` guards `state`, and is not held while a function of the test runs. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    struct functions {
        int32_t (*report)(uint32_t module, uint32_t operation, void *data, uint32_t length);
        uint64_t (*hash)(const char *text, size_t length);
        uint64_t (*read_counter)(void);
        void *slots[SLOT_COUNT];
    } functions;
    struct control {
        handler_fn handlers[MAX_HANDLERS];
        size_t handler_count;
        bool has_command;
        uint64_t command[COMMAND_BYTES / sizeof(uint64_t)];
        struct rankscope_device_state devices[RANKSCOPE_MAX_DEVICES];
    } control;
    struct arena arena;
    struct table hashes, types;
    struct buffer reports; /* of pointers into the arena */
    size_t hash_count, unrecorded;
} state;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

#define LOCKED(statement)                                                                          \
    do {                                                                                           \
        take_lock();                                                                               \
        statement;                                                                                 \
        drop_lock();                                                                               \
    } while (0)

__attribute__((constructor)) static void on_load(void)
{
    arena_init(&state.arena, MAX_RECORDED_BYTES);
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

static size_t read_count(const size_t *place)
{
    size_t count;

    LOCKED(count = *place);
    return count;
}

static struct functions functions(void)
{
    struct functions copy;

    LOCKED(copy = state.functions);
    return copy;
}

static void record_locked(struct rankscope_double_report report)
{
    struct rankscope_double_report *copy = arena_alloc(&state.arena, sizeof(*copy) + report.length);

    if (copy) {
        *copy = report;
        copy->data = memcpy(copy + 1, report.data, report.length);
    }
    if (!copy || !buffer_append(&state.reports, (void *)&copy, sizeof(void *)))
        state.unrecorded++;
}

static void store_text_locked(struct table *table, uint64_t key, const char *text, size_t length)
{
    struct text *known = table_find(table, &key, sizeof(key));

    length = strnlen(text, length);
    if (known && !strncmp(known->text, text, length) && !known->text[length])
        return;
    char *copy = arena_alloc(&state.arena, length + 1);
    if (copy && !known)
        known = table_add(table, &key, sizeof(key), sizeof(*known));
    if (!copy || !known) {
        state.unrecorded++;
        return;
    }
    *(char *)mempcpy(copy, text, length) = '\0';
    known->text = copy;
}

static const char *find_text(const struct table *table, uint64_t key)
{
    take_lock();
    const struct text *known = table_find(table, &key, sizeof(key));
    const char *text = known ? known->text : NULL;
    drop_lock();
    return text;
}

static int32_t take_record(uint32_t module, uint32_t operation, uint32_t aging, const void *record,
                           uint32_t length)
{
    static const int slots[] = {SLOT_API, SLOT_EVENT, SLOT_COMPACT, SLOT_ADDITIONAL};
    const struct functions now = functions();
    void *slot = now.slots[slots[operation - RANKSCOPE_REPORTER_API]];
    int32_t result = RANKSCOPE_REPORT_OK;

    if (!record)
        return RANKSCOPE_REPORT_REFUSED;
    LOCKED(record_locked((struct rankscope_double_report){.module = module,
                                                          .operation = operation,
                                                          .aging = aging,
                                                          .length = length,
                                                          .data = record}));
    if (slot && operation < RANKSCOPE_REPORTER_COMPACT)
        result = ((int32_t(*)(uint32_t, const void *))slot)(aging, record);
    else if (slot)
        result = ((int32_t(*)(uint32_t, const void *, uint32_t))slot)(aging, record, length);
    return now.report && !result ? now.report(module, operation, (void *)record, length) : result;
}

int32_t MsprofReportApi(uint32_t aging, const void *record)
{
    return take_record(0, RANKSCOPE_REPORTER_API, aging, record, RANKSCOPE_API_BYTES);
}

int32_t MsprofReportEvent(uint32_t aging, const void *record)
{
    return take_record(0, RANKSCOPE_REPORTER_EVENT, aging, record, RANKSCOPE_API_BYTES);
}

int32_t MsprofReportCompactInfo(uint32_t aging, const void *record, uint32_t length)
{
    return take_record(0, RANKSCOPE_REPORTER_COMPACT, aging, record, length);
}

int32_t MsprofReportAdditionalInfo(uint32_t aging, const void *record, uint32_t length)
{
    return take_record(0, RANKSCOPE_REPORTER_ADDITIONAL, aging, record, length);
}

static int record_tagged(uint32_t module, const struct rankscope_reporter_data *given)
{
    struct rankscope_double_report report = {
        .module = module, .aging = 1, .length = given->length, .data = given->data};

    if (!given->data || given->length > MAX_LEGACY_BYTES)
        return -EINVAL;
    memcpy(report.tag, given->tag, strnlen(given->tag, sizeof(report.tag) - 1));
    LOCKED(record_locked(report));
    return 0;
}

int32_t MsprofReportData(uint32_t module, uint32_t operation, void *data, uint32_t length)
{
    const struct functions now = functions();
    struct rankscope_reporter_hash *hash = data;

    if (operation > RANKSCOPE_REPORTER_ADDITIONAL)
        return RANKSCOPE_REPORT_REFUSED;
    if (operation >= RANKSCOPE_REPORTER_API)
        return take_record(module, operation, 1, data, length);
    if (operation == RANKSCOPE_REPORTER_REPORT) {
        if (!data || length != sizeof(struct rankscope_reporter_data) ||
            record_tagged(module, data))
            return RANKSCOPE_REPORT_REFUSED;
    } else if (operation == RANKSCOPE_REPORTER_HASH) {
        if (!hash || length != sizeof(*hash))
            return RANKSCOPE_REPORT_REFUSED;
        hash->id = MsprofGetHashId(hash->text, hash->length);
    } else if (operation == RANKSCOPE_REPORTER_MAX_LENGTH) {
        if (!data || length < sizeof(uint32_t))
            return RANKSCOPE_REPORT_REFUSED;
        *(uint32_t *)data = MAX_LEGACY_BYTES;
    }
    return now.report ? now.report(module, operation, data, length) : RANKSCOPE_REPORT_OK;
}

int32_t MsprofRegTypeInfo(uint16_t level, uint32_t type, const char *name)
{
    int32_t (*slot)(uint16_t, uint32_t, const char *, size_t) = functions().slots[SLOT_TYPE];

    if (!name)
        return RANKSCOPE_REPORT_REFUSED;
    LOCKED(store_text_locked(&state.types, (uint64_t)level << 32 | type, name, strlen(name)));
    return slot ? slot(level, type, name, strlen(name)) : RANKSCOPE_REPORT_OK;
}

uint64_t MsprofGetHashId(const char *text, size_t length)
{
    const struct functions now = functions();
    uint64_t (*slot)(const char *, size_t) = now.slots[SLOT_HASH];
    uint64_t id = slot ? slot(text, length) : name_hash(text, length);

    if (now.hash)
        id = now.hash(text, length);
    take_lock();
    state.hash_count++;
    if (text && length)
        store_text_locked(&state.hashes, id, text, length);
    drop_lock();
    return id;
}

uint64_t MsprofStr2Id(const char *text, size_t length) __attribute__((alias("MsprofGetHashId")));

uint64_t MsprofSysCycleTime(void)
{
    uint64_t (*read_counter)(void) = functions().read_counter;

    return read_counter ? read_counter() : (uint64_t)clock_ns(CLOCK_MONOTONIC_RAW);
}

int32_t MsprofRegisterCallback(uint32_t module, handler_fn handler)
{
    size_t at = 0;

    if (!handler)
        return RANKSCOPE_REPORT_REFUSED;
    take_lock();
    while (at < state.control.handler_count && state.control.handlers[at] != handler)
        at++;
    if (at == state.control.handler_count && at < MAX_HANDLERS)
        state.control.handlers[state.control.handler_count++] = handler;
    struct control control = state.control;
    drop_lock();
    if (at == MAX_HANDLERS)
        return RANKSCOPE_REPORT_REFUSED;
    handler(KIND_REPORTER, (void *)MsprofReportData, sizeof(void *));
    if (control.has_command)
        handler(KIND_COMMAND, control.command, sizeof(control.command));
    return RANKSCOPE_REPORT_OK;
}

int32_t profSetProfCommand(void *command, uint32_t length)
{
    if (!command || length != COMMAND_BYTES)
        return RANKSCOPE_REPORT_REFUSED;
    take_lock();
    memcpy(state.control.command, command, length);
    state.control.has_command = true;
    struct control control = state.control;
    drop_lock();
    for (size_t i = 0; i < control.handler_count; i++)
        control.handlers[i](KIND_COMMAND, command, length);
    return RANKSCOPE_REPORT_OK;
}

static int32_t notify_device(struct rankscope_device_state device)
{
    int32_t (*slot)(void *, uint32_t) = functions().slots[SLOT_DEVICE];

    return slot ? slot(&device, sizeof(device)) : RANKSCOPE_REPORT_OK;
}

int32_t MsprofRegisterProfileCallback(int32_t slot, void *function, uint32_t length)
{
    struct control control;

    if (slot < 0 || slot >= SLOT_COUNT)
        return RANKSCOPE_REPORT_REFUSED;
    LOCKED(state.functions.slots[slot] = function; control = state.control);
    for (size_t i = 0; slot == SLOT_DEVICE && i < COUNT_OF(control.devices); i++)
        if (control.devices[i].is_open)
            notify_device(control.devices[i]);
    return RANKSCOPE_REPORT_OK;
}

int32_t MsprofNotifySetDevice(uint32_t chip_id, uint32_t device_id, bool is_open)
{
    const struct rankscope_device_state device = {chip_id, device_id, is_open};

    if (device_id >= RANKSCOPE_MAX_DEVICES)
        return RANKSCOPE_REPORT_REFUSED;
    LOCKED(state.control.devices[device_id] = device);
    return notify_device(device);
}

void rankscope_double_set_report(int32_t (*report)(uint32_t module, uint32_t operation, void *data,
                                                   uint32_t length))
{
    LOCKED(state.functions.report = report; state.hash_count = 0);
}

void rankscope_double_set_hash(uint64_t (*hash)(const char *text, size_t length))
{
    LOCKED(state.functions.hash = hash);
}

void rankscope_double_set_clock(uint64_t (*read_counter)(void))
{
    LOCKED(state.functions.read_counter = read_counter);
}

size_t rankscope_double_hash_count(void)
{
    return read_count(&state.hash_count);
}

const char *rankscope_double_hashed_text(uint64_t id)
{
    return find_text(&state.hashes, id);
}

const char *rankscope_double_type_name(uint16_t level, uint32_t type)
{
    return find_text(&state.types, (uint64_t)level << 32 | type);
}

size_t rankscope_double_report_count(void)
{
    return read_count(&state.reports.size) / sizeof(void *);
}

const struct rankscope_double_report *rankscope_double_report(size_t index)
{
    const struct rankscope_double_report *report = NULL;

    take_lock();
    if (index < BUFFER_COUNT(&state.reports, void *))
        report = ((void **)state.reports.data)[index];
    drop_lock();
    return report;
}

size_t rankscope_double_unrecorded(void)
{
    return read_count(&state.unrecorded);
}

void rankscope_double_reset(void)
{
    take_lock();
    arena_release(&state.arena);
    table_clear(&state.hashes);
    table_clear(&state.types);
    buffer_free(&state.reports);
    memset(&state, 0, sizeof(state));
    arena_init(&state.arena, MAX_RECORDED_BYTES);
    drop_lock();
}
