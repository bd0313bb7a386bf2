/* Keeps tracks until their tasks have run, and chooses among those that have the same ids. */
#include "decoders/ascend/track_matcher.h"

#include "proto/util/bound.h"

#define MAX_STREAMS BOUND(8192, 4)
#define MAX_GRAPHS_OF_TASK BOUND(64, 4)
/* A task follows on from the last if its id is ahead by no more than this. */
#define MAX_STEP 64

/* A stream of a device. */
struct queue {
    struct entry entry;
    struct batches batches;
    uint64_t ran_place; /* of the last task that took a track, or 0 */
    int64_t ran_ns;
};

struct choice {
    struct watched_track *kept; /* or NULL */
    uint64_t place;             /* 0 for a track that has none */
};

/* Ids of more than 16 bits never come round, and have no batches. */
static bool is_wide(const struct task_key *key)
{
    return key->task_id >= BATCH_TASKS;
}

static struct queue *find_stream(const struct launches *launches, const struct task_key *key)
{
    return table_find(&launches->streams, key, offsetof(struct task_key, task_id));
}

static void remove_stream(struct launches *launches, struct queue *stream)
{
    batches_free(&stream->batches);
    table_remove(&launches->streams, stream);
}

static struct queue *get_stream(struct launches *launches, const struct task_key *key)
{
    struct queue *stream = find_stream(launches, key);

    if (stream)
        return stream;
    if (table_count(&launches->streams) >= MAX_STREAMS)
        remove_stream(launches, table_oldest(&launches->streams));
    return table_add(&launches->streams, key, offsetof(struct task_key, task_id), sizeof(*stream));
}

static struct choice find_at(const struct launches *launches, const struct task_key *key,
                             uint64_t place)
{
    const struct task_key there = {key->device_id, key->stream_id, place % BATCH_TASKS};

    return (struct choice){tracks_find(&launches->aging, &there, place / BATCH_TASKS), place};
}

static int64_t stamp_of(const struct watched_track *kept)
{
    return kept ? kept->track.stamp_ns : NO_STAMP;
}

/* A graph that was replaced stays, for its earlier replays: a capture gives all graphs first. */
static struct watched_track *add_unaging(struct launches *launches, const struct task_key *key)
{
    struct watched_track *oldest = NULL;

    for (uint32_t version = 0; version < MAX_GRAPHS_OF_TASK; version++) {
        struct watched_track *kept = tracks_find(&launches->unaging, key, version);

        if (!kept) {
            launches->graph_versions = MAX(launches->graph_versions, version + 1);
            return tracks_get(&launches->unaging, key, version);
        }
        if (!oldest || stamp_of(kept) < stamp_of(oldest))
            oldest = kept;
    }
    return oldest;
}

static struct watched_track *add_aging(struct launches *launches, const struct task_key *key,
                                       int64_t stamp_ns)
{
    struct queue *stream;
    uint64_t place;

    if (is_wide(key))
        return tracks_get(&launches->aging, key, 0);
    stream = get_stream(launches, key);
    if (!stream)
        return NULL;
    place = batches_place(&stream->batches, (uint16_t)key->task_id, stamp_ns);
    if (find_at(launches, key, place).kept)
        place = (stream->batches.newest + 1) * BATCH_TASKS + key->task_id;
    batches_note_place(&stream->batches, place);
    return tracks_get(&launches->aging, key, place / BATCH_TASKS);
}

void launches_add_track(struct launches *launches, const struct task_key *key,
                        const struct track *track)
{
    struct watched_track *kept =
        track->unaging ? add_unaging(launches, key) : add_aging(launches, key, track->stamp_ns);

    if (!kept)
        return;
    calls_unwatch(kept);
    kept->track = *track;
    calls_watch(&launches->calls, kept);
}

void launches_add_call(struct launches *launches, uint32_t tid, const struct call *call)
{
    calls_add(&launches->calls, tid, call);
}

void launches_add_flip(struct launches *launches, const struct task_key *key, uint16_t number,
                       int64_t ns, bool on_device)
{
    const struct flip flip = {ns, number, (uint16_t)key->task_id};
    struct queue *stream = ns < 0 ? NULL : get_stream(launches, key);

    if (stream)
        (on_device ? batches_add_device_flip : batches_add_host_flip)(&stream->batches, &flip);
}

/* Tracks that follow this place are waiting, so the one for it was lost, or never made. */
static bool is_hole(const struct launches *launches, const struct task_key *key, uint64_t place)
{
    for (uint64_t step = 1; step <= MAX_STEP; step++)
        if (find_at(launches, key, place + step).kept)
            return true;
    return false;
}

/* Between two flips, the first track with these ids. Else the latest from before the start. */
static struct choice search(const struct launches *launches, const struct queue *stream,
                            const struct task_key *key, struct places bounds, int64_t start_ns)
{
    uint64_t ran = stream->ran_place / BATCH_TASKS, reach = MAX_BATCHES * BATCH_TASKS;
    uint64_t first = MAX((ran - MIN(ran, 1)) * BATCH_TASKS, bounds.first) + key->task_id;
    uint64_t end = MIN(bounds.end, (stream->batches.newest + 1) * BATCH_TASKS);
    struct choice best = {0};

    for (uint64_t place = first; place < end; place += BATCH_TASKS) {
        struct choice found;

        /* Of very many batches, those near the device's last and those near the host's. */
        if (place == first + reach && end - place > reach)
            place += (end - place - reach) / BATCH_TASKS * BATCH_TASKS;
        found = find_at(launches, key, place);
        if (!found.kept)
            continue;
        if (is_likelier(stamp_of(found.kept), stamp_of(best.kept), start_ns))
            best = found;
        if (bounds.end != UINT64_MAX || stamp_of(found.kept) > start_ns)
            break;
    }
    return best;
}

/*
 * A stream runs its tasks in order, so a task that follows on from the last has the next track,
 * however far ahead the host is. The first task, and one after a loss, go by flips and by time.
 */
static struct choice choose_aging(const struct launches *launches, const struct queue *stream,
                                  const struct task_key *key, int64_t start_ns)
{
    uint16_t step = (uint16_t)(key->task_id - stream->ran_place);
    bool follows = stream->ran_place && step && step <= MAX_STEP;
    uint64_t next = stream->ran_place + step;
    struct choice choice = follows ? find_at(launches, key, next) : (struct choice){0};
    struct places bounds;

    if (choice.kept && !batches_flipped_between(&stream->batches, stream->ran_ns, start_ns))
        return choice;
    bounds = batches_bounds(&stream->batches, start_ns);
    follows &= next >= bounds.first && next < bounds.end;
    if (follows && choice.kept)
        return choice;
    choice = search(launches, stream, key, bounds, start_ns);

    /* A task without a track must not take that of a later batch. */
    if (choice.kept && !follows && stamp_of(choice.kept) > start_ns + CLOCK_SLACK_NS) {
        next = choice.place - BATCH_TASKS;
        follows = next >= bounds.first;
    }
    if (choice.kept && follows && choice.place > next && is_hole(launches, key, next))
        return (struct choice){0};
    return choice;
}

static struct choice choose(const struct launches *launches, const struct queue *stream,
                            const struct task_key *key, int64_t start_ns)
{
    struct choice best = {0};

    if (is_wide(key))
        best.kept = tracks_find(&launches->aging, key, 0);
    else if (stream)
        best = choose_aging(launches, stream, key, start_ns);
    for (uint32_t version = 0; version < launches->graph_versions; version++) {
        struct watched_track *graph = tracks_find(&launches->unaging, key, version);

        if (graph && is_likelier(stamp_of(graph), stamp_of(best.kept), start_ns))
            best = (struct choice){graph, 0};
    }
    if (best.kept)
        calls_resolve(best.kept);
    return best;
}

bool launches_peek(struct launches *launches, const struct task_key *key, int64_t start_ns,
                   struct track *track)
{
    struct choice choice = choose(launches, find_stream(launches, key), key, start_ns);

    if (choice.kept)
        *track = choice.kept->track;
    return choice.kept;
}

bool launches_take(struct launches *launches, const struct task_key *key, int64_t start_ns,
                   struct track *track)
{
    struct queue *stream = find_stream(launches, key);
    struct choice choice = choose(launches, stream, key, start_ns);

    if (!choice.kept)
        return false;
    *track = choice.kept->track;
    if (stream && choice.place) {
        stream->ran_place = choice.place;
        stream->ran_ns = start_ns;
    }
    if (!track->unaging)
        tracks_remove(&launches->aging, key, choice.kept);
    return true;
}

void launches_free(struct launches *launches)
{
    tracks_free(&launches->aging);
    tracks_free(&launches->unaging);
    calls_free(&launches->calls);
    TABLE_EACH(queue, stream, &launches->streams)
        remove_stream(launches, stream);
}
