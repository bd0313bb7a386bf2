/* Finds the ranks that lost time to a share, compared with their own past and with their role. */
#include "plugin/verdict/model/slowdowns.h"

/* What a drift in the machine's speed would scale, along with that share. */
static double scaled_ns(const struct step_row *row, enum share share)
{
    if (share <= SHARE_KERNELS)
        return row->shares[share];
    return row->shares[SHARE_WORK] + row->shares[SHARE_MINOR_FAULTS] + row->shares[SHARE_OWN_CPU] +
           row->shares[SHARE_JOB_CPU];
}

/* By how much a healthy rank may exceed its own past, and a peer. */
struct margins {
    double past_ns, peer_ns;
};

static struct margins find_margins(const struct search *search, size_t rank, enum share share,
                                   const struct stretch *stretch)
{
    if (!share_words[share].is_noisy && share != SHARE_KERNELS)
        return (struct margins){0};
    for (size_t i = 0; i < search->count; i++)
        search->values[i] = share == SHARE_KERNELS && search->baselines[rank].is_launch_bound
                                ? search->walls_ns[i]
                                : scaled_ns(search_row(search, rank, i), share);
    const struct series series = search_series(search, search->values);
    double level_ns = MAX(0, series_mean(series_part(series, stretch->first, stretch->end)) -
                                 stretch->excess_ns / (double)stretch_length(stretch));
    double jitter = series_jitter(series), drift = drift_share(search, jitter, stretch->hit_count);
    return (struct margins){stretch_drift_ns(search, stretch, series, jitter, level_ns),
                            level_ns * MAX(drift, PEER_SPREAD)};
}

/* With ranks missing, one that waits so much may have time to spare. */
static bool may_wait_for_the_absent(const struct search *search, size_t rank,
                                    const struct stretch *stretch)
{
    double waited_ns = 0;

    if (search->is_whole_job || search->verdict->sums)
        return false;
    for (size_t i = stretch->first; i < stretch->end; i++)
        waited_ns += search_row(search, rank, i)->shares[SHARE_PEERS];
    return waited_ns > 2 * stretch->excess_ns;
}

/* With ranks missing, one whose own waits grew too was not what the job waited for. */
static bool waited_longer(const struct search *search, size_t rank, const struct stretch *stretch)
{
    if (search->is_whole_job || search->verdict->sums || stretch->first < MIN_STEPS)
        return false;
    const struct series waits = search_share_series(search, rank, SHARE_PEERS, search->values);
    double rise_ns = series_mean(series_part(waits, stretch->first, stretch->end)) -
                     series_mean(series_part(waits, 0, stretch->first));
    return rise_ns * (double)stretch_length(stretch) > stretch->excess_ns;
}

/* `peer` may be NO_INDEX. */
static bool stands_out(struct search *search, uint32_t rank, uint32_t peer, enum share share,
                       const struct stretch *stretch)
{
    if (waited_longer(search, rank, stretch))
        return false;
    const struct margins margins = find_margins(search, rank, share, stretch);
    const struct series own = search_share_series(search, rank, share, search->values);
    double length = (double)stretch_length(stretch);

    if (share_is_over_limit(share, series_mean(series_part(own, stretch->first, stretch->end)),
                            series_mean(series_part(search_series(search, search->walls_ns),
                                                    stretch->first, stretch->end))))
        return true;
    /* Before a steady rise shows, there may be few steps. Its first part then stands in. */
    size_t earlier = stretch->is_rising ? MAX(stretch->first, MIN_STEPS) : stretch->first;
    if (earlier >= MIN_STEPS &&
        stretch_stands_out(stretch, own, series_part(own, 0, earlier), margins.past_ns) &&
        (!share_words[share].is_noisy ||
         stretch_growth_ns(search, stretch) >= LEAST_SHARE / 2 * stretch->wall_ns / length))
        return true;
    /* The peer's share may be hidden behind its device, so the difference says too much. */
    if (search->baselines[rank].launch_ns && share_is_launching(share) &&
        stretch->excess_ns < margins.peer_ns * length)
        peer = NO_INDEX;
    if (peer != NO_INDEX && !may_wait_for_the_absent(search, rank, stretch)) {
        const struct series other = search_share_series(search, peer, share, search->other_values);
        /* A brief stretch says too little of the peer's spread. */
        size_t margin = stretch_length(stretch) < BRIEF_STEPS ? BRIEF_STEPS : 0;

        if (stretch_stands_out(stretch, own,
                               series_part(other, stretch->first - MIN(stretch->first, margin),
                                           MIN(stretch->end + margin, search->count)),
                               margins.peer_ns))
            return true;
    }
    search->has_doubts |= share == SHARE_WORK;
    return false;
}

void put_ranks_right(const struct search *search, const struct slowdown *slow, size_t at)
{
    BUFFER_EACH(const uint32_t, rank, &slow->members)
        search->replay.saved_ns[*rank] +=
            MAX(0, baseline_excess_ns(search, *rank, slow->share, at));
}

static bool may_exceed(const struct search *search, size_t rank, enum share share)
{
    const struct baseline *base = &search->baselines[rank];

    return base->most[share] - base->shares[share] > LEAST_SHARE / 2 * search->usual_ns;
}

static struct slowdown slowdown_of(enum share share, uint32_t rank, const struct stretch *stretch)
{
    return (struct slowdown){.cause = share_words[share].cause,
                             .subject = SUBJECT_RANKS,
                             .share = share,
                             .worst = rank,
                             .stretch = *stretch,
                             .put_right = put_ranks_right};
}

static size_t list_ranks(const struct search *search, struct slowdown *slow, double least_ns)
{
    slow->members.size = 0;
    for (uint32_t r = 0; r < search->job->stepping_count; r++)
        if (search->values[r] >= least_ns)
            verdict_append(search->verdict, &slow->members, &r, sizeof(r));
    return BUFFER_COUNT(&slow->members, uint32_t);
}

/* Sets the worst rank, and lists those that have at least half of its excess. Counts them. */
static size_t find_ranks(const struct search *search, struct slowdown *slow)
{
    size_t count = search->job->stepping_count;

    slow->worst = 0;
    for (uint32_t r = 0; r < count; r++) {
        search->values[r] = 0;
        for (size_t i = slow->stretch.first; i < slow->stretch.end; i++)
            search->values[r] += baseline_excess_ns(search, r, slow->share, i);
        slow->worst = search->values[r] > search->values[slow->worst] ? r : slow->worst;
    }
    double most_ns = search->values[slow->worst];
    if (most_ns <= 0)
        return 0;
    size_t hit = list_ranks(search, slow, most_ns / 2);
    /* What hits most ranks, as a quota that they share does, need not hit all of them as hard. */
    if (hit > 1 && 2 * hit >= count)
        return list_ranks(search, slow, most_ns / 6);
    /* Where ranks take turns, none has much of it. */
    if (!share_words[slow->share].is_noisy && most_ns < slow->stretch.excess_ns / SEVERAL)
        return list_ranks(search, slow, most_ns / 6);
    return hit;
}

bool slowdown_has_member(const struct slowdown *slow, uint32_t member)
{
    const uint32_t *members = slow->members.data;
    size_t low = 0, high = BUFFER_COUNT(&slow->members, uint32_t), count = high;

    while (low < high)
        if (members[(low + high) / 2] < member)
            low = (low + high) / 2 + 1;
        else
            high = (low + high) / 2;
    return low < count && members[low] == member;
}

bool slowdown_is_on_all(const struct search *search, const struct slowdown *slow)
{
    return BUFFER_COUNT(&slow->members, uint32_t) == search->job->stepping_count;
}

/* What all ranks do together, now and then, is a pause that nobody has marked. */
static bool is_shared_pause(const struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;

    if (!slowdown_is_on_all(search, slow))
        return false;
    if (slow->share == SHARE_GC)
        return stretch->hit_count == 1;
    return share_words[slow->share].is_noisy && stretch_is_routine(search, stretch);
}

/* A stall counts in each step for the rank that has most of it. Noise would add up so. */
static void fill_shared_excess(const struct search *search, enum share share)
{
    size_t count = search->job->stepping_count;

    memset(search->excess_ns, 0, search->count * sizeof(double));
    for (size_t r = 0; r < count; r++)
        for (size_t i = 0; may_exceed(search, r, share) && i < search->count; i++) {
            double ns = baseline_excess_ns(search, r, share, i), *all_ns = &search->excess_ns[i];

            *all_ns = share_words[share].is_noisy ? *all_ns + ns / (double)count : MAX(*all_ns, ns);
        }
}

static bool is_shared(struct search *search, const struct slowdown *slow)
{
    uint32_t peer = search->baselines[slow->worst].peer;
    const struct stretch *stretch = &slow->stretch;

    if (!share_words[slow->share].is_noisy &&
        share_is_over_limit(slow->share, stretch->excess_ns / (double)stretch_length(stretch),
                            stretch->wall_ns / (double)stretch_length(stretch)))
        return true;
    return stands_out(search, slow->worst, slowdown_has_member(slow, peer) ? NO_INDEX : peer,
                      slow->share, stretch);
}

/* Many ranks with one cause at one time are one finding. Those of a pause are added as dropped. */
static void search_all_ranks(struct search *search, enum share share)
{
    size_t rank_count = search->job->stepping_count;
    struct stretch found[MAX_EPISODES];

    fill_shared_excess(search, share);
    size_t count = stretches_find(search, search->excess_ns, share, found);
    for (size_t i = 0; i < count; i++) {
        struct slowdown slow = slowdown_of(share, 0, &found[i]);
        size_t hit = find_ranks(search, &slow);

        slow.is_dropped = is_shared_pause(search, &slow);
        /* A few ranks with more work or sleep may only be waiting for another of them. */
        bool is_wide =
            hit > MAX_RANKS_APART && (!share_words[share].is_noisy || 2 * hit > rank_count);
        if ((is_wide || hit == rank_count) && (slow.is_dropped || is_shared(search, &slow)))
            search_add(search, &slow, search->excess_ns);
        else
            buffer_free(&slow.members);
    }
}

static bool is_known(const struct search *search, size_t from, size_t to, uint32_t rank,
                     const struct stretch *stretch)
{
    for (size_t i = from; i < to; i++) {
        const struct slowdown *slow = (const struct slowdown *)search->slowdowns.data + i;

        if (slowdown_has_member(slow, rank) &&
            2 * stretches_overlap(&slow->stretch, stretch) >= stretch_length(stretch))
            return true;
    }
    return false;
}

static void search_share(struct search *search, enum share share)
{
    size_t from = BUFFER_COUNT(&search->slowdowns, struct slowdown);

    search_all_ranks(search, share);
    size_t to = BUFFER_COUNT(&search->slowdowns, struct slowdown);
    for (uint32_t r = 0; r < search->job->stepping_count; r++) {
        struct stretch found[MAX_EPISODES];

        if (!may_exceed(search, r, share))
            continue;
        for (size_t i = 0; i < search->count; i++)
            search->excess_ns[i] = baseline_excess_ns(search, r, share, i);
        size_t count = stretches_find(search, search->excess_ns, share, found);
        for (size_t i = 0; i < count; i++) {
            struct slowdown slow = slowdown_of(share, r, &found[i]);

            if (is_known(search, from, to, r, &found[i]) ||
                !stands_out(search, r, search->baselines[r].peer, share, &found[i]))
                continue;
            verdict_append(search->verdict, &slow.members, &r, sizeof(r));
            search_add(search, &slow, search->excess_ns);
        }
    }
}

void detect_slow_ranks(struct search *search)
{
    for (int share = 0; share < SHARE_PEERS; share++)
        search_share(search, share);
}
