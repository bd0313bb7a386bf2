/* The timer that drains every source, and the state that this layer keeps for each trainer. */
#include "plugin/sources/private.h"

#include <malloc.h>

#define QUICK_TICK_NS (50 * MS_NS)
#define SLOW_TICK_NS (250 * MS_NS)
/* How often to call malloc_trim(): malloc would keep the megabytes that a verdict or trace used. */
#define TRIM_NS (10 * SECOND_NS)
#define MIN_IDLE_TICK_NS (2 * SECOND_NS)
#define TICKS_PER_DECODER_TICK 2
/* The most short spans that may wait for a boundary that is not read yet. The probes wake the
 * monitor with fewer spans than this, so one wake-up alone does not reach the limit. */
#define MAX_AGGREGATOR_BACKLOG 32768

#define EACH_PROCESS(name, collector, trainer)                                                     \
    LIST_EACH(struct process, name, sources_of(collector, trainer)->processes)

static void set_period(struct collector *collector, int64_t period_ns)
{
    if (period_ns == collector->period_ns)
        return;
    collector->period_ns = period_ns;
    if (period_ns)
        timer_add(collector->timer, period_ns);
    else
        event_del(collector->timer);
}

static void drain(struct collector *collector, enum drain how)
{
    int64_t read_ns = collector->drained_ns = monotonic_ns();

    /* Read the probes first: each boundary before their spans is then in an agent's ring. */
    kernel_drain(collector->kernel, how == DRAIN_WITH_OPEN);
    TABLE_EACH(process, process, &collector->processes)
        agent_source_drain(&process->source, read_ns);
    LIST_EACH(struct trainer, trainer, collector->registry->trainers) {
        struct trainer_sources *sources = sources_of(collector, trainer);
        bool must_wait = how == DRAIN_ROUTINE && sources->may_lack_boundary &&
                         span_aggregator_backlog(&sources->aggregator) <= MAX_AGGREGATOR_BACKLOG;

        if (sources->lease != NO_LEASE && !must_wait)
            span_aggregator_process(&sources->aggregator, read_ns);
        sources->may_lack_boundary = false;
        sampling_drain(sources);
        trainer_add_store_gap(trainer, read_ns);
    }
}

void collector_tick_soon(struct collector *collector)
{
    set_period(collector, QUICK_TICK_NS);
}

void collector_drain(struct collector *collector, enum drain how)
{
    drain(collector, how);
    /* A trace or a burst of events may have begun. If not, the next tick slows the timer again. */
    if (table_count(&collector->processes))
        collector_tick_soon(collector);
}

int64_t collector_drained_ns(const struct collector *collector)
{
    return collector->drained_ns;
}

void collector_flush_sums(struct collector *collector, const struct trainer *trainer)
{
    span_aggregator_flush(&sources_of(collector, trainer)->aggregator);
}

void collector_each_open(struct collector *collector, const struct trainer *trainer,
                         activity_sink sink, void *context)
{
    EACH_PROCESS(process, collector, trainer)
        agent_source_each_open(&process->source, sink, context);
    kernel_each_open(collector->kernel, sources_of(collector, trainer), sink, context);
    trainer_each_open(trainer, sink, context);
}

void collector_each_waiting(struct collector *collector, const struct trainer *trainer,
                            activity_sink sink, void *context)
{
    EACH_PROCESS(process, collector, trainer)
        if (process->source.decoder)
            decoder_each_held(process->source.decoder, sink, context);
}

bool collector_has_decoder(const struct collector *collector, const struct trainer *trainer)
{
    EACH_PROCESS(process, collector, trainer)
        if (process->source.decoder)
            return true;
    return false;
}

bool collector_has_waiting(const struct collector *collector, const struct trainer *trainer)
{
    EACH_PROCESS(process, collector, trainer)
        if (process->source.decoder && decoder_holds_records(process->source.decoder))
            return true;
    return false;
}

bool collector_emit_device_records(struct collector *collector, const struct trainer *trainer,
                                   int64_t until_ns)
{
    bool is_done = true;

    EACH_PROCESS(process, collector, trainer) {
        struct agent_source *source = &process->source;

        if (!source->decoder)
            continue;
        decoder_emit_ready(source->decoder);
        is_done &= !decoder_holds_records(source->decoder) &&
                   (source->device_reached_ns >= until_ns ||
                    source->device_reached_ns < until_ns - DEVICE_DELAY_NS);
    }
    return is_done;
}

/* Writers signal a filling ring, so poll fast only for a decoder, a process with no pidfd, or a
 * trainer that a reader such as a trace holds a reference to. */
static bool needs_quick_ticks(const struct collector *collector)
{
    TABLE_EACH(process, process, &collector->processes) {
        const struct trainer *trainer = process_trainer(process);

        if (process->source.decoder || process->pidfd < 0 ||
            (trainer && trainer_is_referenced(trainer)))
            return true;
    }
    return false;
}

/* With no process left: frees memory, and ticks once more when the last trainers expire. */
static void go_idle(struct collector *collector)
{
    struct registry *registry = collector->registry;

    registry_expire(registry);
    malloc_trim(0);
    set_period(collector,
               registry->trainers ? MAX(registry->config->keep_exited_ns, MIN_IDLE_TICK_NS) : 0);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    struct collector *collector = context;
    int64_t now_ns = monotonic_ns();
    bool check_wants_more = true;

    drain(collector, DRAIN_ROUTINE);
    if (++collector->ticks % TICKS_PER_DECODER_TICK == 0) {
        TABLE_EACH(process, process, &collector->processes) {
            if (process->source.decoder)
                decoder_tick(process->source.decoder);
            if (process->pidfd < 0 && process_has_exited(process))
                process_drop(process);
        }
    }
    if (collector->period_ns != QUICK_TICK_NS || now_ns - collector->checked_ns >= SLOW_TICK_NS) {
        collector->checked_ns = now_ns;
        overdue_counters_sample(collector);
        LIST_EACH(struct trainer, trainer, collector->registry->trainers)
            sampling_update(sources_of(collector, trainer));
        check_wants_more = collector->check && collector->check(collector->check_context);
    }
    if (now_ns - collector->trimmed_ns >= TRIM_NS) {
        collector->trimmed_ns = now_ns;
        malloc_trim(0);
    }
    if (check_wants_more || table_count(&collector->processes))
        set_period(collector, needs_quick_ticks(collector) ? QUICK_TICK_NS : SLOW_TICK_NS);
    else
        go_idle(collector);
}

static void on_sum(void *context, const activity_t *sum)
{
    struct trainer_sources *sources = context;

    sources->kernel_records++;
    trainer_add_sum(sources->trainer, sum);
}

static int on_trainer_add(void *context, struct trainer *trainer)
{
    struct collector *collector = context;
    struct trainer_sources *sources = sources_of(collector, trainer);
    struct tenant_usage *tenant = table_get(&collector->tenants, &trainer->tenant,
                                            sizeof(tenant_id), sizeof(*tenant), SIZE_MAX);

    if (!tenant)
        return -ENOMEM;
    tenant->is_trusted = tenant_is_trusted(trainer->tenant);
    tenant->trainers++;
    *sources = (struct trainer_sources){
        .trainer = trainer,
        .collector = collector,
        .tenant = tenant,
        .coverage = {.last_agent_record_ns = monotonic_ns(), .step_tid = trainer->pid},
        .lease = NO_LEASE,
        .aggregator = {.sink = on_sum, .context = sources},
    };
    return 0;
}

static void on_trainer_free(void *context, struct trainer *trainer)
{
    struct collector *collector = context;
    struct trainer_sources *sources = sources_of(collector, trainer);

    if (!sources->tenant)
        return;
    span_aggregator_free(&sources->aggregator);
    thread_ids_clear(sources);
    sampling_stop(sources);
    table_clear(&sources->facts);
    sources->tenant->trainers--;
    /* A process that has changed its container may still have a ring of the former tenant's. */
    TABLE_EACH(tenant_usage, tenant, &collector->tenants)
        if (!tenant->trainers && !tenant->ring_bytes)
            table_remove(&collector->tenants, tenant);
}

int collector_new(struct collector **out, struct registry *registry, struct event_base *events,
                  bool follows_another, error_text *error)
{
    struct collector *collector = *out = malloc(sizeof(*collector));

    if (!collector)
        return fail_memory(error);
    *collector = (struct collector){
        .registry = registry,
        .observer = {.state_size = sizeof(struct trainer_sources),
                     .on_add = on_trainer_add,
                     .on_free = on_trainer_free,
                     .context = collector},
        .events = events,
        .timer = event_new(events, -1, EV_PERSIST, on_tick, collector),
        .follows_another = follows_another,
    };
    registry_add_observer(registry, &collector->observer);
    if (!collector->timer)
        return fail_memory(error);
    return kernel_source_new(&collector->kernel, collector, error);
}

void collector_free(struct collector *collector)
{
    if (!collector)
        return;
    TABLE_EACH(process, process, &collector->processes)
        process_remove(process);
    event_destroy(collector->timer);
    kernel_source_free(collector->kernel);
    registry_remove_observer(collector->registry, &collector->observer);
    table_clear(&collector->tenants);
    free(collector);
}

struct kernel_source *collector_kernel(const struct collector *collector)
{
    return collector->kernel;
}

bool collector_follows_another(const struct collector *collector)
{
    return collector->follows_another;
}

void collector_on_check(struct collector *collector, bool (*check)(void *context), void *context)
{
    collector->check = check;
    collector->check_context = context;
}

void collector_before_exit(struct collector *collector, void (*call)(void *context), void *context)
{
    collector->before_exit = call;
    collector->before_exit_context = context;
}

const struct trainer_coverage *collector_coverage(const struct collector *collector,
                                                  const struct trainer *trainer)
{
    return &sources_of(collector, trainer)->coverage;
}

void collector_set_device_failed(struct collector *collector, const struct trainer *trainer,
                                 bool has_failed)
{
    sources_of(collector, trainer)->device_has_failed = has_failed;
}

void collector_track_unsaved_steps(struct collector *collector)
{
    collector->tracks_unsaved_steps = true;
}

void collector_note_saved_steps(struct collector *collector, const struct trainer *trainer,
                                uint64_t count)
{
    sources_of(collector, trainer)->saved_steps += count;
    EACH_PROCESS(process, collector, trainer)
        lost_steps_publish(&process->source);
}

void collector_pause_agents(struct collector *collector, bool is_paused)
{
    collector->agents_are_paused = is_paused;
}
