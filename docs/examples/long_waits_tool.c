/*
 * A tool for `rankscope analyze`: how often each rank waited a millisecond or more for a CPU.
 *
 *     cc -shared -fPIC -o long_waits.so long_waits_tool.c
 *     rankscope analyze job.pb --tool ./long_waits.so --interval 1s
 */
#include <inttypes.h>
#include <rankscope/tool.h>

#define LONG_NS 1000000

/* The shard's state and the snapshot are both this count. */
static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const struct rankscope_activity *activity)
{
    uint64_t *waits = shard->state;

    (void)trainer;
    *waits += activity->run_delay_ns >= LONG_NS;
    return 0;
}

static int shard_end(struct rankscope_shard *shard)
{
    const uint64_t *waits = shard->state;

    if (shard->analysis->json)
        fprintf(shard->out, "{\"tool\":\"long_waits\",%s,\"waits\":%" PRIu64 "}\n", shard->json,
                *waits);
    else
        fprintf(shard->out, "%s: %" PRIu64 " long waits\n", shard->label, *waits);
    return 0;
}

static int snapshot(struct rankscope_shard *shard, int64_t end_ns, void *waits)
{
    (void)end_ns;
    *(uint64_t *)waits = *(const uint64_t *)shard->state;
    return 0;
}

static void snapshot_merge(void *total, const void *waits)
{
    *(uint64_t *)total += *(const uint64_t *)waits;
}

static int interval(struct rankscope_analysis *analysis, const struct rankscope_interval *interval,
                    FILE *out)
{
    uint64_t waits = *(const uint64_t *)interval->total - *(const uint64_t *)interval->before;

    if (analysis->json)
        fprintf(out, "{\"tool\":\"long_waits\",\"interval\":%zu,\"waits\":%" PRIu64 "}\n",
                interval->index, waits);
    else
        fprintf(out, "interval %zu: %" PRIu64 " long waits\n", interval->index, waits);
    return 0;
}

const struct rankscope_tool rankscope_tool_entry = {
    .size = sizeof(struct rankscope_tool),
    .name = "long_waits",
    .kinds = 1 << RANKSCOPE_OFF_CPU,
    .shard_state_size = sizeof(uint64_t),
    .snapshot_size = sizeof(uint64_t),
    .record = record,
    .snapshot = snapshot,
    .shard_end = shard_end,
    .snapshot_merge = snapshot_merge,
    .interval = interval,
};
