/* Finds the groups whose members have made different calls, and the odd side of each. */
#include "plugin/verdict/model/hang.h"

#include <signal.h>

void conflict_free(struct conflict *conflict)
{
    for (size_t i = 0; i < conflict->side_count; i++)
        buffer_free(&conflict->sides[i].ranks);
    buffer_free(&conflict->ranks);
}

void conflict_join(const struct job_state *state, struct conflict *conflict, size_t index,
                   const struct side *side)
{
    conflict->has_more_sides |= index == MAX_SIDES;
    if (index == MAX_SIDES)
        return;

    struct side *kept = &conflict->sides[index];
    struct buffer ranks = kept->ranks;
    if (index == conflict->side_count || side->first < kept->first)
        *kept = *side;
    kept->ranks = ranks;
    conflict->side_count = MAX(conflict->side_count, index + 1);
    list_rank(state, &kept->ranks, side->first);
}

static int by_first_rank(const void *left, const void *right)
{
    return ORDER(((const struct side *)left)->first, ((const struct side *)right)->first);
}

void conflict_add(struct job_state *state, struct conflict *conflict)
{
    qsort(conflict->sides, conflict->side_count, sizeof(struct side), by_first_rank);
    for (size_t i = 0; i < conflict->side_count; i++)
        sort_ranks(&conflict->sides[i].ranks);
    if (!state->verdict->is_out_of_memory &&
        buffer_append(&state->conflicts, conflict, sizeof(*conflict)))
        return;
    state->verdict->is_out_of_memory = true;
    conflict_free(conflict);
}

/* The members of these must give equal sizes. Those of a gather or a scatter need not. */
static bool needs_equal_sizes(const char *name)
{
    return (strcasestr(name, "reduce") && !strcasestr(name, "scatter")) ||
           strcasestr(name, "broadcast");
}

static bool is_all_to_all(const char *name)
{
    return strcasestr(name, "all_to_all") || strcasestr(name, "alltoall");
}

/* `is_stuck`: the group has not come past this operation, so that even a gather's sizes count. */
static bool calls_differ(const struct signature *a, const struct signature *b,
                         const struct group *group, bool is_stuck)
{
    if (group->kind != GROUP_MESSAGES && strcmp(a->name, b->name) != 0)
        return true;
    if (*a->data_type && *b->data_type && strcmp(a->data_type, b->data_type) != 0)
        return true;
    if (!a->count || !b->count || a->count == b->count || is_all_to_all(a->name))
        return false;
    return is_stuck || needs_equal_sizes(a->name);
}

static bool is_same_call(const struct signature *a, const struct signature *b)
{
    return !strcmp(a->name, b->name) && a->count == b->count;
}

/* Whether `other` has come past the departure, and is known to have kept to its usual step. */
static bool is_unshared(const struct departure *departure, const struct member *other)
{
    const struct communicator *theirs = other->communicator;
    const struct rank_steps *rank = other->state->rank;

    if (!theirs || other->entered <= departure->seq || !rank_steps_count(rank) ||
        departure->step < rank_steps_at(rank, 0)->number + SEVERAL)
        return false;
    if (theirs->departure_count == MAX_DEPARTURES && theirs->departures[0].step > departure->step)
        return false;
    for (uint32_t i = 0; i < theirs->departure_count; i++) {
        const struct departure *its = &theirs->departures[i];

        if ((its->step == departure->step || its->seq == departure->seq) &&
            !calls_differ(&its->made, &departure->made, other->group, false) &&
            !*its->made.name == !*departure->made.name)
            return false;
    }
    return true;
}

/* The earliest of a member's departures, up to that number, that `other` does not share. */
static const struct departure *own_departure(const struct member *member,
                                             const struct member *other, uint64_t last_seq)
{
    const struct communicator *own = member->communicator;

    for (uint32_t i = 0; own && i < own->departure_count; i++) {
        const struct departure *departure = &own->departures[i];
        bool is_resized = !strcmp(departure->made.name, departure->usual.name);

        if (is_resized && departure->seq != last_seq)
            continue;
        if (departure->seq <= last_seq && is_unshared(departure, other))
            return departure;
    }
    return NULL;
}

static const struct member *member_of(const struct group *group, const struct rank_state *rank)
{
    const struct member *member = rank->memberships;

    while (member->group != group)
        member = member->next_of_rank;
    return member;
}

static unsigned range_count(const struct rank_steps *rank, const struct step_row *row,
                            const char *name)
{
    EACH_CONTRIBUTION(item, rank, row)
        if (item->type == CONTRIBUTION_RANGE && !strcmp(item->contributor->name, name))
            return item->count;
    return 0;
}

/* Finds the last step in which `rank`, and not `other`, had a forward pass without a backward. */
static bool find_skipped_backward(const struct rank_steps *rank, const struct rank_steps *other,
                                  uint64_t *step)
{
    size_t theirs = rank_steps_count(other);

    for (size_t i = rank_steps_count(rank); i-- > 1 && theirs;) {
        const struct step_row *row = rank_steps_at(rank, i), *before = row - 1;
        unsigned forwards = range_count(rank, row, "forward");

        while (theirs > 1 && rank_steps_at(other, theirs - 1)->number > row->number)
            theirs--;
        if (forwards > range_count(rank, before, "forward") &&
            range_count(rank, row, "backward") <= range_count(rank, before, "backward") &&
            rank_steps_at(other, theirs - 1)->number == row->number &&
            forwards > range_count(other, rank_steps_at(other, theirs - 1), "forward")) {
            *step = row->number;
            return true;
        }
    }
    return false;
}

static bool has_left_loop(const struct rank_steps *rank, const struct rank_steps *other)
{
    return rank->loaded_ns > rank->tail.start_ns && !range_count(rank, &rank->tail, "forward") &&
           range_count(other, &other->tail, "forward");
}

static void find_origin(struct conflict *conflict)
{
    for (size_t i = 0; i < 2; i++) {
        const struct rank_state *rank = conflict->sides[i].first;
        const struct rank_steps *other = conflict->sides[!i].first->rank;

        if (find_skipped_backward(rank->rank, other, &conflict->skipped_step))
            conflict->skipped_backward = rank;
        else if (has_left_loop(rank->rank, other))
            conflict->left_loop = rank;
    }
}

/* Of two sides of one size, the one that has not done what it did in earlier steps; or NULL. */
static const struct side *side_that_departed(const struct side *a, const struct side *b)
{
    const struct member *of_a = member_of(a->group, a->first);
    const struct member *of_b = member_of(b->group, b->first);
    const struct operation *x = a->operation, *y = b->operation;
    const struct departure *by_a = own_departure(of_a, of_b, x->seq);
    const struct departure *by_b = own_departure(of_b, of_a, x->seq);
    uint64_t a_seq = by_a ? by_a->seq : UINT64_MAX, b_seq = by_b ? by_b->seq : UINT64_MAX;

    /* A call that was due, such as that of every tenth step, has been left out by the other. */
    if (MIN(a_seq, b_seq) >= x->seq && !x->period_steps != !y->period_steps)
        return x->period_steps ? b : a;
    if (a_seq != b_seq)
        return a_seq < b_seq ? a : b;
    if (!x->usual_steps != !y->usual_steps)
        return x->usual_steps ? b : a;
    return NULL;
}

/* The side that the others are measured against, or NULL. */
static const struct side *find_right_side(const struct conflict *conflict)
{
    const struct side *sides = conflict->sides, *largest = sides, *second = NULL;

    for (const struct side *side = sides + 1; side < sides + conflict->side_count; side++) {
        if (side->ranks.size > largest->ranks.size) {
            second = largest;
            largest = side;
        } else if (!second || side->ranks.size > second->ranks.size) {
            second = side;
        }
    }
    if (!second || largest->ranks.size > second->ranks.size)
        return largest;

    const struct side *odd = conflict->side_count == 2 ? side_that_departed(largest, second) : NULL;
    if (!odd)
        return NULL;
    return odd == largest ? second : largest;
}

/* A call that follows a time-out belongs to the clean-up. */
static const struct operation *call_at(const struct member *member, uint64_t seq)
{
    const struct operation *operation = member_operation(member, seq);

    return operation && operation->start_ns < member->state->gave_up_ns ? operation : NULL;
}

static bool is_stuck_at(const struct group *group, uint64_t seq)
{
    EACH_MEMBER(member, group) {
        const struct operation *operation = call_at(member, seq);
        bool is_last = member->entered == seq + 1;

        if (operation && is_last && group->least > seq &&
            (operation->is_open || member->state->rank->exit.signal == SIGABRT))
            return true;
    }
    return false;
}

/* A member that was gone before this number has made the others leave their loops. */
static bool follows_an_exit(const struct group *group, uint64_t seq)
{
    EACH_MEMBER(member, group) {
        const struct rank_steps *rank = member->state->rank;

        if (member->state->has_ended && member->entered <= seq && outside_signal(rank) != SIGTERM)
            return true;
    }
    return false;
}

static void sort_into_sides(const struct job_state *state, struct conflict *conflict, uint64_t seq,
                            bool is_stuck)
{
    EACH_MEMBER(member, conflict->group) {
        const struct side side = {member->state, conflict->group,
                                  .operation = call_at(member, seq)};
        size_t index = 0;

        if (!side.operation)
            continue;
        while (index < conflict->side_count &&
               calls_differ(&conflict->sides[index].operation->call, &side.operation->call,
                            conflict->group, is_stuck))
            index++;
        conflict_join(state, conflict, index, &side);
        /* It is still in the call, or has just timed out in it. */
        conflict->is_open |= side.operation->is_open ||
                             (side.operation->start_ns >= member->state->rank->began_ns &&
                              side.operation->end_ns - side.operation->start_ns >= state->limit_ns);
        conflict->waited_ns =
            MAX(conflict->waited_ns,
                MAX(member->state->still_ns, side.operation->end_ns - side.operation->start_ns));
    }
}

/* As where several groups have one name, and no record tells them apart. */
static bool has_always_differed(const struct conflict *conflict)
{
    const struct side *sides = conflict->sides;

    for (const struct side *side = sides; side < sides + conflict->side_count; side++)
        if (!side->operation->usual_steps || side->operation->step != sides->operation->step)
            return false;
    return !side_that_departed(&sides[0], &sides[1]);
}

static bool add_different_calls(struct job_state *state, struct group *group, uint64_t seq)
{
    struct conflict conflict = {.kind = CONFLICT_CALLS, .group = group};
    bool is_stuck = is_stuck_at(group, seq);

    sort_into_sides(state, &conflict, seq, is_stuck);
    if (conflict.side_count < 2 || follows_an_exit(group, seq) || has_always_differed(&conflict)) {
        conflict_free(&conflict);
        return false;
    }
    const struct side *right = find_right_side(&conflict);
    EACH_MEMBER(member, group) {
        const struct operation *own = call_at(member, seq);

        if (!own || (right && !calls_differ(&own->call, &right->operation->call, group, is_stuck)))
            continue;
        list_rank(state, &conflict.ranks, member->state);
        if (right && (!conflict.odd || member->state < conflict.odd)) {
            conflict.odd = member->state;
            conflict.departure = own_departure(member, member_of(group, right->first), seq);
        }
    }
    find_origin(&conflict);
    conflict_add(state, &conflict);
    return true;
}

/* Tries the numbers that the members may have in common, the earliest first. */
static bool find_different_calls(struct job_state *state, struct group *group)
{
    uint64_t front = MIN(group->least, group->most), oldest_open = UINT64_MAX;
    uint64_t first = front - MIN(front, MAX_OPERATIONS);
    uint64_t end = first + MIN(group->most - first, (uint64_t)2 * MAX_OPERATIONS);

    EACH_MEMBER(member, group)
        if (member->communicator && member->communicator->current.is_open)
            oldest_open = MIN(oldest_open, member->communicator->current.seq);
    if (oldest_open < first && add_different_calls(state, group, oldest_open))
        return true;
    for (uint64_t seq = first; seq < end; seq++)
        if (add_different_calls(state, group, seq))
            return true;
    return oldest_open >= end && oldest_open < group->most &&
           add_different_calls(state, group, oldest_open);
}

/* Whether a late member has gone on without the operation that `ahead` waits in. */
static bool has_skipped(const struct member *late, const struct member *ahead,
                        const struct operation *awaited)
{
    const struct rank_state *rank = late->state;
    const struct communicator *own = late->communicator;
    const struct departure *last =
        own && own->departure_count ? &own->departures[own->departure_count - 1] : NULL;
    bool is_in_backward = !strcmp(awaited->phase, "backward");

    /* Its step ended without it. An error may also end a step, but then no pass follows. */
    if (last && last->seq == awaited->seq && !*last->made.name && is_unshared(last, ahead))
        return rank->wait || has_left(rank) ||
               (is_in_backward && rank->rank->began_ns > rank->rank->tail.start_ns);
    /* It has come through the phase in which the others make the call, and into the next. */
    return rank->wait && rank->wait->operation->is_early && *awaited->phase &&
           strcmp(rank->wait->operation->phase, awaited->phase) != 0 &&
           range_count(rank->rank, &rank->rank->tail, awaited->phase);
}

static bool has_departure(const struct member *member, const struct departure *departure)
{
    const struct communicator *own = member->communicator;

    for (uint32_t i = 0; own && i < own->departure_count; i++)
        if (own->departures[i].step == departure->step &&
            is_same_call(&own->departures[i].made, &departure->made))
            return true;
    return false;
}

/* A departure after which the members' calls no longer belonged together; or NULL. */
static const struct departure *find_shift(const struct member *late, const struct member *ahead)
{
    const struct departure *by_late = own_departure(late, ahead, UINT64_MAX);
    const struct departure *by_ahead = own_departure(ahead, late, UINT64_MAX);

    if (has_left(late->state))
        return by_late && (!by_ahead || by_late->seq <= by_ahead->seq) ? by_late : by_ahead;
    /* On a device, the others have queued so much since that their call at its number is gone. */
    if (by_late && *by_late->made.name && by_late->step == late->state->rank->tail.number &&
        !member_operation(ahead, by_late->seq) && !has_own_cause(late->state))
        return by_late;
    return NULL;
}

static void add_to_odd_side(const struct job_state *state, struct conflict *conflict,
                            const struct member *member)
{
    conflict_join(state, conflict, 1, &(struct side){member->state, .group = member->group});
    list_rank(state, &conflict->ranks, member->state);
    conflict->odd = conflict->sides[1].first;
}

/* For a group in which the calls that were kept agree, but some members are late. */
static bool find_missing_call(struct job_state *state, struct group *group)
{
    const struct edge *wait = group->node.in;

    if (!wait)
        return false;

    const struct member *ahead = member_of(group, wait->from->rank);
    struct conflict conflict = {
        .kind = CONFLICT_SKIPPED, .group = group, .waited_ns = wait->from->rank->waited_ns};
    EACH_MEMBER(member, group)
        if (member->entered == group->least && !conflict.departure &&
            !has_skipped(member, ahead, wait->operation))
            conflict.departure = find_shift(member, ahead);
    if (conflict.departure)
        conflict.kind = CONFLICT_SHIFTED;

    conflict.sides[0] = (struct side){ahead->state, group, .operation = wait->operation};
    conflict.side_count = 1;
    EACH_MEMBER(member, group) {
        bool is_late = member->entered == group->least;

        if (conflict.departure ? has_departure(member, conflict.departure)
                               : is_late && has_skipped(member, ahead, wait->operation))
            add_to_odd_side(state, &conflict, member);
        if (!is_late)
            list_rank(state, &conflict.sides[0].ranks, member->state);
    }
    if (!conflict.odd) {
        conflict_free(&conflict);
        return false;
    }
    conflict.is_open = conflict.odd->wait;
    conflict_add(state, &conflict);
    return true;
}

/* Only a group in which a member waits or has ended can have ended the job. */
static bool is_in_trouble(const struct job_state *state, const struct group *group)
{
    if (group->node.in || group->transfer.in)
        return true;
    EACH_MEMBER(member, group)
        if (member->state->has_ended || member->state->still_ns >= state->limit_ns)
            return true;
    return false;
}

void mismatches_find(struct job_state *state)
{
    TABLE_EACH(group, group, &state->groups) {
        if (group->is_unnumbered || is_setup(group) || !is_in_trouble(state, group))
            continue;
        group->has_conflict = find_different_calls(state, group) ||
                              (group->kind == GROUP_COLLECTIVES && find_missing_call(state, group));
    }
}
