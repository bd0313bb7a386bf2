/*
 * The smallest device vendor, in an agent whose table has no other real one. Once its source is on,
 * the program exits. With an argument, no vendor's runtime is loaded, and it waits for input.
 */
#include "ipc/agent/devices/activity.h"
#include "ipc/agent/devices/live.h"

#include <rankscope/agent.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_bool has_run;

static int start(struct live_status *status)
{
    return 0;
}

static int run(struct live_status *status, enum live_flush flush)
{
    int64_t now_ns = clock_ns(CLOCK_REALTIME);

    device_put_activity(&(struct rankscope_activity){
        .kind = RANKSCOPE_KERNEL, .name = "gemm", .start_ns = now_ns - US_NS, .end_ns = now_ns});
    has_run = true;
    return 0;
}

static void stop(void)
{
}

static const struct live_ops source = {start, run, stop, .period_ns = 10 * MS_NS};

/* A real vendor has source ids of its own, in ipc/device_sources.h. */
static const struct live_vendor present = {
    "Present", "libc.so.6", {[LIVE_MSPTI] = &source}, NULL, NULL};
static const struct live_vendor absent = {
    "Absent", "libabsent.so", {[LIVE_DRIVER] = &source}, NULL, NULL};
static const struct live_vendor gone = {"Gone", "libgone.so", {[LIVE_MSPTI] = &source}, NULL, NULL};

int main(int count, char **arguments)
{
    static const struct live_vendor *const with_runtime[] = {&absent, &present, NULL};
    static const struct live_vendor *const without[] = {&absent, &gone, NULL};
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = 60000};

    live_init(count > 1 ? without : with_runtime);
    if (rankscope_register(&identity, NULL))
        return 1;
    if (count > 1) {
        puts("true");
        fflush(stdout);
        getchar();
        return 0;
    }
    while (!has_run)
        usleep(1000);
    return 0;
}
