/* Stores tracks by stream, batch and task id. decoder.h and batches.h define the terms. */
#include "decoders/ascend/track_matcher.h"

#define PAGE_TRACKS 16
#define MAX_PAGES BOUND(16384, 4)
#define RECENT_BITS BOUND(17, 3)
#define RECENT_COUNT (1U << RECENT_BITS)
#define MAX_STREAMS BOUND(8192, 4)
#define MAX_GRAPHS_OF_TASK BOUND(64, 4)
/* A task is taken as the successor of the last if its id is ahead by no more than this. */
#define MAX_STEP 64

struct page_key {
    uint32_t device_id, stream_id, number, batch;
};

/* The tracks of consecutive task ids. They are used in order, so a page stays in the CPU cache. */
struct page {
    struct entry entry;
    uint32_t used; /* a bit for each track */
    struct watched_track tracks[PAGE_TRACKS];
};

struct device_stream {
    struct entry entry;
    struct batches batches;
    uint64_t ran_position; /* of the last task that consumed a track, or 0 */
    int64_t ran_ns;
};

/* The stream of a task id on a v6 chip. Ids count up, so a direct-mapped cache holds the latest. */
struct v6_stream {
    uint32_t wide_id;
    uint32_t stream_id : 30;
    bool is_set : 1;
    bool is_narrow : 1; /* its track's key has only the low 16 bits of the id */
};

struct unaging_stream {
    struct entry entry;
    struct v6_stream stream;
};

struct match {
    struct watched_track *watched; /* or NULL */
    uint64_t position;             /* 0 for an unaging track, or an id of over 16 bits */
};

static struct page_key page_of(const struct task_key *key, uint32_t batch)
{
    return (struct page_key){key->device_id, key->stream_id, key->task_id / PAGE_TRACKS, batch};
}

static void remove_page(struct table *pages, struct page *page)
{
    for (size_t i = 0; page->used >> i; i++)
        call_history_unwatch(&page->tracks[i]);
    table_remove(pages, page);
}

static struct watched_track *find_track(const struct table *pages, const struct task_key *key,
                                        uint32_t batch)
{
    const struct page_key page_key = page_of(key, batch);
    struct page *page = table_find(pages, &page_key, sizeof(page_key));
    unsigned at = key->task_id % PAGE_TRACKS;

    return page && page->used >> at & 1 ? &page->tracks[at] : NULL;
}

/* The track that has these ids, or room for it. NULL when out of memory. */
static struct watched_track *get_track(struct table *pages, const struct task_key *key,
                                       uint32_t batch)
{
    const struct page_key page_key = page_of(key, batch);
    struct page *page = table_find(pages, &page_key, sizeof(page_key));
    unsigned at = key->task_id % PAGE_TRACKS;

    if (!page && table_count(pages) >= MAX_PAGES)
        remove_page(pages, table_oldest(pages));
    if (!page)
        page = table_add(pages, &page_key, sizeof(page_key), sizeof(*page));
    if (!page)
        return NULL;
    page->used |= 1U << at;
    return &page->tracks[at];
}

static void remove_track(struct table *pages, const struct task_key *key,
                         struct watched_track *track)
{
    unsigned at = key->task_id % PAGE_TRACKS;
    struct page *page = (struct page *)((char *)(track - at) - offsetof(struct page, tracks));

    call_history_unwatch(track);
    page->used &= ~(1U << at);
    if (!page->used)
        remove_page(pages, page);
}

/* Ids of more than 16 bits never wrap, and have no batches. */
static bool is_wide(const struct task_key *key)
{
    return key->task_id >= BATCH_TASKS;
}

static struct device_stream *find_stream(const struct track_matcher *matcher,
                                         const struct task_key *key)
{
    return table_find(&matcher->streams, key, offsetof(struct task_key, task_id));
}

static void remove_stream(struct track_matcher *matcher, struct device_stream *stream)
{
    batches_free(&stream->batches);
    table_remove(&matcher->streams, stream);
}

static struct device_stream *get_stream(struct track_matcher *matcher, const struct task_key *key)
{
    struct device_stream *stream = find_stream(matcher, key);

    if (stream)
        return stream;
    if (table_count(&matcher->streams) >= MAX_STREAMS)
        remove_stream(matcher, table_oldest(&matcher->streams));
    return table_add(&matcher->streams, key, offsetof(struct task_key, task_id), sizeof(*stream));
}

static struct match find_at(const struct track_matcher *matcher, const struct task_key *key,
                            uint64_t position)
{
    const struct task_key there = {key->device_id, key->stream_id, position % BATCH_TASKS};

    return (struct match){find_track(&matcher->aging, &there, position / BATCH_TASKS), position};
}

static int64_t stamp_of(const struct watched_track *watched)
{
    return watched ? watched->track.stamp_ns : NO_STAMP;
}

/* Keeps older tracks with these ids: a capture sends all graphs before the tasks of any replay. */
static struct watched_track *add_unaging(struct track_matcher *matcher, const struct task_key *key)
{
    struct watched_track *oldest = NULL;

    for (uint32_t version = 0; version < MAX_GRAPHS_OF_TASK; version++) {
        struct watched_track *watched = find_track(&matcher->unaging, key, version);

        if (!watched) {
            matcher->graph_versions = MAX(matcher->graph_versions, version + 1);
            return get_track(&matcher->unaging, key, version);
        }
        if (!oldest || stamp_of(watched) < stamp_of(oldest))
            oldest = watched;
    }
    return oldest;
}

static struct watched_track *add_aging(struct track_matcher *matcher, const struct task_key *key,
                                       int64_t stamp_ns)
{
    if (is_wide(key))
        return get_track(&matcher->aging, key, 0);
    struct device_stream *stream = get_stream(matcher, key);
    if (!stream)
        return NULL;
    uint64_t position =
        batches_predict_position(&stream->batches, (uint16_t)key->task_id, stamp_ns);
    if (find_at(matcher, key, position).watched)
        position = (stream->batches.newest + 1) * BATCH_TASKS + key->task_id;
    batches_set_position(&stream->batches, position);
    return get_track(&matcher->aging, key, position / BATCH_TASKS);
}

static size_t slot_of(uint32_t wide_id)
{
    return (wide_id + (wide_id >> RECENT_BITS) * 4099) % RECENT_COUNT;
}

/* Notes a task's stream, which v6 logs lack. Tracks do not name the chip, so all are noted. */
static void add_v6_stream(struct track_matcher *matcher, uint32_t wide_id,
                          const struct task_key *key, bool unaging)
{
    const struct v6_stream stream = {wide_id, key->stream_id, true, key->task_id != wide_id};

    if (key->device_id >= RANKSCOPE_MAX_DEVICES)
        return;
    if (unaging) {
        const uint32_t id[] = {key->device_id, wide_id};

        if (table_count(&matcher->v6_unaging) >= RECENT_COUNT)
            table_remove(&matcher->v6_unaging, table_oldest(&matcher->v6_unaging));
        struct unaging_stream *found =
            table_get(&matcher->v6_unaging, id, sizeof(id), sizeof(*found), SIZE_MAX);
        if (found)
            found->stream = stream;
        return;
    }
    struct v6_stream **recent = &matcher->v6_recent[key->device_id];
    if (!*recent)
        *recent = calloc(RECENT_COUNT, sizeof(**recent));
    if (*recent)
        (*recent)[slot_of(wide_id)] = stream;
}

bool track_matcher_find_v6_key(const struct track_matcher *matcher, struct task_key *key)
{
    const struct v6_stream *recent = matcher->v6_recent[key->device_id];
    const struct v6_stream *stream = recent ? &recent[slot_of(key->task_id)] : NULL;

    if (!stream || !stream->is_set || stream->wide_id != key->task_id) {
        const uint32_t id[] = {key->device_id, key->task_id};
        const struct unaging_stream *found = table_find(&matcher->v6_unaging, id, sizeof(id));

        if (!found)
            return false;
        stream = &found->stream;
    }
    key->stream_id = stream->stream_id;
    if (stream->is_narrow)
        key->task_id &= 0xffff;
    return true;
}

void track_matcher_add_track(struct track_matcher *matcher, const struct task_key *key,
                             uint32_t wide_id, const struct track *track)
{
    struct watched_track *watched =
        track->unaging ? add_unaging(matcher, key) : add_aging(matcher, key, track->stamp_ns);

    add_v6_stream(matcher, wide_id, key, track->unaging);
    if (!watched)
        return;
    call_history_unwatch(watched);
    watched->track = *track;
    call_history_watch(&matcher->calls, watched);
}

void track_matcher_add_flip(struct track_matcher *matcher, const struct task_key *key,
                            uint16_t number, int64_t ns, bool on_device)
{
    const struct flip flip = {ns, number, (uint16_t)key->task_id};
    struct device_stream *stream = ns < 0 ? NULL : get_stream(matcher, key);

    if (stream && on_device)
        batches_add_device_flip(&stream->batches, &flip);
    else if (stream)
        batches_add_host_flip(&stream->batches, &flip);
}

/* Whether tracks wait just after `position`, which suggests that its own track will never come. */
static bool is_hole(const struct track_matcher *matcher, const struct task_key *key,
                    uint64_t position)
{
    for (uint64_t step = 1; step <= MAX_STEP; step++)
        if (find_at(matcher, key, position + step).watched)
            return true;
    return false;
}

/* Finds a track with these ids: the first, if a flip ends `bounds`; else the best match by time. */
static struct match search(const struct track_matcher *matcher, const struct device_stream *stream,
                           const struct task_key *key, struct position_range bounds,
                           int64_t start_ns)
{
    uint64_t ran = stream->ran_position / BATCH_TASKS, max_distance = MAX_BATCHES * BATCH_TASKS;
    uint64_t first = MAX((ran - MIN(ran, 1)) * BATCH_TASKS, bounds.first) + key->task_id;
    uint64_t end = MIN(bounds.end, (stream->batches.newest + 1) * BATCH_TASKS);
    struct match best = {0};

    for (uint64_t position = first; position < end; position += BATCH_TASKS) {
        /* Of very many batches, try only the MAX_BATCHES oldest and the MAX_BATCHES newest. */
        if (position == first + max_distance && end - position > max_distance)
            position += (end - position - max_distance) / BATCH_TASKS * BATCH_TASKS;
        struct match found = find_at(matcher, key, position);
        if (!found.watched)
            continue;
        if (is_better_match(stamp_of(found.watched), stamp_of(best.watched), start_ns))
            best = found;
        if (bounds.end != UINT64_MAX || stamp_of(found.watched) > start_ns)
            break;
    }
    return best;
}

/*
 * A stream runs its tasks in order, so the successor of the last task has the next track, however
 * far ahead the host is. The first task, and the first after a loss, are matched by flips and time.
 */
static struct match match_aging(const struct track_matcher *matcher,
                                const struct device_stream *stream, const struct task_key *key,
                                int64_t start_ns)
{
    uint16_t step = (uint16_t)(key->task_id - stream->ran_position);
    bool follows = stream->ran_position && step && step <= MAX_STEP;
    uint64_t next = stream->ran_position + step;
    struct match match = follows ? find_at(matcher, key, next) : (struct match){0};

    if (match.watched && !batches_flipped_between(&stream->batches, stream->ran_ns, start_ns))
        return match;
    struct position_range bounds = batches_bounds(&stream->batches, start_ns);
    follows &= next >= bounds.first && next < bounds.end;
    if (follows && match.watched)
        return match;
    match = search(matcher, stream, key, bounds, start_ns);

    /* A task whose own track was lost must not take the track with its id in a later batch. */
    if (match.watched && !follows && stamp_of(match.watched) > start_ns + CLOCK_SLACK_NS) {
        next = match.position - BATCH_TASKS;
        follows = next >= bounds.first;
    }
    if (match.watched && follows && match.position > next && is_hole(matcher, key, next))
        return (struct match){0};
    return match;
}

bool track_matcher_find(struct track_matcher *matcher, const struct task_key *key, int64_t start_ns,
                        bool consume, struct track *track)
{
    struct device_stream *stream = find_stream(matcher, key);
    struct match best = {0};

    if (is_wide(key))
        best.watched = find_track(&matcher->aging, key, 0);
    else if (stream)
        best = match_aging(matcher, stream, key, start_ns);
    for (uint32_t version = 0; version < matcher->graph_versions; version++) {
        struct watched_track *graph = find_track(&matcher->unaging, key, version);

        if (graph && is_better_match(stamp_of(graph), stamp_of(best.watched), start_ns))
            best = (struct match){graph, 0};
    }
    if (!best.watched)
        return false;
    call_history_resolve(best.watched);
    *track = best.watched->track;
    if (consume && stream && best.position) {
        stream->ran_position = best.position;
        stream->ran_ns = start_ns;
    }
    if (consume && !track->unaging)
        remove_track(&matcher->aging, key, best.watched);
    return true;
}

void track_matcher_free(struct track_matcher *matcher)
{
    call_history_free(&matcher->calls); /* first, because the history points into the pages */
    table_clear(&matcher->aging);
    table_clear(&matcher->unaging);
    table_clear(&matcher->v6_unaging);
    for (size_t i = 0; i < RANKSCOPE_MAX_DEVICES; i++)
        free(matcher->v6_recent[i]);
    TABLE_EACH(device_stream, stream, &matcher->streams)
        remove_stream(matcher, stream);
}
