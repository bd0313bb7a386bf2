/* Joins the probes to the registry. */
#include "plugin/core/proc.h"
#include "plugin/sources/private.h"
#include "plugin/sources/stacks.h"

#include <rankscope/device.h>
#include <stdio.h>
#include <unistd.h>

#define STACKS_FROM_NS MS_NS

/* The owner of each of the probes' leases is a struct trainer_sources. */
struct kernel_source {
    struct registry *registry;
    struct collector *collector;
    struct probes *probes;
    error_text missing; /* why there are none */
    int wanted[CLASS_COUNT], wanted_in_full, wanted_with_stacks;
    struct stack_namer namer;
    int64_t on_since_ns[CLASS_COUNT]; /* 0 while the class is off */
    int64_t drained_ns;
    bool follows_driver[RANKSCOPE_MAX_DEVICES];
};

static void on_activity(void *owner, const activity_t *activity)
{
    struct trainer_sources *sources = owner;
    struct trainer *trainer = sources->trainer;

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

static void on_thread_id(void *sources, pid_t pid, pid_t tid, pid_t own_tid)
{
    thread_ids_add(sources, pid, own_tid, tid);
}

static void on_setuid(void *owner, pid_t pid)
{
    struct trainer *trainer = ((struct trainer_sources *)owner)->trainer;
    int64_t now_ns = monotonic_ns();

    log_info_for(trainer->registry->log, trainer->tenant,
                 "job %s rank %u: pid %d ran a privileged program, and is no longer followed",
                 trainer->identity.job, trainer->identity.rank, pid);
    if (pid == trainer->pid)
        trainer_add_gap(trainer, "setuid", 1, now_ns, now_ns);
}

static void name_stacks(void *context, void *owner, const struct probe_stacks *stacks,
                        activity_t *span)
{
    struct kernel_source *kernel = context;
    const struct trainer_sources *sources = owner;

    if (kernel->namer.is_awake)
        stack_namer_name(&kernel->namer, sources->trainer->uid, stacks, span);
}

static void on_libbpf_line(void *log, const char *line)
{
    log_debug(log, "%s", line);
}

static bool is_absent(pid_t pid, pid_t tid, struct proc_stat *stat)
{
    return proc_stat(pid, tid, stat) && strchr("SDITt", stat->state);
}

/* A thread that is already asleep, or hung, would otherwise show nothing until it next ran. */
static void open_spans(struct kernel_source *kernel, int lease, pid_t pid)
{
    struct buffer tids = {0};

    if (kernel->on_since_ns[CLASS_SCHEDULER])
        proc_list(pid, &tids);
    for (size_t i = 0; i < BUFFER_COUNT(&tids, pid_t); i++) {
        struct absent_thread thread = {.pid = pid, .tid = ((pid_t *)tids.data)[i]};
        struct proc_stat stat;

        if (!is_absent(pid, thread.tid, &stat))
            continue;
        thread.comm = stat.comm;
        thread.state = stat.state == 'D'          ? RANKSCOPE_BLOCKED
                       : strchr("Tt", stat.state) ? RANKSCOPE_STOPPED
                                                  : RANKSCOPE_SLEEPING;
        thread.on_lock = stat.state == 'S' && proc_sleeps_on_futex(pid, thread.tid);
        /* It may have woken between the look and the entry. */
        if (probes_open_span(kernel->probes, lease, &thread) && !is_absent(pid, thread.tid, &stat))
            probes_forget_thread(kernel->probes, thread.tid);
    }
    buffer_free(&tids);
}

static void open_all_spans(struct kernel_source *kernel)
{
    struct buffer pids = {0};

    proc_list(0, &pids);
    for (size_t i = 0; i < BUFFER_COUNT(&pids, pid_t); i++) {
        pid_t pid = ((pid_t *)pids.data)[i];
        const struct trainer_sources *sources = probes_owner_of(kernel->probes, pid);

        if (sources)
            open_spans(kernel, sources->lease, pid);
    }
    buffer_free(&pids);
}

static void configure(struct kernel_source *kernel)
{
    const struct config *config = kernel->registry->config;
    const struct probe_settings settings = {
        .scheduler = config->scheduler || kernel->wanted[CLASS_SCHEDULER],
        .memory = config->memory || kernel->wanted[CLASS_MEMORY],
        .sum_below_ns = kernel->wanted_in_full ? 0 : config->sum_below_ns,
        .stacks_from_ns = kernel->namer.is_awake ? STACKS_FROM_NS : 0,
    };
    const bool on[CLASS_COUNT] = {settings.scheduler, settings.memory};
    bool scheduler_starts = settings.scheduler && !kernel->on_since_ns[CLASS_SCHEDULER];

    probes_configure(kernel->probes, &settings);
    for (int i = 0; i < CLASS_COUNT; i++)
        if (!on[i] || !kernel->on_since_ns[i])
            kernel->on_since_ns[i] = on[i] ? monotonic_ns() : 0;
    if (scheduler_starts && kernel->registry->trainers)
        open_all_spans(kernel);
}

int kernel_source_new(struct kernel_source **out, struct collector *collector, error_text *error)
{
    struct kernel_source *kernel = *out = malloc(sizeof(*kernel));
    struct registry *registry = collector->registry;
    const struct probes_options options = {
        .ring_bytes = registry->config->ring_bytes,
        .on_activity = on_activity,
        .on_thread_id = on_thread_id,
        .on_setuid = on_setuid,
        .name_stacks = name_stacks,
        .stacks_context = kernel,
        .log = on_libbpf_line,
        .log_context = registry->log,
    };
    int result;

    if (!kernel)
        return fail_memory(error);
    *kernel = (struct kernel_source){
        .registry = registry, .collector = collector, .namer.symbolizer.log = registry->log};
    result = registry->config->bpf == BPF_OFF
                 ? fail(&kernel->missing, -ENOTSUP, "the setting \"bpf\" is off")
                 : probes_new(&kernel->probes, &options, &kernel->missing);
    if (result && registry->config->bpf == BPF_REQUIRED)
        return fail(error, result, "\"bpf\" is required: %s", kernel->missing.text);
    if (result) {
        log_warning(registry->log, "no kernel events, only markers and device records: %s",
                    kernel->missing.text);
        return 0;
    }
    for (const struct hook *hook = probes_hooks(kernel->probes);
         hook < probes_hooks(kernel->probes) + HOOK_COUNT; hook++)
        if (!hook->works)
            log_warning(registry->log, "no events of %s: %s", hook->name, hook->reason);
    configure(kernel);
    return 0;
}

void kernel_source_free(struct kernel_source *kernel)
{
    if (!kernel)
        return;
    probes_free(kernel->probes);
    buffer_free(&kernel->namer.symbolizer.killed);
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

int kernel_wake_fd(const struct kernel_source *kernel)
{
    return probes_wake_fd(kernel->probes);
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
    if (demand->stacks && !kernel->wanted_with_stacks)
        stack_namer_rest(&kernel->namer);
    configure(kernel);
}

bool kernel_prepare(struct kernel_source *kernel, const struct kernel_demand *demand)
{
    if (!kernel->probes || !demand->stacks || kernel->namer.is_awake)
        return true;
    if (stack_namer_wake(&kernel->namer))
        configure(kernel);
    return kernel->namer.is_awake;
}

void kernel_want_stacks(struct kernel_source *kernel, struct trainer *trainer, int change)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);

    sources->stacks_wanted += (unsigned)change;
    if (sources->lease != NO_LEASE)
        probes_want_stacks(kernel->probes, sources->lease, sources->stacks_wanted);
}

static void follow_process(struct kernel_source *kernel, struct trainer *trainer, pid_t pid)
{
    int lease = sources_of(kernel->collector, trainer)->lease;
    int64_t now_ns = monotonic_ns();

    if (probes_follow(kernel->probes, lease, pid))
        trainer_add_gap(trainer, "kernel", 1, now_ns, now_ns);
    else
        open_spans(kernel, lease, pid);
}

/* Takes over children of its processes that nobody follows, or that `former` did. Returns how many.
 */
static unsigned adopt_children(struct kernel_source *kernel, struct trainer *trainer,
                               const struct trainer *former)
{
    struct buffer pids = {0};
    unsigned adopted = 0;

    proc_descendants(trainer->pid, &pids);
    for (size_t i = 0; i < BUFFER_COUNT(&pids, pid_t); i++) {
        pid_t pid = ((pid_t *)pids.data)[i];
        const struct trainer *owner;
        struct proc_stat stat;

        if (pid == getpid() || !proc_stat(pid, pid, &stat) || stat.has_ended ||
            kernel_trainer_of(kernel, stat.parent) != trainer)
            continue;
        owner = kernel_trainer_of(kernel, pid);
        if ((owner && (owner != former || owner->pid == pid)) ||
            (trainer->uid && !proc_belongs_to(pid, trainer->uid)))
            continue;
        follow_process(kernel, trainer, pid);
        adopted += kernel_trainer_of(kernel, pid) == trainer;
    }
    buffer_free(&pids);
    return adopted;
}

static void give_driver_threads(struct kernel_source *kernel, unsigned device,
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
 * The Ascend driver submits a device's tasks on kernel threads, whose delays are a trainer's. Gives
 * them to the oldest trainer that was seen to use the device, else to the oldest that named it.
 */
static void follow_drivers(struct kernel_source *kernel)
{
    const struct trainer_sources *seen[RANKSCOPE_MAX_DEVICES] = {0};
    const struct trainer_sources *named[RANKSCOPE_MAX_DEVICES] = {0};
    const struct trainer *trainer;

    DL_FOREACH(kernel->registry->trainers, trainer) {
        const struct trainer_sources *sources = sources_of(kernel->collector, trainer);
        const struct identity *identity = &trainer->identity;
        uint64_t used = sources->devices_used;

        /* A container may claim any device, and cannot otherwise see the host's threads. */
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
            give_driver_threads(kernel, device, sources);
        kernel->follows_driver[device] = sources;
    }
}

void kernel_add_devices(struct kernel_source *kernel, const struct trainer *trainer,
                        uint64_t devices)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);

    if (!(devices & ~sources->devices_used))
        return;
    sources->devices_used |= devices;
    follow_drivers(kernel);
}

void kernel_follow(struct kernel_source *kernel, struct trainer *trainer)
{
    struct trainer_sources *sources = sources_of(kernel->collector, trainer);
    const struct trainer *former;
    error_text error;
    int lease;

    if (!kernel->probes)
        return;
    former = kernel_trainer_of(kernel, trainer->pid);
    lease = sources->lease != NO_LEASE ? sources->lease
                                       : probes_lease(kernel->probes, sources, trainer->tenant,
                                                      trainer->identity.rank, &error);
    if (lease < 0) {
        log_warning_for(kernel->registry->log, trainer->tenant,
                        "job %s rank %u gets no kernel events: %s", trainer->identity.job,
                        trainer->identity.rank, error.text);
        return;
    }
    sources->lease = lease;
    probes_set_rank(kernel->probes, lease, trainer->identity.rank);
    follow_process(kernel, trainer, trainer->pid);
    if (!sources->coverage.followed_ns)
        sources->coverage.followed_ns = monotonic_ns();
    /* From here on the probes add new children themselves. A pass may miss some. */
    for (int pass = 0; pass < 16; pass++)
        if (!adopt_children(kernel, trainer, former == trainer ? NULL : former) && pass)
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
    struct trainer *trainer;

    if (!kernel->probes)
        return;
    probes_consume(kernel->probes, note_open);
    kernel->drained_ns = monotonic_ns();
    DL_FOREACH(kernel->registry->trainers, trainer) {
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
