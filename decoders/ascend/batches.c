/* Works out which batch a task is in, from its id and the flips. batches.h defines the terms. */
#include "decoders/ascend/batches.h"

#define STREAM_DESTROYED 0xffff /* a flip with this number means the stream was destroyed */

struct host_flip {
    struct flip flip;
    uint64_t batch; /* the batch that this flip begins */
};

/* The position with this id nearest to the last track's: threads report slightly out of order. */
static uint64_t nearest_position(const struct batches *batches, uint16_t task_id)
{
    uint64_t position = batches->last_position + (int16_t)(task_id - batches->last_position);

    return batches->last_position && position >= BATCH_TASKS ? position : BATCH_TASKS + task_id;
}

uint64_t batches_predict_position(const struct batches *batches, uint16_t task_id, int64_t stamp_ns)
{
    const struct host_flip *last = BUFFER_LAST(&batches->host_flips, struct host_flip);
    uint64_t batch = nearest_position(batches, task_id) / BATCH_TASKS;

    if (last && stamp_ns >= last->flip.ns)
        batch = MAX(batch, last->batch);
    else if (last && last->flip.number == STREAM_DESTROYED)
        batch = last->batch - 1;
    return batch * BATCH_TASKS + task_id;
}

void batches_set_position(struct batches *batches, uint64_t position)
{
    batches->last_position = position;
    batches->newest = MAX(batches->newest, position / BATCH_TASKS);
}

static void append_bounded(struct buffer *flips, const void *flip, size_t size)
{
    if (flips->size == MAX_BATCHES * size)
        buffer_drop_front(flips, size);
    buffer_append(flips, flip, size);
}

void batches_add_host_flip(struct batches *batches, const struct flip *flip)
{
    const struct host_flip *last = BUFFER_LAST(&batches->host_flips, struct host_flip);
    struct host_flip added = {*flip, MAX(batches->newest, 1) + 1};
    uint16_t task_id = 0;

    if (flip->number != STREAM_DESTROYED) {
        /* Tasks of other threads may have taken the first ids, and so begun the batch already. */
        task_id = flip->task_id;
        added.batch =
            MAX(nearest_position(batches, task_id) / BATCH_TASKS, (last ? last->batch : 1) + 1);
    }
    batches_set_position(batches, added.batch * BATCH_TASKS + task_id);
    append_bounded(&batches->host_flips, &added, sizeof(added));
}

void batches_add_device_flip(struct batches *batches, const struct flip *flip)
{
    const struct flip *last = BUFFER_LAST(&batches->device_flips, struct flip);

    /* The flips must stay sorted by time, so if time goes backwards, drop the earlier flips. */
    if (last && flip->ns < last->ns)
        batches->device_flips.size = 0;
    append_bounded(&batches->device_flips, flip, sizeof(*flip));
}

static size_t count_flips_until(const struct batches *batches, int64_t ns)
{
    return BUFFER_COUNT_BELOW(&batches->device_flips, struct flip, ns, ns + 1);
}

bool batches_flipped_between(const struct batches *batches, int64_t after_ns, int64_t until_ns)
{
    return count_flips_until(batches, after_ns) != count_flips_until(batches, until_ns);
}

/* The host's report of a device's flip. Flip numbers can repeat, so time picks among equals. */
static const struct host_flip *host_flip_of(const struct batches *batches, const struct flip *flip)
{
    const struct host_flip *found = NULL;

    BUFFER_EACH(const struct host_flip, host, &batches->host_flips)
        if (host->flip.number == flip->number &&
            is_better_match(host->flip.ns, found ? found->flip.ns : NO_STAMP, flip->ns))
            found = host;
    return found && found->flip.ns <= flip->ns + CLOCK_SLACK_NS ? found : NULL;
}

struct position_range batches_bounds(const struct batches *batches, int64_t start_ns)
{
    const struct flip *flips = batches->device_flips.data;
    size_t count = BUFFER_COUNT(&batches->device_flips, struct flip);
    size_t passed = count_flips_until(batches, start_ns);
    const struct host_flip *before = passed ? host_flip_of(batches, &flips[passed - 1]) : NULL;
    const struct host_flip *after = passed < count ? host_flip_of(batches, &flips[passed]) : NULL;
    struct position_range bounds = {before ? before->batch * BATCH_TASKS : 0, UINT64_MAX};

    /* If the host has not yet reported the next flip, `after` may be an older flip: ignore it. */
    if (!after || (before && after <= before))
        return bounds;
    if (!passed && count == MAX_BATCHES)
        return bounds; /* the task may be older than the flips that are kept */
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
