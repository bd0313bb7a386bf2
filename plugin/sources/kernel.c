/* Tells the BPF probes which processes to follow, and stores the Linux events that they report. */
#include "plugin/core/proc.h"
#include "plugin/sources/private.h"
#include "plugin/sources/stacks.h"

#include <poll.h>
#include <rankscope/device.h>
#include <stdio.h>
#include <unistd.h>

#define STACKS_FROM_NS MS_NS

/* The owner of each of the probes' leases is a struct trainer_sources. */
struct kernel_source {
    struct collector *collector;
    struct probes *probes;
    error_text missing; /* why `probes` is NULL */
    struct event *wake; /* fires when one of the probes' rings is filling */
    int wanted[CLASS_COUNT], wanted_in_full, wanted_with_stacks;
    struct stack_namer *namer;
    bool has_symbols;                 /* the namer has loaded all of Linux's symbols */
    int64_t on_since_ns[CLASS_COUNT]; /* 0 while the class is off */
    int64_t drained_ns;
    bool follows_driver[RANKSCOPE_MAX_DEVICES];
};

static void on_activity(void *owner, const activity_t *activity)
{
    struct trainer_sources *sources = owner;
    struct trainer *trainer = sources->trainer;

    /* A long wait finds the workers that have no agent. */
    if (activity->kind == RANKSCOPE_EXIT ||
        (activity->kind == RANKSCOPE_OFF_CPU && activity->end_ns - activity->start_ns >= MS_NS))
        sampling_note_process(sources, (pid_t)activity->pid, activity->kind != RANKSCOPE_EXIT);
    if (activity->kind == RANKSCOPE_EXIT) {
        trainer_add_exit(trainer, activity);
    } else if (activity->end_ns - activity->start_ns >= trainer->registry->config->sum_below_ns) {
        sources->kernel_records++;
        trainer_add(trainer, activity);
    } else {
        span_aggregator_add_span(&sources->aggregator, activity);
        trainer_add_detail(trainer, activity);
    }
}

static void on_setuid(void *owner, pid_t pid)
{
    struct trainer *trainer = ((struct trainer_sources *)owner)->trainer;

    trainer_log_info(trainer, ": pid %d ran a privileged program, and is no longer followed", pid);
    if (pid == trainer->pid)
        trainer_add_gap_now(trainer, "setuid", 1);
}

static void name_stacks(void *context, void *owner, const struct probe_stacks *stacks,
                        activity_t *span)
{
    struct kernel_source *kernel = context;
    const struct trainer_sources *sources = owner;

    if (kernel->has_symbols)
        stack_namer_name(kernel->namer, sources->trainer->uid, stacks, span);
}

static void on_libbpf_line(void *log, const char *line)
{
    log_debug(log, "%s", line);
}

static bool is_off_cpu(pid_t pid, pid_t tid, struct proc_stat *stat)
{
    return proc_stat(pid, tid, stat) && strchr("SDITt", stat->state);
}

/* A thread that is already asleep, or hung, would otherwise show nothing until it next ran. */
static void open_spans(struct kernel_source *kernel, int lease, pid_t pid)
{
    struct buffer tids = {0};

    if (kernel->on_since_ns[CLASS_SCHEDULER])
        proc_list(pid, &tids);
    BUFFER_EACH(const pid_t, tid, &tids) {
        struct proc_stat stat;
        struct absent_thread thread = {.pid = pid, .tid = *tid, .state = RANKSCOPE_SLEEPING};

        if (!is_off_cpu(pid, *tid, &stat))
            continue;
        thread.comm = stat.comm;
        if (stat.state == 'D')
            thread.state = RANKSCOPE_BLOCKED;
        else if (strchr("Tt", stat.state))
            thread.state = RANKSCOPE_STOPPED;
        thread.on_lock = stat.state == 'S' && proc_sleeps_on_futex(pid, *tid);
        /* The thread may have woken since /proc was read. If so, discard the span just opened. */
        if (probes_open_span(kernel->probes, lease, &thread) && !is_off_cpu(pid, *tid, &stat))
            probes_forget_thread(kernel->probes, *tid);
    }
    buffer_free(&tids);
}

static void open_all_spans(struct kernel_source *kernel)
{
    struct buffer pids = {0};

    proc_list(0, &pids);
    BUFFER_EACH(const pid_t, pid, &pids) {
        const struct trainer_sources *sources = probes_owner_of(kernel->probes, *pid);

        if (sources)
            open_spans(kernel, sources->lease, *pid);
    }
    buffer_free(&pids);
}

static void configure(struct kernel_source *kernel)
{
    const struct config *config = kernel->collector->registry->config;
    const struct probe_settings settings = {
        .scheduler = config->scheduler || kernel->wanted[CLASS_SCHEDULER],
        .memory = config->memory || kernel->wanted[CLASS_MEMORY],
        .sum_below_ns = kernel->wanted_in_full ? 0 : config->sum_below_ns,
        .stacks_from_ns = kernel->has_symbols ? STACKS_FROM_NS : 0,
    };
    const bool on[CLASS_COUNT] = {settings.scheduler, settings.memory};
    bool scheduler_starts = settings.scheduler && !kernel->on_since_ns[CLASS_SCHEDULER];

    probes_configure(kernel->probes, &settings);
    for (int i = 0; i < CLASS_COUNT; i++)
        if (!on[i] || !kernel->on_since_ns[i])
            kernel->on_since_ns[i] = on[i] ? monotonic_ns() : 0;
    if (scheduler_starts && kernel->collector->registry->trainers)
        open_all_spans(kernel);
}

static void on_wake(evutil_socket_t fd, short what, void *collector)
{
    collector_drain(collector, DRAIN_ROUTINE);
}

void collector_drain_if_woken(struct collector *collector)
{
    const struct event *wake = collector->kernel->wake;

    if (wake && poll(&(struct pollfd){event_get_fd(wake), POLLIN, 0}, 1, 0) > 0)
        collector_drain(collector, DRAIN_ROUTINE);
}

int kernel_source_new(struct kernel_source **out, struct collector *collector, error_text *error)
{
    struct kernel_source *kernel = *out = calloc(1, sizeof(*kernel));
    struct registry *registry = collector->registry;
    const struct probes_options options = {
        .ring_bytes = registry->config->ring_bytes,
        .on_activity = on_activity,
        .on_thread_id = thread_ids_add,
        .on_setuid = on_setuid,
        .name_stacks = name_stacks,
        .stacks_context = kernel,
        .log = on_libbpf_line,
        .log_context = registry->log,
    };
    int result;

    if (!kernel)
        return fail_memory(error);
    kernel->collector = collector;
    kernel->namer = stack_namer_new(registry->log);
    if (!kernel->namer)
        return fail_memory(error);
    if (registry->config->bpf == BPF_OFF)
        result = fail(&kernel->missing, -ENOTSUP, "the setting \"bpf\" is off");
    else
        result = probes_new(&kernel->probes, &options, &kernel->missing);
    if (result && registry->config->bpf == BPF_REQUIRED)
        return fail(error, result, "\"bpf\" is required: %s", kernel->missing.text);
    if (result) {
        log_warning(registry->log, "no kernel events, only markers and device records: %s",
                    kernel->missing.text);
        return 0;
    }
    const struct hook *hooks = kernel_hooks(kernel);
    for (size_t i = 0; i < HOOK_COUNT; i++)
        if (!hooks[i].works)
            log_warning(registry->log, "no events of %s: %s", hooks[i].name, hooks[i].reason);
    configure(kernel);
    kernel->wake = event_new(collector->events, probes_wake_fd(kernel->probes),
                             EV_READ | EV_PERSIST, on_wake, collector);
    return kernel->wake && !event_add(kernel->wake, NULL) ? 0 : fail_memory(error);
}

void kernel_source_free(struct kernel_source *kernel)
{
    if (!kernel)
        return;
    event_destroy(kernel->wake);
    probes_free(kernel->probes);
    stack_namer_free(kernel->namer);
    free(kernel);
}

const char *kernel_why_missing(const struct kernel_source *kernel)
{
    return kernel->probes ? NULL : kernel->missing.text;
}

const struct hook *kernel_hooks(const struct kernel_source *kernel)
{
    return probes_hooks(kernel->probes);
}

int64_t kernel_on_since_ns(const struct kernel_source *kernel, enum event_class event_class)
{
    return kernel->on_since_ns[event_class];
}

struct trainer *kernel_trainer_of(const struct kernel_source *kernel, pid_t pid)
{
    const struct trainer_sources *sources =
        kernel->probes ? probes_owner_of(kernel->probes, pid) : NULL;

    return sources ? sources->trainer : NULL;
}

int kernel_ring_of(const struct kernel_source *kernel, const struct trainer *trainer)
{
    int lease = sources_of(kernel->collector, trainer)->lease;

    return lease == NO_LEASE ? -1 : (int)probes_ring_of(kernel->probes, lease);
}

void kernel_demand(struct kernel_source *kernel, const struct kernel_demand *demand, int change)
{
    for (int i = 0; i < CLASS_COUNT; i++)
        kernel->wanted[i] += demand->classes[i] * change;
    kernel->wanted_in_full += demand->full_detail * change;
    kernel->wanted_with_stacks += demand->stacks * change;
    if (!kernel->probes)
        return;
    if (demand->stacks && !kernel->wanted_with_stacks) {
        stack_namer_unload(kernel->namer);
        kernel->has_symbols = false;
    }
    configure(kernel);
}

bool kernel_prepare(struct kernel_source *kernel, const struct kernel_demand *demand)
{
    if (!kernel->probes || !demand->stacks || kernel->has_symbols)
        return true;
    kernel->has_symbols = stack_namer_load_some(kernel->namer);
    if (kernel->has_symbols)
        configure(kernel);
    return kernel->has_symbols;
}

void kernel_want_stacks(struct kernel_source *kernel, struct trainer *trainer, int change)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);

    sources->stacks_wanted += (unsigned)change;
    if (sources->lease != NO_LEASE)
        probes_want_stacks(kernel->probes, sources->lease, sources->stacks_wanted);
}

static void follow_process(struct kernel_source *kernel, struct trainer_sources *sources, pid_t pid)
{
    if (probes_follow(kernel->probes, sources->lease, pid))
        trainer_add_gap_now(sources->trainer, "kernel", 1);
    else
        open_spans(kernel, sources->lease, pid);
}

/* Whether `pid` is a child of a process of the trainer, and followed by no trainer but `former`. */
static bool may_adopt(const struct kernel_source *kernel, const struct trainer *trainer,
                      const struct trainer *former, pid_t pid)
{
    struct proc_stat stat;

    if (pid == getpid() || !proc_stat(pid, pid, &stat) || stat.has_ended)
        return false;
    if (kernel_trainer_of(kernel, stat.parent) != trainer)
        return false;
    const struct trainer *owner = kernel_trainer_of(kernel, pid);
    if (owner && (owner != former || owner->pid == pid))
        return false;
    return !trainer->uid || proc_belongs_to(pid, trainer->uid);
}

/* Follows the descendants that pass may_adopt(). Returns how many the probes now follow anew. */
static unsigned adopt_children(struct kernel_source *kernel, struct trainer_sources *sources,
                               const struct trainer *former)
{
    const struct trainer *trainer = sources->trainer;
    struct buffer pids = {0};
    unsigned adopted = 0;

    proc_descendants(sources->trainer->pid, &pids);
    BUFFER_EACH(const pid_t, pid, &pids) {
        if (!may_adopt(kernel, trainer, former, *pid))
            continue;
        follow_process(kernel, sources, *pid);
        sampling_note_process(sources, *pid, true);
        adopted += probes_owner_of(kernel->probes, *pid) == sources;
    }
    buffer_free(&pids);
    return adopted;
}

static void assign_driver_threads(struct kernel_source *kernel, unsigned device,
                                  const struct trainer_sources *sources)
{
    static const char *const suffixes[] = {"sq_send_wq", "sq_task"};

    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        char name[32];

        snprintf(name, sizeof(name), "dev%u_%s", device, suffixes[i]);
        if (sources)
            probes_follow_kernel_thread(kernel->probes, sources->lease, name);
        else
            probes_forget_kernel_thread(kernel->probes, name);
    }
}

/*
 * The Ascend driver submits a device's tasks on Linux kernel threads, which can delay a trainer.
 * Assigns them to the oldest trainer seen to use the device, else to the oldest that named it.
 */
static void follow_drivers(struct kernel_source *kernel)
{
    const struct trainer_sources *seen[RANKSCOPE_MAX_DEVICES] = {0};
    const struct trainer_sources *named[RANKSCOPE_MAX_DEVICES] = {0};

    LIST_EACH(const struct trainer, trainer, kernel->collector->registry->trainers) {
        const struct trainer_sources *sources = sources_of(kernel->collector, trainer);
        const struct identity *identity = &trainer->identity;
        uint64_t used = sources->devices_used;

        /* Skip containers: one could claim any device, and so see the host's threads. */
        if (sources->lease == NO_LEASE || !container_is_host(&trainer->container))
            continue;
        for (unsigned device = 0; used && device < RANKSCOPE_MAX_DEVICES; device++)
            if (!seen[device] && used >> device & 1)
                seen[device] = sources;
        if (!used && identity->has_device && identity->device_id < RANKSCOPE_MAX_DEVICES &&
            !named[identity->device_id])
            named[identity->device_id] = sources;
    }
    for (unsigned device = 0; device < RANKSCOPE_MAX_DEVICES; device++) {
        const struct trainer_sources *sources = seen[device] ? seen[device] : named[device];

        if (sources || kernel->follows_driver[device])
            assign_driver_threads(kernel, device, sources);
        kernel->follows_driver[device] = sources;
    }
}

void kernel_add_devices(struct kernel_source *kernel, const struct trainer *trainer, uint64_t mask)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);

    if (!(mask & ~sources->devices_used))
        return;
    sources->devices_used |= mask;
    follow_drivers(kernel);
}

void kernel_follow(struct kernel_source *kernel, struct trainer *trainer)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);
    uint32_t rank = trainer->identity.rank;
    int lease = sources->lease;
    error_text error;

    if (!kernel->probes)
        return;
    const struct trainer *former = kernel_trainer_of(kernel, trainer->pid);
    if (lease == NO_LEASE)
        lease = probes_lease(kernel->probes, sources, trainer->tenant, rank, &error);
    if (lease < 0) {
        trainer_log_warning(trainer, " gets no kernel events: %s", error.text);
        return;
    }
    sources->lease = lease;
    probes_set_rank(kernel->probes, lease, rank);
    follow_process(kernel, sources, trainer->pid);
    if (!sources->coverage.followed_ns)
        sources->coverage.followed_ns = monotonic_ns();
    /* The probes add children forked from now on. A walk of /proc may miss existing children, so
     * repeat it until it finds no more, at most 16 times. */
    for (int pass = 0; pass < 16; pass++)
        if (!adopt_children(kernel, sources, former == trainer ? NULL : former) && pass)
            break;
    follow_drivers(kernel);
}

void kernel_release(struct kernel_source *kernel, struct trainer_sources *sources)
{
    if (sources->lease != NO_LEASE)
        probes_release(kernel->probes, sources->lease);
    sources->lease = NO_LEASE;
    follow_drivers(kernel);
}

void kernel_flush(const struct kernel_source *kernel, const struct trainer *trainer)
{
    const struct trainer_sources *sources = sources_of(kernel->collector, trainer);

    if (sources->lease != NO_LEASE)
        probes_flush(kernel->probes, sources->lease);
}

void kernel_drain(struct kernel_source *kernel, bool note_open)
{
    int64_t before_ns = kernel->drained_ns;

    if (!kernel->probes)
        return;
    probes_consume(kernel->probes, note_open);
    kernel->drained_ns = monotonic_ns();
    LIST_EACH(struct trainer, trainer, kernel->collector->registry->trainers) {
        const struct trainer_sources *sources = sources_of(kernel->collector, trainer);

        if (sources->lease != NO_LEASE)
            trainer_add_gap(trainer, "kernel", probes_take_lost(kernel->probes, sources->lease),
                            MAX(before_ns, sources->coverage.followed_ns), kernel->drained_ns);
    }
}

void kernel_each_open(const struct kernel_source *kernel, const struct trainer_sources *sources,
                      activity_sink sink, void *context)
{
    if (sources->lease != NO_LEASE)
        probes_each_open(kernel->probes, sources->lease, sink, context);
}
