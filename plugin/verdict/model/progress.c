/* Finds what a rank does in its last step, and whether it is making progress or is stuck. */
#include "plugin/verdict/model/hang.h"

#include <signal.h>

/* How long the training thread has now been in one wait in that state. */
static int64_t current_wait_ns(const struct rank_steps *rank, uint32_t state)
{
    const struct contributor *thread = rank_steps_thread(rank, rank->tid);

    if (!thread || thread->wait.state != state)
        return 0;
    /* The signal that ends a rank also ends its wait. */
    if (!thread->wait.unfinished && !outside_signal(rank))
        return 0;
    /* An earlier trace may have left it unfinished. */
    if (thread->wait.end_ns <
        rank_steps_end_ns(rank) - (thread->wait.unfinished ? SEEN_WITHIN_NS : TEARDOWN_NS))
        return 0;
    return thread->wait.end_ns - thread->wait.start_ns;
}

uint32_t outside_signal(const struct rank_steps *rank)
{
    const activity_t *exit = &rank->exit;
    /* A shell or a handler turns the signal into this status. */
    uint32_t number = exit->signal ? exit->signal : exit->status - 128;

    if (exit->oom_killed)
        return 0;
    return number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGKILL ? number
                                                                                          : 0;
}

int64_t progress_long_wait_ns(const struct job_state *state, const struct rank_steps *rank)
{
    int64_t wait_ns = current_wait_ns(rank, RANKSCOPE_SLEEPING) +
                      current_wait_ns(rank, RANKSCOPE_BLOCKED) +
                      current_wait_ns(rank, RANKSCOPE_IO);

    return wait_ns >= state->limit_ns / 2 ? wait_ns : 0;
}

int64_t progress_recent_after_ns(const struct job_state *state, const struct rank_steps *rank)
{
    if (progress_long_wait_ns(state, rank))
        return rank_steps_thread(rank, rank->tid)->wait.start_ns;
    return rank_steps_end_ns(rank) - state->limit_ns;
}

static bool has_left_loader(const struct job_state *state, const struct rank_steps *rank)
{
    return rank->loaded_ns && rank->loaded_ns <= progress_recent_after_ns(state, rank);
}

/* The long wait that the rank is now in, or else what has taken most time since its last step. */
static enum share find_doing(const struct job_state *state, const struct rank_steps *rank)
{
    const float *shares = rank->tail.shares;
    int64_t wait_ns = progress_long_wait_ns(state, rank);
    enum share most = SHARE_UNSEEN;

    /* If its share does not hold the wait, that belongs to a stall or to the device's work. */
    if (wait_ns && shares[rank->wait_share] >= (double)wait_ns / 2)
        return rank->wait_share;
    for (int share = 0; share < SHARE_COUNT; share++)
        if (shares[share] > shares[most] && !(share == SHARE_DATA && has_left_loader(state, rank)))
            most = share;
    /* It has had enough CPU time for several steps, so a lack of it is not what holds it up. */
    if (is_short_of_cpu(most) && shares[SHARE_WORK] >= (double)state->limit_ns)
        return SHARE_WORK;
    return most;
}

void progress_measure(const struct job_state *state, struct rank_state *own)
{
    const struct rank_steps *rank = own->rank;
    const struct running_kernel *kernel = &rank->running_kernel;

    own->doing = find_doing(state, rank);
    own->has_ended = rank->exit.kind || (!rank->has_open_step && rank->began_ns);
    if (rank->tail.wall_ns)
        own->still_ns = MIN(rank_steps_end_ns(rank) - rank->began_ns, rank->tail.wall_ns);
    own->still_ns -= MIN(own->still_ns, rank->unwatched_ns);
    own->is_stopped = 2 * rank->tail.parts[PART_STOPPED] > own->still_ns ||
                      current_wait_ns(rank, RANKSCOPE_STOPPED) >= state->limit_ns;
    own->is_in_kernel = kernel->since_ns &&
                        kernel->until_ns - kernel->since_ns >= state->limit_ns &&
                        (own->doing <= SHARE_KERNELS || own->doing == SHARE_PEERS) &&
                        (!rank->exit.kind || rank_steps_has_died(rank));
}

void progress_note_late(struct rank_state *own, int64_t away_ns)
{
    const float *shares = own->rank->tail.shares;

    own->came_late = true;
    own->still_ns = MAX(own->still_ns, away_ns);
    if (own->doing != SHARE_WORK && !is_short_of_cpu(own->doing))
        return;
    /* Its teardown may since have taken more time than the wait that made it late. */
    for (int share = SHARE_SLEEP; share < SHARE_PEERS; share++)
        if (!is_short_of_cpu(share) && shares[share] > (double)away_ns / 2)
            own->doing = share;
}

static bool is_asleep(const struct job_state *state, const struct rank_steps *rank)
{
    const float *shares = rank->tail.shares;
    double asleep_ns =
        shares[SHARE_SLEEP] + shares[SHARE_LOCK] + shares[SHARE_IN_API] + shares[SHARE_DATA];
    double awake_ns = shares[SHARE_WORK] + shares[SHARE_UNSEEN] + shares[SHARE_KERNELS] +
                      shares[SHARE_IO] + shares[SHARE_MINOR_FAULTS] + shares[SHARE_MAJOR_FAULTS];

    if (current_wait_ns(rank, RANKSCOPE_SLEEPING) >= state->limit_ns)
        return true;
    return asleep_ns > state->job->normal_ns &&
           asleep_ns > SLEEP_RATIO * (awake_ns - state->job->normal_ns);
}

static bool keeps_working(const struct job_state *state, const struct rank_state *own)
{
    const struct rank_steps *rank = own->rank;
    int64_t recent_ns = own->is_asleep ? RECENT_IN_SLEEP_NS : RECENT_NS;
    double progress_ns = (double)rank->tail.progress_ns - state->job->normal_ns;

    if (rank->counted_ns >= rank_steps_end_ns(rank) - recent_ns)
        return true;
    if (rank->progressed_ns < rank_steps_end_ns(rank) - recent_ns)
        return false;
    if (own->is_asleep && !row_shows_effort(&rank->tail, (double)own->still_ns))
        return false;
    return progress_ns >= (double)MIN(own->still_ns / 2, SUSTAINED_NS);
}

static bool is_in_pause(const struct job_state *state, const struct rank_state *own)
{
    const struct rank_steps *rank = own->rank;
    const struct contribution *range = row_pause(rank, &rank->tail);

    if (own->is_asleep || !range)
        return false;
    /* An evaluation loads many batches. One long wait for a batch excuses nothing after it. */
    if (!strcmp(range->contributor->domain, DOMAIN_LOADER) && range->count <= SEVERAL &&
        has_left_loader(state, rank))
        return false;
    return 2 * row_pause_ns(rank, &rank->tail) > (double)own->still_ns;
}

static enum progress find_progress(const struct job_state *state, const struct rank_state *own)
{
    const struct rank_steps *rank = own->rank;

    if (own->is_stopped || own->is_in_kernel || has_left(own))
        return PROGRESS_NONE;
    /* It has marked nothing yet, as while it imports its modules. */
    if (!rank->began_ns)
        return own->is_awaited && keeps_working(state, own) ? PROGRESS_WORK : PROGRESS_NONE;
    /* Its own step is not late, so it is not what another has long waited for. */
    if (rank->tail.wall_ns < state->limit_ns / 2)
        return PROGRESS_NONE;
    /* It has just come, and the collective has had no time to end. */
    if (own->wait)
        return own->waited_ns < state->limit_ns / 2 ? PROGRESS_RANGES : PROGRESS_NONE;
    if (is_in_pause(state, own))
        return PROGRESS_PAUSE;
    if (own->still_ns < state->limit_ns)
        return PROGRESS_RANGES;
    return keeps_working(state, own) ? PROGRESS_WORK : PROGRESS_NONE;
}

void progress_find(const struct job_state *state, struct rank_state *own)
{
    own->is_asleep = is_asleep(state, own->rank);
    own->progress = find_progress(state, own);
}

bool progress_is_save(const struct rank_state *own)
{
    const struct contribution *range = row_pause(own->rank, &own->rank->tail);

    return own->progress == PROGRESS_PAUSE && range &&
           !strcmp(range->contributor->domain, DOMAIN_CHECKPOINT);
}
