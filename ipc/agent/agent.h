/* Starts the agent on first use. The modules that record include this; it uses none of them. */
#pragma once

#include "ipc/agent/writer.h"

/* Registers automatically if nothing has yet. Fails if the agent cannot work in this process. */
int agent_start(void);

/* Starts it if need be. */
static inline bool agent_is_started(void)
{
    return ring_is_published() || !agent_start();
}

/* Ask once for each record: if a monitor wants it and the ring cannot take it, it is counted. */
static inline bool agent_is_recording(void)
{
    return rankscope_enabled() && agent_is_started() && ring_accepts_record();
}
