/* Keeps each thread's calls sorted by end time, and assigns tracks to them. Terms: decoder.h. */
#include "decoders/ascend/call_history.h"

#include <utlist.h>

#define MAX_THREADS BOUND(64, 2)
#define MAX_CALLS BOUND(8192, 8) /* of one thread */
/* How many calls may end between a track and the end of the call around it. */
#define MAX_INNER_CALLS 64
/* Tracks arrive in order, so a search first tries this many calls after the previous result. */
#define NEAR_CALLS 8

struct call_thread {
    struct entry entry;
    uint32_t tid;
    struct buffer calls; /* of struct call, by end time */
    size_t last_found;
    int64_t active_ns;                   /* of its last call or track */
    struct watched_track *watched;       /* the tracks that have no launch yet */
    struct watched_track *first_pending; /* where assign_launch() resumes, or NULL */
};

static size_t call_count(const struct call_thread *thread)
{
    return BUFFER_COUNT(&thread->calls, struct call);
}

static int64_t last_call_ns(const struct call_thread *thread)
{
    const struct call *last = BUFFER_LAST(&thread->calls, struct call);

    return last ? last->end_ns : 0;
}

static size_t count_ended_before(const struct call_thread *thread, int64_t ns)
{
    const struct call *calls = thread->calls.data;
    size_t end = MIN(call_count(thread), thread->last_found + NEAR_CALLS);

    for (size_t i = thread->last_found; i < end; i++)
        if (calls[i].end_ns >= ns && (!i || calls[i - 1].end_ns < ns))
            return i;
    return BUFFER_COUNT_BELOW(&thread->calls, struct call, end_ns, ns);
}

/* Picks the launch that encloses the track's time, or else the innermost call that does. */
void call_history_resolve(struct watched_track *watched)
{
    struct call_thread *thread = watched->thread;
    struct track *track = &watched->track;

    if (!thread || track->call.is_launch)
        return;
    const struct call *calls = thread->calls.data;
    size_t first = thread->last_found = count_ended_before(thread, track->stamp_ns);
    size_t end = MIN(call_count(thread), first + MAX_INNER_CALLS);
    track->call = (struct call){0}; /* a better call may have arrived since the last search */
    for (size_t i = first; i < end; i++) {
        if (calls[i].begin_ns <= track->stamp_ns &&
            (calls[i].is_launch || !track->call.correlation_id))
            track->call = calls[i];
        if (calls[i].is_launch)
            return;
    }
}

void call_history_unwatch(struct watched_track *watched)
{
    if (!watched->thread)
        return;
    if (watched->thread->first_pending == watched)
        watched->thread->first_pending = watched->next;
    DL_DELETE(watched->thread->watched, watched);
    watched->thread = NULL;
}

/* The fast path: gives a new launch to the tracks inside it, while they are in the CPU cache. */
static void assign_launch(struct call_thread *thread, const struct call *launch)
{
    while (thread->first_pending && thread->first_pending->track.stamp_ns <= launch->end_ns) {
        struct watched_track *watched = thread->first_pending;

        thread->first_pending = watched->next;
        if (watched->track.stamp_ns >= launch->begin_ns) {
            watched->track.call = *launch;
            call_history_unwatch(watched);
        }
    }
}

static void resolve_tracks_until(struct call_thread *thread, int64_t until_ns)
{
    for (struct watched_track *watched = thread->watched, *next; watched; watched = next) {
        next = watched->next;
        if (watched->track.stamp_ns <= until_ns) {
            call_history_resolve(watched);
            call_history_unwatch(watched);
        }
    }
}

static void remove_thread(struct call_history *history, struct call_thread *thread)
{
    resolve_tracks_until(thread, INT64_MAX);
    buffer_free(&thread->calls);
    table_remove(&history->threads, thread);
    history->last_used = NULL;
}

static struct call_thread *get_thread(struct call_history *history, uint32_t tid, int64_t now_ns)
{
    struct call_thread *thread = history->last_used;

    if (!thread || thread->tid != tid)
        thread = table_find(&history->threads, &tid, sizeof(tid));
    if (!thread && table_count(&history->threads) >= MAX_THREADS) {
        struct call_thread *idlest = table_oldest(&history->threads);

        TABLE_EACH(call_thread, other, &history->threads)
            if (other->active_ns < idlest->active_ns)
                idlest = other;
        remove_thread(history, idlest);
    }
    if (!thread)
        thread = table_add(&history->threads, &tid, sizeof(tid), sizeof(*thread));
    if (!thread)
        return NULL;
    thread->tid = tid;
    thread->active_ns = now_ns;
    history->last_used = thread;
    return thread;
}

void call_history_watch(struct call_history *history, struct watched_track *watched)
{
    struct call_thread *thread = get_thread(history, watched->track.tid, watched->track.stamp_ns);

    watched->thread = thread;
    if (!thread)
        return;
    if (watched->track.stamp_ns <= last_call_ns(thread))
        call_history_resolve(watched);
    if (watched->track.call.is_launch) {
        watched->thread = NULL;
        return;
    }
    DL_APPEND(thread->watched, watched);
    if (!thread->first_pending)
        thread->first_pending = watched;
}

void call_history_add(struct call_history *history, uint32_t tid, const struct call *call)
{
    struct call_thread *thread = get_thread(history, tid, call->end_ns);

    if (!thread)
        return;
    if (call_count(thread) >= MAX_CALLS) {
        resolve_tracks_until(thread, ((struct call *)thread->calls.data)[MAX_CALLS / 2 - 1].end_ns);
        buffer_drop_front(&thread->calls, MAX_CALLS / 2 * sizeof(*call));
    }
    size_t count = call_count(thread), at = count;
    if (call->end_ns < last_call_ns(thread))
        at = BUFFER_COUNT_BELOW(&thread->calls, struct call, end_ns, call->end_ns + 1);
    if (!buffer_grow(&thread->calls, sizeof(*call)))
        return;
    struct call *calls = thread->calls.data;
    if (at < count)
        memmove(&calls[at + 1], &calls[at], (count - at) * sizeof(*call));
    calls[at] = *call;
    if (call->is_launch)
        assign_launch(thread, call);
}

void call_history_free(struct call_history *history)
{
    TABLE_EACH(call_thread, thread, &history->threads)
        remove_thread(history, thread);
}
