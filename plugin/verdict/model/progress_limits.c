/* Decides whether a job has stood still for long enough to be overdue, or to be hung. */
#include "plugin/verdict/model/hang.h"

static bool has_stepped(const struct rank_steps *rank)
{
    return rank->tail.number || rank_steps_count(rank);
}

static bool is_stuck(const struct job_state *state, const struct rank_state *rank)
{
    const struct step_row *tail = &rank->rank->tail;
    double runnable_ns =
        tail->shares[SHARE_WORK] + tail->shares[SHARE_UNSEEN] + row_cpu_wait_ns(tail);
    int64_t sleep_limit_ns = state->limit_ns * LONE_SLEEP_FACTOR;
    int64_t work_limit_ns =
        MIN(whole_ns((double)state->limit_ns * LONE_WORK_FACTOR), state->pause_limit_ns);

    if (rank->is_in_kernel)
        return true;
    /* Without an agent nothing marks its progress, and after a good exit nothing is wrong. */
    if (!rank->rank->began_ns || (has_left(rank) && !rank->wait))
        return rank->is_stopped && !rank->has_ended && rank->still_ns >= HANG_NS;
    if (rank->is_stopped)
        return rank->still_ns >= MAX(HANG_NS, (int64_t)state->job->normal_ns);
    if (rank->wait)
        return rank->waited_ns >= state->limit_ns;
    if (!has_stepped(rank->rank) || rank->still_ns < sleep_limit_ns)
        return false;
    if (rank->is_asleep || 2 * runnable_ns <= (double)tail->wall_ns)
        return true;
    return rank->still_ns >= work_limit_ns;
}

static bool is_overdue(const struct job_state *state, const struct rank_state *rank)
{
    const struct rank_steps *steps = rank->rank;

    if (has_left(rank))
        return false;
    if (rank->wait && rank->waited_ns >= MAX(HANG_NS, state->limit_ns / 2))
        return true;
    return steps->began_ns && has_stepped(steps) && steps->tail.wall_ns >= state->limit_ns;
}

/* It shows no progress, but may be about to: it runs, or it is still starting. */
static bool may_yet_come(const struct job_state *state, const struct rank_state *rank)
{
    const struct step_row *tail = &rank->rank->tail;
    int64_t limit_ns = MIN(AWAITED_WORK_FACTOR * state->limit_ns, state->pause_limit_ns);

    if (rank->has_ended)
        return false;
    if (state->waiter->wait->group->kind == GROUP_INIT)
        return state->waiter->waited_ns < limit_ns;
    if (rank->is_asleep ||
        2 * (tail->shares[SHARE_WORK] + row_cpu_wait_ns(tail)) <= (double)tail->wall_ns)
        return false;
    return tail->wall_ns >= state->limit_ns / 2 && rank->still_ns < limit_ns;
}

/* Whether the ranks that stand still may only be waiting for one that is getting on. */
static bool may_be_pause(const struct job_state *state)
{
    bool any_busy = false, any_awaited = false;

    EACH_RANK(rank, state)
        any_awaited |= rank->is_awaited && !rank->wait;
    EACH_RANK(rank, state) {
        if (rank->is_in_kernel || (rank->is_stopped && !has_left(rank)))
            return false;
        if (rank->rank->tail.wall_ns >= state->pause_limit_ns && !has_left(rank))
            return false;
        /* A rank that nobody waits for neither excuses a wait nor makes it a hang. */
        if (any_awaited && !rank->is_behind && !rank->wait)
            continue;
        any_busy |= rank->progress != PROGRESS_NONE;
        /* With no wait marked, one that sleeps may be waiting in a way that is not. */
        if (rank->progress || rank->wait || !state->waiter)
            continue;
        if (!may_yet_come(state, rank))
            return false;
        any_busy = true;
    }
    return any_busy;
}

/* With nobody waiting, a pause that all take is given time even if they sleep in it. */
static bool all_are_in_rare_ranges(const struct job_state *state)
{
    EACH_RANK(rank, state) {
        const struct step_row *tail = &rank->rank->tail;

        if (rank->is_in_kernel)
            return false;
        if (has_left(rank))
            continue;
        if (rank->is_stopped || tail->wall_ns >= state->pause_limit_ns)
            return false;
        if (2 * row_pause_ns(rank->rank, tail) <= (double)rank->still_ns)
            return false;
    }
    return !state->waiter;
}

static bool all_write_checkpoints(const struct job_state *state)
{
    EACH_RANK(rank, state)
        if (!has_left(rank) && !(progress_is_save(rank) && rank->doing == SHARE_IO))
            return false;
    return all_are_in_rare_ranges(state);
}

enum hang progress_judge(const struct job_state *state)
{
    bool any_stuck = false, any_overdue = false;

    /* No other rank's progress can end these. */
    BUFFER_EACH(const struct conflict, conflict, &state->conflicts)
        if (conflict->is_open && conflict->waited_ns >= state->limit_ns)
            return HANGS;
    EACH_RANK(rank, state) {
        any_stuck |= is_stuck(state, rank);
        any_overdue |= is_overdue(state, rank);
    }
    if (all_write_checkpoints(state))
        return NO_HANG;
    if (any_stuck && !may_be_pause(state) && !all_are_in_rare_ranges(state))
        return HANGS;
    return any_stuck || any_overdue ? MAY_HANG : NO_HANG;
}
