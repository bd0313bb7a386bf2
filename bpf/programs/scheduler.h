/* Off-CPU spans: why a thread left, who woke it, and how long it then waited and behind whom. */
#pragma once

#include "bpf/programs/holders.h"
#include "bpf/programs/running.h"
#include "bpf/programs/stacks.h"

/* A wait for a CPU that is shorter is only the cost of waking, and has no holder worth naming. */
#define MIN_LEG_NS 20000
#define MAX_LEAD_NS 1000000

static __always_inline void become_runnable(struct probe_thread *thread,
                                            const struct task_struct *task, __u64 now_ns)
{
    const struct cfs_rq *queue = quota_run_queue(task);

    thread->runnable_ns = thread->queued_ns = now_ns;
    thread->cpu = task_cpu(task);
    thread->run_queue = (__u64)queue;
    thread->throttled_before = total_throttled(queue, true);
}

static __always_inline void depart(struct probe_thread *thread, struct task_struct *prev,
                                   const struct task_struct *next, bool preempted, __u64 now_ns)
{
    enum probe_state state = leaving_state(prev, preempted);
    struct probe_departure *departure;
    bool uninterruptible = state == STATE_IO || state == STATE_BLOCKED;

    /* A fault that failed has no end. One that began in another system call, or in none, is over.
     */
    if (thread->stalls.open[SLOT_FAULT].start_ns && thread->stalls.fault_call != system_call(prev))
        thread->stalls.open[SLOT_FAULT].start_ns = 0;
    departure = &thread->departure;
    departure->state = state;
    departure->has_stacks = false;
    departure->on_lock = state == STATE_SLEEPING && sleeps_on_futex(prev);
    departure->nested = state != STATE_PREEMPTED && state != STATE_STOPPED &&
                        (thread->stalls.open[SLOT_RECLAIM].start_ns ||
                         thread->stalls.open[SLOT_COMPACTION].start_ns ||
                         (thread->stalls.open[SLOT_FAULT].start_ns && uninterruptible));
    departure->next_pid = next->tgid;
    departure->waker_pid = departure->waker_tid = 0;
    departure->waker_comm.text[0] = '\0';
    read_comm(&departure->comm, prev);
    read_comm(&departure->next_comm, next);
    thread->run_delay_before = counts_run_delay(prev) ? prev->sched_info.run_delay : 0;
    thread->runnable_ns = thread->run_queue = 0;
    thread->cpu = task_cpu(prev);
    if (state == STATE_PREEMPTED)
        become_runnable(thread, prev, now_ns);
    departure->start_ns = now_ns;
}

/* Splits off the end of a span, when the thread could have run, into throttled and waiting. */
static __always_inline void measure_wait(const struct probe_thread *thread,
                                         const struct task_struct *task,
                                         struct probe_off_cpu *event)
{
    __u64 length_ns = event->end_ns - event->departure.start_ns;
    __u64 wait_ns = thread->runnable_ns ? event->end_ns - thread->runnable_ns : 0;
    __u64 throttled_ns =
        wait_ns > MIN_LEG_NS ? total_throttled((const void *)thread->run_queue, false) : 0;

    throttled_ns =
        throttled_ns > thread->throttled_before ? throttled_ns - thread->throttled_before : 0;
    /* The kernel's count starts at the enqueue; our hook comes microseconds after, or not at all.
     */
    if (!throttled_ns && event->departure.state != STATE_PREEMPTED && thread->run_delay_before)
        wait_ns = total_run_delay(task) - thread->run_delay_before;
    if (wait_ns > length_ns)
        wait_ns = length_ns;
    event->throttled_ns = throttled_ns < wait_ns ? throttled_ns : wait_ns;
    event->run_delay_ns = wait_ns - event->throttled_ns;
    if (event->departure.state == STATE_PREEMPTED && event->throttled_ns > event->run_delay_ns)
        event->departure.state = STATE_THROTTLED;
}

/* The scheduler counts a preempted thread as waiting from its decision, not from the switch. */
static __always_inline __u32 measure_lead(const struct probe_thread *thread,
                                          const struct task_struct *task, __u64 length_ns)
{
    __u64 lead_ns;

    if (thread->departure.state != STATE_PREEMPTED || !thread->run_delay_before)
        return 0;
    lead_ns = total_run_delay(task) - thread->run_delay_before - length_ns;
    return lead_ns <= MAX_LEAD_NS ? lead_ns : 0;
}

static __always_inline void arrive(struct probe_thread *thread, const struct task_struct *next,
                                   struct probe_off_cpu *event)
{
    const struct probe_owner *owner = &thread->owner;
    __u64 length_ns, from_ns;

    if (!thread->departure.start_ns)
        return;
    event->head = head_for(owner, PROBE_OFF_CPU, next->tgid, next->pid);
    event->departure = thread->departure;
    if (event->end_ns < event->departure.start_ns)
        event->end_ns = event->departure.start_ns;
    length_ns = event->end_ns - event->departure.start_ns;
    measure_wait(thread, next, event);
    event->lead_ns = measure_lead(thread, next, length_ns);
    thread->stalls.accounted_ns +=
        event->departure.nested ? event->run_delay_ns + event->throttled_ns : length_ns;
    if (event->departure.nested)
        thread->stalls.fault_resumed_ns = event->end_ns;

    from_ns = event->end_ns - event->run_delay_ns;
    if (thread->runnable_ns && from_ns < thread->queued_ns)
        from_ns = thread->queued_ns;
    if (event->last_holder.held_ns >= event->end_ns - from_ns) {
        event->last_holder.held_ns = event->end_ns - from_ns;
    } else if (length_ns >= setting(SETTING_SUM_BELOW_NS) && event->run_delay_ns > MIN_LEG_NS) {
        thread->cpu = event->cpu;
        emit_holders(thread, next->pid, from_ns, event->end_ns);
        event->last_holder.held_ns = 0;
    }
    if (event->departure.has_stacks)
        emit_stacks(owner, next->pid, length_ns);
    thread->departure.start_ns = 0;
    emit(owner, event, sizeof(*event));
}

/*
 * The kernel does not always call us for a switch. A thread that leaves with its span still open
 * came back unseen, and the scheduler's own statistics say when.
 */
static __always_inline void arrive_late(struct probe_thread *thread, const struct task_struct *task,
                                        struct probe_off_cpu *event)
{
    __u64 now_ns = event->end_ns;

    if (!thread->departure.start_ns || !thread->run_delay_before || !counts_run_delay(task))
        return;
    event->end_ns -= task->se.cfs_rq->rq->clock - task->sched_info.last_arrival;
    arrive(thread, task, event);
    event->end_ns = now_ns;
}

/* The entry of a followed task that leaves its CPU, with the stalls that it takes along. */
static __always_inline struct probe_thread *leaving_thread(struct probe_running *running,
                                                           const struct task_struct *prev)
{
    const struct probe_owner *owner = &running->owner;
    struct probe_thread *thread;

    if (prev->flags & PF_KTHREAD) {
        note_unseen_departure(running, prev->pid);
        owner = owner_of(prev);
    } else if (!recognise(running, prev->tgid, prev->pid)) {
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

/* Later kernels pass a fourth argument, which is of no use on the earlier ones. */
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
    thread = leaving_thread(running, prev);
    if (thread)
        arrive_late(thread, prev, &event);
    history_leave(history, prev, now_ns, &event.last_holder);
    if (thread && setting(SETTING_SCHEDULER)) {
        depart(thread, prev, next, (bool)arguments[0], now_ns);
        take_stacks((void *)arguments, thread, prev, now_ns);
    }
    /* Even when the class is off, so that no span is left open. */
    thread = known_thread(next);
    if (thread)
        arrive(thread, next, &event);
    switch_to(running, next, thread);
    history_enter(history, next, now_ns);
    return 0;
}

static __always_inline struct probe_thread *absent_thread(const struct task_struct *task)
{
    struct probe_thread *thread = known_thread(task);

    return thread && thread->departure.start_ns ? thread : NULL;
}

/* This one runs in the waker; sched_wakeup may run on the woken thread's CPU instead. */
SEC("tp_btf/sched_waking")
int rs_waking(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = absent_thread(task);
    const struct probe_running *running;
    __u64 waker;

    if (!thread)
        return 0;
    running = this_cpu();
    waker = current_ids();
    /* A task that an interrupt merely happened upon has woken nobody. */
    if (!running || running->in_hard_irq || running->in_soft_irq || !(__u32)waker)
        return 0;
    thread->departure.waker_pid = waker >> 32;
    thread->departure.waker_tid = (__u32)waker;
    read_current_comm(&thread->departure.waker_comm);
    return 0;
}

SEC("tp_btf/sched_wakeup")
int rs_wakeup(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = absent_thread(task);

    if (thread && !thread->runnable_ns)
        become_runnable(thread, task, bpf_ktime_get_ns());
    return 0;
}

/* A waiting thread that is moved was held up by the processes of the CPU that it leaves. */
SEC("tp_btf/sched_migrate_task")
int rs_migrate(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    struct probe_thread *thread = absent_thread(task);
    __u64 now_ns;

    if (!thread || !thread->runnable_ns)
        return 0;
    now_ns = bpf_ktime_get_ns();
    if (now_ns - thread->queued_ns > MIN_LEG_NS)
        emit_holders(thread, task->pid, thread->queued_ns, now_ns);
    thread->queued_ns = now_ns;
    thread->cpu = (__u32)arguments[1];
    return 0;
}
