/* Tells faults from their side effects, and makes one slowdown of many that are alike. */
#include "plugin/verdict/model/slowdowns.h"
#include "plugin/verdict/model/step_phases.h"

#include <math.h>

/* The fault's excess in the effect's steps. */
static double excess_during(const struct slowdown *fault, const struct stretch *stretch)
{
    size_t end = MIN(stretch->end + 1, fault->stretch.end);
    double sum_ns = 0;

    for (size_t i = MAX(stretch->first, fault->stretch.first + 1) - 1; i < end; i++)
        sum_ns += fault->excess_ns[i - fault->stretch.first];
    return sum_ns;
}

/* What keeps a training thread from its CPU does the same to the threads that do its transfers. */
static bool starves_threads(enum share share)
{
    return (share >= SHARE_FOREIGN_CPU && share <= SHARE_IRQ) || share == SHARE_GIL ||
           share == SHARE_STOPPED;
}

/* Whether every rank outside the fault has the effect's share too. */
static bool hits_all_others(const struct search *search, const struct slowdown *effect,
                            const struct slowdown *fault)
{
    size_t count = BUFFER_COUNT(&fault->members, uint32_t);

    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns)
        if (slow->subject == SUBJECT_RANKS && slow->share == effect->share && !slow->is_dropped &&
            2 * stretches_overlap(&slow->stretch, &effect->stretch) >
                stretch_length(&effect->stretch))
            count += BUFFER_COUNT(&slow->members, uint32_t);
    return count >= search->job->stepping_count;
}

/* How much longer than before the effect its rank has spent in waits that are marked. */
static double marked_rise_ns(const struct search *search, const struct slowdown *effect)
{
    const struct stretch *stretch = &effect->stretch;

    if (stretch->first < MIN_STEPS)
        return 0;
    const struct series waits =
        search_share_series(search, effect->worst, SHARE_PEERS, search->values);
    return (series_mean(series_part(waits, stretch->first, stretch->end)) -
            series_median(series_part(waits, 0, stretch->first))) *
           (double)stretch_length(stretch);
}

/* Whether other ranks' sleep or work is a wait for the fault, in something that is not marked. */
static bool is_echo(const struct search *search, const struct slowdown *effect,
                    const struct slowdown *fault, double ratio)
{
    bool is_stall = !share_words[fault->share].is_noisy;

    if (effect->share >= SHARE_KERNELS || fault->subject != SUBJECT_RANKS)
        return false;
    if (effect->is_echo || (effect->share == SHARE_UNSEEN && is_stall))
        return ratio >= 1 - ECHO_SHARE;
    if (!is_stall && (effect->share == SHARE_WORK || fault->share != SHARE_WORK))
        return false;
    double tolerance = search->job->stepping_count > 2 ? ECHO_SHARE : EXACT_ECHO_SHARE;
    return fabs(ratio - 1) <= tolerance && hits_all_others(search, effect, fault) &&
           marked_rise_ns(search, effect) < EXPLAINED_SHARE * effect->stretch.excess_ns;
}

/*
 * A thread that is preempted, or that copies what it writes, also runs for longer. One that runs
 * for longer also takes more page faults, and keeps other ranks from the CPUs that they share.
 */
static bool is_side_effect(const struct search *search, const struct slowdown *effect,
                           const struct slowdown *fault)
{
    if (effect == fault || fault->fault || fault->is_dropped || fault->is_echo ||
        effect->subject == SUBJECT_STAGE || fault->subject == SUBJECT_STAGE)
        return false;
    double ratio = excess_during(fault, &effect->stretch) / MAX(effect->stretch.excess_ns, 1);
    bool is_noisy = share_words[effect->share].is_noisy;

    if (effect->subject == SUBJECT_LINKS)
        return ratio >= (starves_threads(fault->share) ? 1 / SIDE_EFFECT_RATIO : SIDE_EFFECT_RATIO);
    if (fault->subject == SUBJECT_LOAD)
        return effect->share == SHARE_JOB_CPU && ratio >= 1 / SIDE_EFFECT_RATIO;
    if (effect->subject == SUBJECT_LOAD)
        return fault->subject == SUBJECT_RANKS && starves_threads(fault->share) && ratio >= 1;
    if (effect->share == SHARE_JOB_CPU)
        return ratio >= 1 / SIDE_EFFECT_RATIO;
    if (fault->subject == SUBJECT_LINKS || !slowdown_has_member(fault, effect->worst))
        return is_echo(search, effect, fault, ratio) ||
               (is_noisy && effect->share > SHARE_KERNELS && ratio >= SIDE_EFFECT_RATIO);
    if (effect->cause == fault->cause)
        return ratio >= 1;
    /* What began long after a fault, and has lasted, did not come of it. */
    bool is_lasting = effect->stretch.hit_count >= LASTING_STEPS;
    if (is_lasting && effect->share <= SHARE_KERNELS &&
        effect->stretch.first > fault->stretch.first + LASTING_STEPS)
        return ratio >= SIDE_EFFECT_RATIO;
    if (is_noisy && !share_words[fault->share].is_noisy) {
        bool may_follow =
            effect->share != SHARE_SLEEP || (starves_threads(fault->share) && !is_lasting);

        return ratio >= (may_follow ? 0.5 : SIDE_EFFECT_RATIO);
    }
    return ratio >= (is_noisy && effect->share != SHARE_SLEEP ? 1.5 : SIDE_EFFECT_RATIO) &&
           (is_noisy || !share_words[fault->share].is_noisy);
}

bool comes_of_slower_cpus(const struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;
    bool is_link = slow->share == SHARE_PEERS;
    bool is_on_all = is_link || slowdown_is_on_all(search, slow);
    bool is_own_work = slow->subject == SUBJECT_RANKS && slow->share == SHARE_WORK && !is_on_all;
    bool is_waking = slow->share == SHARE_IRQ || slow->share == SHARE_SLEEP ||
                     slow->share == SHARE_LOCK || slow->share == SHARE_DATA;

    if (!is_link && !is_own_work && !is_waking)
        return false;
    for (size_t r = 0; r < search->job->stepping_count; r++) {
        double usual_ns = search->baselines[r].usual[SHARE_WORK] * (double)stretch_length(stretch);
        double rise_ns = -usual_ns;

        for (size_t i = stretch->first; i < stretch->end; i++)
            rise_ns += search_row(search, r, i)->shares[SHARE_WORK];
        bool is_far_slower = rise_ns >= SLOWER_CPU_SHARE * usual_ns;
        if (!(is_far_slower || is_on_all) ||
            rise_ns < (is_far_slower && !is_waking ? 0.5 : 2) * stretch->excess_ns)
            return false;
    }
    return true;
}

bool is_slower_machine(const struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;
    struct step_phases phases[2] = {0}; /* outside the stretch, and in it */
    double rise = 0, work_ns = 0;

    if (slow->subject != SUBJECT_RANKS || slow->share != SHARE_WORK || stretch->period ||
        !slowdown_is_on_all(search, slow))
        return false;
    for (size_t i = 0; i < search->count; i++)
        step_phases_add_row(&phases[i >= stretch->first && i < stretch->end],
                            search->job->stepping[slow->worst], search_row(search, slow->worst, i));
    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++) {
        rise += step_phases_mean_ns(&phases[1], phase) - step_phases_mean_ns(&phases[0], phase);
        work_ns += step_phases_mean_ns(&phases[0], phase);
    }
    if (phases[0].row_count < SEVERAL || !work_ns || rise > MOST_DRIFT * work_ns ||
        rise < EXPLAINED_SHARE * stretch->excess_ns / (double)stretch_length(stretch))
        return false;
    for (enum phase phase = PHASE_FORWARD; phase <= PHASE_OPTIMIZER; phase++)
        if (step_phases_mean_ns(&phases[1], phase) <=
            step_phases_mean_ns(&phases[0], phase) * (1 + rise / work_ns / 2))
            return false;
    return true;
}

void side_effects_find(struct search *search)
{
    struct slowdown *slowdowns = search->slowdowns.data;
    size_t count = BUFFER_COUNT(&search->slowdowns, *slowdowns);

    /* The smallest first, so that a fault is still one when its side effects look for it. */
    for (size_t e = count; e--;) {
        for (size_t f = 0; f < count && !slowdowns[e].fault && !slowdowns[e].is_dropped; f++)
            if (is_side_effect(search, &slowdowns[e], &slowdowns[f]))
                slowdowns[e].fault = &slowdowns[f];
        for (size_t other = 0; slowdowns[e].fault && other < count; other++)
            if (slowdowns[other].fault == &slowdowns[e])
                slowdowns[other].fault = slowdowns[e].fault;
    }
    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        slow->is_dropped |= !slow->fault && comes_of_slower_cpus(search, slow);
}

void side_effects_mark_waits(const struct search *search)
{
    BUFFER_EACH(const struct slowdown, effect, &search->slowdowns) {
        if (!effect->fault || effect->fault->is_dropped || effect->subject != SUBJECT_RANKS ||
            effect->share >= SHARE_KERNELS || effect->fault->subject != SUBJECT_RANKS ||
            slowdown_has_member(effect->fault, effect->worst))
            continue;
        BUFFER_EACH(const uint32_t, rank, &effect->members)
            for (size_t i = effect->stretch.first; i < effect->stretch.end; i++)
                share_move(search_row(search, *rank, i), effect->share, SHARE_PEERS,
                           baseline_excess_ns(search, *rank, effect->share, i));
    }
}

struct candidate {
    struct slowdown *slow;
    uint32_t role;
};

static int by_kind(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return ORDER_BY(ORDER(a->slow->share, b->slow->share), ORDER(a->role, b->role),
                    ORDER(a->slow->stretch.first, b->slow->stretch.first),
                    ORDER(a->slow->worst, b->slow->worst));
}

static bool is_alike(const struct candidate *a, const struct candidate *b)
{
    const struct stretch *x = &a->slow->stretch, *y = &b->slow->stretch;

    return a->slow->share == b->slow->share && a->role == b->role &&
           2 * stretches_overlap(x, y) >= MAX(stretch_length(x), stretch_length(y));
}

static int by_number(const void *left, const void *right)
{
    return ORDER(*(const uint32_t *)left, *(const uint32_t *)right);
}

/* The largest takes the others' ranks and side effects. */
static void merge(struct search *search, const struct candidate *alike, size_t count)
{
    struct slowdown *largest = alike->slow;
    size_t rank_count = 0, kept = 0;

    for (size_t i = 0; i < count; i++) {
        rank_count += BUFFER_COUNT(&alike[i].slow->members, uint32_t);
        largest =
            alike[i].slow->stretch.excess_ns > largest->stretch.excess_ns ? alike[i].slow : largest;
    }
    if (count < 2 || (rank_count <= MAX_RANKS_APART && rank_count < search->job->stepping_count))
        return;
    for (size_t i = 0; i < count; i++)
        if (alike[i].slow != largest) {
            const struct buffer *members = &alike[i].slow->members;

            verdict_append(search->verdict, &largest->members, members->data, members->size);
            alike[i].slow->is_dropped = true;
        }
    BUFFER_EACH(struct slowdown, effect, &search->slowdowns)
        if (effect->fault && effect->fault->is_dropped)
            effect->fault = largest;
    uint32_t *members = largest->members.data;
    buffer_sort(&largest->members, sizeof(*members), by_number);
    for (size_t i = 0; i < BUFFER_COUNT(&largest->members, *members); i++)
        if (!kept || members[i] != members[kept - 1])
            members[kept++] = members[i];
    largest->members.size = kept * sizeof(*members);
}

void slowdowns_merge(struct search *search, bool within_roles)
{
    struct buffer list = {0};

    BUFFER_EACH(struct slowdown, slow, &search->slowdowns)
        if (slow->subject == SUBJECT_RANKS && !slow->is_dropped && !slow->fault)
            verdict_append(
                search->verdict, &list,
                &(struct candidate){slow, within_roles ? search->job->rank_roles[slow->worst] : 0},
                sizeof(struct candidate));
    buffer_sort(&list, sizeof(struct candidate), by_kind);
    const struct candidate *candidates = list.data;
    size_t count = BUFFER_COUNT(&list, struct candidate);
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && is_alike(&candidates[first], &candidates[end]))
            end++;
        merge(search, candidates + first, end - first);
    }
    buffer_free(&list);
}
