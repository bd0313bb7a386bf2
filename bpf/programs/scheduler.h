/* Off-CPU spans: why a thread left, who woke it, and how long it then waited for whom. */
#pragma once

#include "bpf/programs/holders.h"
#include "bpf/programs/running.h"
#include "bpf/programs/stacks.h"

/* A shorter wait for a CPU is only the cost of waking, and has no holder worth naming. */
#define MIN_WAIT_NS 20000
#define MAX_LEAD_NS 1000000 /* measure_lead() discards a larger result */

static __always_inline void become_runnable(struct probe_thread *thread,
                                            const struct task_struct *task, __u64 now_ns)
{
    const struct cfs_rq *queue = quota_run_queue(task);

    thread->runnable_ns = thread->queued_ns = now_ns;
    thread->cpu = task_cpu(task);
    thread->run_queue = (__u64)queue;
    thread->throttled_before = total_throttled(queue, true);
}

static __always_inline void begin_off_cpu(struct probe_thread *thread, struct task_struct *prev,
                                          const struct task_struct *next, bool preempted,
                                          __u64 now_ns)
{
    enum probe_state state = outgoing_state(prev, preempted);
    struct probe_switch_out *switch_out;
    bool uninterruptible = state == STATE_IO || state == STATE_BLOCKED;

    /* A failed fault has no end event. It is over if the thread is in another system call now. */
    if (thread->stalls.open[SLOT_FAULT].start_ns && thread->stalls.fault_call != system_call(prev))
        thread->stalls.open[SLOT_FAULT].start_ns = 0;
    switch_out = &thread->switch_out;
    switch_out->state = state;
    switch_out->has_stacks = false;
    switch_out->sleeps_on = state == STATE_SLEEPING ? sleeps_on(prev) : SLEEP_ON_OTHER;
    /* Nested: it blocks on behalf of a memory stall, whose span covers this one. */
    switch_out->nested = state != STATE_PREEMPTED && state != STATE_STOPPED &&
                         (thread->stalls.open[SLOT_RECLAIM].start_ns ||
                          thread->stalls.open[SLOT_COMPACTION].start_ns ||
                          (thread->stalls.open[SLOT_FAULT].start_ns && uninterruptible));
    switch_out->next_pid = next->tgid;
    switch_out->waker_pid = switch_out->waker_tid = 0;
    switch_out->waker_comm.text[0] = '\0';
    read_comm(&switch_out->comm, prev);
    read_comm(&switch_out->next_comm, next);
    thread->run_delay_before = counts_run_delay(prev) ? prev->sched_info.run_delay : 0;
    thread->runnable_ns = thread->run_queue = 0;
    thread->cpu = task_cpu(prev);
    if (state == STATE_PREEMPTED)
        become_runnable(thread, prev, now_ns);
    switch_out->start_ns = now_ns;
}

/* Divides the end of a span, when the thread was runnable, into throttled time and run delay. */
static __always_inline void measure_wait(const struct probe_thread *thread,
                                         const struct task_struct *task,
                                         struct probe_off_cpu *event)
{
    __u64 length_ns = event->end_ns - event->switch_out.start_ns;
    __u64 wait_ns = thread->runnable_ns ? event->end_ns - thread->runnable_ns : 0;
    __u64 throttled_ns =
        wait_ns > MIN_WAIT_NS ? total_throttled((const void *)thread->run_queue, false) : 0;

    throttled_ns =
        throttled_ns > thread->throttled_before ? throttled_ns - thread->throttled_before : 0;
    /* The kernel counts from the enqueue; our hook runs microseconds later, or not at all. */
    if (!throttled_ns && event->switch_out.state != STATE_PREEMPTED && thread->run_delay_before)
        wait_ns = total_run_delay(task) - thread->run_delay_before;
    if (wait_ns > length_ns)
        wait_ns = length_ns;
    event->throttled_ns = throttled_ns < wait_ns ? throttled_ns : wait_ns;
    event->run_delay_ns = wait_ns - event->throttled_ns;
    if (event->switch_out.state == STATE_PREEMPTED && event->throttled_ns > event->run_delay_ns)
        event->switch_out.state = STATE_THROTTLED;
}

/* The lead: the time from the decision to preempt to the switch. Linux counts it as waiting. */
static __always_inline __u32 measure_lead(const struct probe_thread *thread,
                                          const struct task_struct *task, __u64 length_ns)
{
    __u64 lead_ns;

    if (thread->switch_out.state != STATE_PREEMPTED || !thread->run_delay_before)
        return 0;
    lead_ns = total_run_delay(task) - thread->run_delay_before - length_ns;
    return lead_ns <= MAX_LEAD_NS ? lead_ns : 0;
}

static __always_inline void end_off_cpu(struct probe_thread *thread, const struct task_struct *next,
                                        struct probe_off_cpu *event)
{
    const struct probe_owner *owner = &thread->owner;
    __u64 length_ns, from_ns;

    if (!thread->switch_out.start_ns)
        return;
    event->head = head_for(owner, PROBE_OFF_CPU, next->tgid, next->pid);
    event->switch_out = thread->switch_out;
    if (event->end_ns < event->switch_out.start_ns)
        event->end_ns = event->switch_out.start_ns;
    length_ns = event->end_ns - event->switch_out.start_ns;
    measure_wait(thread, next, event);
    event->lead_ns = measure_lead(thread, next, length_ns);
    thread->stalls.accounted_ns +=
        event->switch_out.nested ? event->run_delay_ns + event->throttled_ns : length_ns;
    if (event->switch_out.nested)
        thread->stalls.fault_resumed_ns = event->end_ns;

    from_ns = event->end_ns - event->run_delay_ns;
    if (thread->runnable_ns && from_ns < thread->queued_ns)
        from_ns = thread->queued_ns;
    if (event->last_holder.held_ns >= event->end_ns - from_ns) {
        event->last_holder.held_ns = event->end_ns - from_ns;
    } else if (length_ns >= setting(SETTING_SUM_BELOW_NS) && event->run_delay_ns > MIN_WAIT_NS) {
        thread->cpu = event->cpu;
        emit_holders(thread, next->pid, from_ns, event->end_ns);
        event->last_holder.held_ns = 0;
    }
    if (event->switch_out.has_stacks)
        emit_stacks(owner, next->pid, length_ns);
    thread->switch_out.start_ns = 0;
    emit(owner, event, sizeof(*event));
}

/*
 * The kernel does not always call us for a switch. A thread that leaves with its span still open
 * came back unseen, and the scheduler's own statistics say when.
 */
static __always_inline void end_missed_off_cpu(struct probe_thread *thread,
                                               const struct task_struct *task,
                                               struct probe_off_cpu *event)
{
    __u64 now_ns = event->end_ns;

    if (!thread->switch_out.start_ns || !thread->run_delay_before || !counts_run_delay(task))
        return;
    event->end_ns -= task->se.cfs_rq->rq->clock - task->sched_info.last_arrival;
    end_off_cpu(thread, task, event);
    event->end_ns = now_ns;
}

/* The entry of a followed task that leaves its CPU, with its open stalls saved in it. */
static __always_inline struct probe_thread *outgoing_thread(struct probe_running *running,
                                                            const struct task_struct *prev)
{
    const struct probe_owner *owner = &running->owner;
    struct probe_thread *thread;

    if (prev->flags & PF_KTHREAD) {
        count_missed_switch(running, prev->pid);
        owner = owner_of(prev);
    } else if (!load_running(running, prev->tgid, prev->pid)) {
        return NULL;
    }
    /* A thread past its exit hook would leave its entry behind. */
    if (!owner || (prev->flags & PF_EXITING))
        return NULL;
    thread = get_thread(owner, prev->tgid, prev->pid);
    if (thread && !(prev->flags & PF_KTHREAD))
        thread->stalls = running->stalls;
    return thread;
}

/* Later kernels also pass prev's state. It is read from the task instead, which works on all. */
SEC("tp_btf/sched_switch")
int rs_switch(const __u64 *arguments)
{
    struct task_struct *prev = (void *)arguments[1], *next = (void *)arguments[2];
    struct probe_off_cpu event = {.end_ns = bpf_ktime_get_ns(), .cpu = bpf_get_smp_processor_id()};
    struct history *history = bpf_map_lookup_elem(&history_map, &event.cpu);
    struct probe_running *running = this_cpu();
    __u64 now_ns = event.end_ns;
    struct probe_thread *thread;

    if (!history || !running)
        return 0;
    flush_batch(running);
    thread = outgoing_thread(running, prev);
    if (thread)
        end_missed_off_cpu(thread, prev, &event);
    history_leave(history, prev, now_ns, &event.last_holder);
    if (thread && setting(SETTING_SCHEDULER)) {
        begin_off_cpu(thread, prev, next, (bool)arguments[0], now_ns);
        take_stacks((void *)arguments, thread, prev, now_ns);
    }
    /* Runs even when scheduler events are off, so that no span is left open. */
    thread = known_thread(next);
    if (thread)
        end_off_cpu(thread, next, &event);
    switch_to(running, next, thread);
    history_enter(history, next, now_ns);
    return 0;
}

static __always_inline struct probe_thread *off_cpu_thread(const struct task_struct *task)
{
    struct probe_thread *thread = known_thread(task);

    return thread && thread->switch_out.start_ns ? thread : NULL;
}

/* sched_waking runs in the waker, whereas sched_wakeup may run on the woken thread's CPU. */
SEC("tp_btf/sched_waking")
int rs_waking(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = off_cpu_thread(task);
    const struct probe_running *running;
    __u64 waker;

    if (!thread)
        return 0;
    running = this_cpu();
    waker = current_ids();
    /* In an interrupt, the current task is not the waker. */
    if (!running || running->in_hard_irq || running->in_soft_irq || !(__u32)waker)
        return 0;
    thread->switch_out.waker_pid = waker >> 32;
    thread->switch_out.waker_tid = (__u32)waker;
    read_current_comm(&thread->switch_out.waker_comm);
    return 0;
}

SEC("tp_btf/sched_wakeup")
int rs_wakeup(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = off_cpu_thread(task);

    if (thread && !thread->runnable_ns)
        become_runnable(thread, task, bpf_ktime_get_ns());
    return 0;
}

/* A waiting thread that is moved was delayed by the processes of the CPU that it leaves. */
SEC("tp_btf/sched_migrate_task")
int rs_migrate(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = off_cpu_thread(task);
    __u64 now_ns;

    if (!thread || !thread->runnable_ns)
        return 0;
    now_ns = bpf_ktime_get_ns();
    if (now_ns - thread->queued_ns > MIN_WAIT_NS)
        emit_holders(thread, task->pid, thread->queued_ns, now_ns);
    thread->queued_ns = now_ns;
    thread->cpu = (__u32)arguments[1];
    return 0;
}
