/* Starts the agent on first use. The modules that record call this one, never the reverse. */
#pragma once

#include "ipc/agent/writer.h"

/* Starts the agent and registers, unless that is done. Fails if the agent cannot work here. */
int agent_start(void);

/* Starts the agent if need be, and returns whether it is running. */
static inline bool agent_is_started(void)
{
    return ring_is_published() || !agent_start();
}

/*
 * Whether to write a record. Call it exactly once for each record: if a monitor wants records but
 * the ring could not be shared, each call counts one record as lost.
 */
static inline bool agent_is_recording(void)
{
    return rankscope_enabled() && agent_is_started() && ring_accepts_record();
}
