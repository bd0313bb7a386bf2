/* The agent's calls to the monitor. Call them without the agent's lock. */
#pragma once

#include "control.pb-c.h"
#include "proto/util/buffer.h"

/*
 * The response lives in the arena until the next call. Returns -ECONNRESET once the link has ended.
 * Only an agent that lacks its thread gives up waiting, with -ETIMEDOUT.
 */
int request_call(const Rankscope__V1__Request *request, struct arena *arena,
                 const Rankscope__V1__Response **response);
/*
 * The first call of a connection. The request is sent before the monitor has greeted, so that one
 * that is slow to answer still learns of a process that has come and gone.
 */
int request_greet_and_call(const Rankscope__V1__Request *request, struct arena *arena,
                           const Rankscope__V1__Response **response);
