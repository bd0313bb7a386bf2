/* Finds a hang among attached processes, which mark nothing, from their stacks alone. */
#include "plugin/verdict/model/hang.h"
#include "proto/record/frames.h"

static const struct contributor *main_thread(const struct rank_state *rank)
{
    const struct contributor *thread = rank_steps_thread(rank->rank, rank->rank->tid);

    return thread && thread->python_stack && !rank->has_ended ? thread : NULL;
}

/* For how long it has had one stack. A busy loop has one too, so a sleep must be unbroken. */
static int64_t still_ns(const struct contributor *thread)
{
    int64_t ns = thread->sampled_ns - thread->stack_since_ns;

    if (!*thread->wait_kind)
        return ns;
    return thread->wait.unfinished ? MIN(ns, thread->wait.end_ns - thread->wait.start_ns) : 0;
}

static bool is_in_collective(const struct contributor *thread)
{
    static const char *const files[] = {"/torch/distributed/", "/torch/nn/parallel/"};
    struct stack_frame frame = {.file = ""};

    for (const char *at = thread->python_stack; stack_next_frame(&at, &frame);)
        continue;
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (memmem(frame.file, (size_t)frame.file_length, files[i], strlen(files[i])))
            return true;
    /* DDP waits for its gradients inside the backward pass. */
    return !frame_is_own(&frame) &&
           (frame_is_function(&frame, "_engine_run_backward") ||
            frame_is_function(&frame, "backward") || frame_is_function(&frame, "synchronize"));
}

/* The innermost frame of the job's own code, or else the whole stack. */
static bool stand_alike(const struct contributor *a, const struct contributor *b)
{
    struct stack_frame one, other;

    if (!a || !b)
        return false;
    if (!stack_find_own(a->python_stack, &one) || !stack_find_own(b->python_stack, &other))
        return !strcmp(a->python_stack, b->python_stack);
    return one.length == other.length && !memcmp(one.text, other.text, (size_t)one.length);
}

/* The thread that stands where most do (Boyer and Moore's vote), or NULL. */
static const struct contributor *find_majority(const struct job_state *state)
{
    const struct contributor *candidate = NULL;
    size_t votes = 0, count = 0;

    EACH_RANK(rank, state) {
        candidate = votes ? candidate : main_thread(rank);
        votes += stand_alike(candidate, main_thread(rank)) ? 1 : -1;
    }
    EACH_RANK(rank, state)
        count += stand_alike(candidate, main_thread(rank));
    return 2 * count > state->count && count < state->count ? candidate : NULL;
}

bool stacks_find_roots(struct job_state *state, struct buffer *roots)
{
    int64_t waited_ns = 0, least_ns = INT64_MAX;
    size_t collective_count = 0;
    bool all_sleep = true;

    EACH_RANK(rank, state) {
        if (rank->rank->began_ns || !main_thread(rank))
            return false;
        collective_count += is_in_collective(main_thread(rank));
    }
    const struct contributor *majority = find_majority(state);
    bool is_by_call = collective_count && collective_count < state->count;
    EACH_RANK(rank, state) {
        const struct contributor *thread = main_thread(rank);

        rank->still_ns = still_ns(thread);
        least_ns = MIN(least_ns, rank->still_ns);
        if (is_by_call ? is_in_collective(thread) : majority && stand_alike(majority, thread)) {
            waited_ns = MAX(waited_ns, rank->still_ns);
            continue;
        }
        all_sleep &= *thread->wait_kind && rank->still_ns >= STILL_STACK_NS;
        verdict_append(state->verdict, roots, &rank, sizeof(void *));
    }
    /* A rank that works while others wait may be evaluating, and one alone may only be resting. */
    if ((all_sleep && waited_ns >= STILL_STACK_NS) || MAX(waited_ns, least_ns) >= START_HANG_NS)
        return true;
    if (MAX(waited_ns, least_ns) >= HANG_NS / 2)
        verdict_note(state->verdict, state->job,
                     "its stacks have stood still for %s, which may yet be a hang; ask again",
                     TIME(MAX(waited_ns, least_ns)));
    roots->size = 0;
    return false;
}
