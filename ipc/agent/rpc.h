/* The agent's socket to the monitor. Hold the agent's lock, unless a function says otherwise. */
#pragma once

#include "control.pb-c.h"
#include "ipc/agent/owned_fd.h"
#include "proto/util/buffer.h"

/* How long one of the trainer's own calls may wait for the monitor. */
#define TRAINER_WAIT_NS (100 * MS_NS)

/* A request, for example RPC_REQUEST(POLL, .poll = &message). */
#define RPC_REQUEST(call, ...)                                                                     \
    ((Rankscope__V1__Request){.base.descriptor = &rankscope__v1__request__descriptor,              \
                              .call_case = RANKSCOPE__V1__REQUEST__CALL_##call,                    \
                              __VA_ARGS__})

/* The path of the monitor's socket. A forked child inherits it. */
const char *rpc_path(void);
bool rpc_has_path(const char *path);
void rpc_set_path(const char *path);

const struct owned_fd *rpc_socket(void);
/* Does nothing if there is a socket already. */
int rpc_connect(error_text *error);
/* Shuts the socket down, so that a waiting rpc_call() fails. */
void rpc_shutdown(void);
void rpc_close(void);

/*
 * Releases the lock while it waits. The response lives in the arena until the next call. Returns
 * -ECONNRESET once the connection has ended, or -ETIMEDOUT after TRAINER_WAIT_NS of silence.
 */
int rpc_call(const Rankscope__V1__Request *request, struct arena *arena,
             const Rankscope__V1__Response **response);
/* From now on rpc_call() never times out, and runs `on_idle` under the lock about once a second. */
void rpc_set_idle_handler(void (*on_idle)(void));

/* A notice is a request whose response nobody waits for. Sending fails until this is called. */
void rpc_enable_notices(void);
int rpc_send_notice(const Rankscope__V1__Request *request);
/* Asks the monitor to read the ring now. Call without the lock; fails only if the lock is taken. */
int rpc_request_drain(void);
