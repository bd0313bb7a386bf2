/* Runs the program's stack sampler while the monitor asks for samples. */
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

/* Runs on its own thread, since the sampler may wait for its interpreter throughout a hang. */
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
