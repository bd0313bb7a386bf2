/* Counts the steps that an agent's ring dropped, or that an earlier monitor never saved. */
#include "plugin/sources/private.h"

/*
 * Counts the steps missing between the expected step and `step`. The serial rises by 2 whenever a
 * step begins. It also rises when the trainer only sets the step's number, which ends no step.
 */
static void skip_to_step(struct agent_source *source, const struct ring_span *step)
{
    int32_t begun = (int32_t)(step->serial - source->next_step_serial) / 2;
    uint64_t numbers = step->id - source->next_step;

    if (source->next_step_serial) {
        if (begun <= 0)
            return;
        /* If the number rose by more than `begun`, one of those calls only set the number. */
        source->missing_steps += numbers <= (uint64_t)begun ? numbers : (uint64_t)begun - 1;
    }
    source->next_step = step->id;
    source->next_step_serial = step->serial;
}

void lost_steps_on_step(struct agent_source *source, const struct ring_span *step)
{
    skip_to_step(source, step);
    source->next_step = step->id + 1;
    source->next_step_serial = step->serial + 2;
}

void lost_steps_publish(struct agent_source *source)
{
    const struct trainer_sources *owner = source->owner;
    struct ring *ring = source->reader.ring;
    uint64_t unsaved =
        owner->trainer->step_times.steps + owner->coverage.lost_steps - owner->saved_steps;

    if (!ring || agent_source_is_worker(source))
        return;
    ring->next_step = source->next_step;
    ring->next_step_serial = source->next_step_serial;
    ring->unsaved_steps = owner->collector->tracks_unsaved_steps ? (uint32_t)unsaved : 0;
}

/* A missing step counts as lost only if the ring lost records: a paused agent skips steps too. */
void lost_steps_after_drain(struct agent_source *source, const struct ring_drain *result)
{
    const struct ring_slot *first = source->reader.open.data;
    uint64_t lost = result->lost + result->damaged;

    if (agent_source_is_worker(source))
        return;
    /* Each step before the open one has by now been read, or never will be. */
    if (!result->half_written && source->reader.open.size && first->span.slot == RING_STEP_SLOT)
        skip_to_step(source, &first->span);
    source->owner->coverage.lost_steps += MIN(source->missing_steps, source->recently_lost + lost);
    source->missing_steps = 0;
    source->recently_lost = result->half_written ? source->recently_lost + lost : lost;
    lost_steps_publish(source);
}

void lost_steps_resume(struct agent_source *source)
{
    const struct ring *ring = source->reader.ring;
    bool is_unread = !ring->taken && !source->reader.lost_reported;

    source->next_step = is_unread ? 0 : ring->next_step;
    source->next_step_serial = is_unread ? 1 : ring->next_step_serial;
    if (!agent_source_is_worker(source))
        source->owner->coverage.lost_steps += ring->unsaved_steps;
}
