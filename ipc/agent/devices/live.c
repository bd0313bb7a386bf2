/* The thread that starts, runs and stops a live device source as the monitor asks. */
#include "ipc/agent/devices/live.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define LOOK_AGAIN_NS (100 * MS_NS)
#define TRY_AGAIN_NS (10 * SECOND_NS)
#define HUNG_NS (3 * SECOND_NS)
/*
 * A trainer's thread waits so long for one vendor call, and for all of them. msptiUnsubscribe()
 * joins a thread that polls the driver for a second at a time.
 */
#define CALL_PATIENCE_NS (2 * SECOND_NS)
#define PATIENCE_NS (3 * SECOND_NS)
#define RING_PATIENCE_MS 100
#define MAX_EXIT_HANDLERS 16

struct request {
    enum live_source source;
    uint64_t serial;
    bool is_last, is_exit;
    uint64_t asks, wakes; /* how many there have been */
};

/* Under the agent's lock, except where it says otherwise. */
static struct control {
    uint32_t life; /* the agent's; in a forked child the rest is the parent's */
    bool has_thread, must_report;
    struct request wanted, met;
    struct live_status status;
    const char *call; /* these two are atomic */
    int64_t call_ns;  /* 0 between passes */
} control;

struct worker {
    const struct live_ops *running;
    struct live_status status;
    struct request met;
    int64_t retry_ns;
    bool has_rival;
    bool leaves_mspti; /* it has another user, whose next subscription must not fail */
};

static pid_t first_pid;
static const char *profiler_variable;
static __thread bool is_live_thread;
static bool has_exit_handler; /* atomic */

static void on_main_thread_exit(void *unused);

/* NOLINTBEGIN(bugprone-reserved-identifier): glibc's, behind C++'s thread_local. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
/* NOLINTEND(bugprone-reserved-identifier) */

/* The environment is read now, since later another thread may be changing it. */
__attribute__((constructor)) static void on_load(void)
{
    const char *mode = getenv("PROFILING_MODE"), *config = getenv("PROFILER_SAMPLECONFIG");

    first_pid = getpid();
    if (__cxa_thread_atexit_impl && gettid() == first_pid)
        __cxa_thread_atexit_impl(on_main_thread_exit, NULL, &first_pid);
    if (config && *config)
        profiler_variable = "PROFILER_SAMPLECONFIG";
    else if (mode && *mode && strcasecmp(mode, "false") != 0)
        profiler_variable = "PROFILING_MODE";
}

bool live_is_forked(void)
{
    return getpid() != first_pid;
}

bool live_is_this_thread(void)
{
    return is_live_thread;
}

void live_calling(const char *name)
{
    store_release(&control.call, name);
    store_release(&control.call_ns, monotonic_ns());
}

void live_make_room(void)
{
    const struct ring *ring = agent->ring;

    if (load_acquire(&ring->head) - load_acquire(&ring->tail) > agent->mask / 2)
        rankscope_flush(RING_PATIENCE_MS);
}

static bool call_is_older(int64_t age_ns)
{
    int64_t call_ns = load_acquire(&control.call_ns);

    return call_ns && monotonic_ns() - call_ns >= age_ns;
}

bool live_fail(struct live_status *status, enum live_state state, const char *format, ...)
{
    va_list arguments;

    status->state = state;
    va_start(arguments, format);
    vsnprintf(status->reason, sizeof(status->reason), format, arguments);
    va_end(arguments);
    return false;
}

static void publish(const struct live_status *status, uint64_t serial)
{
    control.must_report |= status->state != control.status.state ||
                           status->source != control.status.source ||
                           status->devices != control.status.devices;
    control.status = *status;
    if (control.must_report && link_report_device(status, serial))
        control.must_report = false;
}

void live_watch(void)
{
    struct live_status status = control.status;

    if (control.life != agent->life || !control.wanted.source || !call_is_older(HUNG_NS))
        return;
    live_fail(&status, LIVE_FAILED, "the vendor's %s() has not returned",
              load_acquire(&control.call));
    publish(&status, control.wanted.serial);
}

static void wake(bool waits, bool is_exit)
{
    int64_t deadline_ns = monotonic_ns() + PATIENCE_NS;
    uint64_t wakes;

    if (is_live_thread || live_is_forked() || !agent_lock_in_time())
        return;
    /* There are several exit handlers, and one wait for all of them. */
    waits &= !control.wanted.is_exit;
    control.wanted.is_exit |= is_exit;
    wakes = ++control.wanted.wakes;
    pthread_cond_broadcast(&agent->changed);
    while (waits && control.has_thread && control.met.wakes < wakes &&
           !call_is_older(CALL_PATIENCE_NS) && monotonic_ns() < deadline_ns)
        agent_wait_until(monotonic_ns() + LOOK_AGAIN_NS);
    pthread_mutex_unlock(&agent->lock);
}

void live_wake(void)
{
    wake(false, false);
}

void live_settle(void)
{
    wake(true, false);
}

static void on_exit_call(void)
{
    wake(true, true);
}

/*
 * The vendor's libraries make their C++ objects at first use, which may be hours after the start,
 * and exit() destroys the newest first. But before any of them it destroys its thread's own.
 */
static void on_main_thread_exit(void *unused)
{
    if (load_acquire(&has_exit_handler))
        on_exit_call();
}

/* For where another thread loaded the agent, or exits: this precedes the objects made so far. */
static void stop_before_vendor_exits(void)
{
    static unsigned handlers;

    if (handlers < MAX_EXIT_HANDLERS && !atexit(on_exit_call))
        handlers++;
}

static bool is_running(const struct live_status *status)
{
    return status->state == LIVE_ON || status->state == LIVE_WAITING;
}

static void stop(struct worker *worker)
{
    if (worker->running)
        worker->running->stop();
    worker->running = NULL;
}

static bool may_start(struct live_status *status)
{
    if (!live_find_library(RUNTIME_LIBRARY))
        return live_fail(status, LIVE_ABSENT,
                         "it has not loaded the Ascend runtime (" RUNTIME_LIBRARY ")");
    if (live_is_forked())
        return live_fail(status, LIVE_FAILED,
                         "it was forked, and the device may be its parent's; start ranks with "
                         "spawn or torchrun");
    if (profiler_variable)
        return live_fail(status, LIVE_BUSY, "%s is set, so the device is the vendor's profiler's",
                         profiler_variable);
    if (!has_exit_handler)
        store_release(&has_exit_handler, !atexit(on_exit_call));
    return runtime_find(status);
}

static bool has_the_runtime(struct worker *worker)
{
    worker->has_rival = !runtime_is_free(&worker->status);
    if (worker->has_rival && worker->running && runtime_has_late_rival())
        live_fail(&worker->status, LIVE_BUSY,
                  "another profiler is running in the process; it started before the source gave "
                  "way, so its own profile may lack the device's tasks");
    return !worker->has_rival;
}

static void start(struct worker *worker, enum live_source source)
{
    struct live_status *status = &worker->status;

    if (!may_start(status) || !has_the_runtime(worker))
        return;
    if (source == LIVE_AUTO)
        source = live_find_library(MSPTI_LIBRARY) ? LIVE_MSPTI : LIVE_DRIVER;
    status->source = source;
    if (source == LIVE_MSPTI && worker->leaves_mspti) {
        live_fail(status, LIVE_BUSY, "another profiler in the process uses MSPTI");
        return;
    }
    worker->running = source == LIVE_MSPTI ? &live_mspti : &live_driver;
    worker->running->start(status);
    worker->leaves_mspti |= source == LIVE_MSPTI && status->state == LIVE_BUSY;
    if (is_running(status))
        stop_before_vendor_exits();
}

static void make_pass(struct worker *worker, const struct request *request)
{
    enum live_source source = request->is_exit ? LIVE_NONE : request->source;
    bool is_asked = request->asks != worker->met.asks;
    bool is_woken = request->wakes != worker->met.wakes;
    struct live_status *status = &worker->status;
    enum live_state before = status->state;

    if (source != worker->met.source &&
        !(worker->running && (source == LIVE_AUTO || source == status->source))) {
        stop(worker);
        status->state = before = LIVE_OFF;
        worker->leaves_mspti = false;
    }
    worker->met = *request;
    if (!source)
        return;
    worker->leaves_mspti |= runtime_has_collector();
    if (worker->running && has_the_runtime(worker))
        worker->running->run(status, is_asked && request->is_last ? FLUSH_LAST
                                     : is_asked || is_woken       ? FLUSH_NOW
                                                                  : FLUSH_ROUTINE);
    else if (!worker->running &&
             (status->state == LIVE_OFF || status->state == LIVE_ABSENT || is_woken ||
              worker->has_rival || monotonic_ns() >= worker->retry_ns))
        start(worker, source);
    if (status->state == LIVE_ON && before == LIVE_WAITING)
        stop_before_vendor_exits();
    if (is_running(status))
        return;
    stop(worker);
    if (status->state != before || monotonic_ns() >= worker->retry_ns)
        worker->retry_ns = monotonic_ns() + TRY_AGAIN_NS;
}

static bool has_news(void)
{
    return control.wanted.asks != control.met.asks || control.wanted.wakes != control.met.wakes;
}

static void *run_live(void *unused)
{
    struct worker worker = {0};

    is_live_thread = true;
    pthread_setname_np(pthread_self(), "rankscope-npu");
    pthread_mutex_lock(&agent->lock);
    do {
        const struct request request = control.wanted;
        int64_t next_ns;

        pthread_mutex_unlock(&agent->lock);
        make_pass(&worker, &request);
        store_release(&control.call_ns, 0);
        pthread_mutex_lock(&agent->lock);
        control.must_report |= request.asks != control.met.asks;
        control.met = request;
        pthread_cond_broadcast(&agent->changed);
        /* To the monitor, a source that ran until the exit was on for all of the trainer's time. */
        if (request.is_exit)
            break;
        publish(&worker.status, request.serial);
        next_ns = monotonic_ns() + (worker.running ? worker.running->period_ns : LOOK_AGAIN_NS);
        while (request.source && !has_news() && agent_wait_until(next_ns))
            continue;
    } while (control.met.source || has_news());
    control.has_thread = false;
    pthread_mutex_unlock(&agent->lock);
    return NULL;
}

void live_ask(enum live_source source, uint64_t serial, bool is_last)
{
    struct live_status status = {0};
    int result;

    if (control.life != agent->life)
        control = (struct control){.life = agent->life};
    /* A newer monitor may know more sources. */
    source = source < LIVE_SOURCE_COUNT ? source : LIVE_AUTO;
    if (source == control.wanted.source && serial == control.wanted.serial)
        return;
    control.wanted.source = source;
    control.wanted.serial = serial;
    control.wanted.is_last = is_last;
    control.wanted.asks++;
    control.must_report |= call_is_older(HUNG_NS);
    pthread_cond_broadcast(&agent->changed);
    live_watch();
    if (!source || control.has_thread || control.wanted.is_exit)
        return;
    result = agent_start_thread(run_live);
    control.has_thread = !result;
    if (result) {
        live_fail(&status, LIVE_FAILED, "cannot start a thread: %s", strerror(result));
        control.must_report = true;
        publish(&status, serial);
    }
}
