/*
 * Stacks of long off-CPU spans, for the trainers whose trace wants them. A stack can be taken only
 * as the thread is switched out, when the span's length is not known yet.
 */
#pragma once

#include "bpf/programs/maps.h"

/* By thread id, for as long as the thread is off its CPU. */
MAP(stack_map, HASH, PROBE_STACKS_HELD, __u32, struct probe_stacks);
/* Used only with interrupts off. */
MAP(stack_draft_map, PERCPU_ARRAY, 1, __u32, struct probe_stacks);

static __always_inline __u32 frame_count(long bytes)
{
    return bytes > 0 ? bytes / sizeof(__u64) : 0;
}

static __always_inline void take_stacks(void *context, struct probe_thread *thread,
                                        const struct task_struct *task, __u64 now_ns)
{
    const struct probe_owner *owner = &thread->owner;
    const struct probe_lease *lease = setting(SETTING_STACKS_FROM_NS) ? lease_of(owner) : NULL;
    struct probe_stacks *stacks;
    __u32 tid = task->pid;

    if (!lease || !lease->wants_stacks)
        return;
    stacks = bpf_map_lookup_elem(&stack_draft_map, &(__u32){0});
    if (!stacks)
        return;
    stacks->head = head_for(owner, PROBE_STACKS, task->tgid, tid);
    stacks->start_ns = now_ns;
    stacks->kernel_count =
        frame_count(bpf_get_stack(context, stacks->kernel, sizeof(stacks->kernel), 0));
    stacks->user_count =
        frame_count(bpf_get_stack(context, stacks->user, sizeof(stacks->user), BPF_F_USER_STACK));
    thread->switch_out.has_stacks = !bpf_map_update_elem(&stack_map, &tid, stacks, BPF_ANY);
}

/* Emits the stacks of a span that is long enough. Call it before emitting the off-CPU event. */
static __always_inline void emit_stacks(const struct probe_owner *owner, __u32 tid, __u64 length_ns)
{
    struct probe_stacks *stacks = bpf_map_lookup_elem(&stack_map, &tid);
    __u64 from_ns = setting(SETTING_STACKS_FROM_NS);

    if (stacks && from_ns && length_ns >= from_ns)
        emit(owner, stacks, sizeof(*stacks));
    bpf_map_delete_elem(&stack_map, &tid);
}
