/* Counts the steps that an agent's ring has dropped, or that an earlier monitor took with it. */
#pragma once

#include "plugin/sources/agent_ring.h"

/* For a ring just opened. Carries on from where an earlier monitor was, or from its first step. */
void lost_steps_resume(struct agent_source *source);
/* For each finished step that is read. */
void lost_steps_on_step(struct agent_source *source, const struct ring_span *step);
/* After each drain. Adds to the trainer's count. */
void lost_steps_on_drain(struct agent_source *source, const struct ring_drain *result);
