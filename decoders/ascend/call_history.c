/* Keeps calls in order of their ends, and finds the one around a track. */
#include "decoders/ascend/call_history.h"

#include "proto/util/base.h"
#include "proto/util/bound.h"
#include "proto/util/buffer.h"

#include <utlist.h>

#define MAX_THREADS BOUND(64, 2)
#define MAX_CALLS BOUND(8192, 8) /* of one thread */
/* How many calls may end between a track and the end of the call around it. */
#define MAX_INNER_CALLS 64
/* Tracks come in order, so a search first tries this many calls after the last one's result. */
#define NEAR_CALLS 8

struct call_thread {
    struct entry entry;
    uint32_t tid;
    struct buffer calls; /* of struct call, by end time */
    size_t last_found;
    int64_t active_ns;             /* of its last call or track */
    struct watched_track *watched; /* those that have no launch yet */
    struct watched_track *ahead;   /* the first of them that came before its calls, or NULL */
};

static size_t call_count(const struct call_thread *thread)
{
    return BUFFER_COUNT(&thread->calls, struct call);
}

static int64_t last_call_ns(const struct call_thread *thread)
{
    size_t count = call_count(thread);

    return count ? ((const struct call *)thread->calls.data)[count - 1].end_ns : 0;
}

static size_t count_ended_before(struct call_thread *thread, int64_t ns)
{
    const struct call *calls = thread->calls.data;
    size_t end = MIN(call_count(thread), thread->last_found + NEAR_CALLS);

    for (size_t i = thread->last_found; i < end; i++)
        if (calls[i].end_ns >= ns && (!i || calls[i - 1].end_ns < ns))
            return thread->last_found = i;
    return thread->last_found = BUFFER_COUNT_BELOW(&thread->calls, struct call, end_ns, ns);
}

/* A launch around the track wins; failing that, the innermost call. */
void calls_resolve(struct watched_track *watched)
{
    struct track *track = &watched->track;
    const struct call *calls;
    size_t first, end;

    if (!watched->thread || track->call.is_launch)
        return;
    calls = watched->thread->calls.data;
    first = count_ended_before(watched->thread, track->stamp_ns);
    end = MIN(call_count(watched->thread), first + MAX_INNER_CALLS);
    track->call = (struct call){0}; /* an inner call may have come since */
    for (size_t i = first; i < end; i++) {
        if (calls[i].begin_ns <= track->stamp_ns &&
            (calls[i].is_launch || !track->call.correlation_id))
            track->call = calls[i];
        if (calls[i].is_launch)
            return;
    }
}

void calls_unwatch(struct watched_track *watched)
{
    if (!watched->thread)
        return;
    if (watched->thread->ahead == watched)
        watched->thread->ahead = watched->next;
    DL_DELETE(watched->thread->watched, watched);
    watched->thread = NULL;
}

/* Most tracks get their launch as soon as both are there, while they are still in the cache. */
static void meet_tracks(struct call_thread *thread, const struct call *launch)
{
    while (thread->ahead && thread->ahead->track.stamp_ns <= launch->end_ns) {
        struct watched_track *watched = thread->ahead;

        thread->ahead = watched->next;
        if (watched->track.stamp_ns >= launch->begin_ns) {
            watched->track.call = *launch;
            calls_unwatch(watched);
        }
    }
}

static void settle_tracks(struct call_thread *thread, int64_t until_ns)
{
    for (struct watched_track *watched = thread->watched, *next; watched; watched = next) {
        next = watched->next;
        if (watched->track.stamp_ns <= until_ns) {
            calls_resolve(watched);
            calls_unwatch(watched);
        }
    }
}

static void remove_thread(struct calls *calls, struct call_thread *thread)
{
    settle_tracks(thread, INT64_MAX);
    buffer_free(&thread->calls);
    table_remove(&calls->threads, thread);
    calls->latest = NULL;
}

static struct call_thread *add_thread(struct calls *calls, uint32_t tid)
{
    struct call_thread *added;

    if (table_count(&calls->threads) >= MAX_THREADS) {
        struct call_thread *idlest = table_oldest(&calls->threads);

        TABLE_EACH(call_thread, thread, &calls->threads)
            if (thread->active_ns < idlest->active_ns)
                idlest = thread;
        remove_thread(calls, idlest);
    }
    added = table_add(&calls->threads, &tid, sizeof(tid), sizeof(*added));
    if (added)
        added->tid = tid;
    return added;
}

static struct call_thread *get_thread(struct calls *calls, uint32_t tid, int64_t now_ns)
{
    struct call_thread *thread = calls->latest;

    if (!thread || thread->tid != tid)
        thread = table_find(&calls->threads, &tid, sizeof(tid));
    if (!thread)
        thread = add_thread(calls, tid);
    if (thread)
        thread->active_ns = now_ns;
    return calls->latest = thread;
}

void calls_watch(struct calls *calls, struct watched_track *watched)
{
    struct call_thread *thread = get_thread(calls, watched->track.tid, watched->track.stamp_ns);

    watched->thread = thread;
    if (!thread)
        return;
    if (watched->track.stamp_ns <= last_call_ns(thread))
        calls_resolve(watched);
    if (watched->track.call.is_launch) {
        watched->thread = NULL;
        return;
    }
    DL_APPEND(thread->watched, watched);
    if (!thread->ahead)
        thread->ahead = watched;
}

void calls_add(struct calls *calls, uint32_t tid, const struct call *call)
{
    struct call_thread *thread = get_thread(calls, tid, call->end_ns);
    struct call *kept;
    size_t count, at;

    if (!thread)
        return;
    if (call_count(thread) >= MAX_CALLS) {
        kept = thread->calls.data;
        settle_tracks(thread, kept[MAX_CALLS / 2 - 1].end_ns);
        buffer_drop_front(&thread->calls, MAX_CALLS / 2 * sizeof(*call));
    }
    at = count = call_count(thread);
    if (call->end_ns < last_call_ns(thread))
        at = BUFFER_COUNT_BELOW(&thread->calls, struct call, end_ns, call->end_ns + 1);
    if (!buffer_grow(&thread->calls, sizeof(*call)))
        return;
    kept = thread->calls.data;
    if (at < count)
        memmove(&kept[at + 1], &kept[at], (count - at) * sizeof(*call));
    kept[at] = *call;
    if (call->is_launch)
        meet_tracks(thread, call);
}

void calls_free(struct calls *calls)
{
    TABLE_EACH(call_thread, thread, &calls->threads)
        remove_thread(calls, thread);
}
