/* The live thread: starts, runs and stops a device source as the monitor asks. See live.h. */
#include "ipc/agent/devices/live.h"

#include "ipc/agent/link.h"
#include "ipc/agent/rpc.h"
#include "ipc/agent/writer.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define IDLE_PERIOD_NS (100 * MS_NS)
#define RETRY_NS (10 * SECOND_NS)
#define HUNG_NS (3 * SECOND_NS)
/*
 * The longest that a trainer's thread waits for one vendor call, and for a whole pass. They are
 * long because stopping a source may join a vendor's thread that polls for a second at a time.
 */
#define CALL_TIMEOUT_NS (2 * SECOND_NS)
#define PASS_TIMEOUT_NS (3 * SECOND_NS)
#define RING_TIMEOUT_MS 100
#define MAX_EXIT_HANDLERS 16

struct request {
    enum live_source source;
    uint64_t serial;
    bool is_last, is_exit;
    uint64_t changes, wakes; /* counts of the monitor's requests, and of live_wake() */
};

static struct {
    bool has_thread, must_report;
    struct request wanted, handled; /* only the live thread writes `handled` */
    struct live_status status;
    const char *call; /* the name of the latest vendor call; atomic */
    int64_t call_ns;  /* when that call began, or 0 between passes; atomic */
} * control;
WIPED_ON_FORK(control)

/* The state that only the live thread uses. */
struct worker {
    const struct live_vendor *vendor;
    const struct live_ops *running;
    struct live_status status;
    int64_t retry_ns;
};

static const struct live_vendor *const *vendors;
static pid_t first_pid;
static __thread bool is_live_thread;
static bool has_exit_handler; /* atomic */

/* NOLINTBEGIN(bugprone-reserved-identifier): glibc's, behind C++'s thread_local. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
/* NOLINTEND(bugprone-reserved-identifier) */

bool live_is_forked(void)
{
    return getpid() != first_pid;
}

bool live_is_this_thread(void)
{
    return is_live_thread;
}

void live_note_call(const char *name)
{
    store_release(&control->call, name);
    store_release(&control->call_ns, monotonic_ns());
}

void live_wait_for_room(void)
{
    const struct ring *ring = writer->ring;

    if (load_acquire(&ring->head) - load_acquire(&ring->tail) > writer->mask / 2)
        rankscope_flush(RING_TIMEOUT_MS);
}

static bool call_is_older(int64_t age_ns)
{
    int64_t call_ns = load_acquire(&control->call_ns);

    return call_ns && monotonic_ns() - call_ns >= age_ns;
}

int live_fail(struct live_status *status, enum live_state state, const char *format, ...)
{
    va_list arguments;

    status->state = state;
    va_start(arguments, format);
    vsnprintf(status->reason, sizeof(status->reason), format, arguments);
    va_end(arguments);
    return -ENODEV;
}

void *live_find_library(const char *name)
{
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);

    dlerror();
    return library;
}

int live_bind(void *library, const char *name, const struct live_symbol *symbols,
              struct live_status *status)
{
    for (; symbols->name; symbols++) {
        void *function = dlsym(library, symbols->name);

        if (!function)
            return live_fail(status, LIVE_FAILED, "its %s has no %s()", name, symbols->name);
        memcpy(symbols->place, &function, sizeof(function));
    }
    return 0;
}

/* Tells the monitor of a change. If that fails, the next call tries again. */
static void publish(const struct live_status *status, uint64_t serial)
{
    Rankscope__V1__DeviceReport report = RANKSCOPE__V1__DEVICE_REPORT__INIT;

    control->must_report |= status->state != control->status.state ||
                            status->source != control->status.source ||
                            status->devices != control->status.devices;
    control->status = *status;
    if (!control->must_report)
        return;
    report.serial = serial;
    report.source = (Rankscope__V1__DeviceReport__Source)status->source;
    report.state = (Rankscope__V1__DeviceReport__State)status->state;
    report.reason = (char *)(status->state > LIVE_ON ? status->reason : "");
    report.devices = status->devices;
    control->must_report = rpc_send_notice(&RPC_REQUEST(DEVICE_REPORT, .device_report = &report));
}

static void report_hung_call(void)
{
    struct live_status status = control->status;

    if (!control->wanted.source || !call_is_older(HUNG_NS))
        return;
    live_fail(&status, LIVE_FAILED, "the vendor's %s() has not returned",
              load_acquire(&control->call));
    publish(&status, control->wanted.serial);
}

static void wake(bool waits, bool is_exit)
{
    int64_t deadline_ns = monotonic_ns() + PASS_TIMEOUT_NS;

    if (is_live_thread || live_is_forked() || agent_try_lock(EXIT_LOCK_TIMEOUT_NS))
        return;
    /* Several exit handlers call this, and only the first waits. */
    waits &= !control->wanted.is_exit;
    control->wanted.is_exit |= is_exit;
    uint64_t wakes = ++control->wanted.wakes;
    agent_broadcast();
    while (waits && control->has_thread && control->handled.wakes < wakes &&
           !call_is_older(CALL_TIMEOUT_NS) && monotonic_ns() < deadline_ns)
        agent_wait_until(monotonic_ns() + IDLE_PERIOD_NS);
    agent_unlock();
}

void live_wake(bool waits)
{
    wake(waits, false);
}

static void on_exit_call(void)
{
    wake(true, true);
}

/*
 * Stops the source before exit() destroys the vendor's C++ objects. An atexit() handler would run
 * after the destructors of objects made later, but this thread-local destructor runs first.
 */
static void on_main_thread_exit(void *unused)
{
    if (load_acquire(&has_exit_handler))
        on_exit_call();
}

/* A fallback for on_main_thread_exit(): the handler runs before the destructors added so far. */
static void stop_before_vendor_exits(void)
{
    static unsigned handlers;

    if (handlers < MAX_EXIT_HANDLERS && !atexit(on_exit_call))
        handlers++;
}

static void stop(struct worker *worker)
{
    if (worker->running)
        worker->running->stop();
    worker->running = NULL;
}

/* Finds the first vendor that has the source, and whose runtime the process has loaded. */
static int find_vendor(struct worker *worker, enum live_source source)
{
    error_text missing = {""};

    for (const struct live_vendor *const *row = vendors; *row; row++) {
        if (source != LIVE_AUTO && !(*row)->sources[source])
            continue;
        worker->vendor = *row;
        if (live_find_library(worker->vendor->runtime_library))
            return 0;
        const error_text earlier = missing;
        error_format(&missing, "%s%sthe %s runtime (%s)", earlier.text, *earlier.text ? " or " : "",
                     worker->vendor->name, worker->vendor->runtime_library);
    }
    return live_fail(&worker->status, LIVE_ABSENT, "it has not loaded %s", missing.text);
}

static void start(struct worker *worker, enum live_source source)
{
    struct live_status *status = &worker->status;

    if (find_vendor(worker, source))
        return;
    if (live_is_forked()) {
        live_fail(status, LIVE_FAILED,
                  "it was forked, and the device may be its parent's; start ranks with "
                  "spawn or torchrun");
        return;
    }
    if (!has_exit_handler)
        store_release(&has_exit_handler, !atexit(on_exit_call));
    if (worker->vendor->prepare && worker->vendor->prepare(&source, status))
        return;
    while (!worker->vendor->sources[source])
        source++;
    status->state = LIVE_ON;
    status->source = source;
    worker->running = worker->vendor->sources[source];
    if (!worker->running->start(status))
        stop_before_vendor_exits();
}

static void make_pass(struct worker *worker, const struct request *request)
{
    struct live_status *status = &worker->status;
    enum live_source source = request->is_exit ? LIVE_NONE : request->source;
    bool is_changed = request->changes != control->handled.changes;
    bool is_woken = request->wakes != control->handled.wakes;
    bool keeps_source = worker->running && (source == LIVE_AUTO || source == status->source);
    enum live_flush flush = is_changed || is_woken ? FLUSH_NOW : FLUSH_ROUTINE;
    enum live_state before = status->state;

    if (source != control->handled.source && !keeps_source) {
        stop(worker);
        status->state = before = LIVE_OFF;
        status->has_other_user = false;
    }
    if (!source)
        return;
    if (is_changed && request->is_last)
        flush = FLUSH_LAST;
    bool retries_soon = before == LIVE_OFF || before == LIVE_ABSENT || status->retries_soon;
    if (worker->running) {
        if (!worker->vendor->check || !worker->vendor->check(status))
            worker->running->run(status, flush);
    } else if (is_woken || retries_soon || monotonic_ns() >= worker->retry_ns) {
        start(worker, source);
    }
    if (status->state == LIVE_ON && before == LIVE_WAITING)
        stop_before_vendor_exits();
    if (status->state == LIVE_ON || status->state == LIVE_WAITING)
        return;
    stop(worker);
    if (status->state != before || monotonic_ns() >= worker->retry_ns)
        worker->retry_ns = monotonic_ns() + RETRY_NS;
}

static bool has_new_request(void)
{
    return control->wanted.changes != control->handled.changes ||
           control->wanted.wakes != control->handled.wakes;
}

static void *run_live(void *unused)
{
    struct worker worker = {0};

    is_live_thread = true;
    pthread_setname_np(pthread_self(), "rankscope-npu");
    agent_lock();
    do {
        const struct request request = control->wanted;

        agent_unlock();
        make_pass(&worker, &request);
        store_release(&control->call_ns, 0);
        agent_lock();
        control->must_report |= request.changes != control->handled.changes;
        control->handled = request;
        agent_broadcast();
        /* Do not report the stop at exit, so the monitor sees the source as on to the end. */
        if (request.is_exit)
            break;
        publish(&worker.status, request.serial);
        int64_t next_ns =
            monotonic_ns() + (worker.running ? worker.running->period_ns : IDLE_PERIOD_NS);
        while (request.source && !has_new_request() && !agent_wait_until(next_ns))
            continue;
    } while (control->handled.source || has_new_request());
    control->has_thread = false;
    agent_unlock();
    return NULL;
}

static void on_state(const Rankscope__V1__AgentState *wanted)
{
    enum live_source source = (enum live_source)wanted->device;
    uint64_t serial = wanted->device_serial;
    struct live_status status = {0};

    /* A newer monitor may know more sources. */
    source = source < LIVE_SOURCE_COUNT ? source : LIVE_AUTO;
    if (source == control->wanted.source && serial == control->wanted.serial)
        return;
    control->wanted.source = source;
    control->wanted.serial = serial;
    control->wanted.is_last = wanted->device_is_ending;
    control->wanted.changes++;
    control->must_report |= call_is_older(HUNG_NS);
    agent_broadcast();
    report_hung_call();
    if (!source || control->has_thread || control->wanted.is_exit)
        return;
    int result = agent_start_thread(run_live);
    control->has_thread = !result;
    if (result) {
        live_fail(&status, LIVE_FAILED, "cannot start a thread: %s", strerror(-result));
        control->must_report = true;
        publish(&status, serial);
    }
}

void live_init(const struct live_vendor *const *table)
{
    static struct link_listener listener = {.on_state = on_state, .on_idle = report_hung_call};

    vendors = table;
    first_pid = getpid();
    if (__cxa_thread_atexit_impl && gettid() == first_pid)
        __cxa_thread_atexit_impl(on_main_thread_exit, NULL, &first_pid);
    link_listen(&listener);
}
