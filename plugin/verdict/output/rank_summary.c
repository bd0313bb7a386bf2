/* Adds up a rank's steps, and finds whether a finding blames it. */
#include "plugin/verdict/output/rank_summary.h"

#include "plugin/verdict/support.h"

int64_t rank_summary_busy_ns(const struct step_row *row)
{
    int64_t peers_ns = row->parts[PART_PEER_WAIT];

    /* SHARE_PEERS also includes the device's transfers, but is only a float. So use the exact
     * integer part unless the two differ. */
    if (row->shares[SHARE_PEERS] != (float)peers_ns)
        peers_ns = (int64_t)row->shares[SHARE_PEERS];
    return MAX(0, row->wall_ns - peers_ns);
}

int64_t rank_summary_device_ns(const struct step_row *row)
{
    if (row->shares[SHARE_KERNELS] <= 0)
        return 0;
    return MIN(whole_ns(row->shares[SHARE_KERNELS] + row->shares[SHARE_UNTIMED]), row->wall_ns);
}

void rank_summary_add(struct rank_summary *summary, const struct step_row *row)
{
    summary->step_count++;
    summary->wall_ns = MIN(summary->wall_ns + row->wall_ns, MAX_TIME_NS);
    summary->busy_ns = MIN(summary->busy_ns + rank_summary_busy_ns(row), MAX_TIME_NS);
    summary->device_ns = MIN(summary->device_ns + rank_summary_device_ns(row), MAX_TIME_NS);
    for (int part = 0; part < PART_COUNT; part++)
        summary->parts[part] = MIN(summary->parts[part] + row->parts[part], MAX_TIME_NS);
}

static enum blame blame_in(const struct finding *finding, const struct rank_steps *rank_steps)
{
    if (finding->rank == rank_steps)
        return BLAME_NAMED;
    BUFFER_EACH(const uint32_t, rank, &finding->ranks)
        if (*rank == rank_steps->trainer.rank)
            return BLAME_HIT;
    return BLAME_NONE;
}

struct rank_summary rank_summary_of(const struct verdict *verdict, const struct judged_job *job,
                                    const struct rank_steps *rank_steps, int64_t since_ns)
{
    struct rank_summary summary = {.rank_steps = rank_steps};
    size_t rank = 0;

    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job && blame_in(finding, rank_steps) > summary.blame) {
            summary.blame = blame_in(finding, rank_steps);
            summary.cause = finding->cause;
        }
    while (rank < job->stepping_count && job->stepping[rank] != rank_steps)
        rank++;
    for (size_t step = 0; rank < job->stepping_count && step < job->step_count; step++)
        if (job->uses[step] == STEP_JUDGED && job_row(job, rank, step)->start_ns >= since_ns)
            rank_summary_add(&summary, job_row(job, rank, step));
    if (!summary.step_count)
        BUFFER_EACH(const struct step_row, row, &rank_steps->steps)
            rank_summary_add(&summary, row);
    return summary;
}

int rank_summary_order(const void *left, const void *right)
{
    const struct rank_summary *a = left, *b = right;

    return ORDER_BY(ORDER(b->blame, a->blame), ORDER(b->busy_ns / (int64_t)MAX(b->step_count, 1),
                                                     a->busy_ns / (int64_t)MAX(a->step_count, 1)));
}

void verdict_each_line_of(const struct verdict *verdict, const struct judged_job *job,
                          verdict_line_fn on_line, void *context)
{
    struct verdict view = *verdict;

    /* A job's notes are contiguous, so the view can point into the verdict's array. */
    view.notes = (struct buffer){0};
    BUFFER_EACH(struct verdict_note, note, &verdict->notes)
        if (note->job == job) {
            view.notes.data = view.notes.data ? view.notes.data : note;
            view.notes.size = (size_t)((char *)(note + 1) - (char *)view.notes.data);
        }
    view.jobs = (struct buffer){.data = &job, .size = sizeof(void *)};
    verdict_each_line(&view, on_line, context);
}
