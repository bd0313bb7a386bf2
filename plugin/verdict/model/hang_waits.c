/* Decides which of its operations a rank waits in, and gives it an edge for each. */
#include "plugin/verdict/model/hang.h"

static int64_t length_ns(const struct operation *operation)
{
    return operation->end_ns - operation->start_ns;
}

static bool is_blocking(const struct rank_state *rank, const struct operation *operation)
{
    return operation->is_open && !operation->is_async && operation->tid == rank->rank->tid;
}

static bool is_recent(const struct rank_steps *rank, const struct operation *operation)
{
    size_t count = rank_steps_count(rank);

    return !count || operation->end_ns >= rank_steps_at(rank, count - 1)->start_ns;
}

/* Such an operation failed, as it cannot have completed while a rank was late for it. */
static bool timed_out(const struct operation *operation)
{
    return !operation->is_open && length_ns(operation) >= MIN_TIMEOUT_NS;
}

/* `is_ahead`: a rank that it needs has not entered the operation. */
static bool waits_in(const struct job_state *state, const struct member *member,
                     const struct operation *operation, bool is_ahead)
{
    const struct rank_state *rank = member->state;
    bool has_died = rank_steps_has_died(rank->rank);

    if (died_of_timeout(state, member, operation) && !member->group->has_completed)
        return true;
    /* It has caught the error, or its exit status is not known. */
    if (has_left(rank))
        return is_ahead && timed_out(operation) && is_recent(rank->rank, operation);
    if (is_blocking(rank, operation))
        return true;
    /* A collective whose peer has gone fails at once, so the wait for it is short. */
    if (has_died && member->entered > member->group->least_failed)
        return is_recent(rank->rank, operation);
    /* It may have posted a receive, say, and gone on to something else. */
    if (operation->is_open)
        return operation->is_async ? rank->doing == SHARE_PEERS : !has_own_cause(rank);
    if (!is_ahead || !is_recent(rank->rank, operation))
        return false;
    /* A rank that is no member of a new group does not wait for it. */
    if (member->group->kind == GROUP_NEW_GROUP)
        return timed_out(operation);
    /* On a device the call returns at once, and the wait comes later, unmarked. */
    return has_died || timed_out(operation) || !has_own_cause(rank);
}

static void add_wait(struct job_state *state, const struct member *member,
                     const struct operation *operation, struct node *to)
{
    struct rank_state *rank = member->state;
    const struct edge *wait = graph_link(state, &rank->node, to, member->group, operation);

    if (!wait)
        return;
    /* The earliest that a rank is late for, or else the latest. */
    if (rank->wait && is_held(rank->wait) &&
        (!is_held(wait) || rank->wait->operation->start_ns <= operation->start_ns))
        return;
    if (rank->wait && !is_held(wait) && rank->wait->operation->start_ns > operation->start_ns)
        return;
    rank->wait = wait;
    rank->waited_ns = rank->still_ns;
    if (timed_out(operation)) {
        rank->waited_ns = MAX(rank->waited_ns, length_ns(operation));
        if (is_held(wait))
            rank->gave_up_ns = operation->end_ns;
    }
}

/* The operation that a member would be waiting in, if it waits in this group at all. */
static const struct operation *pending_collective(const struct member *member, bool *is_ahead)
{
    const struct group *group = member->group;
    const struct operation *current = &member->communicator->current, *first = NULL;

    *is_ahead = member->entered > group->least;
    if (*is_ahead && !group->is_unnumbered)
        first = member_operation(member, group->least);
    /* The first that a member is late for, unless the call only queued it. */
    if (first && (first->is_open || !current->is_open || length_ns(first) >= MIN_TIMEOUT_NS))
        return first;
    return current;
}

static bool is_send(const struct operation *operation)
{
    return strcasestr(operation->call.name, "send");
}

/* Whether all of its messages go one way, so that its numbers are those of the other end. */
static bool is_one_way(const struct communicator *communicator)
{
    for (uint32_t i = 0; i < communicator->operation_count; i++)
        if (is_send(&communicator->operations[i]) != is_send(&communicator->current))
            return false;
    return true;
}

static bool answers(const struct operation *theirs, const struct operation *own, uint32_t number)
{
    return theirs->is_open && is_message(theirs) && is_send(theirs) != is_send(own) &&
           (!theirs->has_peer || theirs->peer == number);
}

static struct rank_state *peer_of(const struct job_state *state, const struct member *member,
                                  const struct operation *operation)
{
    const struct group *group = member->group;

    if (operation->has_peer)
        return find_rank(state, operation->peer);
    if (group->member_count != 2 || group->absent_count)
        return NULL;
    return (group->members == member ? member->next_of_group : group->members)->state;
}

enum answer {
    ANSWER_NONE,
    ANSWER_UNKNOWN, /* the peer is not in the operation, but may have been */
    ANSWER_OPEN,
    ANSWER_ENDED,
};

/* What the peer has done about a send or a receive. */
static enum answer find_answer(const struct member *member, const struct operation *operation,
                               const struct rank_state *peer)
{
    const struct group *group = member->group;
    const struct communicator *theirs =
        table_find(&peer->rank->communicators, group->name, strlen(group->name));

    if (!theirs || !theirs->is_used) {
        bool is_first = operation->has_peer && !operation->seq && !has_lost_count(peer->rank);

        return is_first && timed_out(operation) ? ANSWER_NONE : ANSWER_UNKNOWN;
    }
    if (!group->is_unnumbered && is_one_way(member->communicator) && is_one_way(theirs) &&
        is_send(&theirs->current) != is_send(operation)) {
        if (theirs->last_seq < operation->seq)
            return has_lost_count(peer->rank) ? ANSWER_UNKNOWN : ANSWER_NONE;
        return theirs->current.is_open && theirs->current.seq <= operation->seq ? ANSWER_OPEN
                                                                                : ANSWER_ENDED;
    }
    for (uint32_t i = 0; i < theirs->operation_count; i++)
        if (answers(&theirs->operations[i], operation, rank_number(member->state)))
            return ANSWER_OPEN;
    return answers(&theirs->current, operation, rank_number(member->state)) ? ANSWER_OPEN
                                                                            : ANSWER_UNKNOWN;
}

static void add_message_wait(struct job_state *state, const struct member *member,
                             const struct operation *operation)
{
    struct rank_state *peer = peer_of(state, member, operation);
    enum answer answer = peer ? find_answer(member, operation, peer) : ANSWER_UNKNOWN;

    /* A posted message stays open until the rank asks for it, also if it has long arrived. */
    if (answer == ANSWER_ENDED && operation->is_open && operation->is_async)
        return;
    if (waits_in(state, member, operation, answer == ANSWER_NONE))
        add_wait(state, member, operation,
                 peer && answer <= ANSWER_UNKNOWN ? &peer->node : &member->group->transfer);
}

/* A rank in a blocking call waits for that, whatever it has posted before. */
static bool counts(const struct operation *operation, bool has_blocking,
                   const struct rank_state *rank)
{
    return !has_blocking || is_blocking(rank, operation) || timed_out(operation);
}

/*
 * Some posted collectives stay open until the rank asks for their result. It is not waiting in one
 * that another member has completed and left behind.
 */
static bool is_only_uncollected(const struct member *member, const struct operation *operation)
{
    const struct member *other =
        member->next_of_group ? member->next_of_group : member->group->members;
    const struct operation *theirs = member_operation(other, operation->seq);

    if (!operation->is_open || !operation->is_async || member->group->is_unnumbered)
        return false;
    return theirs && !theirs->is_open && !timed_out(theirs) &&
           (!other->state->has_ended || theirs->start_ns < other->state->rank->began_ns);
}

/*
 * A member of its group that has given the group's name to another, since it has called new_group
 * more often. The first call in the group then waits for that rank, whose records do not show it.
 */
static struct rank_state *find_misnumbered(const struct job_state *state,
                                           const struct member *member)
{
    const struct member *calls = member->state->memberships;
    const struct communicator *own = member->communicator;
    const char *name = member->group->name;

    while (calls && calls->group->kind != GROUP_NEW_GROUP)
        calls = calls->next_of_rank;
    if (!calls || calls->entered == calls->group->most || own->last_seq)
        return NULL;
    for (uint32_t i = 0; i < own->member_count; i++) {
        struct rank_state *other = find_rank(state, own->members[i]);
        const struct communicator *theirs =
            other ? table_find(&other->rank->communicators, name, strlen(name)) : NULL;

        if (theirs && theirs->member_count && theirs->member_count != own->member_count)
            return other;
    }
    return NULL;
}

static struct node *find_awaited(const struct job_state *state, const struct member *member,
                                 bool is_ahead)
{
    struct rank_state *misnumbered = is_ahead ? NULL : find_misnumbered(state, member);

    if (misnumbered)
        return &misnumbered->node;
    return is_ahead ? &member->group->node : &member->group->transfer;
}

static void add_waits_in(struct job_state *state, const struct member *member, bool has_blocking)
{
    const struct communicator *own = member->communicator;
    const struct rank_state *rank = member->state;
    bool is_ahead;

    if (!is_message(&own->current)) {
        const struct operation *operation = pending_collective(member, &is_ahead);

        if (has_blocking && is_blocking(rank, member_latest(member)) &&
            !counts(operation, true, rank))
            operation = member_latest(member);
        if (!is_ahead && is_only_uncollected(member, operation))
            return;
        if (counts(operation, has_blocking, rank) && waits_in(state, member, operation, is_ahead))
            add_wait(state, member, operation, find_awaited(state, member, is_ahead));
        return;
    }
    if (counts(&own->current, has_blocking, rank))
        add_message_wait(state, member, &own->current);
    for (uint32_t i = 0; i < own->operation_count; i++) {
        const struct operation *later = &own->operations[i];

        if (later->is_open && later->start_ns > own->current.start_ns && is_message(later) &&
            counts(later, has_blocking, rank))
            add_message_wait(state, member, later);
    }
}

/* It holds the others up, even if it is inside an operation. */
static bool cannot_wait(const struct job_state *state, const struct rank_state *rank)
{
    return rank->is_stopped || rank->came_late ||
           (rank->is_in_kernel && !is_in_fused_kernel(state, rank));
}

static void add_waits(struct job_state *state, const struct rank_state *rank)
{
    bool has_blocking = false;

    for (const struct member *member = rank->memberships; member; member = member->next_of_rank)
        has_blocking |= member->communicator && is_blocking(rank, member_latest(member));
    for (const struct member *member = rank->memberships; member; member = member->next_of_rank)
        if (member->communicator)
            add_waits_in(state, member, has_blocking);
}

/*
 * A device runs its operations in order. One that all members have queued still cannot end while
 * one of them has it behind a wait. Appends the members that wait for that reason only.
 */
static void add_queued_waits(struct job_state *state, const struct member *blocked,
                             struct buffer *queue)
{
    struct group *group = blocked->group;

    if (group->is_queued || group->is_unnumbered || is_setup(group) || !group->least)
        return;
    const struct operation *common = member_operation(blocked, group->least - 1);
    if (!common || common->start_ns <= blocked->state->wait->operation->start_ns)
        return;
    group->is_queued = true;
    EACH_MEMBER(member, group) {
        struct rank_state *rank = member->state;
        const struct operation *own = member_operation(member, group->least - 1);

        if (!own || rank->wait || has_own_cause(rank) || cannot_wait(state, rank) ||
            has_left(rank) || rank->has_ended != blocked->state->has_ended)
            continue;
        add_wait(state, member, own, &blocked->state->node);
        if (rank->wait)
            verdict_append(state->verdict, queue, &rank, sizeof(void *));
    }
}

static bool waits_on_device(const struct rank_state *rank)
{
    return rank->wait && !rank->wait->operation->is_open && rank->gave_up_ns == INT64_MAX &&
           is_held(rank->wait);
}

void waits_find(struct job_state *state)
{
    struct buffer queue = {0};

    EACH_RANK(rank, state) {
        if (!cannot_wait(state, rank))
            add_waits(state, rank);
        if (waits_on_device(rank))
            verdict_append(state->verdict, &queue, &rank, sizeof(void *));
    }
    for (size_t i = 0; i < BUFFER_COUNT(&queue, void *); i++) {
        const struct rank_state *rank = ((struct rank_state **)queue.data)[i];

        for (const struct member *member = rank->memberships; member; member = member->next_of_rank)
            add_queued_waits(state, member, &queue);
    }
    buffer_free(&queue);
}
