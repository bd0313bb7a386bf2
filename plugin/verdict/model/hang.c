/*
 * Finds hangs and deaths. A rank that has entered a collective which another has not is waiting,
 * so its time-out or kill is only a consequence. The other rank failed first.
 */
#include "plugin/verdict/model/hang.h"

#include <signal.h>

/* Start-up has long waits, and no steps to compare them with. */
#define START_HANG_NS (10 * SECOND_NS)
/* With nobody waiting for it, a rank may be saving, evaluating or shutting down. */
#define LONE_SLEEP_FACTOR 2
#define LONE_WORK_FACTOR 30
/* A rank that others wait for, and that runs with no sign of progress, may be about to show one. */
#define AWAITED_WORK_FACTOR 4
/* A rank that has raised an error may take so long to exit. */
#define TEARDOWN_NS (2 * SECOND_NS)
#define AT_ONCE_NS (50 * MS_NS)

struct front {
    struct entry entry; /* by communicator */
    uint64_t least_seq, most_seq;
    uint64_t least_failed_seq; /* of the ranks that failed by themselves */
};

/* Such a signal comes from a person, a launcher or a scheduler, not from the rank's own fault. */
static bool was_ended_from_outside(const struct rank_steps *rank)
{
    const activity_t *exit = &rank->exit;
    /* A shell or a handler turns the signal into this status. */
    uint32_t number = exit->signal ? exit->signal : exit->status - 128;

    return !exit->oom_killed &&
           (number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGKILL);
}

static bool has_left(const struct stand *stand)
{
    return stand->has_ended && !rank_steps_has_died(stand->rank);
}

/* Its latest collectives may be among the records that it lost. */
static bool has_lost_count(const struct rank_steps *rank)
{
    size_t count = rank_steps_count(rank);

    return rank->tail.is_unsound || (count && rank_steps_at(rank, count - 1)->is_unsound);
}

/*
 * No peer's end can have caused it: it had no collective going, or it raised an error with only
 * `own` posted, and so before the wait that the ranks ahead of it failed in. A watchdog aborts a
 * rank for any collective that it has posted.
 */
static bool failed_by_itself(const struct rank_steps *rank, const struct communicator *own,
                             size_t open_count)
{
    bool only_posted_own = open_count == 1 && own->current.is_open && own->current.is_async;

    if (!rank_steps_has_died(rank) || was_ended_from_outside(rank) || has_lost_count(rank))
        return false;
    return !open_count || (only_posted_own && !rank->exit.signal);
}

static bool find_fronts(struct table *fronts, const struct final_state *state)
{
    for (size_t r = 0; r < state->count; r++) {
        const struct rank_steps *rank = state->stands[r].rank;
        size_t open_count = 0;

        TABLE_EACH(communicator, group, &rank->communicators)
            open_count += group->current.is_open;
        TABLE_EACH(communicator, group, &rank->communicators) {
            const char *name = table_key(group);
            struct front *front = table_find(fronts, name, strlen(name));

            if (!front && (front = table_add(fronts, name, strlen(name), sizeof(*front))))
                front->least_seq = front->least_failed_seq = UINT64_MAX;
            if (!front)
                return false;
            if (!has_lost_count(rank))
                front->least_seq = MIN(front->least_seq, communicator_place(group));
            if (failed_by_itself(rank, group, open_count))
                front->least_failed_seq = MIN(front->least_failed_seq, communicator_place(group));
            front->most_seq = MAX(front->most_seq, communicator_place(group));
        }
    }
    return true;
}

static void take_stand(const struct final_state *state, const struct table *fronts,
                       struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    const struct running_kernel *kernel = &rank->running_kernel;

    stand->doing = progress_doing(state, rank);
    TABLE_EACH(communicator, group, &rank->communicators) {
        const struct front *front = table_find(fronts, table_key(group), strlen(table_key(group)));
        uint64_t place = communicator_place(group);
        /* On a device, a collective returns at once, and after a time-out it has ended too. */
        bool is_ahead = group == rank->last_communicator && place > front->least_seq;
        bool timed_out = rank_steps_has_died(rank) && group->current.start_ns == rank->began_ns &&
                         group->current.end_ns - group->current.start_ns >= state->limit_ns;
        /* A collective whose peer has gone fails at once, so the wait for it is short. */
        bool lost_a_peer = rank_steps_has_died(rank) && place > front->least_failed_seq;

        stand->is_behind |= place < front->most_seq && !has_lost_count(rank);
        /* It has posted a receive, say, and gone on to something else. */
        if (group->current.is_open && group->current.is_async && stand->doing != SHARE_PEERS &&
            !lost_a_peer)
            continue;
        if ((group->current.is_open || is_ahead || timed_out) &&
            (!stand->waits_in || group->current.start_ns > stand->waits_in->current.start_ns))
            stand->waits_in = group;
    }
    stand->has_ended = rank->exit.kind || (!rank->has_open_step && rank->began_ns);
    stand->still_ns =
        rank->tail.wall_ns ? MIN(rank_steps_end_ns(rank) - rank->began_ns, rank->tail.wall_ns) : 0;
    stand->still_ns -= MIN(stand->still_ns, rank->unwatched_ns);
    stand->is_stopped = 2 * rank->tail.parts[PART_STOPPED] > stand->still_ns ||
                        progress_stopped_ns(rank) >= state->limit_ns;
    stand->is_in_kernel = kernel->since_ns &&
                          kernel->until_ns - kernel->since_ns >= state->limit_ns &&
                          (stand->doing <= SHARE_KERNELS || stand->doing == SHARE_PEERS) &&
                          (!rank->exit.kind || rank_steps_has_died(rank));
}

/* Without the probes, a death shows as a step that was cut off while other ranks ran on. */
static void find_unseen_deaths(struct final_state *state)
{
    const struct rank_steps *latest = state->count ? state->stands[0].rank : NULL;

    for (size_t r = 1; r < state->count; r++)
        if (rank_steps_end_ns(state->stands[r].rank) > rank_steps_end_ns(latest))
            latest = state->stands[r].rank;
    for (size_t r = 0; r < state->count; r++) {
        const struct rank_steps *rank = state->stands[r].rank;

        state->stands[r].has_ended |=
            rank->lacks_scheduler && !strcmp(rank->trainer.host, latest->trainer.host) &&
            rank_steps_end_ns(rank) < rank_steps_end_ns(latest) - SEEN_WITHIN_NS;
    }
}

static bool has_stepped(const struct rank_steps *rank)
{
    return rank->tail.number || rank_steps_count(rank);
}

static bool is_stuck(const struct final_state *state, const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    const struct step_row *tail = &rank->tail;
    double runnable_ns =
        tail->shares[SHARE_WORK] + tail->shares[SHARE_UNSEEN] + row_cpu_wait_ns(tail);
    int64_t sleep_limit_ns = state->limit_ns * LONE_SLEEP_FACTOR;
    int64_t work_limit_ns =
        MIN(whole_ns((double)state->limit_ns * LONE_WORK_FACTOR), state->pause_limit_ns);

    if (stand->is_in_kernel)
        return true;
    /* Without an agent nothing marks its progress, and after a good exit nothing is wrong. */
    if (!rank->began_ns || has_left(stand))
        return stand->is_stopped && !stand->has_ended && stand->still_ns >= HANG_NS;
    if (stand->is_stopped)
        return stand->still_ns >= MAX(HANG_NS, (int64_t)state->job->normal_ns);
    if (stand->waits_in)
        return stand->still_ns >= state->limit_ns;
    if (!has_stepped(rank) || stand->still_ns < sleep_limit_ns)
        return false;
    if (stand->is_asleep || 2 * runnable_ns <= (double)tail->wall_ns)
        return true;
    return stand->still_ns >= work_limit_ns;
}

static bool is_overdue(const struct final_state *state, const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;

    if (has_left(stand))
        return false;
    if (stand->waits_in && stand->still_ns >= MAX(HANG_NS, state->limit_ns / 2))
        return true;
    return rank->began_ns && has_stepped(rank) && rank->tail.wall_ns >= state->limit_ns;
}

static bool has_just_begun_to_spin(const struct final_state *state, const struct stand *stand)
{
    const struct step_row *tail = &stand->rank->tail;

    if (stand->is_asleep || stand->has_ended)
        return false;
    if (2 * (tail->shares[SHARE_WORK] + row_cpu_wait_ns(tail)) <= (double)tail->wall_ns)
        return false;
    return tail->wall_ns >= state->limit_ns / 2 &&
           stand->still_ns < MIN(AWAITED_WORK_FACTOR * state->limit_ns, state->pause_limit_ns);
}

/* Whether the ranks that stand still may only be waiting for one that is getting on. */
static bool may_be_pause(const struct final_state *state)
{
    bool any_busy = false;

    for (const struct stand *stand = state->stands; stand < state->stands + state->count; stand++) {
        const struct rank_steps *rank = stand->rank;

        if (stand->is_in_kernel || (stand->is_stopped && !has_left(stand)))
            return false;
        if (rank->tail.wall_ns >= state->pause_limit_ns && !has_left(stand))
            return false;
        any_busy |= stand->progress != PROGRESS_NONE;
        /* With no wait marked, one that sleeps may be waiting in a way that is not. */
        if (stand->progress || stand->waits_in || !state->waiter)
            continue;
        if (!has_just_begun_to_spin(state, stand))
            return false;
        any_busy = true;
    }
    return any_busy;
}

/* With nobody waiting, a pause that all take is given time even if they sleep in it. */
static bool all_are_in_rare_ranges(const struct final_state *state)
{
    for (const struct stand *stand = state->stands; stand < state->stands + state->count; stand++) {
        const struct rank_steps *rank = stand->rank;

        if (stand->is_in_kernel)
            return false;
        if (has_left(stand))
            continue;
        if (stand->is_stopped || rank->tail.wall_ns >= state->pause_limit_ns)
            return false;
        if (2 * row_pause_ns(rank, &rank->tail) <= (double)stand->still_ns)
            return false;
    }
    return !state->waiter;
}

static bool all_write_checkpoints(const struct final_state *state)
{
    for (const struct stand *stand = state->stands; stand < state->stands + state->count; stand++)
        if (!has_left(stand) && !(progress_is_save(stand) && stand->doing == SHARE_IO))
            return false;
    return all_are_in_rare_ranges(state);
}

static enum hang find_hang(const struct final_state *state)
{
    bool any_stuck = false, any_overdue = false;

    for (size_t r = 0; r < state->count; r++) {
        any_stuck |= is_stuck(state, &state->stands[r]);
        any_overdue |= is_overdue(state, &state->stands[r]);
    }
    if (all_write_checkpoints(state))
        return NO_HANG;
    if (any_stuck && !may_be_pause(state) && !all_are_in_rare_ranges(state))
        return HANGS;
    return any_stuck || any_overdue ? MAY_HANG : NO_HANG;
}

/* The higher, the surer it is that this rank is what the others wait for. */
static int guilt_of(const struct final_state *state, const struct stand *stand)
{
    if (stand->is_stopped)
        return 8;
    /* A kernel with a transfer fused into it waits for peers, and then most ranks are in one. */
    if (stand->is_in_kernel)
        return 2 * state->in_kernels > state->count ? 1 : 7;
    if (stand->waits_in)
        return stand->is_behind;
    if (has_left(stand) && !state->waiter)
        return 0;
    if (stand->is_behind)
        return stand->progress >= PROGRESS_WORK ? 5 : 6;
    /* A wait that is not marked looks like sleep or work, and alike on the ranks that wait. */
    if (stand->doing >= SHARE_KERNELS && stand->doing != SHARE_PEERS)
        return 4;
    return state->count > 2 && state->counts[stand->doing] == 1 ? 3 : 2;
}

static struct stand *most_guilty(struct final_state *state)
{
    struct stand *found = NULL;
    int most = 0;

    for (size_t r = 0; r < state->count; r++)
        most = MAX(most, guilt_of(state, &state->stands[r]));
    for (struct stand *stand = state->stands; stand < state->stands + state->count; stand++) {
        stand->is_guilty = most && guilt_of(state, stand) == most;
        /* Of several, the one that has been stuck for longest. */
        if (stand->is_guilty &&
            (!found || (stand->rank->tail.number != found->rank->tail.number
                            ? stand->rank->tail.number < found->rank->tail.number
                            : stand->still_ns > found->still_ns)))
            found = stand;
    }
    return found;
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

static struct stand *first_dead(const struct final_state *state)
{
    struct stand *first = NULL;

    for (struct stand *stand = state->stands; stand < state->stands + state->count; stand++) {
        if (!rank_steps_has_died(stand->rank))
            continue;
        if (!first || died_before(stand->rank, first->rank))
            first = stand;
    }
    return first;
}

/* Whether the job was ended as a whole, as by Ctrl-C or a time limit. */
static bool all_were_ended(const struct final_state *state, const struct stand *first)
{
    const activity_t *its = &first->rank->exit;
    bool was_stuck = state->hang == HANGS && first->still_ns >= state->limit_ns;
    /* A launcher answers one rank's death with these, so they must have come at once. */
    bool is_launchers = its->signal == SIGTERM || its->signal == SIGKILL;

    for (size_t r = 0; r < state->count; r++) {
        const struct rank_steps *rank = state->stands[r].rank;
        bool is_alike = rank->exit.signal == its->signal && rank->exit.status == its->status;
        bool is_at_once = strcmp(rank->trainer.host, first->rank->trainer.host) != 0 ||
                          rank->exit.end_ns <= its->end_ns + AT_ONCE_NS;

        if (!was_ended_from_outside(rank) || (its->signal == SIGKILL && !is_alike) ||
            !(was_stuck || is_at_once || (is_alike && !is_launchers)))
            return false;
    }
    return true;
}

/* An error or an abort in a collective is how a time-out, or the loss of a peer, shows. */
static bool fell_while_waiting(const struct final_state *state, const struct stand *dead)
{
    const activity_t *exit = &dead->rank->exit;

    return dead->waits_in && !exit->oom_killed &&
           (!exit->signal || exit->signal == SIGABRT ||
            (was_ended_from_outside(dead->rank) && dead->still_ns >= state->limit_ns));
}

/* The rank that `dead` waited for hung, unless it was already on its way out. */
static bool hung_before(const struct final_state *state, const struct stand *guilty,
                        const struct stand *dead)
{
    if (!guilty->has_ended || guilty->is_in_kernel)
        return true;
    if (was_ended_from_outside(guilty->rank))
        return 2 * dead->still_ns > HANG_NS;
    return MIN(guilty->still_ns, dead->still_ns) >= state->limit_ns + TEARDOWN_NS;
}

static void decide_after_timeout(const struct final_state *state, const struct stand *busy,
                                 const struct stand *dead)
{
    if (rank_steps_has_died(busy->rank) && !was_ended_from_outside(busy->rank))
        explain_death(state, busy);
    else
        explain_timeout(state, busy, dead);
}

static void decide_after_death(const struct final_state *state, const struct stand *guilty,
                               const struct stand *dead)
{
    const activity_t *exit = &dead->rank->exit;
    bool hung = state->hang == HANGS, ended_whole = all_were_ended(state, dead);
    bool was_waiting = fell_while_waiting(state, dead);
    bool was_put_down = ended_whole || (dead->is_guilty && was_ended_from_outside(dead->rank) &&
                                        dead->still_ns >= state->limit_ns);
    bool was_busy = guilty && guilty != dead && guilty->progress && !hung;

    if (was_waiting && was_busy && !ended_whole && hung_before(state, guilty, dead))
        decide_after_timeout(state, guilty, dead);
    else if ((hung && (was_put_down || (guilty && guilty->is_in_kernel))) ||
             (was_waiting && !ended_whole &&
              (guilty ? guilty != dead && hung_before(state, guilty, dead) : hung)))
        explain_hang(state, guilty);
    else if (ended_whole && state->count > 1)
        verdict_note(state->verdict, state->job, "all ranks were ended together, by signal %u",
                     exit->signal ? exit->signal : exit->status - 128);
    else
        explain_death(state, was_waiting && guilty && !was_ended_from_outside(guilty->rank) ? guilty
                                                                                            : dead);
}

/* Among ranks that may be of two jobs, only a death or a stop speaks for itself. */
static void decide_in_mixed_job(const struct final_state *state, const struct stand *guilty,
                                const struct stand *dead)
{
    if (dead && !all_were_ended(state, dead))
        explain_death(state, dead);
    else if (state->hang == HANGS && guilty && guilty->is_stopped)
        explain_hang(state, guilty);
}

static void decide(struct final_state *state)
{
    const struct stand *guilty = most_guilty(state), *dead = first_dead(state);

    if (state->job->is_mixed)
        decide_in_mixed_job(state, guilty, dead);
    else if (dead)
        decide_after_death(state, guilty, dead);
    else if (state->hang == HANGS)
        (guilty && guilty->has_ended && !guilty->is_in_kernel ? explain_death
                                                              : explain_hang)(state, guilty);
}

void hang_find(struct verdict *verdict, struct judged_job *job)
{
    struct final_state state = {verdict, job,
                                .stands = calloc(job->rank_count, sizeof(struct stand))};
    size_t findings_size = verdict->findings.size;
    struct table fronts = {0};

    state.limit_ns =
        MAX(job->step_count > 1 ? HANG_NS : START_HANG_NS,
            job->step_count && job_row(job, 0, job->step_count - 1)->number
                ? MIN(whole_ns(HANG_STEPS * job->normal_ns), MAX_TIME_NS / AWAITED_WORK_FACTOR)
                : 0);
    state.pause_limit_ns = MAX(PAUSE_HANG_NS, AWAITED_WORK_FACTOR * state.limit_ns);
    for (size_t r = 0; state.stands && r < job->rank_count; r++)
        if (!job->ranks[r]->lacks_final_state)
            state.stands[state.count++].rank = job->ranks[r];
    if (state.stands && find_fronts(&fronts, &state)) {
        for (size_t r = 0; r < state.count; r++) {
            struct stand *stand = &state.stands[r];

            take_stand(&state, &fronts, stand);
            state.counts[stand->doing]++;
            state.in_kernels += stand->is_in_kernel;
            if (stand->waits_in && !has_left(stand) &&
                (!state.waiter || stand->still_ns > state.waiter->still_ns))
                state.waiter = stand;
        }
        find_unseen_deaths(&state);
        for (struct stand *stand = state.stands; stand < state.stands + state.count; stand++) {
            progress_find(&state, stand);
            if (stand->progress > (state.busy ? state.busy->progress : PROGRESS_NONE))
                state.busy = stand;
        }
        state.hang = find_hang(&state);
        decide(&state);
    } else {
        verdict->is_out_of_memory = true;
    }
    job->is_overdue = state.hang != NO_HANG && verdict->findings.size == findings_size;
    if (job->is_overdue && state.busy && !state.busy->has_ended)
        job->is_paused = state.busy->rank->tail.wall_ns < state.pause_limit_ns;
    if (job->is_overdue)
        explain_overdue(&state);
    table_clear(&fronts);
    free(state.stands);
}
