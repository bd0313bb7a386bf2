/* The identity to register under, and the outcome so far. Call these with the agent's lock. */
#pragma once

#include "ipc/identity.h"
#include "proto/util/buffer.h"

/* The identity last requested, which a forked child inherits. Its job is empty before any. */
const struct identity *registration_identity(void);
/* Asks for a new registration. An attempt that is under way becomes outdated. */
void registration_request(const struct identity *identity);
bool registration_is_outdated(void);
bool registration_ever_succeeded(void);
/* The last result that was published. */
int registration_result(error_text *error);
/* Waits for the result of the latest request and returns it, or -ETIMEDOUT at the deadline. */
int registration_wait(int64_t deadline_ns, error_text *error);

/* Connects, and starts recording if a monitor listens, so that the first steps are not missed. */
void registration_probe_monitor(void);
/* Connects and registers, releasing the lock while it waits. -EAGAIN: the monitor is busy. */
int registration_attempt(struct arena *arena, bool may_sleep, error_text *error);
/* Stores the result of an attempt, or of its connection's end, and wakes registration_wait(). */
void registration_publish(int result, const error_text *error);
