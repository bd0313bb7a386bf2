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
        follow_last_rank(job, step);
        if (step && !job_row(job, 0, step)->follows_dropped)
            allow_for_head_starts(job, step);
    }
    return 2 * unwatched > search->count;
}
