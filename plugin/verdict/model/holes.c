/* Finds the steps and time that are missing between a rank's records, with no Gap record. */
#include "plugin/verdict/private.h"
#include "plugin/verdict/window.h"

#include <inttypes.h>

/*
 * Neither sign is enough alone. A trainer may set its step's number, and a host's clock may be set
 * forward.
 */
static int64_t hole_between(const struct step_row *before, const struct step_row *row)
{
    int64_t between_ns = row->start_ns - (before->start_ns + before->wall_ns);

    if (row->number == before->number + 1 || row->follows_dropped)
        return 0;
    return between_ns > MIN(before->wall_ns, row->wall_ns) / 10 ? between_ns : 0;
}

/* The rank's finished steps, and then the one in progress. */
static const struct step_row *row_at(const struct rank_steps *rank, size_t index)
{
    return index < rank_steps_count(rank) ? rank_steps_at(rank, index) : &rank->tail;
}

static size_t row_count(const struct rank_steps *rank)
{
    return rank_steps_count(rank) + (rank->tail.wall_ns > 0);
}

bool step_touches_hole(const struct judged_job *job, size_t step)
{
    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct step_row *row = job_row(job, r, step);

        if (row->hole_ns)
            return true;
        /* Its ranks may wait for one that was late in the step before, which is not there. */
        if (row != rank_steps_at(job->stepping[r], 0) && hole_between(row - 1, row))
            return true;
    }
    return false;
}

static error_text text_of_hole(const struct step_row *before, const struct step_row *row)
{
    int64_t between_ns = before ? hole_between(before, row) : 0;
    error_text text;

    if (!between_ns)
        error_format(&text, "%s of step %" PRIu64, TIME(row->hole_ns), row->number);
    else if (row->number <= before->number)
        error_format(&text, "%s between steps %" PRIu64 " and %" PRIu64, TIME(between_ns),
                     before->number, row->number);
    else if (row->number == before->number + 2)
        error_format(&text, "step %" PRIu64 " (%s)", before->number + 1, TIME(between_ns));
    else
        error_format(&text, "steps %" PRIu64 " to %" PRIu64 " (%s)", before->number + 1,
                     row->number - 1, TIME(between_ns));
    return text;
}

/* Describes the first in `first`, unless that is NULL. */
static size_t count_holes(const struct rank_steps *rank, error_text *first)
{
    size_t count = 0;

    for (size_t i = 0; i < row_count(rank); i++) {
        const struct step_row *row = row_at(rank, i), *before = NULL;

        if (i)
            before = row_at(rank, i - 1);
        if (!row_is_in_window(rank, row))
            continue;
        if (!row->hole_ns && !(before && hole_between(before, row)))
            continue;
        if (first && !count)
            *first = text_of_hole(before, row);
        count++;
    }
    return count;
}

bool holes_note(struct verdict *verdict, const struct judged_job *job)
{
    struct buffer ranks = {0};
    error_text first = {""}, others = {""};
    size_t most = 0;

    for (size_t r = 0; r < job->rank_count; r++) {
        size_t count = count_holes(job->ranks[r], most ? NULL : &first);

        if (count)
            verdict_append(verdict, &ranks, &job->ranks[r]->trainer.rank, sizeof(uint32_t));
        most = MAX(most, count);
    }
    if (most > 1)
        error_format(&others, ", and %zu more after it", most - 1);
    if (most)
        verdict_note(verdict, job, "rank%s %s: the records have a hole: %s%s",
                     ranks.size > sizeof(uint32_t) ? "s" : "", text_of_ranks(&ranks).text,
                     first.text, others.text);
    buffer_free(&ranks);
    return most > 0;
}
