/* The maps, and what every program does with them: find a task's trainer, and write to its ring. */
#pragma once

#include "bpf/programs/kernel.h"
#include "bpf/shared.h"

#define MAP(name, kind, count, key_type, value_type)                                               \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_##kind);                                                         \
        __uint(max_entries, count);                                                                \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

MAP(proc_filter_map, HASH, PROBE_PROCESSES, __u32, struct probe_owner);
MAP(kernel_filter_map, HASH, 2 * PROBE_LEASES, struct probe_comm, struct probe_owner);
MAP(trace_cfg_map, ARRAY, SETTING_COUNT, __u32, __u64);
/* Changes after the monitor has changed a filter, which invalidates every cached owner. */
MAP(epoch_map, ARRAY, 1, __u32, __u32);
/* By thread id, because Linux 5.10 has no task-local storage. */
MAP(thread_map, HASH, PROBE_THREADS, __u32, struct probe_thread);

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, PROBE_LEASES);
    __type(key, __u32);
    __type(value, struct probe_lease);
} lease_map SEC(".maps");

/* The loader sets the size. */
struct ring {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 16);
};

/* clang-format off */
#define EACH_RING(do) \
    do(0) do(1) do(2) do(3) do(4) do(5) do(6) do(7) \
    do(8) do(9) do(10) do(11) do(12) do(13) do(14) do(15)
#define DEFINE_RING(n) struct ring osprobe_map_##n SEC(".maps");
#define LIST_RING(n) &osprobe_map_##n,

EACH_RING(DEFINE_RING)

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, PROBE_RINGS);
    __type(key, __u32);
    __array(values, struct ring);
} ring_map SEC(".maps") = {.values = {EACH_RING(LIST_RING)}};
/* clang-format on */

static const struct probe_thread new_thread;

static __always_inline __u64 setting(__u32 key)
{
    const __u64 *value = bpf_map_lookup_elem(&trace_cfg_map, &key);

    return value ? *value : 0;
}

static __always_inline __u32 filter_epoch(void)
{
    const volatile __u32 *epoch = bpf_map_lookup_elem(&epoch_map, &(__u32){0});

    return epoch ? *epoch : 0;
}

static __always_inline const struct probe_owner *owner_of_process(__u32 pid)
{
    return bpf_map_lookup_elem(&proc_filter_map, &pid);
}

/* Only a kernel thread is matched by name, because a user process can take any name. */
static __always_inline const struct probe_owner *owner_of(const struct task_struct *task)
{
    struct probe_comm name = {};

    if (!task->pid)
        return NULL;
    if (!(task->flags & PF_KTHREAD))
        return owner_of_process(task->tgid);
    bpf_core_read_str(name.text, sizeof(name.text), &task->comm);
    return bpf_map_lookup_elem(&kernel_filter_map, &name);
}

static __always_inline struct probe_lease *lease_of(const struct probe_owner *owner)
{
    __u32 index = owner->lease;
    struct probe_lease *lease = bpf_map_lookup_elem(&lease_map, &index);

    /* A free lease has the generation 0, as has a copy of an owner that was just cleared. */
    return lease && owner->generation && lease->generation == owner->generation ? lease : NULL;
}

static __always_inline void count_loss(const struct probe_owner *owner)
{
    struct probe_lease *lease = lease_of(owner);

    if (lease)
        __sync_fetch_and_add(&lease->lost, 1);
}

/* Whether the user's quota allows a new entry in proc_filter_map or thread_map. Counts it if so. */
static __always_inline bool take_entry(const struct probe_owner *owner)
{
    const struct probe_lease *lease = lease_of(owner);
    __u32 index = lease ? lease->user : PROBE_LEASES;
    struct probe_lease *user = bpf_map_lookup_elem(&lease_map, &index);

    if (!user || user->free_entries <= 0)
        return false;
    __sync_fetch_and_add(&user->free_entries, -1);
    return true;
}

static __always_inline struct probe_thread *find_thread(const struct probe_owner *owner, __u32 tid)
{
    struct probe_thread *thread = bpf_map_lookup_elem(&thread_map, &tid);

    return thread && thread->owner.generation == owner->generation ? thread : NULL;
}

static __always_inline struct probe_thread *get_thread(const struct probe_owner *owner, __u32 pid,
                                                       __u32 tid)
{
    struct probe_thread *thread = find_thread(owner, tid);

    if (thread)
        return thread;
    if (take_entry(owner) && !bpf_map_update_elem(&thread_map, &tid, &new_thread, BPF_ANY))
        thread = bpf_map_lookup_elem(&thread_map, &tid);
    if (!thread) {
        count_loss(owner);
        return NULL;
    }
    thread->owner = *owner;
    thread->pid = pid;
    return thread;
}

/* The thread_map entry of a followed task that has left a CPU before, or else NULL. */
static __always_inline struct probe_thread *known_thread(const struct task_struct *task)
{
    __u32 tid = task->pid, epoch = filter_epoch();
    struct probe_thread *thread = tid ? bpf_map_lookup_elem(&thread_map, &tid) : NULL;
    const struct probe_owner *owner;

    if (!thread || (thread->epoch == epoch && thread->pid == (__u32)task->tgid))
        return thread;
    owner = owner_of(task);
    if (!owner || owner->generation != thread->owner.generation)
        return NULL;
    thread->epoch = epoch;
    return thread;
}

static __always_inline struct probe_head head_for(const struct probe_owner *owner,
                                                  enum probe_type type, __u32 pid, __u32 tid)
{
    return (struct probe_head){type, owner->lease, owner->generation, pid, tid};
}

/*
 * Writes an event to the owner's ring, or counts `records` as lost. The reader runs on a timer, and
 * is woken only when a quarter of a budget is used: a wake-up costs a hundred times what reading an
 * event does. A rare event may exceed the budget by `grace` bytes.
 */
static __always_inline void emit_records(const struct probe_owner *owner, void *event, __u64 size,
                                         __s64 grace, __u64 records)
{
    struct probe_lease *lease = lease_of(owner);
    __u64 flags = BPF_RB_NO_WAKEUP;
    __s64 backlog;
    __u32 index;
    void *ring;

    if (!lease)
        return;
    backlog = (__s64)(lease->produced - lease->consumed + PROBE_COST(size));
    if (backlog > (__s64)(lease->budget / 4) && !lease->woken) {
        lease->woken = 1;
        flags = BPF_RB_FORCE_WAKEUP;
    }
    index = lease->ring;
    ring = bpf_map_lookup_elem(&ring_map, &index);
    if (!ring || backlog > (__s64)lease->budget + grace ||
        bpf_ringbuf_output(ring, event, size, flags))
        __sync_fetch_and_add(&lease->lost, records);
    else
        __sync_fetch_and_add(&lease->produced, PROBE_COST(size));
}

static __always_inline void emit(const struct probe_owner *owner, void *event, __u64 size)
{
    emit_records(owner, event, size, 0, 1);
}
