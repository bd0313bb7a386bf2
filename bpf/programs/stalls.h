/* Stalls, in which Linux takes a thread's time: faults, reclaim, compaction, interrupts. */
#pragma once

#include "bpf/programs/running.h"

/* A fault that blocked is retried. A begin within this time of resuming is the same fault. */
#define RETRY_NS 1000000
#define MAX_TREE_DEPTH 40
/* A batch's age is checked when a stall ends. With `Irq` on, timer interrupts are stalls. */
#define MAX_BATCH_AGE_NS 10000000

/* This CPU's state, if a followed thread runs on it. */
static __always_inline struct probe_running *followed_thread(void)
{
    struct probe_running *running = this_cpu();

    return running && load_current(running) ? running : NULL;
}

/* Reads the clock and `accounted_ns` together: an interrupt between them would count twice. */
static __always_inline __u64 read_clock(const struct probe_stalls *stalls, __u64 *accounted_ns)
{
    const volatile __u64 *accounted = &stalls->accounted_ns;
    __u64 now_ns;
    int tries = 3;

    do {
        *accounted_ns = *accounted;
        now_ns = bpf_ktime_get_ns();
    } while (*accounted_ns != *accounted && --tries);
    return now_ns;
}

static __always_inline void open_stall(struct probe_stalls *stalls, enum probe_stall_slot slot)
{
    stalls->open[slot].start_ns = read_clock(stalls, &stalls->open[slot].accounted_ns);
}

static __always_inline int begin_stall(enum probe_setting key, enum probe_stall_slot slot)
{
    struct probe_running *running = followed_thread();

    if (running && setting(key))
        open_stall(&running->stalls, slot);
    return 0;
}

static __always_inline void emit_stall(struct probe_running *running, enum probe_type type,
                                       __u64 start_ns, __u64 end_ns, __u64 own_ns)
{
    const struct probe_owner owner = running->owner; /* which an interrupt's hook may change */
    struct probe_stall event = {
        .head = head_for(&owner, type, running->pid, running->tid),
        .start_ns = start_ns,
        .end_ns = end_ns,
        .own_ns = own_ns,
    };

    read_current_comm(&event.comm);
    emit(&owner, &event, sizeof(event));
}

static __always_inline int close_stall(struct probe_running *running, enum probe_stall_slot slot,
                                       enum probe_type type)
{
    struct probe_stalls *stalls = &running->stalls;
    __u64 start_ns = stalls->open[slot].start_ns, length_ns, inner_ns, own_ns;

    if (!start_ns)
        return 0;
    stalls->open[slot].start_ns = 0;
    length_ns = read_clock(stalls, &inner_ns) - start_ns;
    inner_ns -= stalls->open[slot].accounted_ns;
    own_ns = length_ns > inner_ns ? length_ns - inner_ns : 0;
    __sync_fetch_and_add(&stalls->accounted_ns, own_ns);
    if (length_ns >= setting(SETTING_SUM_BELOW_NS) || length_ns >= MAX_BATCH_AGE_NS ||
        !add_to_batch(running, &(struct probe_short_stall){start_ns, length_ns, own_ns, type, 0}))
        emit_stall(running, type, start_ns, start_ns + length_ns, own_ns);
    if (start_ns + length_ns - running->batch.stalls[0].start_ns >= MAX_BATCH_AGE_NS)
        flush_batch(running);
    return 0;
}

static __always_inline int end_stall(enum probe_stall_slot slot, enum probe_type type)
{
    struct probe_running *running = followed_thread();

    return running ? close_stall(running, slot, type) : 0;
}

static __always_inline bool came_from_kernel(const struct bpf_perf_event_data *sample)
{
#ifdef __x86_64__
    return (__s64)sample->regs.rip < 0;
#else
    return (__s64)sample->regs.pc < 0;
#endif
}

SEC("perf_event")
int rs_fault_begin(struct bpf_perf_event_data *sample)
{
    struct probe_running *running = followed_thread();
    struct probe_stalls *stalls;

    if (!running || !setting(SETTING_MEMORY))
        return 0;
    stalls = &running->stalls;
    /* Ignore a retry. Any other begin replaces the open fault, since a failed fault never ends. */
    if (stalls->open[SLOT_FAULT].start_ns && stalls->fault_address == sample->addr &&
        bpf_ktime_get_ns() - stalls->fault_resumed_ns < RETRY_NS)
        return 0;
    stalls->fault_address = sample->addr;
    stalls->fault_call = came_from_kernel(sample) ? current_system_call() : NO_SYSTEM_CALL;
    open_stall(stalls, SLOT_FAULT);
    return 0;
}

SEC("perf_event")
int rs_minor_end(struct bpf_perf_event_data *sample)
{
    return end_stall(SLOT_FAULT, PROBE_PAGE_FAULT);
}

/* A major fault on memory with no file on disk, private or shared, must be a read from swap. */
static __always_inline bool is_anonymous(const struct vm_area_struct *area)
{
    const struct file *file = BPF_CORE_READ(area, vm_file);

    return !file || BPF_CORE_READ(file, f_inode, i_sb, s_magic) == TMPFS_MAGIC;
}

static long note_anonymous(struct task_struct *task, struct vm_area_struct *area, void *anonymous)
{
    *(bool *)anonymous = is_anonymous(area);
    return 0;
}

SEC("perf_event")
int rs_major_end(struct bpf_perf_event_data *sample)
{
    struct probe_running *running = followed_thread();
    bool anonymous = false;

    if (!running)
        return 0;
    bpf_find_vma(bpf_get_current_task_btf(), sample->addr, note_anonymous, &anonymous, 0);
    return close_stall(running, SLOT_FAULT, anonymous ? PROBE_SWAP : PROBE_PAGE_FAULT);
}

/* For kernels before 5.17, which lack bpf_find_vma() and keep mappings in a red-black tree. */
SEC("perf_event")
int rs_major_end_rb(struct bpf_perf_event_data *sample)
{
    const struct task_struct *task = (void *)bpf_get_current_task();
    const struct rb_node *node;
    struct probe_running *running = followed_thread();
    bool anonymous = false;

    if (!running)
        return 0;
    node = BPF_CORE_READ(task, mm, mm_rb.rb_node);
    for (int depth = 0; depth < MAX_TREE_DEPTH && node; depth++) {
        const struct vm_area_struct *area =
            (const void *)((const char *)node -
                           bpf_core_field_offset(struct vm_area_struct, vm_rb));

        if (sample->addr < BPF_CORE_READ(area, vm_start)) {
            node = BPF_CORE_READ(node, rb_left);
        } else if (sample->addr >= BPF_CORE_READ(area, vm_end)) {
            node = BPF_CORE_READ(node, rb_right);
        } else {
            anonymous = is_anonymous(area);
            break;
        }
    }
    return close_stall(running, SLOT_FAULT, anonymous ? PROBE_SWAP : PROBE_PAGE_FAULT);
}

#define MEMORY_STALL(name, tracepoint, slot, type)                                                 \
    SEC("tp_btf/" #tracepoint "_begin") int rs_##name##_begin(void *arguments)                     \
    {                                                                                              \
        return begin_stall(SETTING_MEMORY, slot);                                                  \
    }                                                                                              \
    SEC("tp_btf/" #tracepoint "_end") int rs_##name##_end(void *arguments)                         \
    {                                                                                              \
        return end_stall(slot, type);                                                              \
    }

MEMORY_STALL(compact, mm_compaction, SLOT_COMPACTION, PROBE_COMPACTION)
MEMORY_STALL(reclaim, mm_vmscan_direct_reclaim, SLOT_RECLAIM, PROBE_RECLAIM)
/* Reclaim at a cgroup's memory limit does not fire the direct reclaim tracepoints. */
MEMORY_STALL(memcg, mm_vmscan_memcg_reclaim, SLOT_RECLAIM, PROBE_RECLAIM)

static __always_inline int interrupt(enum probe_stall_slot slot, bool entering)
{
    struct probe_running *running = this_cpu();

    if (running && slot == SLOT_HARD_IRQ)
        running->in_hard_irq = entering;
    else if (running)
        running->in_soft_irq = entering;
    return entering ? begin_stall(SETTING_SCHEDULER, slot) : end_stall(slot, PROBE_IRQ);
}

#define INTERRUPT(name, tracepoint, slot)                                                          \
    SEC("tp_btf/" #tracepoint "_entry") int rs_##name##_entry(void *arguments)                     \
    {                                                                                              \
        return interrupt(slot, true);                                                              \
    }                                                                                              \
    SEC("tp_btf/" #tracepoint "_exit") int rs_##name##_exit(void *arguments)                       \
    {                                                                                              \
        return interrupt(slot, false);                                                             \
    }

INTERRUPT(irq, irq_handler, SLOT_HARD_IRQ)
INTERRUPT(soft, softirq, SLOT_SOFT_IRQ)
/* On x86 the timer does not go through irq_handler. */
INTERRUPT(timer, local_timer, SLOT_HARD_IRQ)
