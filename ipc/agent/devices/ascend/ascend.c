/* Ascend's row in the table of vendors: chooses a source, and gives way to other profilers. */
#include "ipc/agent/devices/ascend/private.h"

#include <stdlib.h>
#include <strings.h>

static const char *profiler_variable;

/* Read the environment at load, since later another thread may be changing it. */
__attribute__((constructor)) static void on_load(void)
{
    const char *mode = getenv("PROFILING_MODE"), *config = getenv("PROFILER_SAMPLECONFIG");

    if (config && *config)
        profiler_variable = "PROFILER_SAMPLECONFIG";
    else if (mode && *mode && strcasecmp(mode, "false") != 0)
        profiler_variable = "PROFILING_MODE";
}

static int prepare(enum live_source *source, struct live_status *status)
{
    if (profiler_variable)
        return live_fail(status, LIVE_BUSY, "%s is set, so the device is the vendor's profiler's",
                         profiler_variable);
    if (runtime_find(status) || runtime_check(status))
        return -ENODEV;
    if (*source == LIVE_AUTO)
        *source = live_find_library(MSPTI_LIBRARY) ? LIVE_MSPTI : LIVE_DRIVER;
    return 0;
}

const struct live_vendor ascend_vendor = {
    .name = "Ascend",
    .runtime_library = RUNTIME_LIBRARY,
    .sources = {[LIVE_DRIVER] = &ascend_driver_source, [LIVE_MSPTI] = &ascend_mspti_source},
    .prepare = prepare,
    .check = runtime_check_running,
};
