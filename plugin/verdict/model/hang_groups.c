/* Joins the ranks' communicators into groups, and finds how far each member has come. */
#include "plugin/verdict/model/hang.h"

/* Two groups may have one name, as "tp" in each stage. Their members tell them apart. */
struct group_key {
    uint32_t member_count, first, last;
    char name[256];
};

/* The group that lists a rank under a name, for a rank that has no list of its own. */
struct listing {
    struct entry entry; /* by a group_key with only `first` and the name */
    struct member *member;
};

struct rank_state *find_rank(const struct job_state *state, uint32_t number)
{
    size_t low = 0, high = state->count;

    if (number < high && rank_number(&state->ranks[number]) == number)
        return &state->ranks[number];
    while (low < high) {
        size_t middle = (low + high) / 2;

        if (rank_number(&state->ranks[middle]) < number)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == state->count || rank_number(&state->ranks[low]) != number)
        return NULL;
    return &state->ranks[low];
}

void list_rank(const struct job_state *state, struct buffer *list, const struct rank_state *rank)
{
    verdict_append(state->verdict, list, &rank->rank->trainer.rank, sizeof(uint32_t));
}

static int by_number(const void *left, const void *right)
{
    return ORDER(*(const uint32_t *)left, *(const uint32_t *)right);
}

void sort_ranks(struct buffer *list)
{
    uint32_t *kept = list->data;
    size_t count = 0;

    buffer_sort(list, sizeof(uint32_t), by_number);
    BUFFER_EACH(const uint32_t, number, list)
        if (!count || kept[count - 1] != *number)
            kept[count++] = *number;
    list->size = count * sizeof(uint32_t);
}

void group_list_absent(const struct job_state *state, const struct group *group,
                       struct buffer *list)
{
    const struct communicator *declared = group->declared;
    uint32_t count = declared ? declared->member_count : state->job->world_size;

    for (uint32_t i = 0; i < count && BUFFER_COUNT(list, uint32_t) < MAX_ABSENT_RANKS; i++) {
        uint32_t number = declared ? declared->members[i] : i;

        if (!find_rank(state, number))
            verdict_append(state->verdict, list, &number, sizeof(number));
    }
    sort_ranks(list);
}

bool has_lost_count(const struct rank_steps *rank)
{
    size_t count = rank_steps_count(rank);

    return rank->tail.is_unsound || (count && rank_steps_at(rank, count - 1)->is_unsound);
}

bool is_message(const struct operation *operation)
{
    return operation->has_peer || strcasestr(operation->call.name, "send") ||
           strcasestr(operation->call.name, "recv");
}

const struct operation *member_operation(const struct member *member, uint64_t seq)
{
    const struct communicator *own = member->communicator;

    if (!own)
        return NULL;
    for (uint32_t i = own->operation_count; i-- > 0;)
        if (own->operations[i].seq == seq)
            return &own->operations[i];
    return own->current.seq == seq ? &own->current : NULL;
}

const struct operation *member_latest(const struct member *member)
{
    const struct communicator *own = member->communicator;

    if (!own)
        return NULL;
    return own->operation_count ? &own->operations[own->operation_count - 1] : &own->current;
}

/* Returns the key's size. */
static size_t name_key(struct group_key *key, const char *name)
{
    size_t length = strnlen(name, sizeof(key->name));

    memcpy(key->name, name, length);
    return offsetof(struct group_key, name) + length;
}

static enum group_kind kind_of(const char *name)
{
    if (!strcmp(name, "init_process_group"))
        return GROUP_INIT;
    return strcmp(name, "new_group") ? GROUP_COLLECTIVES : GROUP_NEW_GROUP;
}

static struct group *get_group(struct job_state *state, const struct communicator *communicator)
{
    struct group_key key = {.member_count = communicator->member_count};
    size_t size = name_key(&key, communicator_name(communicator));

    if (key.member_count) {
        key.first = communicator->members[0];
        key.last = communicator->members[key.member_count - 1];
    }
    struct group *group = table_get(&state->groups, &key, size, sizeof(*group), SIZE_MAX);
    state->verdict->is_out_of_memory |= !group;
    if (group && !group->name) {
        group->name = communicator_name(communicator);
        group->kind = kind_of(group->name);
    }
    return group;
}

static struct member *add_member(struct job_state *state, struct group *group,
                                 struct rank_state *rank)
{
    struct member *member = arena_alloc(&state->arena, sizeof(*member));

    state->verdict->is_out_of_memory |= !member;
    if (!member)
        return NULL;
    *member = (struct member){.state = rank,
                              .group = group,
                              .next_of_group = group->members,
                              .next_of_rank = rank->memberships};
    group->members = rank->memberships = member;
    group->member_count++;
    return member;
}

static void list_member(struct job_state *state, struct table *listings, struct group *group,
                        struct rank_state *rank)
{
    struct group_key key = {.first = rank_number(rank)};
    size_t size = name_key(&key, group->name);
    const struct communicator *own =
        table_find(&rank->rank->communicators, group->name, strlen(group->name));

    /* To this rank the name means another group. */
    if (own && own->member_count && get_group(state, own) != group)
        return;
    struct listing *listing = table_get(listings, &key, size, sizeof(*listing), SIZE_MAX);
    state->verdict->is_out_of_memory |= !listing;
    if (listing && !listing->member)
        listing->member = add_member(state, group, rank);
}

static void add_declared(struct job_state *state, struct table *listings,
                         const struct communicator *communicator)
{
    struct group *group = get_group(state, communicator);

    if (!group || group->declared)
        return;
    group->declared = communicator;
    for (uint32_t i = 0; i < communicator->member_count; i++) {
        struct rank_state *rank = find_rank(state, communicator->members[i]);

        if (rank)
            list_member(state, listings, group, rank);
        else
            group->absent_count++;
    }
}

static void add_user(struct job_state *state, struct table *listings, struct rank_state *rank,
                     const struct communicator *communicator)
{
    struct group_key key = {.first = rank_number(rank)};
    size_t size = name_key(&key, communicator_name(communicator));
    const struct listing *listing = table_find(listings, &key, size);
    struct group *group = listing ? NULL : get_group(state, communicator);

    if (group && is_setup(group) && !group->declared && !group->members) {
        EACH_RANK(other, state)
            list_member(state, listings, group, other);
        group->absent_count = state->job->world_size - state->count;
        listing = table_find(listings, &key, size);
    }
    struct member *member = listing ? listing->member : NULL;
    if (!listing && group)
        member = add_member(state, group, rank);
    if (member)
        member->communicator = communicator;
}

/*
 * No peer's end can have caused it: it had no operation going, or it raised an error with only
 * `own` posted, and so before the wait that the ranks ahead of it failed in. A watchdog aborts a
 * rank for any collective that it has posted.
 */
static bool failed_by_itself(const struct rank_steps *rank, const struct communicator *own,
                             size_t open_count)
{
    bool only_posted_own = open_count == 1 && own && own->current.is_open && own->current.is_async;

    if (!rank_steps_has_died(rank) || outside_signal(rank) || has_lost_count(rank))
        return false;
    return !open_count || (only_posted_own && !rank->exit.signal);
}

static void note_failures(const struct rank_state *rank)
{
    size_t open_count = 0;

    TABLE_EACH(communicator, communicator, &rank->rank->communicators)
        open_count += communicator->current.is_open;
    for (struct member *member = rank->memberships; member; member = member->next_of_rank)
        if (failed_by_itself(rank->rank, member->communicator, open_count))
            member->group->least_failed = MIN(member->group->least_failed, member->entered);
}

static void find_numbering(struct group *group)
{
    bool has_messages = false, has_collectives = false;

    EACH_MEMBER(member, group) {
        const struct communicator *own = member->communicator;

        if (!own)
            continue;
        group->is_unnumbered |= own->is_unnumbered && !own->operation_count;
        for (uint32_t i = 0; i <= own->operation_count; i++) {
            bool is = is_message(i < own->operation_count ? &own->operations[i] : &own->current);

            has_messages |= is;
            has_collectives |= !is;
        }
    }
    /* A message takes a number on only two of the members. */
    group->is_unnumbered |= has_messages && group->member_count + group->absent_count > 2;
    if (has_messages && !has_collectives)
        group->kind = GROUP_MESSAGES;
}

static uint64_t count_entered(const struct member *member)
{
    const struct communicator *own = member->communicator;

    if (!own)
        return 0;
    if (member->group->is_unnumbered)
        return own->current.is_open && !is_message(&own->current);
    /* The device's records of the same communicator have numbers of their own. */
    return 1 + (own->is_unnumbered ? member_latest(member)->seq : own->last_seq);
}

/* init_process_group declares the default group only if it has succeeded. */
static bool has_initialized(const struct rank_steps *rank)
{
    TABLE_EACH(communicator, communicator, &rank->communicators)
        if (kind_of(communicator_name(communicator)) != GROUP_INIT)
            return true;
    return false;
}

bool died_of_timeout(const struct job_state *state, const struct member *member,
                     const struct operation *operation)
{
    const struct rank_steps *rank = member->state->rank;
    int64_t length_ns = operation->end_ns - operation->start_ns;

    if (!member->state->has_ended || operation->is_open || operation->start_ns < rank->began_ns)
        return false;
    if (member->group->kind == GROUP_INIT)
        return length_ns >= MIN_TIMEOUT_NS && !has_initialized(rank);
    return rank_steps_has_died(rank) &&
           length_ns >= (is_setup(member->group) ? MIN_TIMEOUT_NS : state->limit_ns) &&
           rank->exit.end_ns - operation->end_ns < length_ns + TEARDOWN_NS;
}

/* A member that died after a long last operation in this group, or NULL. */
static const struct member *find_long_last(const struct group *group)
{
    EACH_MEMBER(member, group) {
        const struct rank_steps *rank = member->state->rank;
        const struct operation *last = member_latest(member);

        if (rank_steps_has_died(rank) && last && !last->is_open &&
            last->start_ns >= rank->began_ns && last->end_ns - last->start_ns >= MIN_TIMEOUT_NS)
            return member;
    }
    return NULL;
}

/*
 * A rank that died may have timed out, or have failed after a long wait that ended well. A
 * member that came after that wait had ended was late for it, although it has now entered. Times
 * count from the end of the operation before, so that the hosts' clocks need not agree.
 */
static void find_latecomers(struct group *group)
{
    const struct member *dead = group->is_unnumbered ? NULL : find_long_last(group);
    const struct operation *last = dead ? member_latest(dead) : NULL;
    const struct operation *before = last ? member_operation(dead, last->seq - 1) : NULL;
    bool has_completed = false, has_failed = false;

    if (!last || is_setup(group))
        return;
    EACH_MEMBER(member, group) {
        const struct operation *own = member_operation(member, last->seq);
        const struct operation *own_before = member_operation(member, last->seq - 1);

        has_failed |= member->entered <= last->seq || (own && own->is_open && !own->is_async);
        if (!own)
            continue;
        int64_t away_ns = own_before ? own->start_ns - own_before->end_ns : 0;
        if (before && away_ns > last->end_ns - before->end_ns + POLL_LAG_NS) {
            has_failed = true;
            progress_note_late(member->state, away_ns);
            member->entered = last->seq;
        } else if (2 * (own->end_ns - own->start_ns) < last->end_ns - last->start_ns) {
            /* It may also have needed no peer, as the source of a broadcast. */
            has_completed |= !before || !own_before || 2 * away_ns > last->end_ns - before->end_ns;
        }
    }
    group->has_completed = has_completed && !has_failed;
}

static void measure_group(struct group *group)
{
    find_numbering(group);
    EACH_MEMBER(member, group)
        member->entered = count_entered(member);
    find_latecomers(group);
    group->least = group->least_failed = UINT64_MAX;
    EACH_MEMBER(member, group) {
        group->most = MAX(group->most, member->entered);
        if (!has_lost_count(member->state->rank))
            group->least = MIN(group->least, member->entered);
    }
}

void groups_find(struct job_state *state)
{
    struct table listings = {0};

    EACH_RANK(rank, state)
        TABLE_EACH(communicator, communicator, &rank->rank->communicators)
            if (communicator->member_count)
                add_declared(state, &listings, communicator);
    EACH_RANK(rank, state)
        TABLE_EACH(communicator, communicator, &rank->rank->communicators)
            if (communicator->is_used)
                add_user(state, &listings, rank, communicator);
    table_clear(&listings);
    TABLE_EACH(group, group, &state->groups)
        measure_group(group);
    EACH_RANK(rank, state)
        note_failures(rank);
}
