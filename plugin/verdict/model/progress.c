/* Tells a rank that is getting on with something, in a step that is overdue, from one that is
 * stuck. */
#include "plugin/verdict/model/hang.h"

/* Faults, I/O or kernels must have gone on for half of the standstill, or for this long. */
#define SUSTAINED_NS (10 * SECOND_NS)
/* And until this long ago. A sleeping rank gets less, so that its hang is called as soon. */
#define RECENT_NS (4 * SECOND_NS)
#define RECENT_IN_SLEEP_NS (1250 * MS_NS)
/* A rank that naps between polls is asleep. One that sends a file is awake for a tenth or more. */
#define SLEEP_RATIO 9

/* How long the training thread has now been in one wait in that state. */
static int64_t current_wait_ns(const struct account *account, uint32_t state)
{
    const struct actor *thread = account_thread(account, account->tid);

    if (!thread || !thread->wait.unfinished || thread->wait.state != state)
        return 0;
    /* An earlier trace may have left it unfinished. */
    if (thread->wait.end_ns < account_end_ns(account) - SEEN_WITHIN_NS)
        return 0;
    return thread->wait.end_ns - thread->wait.start_ns;
}

int64_t progress_stopped_ns(const struct account *account)
{
    return current_wait_ns(account, RANKSCOPE_STOPPED);
}

static bool is_asleep(const struct ending *ending, const struct account *account)
{
    const float *shares = account->tail.shares;
    double asleep_ns =
        shares[SHARE_SLEEP] + shares[SHARE_LOCK] + shares[SHARE_IN_API] + shares[SHARE_DATA];
    double awake_ns = shares[SHARE_WORK] + shares[SHARE_UNSEEN] + shares[SHARE_KERNELS] +
                      shares[SHARE_IO] + shares[SHARE_MINOR_FAULTS] + shares[SHARE_MAJOR_FAULTS];

    if (current_wait_ns(account, RANKSCOPE_SLEEPING) >= ending->limit_ns)
        return true;
    return asleep_ns > ending->job->normal_ns &&
           asleep_ns > SLEEP_RATIO * (awake_ns - ending->job->normal_ns);
}

static bool keeps_working(const struct ending *ending, const struct stand *stand)
{
    const struct account *account = stand->account;
    int64_t recent_ns = stand->is_asleep ? RECENT_IN_SLEEP_NS : RECENT_NS;
    double progress_ns = (double)account->tail.progress_ns - ending->job->normal_ns;

    if (account->progressed_ns < account_end_ns(account) - recent_ns)
        return false;
    if (account->counted_ns >= account_end_ns(account) - recent_ns)
        return true;
    if (stand->is_asleep && !row_shows_effort(&account->tail, (double)stand->still_ns))
        return false;
    return progress_ns >= (double)MIN(stand->still_ns / 2, SUSTAINED_NS);
}

static enum progress find_progress(const struct ending *ending, const struct stand *stand)
{
    const struct account *account = stand->account;
    bool has_left = stand->has_ended && !account_has_died(account);

    if (stand->is_stopped || stand->is_in_kernel || has_left || !account->began_ns)
        return PROGRESS_NONE;
    /* Its own step is not late, so it is not what another has long waited for. */
    if (account->tail.wall_ns < ending->limit_ns / 2)
        return PROGRESS_NONE;
    /* It has just come, and the collective has had no time to end. */
    if (stand->waits_in)
        return stand->still_ns < ending->limit_ns / 2 ? PROGRESS_RANGES : PROGRESS_NONE;
    if (!stand->is_asleep && 2 * row_pause_ns(account, &account->tail) > (double)stand->still_ns)
        return PROGRESS_PAUSE;
    if (stand->still_ns < ending->limit_ns)
        return PROGRESS_RANGES;
    return keeps_working(ending, stand) ? PROGRESS_WORK : PROGRESS_NONE;
}

void progress_find(const struct ending *ending, struct stand *stand)
{
    stand->is_asleep = is_asleep(ending, stand->account);
    stand->progress = find_progress(ending, stand);
}

bool progress_is_save(const struct stand *stand)
{
    const struct lead *range = row_pause(stand->account, &stand->account->tail);

    return stand->progress == PROGRESS_PAUSE && range &&
           !strcmp(range->actor->domain, DOMAIN_CHECKPOINT);
}

error_text text_of_progress(const struct stand *stand)
{
    const struct lead *range = row_pause(stand->account, &stand->account->tail);
    error_text text;

    if (stand->progress == PROGRESS_WORK)
        error_format(&text, "working, with I/O, page faults, kernels or busy workers");
    else if (stand->progress != PROGRESS_PAUSE || !range)
        error_format(&text, "still beginning ranges or collectives");
    else if (!strcmp(range->actor->domain, DOMAIN_CHECKPOINT))
        error_format(&text, "saving a checkpoint");
    else if (!strcmp(range->actor->domain, DOMAIN_LOADER))
        error_format(&text, "going through a loader's batches");
    else
        error_format(&text, "busy in \"%s\"", range->actor->name);
    return text;
}
