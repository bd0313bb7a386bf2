/* The identity to register under, and the outcome so far. Call these with the agent's lock. */
#pragma once

#include "ipc/identity.h"
#include "proto/util/buffer.h"

/* In a forked child it is the parent's at first. Its job is empty if none has been requested. */
const struct identity *registration_identity(void);
/* Asks for a new registration. An attempt that is under way becomes outdated. */
void registration_request(const struct identity *identity);
bool registration_is_outdated(void);
bool registration_ever_succeeded(void);
/* The last result that was published. */
int registration_result(error_text *error);
/* The same once the last request has its result, or -ETIMEDOUT. */
int registration_wait(int64_t deadline_ns, error_text *error);

/* Connects, and records at once if someone listens, so that the first steps are not missed. */
void registration_probe_monitor(void);
/* Connects and registers, releasing the lock while it waits. -EAGAIN: the monitor is busy. */
int registration_attempt(struct arena *arena, bool may_sleep, error_text *error);
/* Stores how the attempt, or later its connection, has ended, and wakes those who wait. */
void registration_publish(int result, const error_text *error);
