/* Each CPU's recent history of holders: the processes that ran while a trainer's thread waited. */
#pragma once

#include "bpf/programs/maps.h"
#include "bpf/programs/task.h"

/* A process's runs within this time are merged into one slice, so the history reaches further. */
#define MERGE_NS 1000000
#define MERGE_DEPTH 4

struct slice {
    __u64 first_ns, last_ns;
    struct probe_holder holder;
};

struct history {
    __u64 since_ns;        /* when the running task got the CPU */
    __u32 newest, running; /* positions in `slices`, for slice_at() */
    struct slice slices[PROBE_SLICES];
};

/* Not a per-CPU map: rs_migrate reads another CPU's history. The loader sets one entry per CPU. */
MAP(history_map, ARRAY, 1, __u32, struct history);
/* Used only with interrupts off. */
MAP(scratch_map, PERCPU_ARRAY, 1, __u32, struct probe_holders);

static __always_inline struct slice *slice_at(struct history *history, __u32 index)
{
    /* Without the barrier the compiler may drop the mask that the verifier needs to see. */
    barrier_var(index);
    return &history->slices[index & (PROBE_SLICES - 1)];
}

static __always_inline void name_holder(struct probe_holder *holder, const struct task_struct *task)
{
    holder->pid = task->tgid;
    if (holder->pid)
        read_comm(&holder->comm, task->group_leader);
}

/* Ends the running slice. `last` gets its holder, with the length of this run alone. */
static __always_inline void history_leave(struct history *history, const struct task_struct *prev,
                                          __u64 now_ns, struct probe_holder *last)
{
    struct slice *slice = slice_at(history, history->running);

    /* The pids differ at the first switch after the programs were attached. */
    if (slice->holder.pid != (__u32)prev->tgid)
        name_holder(&slice->holder, prev);
    slice->holder.held_ns += now_ns - history->since_ns;
    slice->last_ns = now_ns;
    *last = slice->holder;
    last->held_ns = now_ns - history->since_ns;
    history->since_ns = now_ns;
}

static __always_inline void history_enter(struct history *history, const struct task_struct *next,
                                          __u64 now_ns)
{
    struct slice *slice;

    for (__u32 back = 0; back < MERGE_DEPTH; back++) {
        slice = slice_at(history, history->newest - back);
        if (now_ns - slice->first_ns > MERGE_NS)
            break;
        if (slice->holder.pid == (__u32)next->tgid) {
            history->running = history->newest - back;
            return;
        }
    }
    history->running = ++history->newest;
    slice = slice_at(history, history->newest);
    slice->first_ns = slice->last_ns = now_ns;
    slice->holder.held_ns = 0;
    name_holder(&slice->holder, next);
}

/*
 * Copies into scratch_map the holder of the slice `back` places before the newest, with its CPU
 * time since `from_ns`. Returns whether older slices matter. The function is global so that the
 * verifier checks it once, not once for each slice.
 */
__noinline int copy_share(__u32 cpu, __u32 back, __u64 from_ns, __u64 now_ns)
{
    struct history *history = bpf_map_lookup_elem(&history_map, &cpu);
    struct probe_holders *event = bpf_map_lookup_elem(&scratch_map, &(__u32){0});
    struct probe_holder *share;
    const struct slice *slice;
    __u64 last_ns, at = back;

    barrier_var(at);
    if (!history || !event || at >= PROBE_SLICES)
        return 0;
    slice = slice_at(history, history->newest - back);
    share = &event->holders[at];
    *share = slice->holder;
    last_ns = slice->last_ns;
    if (history->newest - back == history->running && now_ns > history->since_ns) {
        share->held_ns += now_ns - history->since_ns;
        last_ns = now_ns;
    }
    if (last_ns <= from_ns)
        share->held_ns = 0;
    else if (share->held_ns > last_ns - from_ns)
        share->held_ns = last_ns - from_ns;
    return slice->first_ns > from_ns;
}

/* Reports who has held the thread's CPU since `from_ns`. */
static __always_inline void emit_holders(const struct probe_thread *thread, __u32 tid,
                                         __u64 from_ns, __u64 now_ns)
{
    struct probe_holders *event = bpf_map_lookup_elem(&scratch_map, &(__u32){0});
    __u64 count = 0, size;

    if (!event)
        return;
    while (count < PROBE_SLICES - MERGE_DEPTH && copy_share(thread->cpu, count, from_ns, now_ns))
        count++;
    /* Slices that began just before `from_ns` may have had later runs merged into them. */
    for (__u32 more = 1; more < MERGE_DEPTH; more++)
        copy_share(thread->cpu, count + more, from_ns, now_ns);
    size =
        offsetof(struct probe_holders, holders) + (count + MERGE_DEPTH) * sizeof(event->holders[0]);
    event->head = head_for(&thread->owner, PROBE_HOLDERS, thread->pid, tid);
    event->start_ns = thread->switch_out.start_ns;
    emit(&thread->owner, event, size);
}
