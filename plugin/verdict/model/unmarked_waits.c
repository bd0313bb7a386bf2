/*
 * Finds the waits for peers that no record marks, and moves them to SHARE_PEERS. A host whose
 * collective returned at once, or that has no hook, waits in what looks like sleep or work.
 */
#include "plugin/verdict/model/slowdowns.h"

#include <math.h>

/* Takes up to `ns` from the shares in which the row exceeds the other, sleep before work. */
static void move_excess(struct step_row *row, const struct step_row *other, double ns)
{
    for (int share = SHARE_KERNELS - 1; share >= 0 && ns > 0; share--)
        ns -= share_move(row, share, SHARE_PEERS,
                         MIN(ns, row->shares[share] - (other ? other->shares[share] : 0)));
}

/* With no collective to go by, a stall is the best sign of being late, and then work. */
static double lateness_ns(const struct step_row *row)
{
    double ns = row->shares[SHARE_WORK] / 2;

    if (row->arrival_ns)
        return row->arrival_ns;
    for (int share = SHARE_KERNELS; share < SHARE_PEERS; share++)
        ns += row->shares[share];
    return ns;
}

static void follow_last_rank(const struct judged_job *job, size_t step)
{
    const struct step_row *last = job_row(job, 0, step);
    double earliest_ns = INFINITY, marked_ns = 0;

    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);

        last = lateness_ns(row) > lateness_ns(last) ? row : last;
        earliest_ns = MIN(earliest_ns, lateness_ns(row));
        marked_ns = MAX(marked_ns, row->shares[SHARE_PEERS]);
    }
    if (marked_ns > MARKED_WAIT_SHARE * (lateness_ns(last) - earliest_ns))
        return;
    for (size_t r = 0; r < job->stepping_count; r++) {
        struct step_row *row = job_row(job, r, step);
        double early_ns = last->arrival_ns ? last->arrival_ns - row->arrival_ns : INFINITY;

        move_excess(row, last, MIN(early_ns, (double)row->wall_ns) - row->shares[SHARE_PEERS]);
        if (last->arrival_ns)
            move_excess(row, NULL, early_ns - row->shares[SHARE_PEERS]);
    }
}

/* A rank that ended the last step early must wait that long in this one. */
static void allow_for_head_starts(const struct judged_job *job, size_t step)
{
    size_t last = 0;

    for (size_t r = 1; r < job->stepping_count; r++)
        if (job_row(job, r, step - 1)->wall_ns > job_row(job, last, step - 1)->wall_ns)
            last = r;
    const struct step_row *late = job_row(job, last, step);
    for (size_t r = 0; r < job->stepping_count; r++) {
        struct step_row *row = job_row(job, r, step);
        int64_t head_start_ns =
            job_row(job, last, step - 1)->wall_ns - job_row(job, r, step - 1)->wall_ns;

        move_excess(row, late,
                    (double)MIN(head_start_ns, row->wall_ns - late->wall_ns) -
                        row->shares[SHARE_PEERS]);
    }
}

/* Its peers' waits are on their devices, and nothing is known of its own device. */
static bool allow_for_unwatched_devices(const struct judged_job *job, size_t step)
{
    double least_ns = INFINITY;
    bool has_any = false;

    for (size_t r = 0; r < job->stepping_count; r++)
        if (job_row(job, r, step)->shares[SHARE_KERNELS] > 0)
            least_ns = MIN(least_ns, row_busy_ns(job_row(job, r, step)));
    for (size_t r = 0; r < job->stepping_count; r++) {
        struct step_row *row = job_row(job, r, step);
        double unclear_ns = 0;

        if (row->shares[SHARE_KERNELS] > 0)
            continue;
        for (int share = 0; share < SHARE_KERNELS; share++)
            unclear_ns += row->shares[share];
        move_excess(row, NULL, unclear_ns - least_ns);
        has_any = true;
    }
    return has_any;
}

bool unmarked_waits_find(const struct search *search)
{
    const struct judged_job *job = search->job;
    size_t unwatched = 0;

    for (size_t i = 0; i < search->count; i++) {
        size_t step = search->steps[i];

        if (step_has_device(job, step)) {
            unwatched += allow_for_unwatched_devices(job, step);
            continue;
        }
        if (job_row(job, 0, step)->shares[SHARE_UNTIMED] > 0)
            continue;
        follow_last_rank(job, step);
        if (step && !job_row(job, 0, step)->follows_dropped)
            allow_for_head_starts(job, step);
    }
    return 2 * unwatched > search->count;
}

static uint32_t find_lightest(const struct search *search, const struct role *role)
{
    uint32_t lightest = *(const uint32_t *)role->members.data;

    BUFFER_EACH(const uint32_t, rank, &role->members)
        if (search->baselines[*rank].busy_ns < search->baselines[lightest].busy_ns)
            lightest = *rank;
    return lightest;
}

static void add_echo(struct search *search, const struct role *role, double fault_ns,
                     bool has_fault)
{
    uint32_t lightest = find_lightest(search, role);
    const struct baseline *light = &search->baselines[lightest];
    struct slowdown echo = {
        .subject = SUBJECT_RANKS, .is_echo = !has_fault, .put_right = put_ranks_right};
    double most_ns = 0;

    BUFFER_EACH(const uint32_t, rank, &role->members) {
        struct baseline *base = &search->baselines[*rank];

        for (int share = 0; share < SHARE_KERNELS; share++) {
            double ns = base->shares[share] - light->shares[share];

            if (fabs(ns - fault_ns) > ECHO_SHARE * fault_ns ||
                (most_ns && share != (int)echo.share))
                continue;
            echo.share = share;
            echo.cause = share_words[share].cause;
            echo.worst = ns > most_ns ? *rank : echo.worst;
            most_ns = MAX(most_ns, ns);
            baseline_level_with(base, light);
            search->usual_rows[*rank] = search->usual_rows[lightest];
            verdict_append(search->verdict, &echo.members, rank, sizeof(*rank));
        }
    }
    if (!most_ns)
        return;
    for (size_t i = 0; i < search->count; i++)
        search->excess_ns[i] = baseline_excess_ns(search, echo.worst, echo.share, i);
    echo.stretch = stretch_of(search, search->excess_ns, 0, search->count);
    search_add(search, &echo, search->excess_ns);
}

/*
 * Where a fault has always been there, so has an unmarked wait for it, and that is then in the
 * baseline of a role's typical rank. It shows beside the role's one rank that the fault makes late.
 */
void detect_echoes(struct search *search)
{
    uint32_t faulty_role = 0;
    double fault_ns = 0;

    BUFFER_EACH(const struct slowdown, slow, &search->slowdowns) {
        double ns = slow->stretch.excess_ns / (double)stretch_length(&slow->stretch);

        if (!slow->is_dropped && 2 * stretch_length(&slow->stretch) > search->count &&
            ns > fault_ns) {
            fault_ns = ns;
            faulty_role = search->job->rank_roles[slow->worst];
        }
    }
    for (size_t i = 0; fault_ns && i < search->job->role_count; i++)
        add_echo(search, &search->job->roles[i], fault_ns, i == faulty_role);
}
