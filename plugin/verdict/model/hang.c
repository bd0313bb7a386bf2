/*
 * Finds hangs and deaths, as the roots of a graph of who waits for whom. A time-out, an abort or a
 * kill that follows a wait is a consequence, so such a rank is judged by what it waited for.
 */
#include "plugin/verdict/model/hang.h"

#include <signal.h>

typedef bool (*rank_test)(const struct job_state *state, const struct rank_state *rank);

/* Replaces the list, of struct rank_state *, with the ranks that pass. Returns whether any did. */
static bool select_ranks(const struct job_state *state, rank_test test, struct buffer *list)
{
    list->size = 0;
    EACH_RANK(rank, state)
        if (test(state, rank))
            verdict_append(state->verdict, list, &rank, sizeof(void *));
    return list->size;
}

static bool takes_part_in_mismatch(const struct rank_state *rank)
{
    for (const struct member *member = rank->memberships; member; member = member->next_of_rank)
        if (member->group->has_conflict)
            return true;
    return false;
}

static bool is_suspect(const struct job_state *state, const struct rank_state *rank)
{
    /* The mismatch is why it has ended, or waits in a way that is not marked. */
    if (takes_part_in_mismatch(rank) && (rank->has_ended || !has_own_cause(rank)))
        return false;
    return !rank->wait && !is_in_fused_kernel(state, rank) && (state->waiter || !has_left(rank));
}

static bool is_late(const struct job_state *state, const struct rank_state *rank)
{
    return is_suspect(state, rank) && rank->is_awaited;
}

static bool is_late_and_busy(const struct job_state *state, const struct rank_state *rank)
{
    return is_late(state, rank) && rank->progress;
}

static bool has_failed(const struct rank_state *rank)
{
    return rank_steps_has_died(rank->rank) && !outside_signal(rank->rank);
}

/* Where a backend's waits for peers are marked, one long wait for a timer or a lock is none. */
static bool is_stuck_alone(const struct job_state *state, const struct rank_state *rank)
{
    const struct contributor *thread = rank_steps_thread(rank->rank, rank->rank->tid);
    const struct operation *marked = state->waiter->wait->operation;

    if (!thread || progress_long_wait_ns(state, rank->rank) < state->limit_ns)
        return false;
    if (thread->wait.on_timer)
        return true;
    return rank->doing == SHARE_LOCK && thread->wait.on_lock &&
           marked->end_ns - marked->start_ns >= state->limit_ns;
}

static bool is_root(const struct job_state *state, const struct rank_state *rank)
{
    if (!is_suspect(state, rank))
        return false;
    if (rank->is_stopped || rank->is_in_kernel)
        return !has_left(rank);
    if (rank->is_awaited && (has_left(rank) || has_failed(rank)))
        return true;
    if (rank->progress || rank->rank->tail.wall_ns < MIN(state->limit_ns / 2, HANG_NS))
        return false;
    if (rank->is_awaited)
        return true;
    /* Its peers may not have come as far as to wait for it, because they wait for another. */
    return state->waiter && rank->still_ns >= state->limit_ns &&
           (has_own_cause(rank) || is_stuck_alone(state, rank));
}

/* The rest are for waits that are not marked, which look like sleep or work, and alike on all. */
static bool has_stall(const struct job_state *state, const struct rank_state *rank)
{
    return is_suspect(state, rank) && rank->doing >= SHARE_KERNELS && rank->doing != SHARE_PEERS;
}

static bool differs_from_all(const struct job_state *state, const struct rank_state *rank)
{
    return is_suspect(state, rank) && state->count > 2 && state->counts[rank->doing] == 1;
}

/* A wait in a group whose members are all known, and of which none in the data is late. */
static const struct edge *find_unanswered_wait(const struct job_state *state, bool only_known)
{
    const struct rank_state *longest = NULL;

    EACH_RANK(rank, state) {
        const struct edge *wait = rank->wait;

        if (!wait || is_held(wait) || wait->group->has_conflict)
            continue;
        if (only_known && !wait->group->declared && !is_setup(wait->group) &&
            !wait->operation->has_peer)
            continue;
        if (!longest || rank->waited_ns > longest->waited_ns)
            longest = rank;
    }
    return longest ? longest->wait : NULL;
}

/* Fills `roots` from the first rule that any rank meets. It stays empty if no rank is to blame. */
static void find_roots(const struct job_state *state, struct buffer *roots)
{
    static const rank_test guesses[] = {has_stall, differs_from_all, is_suspect,
                                        is_in_fused_kernel};

    if (select_ranks(state, is_root, roots) || state->conflicts.size)
        return;
    if (select_ranks(state, is_late_and_busy, roots) || select_ranks(state, is_late, roots))
        return;
    if (find_unanswered_wait(state, true))
        return;
    for (size_t i = 0; i < COUNT_OF(guesses); i++)
        if (select_ranks(state, guesses[i], roots))
            return;
}

/* Moves the ranks that pass from one list to another. */
static void move_ranks(const struct job_state *state, struct buffer *from, struct buffer *to,
                       rank_test test)
{
    struct rank_state **kept = from->data;
    size_t count = 0;

    BUFFER_EACH(struct rank_state *, rank, from) {
        if (test(state, *rank))
            verdict_append(state->verdict, to, rank, sizeof(void *));
        else
            kept[count++] = *rank;
    }
    from->size = count * sizeof(void *);
}

static bool died_before(const struct rank_steps *a, const struct rank_steps *b)
{
    if (!strcmp(a->trainer.host, b->trainer.host))
        return a->exit.end_ns < b->exit.end_ns;
    /* Two hosts' clocks may differ, but the ranks of both began the step together. */
    if (a->tail.number != b->tail.number)
        return a->tail.number < b->tail.number;
    return a->tail.wall_ns < b->tail.wall_ns;
}

static const struct rank_state *first_dead(const struct job_state *state)
{
    const struct rank_state *first = NULL;

    EACH_RANK(rank, state)
        if (rank_steps_has_died(rank->rank) && (!first || died_before(rank->rank, first->rank)))
            first = rank;
    return first;
}

/* Its end is what the others wait for, and not a hang that came before. */
static bool is_gone(const struct job_state *state, const struct rank_state *rank)
{
    const struct rank_state *first = state->first_dead;

    if (!rank->has_ended || rank->is_in_kernel || rank->came_late || outside_signal(rank->rank))
        return false;
    if (!first || first == rank || has_left(rank))
        return true;
    /* An endless loop does not end in an error, so this was a slow teardown. */
    if (rank->rank->exit.status && (rank->doing == SHARE_WORK || is_short_of_cpu(rank->doing)))
        return true;
    return MIN(rank->still_ns, first->waited_ns) < state->limit_ns + TEARDOWN_NS;
}

static bool is_getting_on(const struct job_state *state, const struct rank_state *rank)
{
    return rank->progress && state->first_dead && state->waiter && state->hang != HANGS;
}

static void report_roots(struct job_state *state, struct buffer *roots)
{
    struct buffer gone = {0}, busy = {0};
    const struct edge *wait = find_unanswered_wait(state, true);

    BUFFER_EACH(struct rank_state *, root, roots)
        (*root)->is_named = true;
    if (!wait)
        wait = find_unanswered_wait(state, false);
    if (!roots->size && !state->conflicts.size && wait)
        report_wait(state, wait);
    report_conflicts(state);
    move_ranks(state, roots, &gone, is_gone);
    move_ranks(state, roots, &busy, is_getting_on);
    report_deaths(state, &gone);
    report_timeout(state, &busy);
    /* After a death, others may be in a wait that is not marked, or only on their way. */
    if (state->hang == HANGS || !(gone.size || state->conflicts.size))
        report_stuck(state, roots);
    buffer_free(&gone);
    buffer_free(&busy);
}

/* Whether the job was ended as a whole, as by Ctrl-C or a time limit. */
static bool all_were_ended(const struct job_state *state)
{
    const struct rank_state *first = state->first_dead;
    const activity_t *its = &first->rank->exit;
    bool was_stuck = state->hang == HANGS && first->still_ns >= state->limit_ns;
    /* A launcher answers one rank's death with these, so they must have come at once. */
    bool is_launchers = its->signal == SIGTERM || its->signal == SIGKILL;

    EACH_RANK(rank, state) {
        const activity_t *exit = &rank->rank->exit;
        bool is_alike = exit->signal == its->signal && exit->status == its->status;
        bool is_at_once = strcmp(rank->rank->trainer.host, first->rank->trainer.host) != 0 ||
                          exit->end_ns <= its->end_ns + AT_ONCE_NS;

        if (!outside_signal(rank->rank) || (its->signal == SIGKILL && !is_alike) ||
            !(was_stuck || is_at_once || (is_alike && !is_launchers)))
            return false;
    }
    return true;
}

/* No wait for a peer ends in this way. */
static bool has_crashed(const struct job_state *state, const struct rank_state *rank)
{
    const activity_t *exit = &rank->rank->exit;

    if (exit->oom_killed)
        return true;
    return exit->signal && exit->signal != SIGABRT && !outside_signal(rank->rank);
}

static bool is_first_or_crashed(const struct job_state *state, const struct rank_state *rank)
{
    return rank == state->first_dead || has_crashed(state, rank) ||
           (has_failed(rank) && is_late(state, rank));
}

/* Whether the first death came of what the graph shows, and so is not itself the cause. */
static bool is_consequence(const struct job_state *state, const struct buffer *roots)
{
    const struct rank_state *dead = state->first_dead;
    bool waited_long = dead->wait && 2 * dead->waited_ns > HANG_NS;

    if (state->hang == HANGS && state->in_kernels)
        return true;
    if (outside_signal(dead->rank))
        return MAX(dead->still_ns, dead->waited_ns) >= state->limit_ns &&
               (dead->wait || state->hang == HANGS);
    if (dead->rank->exit.oom_killed)
        return false;
    if (takes_part_in_mismatch(dead) || dead->came_late)
        return true;
    if (!dead->wait || has_crashed(state, dead))
        return false;
    /* A rank that the launcher ended within moments was only on its way. */
    BUFFER_EACH(struct rank_state *const, root, roots)
        if (waited_long || !outside_signal((*root)->rank))
            return true;
    return waited_long &&
           (state->conflicts.size || state->hang == HANGS || dead->wait->group->kind == GROUP_INIT);
}

/* Without the probes no exit is seen, but a rank has ended right after an odd call. */
static bool ended_in_mismatch(const struct job_state *state)
{
    BUFFER_EACH(const struct conflict, conflict, &state->conflicts) {
        const struct side *side = conflict->sides;

        if (conflict->kind == CONFLICT_CALLS && conflict->departure && side->first->has_ended &&
            side->first->rank->lacks_scheduler &&
            side->operation->start_ns >= side->first->rank->began_ns)
            return true;
    }
    return false;
}

static bool is_first_dead(const struct job_state *state, const struct rank_state *rank)
{
    return rank == state->first_dead;
}

static bool is_stopped(const struct job_state *state, const struct rank_state *rank)
{
    return rank->is_stopped && !has_left(rank);
}

static void decide(struct job_state *state, struct buffer *roots)
{
    const struct rank_state *dead = state->first_dead;
    bool has_death = dead && !all_were_ended(state);

    /* Among ranks that may be of two jobs, only a death or a stop speaks for itself. */
    if (state->job->is_mixed) {
        if (has_death && select_ranks(state, is_first_dead, roots))
            report_deaths(state, roots);
        else if (state->hang == HANGS && select_ranks(state, is_stopped, roots))
            report_stuck(state, roots);
        return;
    }
    bool stands_still = state->hang != HANGS && stacks_find_roots(state, roots);
    struct buffer raising = {0};

    state->hang = stands_still ? HANGS : state->hang;
    if (exceptions_find_roots(state, &raising))
        report_deaths(state, &raising);
    else if (stands_still)
        report_stuck(state, roots);
    buffer_free(&raising);
    if (stands_still || state->first_raised)
        return;
    size_t findings_size = state->verdict->findings.size;
    find_roots(state, roots);
    if (has_death ? is_consequence(state, roots) : state->hang == HANGS || ended_in_mismatch(state))
        report_roots(state, roots);
    if (!dead || state->verdict->findings.size > findings_size)
        return;
    if (!has_death && state->count > 1)
        verdict_note(state->verdict, state->job, "all ranks were ended together, by signal %u",
                     outside_signal(dead->rank));
    else if (select_ranks(state, is_first_or_crashed, roots))
        report_deaths(state, roots);
}

/* Without the probes, a death shows as a step that was cut off while other ranks ran on. */
static void find_unseen_deaths(struct job_state *state)
{
    const struct rank_steps *latest = state->ranks->rank;

    EACH_RANK(rank, state)
        if (rank_steps_end_ns(rank->rank) > rank_steps_end_ns(latest))
            latest = rank->rank;
    EACH_RANK(rank, state)
        rank->has_ended |=
            rank->rank->lacks_scheduler &&
            !strcmp(rank->rank->trainer.host, latest->trainer.host) &&
            rank_steps_end_ns(rank->rank) < rank_steps_end_ns(latest) - SEEN_WITHIN_NS;
}

static void judge(struct job_state *state)
{
    struct buffer roots = {0};

    EACH_RANK(rank, state) {
        progress_measure(state, rank);
        state->counts[rank->doing]++;
        state->in_kernels += rank->is_in_kernel && !rank->rank->running_kernel.may_be_wait;
    }
    state->first_dead = first_dead(state);
    groups_find(state);
    if (state->verdict->is_out_of_memory)
        return;
    find_unseen_deaths(state);
    waits_find(state);
    if (!state->job->is_mixed)
        mismatches_find(state);
    graph_close(state);
    if (state->verdict->is_out_of_memory)
        return;
    EACH_RANK(rank, state) {
        progress_find(state, rank);
        if (rank->progress > (state->busy ? state->busy->progress : PROGRESS_NONE))
            state->busy = rank;
    }
    state->hang = progress_judge(state);
    decide(state, &roots);
    buffer_free(&roots);
}

static int64_t hang_limit_ns(const struct judged_job *job)
{
    int64_t least_ns = job->step_count > 1 ? HANG_NS : START_HANG_NS;

    /* The first step holds the start-up, and says nothing of those that follow. */
    if (!job->step_count || !job_row(job, 0, job->step_count - 1)->number)
        return least_ns;
    return MAX(least_ns,
               MIN(whole_ns(HANG_STEPS * job->normal_ns), MAX_TIME_NS / AWAITED_WORK_FACTOR));
}

void hang_find(struct verdict *verdict, struct judged_job *job)
{
    struct job_state state = {verdict, job,
                              .ranks = calloc(job->rank_count, sizeof(struct rank_state))};
    size_t findings_size = verdict->findings.size;

    verdict->is_out_of_memory |= !state.ranks;
    state.limit_ns = hang_limit_ns(job);
    state.pause_limit_ns = MAX(PAUSE_HANG_NS, AWAITED_WORK_FACTOR * state.limit_ns);
    arena_init(&state.arena, SIZE_MAX / 2);
    for (size_t r = 0; state.ranks && r < job->rank_count; r++) {
        struct rank_state *rank = &state.ranks[state.count];

        if (job->ranks[r]->lacks_final_state)
            continue;
        *rank = (struct rank_state){job->ranks[r], .node.rank = rank, .gave_up_ns = INT64_MAX};
        state.count++;
    }
    if (state.count)
        judge(&state);
    /* The script may ask for more ranks than its launcher has started. */
    TABLE_EACH(group, group, &state.groups)
        if (group->kind == GROUP_INIT && group->declared && !job->unread_count)
            job->world_size = MAX(job->world_size, group->declared->member_count);
    job->is_overdue = state.hang != NO_HANG && verdict->findings.size == findings_size;
    if (job->is_overdue && state.busy && !state.busy->has_ended)
        job->is_paused = state.busy->rank->tail.wall_ns < state.pause_limit_ns;
    if (job->is_overdue)
        explain_overdue(&state);
    BUFFER_EACH(struct conflict, conflict, &state.conflicts)
        conflict_free(conflict);
    buffer_free(&state.conflicts);
    table_clear(&state.groups);
    arena_release(&state.arena);
    free(state.ranks);
}
