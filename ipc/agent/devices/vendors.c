/* The table of device vendors. For the source "auto", the first whose runtime is loaded is used. */
#include "ipc/agent/devices/ascend/ascend.h"
#include "ipc/agent/devices/live.h"

static const struct live_vendor *const vendors[] = {
    &ascend_vendor,
    NULL,
};

__attribute__((constructor)) static void on_load(void)
{
    live_init(vendors);
}
