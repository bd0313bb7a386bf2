/* Searches the wait graph: for the ranks that are awaited, for cycles, and for who waits. */
#include "plugin/verdict/model/hang.h"

struct edge *graph_link(struct job_state *state, struct node *from, struct node *to,
                        struct group *group, const struct operation *operation)
{
    struct edge *edge = arena_alloc(&state->arena, sizeof(*edge));

    state->verdict->is_out_of_memory |= !edge;
    if (!edge)
        return NULL;
    *edge = (struct edge){from, to, from->out, to->in, group, operation};
    from->out = to->in = edge;
    return edge;
}

static void link_late_members(struct job_state *state, struct group *group)
{
    if (group->has_conflict || !group->node.in)
        return;
    EACH_MEMBER(member, group) {
        if (member->entered == group->most || has_lost_count(member->state->rank))
            continue;
        member->state->is_behind = true;
        if (member->entered == group->least)
            graph_link(state, &group->node, &member->state->node, group, NULL);
    }
}

enum direction {
    TO_AWAITED,
    TO_WAITERS,
};

/*
 * A breadth-first search from a list of nodes, which it extends with those that it reaches. It
 * skips the nodes that the search with this number has already reached.
 */
static void search_from(struct node *first, enum direction direction, unsigned search)
{
    struct node *last = first;

    for (struct node *node = first; node; node = node->next) {
        node->search = search;
        last = node;
    }
    for (const struct node *node = first; node; node = node->next) {
        const struct edge *edge = direction == TO_AWAITED ? node->out : node->in;

        for (; edge; edge = direction == TO_AWAITED ? edge->next_out : edge->next_in) {
            struct node *other = direction == TO_AWAITED ? edge->to : edge->from;

            if (other->search == search)
                continue;
            other->search = search;
            other->next = NULL;
            last = last->next = other;
        }
    }
}

static void search_one(struct node *node, enum direction direction, unsigned search)
{
    node->next = NULL;
    search_from(node, direction, search);
}

static bool sleeps_on_futex(const struct rank_state *rank)
{
    const struct contributor *thread = rank_steps_thread(rank->rank, rank->rank->tid);

    return thread && thread->wait.on_lock;
}

/*
 * A rank that has posted an operation and then sleeps seems to wait for it. If the others show
 * that this backend waits on a futex, one that sleeps in another way is stuck by itself.
 */
static bool release_sleepers(const struct job_state *state, struct node *cycle)
{
    bool uses_futex = false, has_released = false;

    for (const struct node *node = cycle; node; node = node->next)
        uses_futex |= node->rank && sleeps_on_futex(node->rank);
    for (struct node *node = cycle; uses_futex && node; node = node->next) {
        struct rank_state *rank = node->rank;

        if (!rank || sleeps_on_futex(rank) || !progress_long_wait_ns(state, rank->rank) ||
            !rank->wait->operation->is_open || !rank->wait->operation->is_async)
            continue;
        rank->wait = NULL;
        has_released = true;
    }
    return has_released;
}

static size_t side_for(const struct conflict *conflict, const struct edge *wait)
{
    size_t index = 0;

    for (; index < conflict->side_count; index++) {
        const struct side *side = &conflict->sides[index];

        if (side->group == wait->group && side->operation->seq == wait->operation->seq &&
            !is_message(wait->operation))
            break;
    }
    return index;
}

/* Of two; else NULL. */
static const struct side *smaller_side(const struct conflict *conflict)
{
    const struct side *sides = conflict->sides;

    if (conflict->side_count != 2 || sides[0].ranks.size == sides[1].ranks.size)
        return NULL;
    return &sides[sides[1].ranks.size < sides[0].ranks.size];
}

/* The first side that has departed from its earlier steps, unless all have; or else the smaller of
 * two. */
static const struct side *odd_side_of_cycle(const struct conflict *conflict)
{
    const struct side *sides = conflict->sides, *unusual = NULL;
    size_t unusual_count = 0;

    for (const struct side *side = sides; side < sides + conflict->side_count; side++)
        if (!is_as_usual(side->operation)) {
            unusual = unusual ? unusual : side;
            unusual_count++;
        }
    if (unusual && unusual_count < conflict->side_count)
        return unusual;
    return smaller_side(conflict);
}

/* The smaller of two, or else the one that has made a group without the others. */
static const struct side *odd_side_of_new_group(const struct conflict *conflict)
{
    const struct side *found = smaller_side(conflict);

    if (found)
        return found;
    for (const struct side *side = conflict->sides; side < conflict->sides + conflict->side_count;
         side++)
        if (side->group->kind == GROUP_NEW_GROUP &&
            (!found || side->operation->seq > found->operation->seq))
            found = side;
    return found;
}

static int by_rank(const void *left, const void *right)
{
    return ORDER(*(struct rank_state *const *)left, *(struct rank_state *const *)right);
}

static void join_cycle(const struct job_state *state, struct conflict *conflict,
                       const struct rank_state *rank)
{
    const struct edge *wait = rank->wait;
    const struct side side = {
        .first = rank,
        .group = wait->group,
        .operation = wait->operation,
        .awaited = wait->to->out && !wait->to->rank ? wait->to->out->to->rank : wait->to->rank,
    };

    conflict_join(state, conflict, side_for(conflict, wait), &side);
    list_rank(state, &conflict->ranks, rank);
    /* A rank that has come later may only be passing through. */
    conflict->waited_ns = MIN(conflict->waited_ns, rank->waited_ns);
    if (wait->group->kind == GROUP_NEW_GROUP)
        conflict->kind = CONFLICT_NEW_GROUP;
}

/* `cycle` lists ranks that wait, and may list groups. */
static void add_cycle(struct job_state *state, const struct node *cycle)
{
    struct conflict conflict = {.kind = CONFLICT_CYCLE, .waited_ns = INT64_MAX, .is_open = true};
    struct buffer ranks = {0};

    for (const struct node *node = cycle; node; node = node->next)
        if (node->rank)
            verdict_append(state->verdict, &ranks, &node->rank, sizeof(void *));
    buffer_sort(&ranks, sizeof(void *), by_rank);
    BUFFER_EACH(struct rank_state *const, rank, &ranks)
        join_cycle(state, &conflict, *rank);
    buffer_free(&ranks);

    const struct side *odd = conflict.kind == CONFLICT_NEW_GROUP ? odd_side_of_new_group(&conflict)
                                                                 : odd_side_of_cycle(&conflict);
    if (odd) {
        conflict.odd = odd->first;
        /* The many only keep to the order that the few have broken. */
        if (conflict.side_count == 2 && 2 * odd->ranks.size < conflict.ranks.size) {
            conflict.ranks.size = 0;
            verdict_append(state->verdict, &conflict.ranks, odd->ranks.data, odd->ranks.size);
        }
    }
    conflict_add(state, &conflict);
}

/*
 * Finds the strongly connected components that no edge leaves. The first pass searches backwards
 * from each node that is not yet reached. The last of those starts lies in such a component, and
 * so does each earlier one that cannot reach a later one.
 */
static void find_cycles(struct job_state *state)
{
    unsigned first_pass = ++state->searches, second_pass = ++state->searches;
    struct buffer starts = {0};

    TABLE_EACH(group, group, &state->groups) {
        search_one(&group->transfer, TO_WAITERS, first_pass);
        if (!group->node.out)
            search_one(&group->node, TO_WAITERS, first_pass);
    }
    EACH_RANK(rank, state)
        if (!rank->node.out)
            search_one(&rank->node, TO_WAITERS, first_pass);
    EACH_RANK(rank, state)
        if (rank->node.search != first_pass) {
            verdict_append(state->verdict, &starts, &rank, sizeof(void *));
            search_one(&rank->node, TO_WAITERS, first_pass);
        }
    for (size_t i = BUFFER_COUNT(&starts, void *); i-- > 0;) {
        struct node *start = &((struct rank_state **)starts.data)[i]->node;

        if (start->search == second_pass)
            continue;
        search_one(start, TO_AWAITED, ++state->searches);
        if (!release_sleepers(state, start))
            add_cycle(state, start);
        search_one(start, TO_WAITERS, second_pass);
    }
    buffer_free(&starts);
}

/* PyTorch names a group by the count of calls, so ranks at different counts never meet. */
static void find_different_counts(struct job_state *state, struct group *group)
{
    struct node *waiters = NULL;

    if (group->kind != GROUP_NEW_GROUP || !group->node.in || !group->transfer.in)
        return;
    EACH_MEMBER(member, group) {
        struct rank_state *rank = member->state;

        if (rank->wait && rank->wait->group == group) {
            rank->node.next = waiters;
            waiters = &rank->node;
        }
    }
    group->has_conflict = waiters && waiters->next;
    if (group->has_conflict)
        add_cycle(state, waiters);
}

void graph_close(struct job_state *state)
{
    TABLE_EACH(group, group, &state->groups) {
        find_different_counts(state, group);
        link_late_members(state, group);
    }
    find_cycles(state);
    EACH_RANK(rank, state) {
        rank->is_awaited = rank->node.in;
        rank->is_behind |= rank->is_awaited;
        if (rank->wait && (!state->waiter || rank->waited_ns > state->waiter->waited_ns))
            state->waiter = rank;
    }
}

static void count_direct(const struct edge *wait, unsigned search, struct hang_finding *found)
{
    found->direct_count += wait->from->search != search;
    wait->from->search = search;
}

/* The longest wait for the subject, or one in a group in which it is behind. */
static const struct edge *wait_for(const struct rank_state *subject)
{
    const struct edge *longest = NULL;

    for (const struct edge *in = subject->node.in; in; in = in->next_in) {
        const struct edge *wait = in->operation ? in : in->from->in;

        if (!longest || wait->from->rank->waited_ns > longest->from->rank->waited_ns)
            longest = wait;
    }
    for (const struct member *member = subject->memberships; member && !longest;
         member = member->next_of_rank)
        if (member->entered < member->group->most)
            longest = member->group->node.in;
    return longest;
}

void graph_find_waiters(struct job_state *state, struct hang_finding *found)
{
    unsigned direct = ++state->searches;
    struct node *roots = NULL;

    BUFFER_EACH(const uint32_t, number, &found->finding.ranks) {
        struct node *node = &find_rank(state, *number)->node;

        node->search = direct;
        node->next = roots;
        roots = node;
    }
    for (const struct node *root = roots; root; root = root->next)
        for (const struct edge *in = root->in; in; in = in->next_in) {
            if (in->operation)
                count_direct(in, direct, found);
            if (in->operation || in->from->search == direct)
                continue;
            in->from->search = direct;
            for (const struct edge *wait = in->from->in; wait; wait = wait->next_in)
                count_direct(wait, direct, found);
        }
    search_from(roots, TO_WAITERS, ++state->searches);
    for (const struct node *node = roots; node; node = node->next)
        found->indirect_count += node->rank != NULL;
    found->indirect_count -= found->direct_count + BUFFER_COUNT(&found->finding.ranks, uint32_t);
    found->wait = wait_for(found->subject);
}
