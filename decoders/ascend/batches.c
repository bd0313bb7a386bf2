/* Counts a stream's batches on the host, and pairs the device's flips with the host's. */
#include "decoders/ascend/batches.h"

#define STREAM_DESTROYED 0xffff /* as a flip's number */

struct host_flip {
    struct flip flip;
    uint64_t batch; /* that it begins */
};

static const struct host_flip *last_host_flip(const struct batches *batches)
{
    size_t count = BUFFER_COUNT(&batches->host_flips, struct host_flip);

    return count ? (const struct host_flip *)batches->host_flips.data + count - 1 : NULL;
}

/* The nearest place with this id: threads that share a stream report a little out of order. */
static uint64_t nearest_place(const struct batches *batches, uint16_t task_id)
{
    uint64_t place = batches->last_place + (int16_t)(task_id - batches->last_place);

    return batches->last_place && place >= BATCH_TASKS ? place : BATCH_TASKS + task_id;
}

uint64_t batches_place(const struct batches *batches, uint16_t task_id, int64_t stamp_ns)
{
    const struct host_flip *last = last_host_flip(batches);
    uint64_t batch = nearest_place(batches, task_id) / BATCH_TASKS;

    if (last && stamp_ns >= last->flip.ns)
        batch = MAX(batch, last->batch);
    else if (last && last->flip.number == STREAM_DESTROYED)
        batch = last->batch - 1;
    return batch * BATCH_TASKS + task_id;
}

void batches_note_place(struct batches *batches, uint64_t place)
{
    batches->last_place = place;
    batches->newest = MAX(batches->newest, place / BATCH_TASKS);
}

static void keep_latest(struct buffer *flips, const void *flip, size_t size)
{
    if (flips->size == MAX_BATCHES * size)
        buffer_drop_front(flips, size);
    buffer_append(flips, flip, size);
}

void batches_add_host_flip(struct batches *batches, const struct flip *flip)
{
    const struct host_flip *last = last_host_flip(batches);
    struct host_flip added = {*flip, MAX(batches->newest, 1) + 1};
    uint16_t task_id = 0;

    if (flip->number != STREAM_DESTROYED) {
        /* Tasks of other threads may have taken the first ids, and so begun the batch. */
        task_id = flip->task_id;
        added.batch =
            MAX(nearest_place(batches, task_id) / BATCH_TASKS, (last ? last->batch : 1) + 1);
    }
    batches_note_place(batches, added.batch * BATCH_TASKS + task_id);
    keep_latest(&batches->host_flips, &added, sizeof(added));
}

void batches_add_device_flip(struct batches *batches, const struct flip *flip)
{
    const struct flip *flips = batches->device_flips.data;
    size_t count = BUFFER_COUNT(&batches->device_flips, struct flip);

    /* They stay in order of time: if that goes back, the earlier ones are of no more use. */
    if (count && flip->ns < flips[count - 1].ns)
        batches->device_flips.size = 0;
    keep_latest(&batches->device_flips, flip, sizeof(*flip));
}

static size_t flips_until(const struct batches *batches, int64_t ns)
{
    return BUFFER_COUNT_BELOW(&batches->device_flips, struct flip, ns, ns + 1);
}

bool batches_flipped_between(const struct batches *batches, int64_t after_ns, int64_t until_ns)
{
    return flips_until(batches, after_ns) != flips_until(batches, until_ns);
}

/* Numbers repeat once a stream has been destroyed, so the time decides among them. */
static const struct host_flip *host_flip_of(const struct batches *batches, const struct flip *flip)
{
    const struct host_flip *found = NULL;

    BUFFER_EACH(const struct host_flip, host, &batches->host_flips)
        if (host->flip.number == flip->number &&
            is_likelier(host->flip.ns, found ? found->flip.ns : NO_STAMP, flip->ns))
            found = host;
    return found && found->flip.ns <= flip->ns + CLOCK_SLACK_NS ? found : NULL;
}

struct places batches_bounds(const struct batches *batches, int64_t start_ns)
{
    const struct flip *flips = batches->device_flips.data;
    size_t count = BUFFER_COUNT(&batches->device_flips, struct flip);
    size_t passed = flips_until(batches, start_ns);
    const struct host_flip *before = passed ? host_flip_of(batches, &flips[passed - 1]) : NULL;
    const struct host_flip *after = passed < count ? host_flip_of(batches, &flips[passed]) : NULL;
    struct places bounds = {before ? before->batch * BATCH_TASKS : 0, UINT64_MAX};

    /* The host's half of the next flip may be still to come, and an earlier one found instead. */
    if (!after || (before && after <= before) || (!passed && count == MAX_BATCHES))
        return bounds;
    if (after != batches->host_flips.data)
        bounds.first = after[-1].batch * BATCH_TASKS;
    bounds.end = after->batch * BATCH_TASKS;
    if (after->flip.number != STREAM_DESTROYED)
        bounds.end += after->flip.task_id;
    return bounds;
}

void batches_free(struct batches *batches)
{
    buffer_free(&batches->host_flips);
    buffer_free(&batches->device_flips);
}
