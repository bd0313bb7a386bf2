/* Watches each registered process, and ends a trainer's life with its last one. */
#include "ipc/transport/descriptors.h"
#include "plugin/core/proc.h"
#include "plugin/sources/collector_private.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_PROCESSES 8192

/* Its records stay in the store. Workers without an agent that outlive it are not followed. */
static void retire(struct collector *collector, struct trainer *trainer)
{
    kernel_flush(&collector->kernel, trainer);
    collector_drain(collector, DRAIN_WITH_OPEN);
    kernel_each_open(&collector->kernel, trainer, trainer_add, trainer);
    kernel_release(&collector->kernel, trainer);
    span_aggregator_flush(&trainer->aggregator);
    span_aggregator_free(&trainer->aggregator);
    trainer_forget_thread_ids(trainer);
    trainer->retired_ns = monotonic_ns();
}

static void leave_trainer(struct collector *collector, struct trainer *trainer, pid_t pid)
{
    if (trainer && pid == trainer->pid && !trainer->exited_ns) {
        trainer->exited_ns = monotonic_ns();
        log_info_for(collector->registry->log, trainer->tenant->id,
                     "job %s rank %u (pid %d) has ended", trainer->identity.job,
                     trainer->identity.rank, pid);
    }
    if (trainer && !trainer->processes)
        retire(collector, trainer);
}

void process_remove(struct collector *collector, struct process *process)
{
    if (process->source.trainer)
        DL_DELETE(process->source.trainer->processes, process);
    agent_source_close(&process->source);
    if (process->on_exit)
        event_free(process->on_exit);
    if (process->pidfd >= 0)
        close(process->pidfd);
    table_remove(&collector->processes, process);
}

void trainer_note_lost_ring(struct trainer *trainer, pid_t pid, const char *why)
{
    int64_t now_ns = monotonic_ns();

    log_warning_for(trainer->registry->log, trainer->tenant->id,
                    "pid %d gives no steps, markers or device records: %s", pid, why);
    trainer->ringless = pid;
    trainer_add_gap(trainer, "agent", 1, now_ns, now_ns);
}

void collector_drop(struct collector *collector, struct process *process)
{
    struct trainer *trainer = process->source.trainer;
    pid_t pid = process->source.pid;

    if (trainer) {
        if (collector->before_exit)
            collector->before_exit(collector->before_exit_context);
        if (process->owes_ring)
            trainer_note_lost_ring(trainer, pid, "it ended before it had sent its ring");
        kernel_drain(&collector->kernel, false);
        agent_source_finish(&process->source, trainer->exit.pid == (uint32_t)pid
                                                  ? trainer->exit.end_ns
                                                  : monotonic_ns());
    }
    process_remove(collector, process);
    leave_trainer(collector, trainer, pid);
}

void collector_assign(struct collector *collector, struct process *process, struct trainer *trainer)
{
    struct trainer *former = process->source.trainer;

    if (former)
        DL_DELETE(former->processes, process);
    process->source.trainer = trainer;
    DL_APPEND(trainer->processes, process);
    if (trainer->pid == process->source.pid && trainer->lease == NO_LEASE)
        kernel_follow(&collector->kernel, trainer);
    leave_trainer(collector, former, process->source.pid);
}

bool process_has_exited(const struct process *process)
{
    struct proc_stat stat;

    if (process->pidfd >= 0)
        return poll(&(struct pollfd){.fd = process->pidfd, .events = POLLIN}, 1, 0) > 0;
    return !proc_stat(process->source.pid, process->source.pid, &stat) ||
           stat.start_ticks != process->start_ticks || stat.has_ended;
}

struct process *collector_find(struct collector *collector, pid_t pid)
{
    struct process *process = table_find(&collector->processes, &pid, sizeof(pid));

    /* The pid may already be another's, with the news of the exit still on its way to us. */
    if (process && process_has_exited(process)) {
        collector_drop(collector, process);
        return NULL;
    }
    return process;
}

static void on_exit_event(evutil_socket_t fd, short what, void *context)
{
    struct process *process = context;

    collector_drop(process->collector, process);
}

int collector_watch(struct collector *collector, pid_t pid, struct process **out, error_text *error)
{
    struct process *process;
    struct proc_stat stat;

    /* A hook that cannot be attached stays off, and what /proc cannot tell is taken as a no. */
    if (!descriptors_are_spare(FOR_A_PROCESS))
        return fail(error, -EAGAIN, "the monitor is nearly out of descriptors; raise its limit");
    process = table_get(&collector->processes, &pid, sizeof(pid), sizeof(*process), MAX_PROCESSES);
    if (!process)
        return fail(error, -EDQUOT, "this monitor watches at most %d processes", MAX_PROCESSES);
    process->collector = collector;
    process->source.pid = pid;
    process->pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    if (process->pidfd >= 0)
        process->on_exit =
            event_new(collector->events, process->pidfd, EV_READ, on_exit_event, process);
    if (!proc_stat(pid, pid, &stat) ||
        (process->pidfd >= 0 && (!process->on_exit || event_add(process->on_exit, NULL)))) {
        int result = fail_errno(error, "cannot watch process %d", pid);

        process_remove(collector, process);
        return result;
    }
    process->start_ticks = stat.start_ticks;
    collector_tick_soon(collector);
    *out = process;
    return 0;
}
