/* Reads what the scheduler knows about a task, in a way that works from Linux 5.10 on. */
#pragma once

#include "bpf/programs/kernel.h"
#include "bpf/shared.h"

#define NR_FUTEX_X86 202
#define NR_FUTEX_ARM64 98
#define NR_FUTEX_WAITV 449
#define NR_NANOSLEEP_X86 35
#define NR_NANOSLEEP_ARM64 101
#define NR_CLOCK_NANOSLEEP_X86 230
#define NR_CLOCK_NANOSLEEP_ARM64 115
#define NO_SYSTEM_CALL ((__u32)-1)

/* Only a pointer whose type the verifier knows can be followed without a helper. */
#define READ_FIELD(is_typed, pointer, field)                                                       \
    ((is_typed) ? (pointer)->field : BPF_CORE_READ(pointer, field))

/* Since 5.15 the current task and its registers can be read in place, with no helper's copy. */
static __always_inline bool has_task_helpers(void)
{
    return bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_task_pt_regs);
}

/* What follows the name's NUL may be left over from an earlier name. */
static __always_inline void read_comm(struct probe_comm *comm, const struct task_struct *task)
{
    const __u64 *words = (const void *)((const char *)task + bpf_core_field_offset(task->comm));

    ((__u64 *)comm)[0] = words[0];
    ((__u64 *)comm)[1] = words[1];
    comm->text[PROBE_COMM_BYTES - 1] = '\0';
}

static __always_inline void read_current_comm(struct probe_comm *comm)
{
    if (has_task_helpers())
        read_comm(comm, bpf_get_current_task_btf());
    else
        bpf_get_current_comm(comm->text, sizeof(comm->text));
}

/* The same result as bpf_get_current_pid_tgid(), but avoids that call, which no kernel inlines. */
static __always_inline __u64 current_ids(void)
{
    const struct task_struct *task;

    if (!has_task_helpers())
        return bpf_get_current_pid_tgid();
    task = bpf_get_current_task_btf();
    return (__u64)task->tgid << 32 | (__u32)task->pid;
}

static __always_inline __u32 task_cpu(const struct task_struct *task)
{
    return bpf_core_field_exists(task->cpu) ? task->cpu : task->thread_info.cpu;
}

static __always_inline enum probe_state outgoing_state(const struct task_struct *task,
                                                       bool preempted)
{
    __u32 state = bpf_core_field_exists(task->__state) ? task->__state : (__u32)task->state;

    if (preempted || !state)
        return STATE_PREEMPTED;
    /* The parent in a vfork() is marked as frozen too, but its wait is not interruptible. */
    if ((state & (TASK_STOPPED_OR_TRACED | TASK_FROZEN)) ||
        ((state & TASK_INTERRUPTIBLE) && BPF_CORE_READ_BITFIELD(task, frozen)))
        return STATE_STOPPED;
    if (BPF_CORE_READ_BITFIELD(task, in_iowait))
        return STATE_IO;
    return (state & TASK_UNINTERRUPTIBLE) && !(state & TASK_NOLOAD) ? STATE_BLOCKED
                                                                    : STATE_SLEEPING;
}

/* The user's registers are saved at the top of the kernel stack. */
static __always_inline const struct pt_regs___syscall *find_registers(struct task_struct *task)
{
    __u64 size, pages;

    if (!bpf_core_field_exists(task->stack_vm_area))
        return NULL;
    size = BPF_CORE_READ(task, stack_vm_area, size); /* with a guard page */
    pages = BPF_CORE_READ(task, stack_vm_area, nr_pages);
    return (const void *)((__u64)BPF_CORE_READ(task, stack) + size / (pages + 1) * pages -
                          bpf_core_type_size(struct pt_regs___syscall));
}

/* The task's system call, or NO_SYSTEM_CALL if it entered the kernel in another way. */
static __always_inline __u32 system_call(struct task_struct *task)
{
    const struct pt_regs___syscall *registers =
        has_task_helpers() ? (const void *)bpf_task_pt_regs(task) : find_registers(task);

    if (bpf_core_field_exists(registers->orig_ax))
        return READ_FIELD(has_task_helpers(), registers, orig_ax);
    if (bpf_core_field_exists(registers->syscallno))
        return READ_FIELD(has_task_helpers(), registers, syscallno);
    return NO_SYSTEM_CALL;
}

static __always_inline __u32 current_system_call(void)
{
    return system_call(has_task_helpers() ? bpf_get_current_task_btf()
                                          : (void *)bpf_get_current_task());
}

static __always_inline enum probe_sleep sleeps_on(struct task_struct *task)
{
    bool is_x86 = bpf_core_field_exists(((struct pt_regs___syscall *)0)->orig_ax);
    __u32 number = system_call(task);

    if (number == (is_x86 ? NR_FUTEX_X86 : NR_FUTEX_ARM64) || number == NR_FUTEX_WAITV)
        return SLEEP_ON_FUTEX;
    if (number == (is_x86 ? NR_NANOSLEEP_X86 : NR_NANOSLEEP_ARM64) ||
        number == (is_x86 ? NR_CLOCK_NANOSLEEP_X86 : NR_CLOCK_NANOSLEEP_ARM64))
        return SLEEP_ON_TIMER;
    return SLEEP_ON_OTHER;
}

/* Whether the kernel has CONFIG_SCHED_INFO and CONFIG_FAIR_GROUP_SCHED, as distributions' do. */
static __always_inline bool counts_run_delay(const struct task_struct *task)
{
    return bpf_core_field_exists(task->sched_info) && bpf_core_field_exists(task->se.cfs_rq);
}

/* The run delay in /proc/PID/schedstat, plus the current wait, which Linux has not yet added. */
static __always_inline __u64 total_run_delay(const struct task_struct *task)
{
    __u64 queued, clock;

    if (!counts_run_delay(task))
        return 0;
    queued = task->sched_info.last_queued;
    clock = task->se.cfs_rq->rq->clock;
    return task->sched_info.run_delay + (queued && clock > queued ? clock - queued : 0);
}

/* The task's run queue in its cgroup; NULL on a kernel without CPU quotas. */
static __always_inline const struct cfs_rq *quota_run_queue(const struct task_struct *task)
{
    return bpf_core_field_exists(((struct cfs_rq *)0)->throttle_count) ? task->se.cfs_rq : NULL;
}

/*
 * How long a run queue has been throttled in all, by its own quota or an ancestor's. The run delay
 * cannot tell: it counts throttled time as waiting.
 */
static __always_inline __u64 total_throttled(const struct cfs_rq *queue, bool is_typed)
{
    __u64 total = 0, since, clock;

    if (!bpf_core_field_exists(queue->throttle_count) || !queue)
        return 0;
    if (bpf_core_field_exists(queue->throttled_clock_self_time))
        total = READ_FIELD(is_typed, queue, throttled_clock_self_time);
    else if (bpf_core_field_exists(queue->throttled_clock_pelt_time))
        total = READ_FIELD(is_typed, queue, throttled_clock_pelt_time);
    else if (bpf_core_field_exists(queue->throttled_clock_task_time))
        total = READ_FIELD(is_typed, queue, throttled_clock_task_time);
    if (!READ_FIELD(is_typed, queue, throttle_count))
        return total;
    since = bpf_core_field_exists(queue->throttled_clock_self)
                ? READ_FIELD(is_typed, queue, throttled_clock_self)
                : READ_FIELD(is_typed, queue, throttled_clock);
    clock = is_typed ? queue->rq->clock : BPF_CORE_READ(queue, rq, clock);
    return total + (since && clock > since ? clock - since : 0);
}
