/* While the monitor asks for them, has the trainer's interpreter say where its threads are. */
#include "ipc/agent/writer.h"

#define MIN_PERIOD_NS (10 * MS_NS)
#define REMOVAL_PATIENCE_NS SECOND_NS

/* Outside the agent, so that a forked child keeps it. Written under the agent's lock. */
static void (*sampler)(void);

/* A thread of its own, since an interpreter may keep it waiting for as long as a hang lasts. */
static void *run_sampler(void *unused)
{
    pthread_setname_np(pthread_self(), "rankscope-stack");
    pthread_mutex_lock(&agent->lock);
    while (agent->sample_period_ns && sampler) {
        void (*take)(void) = sampler;
        int64_t next_ns;

        agent->in_sampler = true;
        pthread_mutex_unlock(&agent->lock);
        take();
        pthread_mutex_lock(&agent->lock);
        agent->in_sampler = false;
        pthread_cond_broadcast(&agent->changed);
        next_ns = monotonic_ns() + MAX(agent->sample_period_ns, MIN_PERIOD_NS);
        while (agent->sample_period_ns && agent_wait_until(next_ns))
            continue;
    }
    agent->is_sampling = false;
    pthread_mutex_unlock(&agent->lock);
    return NULL;
}

void sampler_set_period(int64_t period_ns)
{
    agent->sample_period_ns = period_ns;
    pthread_cond_broadcast(&agent->changed);
    if (period_ns && sampler && !agent->is_sampling)
        agent->is_sampling = !agent_start_thread(run_sampler);
}

void rankscope_set_sampler(void (*take)(void))
{
    int64_t deadline_ns = monotonic_ns() + REMOVAL_PATIENCE_NS;

    if (!agent)
        return;
    pthread_mutex_lock(&agent->lock);
    sampler = take;
    sampler_set_period(agent->sample_period_ns);
    while (!take && agent->in_sampler && agent_wait_until(deadline_ns))
        continue;
    pthread_mutex_unlock(&agent->lock);
}

void rankscope_sample(uint32_t tid, const char *thread_name, const char *stack)
{
    struct ring_span span = {.type = RING_SAMPLE, .tid = tid};
    size_t name_size = strnlen(thread_name, RING_NAME_BYTES - 1), length = strlen(stack);
    uint64_t position;

    /* The innermost frames, at the end, say most. */
    if (length >= RING_STACK_BYTES) {
        const char *cut = stack + length - (RING_STACK_BYTES - 1), *frame = strchr(cut, ';');

        stack = frame ? frame + 1 : cut;
        length = strlen(stack);
    }
    span.size = (uint32_t)(sizeof(span) + name_size + 1 + length + 1);
    if (!agent_is_recording() || !ring_reserve(span.size, 1, &position))
        return;
    span.start_ns = span.end_ns = monotonic_ns();
    ring_write(position, 0, &span, sizeof(span));
    ring_write(position, sizeof(span), thread_name, name_size);
    ring_write(position, sizeof(span) + name_size, "", 1);
    ring_write(position, sizeof(span) + name_size + 1, stack, length + 1);
    ring_commit(position, span.size);
}
