/* A device source inside the agent, which puts finished activities, good and bad, into the ring. */
#include "ipc/agent/devices/activity.h"
#include "ipc/ring/ring.h"

#include <rankscope/agent.h>
#include <unistd.h>

static void put(struct rankscope_activity activity, int64_t start_ns, int64_t end_ns)
{
    activity.start_ns = start_ns;
    activity.end_ns = end_ns;
    activity.pid = 1;
    activity.tid = (uint32_t)gettid();
    activity.device_id = 2;
    activity.stream_id = 3;
    device_put_activity(&activity);
}

int main(void)
{
    static char long_name[3 * RING_LINE_BYTES];
    const struct rankscope_activity good[] = {
        {.kind = RANKSCOPE_KERNEL, .name = long_name, .type = "KERNEL_AIVEC", .correlation_id = 7},
        {.kind = RANKSCOPE_API, .name = "launch", .layer = "node", .correlation_id = 7},
        {.kind = RANKSCOPE_COMMUNICATION,
         .name = "hcom_allReduce_",
         .data_type = "FP16",
         .comm_name = "group",
         .alg_type = "RING",
         .count = 64},
        {.kind = RANKSCOPE_MARKER, .name = "host", .domain = "step", .id = 5},
        {.kind = RANKSCOPE_MARKER, .name = "device", .source_kind = RANKSCOPE_DEVICE},
    };
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = 60000};
    int64_t now_ns;

    memset(long_name, 'k', sizeof(long_name) - 1);
    if (rankscope_register(&identity, NULL))
        return 1;
    now_ns = clock_ns(CLOCK_REALTIME);
    for (size_t i = 0; i < COUNT_OF(good); i++)
        put(good[i], now_ns - 1000, now_ns);
    put(good[1], now_ns, now_ns - 1);
    put(good[1], 0, 1);
    put(good[1], 1, now_ns);
    put(good[1], INT64_MAX - 1, INT64_MAX);
    put((struct rankscope_activity){.kind = RANKSCOPE_OFF_CPU}, now_ns, now_ns);
    device_count_lost(10);
    return rankscope_flush(60000) != 0;
}
