/* Watches each registered process, and retires a trainer when its last one exits. */
#include "ipc/transport/descriptors.h"
#include "plugin/core/proc.h"
#include "plugin/sources/private.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_PROCESSES 8192

/* The trainer's records stay in the store. Surviving workers with no agent are not followed. */
static void retire(struct trainer_sources *sources)
{
    struct collector *collector = sources->collector;

    kernel_flush(collector->kernel, sources->trainer);
    collector_drain(collector, DRAIN_WITH_OPEN);
    kernel_each_open(collector->kernel, sources, trainer_add, sources->trainer);
    kernel_release(collector->kernel, sources);
    sampling_stop(sources);
    span_aggregator_flush(&sources->aggregator);
    span_aggregator_free(&sources->aggregator);
    thread_ids_clear(sources);
    trainer_set_retired(sources->trainer, monotonic_ns());
}

static void leave_trainer(struct trainer_sources *sources, pid_t pid)
{
    struct trainer *trainer = sources->trainer;

    sampling_note_process(sources, pid, false);
    if (pid == trainer->pid && !trainer->exited_ns) {
        trainer_note_exited(trainer, monotonic_ns());
        trainer_log_info(trainer, " (pid %d) has ended", pid);
    }
    if (!sources->processes)
        retire(sources);
}

void process_remove(struct process *process)
{
    if (process->source.owner)
        DL_DELETE(process->source.owner->processes, process);
    agent_source_close(&process->source);
    event_destroy(process->on_exit);
    close_if_open(process->pidfd);
    table_remove(&process->collector->processes, process);
}

void collector_note_lost_ring(struct collector *collector, struct trainer *trainer, pid_t pid,
                              const char *why)
{
    log_warning_for(trainer->registry->log, trainer->tenant,
                    "pid %d gives no steps, markers or device records: %s", pid, why);
    sources_of(collector, trainer)->coverage.ringless_pid = pid;
    trainer_add_gap_now(trainer, "agent", 1);
}

void process_drop(struct process *process)
{
    struct collector *collector = process->collector;
    struct trainer *trainer = process_trainer(process);
    pid_t pid = process->source.pid;

    if (!trainer) {
        process_remove(process);
        return;
    }
    if (collector->before_exit)
        collector->before_exit(collector->before_exit_context);
    if (process->ring_pending)
        collector_note_lost_ring(collector, trainer, pid, "it ended before it had sent its ring");
    kernel_drain(collector->kernel, false);
    agent_source_finish(&process->source,
                        trainer->exit.pid == (uint32_t)pid ? trainer->exit.end_ns : monotonic_ns());
    process_remove(process);
    leave_trainer(sources_of(collector, trainer), pid);
}

void process_assign(struct process *process, struct trainer *trainer)
{
    struct trainer_sources *former = process->source.owner;
    struct trainer_sources *sources = sources_of(process->collector, trainer);

    if (former)
        DL_DELETE(former->processes, process);
    process->source.owner = sources;
    DL_APPEND(sources->processes, process);
    trainer_set_retired(trainer, 0);
    sampling_note_process(sources, process->source.pid, true);
    if (trainer->pid == process->source.pid && sources->lease == NO_LEASE)
        kernel_follow(process->collector->kernel, trainer);
    if (former && former != sources && trainer->pid == process->source.pid)
        agent_source_repeat_groups(&process->source);
    if (former)
        leave_trainer(former, process->source.pid);
}

bool process_has_exited(const struct process *process)
{
    struct proc_stat stat;

    if (process->pidfd >= 0)
        return poll(&(struct pollfd){.fd = process->pidfd, .events = POLLIN}, 1, 0) > 0;
    return !proc_stat(process->source.pid, process->source.pid, &stat) ||
           stat.start_ticks != process->start_ticks || stat.has_ended;
}

struct process *collector_peek(const struct collector *collector, pid_t pid)
{
    return table_find(&collector->processes, &pid, sizeof(pid));
}

struct process *collector_find(struct collector *collector, pid_t pid)
{
    struct process *process = collector_peek(collector, pid);

    /* The pid may have been reused before the exit's event is handled. */
    if (process && process_has_exited(process)) {
        process_drop(process);
        return NULL;
    }
    return process;
}

unsigned collector_count_processes(const struct collector *collector, tenant_id tenant, pid_t skip)
{
    unsigned count = 0;

    TABLE_EACH(process, process, &collector->processes)
        count += process->source.pid != skip && process->source.owner &&
                 process_trainer(process)->tenant == tenant;
    return count;
}

static void on_exit_event(evutil_socket_t fd, short what, void *process)
{
    process_drop(process);
}

static int watch_exit(struct process *process, struct event_base *events)
{
    if (process->pidfd < 0)
        return 0;
    process->on_exit = event_new(events, process->pidfd, EV_READ, on_exit_event, process);
    return process->on_exit && !event_add(process->on_exit, NULL) ? 0 : -ENOMEM;
}

int collector_watch(struct collector *collector, pid_t pid, struct process **out, error_text *error)
{
    struct proc_stat stat;

    /* With no descriptor to spare, the probes could not attach and checks in /proc would fail. */
    if (!descriptors_are_spare(FOR_A_PROCESS))
        return fail(error, -EAGAIN, "the monitor is nearly out of descriptors; raise its limit");
    struct process *process =
        table_get(&collector->processes, &pid, sizeof(pid), sizeof(*process), MAX_PROCESSES);
    if (!process)
        return fail(error, -EDQUOT, "this monitor watches at most %d processes", MAX_PROCESSES);
    process->collector = collector;
    process->source.pid = pid;
    process->pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    if (!proc_stat(pid, pid, &stat) || watch_exit(process, collector->events)) {
        int result = fail_errno(error, "cannot watch process %d", pid);

        process_remove(process);
        return result;
    }
    process->start_ticks = stat.start_ticks;
    collector_tick_soon(collector);
    *out = process;
    return 0;
}

pid_t process_pid(const struct process *process)
{
    return process->source.pid;
}

uint64_t process_start_ticks(const struct process *process)
{
    return process->start_ticks;
}

struct trainer *process_trainer(const struct process *process)
{
    return process && process->source.owner ? process->source.owner->trainer : NULL;
}

int process_copy_ring_fd(const struct process *process, int ring_fd, int *fd, error_text *error)
{
    *fd = -1;
    if (process->pidfd < 0)
        return 0;
    *fd = (int)syscall(SYS_pidfd_getfd, process->pidfd, ring_fd, 0);
    if (*fd < 0 && errno == EBADF)
        return fail(error, -EINVAL, "ring_fd %d is not open in process %d", ring_fd,
                    process->source.pid);
    return 0;
}

int process_register_ring(struct process *process, const Rankscope__V1__Register *request, int fd,
                          error_text *error)
{
    struct agent_source *source = &process->source;
    struct trainer_sources *owner = source->owner;
    int result = fd < 0 ? 0 : agent_source_open(source, fd, error);

    if (result)
        return result;
    process->ring_pending = request->ring_case && !source->reader.ring;
    /* After an exec the process may have no ring, although the monitor still maps its old one. */
    if (*request->ring_error)
        collector_note_lost_ring(owner->collector, owner->trainer, source->pid,
                                 request->ring_error);
    else if (request->ring_is_closed && !source->reader.ring)
        collector_note_lost_ring(owner->collector, owner->trainer, source->pid,
                                 "it has closed the agent's descriptors");
    else if (request->ring_case && owner->coverage.ringless_pid == source->pid)
        owner->coverage.ringless_pid = 0;
    return 0;
}

void process_take_ring(struct process *process, int fd)
{
    error_text error;

    process->ring_pending = false;
    if (agent_source_open(&process->source, fd, &error))
        collector_note_lost_ring(process->collector, process_trainer(process), process->source.pid,
                                 error.text);
}
