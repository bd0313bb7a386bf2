/* Decides whether a rank in an overdue step is making progress or is stuck. */
#include "plugin/verdict/model/hang.h"

/* Faults, I/O or kernels must have gone on for half of the standstill, or for this long. */
#define SUSTAINED_NS (10 * SECOND_NS)
/* And until this long ago. A sleeping rank gets less, so that its hang is called as soon. */
#define RECENT_NS (4 * SECOND_NS)
#define RECENT_IN_SLEEP_NS (1250 * MS_NS)
/* A rank that naps between polls is asleep. One that sends a file is awake for a tenth or more. */
#define SLEEP_RATIO 9

/* How long the training thread has now been in one wait in that state. */
static int64_t current_wait_ns(const struct rank_steps *rank, uint32_t state)
{
    const struct contributor *thread = rank_steps_thread(rank, rank->tid);

    if (!thread || !thread->wait.unfinished || thread->wait.state != state)
        return 0;
    /* An earlier trace may have left it unfinished. */
    if (thread->wait.end_ns < rank_steps_end_ns(rank) - SEEN_WITHIN_NS)
        return 0;
    return thread->wait.end_ns - thread->wait.start_ns;
}

int64_t progress_stopped_ns(const struct rank_steps *rank)
{
    return current_wait_ns(rank, RANKSCOPE_STOPPED);
}

int64_t progress_long_wait_ns(const struct final_state *state, const struct rank_steps *rank)
{
    int64_t wait_ns = current_wait_ns(rank, RANKSCOPE_SLEEPING) +
                      current_wait_ns(rank, RANKSCOPE_BLOCKED) +
                      current_wait_ns(rank, RANKSCOPE_IO);

    return wait_ns >= state->limit_ns / 2 ? wait_ns : 0;
}

int64_t progress_recent_after_ns(const struct final_state *state, const struct rank_steps *rank)
{
    if (progress_long_wait_ns(state, rank))
        return rank_steps_thread(rank, rank->tid)->wait.start_ns;
    return rank_steps_end_ns(rank) - state->limit_ns;
}

static bool has_left_loader(const struct final_state *state, const struct rank_steps *rank)
{
    return rank->loaded_ns && rank->loaded_ns <= progress_recent_after_ns(state, rank);
}

enum share progress_doing(const struct final_state *state, const struct rank_steps *rank)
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
    if (most >= SHARE_FOREIGN_CPU && most <= SHARE_THROTTLED &&
        shares[SHARE_WORK] >= (double)state->limit_ns)
        return SHARE_WORK;
    return most;
}

static bool is_asleep(const struct final_state *state, const struct rank_steps *rank)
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

static bool keeps_working(const struct final_state *state, const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    int64_t recent_ns = stand->is_asleep ? RECENT_IN_SLEEP_NS : RECENT_NS;
    double progress_ns = (double)rank->tail.progress_ns - state->job->normal_ns;

    if (rank->counted_ns >= rank_steps_end_ns(rank) - recent_ns)
        return true;
    if (rank->progressed_ns < rank_steps_end_ns(rank) - recent_ns)
        return false;
    if (stand->is_asleep && !row_shows_effort(&rank->tail, (double)stand->still_ns))
        return false;
    return progress_ns >= (double)MIN(stand->still_ns / 2, SUSTAINED_NS);
}

static bool is_in_pause(const struct final_state *state, const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    const struct contribution *range = row_pause(rank, &rank->tail);

    if (stand->is_asleep || !range)
        return false;
    /* An evaluation loads many batches. One long wait for a batch excuses nothing after it. */
    if (!strcmp(range->contributor->domain, DOMAIN_LOADER) && range->count <= SEVERAL &&
        has_left_loader(state, rank))
        return false;
    return 2 * row_pause_ns(rank, &rank->tail) > (double)stand->still_ns;
}

static enum progress find_progress(const struct final_state *state, const struct stand *stand)
{
    const struct rank_steps *rank = stand->rank;
    bool has_left = stand->has_ended && !rank_steps_has_died(rank);

    if (stand->is_stopped || stand->is_in_kernel || has_left || !rank->began_ns)
        return PROGRESS_NONE;
    /* Its own step is not late, so it is not what another has long waited for. */
    if (rank->tail.wall_ns < state->limit_ns / 2)
        return PROGRESS_NONE;
    /* It has just come, and the collective has had no time to end. */
    if (stand->waits_in)
        return stand->still_ns < state->limit_ns / 2 ? PROGRESS_RANGES : PROGRESS_NONE;
    if (is_in_pause(state, stand))
        return PROGRESS_PAUSE;
    if (stand->still_ns < state->limit_ns)
        return PROGRESS_RANGES;
    return keeps_working(state, stand) ? PROGRESS_WORK : PROGRESS_NONE;
}

void progress_find(const struct final_state *state, struct stand *stand)
{
    stand->is_asleep = is_asleep(state, stand->rank);
    stand->progress = find_progress(state, stand);
}

bool progress_is_save(const struct stand *stand)
{
    const struct contribution *range = row_pause(stand->rank, &stand->rank->tail);

    return stand->progress == PROGRESS_PAUSE && range &&
           !strcmp(range->contributor->domain, DOMAIN_CHECKPOINT);
}

error_text text_of_progress(const struct stand *stand)
{
    const struct contribution *range = row_pause(stand->rank, &stand->rank->tail);
    error_text text;

    if (stand->progress == PROGRESS_WORK)
        error_format(&text, "working, with I/O, page faults, kernels or busy workers");
    else if (stand->progress != PROGRESS_PAUSE || !range)
        error_format(&text, "still beginning ranges or collectives");
    else if (!strcmp(range->contributor->domain, DOMAIN_CHECKPOINT))
        error_format(&text, "saving a checkpoint");
    else if (!strcmp(range->contributor->domain, DOMAIN_LOADER))
        error_format(&text, "going through a loader's batches");
    else
        error_format(&text, "busy in \"%s\"", range->contributor->name);
    return text;
}
