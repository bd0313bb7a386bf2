/*
 * Records counters from /proc for a trainer whose step is overdue. Buffered I/O and busy workers
 * leave no kernel event, yet they tell a rank that saves or prepares data from one that is stuck.
 */
#include "plugin/core/proc.h"
#include "plugin/sources/private.h"

/* A step is overdue well before it can be reported as a hang, which takes 1 s and five usual steps,
 * or 10 s before the second step. */
#define OVERDUE_NS (250 * MS_NS)
#define OVERDUE_STEPS 2
#define OVERDUE_AT_START_NS (5 * SECOND_NS)
/* After this time and this many usual steps, a stall is a hang whatever the counters show. */
#define GIVE_UP_NS (660 * SECOND_NS)
#define GIVE_UP_STEPS 25
#define FIRST_PERIOD_NS (200 * MS_NS)
#define PERIOD_NS (700 * MS_NS)
/* One trainer's readings take a hundredth of the time at most. */
#define DUTY_DIVISOR 100
#define MAX_READINGS_PER_TENANT 16 /* in one call */
/* Slower I/O is not recorded. Logs and heartbeats stay below this, and compression above it. */
#define MIN_BYTES_PER_SECOND (256 * KIB)

bool step_is_overdue(const struct trainer *trainer, int64_t now_ns)
{
    const struct step_time_detector *step_times = &trainer->step_times;
    int64_t age_ns = now_ns - step_times->stepped_ns;

    if (trainer->exited_ns || trainer->is_attached)
        return false;
    if (age_ns > GIVE_UP_NS && age_ns / GIVE_UP_STEPS > step_times->usual_ns)
        return false;
    if (step_times->steps < 2)
        return age_ns >= OVERDUE_AT_START_NS;
    return age_ns >= OVERDUE_NS && age_ns / OVERDUE_STEPS >= step_times->usual_ns;
}

static void add_process(struct usage *usage, pid_t pid, bool is_worker)
{
    struct proc_stat stat;

    if (!proc_stat(pid, 0, &stat))
        return;
    usage->io_bytes += proc_io_bytes(pid);
    usage->worker_cpu_ns += stat.children_cpu_ns + (is_worker ? stat.cpu_ns : 0);
}

/* Counts descendants only with the probes, since only they can tell a worker from another rank. */
static struct usage read_usage(struct kernel_source *kernel, const struct trainer *trainer)
{
    struct usage usage = {.read_ns = monotonic_ns()};
    struct buffer pids = {0};

    add_process(&usage, trainer->pid, false);
    if (!kernel_why_missing(kernel))
        proc_descendants(trainer->pid, &pids);
    BUFFER_EACH(const pid_t, pid, &pids)
        if (*pid != trainer->pid && kernel_trainer_of(kernel, *pid) == trainer)
            add_process(&usage, *pid, true);
    buffer_free(&pids);
    return usage;
}

static void add_counter(struct trainer_sources *sources, const char *name, int64_t value,
                        int64_t end_ns)
{
    const activity_t counter = {.kind = RANKSCOPE_COUNTER,
                                .start_ns = sources->usage.read_ns,
                                .end_ns = end_ns,
                                .name = name,
                                .scope = "process",
                                .pid = (uint32_t)sources->trainer->pid,
                                .value = (uint64_t)value};

    trainer_add(sources->trainer, &counter);
}

static void sample(struct trainer_sources *sources)
{
    bool is_first = sources->usage.read_ns < sources->trainer->step_times.stepped_ns;
    struct usage now = read_usage(sources->collector->kernel, sources->trainer);
    int64_t took_ns = monotonic_ns() - now.read_ns;
    int64_t interval_ns = now.read_ns - sources->usage.read_ns;
    int64_t bytes = now.io_bytes - sources->usage.io_bytes;
    int64_t cpu_ns = now.worker_cpu_ns - sources->usage.worker_cpu_ns;

    if (!is_first && (double)bytes * SECOND_NS >= (double)interval_ns * MIN_BYTES_PER_SECOND)
        add_counter(sources, COUNTER_IO_BYTES, bytes, now.read_ns);
    if (!is_first && cpu_ns >= interval_ns / 3)
        add_counter(sources, COUNTER_WORKER_CPU, cpu_ns, now.read_ns);
    now.due_ns = now.read_ns + MAX(is_first ? FIRST_PERIOD_NS : PERIOD_NS, DUTY_DIVISOR * took_ns);
    sources->usage = now;
}

void overdue_counters_sample(struct collector *collector)
{
    int64_t now_ns = monotonic_ns();

    TABLE_EACH(tenant_usage, tenant, &collector->tenants)
        tenant->proc_readings = 0;
    LIST_EACH(struct trainer, trainer, collector->registry->trainers) {
        struct trainer_sources *sources = sources_of(collector, trainer);

        if (now_ns < sources->usage.due_ns || !step_is_overdue(trainer, now_ns))
            continue;
        if (sources->tenant->proc_readings++ < MAX_READINGS_PER_TENANT)
            sample(sources);
    }
}
