/* Declares the members of communicators in the replay log, where every later monitor finds them. */
#include "ipc/agent/agent.h"
#include "proto/record/rank_runs.h"

#include <stdlib.h>

#define MAX_DECLARATIONS 4096
/* The rest of the replay log is for a device's names. */
#define MAX_DECLARED_BYTES MIB

/* The agent's lock guards both. The list is oldest first, and a fork empties it through `count`. */
static struct declaration {
    uint64_t name_hash, hash;
} declarations[MAX_DECLARATIONS];
static struct {
    size_t count, bytes, ranks;
} * state;
WIPED_ON_FORK(state)

static uint64_t hash_of(const char *at, const char *end)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */

    for (; at < end; at++)
        hash = (hash ^ (uint8_t)*at) * UINT64_C(0x100000001b3);
    return hash;
}

static bool is_in_force(struct declaration declaration)
{
    for (size_t i = state->count; i--;)
        if (declarations[i].name_hash == declaration.name_hash)
            return declarations[i].hash == declaration.hash;
    return false;
}

static int append_locked(const struct ring_group *group, size_t size)
{
    const char *name = (const char *)(group + 1), *end = (const char *)group + size;
    const struct declaration declaration = {hash_of(name, name + strlen(name)), hash_of(name, end)};
    const struct kept_entry head = {.size = (uint16_t)size,
                                    .channel = RING_GROUP_CHANNEL,
                                    .is_definition = true,
                                    .position = load_acquire(&writer->ring->head)};

    if (is_in_force(declaration))
        return 0;
    if (state->count == MAX_DECLARATIONS || state->bytes + size > MAX_DECLARED_BYTES ||
        state->ranks + group->rank_count > RING_MAX_DECLARED_RANKS)
        return -ENOSPC;
    int result = ring_log_append(&writer->ring->kept, REPLAY_LOG_BYTES, head, group);
    if (result)
        return result;
    declarations[state->count++] = declaration;
    state->bytes += size;
    state->ranks += group->rank_count;
    return 0;
}

static int declare(struct ring_group *group, const char *comm_name, const uint32_t *ranks,
                   size_t count, const char *description)
{
    if (count > MAX_GROUP_RANKS)
        return -E2BIG;
    *group = (struct ring_group){.declared_ns = monotonic_ns(), .rank_count = (uint32_t)count};
    char *runs = ring_put_text((char *)(group + 1), comm_name, RING_GROUP_BYTES);
    runs = ring_put_text(runs, description, RING_NAME_BYTES);
    ssize_t runs_size = rank_runs_encode(ranks, count, (uint8_t *)runs, RING_MAX_RUNS_BYTES);
    if (runs_size < 0)
        return (int)runs_size;
    agent_lock();
    int result = append_locked(group, (size_t)(runs + runs_size - (char *)group));
    agent_unlock();
    return result;
}

int rankscope_group(const char *comm_name, const uint32_t *ranks, size_t count,
                    const char *description)
{
    if (!ranks || !count)
        return -EINVAL;
    if (!agent_is_started())
        return -ENOTCONN;
    struct ring_group *group = malloc(RING_MAX_GROUP_BYTES);
    int result = group ? declare(group, comm_name, ranks, count, description) : -ENOMEM;
    free(group);
    if (result && agent_is_recording())
        ring_count_lost(1);
    return result;
}
