/*
 * A per-CPU cache of the running task's state. A helper call costs as much as all the rest of a
 * program, so the frequent hooks find their thread here and look nothing up.
 */
#pragma once

#include "bpf/programs/maps.h"
#include "bpf/programs/task.h"

MAP(running_map, PERCPU_ARRAY, 1, __u32, struct probe_running);

static __always_inline struct probe_running *this_cpu(void)
{
    return bpf_map_lookup_elem(&running_map, &(__u32){0});
}

/* A thread's open stalls move with it from CPU to CPU. */
static __always_inline void restore_stalls(struct probe_running *running,
                                           struct probe_thread *thread)
{
    running->stalls = thread->stalls;
    thread->stalls = (struct probe_stalls){};
}

/* If we missed a followed thread's switch, the stall that it was in is lost. */
static __always_inline void count_missed_switch(const struct probe_running *running, __u32 tid)
{
    const struct probe_stalls *stalls = &running->stalls;

    if (running->tid != tid && running->owner.generation &&
        (stalls->open[SLOT_FAULT].start_ns | stalls->open[SLOT_COMPACTION].start_ns |
         stalls->open[SLOT_RECLAIM].start_ns))
        count_loss(&running->owner);
}

/*
 * Loads this user thread into `running`, and returns whether it is followed. The cache is stale if
 * the thread is new to us, the filter has changed, or the kernel did not report a switch.
 */
static __always_inline bool load_running(struct probe_running *running, __u32 pid, __u32 tid)
{
    __u32 epoch = filter_epoch();
    const struct probe_owner *owner;
    struct probe_thread *thread;

    if (running->tid == tid && running->epoch == epoch)
        return running->owner.generation;
    count_missed_switch(running, tid);
    owner = tid ? owner_of_process(pid) : NULL;
    if (owner && (running->tid != tid || running->owner.generation != owner->generation)) {
        thread = find_thread(owner, tid);
        if (thread)
            restore_stalls(running, thread);
        else
            running->stalls = (struct probe_stalls){};
    }
    running->owner = owner ? *owner : (struct probe_owner){};
    running->pid = pid;
    /* An interrupt's hook may come at any point, and must not see a half-filled cache as valid. */
    barrier();
    running->tid = tid;
    running->epoch = epoch;
    return owner;
}

static __always_inline bool load_current(struct probe_running *running)
{
    __u64 ids = current_ids();

    return load_running(running, ids >> 32, (__u32)ids);
}

/* Caches the incoming task. `thread` is NULL unless it is followed and has left a CPU before. */
static __always_inline void switch_to(struct probe_running *running, const struct task_struct *next,
                                      struct probe_thread *thread)
{
    running->tid = next->pid;
    running->pid = next->tgid;
    running->owner.generation = running->epoch = 0;
    /* No task switch happens in an interrupt, so these flags can only be left from a detach. */
    running->in_hard_irq = running->in_soft_irq = false;
    if (!thread || (next->flags & PF_KTHREAD))
        return;
    running->owner = thread->owner;
    running->epoch = thread->epoch;
    restore_stalls(running, thread);
}

/* Returns false if this hook has interrupted another hook that is using the batch. */
static __always_inline bool lock_batch(struct probe_running *running)
{
    if (running->batch_is_locked)
        return false;
    running->batch_is_locked = true;
    barrier();
    return true;
}

static __always_inline void unlock_batch(struct probe_running *running)
{
    barrier();
    running->batch_is_locked = false;
}

static __always_inline void emit_batch(struct probe_running *running)
{
    struct probe_batch *batch = &running->batch;
    const struct probe_owner owner = {0, batch->head.lease, batch->head.generation};
    __u64 count = running->batched;
    __u64 size = offsetof(struct probe_batch, stalls) + count * sizeof(batch->stalls[0]);

    /* An old verifier must see the bound on the same register that is passed. */
    barrier_var(size);
    if (count && size <= sizeof(*batch))
        emit_records(&owner, batch, size, 0, count);
    running->batched = 0;
}

/* Returns whether the batch is now empty. */
static __always_inline bool flush_batch(struct probe_running *running)
{
    if (!running->batched)
        return true;
    if (!lock_batch(running))
        return false;
    emit_batch(running);
    unlock_batch(running);
    return true;
}

/* Adds a short stall to this CPU's batch. If it returns false, the caller must emit the stall. */
static __always_inline bool add_to_batch(struct probe_running *running,
                                         const struct probe_short_stall *stall)
{
    struct probe_batch *batch = &running->batch;
    __u64 at;

    if (!lock_batch(running))
        return false;
    if (running->batched >= PROBE_BATCH_STALLS || batch->head.tid != running->tid ||
        batch->head.generation != running->owner.generation)
        emit_batch(running);
    at = running->batched;
    if (!at) {
        batch->head = head_for(&running->owner, PROBE_BATCH, running->pid, running->tid);
        read_current_comm(&batch->comm);
    }
    barrier_var(at);
    batch->stalls[at & (PROBE_BATCH_STALLS - 1)] = *stall;
    running->batched = at + 1;
    unlock_batch(running);
    return true;
}

/* Attached to no event: probes_flush() runs it on a CPU to have the batch written at once. */
SEC("raw_tp")
int rs_flush(void *unused)
{
    struct probe_running *running = this_cpu();

    return !running || flush_batch(running);
}
