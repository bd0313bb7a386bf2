/* Finds work that is unevenly divided: among roles for good, or within a role anew in each step. */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

static double role_work_ns(const struct search *search, const struct role *role)
{
    double sum_ns = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        sum_ns += shares_work_ns(search->baselines[*rank].shares);
    return sum_ns / (double)role_size(role);
}

static double even_work_ns(const struct search *search)
{
    double sum_ns = 0;

    for (size_t r = 0; r < search->job->stepping_count; r++)
        sum_ns += shares_work_ns(search->baselines[r].shares);
    return sum_ns / (double)search->job->stepping_count;
}

/* The work stays the same in all, so the other roles get more. */
static void even_out_roles(const struct search *search, const struct slowdown *slow, size_t at)
{
    double even_ns = even_work_ns(search);

    for (size_t i = 0; i < search->job->role_count; i++) {
        const struct role *role = &search->job->roles[i];
        double lead_ns = role_work_ns(search, role) - even_ns;

        BUFFER_EACH(const uint32_t, rank, &role->members)
            search->replay.saved_ns[*rank] += lead_ns;
    }
}

static struct series work_series(const struct search *search, size_t rank, double *values)
{
    for (size_t i = 0; i < search->count; i++)
        values[i] = row_work_ns(search_row(search, rank, i));
    return search_series(search, values);
}

void detect_long_stage(struct search *search)
{
    const struct judged_job *job = search->job;
    struct slowdown slow = {.cause = CAUSE_STAGE_IMBALANCE,
                            .subject = SUBJECT_STAGE,
                            .share = SHARE_WORK,
                            .put_right = even_out_roles};
    double even_ns = even_work_ns(search), lead_ns = 0, least_ns = INFINITY;

    /* The missing stages may have as much to do. */
    if (job->role_count < 2 || search->has_unwatched_devices ||
        (!search->is_whole_job && !search->verdict->sums))
        return;
    for (size_t i = 0; i < job->role_count; i++) {
        double work_ns = search->other_values[i] = role_work_ns(search, &job->roles[i]);

        if (work_ns - even_ns > lead_ns)
            slow.worst = *(const uint32_t *)job->roles[i].members.data;
        lead_ns = MAX(lead_ns, work_ns - even_ns);
        least_ns = MIN(least_ns, work_ns);
    }
    const struct series own = work_series(search, slow.worst, search->values);
    double drift = MAX(PEER_SPREAD, drift_share(search, series_jitter(own), search->count));
    if (lead_ns < LEAST_IMBALANCE_SHARE * even_ns || even_ns + lead_ns < least_ns * (1 + drift))
        return;
    for (uint32_t r = 0; r < job->stepping_count; r++)
        if (search->other_values[job->rank_roles[r]] - even_ns >= lead_ns / 2)
            verdict_append(search->verdict, &slow.members, &r, sizeof(r));
    for (size_t i = 0; i < search->count; i++)
        search->excess_ns[i] = lead_ns;
    slow.stretch = stretch_of(search, search->excess_ns, 0, search->count);
    search_add(search, &slow, search->excess_ns);
}

static double mean_work_ns(const struct search *search, const struct role *role, size_t at)
{
    double sum_ns = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        sum_ns += row_work_ns(search_row(search, *rank, at));
    return sum_ns / (double)role_size(role);
}

static void even_out_ranks(const struct search *search, const struct slowdown *slow, size_t at)
{
    for (size_t i = 0; i < search->job->role_count; i++) {
        const struct role *role = &search->job->roles[i];
        double mean_ns = mean_work_ns(search, role, at);

        BUFFER_EACH(const uint32_t, rank, &role->members)
            search->replay.saved_ns[*rank] += row_work_ns(search_row(search, *rank, at)) - mean_ns;
    }
}

/*
 * The mean share by which a rank's lead over its role changes from one step to the next. A rank
 * that is slow for a while adds nothing to it, and the median over steps ignores rare stalls.
 */
static double turnover_of(const struct search *search, const struct role *role,
                          const struct stretch *stretch)
{
    double members = (double)role_size(role);
    double before_ns = MAX(mean_work_ns(search, role, stretch->first), 1);
    size_t count = 0;

    for (size_t i = stretch->first + 1; members > 1 && i < stretch->end; i++) {
        double mean_ns = MAX(mean_work_ns(search, role, i), 1), squares = 0;

        BUFFER_EACH(const uint32_t, rank, &role->members) {
            double change = row_work_ns(search_row(search, *rank, i)) / mean_ns -
                            row_work_ns(search_row(search, *rank, i - 1)) / before_ns;

            squares += change * change;
        }
        search->scratch[count++] = sqrt(squares / (members - 1) / 2);
        before_ns = mean_ns;
    }
    return median_of(search->scratch, count);
}

/* One rank that has more to do in every other step is a finding of its own. */
static bool is_one_ranks_work(const struct search *search, const struct stretch *stretch)
{
    const struct judged_job *job = search->job;
    double most_ns = 0;

    memset(search->values, 0, job->stepping_count * sizeof(double));
    for (size_t i = stretch->first; i < stretch->end; i++)
        for (size_t k = 0; k < job->role_count; k++) {
            double mean_ns = mean_work_ns(search, &job->roles[k], i);

            BUFFER_EACH(const uint32_t, rank, &job->roles[k].members) {
                double lead_ns = row_work_ns(search_row(search, *rank, i)) - mean_ns;

                search->values[*rank] += MAX(0, lead_ns);
                most_ns = MAX(most_ns, search->values[*rank]);
            }
        }
    return most_ns > ONE_RANKS_SHARE * stretch->excess_ns;
}

void detect_uneven_load(struct search *search)
{
    const struct judged_job *job = search->job;
    const struct series leads = search_series(search, search->excess_ns);
    struct slowdown slow = {.cause = CAUSE_LOAD_IMBALANCE,
                            .subject = SUBJECT_LOAD,
                            .share = SHARE_WORK,
                            .put_right = even_out_ranks};

    /* There a rank's work is unknown, or is hidden whenever its host is ahead of the others. */
    if (search->has_unwatched_devices || search->baselines[0].is_launch_bound)
        return;
    memset(search->excess_ns, 0, search->count * sizeof(double));
    for (size_t i = 0; i < search->count; i++)
        for (size_t k = 0; k < job->role_count; k++) {
            double mean_ns = mean_work_ns(search, &job->roles[k], i);

            BUFFER_EACH(const uint32_t, rank, &job->roles[k].members) {
                double lead_ns = row_work_ns(search_row(search, *rank, i)) - mean_ns;

                search->excess_ns[i] = MAX(search->excess_ns[i], lead_ns);
            }
        }
    size_t first = series_count_usual(leads, LEAST_IMBALANCE_SHARE * search->usual_ns);
    first = first == search->count ? 0 : first;
    if (search->count - first < BRIEF_STEPS ||
        series_mean(series_part(leads, first, search->count)) < LEAST_SHARE * search->usual_ns)
        return;
    slow.stretch = stretch_of(search, search->excess_ns, first, search->count);
    slow.stretch.period = 0;
    slow.stretch.is_rising = false;
    if (is_one_ranks_work(search, &slow.stretch))
        return;
    for (size_t k = 0; k < job->role_count; k++)
        search->values[k] = turnover_of(search, &job->roles[k], &slow.stretch);
    for (uint32_t r = 0; r < job->stepping_count; r++)
        if (search->values[job->rank_roles[r]] >= LEAST_TURNOVER)
            verdict_append(search->verdict, &slow.members, &r, sizeof(r));
    if (!slow.members.size)
        return;
    /* Amid such noise, some rank has a long run of large batches by chance. */
    BUFFER_EACH(struct slowdown, other, &search->slowdowns)
        other->is_dropped |= other->subject == SUBJECT_RANKS && share_is_work(other->share) &&
                             other->stretch.excess_ns < 2 * slow.stretch.excess_ns &&
                             2 * stretches_overlap(&other->stretch, &slow.stretch) >
                                 stretch_length(&other->stretch) &&
                             other->stretch.worst_ns < LEAST_Z_SCORE * slow.stretch.hit_ns;
    search_add(search, &slow, search->excess_ns);
}
