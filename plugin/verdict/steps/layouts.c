/* Maps the members of a rank's steps to the fields of steps.proto, in the order of their numbers.
 */
#include "plugin/verdict/steps/codec_private.h"

const char *const category_names[CONTRIBUTION_TYPE_COUNT] = {
    [SHARE_WORK] = "work",
    [SHARE_UNSEEN] = "unseen",
    [SHARE_SLEEP] = "sleep",
    [SHARE_LOCK] = "lock",
    [SHARE_IN_API] = "inApi",
    [SHARE_KERNELS] = "kernels",
    [SHARE_FOREIGN_CPU] = "foreignCpu",
    [SHARE_OWN_CPU] = "ownCpu",
    [SHARE_JOB_CPU] = "jobCpu",
    [SHARE_THROTTLED] = "throttled",
    [SHARE_IRQ] = "irq",
    [SHARE_MINOR_FAULTS] = "minorFaults",
    [SHARE_MAJOR_FAULTS] = "majorFaults",
    [SHARE_SWAP] = "swap",
    [SHARE_RECLAIM] = "reclaim",
    [SHARE_COMPACTION] = "compaction",
    [SHARE_IO] = "io",
    [SHARE_GC] = "gc",
    [SHARE_GIL] = "gil",
    [SHARE_DATA] = "data",
    [SHARE_STOPPED] = "stopped",
    [SHARE_PEERS] = "peers",
    [SHARE_UNTIMED] = "untimed",
    [CONTRIBUTION_HELD_CPU] = "heldCpu",
    [CONTRIBUTION_HELD_WORKER] = "heldWorker",
    [CONTRIBUTION_WOKE] = "woke",
    [CONTRIBUTION_FED] = "fed",
    [CONTRIBUTION_RANGE] = "range",
    [CONTRIBUTION_PHASE] = "phase",
    [CONTRIBUTION_SAMPLE + PHASE_DATALOADER] = "sampleInDataloader",
    [CONTRIBUTION_SAMPLE + PHASE_FORWARD] = "sampleInForward",
    [CONTRIBUTION_SAMPLE + PHASE_BACKWARD] = "sampleInBackward",
    [CONTRIBUTION_SAMPLE + PHASE_OPTIMIZER] = "sampleInOptimizer",
    [CONTRIBUTION_SAMPLE + PHASE_COMMUNICATION] = "sampleInCommunication",
    [CONTRIBUTION_SAMPLE_OUTSIDE] = "sampleOutside",
    [CONTRIBUTION_SAMPLE_OF_THREAD] = "sampleOfThread",
    [CONTRIBUTION_SAMPLE_OF_WORKER] = "sampleOfWorker",
};

#define LAYOUT(name, ...)                                                                          \
    static const struct member name##_members[] = {__VA_ARGS__};                                   \
    const struct layout name##_layout = {name##_members, COUNT_OF(name##_members)}
#define OF(kind, name) MEMBER(kind, OWNER, name)

/* clang-format off */
#define OWNER struct rankscope_trainer
LAYOUT(trainer,
    OF(TEXT, host),
    OF(TEXT, job),
    OF(UINT, attempt),
    OF(UINT, rank),
    OF(UINT, uid),
    OF(UINT, pid),
    OF(UINT, local_rank),
    OF(UINT, world_size),
    OF(TIME, scheduler_since_ns),
    OF(TIME, memory_since_ns),
    OF(UINT, container));
#undef OWNER

#define OWNER struct step_row
LAYOUT(row,
    OF(UINT, number),
    OF(TIME, start_ns),
    OF(NS, wall_ns),
    OTHER_FIELD, OTHER_FIELD, OTHER_FIELD, OTHER_FIELD,
    OF(FLOAT_NS, arrival_ns),
    OF(FLOAT_NS, profiled_ns),
    OF(UINT, kernels),
    OF(UINT, calls),
    OF(NS, hole_ns),
    OF(NS, progress_ns),
    OF(FLOAT_NS, effort_ns),
    OF(BOOL, is_unsound),
    OF(BOOL, has_gap),
    OF(BOOL, follows_dropped),
    OF(BOOL, knows_strangers),
    OF(UINT, resident_bytes));
#undef OWNER

#define OWNER struct stored_contribution
LAYOUT(contribution,
    OF(UINT, contributor),
    OF(UINT, category),
    OF(FLOAT_NS, contribution.ns),
    OF(UINT, contribution.count));
#undef OWNER

#define OWNER struct stored_segment
LAYOUT(segment,
    OF(UINT, communicator),
    OF(UINT, segment.kind),
    OF(UINT, peer_plus_one),
    OF(UINT, segment.place),
    OF(UINT, segment.count),
    OF(UINT, segment.hash),
    OF(FLOAT_NS, segment.wait_ns),
    OF(FLOAT_NS, segment.start_ns),
    OF(FLOAT_NS, segment.end_ns),
    OF(FRACTION, segment.start_share),
    OF(FRACTION, segment.end_share));
#undef OWNER

#define OWNER activity_t
LAYOUT(wait,
    OF(TIME, start_ns),
    OF(TIME, end_ns),
    OF(UINT, state),
    OF(BOOL, on_lock),
    OF(BOOL, unfinished),
    OF(BOOL, on_timer));
LAYOUT(exit,
    OF(TIME, start_ns),
    OF(TIME, end_ns),
    OF(UINT, pid),
    OF(UINT, status),
    OF(UINT, signal),
    OF(BOOL, oom_killed));
#undef OWNER

#define OWNER struct contributor
LAYOUT(contributor,
    OF(UINT, pid),
    OF(UINT, tid),
    OF(CHARS, comm),
    OTHER_FIELD, OTHER_FIELD,
    OF(BOOL, is_own),
    OF(UINT, cpu),
    OF(TIME, last_ns),
    OF(BOOL, has_open_range),
    OTHER_FIELD,
    OF(TEXT, native_stack),
    OF(TEXT, python_stack),
    OF(TEXT, python_name),
    OF(TIME, sampled_ns),
    OF(TIME, stack_since_ns),
    OF(CHARS, wait_kind),
    OF(TEXT, wait_name),
    OF(TEXT, mount),
    OTHER_FIELD);
const struct layout brief_contributor_layout = {contributor_members, 8};
#undef OWNER

#define OWNER struct signature
static const struct member call_members[] = {
    OF(CHARS, name),
    OF(CHARS, data_type),
    OF(UINT, count),
};
static const struct layout call_layout = {call_members, COUNT_OF(call_members)};
#undef OWNER

#define OWNER struct operation
LAYOUT(operation,
    NESTED(OWNER, call, &call_layout),
    OF(UINT, seq),
    OF(UINT, step),
    OF(TIME, start_ns),
    OF(TIME, end_ns),
    OF(UINT, tid),
    OF(BOOL, has_peer),
    OF(UINT, peer),
    OF(BOOL, is_open),
    OF(BOOL, is_async),
    OF(BOOL, is_early),
    OF(UINT, period_steps),
    OF(UINT, usual_steps),
    OF(CHARS, phase));
#undef OWNER

#define OWNER struct departure
LAYOUT(departure,
    OF(UINT, seq),
    OF(UINT, step),
    NESTED(OWNER, made, &call_layout),
    NESTED(OWNER, usual, &call_layout));
#undef OWNER

#define OWNER struct communicator
LAYOUT(communicator,
    OTHER_FIELD,
    OF(CHARS, description),
    OF(BOOL, is_unnumbered),
    OTHER_FIELD,
    OF(BOOL, is_used),
    OTHER_FIELD,
    OF(UINT, last_seq),
    NESTED(OWNER, current, &operation_layout),
    OTHER_FIELD, OTHER_FIELD);
const struct layout brief_communicator_layout = {communicator_members, 3};
#undef OWNER

#define OWNER struct running_kernel
static const struct member kernel_members[] = {
    OF(TIME, since_ns),
    OF(TIME, until_ns),
    OF(UINT, device_id),
    OF(UINT, stream_id),
    OF(UINT, task_id),
    OF(UINT, steps_outlasted),
    OF(CHARS, name),
    OF(BOOL, is_span),
    OF(BOOL, may_be_wait),
};
static const struct layout kernel_layout = {kernel_members, COUNT_OF(kernel_members)};
#undef OWNER

#define OWNER struct raised
LAYOUT(raised,
    OF(TIME, first_ns),
    OF(TIME, last_ns),
    OF(UINT, pid),
    OF(UINT, tid),
    OF(UINT, class),
    OF(BOOL, is_uncaught),
    OF(BOOL, is_handled),
    OF(CHARS, type),
    OF(TEXT, message),
    OF(TEXT, stack));
#undef OWNER

#define OWNER struct bad_loss
LAYOUT(bad_loss,
    OF(TIME, since_ns),
    OF(UINT, step),
    OF(BOOL, has_diverged));
#undef OWNER

#define OWNER struct stored_fact
LAYOUT(fact,
    OF(CHARS, name),
    OF(CHARS, text));
#undef OWNER

#define OWNER struct rank_steps
LAYOUT(rank,
    OTHER_FIELD, OTHER_FIELD, OTHER_FIELD, OTHER_FIELD,
    OTHER_FIELD, OTHER_FIELD, OTHER_FIELD, OTHER_FIELD,
    OF(UINT, tid),
    OF(UINT, lost),
    OF(BOOL, lacks_scheduler),
    OF(BOOL, lacks_memory),
    OF(BOOL, saw_start),
    OF(TIME, first_ns),
    OF(TIME, last_ns),
    OF(TIME, since_ns),
    OTHER_FIELD,
    OF(UINT, sample_count),
    OF(UINT, torn_count));
LAYOUT(final_state,
    OTHER_FIELD,
    OF(BOOL, has_open_step),
    OTHER_FIELD,
    OF(TIME, began_ns),
    OF(TIME, progressed_ns),
    OF(TIME, counted_ns),
    OF(NS, unwatched_ns),
    OF(TIME, loaded_ns),
    OF(TIME, saved_ns),
    NESTED(OWNER, running_kernel, &kernel_layout),
    OTHER_FIELD, OTHER_FIELD,
    OF(CHARS, worker_comm),
    NESTED(OWNER, exception, &raised_layout),
    NESTED(OWNER, worker_exception, &raised_layout),
    NESTED(OWNER, bad_loss, &bad_loss_layout));
#undef OWNER
/* clang-format on */

void rank_steps_shift_times(struct rank_steps *rank, int64_t shift_ns)
{
    members_shift_times(&trainer_layout, &rank->trainer, shift_ns);
    members_shift_times(&rank_layout, rank, shift_ns);
    members_shift_times(&final_state_layout, rank, shift_ns);
    members_shift_times(&exit_layout, &rank->exit, shift_ns);
    members_shift_times(&exit_layout, &rank->worker_exit, shift_ns);
    members_shift_times(&row_layout, &rank->tail, shift_ns);
    BUFFER_EACH(struct step_row, row, &rank->steps)
        members_shift_times(&row_layout, row, shift_ns);
    TABLE_EACH(contributor, range, &rank->ranges)
        members_shift_times(&contributor_layout, range, shift_ns);
    TABLE_EACH(contributor, thread, &rank->threads) {
        members_shift_times(&contributor_layout, thread, shift_ns);
        members_shift_times(&wait_layout, &thread->wait, shift_ns);
    }
    TABLE_EACH(communicator, communicator, &rank->communicators) {
        members_shift_times(&communicator_layout, communicator, shift_ns);
        for (uint32_t i = 0; i < communicator->operation_count; i++)
            members_shift_times(&operation_layout, &communicator->operations[i], shift_ns);
    }
}
