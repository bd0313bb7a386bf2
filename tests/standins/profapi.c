/* Stands in for the runtime's profiling library: its slots, its commands, and another profiler. */
#include "tests/standins/strict.h"

#define SLOTS 17
#define DEVICES 8

struct command {
    uint64_t switches, high_switches;
    uint32_t device_count, devices[64], model, action, cache, lengths[3];
    char texts[1024 + 4096];
};

struct device_state {
    uint32_t chip, device;
    bool is_open;
};

typedef int32_t (*handler_fn)(uint32_t kind, void *data, uint32_t size);

int32_t MsprofRegisterProfileCallback(int32_t slot, void *function, uint32_t size);
int32_t MsprofRegisterCallback(uint32_t module, handler_fn function);
int32_t profSetProfCommand(void *data, uint32_t size);
uint64_t MsprofSysCycleTime(void);
void standin_set_device(uint32_t device, bool is_open);
void standin_profiler(uint32_t action);
void standin_report(int32_t slot, uint32_t aging, const char *data, size_t size);
void standin_name(uint16_t level, uint32_t type, const char *text);
int standin_report_slots(void);

int64_t standin_started; /* a bit for each device */

static void *slots[SLOTS];
static handler_fn handler;
static bool is_open[DEVICES], is_loaded, profiler_runs;

int standin_report_slots(void)
{
    return !!slots[4] + !!slots[5] + !!slots[9] + !!slots[10];
}

static bool is_in_use(void)
{
    return standin_started || standin_report_slots();
}

static void notify(uint32_t device)
{
    int32_t (*function)(void *, uint32_t) = slots[16];

    if (function)
        REQUIRE(!function(&(struct device_state){0, device, is_open[device]}, 12));
}

void standin_set_device(uint32_t device, bool opens)
{
    is_open[device] = opens;
    notify(device);
}

int32_t MsprofRegisterProfileCallback(int32_t slot, void *function, uint32_t size)
{
    ENTER();
    REQUIRE(slot > 0 && slot < SLOTS && 0x11e30 >> slot & 1 && size == sizeof(function));
    REQUIRE(!function || !profiler_runs);
    slots[slot] = function;
    for (uint32_t device = 0; slot == 16 && device < DEVICES; device++)
        if (is_open[device])
            notify(device);
    return 0;
}

static void send_profilers(uint32_t action)
{
    struct command command = {.action = action, .lengths[2] = 2};

    if (handler)
        REQUIRE(!handler(1, &command, sizeof(command)));
}

int32_t MsprofRegisterCallback(uint32_t module, handler_fn function)
{
    ENTER();
    REQUIRE(function && !handler);
    handler = function;
    for (uint32_t action = 0; profiler_runs && action < 2; action++)
        send_profilers(action);
    return 0;
}

/* The user's own profiler: 0 init, 1 start, 2 stop, 3 finalize. */
void standin_profiler(uint32_t action)
{
    profiler_runs = action == 1;
    send_profilers(action);
}

int32_t profSetProfCommand(void *data, uint32_t size)
{
    const struct command *command = data;
    int64_t bit;

    ENTER();
    is_loaded = true;
    if (!data && !size)
        return -1;
    REQUIRE(data && size == 5424 && command->device_count == 1 && command->model == UINT32_MAX);
    REQUIRE((command->switches & 0x4000821) == 0x4000821 && !command->high_switches);
    REQUIRE(command->devices[0] < DEVICES && !profiler_runs);
    REQUIRE(is_open[command->devices[0]] || command->action == 2);
    REQUIRE(standin_report_slots() == 4 && slots[11] && slots[12]);
    bit = INT64_C(1) << command->devices[0];
    REQUIRE(command->action == (standin_started & bit ? 2 : 1));
    construct();
    standin_started ^= bit;
    return handler ? handler(1, data, size) : 0;
}

/* The real one keeps the choice of clock that its first call finds. */
uint64_t MsprofSysCycleTime(void)
{
    REQUIRE(is_loaded);
    return (uint64_t)clock_ns(CLOCK_MONOTONIC_RAW) / 10;
}

/* Whole records, for slot 4, 5 or 9. */
void standin_report(int32_t slot, uint32_t aging, const char *data, size_t size)
{
    int32_t (*with_size)(uint32_t, const void *, uint32_t) = slots[slot];
    int32_t (*without_size)(uint32_t, const void *) = slots[slot];
    uint32_t step = slot == 9 ? 40 : slot == 4 ? 64 : 256;

    pthread_mutex_lock(&lock);
    for (size_t at = 0; with_size && standin_started && at + step <= size; at += step)
        REQUIRE(!(slot == 9 ? without_size(aging, data + at) : with_size(aging, data + at, step)));
    pthread_mutex_unlock(&lock);
}

/* Registers a type, or with level 0 hashes the text. */
void standin_name(uint16_t level, uint32_t type, const char *text)
{
    int32_t (*name_type)(uint16_t, uint32_t, const char *, size_t) = slots[11];
    uint64_t (*hash)(const char *, size_t) = slots[12];

    if (level && name_type)
        name_type(level, type, text, strlen(text));
    else if (hash)
        hash(text, strlen(text));
}
