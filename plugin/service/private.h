/* This layer's state for each trainer: what the traces ask of its agent, and what that has
 * answered. */
#pragma once

#include "plugin/service/devices.h"

struct agent_control {
    struct trainer_device device;
    unsigned samples_wanted; /* by so many open windows */
};

static inline struct agent_control *control_of(const struct service *service,
                                               const struct trainer *trainer)
{
    return trainer_state(trainer, &service->observer);
}

/* Tells the front end to answer the agents' waiting polls. */
void service_notify_agents(const struct service *service);
/* Counts the windows that want samples of the trainer's Python stacks. */
void service_want_samples(struct service *service, struct trainer *trainer, int change);
