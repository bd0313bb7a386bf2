/* The loop that reads every source, and how often it runs. */
#include "plugin/sources/collector_private.h"
#include "plugin/sources/standstill.h"

#include <malloc.h>
#include <poll.h>

#define QUICK_TICK_NS (50 * MS_NS)
#define SLOW_TICK_NS (250 * MS_NS)
/* A verdict or a trace takes megabytes for a moment, which malloc would keep for good. */
#define TRIM_NS (10 * SECOND_NS)
#define SHORTEST_REST_NS (2 * SECOND_NS)
#define TICKS_FOR_DECODERS 2
/* So many short spans may wait for an agent to finish writing a boundary: more than wake us. */
#define MAX_AGGREGATOR_BACKLOG 32768

static void set_period(struct collector *collector, int64_t period_ns)
{
    const struct timeval period = timeval_of(period_ns);

    if (period_ns == collector->period_ns)
        return;
    collector->period_ns = period_ns;
    if (period_ns)
        event_add(collector->timer, &period);
    else
        event_del(collector->timer);
}

static void drain(struct collector *collector, enum drain how)
{
    int64_t read_ns = monotonic_ns();
    struct trainer *trainer;

    /* The kernel first: every boundary before one of its spans is then in an agent's memory. */
    kernel_drain(&collector->kernel, how == DRAIN_WITH_OPEN);
    TABLE_EACH(process, process, &collector->processes)
        agent_source_drain(&process->source, read_ns);
    DL_FOREACH(collector->registry->trainers, trainer) {
        uint64_t unkept = trainer->unkept;

        if (trainer->lease != NO_LEASE &&
            (how != DRAIN_ROUTINE || !trainer->boundary_in_doubt ||
             span_aggregator_backlog(&trainer->aggregator) > MAX_AGGREGATOR_BACKLOG))
            span_aggregator_settle(&trainer->aggregator, read_ns);
        trainer->boundary_in_doubt = false;
        trainer_add_gap(trainer, "store", unkept, read_ns, read_ns);
        trainer->unkept -= unkept;
    }
}

void collector_tick_soon(struct collector *collector)
{
    set_period(collector, QUICK_TICK_NS);
}

void collector_drain(struct collector *collector, enum drain how)
{
    drain(collector, how);
    /* A trace may have begun, or a burst. The next tick sees to that. */
    if (table_count(&collector->processes))
        set_period(collector, QUICK_TICK_NS);
}

void collector_drain_if_woken(struct collector *collector)
{
    if (collector->kernel_wake &&
        poll(&(struct pollfd){event_get_fd(collector->kernel_wake), POLLIN, 0}, 1, 0) > 0)
        collector_drain(collector, DRAIN_ROUTINE);
}

void collector_each_open(struct collector *collector, const struct trainer *trainer,
                         activity_sink sink, void *context)
{
    for (struct process *process = trainer->processes; process; process = process->next)
        agent_source_each_open(&process->source, sink, context);
    kernel_each_open(&collector->kernel, trainer, sink, context);
}

void collector_each_waiting(struct collector *collector, const struct trainer *trainer,
                            activity_sink sink, void *context)
{
    for (struct process *process = trainer->processes; process; process = process->next)
        if (process->source.decoder)
            decoder_each_waiting(process->source.decoder, sink, context);
}

bool collector_holds_device_records(const struct collector *collector,
                                    const struct trainer *trainer)
{
    for (struct process *process = trainer->processes; process; process = process->next)
        if (process->source.decoder && decoder_holds_records(process->source.decoder))
            return true;
    return false;
}

bool collector_hurry_devices(struct collector *collector, const struct trainer *trainer,
                             int64_t until_ns)
{
    bool is_done = true;

    for (struct process *process = trainer->processes; process; process = process->next) {
        struct agent_source *source = &process->source;

        if (!source->decoder)
            continue;
        decoder_hurry(source->decoder);
        is_done &= !decoder_holds_records(source->decoder) &&
                   (source->device_reached_ns >= until_ns ||
                    source->device_reached_ns < until_ns - DEVICE_DELAY_NS);
    }
    return is_done;
}

/* Writers say when a ring is filling, so only a reader, a decoder or a lack of pidfds needs haste.
 */
static bool needs_haste(const struct collector *collector)
{
    TABLE_EACH(process, process, &collector->processes)
        if (process->source.decoder || process->pidfd < 0 ||
            (process->source.trainer && process->source.trainer->readers))
            return true;
    return false;
}

/* With no process left it gives memory back, and wakes once more, when the last records are due. */
static void rest(struct collector *collector)
{
    struct registry *registry = collector->registry;

    registry_expire(registry);
    malloc_trim(0);
    set_period(collector,
               registry->trainers ? MAX(registry->config->keep_exited_ns, SHORTEST_REST_NS) : 0);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    struct collector *collector = context;
    int64_t now_ns = monotonic_ns();
    bool is_wanted = true;

    drain(collector, DRAIN_ROUTINE);
    if (++collector->ticks % TICKS_FOR_DECODERS == 0) {
        TABLE_EACH(process, process, &collector->processes) {
            if (process->source.decoder)
                decoder_tick(process->source.decoder);
            if (process->pidfd < 0 && process_has_exited(process))
                collector_drop(collector, process);
        }
    }
    if (collector->period_ns != QUICK_TICK_NS || now_ns - collector->checked_ns >= SLOW_TICK_NS) {
        collector->checked_ns = now_ns;
        standstill_sample(&collector->kernel);
        is_wanted = collector->check && collector->check(collector->check_context);
    }
    if (now_ns - collector->trimmed_ns >= TRIM_NS) {
        collector->trimmed_ns = now_ns;
        malloc_trim(0);
    }
    if (is_wanted || table_count(&collector->processes))
        set_period(collector, needs_haste(collector) ? QUICK_TICK_NS : SLOW_TICK_NS);
    else
        rest(collector);
}

static void on_kernel_wake(evutil_socket_t fd, short what, void *collector)
{
    collector_drain(collector, DRAIN_ROUTINE);
}

int collector_open(struct collector *collector, struct registry *registry,
                   struct event_base *events, error_text *error)
{
    int result;

    *collector = (struct collector){.registry = registry, .events = events};
    result = kernel_source_open(&collector->kernel, registry, error);
    if (result)
        return result;
    collector->timer = event_new(events, -1, EV_PERSIST, on_tick, collector);
    if (!collector->kernel.probes)
        return collector->timer ? 0 : fail_memory(error);
    collector->kernel_wake = event_new(events, probes_wake_fd(collector->kernel.probes),
                                       EV_READ | EV_PERSIST, on_kernel_wake, collector);
    if (!collector->timer || !collector->kernel_wake || event_add(collector->kernel_wake, NULL))
        return fail_memory(error);
    return 0;
}

void collector_close(struct collector *collector)
{
    TABLE_EACH(process, process, &collector->processes)
        process_remove(collector, process);
    if (collector->timer)
        event_free(collector->timer);
    if (collector->kernel_wake)
        event_free(collector->kernel_wake);
    kernel_source_close(&collector->kernel);
}
