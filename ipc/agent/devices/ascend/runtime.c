/* Switches the Ascend runtime's reports on and off, and detects other profilers that do so. */
#include "ipc/agent/devices/ascend/private.h"

#include <dlfcn.h>
#include <poll.h>

/* The bits that switch on reports of ACL calls, HCCL, runtime calls, task times and task tracks. */
#define SWITCHES UINT64_C(0x4000921)
#define NO_MODEL UINT32_MAX
#define MODULE_PROFILING 31
#define REPLAY_MS 100
#define PROFILER_LIBRARY "libprofimpl.so"

enum action {
    ACTION_INIT,
    ACTION_START,
    ACTION_STOP,
    ACTION_FINALIZE,
    ACTION_SUBSCRIBE,
    ACTION_UNSUBSCRIBE,
};

struct command {
    uint64_t switches, high_switches;
    uint32_t device_count, devices[64], model, action, cache;
    uint32_t path_length, storage_limit, options_length;
    char path[1024], options[4096];
};

_Static_assert(sizeof(struct command) == COMMAND_BYTES, "the vendor checks the size");

enum other_profiler {
    OTHER_NONE,
    OTHER_PREPARED, /* the vendor's profiler, between its init and its finalize */
    OTHER_RUNNING,  /* the vendor's profiler, between its start and its stop */
    OTHER_COLLECTOR /* a profiler that fills the slots as we do; its commands have no options */
};

static struct {
    int32_t (*MsprofRegisterProfileCallback)(int32_t slot, void *function, uint32_t size);
    int32_t (*MsprofRegisterCallback)(uint32_t module, int32_t (*)(uint32_t, void *, uint32_t));
    int32_t (*profSetProfCommand)(void *command, uint32_t size);
    uint64_t (*MsprofSysCycleTime)(void);
} runtime;

static bool is_found, has_slots, has_device_slot;
static enum other_profiler other; /* this and `expects_collector` are atomic */
static bool expects_collector;

static enum other_profiler state_after(const struct command *command, enum other_profiler before)
{
    switch (command->action) {
    case ACTION_INIT:
        return before ? before : OTHER_PREPARED;
    case ACTION_START:
        return command->options_length ? OTHER_RUNNING : OTHER_COLLECTOR;
    case ACTION_SUBSCRIBE:
        return OTHER_RUNNING;
    case ACTION_STOP:
    case ACTION_UNSUBSCRIBE:
        return before == OTHER_RUNNING || before == OTHER_PREPARED ? OTHER_PREPARED : OTHER_NONE;
    case ACTION_FINALIZE:
        return OTHER_NONE;
    default:
        return before;
    }
}

/* Runs on another profiler's thread, and holds it until we have freed the slots and channels. */
static int32_t on_command(uint32_t kind, void *data, uint32_t size)
{
    enum other_profiler before = load_acquire(&other);

    if (kind != KIND_COMMAND || !data || size < offsetof(struct command, path))
        return 0;
    if (live_is_this_thread() && is_found) /* our own command */
        return 0;
    enum other_profiler after = state_after(data, before);
    if (after == before || (after == OTHER_COLLECTOR && load_acquire(&expects_collector)))
        return 0;
    store_release(&other, after);
    live_wake(before == OTHER_NONE);
    return 0;
}

int runtime_find(struct live_status *status)
{
    static const struct live_symbol symbols[] = {
        {LIVE_SYMBOL(runtime, MsprofRegisterProfileCallback)},
        {LIVE_SYMBOL(runtime, MsprofRegisterCallback)},
        {LIVE_SYMBOL(runtime, profSetProfCommand)},
        {LIVE_SYMBOL(runtime, MsprofSysCycleTime)},
        {NULL, NULL},
    };

    if (is_found)
        return 0;
    if (live_bind(live_find_library(RUNTIME_LIBRARY), RUNTIME_LIBRARY, symbols, status))
        return -ENODEV;
    int result = LIVE_CALL(runtime, MsprofRegisterCallback, MODULE_PROFILING, on_command);
    if (result)
        return live_fail(status, LIVE_FAILED, "MsprofRegisterCallback() gave %d", result);
    /* If a profiler is already running, wait for a vendor's thread to replay its last command. */
    if (live_find_library(PROFILER_LIBRARY))
        poll(NULL, 0, REPLAY_MS);
    is_found = true;
    return 0;
}

/* Commands come too late: aclprofInit() sends none, and aclprofStart() opens the channels first. */
static bool profiler_is_prepared(void)
{
    static bool (*is_inited)(void);
    void *library = is_inited ? NULL : live_find_library(PROFILER_LIBRARY);

    if (library)
        is_inited = dlsym(library, "ProfIsInited");
    live_note_call("ProfIsInited");
    return is_inited && is_inited();
}

static int check_free(struct live_status *status)
{
    if (load_acquire(&other) || profiler_is_prepared())
        return live_fail(status, LIVE_BUSY, "another profiler is running in the process");
    return 0;
}

int runtime_check(struct live_status *status)
{
    status->has_other_user |= load_acquire(&other) == OTHER_COLLECTOR;
    int result = check_free(status);
    status->retries_soon = result != 0;
    return result;
}

int runtime_check_running(struct live_status *status)
{
    int result = runtime_check(status);
    enum other_profiler now = load_acquire(&other);

    /* The vendor's profiler sends its commands after it has opened the channels. */
    if (result && (now == OTHER_PREPARED || now == OTHER_RUNNING))
        live_fail(status, LIVE_BUSY,
                  "another profiler is running in the process; it started before the source gave "
                  "way, so its own profile may lack the device's tasks");
    return result;
}

void runtime_expect_collector(bool is_ours)
{
    store_release(&expects_collector, is_ours);
}

static int fill_slot(int32_t slot, void *function)
{
    return LIVE_CALL(runtime, MsprofRegisterProfileCallback, slot, function, sizeof(function));
}

int runtime_watch_devices(struct live_status *status)
{
    reporter_watch_devices();
    has_device_slot = true;
    int result = fill_slot(SLOT_DEVICE, (void *)rankscope_report_device);
    if (result)
        return live_fail(status, LIVE_FAILED,
                         "the runtime does not say which devices are open (%d)", result);
    return 0;
}

static int send_command(enum action action, uint32_t device)
{
    struct command command = {.switches = SWITCHES,
                              .device_count = 1,
                              .devices = {device},
                              .model = NO_MODEL,
                              .action = action};

    return LIVE_CALL(runtime, profSetProfCommand, &command, sizeof(command));
}

/* SLOT_USES_COUNTER is left alone: a later profiler relies on the runtime's own choice of clock. */
static bool is_report_slot(const struct rankscope_reporter_slot *row)
{
    return row->slot != SLOT_DEVICE && row->slot != SLOT_USES_COUNTER;
}

static int take_slots(struct live_status *status)
{
    /*
     * The runtime's first time stamp fixes its clock for good, so the library that chooses the
     * clock must be loaded before then. Any command loads that library; this empty one does no
     * more.
     */
    LIVE_CALL(runtime, profSetProfCommand, NULL, 0);
    if (rankscope_reporter_clock(runtime.MsprofSysCycleTime, 0))
        return live_fail(status, LIVE_FAILED, "the runtime's clock stands still");
    has_slots = true;
    for (const struct rankscope_reporter_slot *row = rankscope_reporter_slots(); row->function;
         row++)
        if (is_report_slot(row) && fill_slot(row->slot, row->function))
            return live_fail(status, LIVE_FAILED, "the runtime refuses a collector in slot %d",
                             row->slot);
    return 0;
}

int runtime_start(uint32_t device, struct live_status *status)
{
    if (check_free(status))
        return -ENODEV;
    if (!has_slots && take_slots(status))
        return -ENODEV;
    int result = send_command(ACTION_START, device);
    if (result)
        return live_fail(status, LIVE_FAILED, "profSetProfCommand() gave %d for device %u", result,
                         device);
    return 0;
}

void runtime_stop(uint32_t device)
{
    /* A stop would also end the reports of a profiler that has started since. */
    if (load_acquire(&other) <= OTHER_PREPARED)
        send_command(ACTION_STOP, device);
}

void runtime_release(void)
{
    /* A slot holds one function, so another collector has already replaced ours. */
    bool are_ours = load_acquire(&other) != OTHER_COLLECTOR;

    /* Keep the name slots filled: each text is hashed only once, and our next start needs it. */
    for (const struct rankscope_reporter_slot *row = rankscope_reporter_slots(); row->function;
         row++) {
        bool is_name_slot = row->slot == SLOT_TYPE || row->slot == SLOT_HASH;

        if (has_slots && are_ours && is_report_slot(row) && !is_name_slot)
            fill_slot(row->slot, NULL);
    }
    if (has_device_slot && are_ours)
        fill_slot(SLOT_DEVICE, NULL);
    has_slots = has_device_slot = false;
}
