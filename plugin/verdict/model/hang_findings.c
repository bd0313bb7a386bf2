/* Makes findings of the graph's roots: their causes, ranks and evidence, as data. */
#include "plugin/verdict/model/hang.h"

static uint64_t step_in_progress(const struct rank_steps *rank)
{
    size_t count = rank_steps_count(rank);

    return rank->tail.wall_ns || !count ? rank->tail.number
                                        : rank_steps_at(rank, count - 1)->number + 1;
}

static struct hang_finding begin(const struct job_state *state, enum hang_kind kind,
                                 enum outcome outcome, enum cause cause)
{
    struct hang_finding found = {
        .kind = kind,
        .finding = {.job = state->job, .outcome = outcome, .cause = cause},
    };

    EACH_RANK(rank, state)
        found.finding.cost_ns = MAX(found.finding.cost_ns, rank->rank->tail.wall_ns);
    return found;
}

/* A failure costs all that was done since the last checkpoint, as far back as the trace goes. */
static void add_lost_work(struct finding *finding, const struct rank_steps *dead)
{
    finding->cost_ns = MAX(finding->cost_ns, dead->last_ns - MAX(dead->saved_ns, dead->first_ns));
}

static void name_group(const struct job_state *state, const struct group *group,
                       struct finding *finding)
{
    finding->group_name = verdict_printf(state->verdict, "%s", group->name);
    EACH_MEMBER(member, group)
        list_rank(state, &finding->group_ranks, member->state);
    if (group->absent_count)
        group_list_absent(state, group, &finding->group_ranks);
    sort_ranks(&finding->group_ranks);
}

static void list_entrants(const struct job_state *state, struct hang_finding *found)
{
    const struct edge *wait = found->wait;
    const struct group *group = wait->group;

    if (wait->to->rank || is_message(wait->operation)) {
        list_rank(state, &found->entered, wait->from->rank);
        return;
    }
    EACH_MEMBER(member, group) {
        bool has_entered =
            group->is_unnumbered ? member->entered : member->entered > wait->operation->seq;

        list_rank(state, has_entered ? &found->entered : &found->late, member->state);
    }
    sort_ranks(&found->entered);
    sort_ranks(&found->late);
}

/* `timed` is the rank whose step and clock the finding has. */
static void finish(struct job_state *state, struct hang_finding *found,
                   const struct rank_state *timed)
{
    struct finding *finding = &found->finding;

    sort_ranks(&finding->ranks);
    finding->first_step = finding->last_step = step_in_progress(timed->rank);
    finding->end_ns = timed->rank->last_ns;
    finding->start_ns = finding->end_ns - MAX(timed->still_ns, timed->waited_ns);
    finding->hits_every_rank = state->count > 1 && found->kind != HANG_ABSENT &&
                               BUFFER_COUNT(&finding->ranks, uint32_t) == state->count;
    /* Any of them may only be waiting for another, in something that is not marked. */
    bool may_wait = found->kind == HANG_IN_KERNEL && finding->ranks.size > sizeof(uint32_t) &&
                    found->subject && found->subject->rank->running_kernel.may_be_wait;
    if (found->subject && !may_wait &&
        !(finding->hits_every_rank && (found->kind == HANG_STUCK || found->kind == HANG_IN_KERNEL)))
        finding->rank = found->subject->rank;
    if (found->subject && found->kind != HANG_CONFLICT)
        graph_find_waiters(state, found);
    if (!found->wait && state->waiter && found->kind != HANG_CONFLICT)
        found->wait = state->waiter->wait;
    if (found->wait)
        list_entrants(state, found);
    BUFFER_EACH(const uint32_t, number, &finding->ranks)
        if (find_rank(state, *number))
            find_rank(state, *number)->is_named = true;
    EACH_RANK(rank, state)
        if (rank_steps_has_died(rank->rank) && !rank->is_named)
            list_rank(state, &found->followers, rank);
    hang_find_place(found, timed);
    explain_hang(state, found);
    verdict_add(state->verdict, finding);
    buffer_free(&found->entered);
    buffer_free(&found->late);
    buffer_free(&found->absent);
    buffer_free(&found->followers);
}

/* Idle workers wait on a pipe, and busy ones for a CPU. Neither is stuck. */
static bool is_stuck_wait(const activity_t *wait)
{
    return wait->on_lock || wait->state == RANKSCOPE_BLOCKED || wait->state == RANKSCOPE_IO ||
           wait->state == RANKSCOPE_STOPPED;
}

static const struct contributor *find_stuck_worker(const struct job_state *state,
                                                   const struct rank_state *root)
{
    const struct rank_steps *rank = root->rank;
    int64_t wait_ns = progress_long_wait_ns(state, rank);
    int64_t stuck_ns = wait_ns ? wait_ns : root->still_ns;
    const struct contributor *found = NULL;
    int most = 0;

    TABLE_EACH(contributor, thread, &rank->threads) {
        const activity_t *wait = &thread->wait;
        bool is_waiting = wait->end_ns >= rank->began_ns + root->still_ns - stuck_ns / 2 &&
                          2 * (wait->end_ns - wait->start_ns) >= stuck_ns;
        /* A stop says more than another wait, and that more than a batch in hand. */
        int weight = thread->has_open_range;

        if (is_waiting && is_stuck_wait(wait))
            weight += wait->state == RANKSCOPE_STOPPED ? 4 : 2;
        if (thread->is_own && thread->tid == thread->pid && thread->pid != rank->trainer.pid &&
            weight > most) {
            most = weight;
            found = thread;
        }
    }
    return found;
}

static void blame_worker(const struct job_state *state, struct hang_finding *found)
{
    const struct contributor *worker = find_stuck_worker(state, found->subject);

    if (!worker)
        return;
    found->worker = worker;
    found->worker_cause = CAUSE_DATALOADER;
    finding_blame(&found->finding, worker);
    if (worker->wait.end_ns <= found->subject->rank->began_ns || !is_stuck_wait(&worker->wait))
        return;
    if (worker->wait.state == RANKSCOPE_STOPPED)
        found->worker_cause = CAUSE_STOPPED;
    else
        found->worker_cause = worker->wait.state == RANKSCOPE_IO ? CAUSE_IO_WAIT : CAUSE_BLOCKED;
    found->finding.cause = found->worker_cause;
}

/* What ended by then is not the cause. The process that killed a rank has also woken it. */
static int64_t recent_after_ns(const struct job_state *state, const struct rank_steps *rank)
{
    if (outside_signal(rank) && progress_long_wait_ns(state, rank))
        return rank_steps_thread(rank, rank->tid)->wait.end_ns;
    return progress_recent_after_ns(state, rank);
}

/* Sets the cause and the culprit, from what the subject has been doing. */
static void find_cause(const struct job_state *state, struct hang_finding *found)
{
    const struct rank_state *root = found->subject;
    const struct step_row *tail = &root->rank->tail;

    if (root->is_in_kernel && !root->is_stopped) {
        found->kind = HANG_IN_KERNEL;
        found->finding.cause = CAUSE_SLOW_DEVICE;
        return;
    }
    found->share = root->is_stopped ? SHARE_STOPPED : root->doing;
    found->share_ns = MAX(tail->shares[found->share], 1);
    /* It waits for no peer, so this is a sleep beside an operation that it has posted. */
    if (found->share == SHARE_PEERS)
        found->share = SHARE_SLEEP;

    const struct inquiry inquiry = {.rank = root->rank,
                                    .rows = &tail,
                                    .row_count = 1,
                                    .share = found->share,
                                    .excess_ns = found->share_ns,
                                    .after_ns = recent_after_ns(state, root->rank)};
    state->verdict->is_out_of_memory |= !source_find(&inquiry, &found->source);
    finding_take_source(&found->finding, &found->source);
    if (found->finding.cause == CAUSE_DATALOADER || found->finding.cause == CAUSE_BLOCKED)
        blame_worker(state, found);
}

static bool was_stuck_sooner(const struct rank_state *a, const struct rank_state *b)
{
    if (a->rank->tail.number != b->rank->tail.number)
        return a->rank->tail.number < b->rank->tail.number;
    return a->still_ns > b->still_ns;
}

/* It is still getting through ranges, and may yet arrive. */
static bool may_arrive(const struct job_state *state, const struct hang_finding *found)
{
    const struct rank_state *root = found->subject;
    int64_t cost_ns = found->finding.cost_ns;

    if (root->has_ended || root->is_stopped || root->is_in_kernel || state->first_dead ||
        !root->rank->began_ns)
        return false;
    return cost_ns < state->pause_limit_ns && root->still_ns < MIN(state->limit_ns, cost_ns) / 4;
}

void report_stuck(struct job_state *state, const struct buffer *roots)
{
    const struct hang_finding blank = begin(state, HANG_STUCK, OUTCOME_HUNG, CAUSE_UNKNOWN);
    struct hang_finding by_cause[CAUSE_COUNT] = {0};

    BUFFER_EACH(struct rank_state *const, root, roots) {
        struct hang_finding found = blank;

        found.subject = *root;
        find_cause(state, &found);

        struct hang_finding *kept = &by_cause[found.finding.cause];
        found.finding.ranks = kept->finding.ranks;
        if (!kept->subject || was_stuck_sooner(*root, kept->subject))
            *kept = found;
        list_rank(state, &kept->finding.ranks, *root);
    }
    for (struct hang_finding *found = by_cause; found < by_cause + CAUSE_COUNT; found++) {
        if (!found->subject)
            continue;
        if (may_arrive(state, found))
            found->finding.outcome = OUTCOME_SLOW;
        finish(state, found, found->subject);
    }
}

/* As when all meet the same error: none has a rank to wait for, and each exits by itself. */
static bool all_failed_alike(const struct job_state *state)
{
    uint32_t status = state->ranks->rank->exit.status;

    EACH_RANK(rank, state)
        if (rank->rank->exit.status != status)
            return false;
    return status && !state->waiter;
}

static void list_roots(const struct job_state *state, const struct buffer *roots,
                       struct hang_finding *found)
{
    BUFFER_EACH(struct rank_state *const, root, roots) {
        if (!found->subject || *root == state->first_dead ||
            (found->subject != state->first_dead && was_stuck_sooner(*root, found->subject)))
            found->subject = *root;
        list_rank(state, &found->finding.ranks, *root);
    }
}

void report_deaths(struct job_state *state, const struct buffer *roots)
{
    struct hang_finding found = begin(state, HANG_DIED, OUTCOME_FAILED, CAUSE_DIED);

    list_roots(state, roots, &found);
    if (!found.subject)
        return;
    if (state->first_raised)
        found.subject = state->first_raised;
    else if (all_failed_alike(state))
        EACH_RANK(rank, state)
            list_rank(state, &found.finding.ranks, rank);

    const struct rank_steps *dead = found.subject->rank;
    found.worker_died = !dead->exit.signal && dead->worker_exit.signal &&
                        dead->worker_exit.end_ns >= dead->tail.start_ns - WORKER_DEATH_NS;
    if (found.worker_died) {
        found.finding.culprit_pid = found.finding.culprit_tid = dead->worker_exit.pid;
        memcpy(found.finding.culprit_comm, dead->worker_comm, sizeof(dead->worker_comm));
    }
    add_lost_work(&found.finding, dead);
    finish(state, &found, found.subject);
}

void report_timeout(struct job_state *state, const struct buffer *roots)
{
    struct hang_finding found = begin(state, HANG_TIMED_OUT, OUTCOME_FAILED, CAUSE_DIED);

    list_roots(state, roots, &found);
    if (!found.subject)
        return;
    add_lost_work(&found.finding, state->first_dead->rank);
    finish(state, &found, found.subject);
}

static enum cause cause_of(const struct conflict *conflict)
{
    return conflict->kind == CONFLICT_CYCLE ? CAUSE_DEADLOCK : CAUSE_COLLECTIVE_MISMATCH;
}

static void report_conflicts_of(struct job_state *state, enum cause cause)
{
    struct hang_finding found = begin(state, HANG_CONFLICT, OUTCOME_HUNG, cause);

    BUFFER_EACH(const struct conflict, conflict, &state->conflicts) {
        if (cause_of(conflict) != cause)
            continue;
        if (!found.conflict || conflict->waited_ns > found.conflict->waited_ns)
            found.conflict = conflict;
        found.conflict_count++;
        verdict_append(state->verdict, &found.finding.ranks, conflict->ranks.data,
                       conflict->ranks.size);
    }
    const struct conflict *conflict = found.conflict;
    if (!conflict)
        return;
    /* The backend gave an error at once. */
    const struct rank_state *dead = state->first_dead ? state->first_dead : conflict->sides->first;
    if (dead->has_ended && cause != CAUSE_DEADLOCK && conflict->waited_ns < HANG_NS) {
        found.finding.outcome = OUTCOME_FAILED;
        add_lost_work(&found.finding, dead->rank);
    }
    found.subject = conflict->odd;
    if (conflict->group)
        name_group(state, conflict->group, &found.finding);
    finish(state, &found, conflict->odd ? conflict->odd : conflict->sides[0].first);
}

void report_conflicts(struct job_state *state)
{
    report_conflicts_of(state, CAUSE_COLLECTIVE_MISMATCH);
    report_conflicts_of(state, CAUSE_DEADLOCK);
}

static void list_absent(const struct job_state *state, const struct edge *wait,
                        struct buffer *absent)
{
    const struct group *group = wait->group;

    if (!wait->operation->has_peer) {
        /* Without a list of members, any rank that is missing may be one. */
        if (group->absent_count || !group->declared)
            group_list_absent(state, group, absent);
    } else if (!find_rank(state, wait->operation->peer)) {
        verdict_append(state->verdict, absent, &wait->operation->peer, sizeof(uint32_t));
    }
}

void report_wait(struct job_state *state, const struct edge *wait)
{
    struct hang_finding found = begin(state, HANG_TRANSFER, OUTCOME_HUNG, CAUSE_SLOW_COMMUNICATION);
    bool has_any_ended = false;

    EACH_RANK(rank, state)
        has_any_ended |= rank->has_ended;
    found.wait = wait;
    list_absent(state, wait, &found.absent);
    if (found.absent.size) {
        found.kind = HANG_ABSENT;
        found.finding.cause = CAUSE_UNKNOWN;
        found.finding.may_be_remote_pause =
            found.finding.cost_ns < state->pause_limit_ns && !has_any_ended;
    }
    if (found.absent.size && wait->group->kind == GROUP_INIT) {
        found.finding.cause = CAUSE_BLOCKED;
        verdict_append(state->verdict, &found.finding.ranks, found.absent.data, found.absent.size);
    }
    if (wait->group->declared || is_setup(wait->group))
        name_group(state, wait->group, &found.finding);
    finish(state, &found, wait->from->rank);
}
