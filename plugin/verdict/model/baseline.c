/*
 * Finds each rank's baseline: its median step before any change, less what it always had beyond its
 * role, and less any stall that is too large for a healthy job.
 */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

bool share_is_work(enum share share)
{
    return share <= SHARE_KERNELS || share == SHARE_MINOR_FAULTS;
}

bool share_is_launching(enum share share)
{
    return share != SHARE_KERNELS && share_words[share].is_noisy;
}

double shares_work_ns(const double *shares)
{
    double sum_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        sum_ns += share_is_work(share) ? shares[share] : 0;
    return sum_ns;
}

double row_work_ns(const struct step_row *row)
{
    double sum_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        sum_ns += share_is_work(share) ? row->shares[share] : 0;
    return sum_ns;
}

static double sum_of(const double *shares)
{
    double sum_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        sum_ns += shares[share];
    return sum_ns;
}

/* A file's pages that were read ahead fault with no disk wait, but have the same cause. */
static void join_page_faults(const struct search *search, size_t rank)
{
    double major_ns = 0, minor_ns = 0;

    for (size_t i = 0; i < search->count; i++) {
        major_ns += search_row(search, rank, i)->shares[SHARE_MAJOR_FAULTS];
        minor_ns += search->values[i] = search_row(search, rank, i)->shares[SHARE_MINOR_FAULTS];
    }
    if (!major_ns)
        return;
    const struct series series = search_series(search, search->values);
    double usual_ns = series_median(series_part(series, 0, series_count_usual(series, 0)));
    if (SIDE_EFFECT_RATIO * major_ns < minor_ns - usual_ns * (double)search->count ||
        major_ns < LEAST_SHARE / 4 * search->usual_ns * (double)search->count)
        return;
    for (size_t i = 0; i < search->count; i++)
        share_move(search_row(search, rank, i), SHARE_MINOR_FAULTS, SHARE_MAJOR_FAULTS,
                   search->values[i] - usual_ns);
}

static void find_usual(const struct search *search, size_t rank)
{
    struct baseline *base = &search->baselines[rank];
    double least_ns = LEAST_SHARE / 2 * search->usual_ns;

    join_page_faults(search, rank);
    base->usual_count = search->count;
    for (size_t i = 0; i < search->count; i++) {
        const float *shares = search_row(search, rank, i)->shares;

        for (int share = 0; share < SHARE_PEERS; share++) {
            base->most[share] = MAX(base->most[share], shares[share]);
            base->usual[share] += shares[share] / (double)search->count;
        }
    }
    for (int share = 0; share < SHARE_PEERS; share++) {
        if (base->most[share] < least_ns)
            continue;
        const struct series series = search_share_series(search, rank, share, search->values);
        size_t count = series_count_usual(series, least_ns);
        base->usual[share] = series_median(series_part(series, 0, count));
        base->usual_count = MIN(base->usual_count, count);
    }
    memcpy(base->shares, base->usual, sizeof(base->shares));
}

/* The member whose usual step is the median, apart from `left_out`. */
static uint32_t find_typical(const struct search *search, const struct role *role,
                             uint32_t left_out)
{
    size_t count = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        if (*rank != left_out)
            search->values[count++] = sum_of(search->baselines[*rank].usual);
    double median_ns = median_of(search->values, count);
    BUFFER_EACH(const uint32_t, rank, &role->members)
        if (*rank != left_out && sum_of(search->baselines[*rank].usual) == median_ns)
            return *rank;
    return NO_INDEX;
}

void baseline_level_with(struct baseline *base, const struct baseline *other)
{
    double lead_ns = sum_of(base->shares) - sum_of(other->shares), beyond_ns = 0;

    for (int share = 0; share < SHARE_PEERS; share++)
        beyond_ns += MAX(0, base->shares[share] - other->shares[share]);
    for (int share = 0; lead_ns > 0 && share < SHARE_PEERS; share++)
        base->shares[share] -=
            MAX(0, base->shares[share] - other->shares[share]) * lead_ns / beyond_ns;
    base->busy_ns = sum_of(base->shares);
}

/* The row before its first change that is closest to its usual step. */
static struct row_of_rank find_usual_row(const struct search *search, size_t rank)
{
    const struct baseline *base = &search->baselines[rank];
    const struct step_row *best = search_row(search, rank, 0);
    double usual_ns = sum_of(base->usual);

    for (size_t i = 1; i < MIN(base->usual_count, MAX_REPLAYS); i++) {
        const struct step_row *row = search_row(search, rank, i);

        if (fabs(row_busy_ns(row) - usual_ns) < fabs(row_busy_ns(best) - usual_ns))
            best = row;
    }
    return (struct row_of_rank){search->job->stepping[rank], best};
}

static bool was_faulty_at_once(const struct search *search, uint32_t rank)
{
    const struct baseline *base = &search->baselines[rank];

    return sum_of(base->usual) - base->busy_ns > LEAST_SHARE * search->usual_ns;
}

/* A rank that has had no healthy step takes one of a rank that has. */
static void find_usual_rows(const struct search *search, const struct role *role, uint32_t model)
{
    BUFFER_EACH(const uint32_t, rank, &role->members)
        if (was_faulty_at_once(search, model) && !was_faulty_at_once(search, *rank))
            model = *rank;
    bool has_model = !was_faulty_at_once(search, model);
    const struct row_of_rank model_row = find_usual_row(search, model);

    BUFFER_EACH(const uint32_t, rank, &role->members)
        search->usual_rows[*rank] = has_model && was_faulty_at_once(search, *rank)
                                        ? model_row
                                        : find_usual_row(search, *rank);
}

/* The median time that its host spent in phases, before any change. 0 without timing events. */
static double find_usual_phases_ns(const struct search *search, uint32_t rank)
{
    size_t count = search->baselines[rank].usual_count;

    for (size_t i = 0; i < count; i++) {
        bool is_timed = false;
        double ns = 0;

        EACH_CONTRIBUTION(item, search->job->stepping[rank], search_row(search, rank, i)) {
            if (item->type != CONTRIBUTION_RANGE)
                continue;
            is_timed |= !strcmp(item->contributor->domain, DOMAIN_STREAM);
            ns += strcmp(item->contributor->domain, DOMAIN_PHASE) ? 0 : item->ns;
        }
        search->values[i] = is_timed ? ns : 0;
    }
    return median_of(search->values, count);
}

/*
 * Where the hosts are the limit, one that is slightly quicker gets ahead, and its device's waits
 * then hide all of its time. Its peers would still need as long as it does.
 */
static void find_launch_times(const struct search *search, const struct role *role)
{
    bool is_any_hidden = false, is_any_bound = false;
    size_t count = 0;

    if (!step_has_device(search->job, search->steps[0]))
        return;
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        struct baseline *base = &search->baselines[*rank];

        search->other_values[count++] = base->launch_ns = find_usual_phases_ns(search, *rank);
        is_any_hidden |= base->usual[SHARE_WORK] < LEAST_SHARE / 2 * search->usual_ns;
        is_any_bound |= base->usual[SHARE_WORK] > LAUNCH_BOUND_SHARE * search->usual_ns;
    }
    double phases_ns = median_of(search->other_values, count);
    BUFFER_EACH(const uint32_t, rank, &role->members) {
        struct baseline *base = &search->baselines[*rank];
        double between_ns = is_any_hidden ? MAX(0, search->usual_ns - base->launch_ns) : 0;

        base->launch_ns = phases_ns ? phases_ns + between_ns : 0;
        base->is_launch_bound = phases_ns && is_any_bound;
    }
}

static void compare_role(const struct search *search, const struct role *role)
{
    uint32_t typical = find_typical(search, role, NO_INDEX);
    uint32_t second = find_typical(search, role, typical);
    const struct baseline typical_base = search->baselines[typical];

    BUFFER_EACH(const uint32_t, rank, &role->members) {
        struct baseline *base = &search->baselines[*rank];

        base->peer = NO_INDEX;
        /* Such a rank's steps are its host's, which may be far ahead of its peers' devices. */
        if (!search->has_unwatched_devices) {
            base->peer = *rank == typical ? second : typical;
            baseline_level_with(base, &typical_base);
        }
        for (int share = 0; share < SHARE_PEERS; share++)
            if (share_is_over_limit(share, base->shares[share], search->usual_ns))
                base->shares[share] = 0;
        base->busy_ns = sum_of(base->shares);
    }
    find_usual_rows(search, role, typical);
    find_launch_times(search, role);
}

bool baselines_find(struct search *search)
{
    const struct judged_job *job = search->job;

    search->baselines = calloc(job->stepping_count, sizeof(*search->baselines));
    search->usual_rows = calloc(job->stepping_count, sizeof(*search->usual_rows));
    if (!search->baselines || !search->usual_rows)
        return false;
    for (size_t r = 0; r < job->stepping_count; r++)
        find_usual(search, r);
    for (size_t i = 0; i < job->role_count; i++)
        compare_role(search, &job->roles[i]);
    search->replay.usual_rows = search->usual_rows;
    return true;
}

double baseline_excess_ns(const struct search *search, size_t rank, enum share share, size_t at)
{
    const struct baseline *base = &search->baselines[rank];
    const struct step_row *row = search_row(search, rank, at);
    double busy_ns =
        share_is_launching(share) ? MAX(base->busy_ns, base->launch_ns) : base->busy_ns;

    return MIN(row->shares[share] - base->shares[share], MAX(0, row_busy_ns(row) - busy_ns));
}
