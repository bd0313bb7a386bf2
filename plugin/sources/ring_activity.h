/* Checks an activity that a device source in the agent has already decoded. */
#pragma once

#include "ipc/ring/reader.h"
#include "proto/record/activity.h"

/* False if it is malformed. Its texts point into `given`, and its tid is still the writer's. */
bool ring_activity_read(const struct ring_activity *given, size_t size, activity_t *out);
