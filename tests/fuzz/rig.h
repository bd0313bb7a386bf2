/*
 * A real monitor without probes, started afresh for each input, and the ways to talk to it. This
 * process is its trainer, and a child is the process that polls for Kineto.
 */
#pragma once

#include "control.pb-c.h"
#include "ipc/ring/ring.h"
#include "tests/fuzz/fuzz.h"

/* Of the trainer's ring, so that a seed can name it. */
#define RIG_RING_FD 100

void rig_start(bool with_dynolog);
void rig_stop(void);

/* Sends bytes, greeting and all, on a new connection, and checks each reply until it is closed. */
void rig_converse(struct input bytes);
/* One call, with the message for that member of the oneof. Its reply is awaited. */
void rig_call(Rankscope__V1__Request__CallCase which, void *message);
/* One request of dyno's, which claims to have `size` bytes. The reply must be a JSON object. */
void rig_ask_as_dyno(uint32_t size, struct input request);
/* The child sends it to the fabric. Returns when it has been dealt with. */
void rig_send_datagram(struct input datagram);

/* Appends a message of nng's protocol, with that request id. */
void append_message(struct buffer *out, uint8_t id, struct input body);

/* ring.c. An empty ring, mapped, and its descriptor. */
int ring_new(struct ring **ring);
void ring_add(struct ring *ring, struct input payload);
void ring_free(struct ring *ring, int fd);
