/* Groups the trainers by launcher, and then merges the groups into runs by each of join_rules. */
#include "plugin/analysis/training_runs.h"

#include "proto/util/table.h"

/* The last steps of ranks that exit together differ by at most this much. */
#define LAST_STEP_SLACK 2

struct rank_entry {
    struct entry entry; /* by rank */
    const struct run_member *member;
};

struct group {
    struct table ranks; /* of struct rank_entry; emptied when the group joins another */
    int64_t first_ns, last_ns;
    uint64_t first_step, last_step;
    uint32_t attempt, world_size;
    bool has_steps, has_exit, shares_name, is_mixed;
    size_t order; /* of creation, which breaks ties */
};

static int job_order(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return ORDER_BY(strcmp(a->job, b->job), ORDER(a->uid, b->uid));
}

/* Compares the fields that all the processes of one launcher share. */
static int launch_order(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return ORDER_BY(strcmp(a->host, b->host), ORDER(a->container, b->container),
                    ORDER(a->attempt, b->attempt), ORDER(a->world_size, b->world_size));
}

static int by_launch_and_start(const void *left, const void *right)
{
    const struct run_member *a = left, *b = right;

    return ORDER_BY(job_order(a->trainer, b->trainer), launch_order(a->trainer, b->trainer),
                    ORDER(a->first_ns, b->first_ns), ORDER(a->trainer->rank, b->trainer->rank),
                    ORDER(a->trainer->pid, b->trainer->pid));
}

static int by_attempt_and_start(const void *left, const void *right)
{
    const struct group *a = left, *b = right;

    return ORDER_BY(ORDER(a->attempt, b->attempt), ORDER(a->first_ns, b->first_ns),
                    ORDER(a->order, b->order));
}

static int by_rank(const void *left, const void *right)
{
    const struct run_member *a = *(void *const *)left, *b = *(void *const *)right;

    return ORDER(a->trainer->rank, b->trainer->rank);
}

static const struct run_member *group_find(const struct group *group, uint32_t rank)
{
    const struct rank_entry *found = table_find(&group->ranks, &rank, sizeof(rank));

    return found ? found->member : NULL;
}

/* Whether two members with the same rank are from two runs, and not a trainer and its helper. */
static bool are_of_two_runs(const struct run_member *a, const struct run_member *b)
{
    if (a->trainer->attempt != b->trainer->attempt)
        return true;
    if (b->first_ns >= a->last_ns)
        return a->signs != SIGNS_NONE;
    if (a->first_ns >= b->last_ns)
        return b->signs != SIGNS_NONE;
    return a->signs == SIGNS_STEPS && b->signs == SIGNS_STEPS;
}

static bool group_accepts(const struct group *group, const struct run_member *member)
{
    const struct run_member *current = group_find(group, member->trainer->rank);

    return !current || !are_of_two_runs(current, member);
}

static bool replaces(const struct run_member *member, const struct run_member *current)
{
    if (member->signs != current->signs)
        return member->signs > current->signs;
    return member->last_ns >= current->last_ns;
}

static bool group_add(struct group *group, const struct run_member *member)
{
    const struct rankscope_trainer *trainer = member->trainer;
    struct rank_entry *entry =
        table_get(&group->ranks, &trainer->rank, sizeof(trainer->rank), sizeof(*entry), SIZE_MAX);

    if (!entry)
        return false;
    if (entry->member && !replaces(member, entry->member))
        return true;
    entry->member = member;
    group->first_ns = MIN(group->first_ns, member->first_ns);
    group->last_ns = MAX(group->last_ns, member->last_ns);
    group->attempt = MAX(group->attempt, trainer->attempt);
    group->world_size = MAX(group->world_size, trainer->world_size);
    group->has_exit |= member->has_exited;
    if (member->signs == SIGNS_STEPS) {
        group->has_steps = true;
        group->first_step = MIN(group->first_step, member->first_step);
        group->last_step = MAX(group->last_step, member->last_step);
    }
    return true;
}

/* Starts a new group at another launcher, a rank's next run, or once all members have ended. */
static bool group_by_launch(struct buffer *groups, const struct run_member *members, size_t count)
{
    struct group *group = NULL;

    for (const struct run_member *member = members; member < members + count; member++) {
        bool continues = group && !launch_order(member[-1].trainer, member->trainer) &&
                         member->first_ns <= group->last_ns && group_accepts(group, member);

        if (!continues) {
            group = buffer_grow(groups, sizeof(*group));
            if (!group)
                return false;
            *group = (struct group){.first_ns = INT64_MAX,
                                    .first_step = UINT64_MAX,
                                    .order = (size_t)(member - members)};
        }
        if (!group_add(group, member))
            return false;
    }
    return true;
}

/* Requires half of the shorter group's time, since clock skew can make successive runs overlap. */
static bool times_overlap(const struct group *a, const struct group *b)
{
    int64_t shared_ns = MIN(a->last_ns, b->last_ns) - MAX(a->first_ns, b->first_ns);

    return shared_ns >= MIN(a->last_ns - a->first_ns, b->last_ns - b->first_ns) / 2;
}

static bool steps_agree(const struct group *a, const struct group *b)
{
    uint64_t least_last = MIN(a->last_step, b->last_step);

    if (!a->has_steps || !b->has_steps)
        return false;
    if (a->has_exit || b->has_exit)
        return MAX(a->last_step, b->last_step) - least_last <= LAST_STEP_SLACK;
    return MAX(a->first_step, b->first_step) <= least_last;
}

static bool have_one_size(const struct group *a, const struct group *b)
{
    return a->world_size && a->world_size == b->world_size;
}

static bool ran_together(const struct group *a, const struct group *b)
{
    if (!have_one_size(a, b) || !times_overlap(a, b))
        return false;
    return !a->has_steps || !b->has_steps || steps_agree(a, b);
}

static bool ran_together_in_one_attempt(const struct group *a, const struct group *b)
{
    return a->attempt == b->attempt && a->world_size == b->world_size && times_overlap(a, b);
}

static bool have_one_attempt(const struct group *a, const struct group *b)
{
    return a->attempt == b->attempt;
}

static bool have_the_same_steps(const struct group *a, const struct group *b)
{
    return have_one_size(a, b) && a->has_exit == b->has_exit && steps_agree(a, b);
}

typedef bool (*join_rule)(const struct group *a, const struct group *b);

/* The surest rule comes first. The last two ignore time, for hosts whose clocks disagree. */
static const join_rule join_rules[] = {ran_together_in_one_attempt, ran_together, have_one_attempt,
                                       have_the_same_steps};

static bool group_accepts_all(const struct group *group, const struct group *other)
{
    TABLE_EACH(rank_entry, entry, &other->ranks)
        if (!group_accepts(group, entry->member))
            return false;
    return true;
}

/* Merges each group into the first earlier group that `may_join` allows, and sorts the result. */
static bool join_groups(struct buffer *buffer, join_rule may_join)
{
    struct group *groups = buffer->data;
    size_t count = BUFFER_COUNT(buffer, struct group), kept = 0;
    bool ok = true;

    qsort(groups, count, sizeof(*groups), by_attempt_and_start);
    for (struct group *group = groups; group < groups + count; group++) {
        struct group *target = groups;

        while (target < groups + kept &&
               !(may_join(target, group) && group_accepts_all(target, group)))
            target++;
        if (target == groups + kept) {
            groups[kept++] = *group;
            continue;
        }
        TABLE_EACH(rank_entry, entry, &group->ranks)
            ok &= group_add(target, entry->member);
        table_clear(&group->ranks);
    }
    buffer->size = kept * sizeof(*groups);
    qsort(groups, kept, sizeof(*groups), by_attempt_and_start);
    return ok;
}

static bool is_same_container(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return a->container == b->container && !strcmp(a->host, b->host);
}

/* Whether two members with the same rank trained at once. An older attempt may be slow to exit. */
static bool collide(const struct run_member *a, const struct run_member *b)
{
    if (a->signs != SIGNS_STEPS || b->signs != SIGNS_STEPS)
        return false;
    if (a->trainer->attempt != b->trainer->attempt)
        return false;
    return a->first_ns < b->last_ns && b->first_ns < a->last_ns;
}

/* Whether the rest of the group can only belong with `own`, and not with `other`. */
static bool is_told_apart(const struct group *group, const struct rankscope_trainer *own,
                          const struct rankscope_trainer *other)
{
    bool by_container = !is_same_container(own, other);
    bool by_size = own->world_size != other->world_size;

    TABLE_EACH(rank_entry, entry, &group->ranks) {
        by_container &= is_same_container(own, entry->member->trainer);
        by_size &= own->world_size == entry->member->trainer->world_size;
    }
    return by_container || by_size || table_count(&group->ranks) == 1;
}

static void find_collisions(struct group *group, const struct group *other_group)
{
    TABLE_EACH(rank_entry, entry, &group->ranks) {
        const struct run_member *own = entry->member;
        const struct run_member *other = group_find(other_group, own->trainer->rank);

        if (!other || !collide(own, other))
            continue;
        group->shares_name = true;
        if (!group->is_mixed)
            group->is_mixed = !is_told_apart(group, own->trainer, other->trainer);
    }
}

static bool emit_run(const struct group *group, run_fn on_run, void *context)
{
    const struct run_member **members = calloc(table_count(&group->ranks) + 1, sizeof(void *));
    struct run run = {.members = members,
                      .attempt = group->attempt,
                      .shares_name = group->shares_name,
                      .is_mixed = group->is_mixed};

    if (!members)
        return false;
    TABLE_EACH(rank_entry, entry, &group->ranks)
        members[run.count++] = entry->member;
    qsort(members, run.count, sizeof(void *), by_rank);
    bool ok = on_run(context, &run);
    free(members);
    return ok;
}

static bool each_run_of_job(const struct run_member *members, size_t count, run_fn on_run,
                            void *context)
{
    struct buffer groups = {0};
    bool ok = group_by_launch(&groups, members, count);

    for (size_t i = 0; ok && i < COUNT_OF(join_rules); i++)
        ok = join_groups(&groups, join_rules[i]);
    BUFFER_EACH(struct group, group, &groups) {
        BUFFER_EACH(const struct group, other, &groups)
            if (other != group)
                find_collisions(group, other);
        ok = ok && emit_run(group, on_run, context);
    }
    BUFFER_EACH(struct group, group, &groups)
        table_clear(&group->ranks);
    buffer_free(&groups);
    return ok;
}

bool training_runs_each(struct run_member *members, size_t count, run_fn on_run, void *context)
{
    if (count)
        qsort(members, count, sizeof(*members), by_launch_and_start);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && !job_order(members[first].trainer, members[end].trainer))
            end++;
        if (!each_run_of_job(members + first, end - first, on_run, context))
            return false;
    }
    return true;
}
