/* Runs the program's stack sampler while the monitor asks for samples, and records them. */
#include "ipc/agent/agent.h"
#include "ipc/agent/link.h"

#define MIN_PERIOD_NS (10 * MS_NS)
#define REMOVAL_TIMEOUT_NS SECOND_NS

static struct {
    int64_t period_ns; /* 0: the monitor wants no samples */
    bool has_thread, in_sampler;
} * state;
WIPED_ON_FORK(state)

/* The program's sampler, which a forked child inherits. Written under the agent's lock. */
static void (*sampler)(void);

/* Runs on its own thread, since the sampler may wait for Python's GIL throughout a hang. */
static void *run_sampler(void *unused)
{
    pthread_setname_np(pthread_self(), "rankscope-stack");
    agent_lock();
    while (state->period_ns && sampler) {
        void (*take)(void) = sampler;

        state->in_sampler = true;
        agent_unlock();
        take();
        agent_lock();
        state->in_sampler = false;
        agent_broadcast();
        int64_t next_ns = monotonic_ns() + MAX(state->period_ns, MIN_PERIOD_NS);
        while (state->period_ns && !agent_wait_until(next_ns))
            continue;
    }
    state->has_thread = false;
    agent_unlock();
    return NULL;
}

static void set_period(int64_t period_ns)
{
    state->period_ns = period_ns;
    agent_broadcast();
    if (period_ns && sampler && !state->has_thread)
        state->has_thread = !agent_start_thread(run_sampler);
}

static void on_state(const Rankscope__V1__AgentState *wanted)
{
    set_period(wanted->sample_period_ms * MS_NS);
}

__attribute__((constructor)) static void on_load(void)
{
    static struct link_listener listener = {.on_state = on_state};

    link_listen(&listener);
}

void rankscope_set_sampler(void (*take)(void))
{
    int64_t deadline_ns = monotonic_ns() + REMOVAL_TIMEOUT_NS;

    if (!state)
        return;
    agent_lock();
    sampler = take;
    set_period(state->period_ns);
    while (!take && state->in_sampler && !agent_wait_until(deadline_ns))
        continue;
    agent_unlock();
}

void rankscope_sample(uint32_t tid, const char *thread_name, const char *stack)
{
    struct ring_span span = {.type = RING_SAMPLE, .tid = tid};
    size_t name_size = strnlen(thread_name, RING_NAME_BYTES - 1), length = strlen(stack);
    uint64_t position;

    /* Keeps the innermost frames, which are at the end. */
    if (length >= RING_STACK_BYTES) {
        const char *cut = stack + length - (RING_STACK_BYTES - 1), *frame = strchr(cut, ';');

        stack = frame ? frame + 1 : cut;
        length = strlen(stack);
    }
    span.size = (uint32_t)(sizeof(span) + name_size + 1 + length + 1);
    if (!agent_is_recording() || ring_reserve(span.size, 1, &position))
        return;
    span.start_ns = span.end_ns = monotonic_ns();
    ring_write(position, 0, &span, sizeof(span));
    ring_write(position, sizeof(span), thread_name, name_size);
    ring_write(position, sizeof(span) + name_size, "", 1);
    ring_write(position, sizeof(span) + name_size + 1, stack, length + 1);
    ring_commit(position, span.size);
}
