/*
 * Hangs and deaths. A rank that has entered a collective which another has not is waiting, and
 * whatever then becomes of it, a time-out or a kill, is a consequence. The other failed first.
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
static bool was_ended_from_outside(const struct account *account)
{
    const activity_t *exit = &account->exit;
    /* A shell or a handler turns the signal into this status. */
    uint32_t number = exit->signal ? exit->signal : exit->status - 128;

    return !exit->oom_killed &&
           (number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGKILL);
}

static bool has_left(const struct stand *stand)
{
    return stand->has_ended && !account_has_died(stand->account);
}

/* Its latest collectives may be among the records that it lost. */
static bool has_lost_count(const struct account *account)
{
    size_t count = account_step_count(account);

    return account->tail.is_unsound || (count && account_step(account, count - 1)->is_unsound);
}

/*
 * No peer's end can have caused it: it had no collective going, or it raised an error with only
 * `own` posted, and so before the wait that the ranks ahead of it failed in. A watchdog aborts a
 * rank for any collective that it has posted.
 */
static bool failed_by_itself(const struct account *account, const struct channel *own,
                             size_t open_count)
{
    bool only_posted_own = open_count == 1 && own->is_open && own->is_async;

    if (!account_has_died(account) || was_ended_from_outside(account) || has_lost_count(account))
        return false;
    return !open_count || (only_posted_own && !account->exit.signal);
}

static bool find_fronts(struct table *fronts, const struct ending *ending)
{
    for (size_t r = 0; r < ending->count; r++) {
        const struct account *account = ending->stands[r].account;
        size_t open_count = 0;

        TABLE_EACH(channel, channel, &account->channels)
            open_count += channel->is_open;
        TABLE_EACH(channel, channel, &account->channels) {
            const char *name = table_key(channel);
            struct front *front = table_find(fronts, name, strlen(name));

            if (!front && (front = table_add(fronts, name, strlen(name), sizeof(*front))))
                front->least_seq = front->least_failed_seq = UINT64_MAX;
            if (!front)
                return false;
            if (!has_lost_count(account))
                front->least_seq = MIN(front->least_seq, channel_place(channel));
            if (failed_by_itself(account, channel, open_count))
                front->least_failed_seq = MIN(front->least_failed_seq, channel_place(channel));
            front->most_seq = MAX(front->most_seq, channel_place(channel));
        }
    }
    return true;
}

static void take_stand(const struct ending *ending, const struct table *fronts, struct stand *stand)
{
    const struct account *account = stand->account;
    const struct running_kernel *kernel = &account->running_kernel;

    stand->doing = SHARE_UNSEEN;
    for (int share = 0; share < SHARE_COUNT; share++)
        if (account->tail.shares[share] > account->tail.shares[stand->doing])
            stand->doing = share;
    TABLE_EACH(channel, channel, &account->channels) {
        const struct front *front =
            table_find(fronts, table_key(channel), strlen(table_key(channel)));
        /* On a device, a collective returns at once, and after a time-out it has ended too. */
        bool is_ahead =
            channel == account->last_channel && channel_place(channel) > front->least_seq;
        bool timed_out = account_has_died(account) && channel->since_ns == account->began_ns &&
                         channel->until_ns - channel->since_ns >= ending->limit_ns;
        /* A collective whose peer has gone fails at once, so the wait for it is short. */
        bool lost_a_peer =
            account_has_died(account) && channel_place(channel) > front->least_failed_seq;

        stand->is_behind |= channel_place(channel) < front->most_seq && !has_lost_count(account);
        /* It has posted a receive, say, and gone on to something else. */
        if (channel->is_open && channel->is_async && stand->doing != SHARE_PEERS && !lost_a_peer)
            continue;
        if ((channel->is_open || is_ahead || timed_out) &&
            (!stand->waits_in || channel->since_ns > stand->waits_in->since_ns))
            stand->waits_in = channel;
    }
    stand->has_ended = account->exit.kind || (!account->has_open_step && account->began_ns);
    stand->still_ns = account->tail.wall_ns
                          ? MIN(account_end_ns(account) - account->began_ns, account->tail.wall_ns)
                          : 0;
    stand->still_ns -= MIN(stand->still_ns, account->unwatched_ns);
    stand->is_stopped = 2 * account->tail.parts[PART_STOPPED] > stand->still_ns ||
                        progress_stopped_ns(account) >= ending->limit_ns;
    stand->is_in_kernel = kernel->since_ns &&
                          kernel->until_ns - kernel->since_ns >= ending->limit_ns &&
                          (stand->doing <= SHARE_KERNELS || stand->doing == SHARE_PEERS) &&
                          (!account->exit.kind || account_has_died(account));
}

/* Without the probes, a death shows as a step that was cut off while other ranks ran on. */
static void find_unseen_deaths(struct ending *ending)
{
    const struct account *latest = ending->count ? ending->stands[0].account : NULL;

    for (size_t r = 1; r < ending->count; r++)
        if (account_end_ns(ending->stands[r].account) > account_end_ns(latest))
            latest = ending->stands[r].account;
    for (size_t r = 0; r < ending->count; r++) {
        const struct account *account = ending->stands[r].account;

        ending->stands[r].has_ended |=
            account->lacks_scheduler && !strcmp(account->trainer.host, latest->trainer.host) &&
            account_end_ns(account) < account_end_ns(latest) - SEEN_WITHIN_NS;
    }
}

static bool has_stepped(const struct account *account)
{
    return account->tail.number || account_step_count(account);
}

static bool is_stuck(const struct ending *ending, const struct stand *stand)
{
    const struct account *account = stand->account;
    const struct step_row *tail = &account->tail;
    double runnable_ns =
        tail->shares[SHARE_WORK] + tail->shares[SHARE_UNSEEN] + row_cpu_wait_ns(tail);
    int64_t sleep_limit_ns = ending->limit_ns * LONE_SLEEP_FACTOR;
    int64_t work_limit_ns =
        MIN(whole_ns((double)ending->limit_ns * LONE_WORK_FACTOR), ending->pause_limit_ns);

    if (stand->is_in_kernel)
        return true;
    /* Without an agent nothing marks its progress, and after a good exit nothing is wrong. */
    if (!account->began_ns || has_left(stand))
        return stand->is_stopped && !stand->has_ended && stand->still_ns >= HANG_NS;
    if (stand->is_stopped)
        return stand->still_ns >= MAX(HANG_NS, (int64_t)ending->job->normal_ns);
    if (stand->waits_in)
        return stand->still_ns >= ending->limit_ns;
    if (!has_stepped(account) || stand->still_ns < sleep_limit_ns)
        return false;
    if (stand->is_asleep || 2 * runnable_ns <= (double)tail->wall_ns)
        return true;
    return stand->still_ns >= work_limit_ns;
}

static bool is_overdue(const struct ending *ending, const struct stand *stand)
{
    const struct account *account = stand->account;

    if (has_left(stand))
        return false;
    if (stand->waits_in && stand->still_ns >= MAX(HANG_NS, ending->limit_ns / 2))
        return true;
    return account->began_ns && has_stepped(account) && account->tail.wall_ns >= ending->limit_ns;
}

static bool has_just_begun_to_spin(const struct ending *ending, const struct stand *stand)
{
    const struct step_row *tail = &stand->account->tail;

    if (stand->is_asleep || stand->has_ended)
        return false;
    if (2 * (tail->shares[SHARE_WORK] + row_cpu_wait_ns(tail)) <= (double)tail->wall_ns)
        return false;
    return tail->wall_ns >= ending->limit_ns / 2 &&
           stand->still_ns < MIN(AWAITED_WORK_FACTOR * ending->limit_ns, ending->pause_limit_ns);
}

/* Whether the ranks that stand still may only be waiting for one that is getting on. */
static bool may_be_pause(const struct ending *ending)
{
    bool any_busy = false;

    for (const struct stand *stand = ending->stands; stand < ending->stands + ending->count;
         stand++) {
        const struct account *account = stand->account;

        if (stand->is_in_kernel || (stand->is_stopped && !has_left(stand)))
            return false;
        if (account->tail.wall_ns >= ending->pause_limit_ns && !has_left(stand))
            return false;
        any_busy |= stand->progress != PROGRESS_NONE;
        /* With no wait marked, one that sleeps may be waiting in a way that is not. */
        if (stand->progress || stand->waits_in || !ending->waiter)
            continue;
        if (!has_just_begun_to_spin(ending, stand))
            return false;
        any_busy = true;
    }
    return any_busy;
}

/* With nobody waiting, a pause that all take is given time even if they sleep in it. */
static bool all_are_in_rare_ranges(const struct ending *ending)
{
    for (const struct stand *stand = ending->stands; stand < ending->stands + ending->count;
         stand++) {
        const struct account *account = stand->account;

        if (stand->is_in_kernel)
            return false;
        if (has_left(stand))
            continue;
        if (stand->is_stopped || account->tail.wall_ns >= ending->pause_limit_ns)
            return false;
        if (2 * row_pause_ns(account, &account->tail) <= (double)stand->still_ns)
            return false;
    }
    return !ending->waiter;
}

static bool all_write_checkpoints(const struct ending *ending)
{
    for (const struct stand *stand = ending->stands; stand < ending->stands + ending->count;
         stand++)
        if (!has_left(stand) && !(progress_is_save(stand) && stand->doing == SHARE_IO))
            return false;
    return all_are_in_rare_ranges(ending);
}

static enum hang find_hang(const struct ending *ending)
{
    bool any_stuck = false, any_overdue = false;

    for (size_t r = 0; r < ending->count; r++) {
        any_stuck |= is_stuck(ending, &ending->stands[r]);
        any_overdue |= is_overdue(ending, &ending->stands[r]);
    }
    if (all_write_checkpoints(ending))
        return NO_HANG;
    if (any_stuck && !may_be_pause(ending) && !all_are_in_rare_ranges(ending))
        return HANGS;
    return any_stuck || any_overdue ? MAY_HANG : NO_HANG;
}

/* The higher, the surer it is that this rank is what the others wait for. */
static int guilt_of(const struct ending *ending, const struct stand *stand)
{
    if (stand->is_stopped)
        return 8;
    /* A kernel that has a transfer fused into it waits for peers, and then most ranks are in one.
     */
    if (stand->is_in_kernel)
        return 2 * ending->in_kernels > ending->count ? 1 : 7;
    if (stand->waits_in)
        return stand->is_behind;
    if (has_left(stand) && !ending->waiter)
        return 0;
    if (stand->is_behind)
        return stand->progress >= PROGRESS_WORK ? 5 : 6;
    /* A wait that is not marked looks like sleep or work, and alike on the ranks that wait. */
    if (stand->doing >= SHARE_KERNELS && stand->doing != SHARE_PEERS)
        return 4;
    return ending->count > 2 && ending->counts[stand->doing] == 1 ? 3 : 2;
}

static struct stand *most_guilty(struct ending *ending)
{
    struct stand *found = NULL;
    int most = 0;

    for (size_t r = 0; r < ending->count; r++)
        most = MAX(most, guilt_of(ending, &ending->stands[r]));
    for (struct stand *stand = ending->stands; stand < ending->stands + ending->count; stand++) {
        stand->is_guilty = most && guilt_of(ending, stand) == most;
        /* Of several, the one that has been stuck for longest. */
        if (stand->is_guilty &&
            (!found || (stand->account->tail.number != found->account->tail.number
                            ? stand->account->tail.number < found->account->tail.number
                            : stand->still_ns > found->still_ns)))
            found = stand;
    }
    return found;
}

static struct stand *first_dead(const struct ending *ending)
{
    struct stand *first = NULL;

    for (struct stand *stand = ending->stands; stand < ending->stands + ending->count; stand++) {
        const struct account *account = stand->account;
        bool is_sooner;

        if (!account_has_died(account))
            continue;
        /* Two hosts' clocks may differ, but the ranks of both began the step together. */
        is_sooner = !first || (!strcmp(account->trainer.host, first->account->trainer.host)
                                   ? account->exit.end_ns < first->account->exit.end_ns
                               : account->tail.number != first->account->tail.number
                                   ? account->tail.number < first->account->tail.number
                                   : account->tail.wall_ns < first->account->tail.wall_ns);
        first = is_sooner ? stand : first;
    }
    return first;
}

/* Whether the job was ended as a whole, as by Ctrl-C or a time limit. */
static bool all_were_ended(const struct ending *ending, const struct stand *first)
{
    const activity_t *its = &first->account->exit;
    bool was_stuck = ending->hang == HANGS && first->still_ns >= ending->limit_ns;
    /* A launcher answers one rank's death with these, so they must have come at once. */
    bool is_launchers = its->signal == SIGTERM || its->signal == SIGKILL;

    for (size_t r = 0; r < ending->count; r++) {
        const struct account *account = ending->stands[r].account;
        bool is_alike = account->exit.signal == its->signal && account->exit.status == its->status;
        bool is_at_once = strcmp(account->trainer.host, first->account->trainer.host) != 0 ||
                          account->exit.end_ns <= its->end_ns + AT_ONCE_NS;

        if (!was_ended_from_outside(account) || (its->signal == SIGKILL && !is_alike) ||
            !(was_stuck || is_at_once || (is_alike && !is_launchers)))
            return false;
    }
    return true;
}

/* An error or an abort in a collective is how a time-out, or the loss of a peer, shows. */
static bool fell_while_waiting(const struct ending *ending, const struct stand *dead)
{
    const activity_t *exit = &dead->account->exit;

    return dead->waits_in && !exit->oom_killed &&
           (!exit->signal || exit->signal == SIGABRT ||
            (was_ended_from_outside(dead->account) && dead->still_ns >= ending->limit_ns));
}

/* The rank that `dead` waited for hung, unless it was already on its way out. */
static bool hung_before(const struct ending *ending, const struct stand *guilty,
                        const struct stand *dead)
{
    if (!guilty->has_ended || guilty->is_in_kernel)
        return true;
    if (was_ended_from_outside(guilty->account))
        return 2 * dead->still_ns > HANG_NS;
    return MIN(guilty->still_ns, dead->still_ns) >= ending->limit_ns + TEARDOWN_NS;
}

static void decide_after_timeout(struct verdict *verdict, const struct ending *ending,
                                 const struct stand *busy, const struct stand *dead)
{
    if (account_has_died(busy->account) && !was_ended_from_outside(busy->account))
        ending_tell_death(verdict, ending, busy);
    else
        ending_tell_timeout(verdict, ending, busy, dead);
}

static void decide_after_death(struct verdict *verdict, const struct ending *ending,
                               const struct stand *guilty, const struct stand *dead)
{
    const activity_t *exit = &dead->account->exit;
    bool hung = ending->hang == HANGS, ended_whole = all_were_ended(ending, dead);
    bool was_waiting = fell_while_waiting(ending, dead);
    bool was_put_down = ended_whole || (dead->is_guilty && was_ended_from_outside(dead->account) &&
                                        dead->still_ns >= ending->limit_ns);
    bool was_busy = guilty && guilty != dead && guilty->progress && !hung;

    if (was_waiting && was_busy && !ended_whole && hung_before(ending, guilty, dead))
        decide_after_timeout(verdict, ending, guilty, dead);
    else if ((hung && (was_put_down || (guilty && guilty->is_in_kernel))) ||
             (was_waiting && !ended_whole &&
              (guilty ? guilty != dead && hung_before(ending, guilty, dead) : hung)))
        ending_tell_hang(verdict, ending, guilty);
    else if (ended_whole && ending->count > 1)
        verdict_note(verdict, ending->job, "all ranks were ended together, by signal %u",
                     exit->signal ? exit->signal : exit->status - 128);
    else
        ending_tell_death(verdict, ending,
                          was_waiting && guilty && !was_ended_from_outside(guilty->account) ? guilty
                                                                                            : dead);
}

/* Among ranks that may be of two jobs, only a death or a stop speaks for itself. */
static void decide_in_mixed_job(struct verdict *verdict, const struct ending *ending,
                                const struct stand *guilty, const struct stand *dead)
{
    if (dead && !all_were_ended(ending, dead))
        ending_tell_death(verdict, ending, dead);
    else if (ending->hang == HANGS && guilty && guilty->is_stopped)
        ending_tell_hang(verdict, ending, guilty);
}

static void decide(struct verdict *verdict, struct ending *ending)
{
    const struct stand *guilty = most_guilty(ending), *dead = first_dead(ending);

    if (ending->job->is_mixed)
        decide_in_mixed_job(verdict, ending, guilty, dead);
    else if (dead)
        decide_after_death(verdict, ending, guilty, dead);
    else if (ending->hang == HANGS)
        (guilty && guilty->has_ended && !guilty->is_in_kernel
             ? ending_tell_death
             : ending_tell_hang)(verdict, ending, guilty);
}

static void find_busy_rank(struct ending *ending)
{
    for (struct stand *stand = ending->stands; stand < ending->stands + ending->count; stand++) {
        progress_find(ending, stand);
        if (stand->progress > (ending->busy ? ending->busy->progress : PROGRESS_NONE))
            ending->busy = stand;
    }
}

void ending_find(struct verdict *verdict, struct judged_job *job)
{
    struct ending ending = {.job = job, .stands = calloc(job->rank_count, sizeof(struct stand))};
    size_t findings_size = verdict->findings.size;
    struct table fronts = {0};

    ending.limit_ns =
        MAX(job->step_count > 1 ? HANG_NS : START_HANG_NS,
            job->step_count && job_row(job, 0, job->step_count - 1)->number
                ? MIN(whole_ns(HANG_STEPS * job->normal_ns), MAX_TIME_NS / AWAITED_WORK_FACTOR)
                : 0);
    ending.pause_limit_ns = MAX(PAUSE_HANG_NS, AWAITED_WORK_FACTOR * ending.limit_ns);
    for (size_t r = 0; ending.stands && r < job->rank_count; r++)
        if (!job->ranks[r]->lacks_ending)
            ending.stands[ending.count++].account = job->ranks[r];
    if (ending.stands && find_fronts(&fronts, &ending)) {
        for (size_t r = 0; r < ending.count; r++) {
            struct stand *stand = &ending.stands[r];

            take_stand(&ending, &fronts, stand);
            ending.counts[stand->doing]++;
            ending.in_kernels += stand->is_in_kernel;
            if (stand->waits_in && !has_left(stand) &&
                (!ending.waiter || stand->still_ns > ending.waiter->still_ns))
                ending.waiter = stand;
        }
        find_unseen_deaths(&ending);
        find_busy_rank(&ending);
        ending.hang = find_hang(&ending);
        decide(verdict, &ending);
    } else {
        verdict->is_out_of_memory = true;
    }
    job->is_overdue = ending.hang != NO_HANG && verdict->findings.size == findings_size;
    if (job->is_overdue && ending.busy && !ending.busy->has_ended)
        job->is_paused = ending.busy->account->tail.wall_ns < ending.pause_limit_ns;
    if (job->is_overdue)
        ending_tell_overdue(verdict, &ending);
    table_clear(&fronts);
    free(ending.stands);
}
