/* Keeps proc_filter_map up to date as processes fork, exec and exit. */
#pragma once

#include "bpf/programs/running.h"

#define GRACE_BYTES 1024 /* how far these rare events may exceed a lease's budget */

static __always_inline void emit_lifecycle(const struct probe_owner *owner, enum probe_type type,
                                           const struct task_struct *task, __u32 value,
                                           bool oom_killed)
{
    struct probe_lifecycle event = {
        .head = head_for(owner, type, task->tgid, task->pid),
        .at_ns = bpf_ktime_get_ns(),
        .value = value,
        .oom_killed = oom_killed,
    };

    read_comm(&event.comm, task->group_leader);
    emit_records(owner, &event, sizeof(event), GRACE_BYTES, 1);
}

/* The task's id in its own PID namespace, or 0 if that namespace is the host's. */
static __always_inline __u32 id_in_own_namespace(const struct task_struct *task)
{
    const struct pid *ids = BPF_CORE_READ(task, thread_pid);
    __u32 level = BPF_CORE_READ(ids, level);
    const struct upid *own =
        (const void *)((const char *)ids + bpf_core_field_offset(ids->numbers) +
                       (__u64)level * bpf_core_type_size(struct upid));

    return level ? BPF_CORE_READ(own, nr) : 0;
}

SEC("tp_btf/task_newtask")
int rs_fork(const __u64 *arguments)
{
    const struct task_struct *child = (void *)arguments[0];
    const struct probe_owner *parent = owner_of_process(bpf_get_current_pid_tgid() >> 32);
    __u32 pid = child->tgid, own_id;
    struct probe_owner owner;

    if (!parent) {
        /* An entry added as its process died is stale: a new process must not inherit it. */
        if (child->pid == child->tgid && owner_of_process(pid))
            bpf_map_delete_elem(&proc_filter_map, &pid);
        return 0;
    }
    owner = *parent;
    if (child->pid == child->tgid) {
        if (!take_entry(&owner) || bpf_map_update_elem(&proc_filter_map, &pid, &owner, BPF_ANY))
            count_loss(&owner);
    }
    /* The agent reports namespace ids, and the thread may exit before /proc can translate one. */
    own_id = id_in_own_namespace(child);
    if (own_id)
        emit_lifecycle(&owner, PROBE_THREAD_ID, child, own_id, false);
    return 0;
}

/* Flushes this CPU's batch and invalidates its cached owner, when a task stops being followed. */
static __always_inline void invalidate_current(void)
{
    struct probe_running *running = this_cpu();

    if (!running)
        return;
    flush_batch(running);
    running->epoch = 0;
}

/* Stops following a program that gains privileges, which its user may not observe. */
SEC("tp_btf/sched_process_exec")
int rs_exec(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    const struct linux_binprm *program = (void *)arguments[2];
    __u32 pid = task->tgid, old_tid = (__u32)arguments[1];
    const struct probe_owner *owner = owner_of_process(pid);

    if (!owner)
        return 0;
    if (old_tid != pid)
        bpf_map_delete_elem(&thread_map, &old_tid);
    if (BPF_CORE_READ_BITFIELD_PROBED(program, secureexec)) {
        emit_lifecycle(owner, PROBE_SETUID, task, 0, false);
        bpf_map_delete_elem(&proc_filter_map, &pid);
        invalidate_current();
        bpf_map_delete_elem(&thread_map, &pid);
    }
    return 0;
}

SEC("tp_btf/sched_process_exit")
int rs_exit(const __u64 *arguments)
{
    const struct task_struct *task = (void *)arguments[0];
    const struct signal_struct *signal = task->signal;
    __u32 pid = task->tgid, tid = task->pid;
    const struct probe_owner *found = owner_of_process(pid);
    struct probe_owner owner;

    bpf_map_delete_elem(&thread_map, &tid);
    if (!found)
        return 0;
    invalidate_current();
    if (signal->live.counter)
        return 0;
    owner = *found;
    /* Two exiting threads may both see no live thread. The one that deletes the entry reports. */
    if (!bpf_map_delete_elem(&proc_filter_map, &pid))
        emit_lifecycle(&owner, PROBE_EXIT, task,
                       signal->flags & SIGNAL_GROUP_EXIT ? signal->group_exit_code
                                                         : task->exit_code,
                       BPF_CORE_READ(signal, oom_mm) != NULL);
    invalidate_current();
    return 0;
}
