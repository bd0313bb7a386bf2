/* Adds samples of stacks to the step in hand, and keeps each thread's latest. */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/record/frames.h"
#include "proto/util/text.h"

/* A forked worker also has the frames of its parent. */
static const char *stack_of_worker(const char *stack)
{
    return stack_from(stack, WORKER_LOOP) ?: stack_from(stack, "_bootstrap") ?: stack;
}

static bool awaits_task(const char *stack)
{
    struct stack_frame frame;

    return stack_next_frame(&stack, &frame) && frame_is_function(&frame, WORKER_LOOP) &&
           stack_next_frame(&stack, &frame) && frame_is_function(&frame, "get");
}

static unsigned type_of_sample(const struct rank_steps_builder *builder, const activity_t *record)
{
    if (record->pid != builder->rank->trainer.pid)
        return CONTRIBUTION_SAMPLE_OF_WORKER;
    if (record->tid != builder->rank->tid)
        return CONTRIBUTION_SAMPLE_OF_THREAD;
    bool is_waiting = wait_is_for_another(record->wait_kind);
    return sample_type_of_phase(ledger_phase_at(&builder->ledger, record->start_ns, is_waiting));
}

static void keep_wait(struct rank_steps_builder *builder, struct contributor *who,
                      const activity_t *record)
{
    contributions_keep_text(builder, &who->wait_name, record->wait_name);
    contributions_keep_text(builder, &who->mount, record->mount);
}

static void keep_latest(struct rank_steps_builder *builder, struct contributor *thread,
                        const activity_t *record, const char *stack)
{
    const char *kind = record->wait_kind ?: "";

    if (!thread->python_stack || strcmp(thread->python_stack, stack) != 0)
        thread->stack_since_ns = record->start_ns;
    if (thread->stack_since_ns == record->start_ns || strcmp(thread->wait_kind, kind) != 0) {
        free(thread->wait_name);
        free(thread->mount);
        thread->wait_name = thread->mount = NULL;
    }
    thread->sampled_ns = record->start_ns;
    text_repair(thread->wait_kind, sizeof(thread->wait_kind), kind);
    keep_wait(builder, thread, record);
    contributions_keep_text(builder, &thread->python_stack, stack);
    contributions_keep_text(builder, &thread->python_name, record->comm);
}

void samples_add(struct rank_steps_builder *builder, const activity_t *record)
{
    struct contributor *thread = contributions_own_thread(builder, record);
    unsigned type = type_of_sample(builder, record);
    const char *stack = record->user_stack ?: "";
    char abridged[ABRIDGED_STACK_BYTES];

    if (!thread || !*stack)
        return;
    if (type == CONTRIBUTION_SAMPLE_OF_WORKER)
        stack = stack_of_worker(stack);
    keep_latest(builder, thread, record, stack);
    builder->rank->sample_count++;
    if (type == CONTRIBUTION_SAMPLE_OF_WORKER && (record->tid != record->pid || awaits_task(stack)))
        return;
    struct contributor *site =
        rank_steps_get_site(builder->rank, thread->wait_kind, stack_abridge(stack, abridged));
    if (!site)
        return;
    keep_wait(builder, site, record);
    contributions_add(builder, site, type, sample_weight_ns(record));
}
