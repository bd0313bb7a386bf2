/* Finds the window, estimates each rank's clock skew, and so tells which rows are in it. */
#include "plugin/clickhouse/window.h"

#include "plugin/verdict/steps/sample.h"
#include "plugin/verdict/support.h"

#include <inttypes.h>
#include <math.h>

/* A node may be this far behind the others, besides the time between its batches. */
#define LATE_NS (30 * SECOND_NS)
#define LATE_STEPS 3
/* So many ranks with clocks of their own fit in a query. */
#define MAX_SKEWED 8192
#define WINDOW_STEPS 1000
/* The baseline is taken from so many of the latest steps. */
#define MAX_HISTORY_STEPS (1 << 20)

bool reference_put_process(struct buffer *sql, const struct reference *reference)
{
    return sql_printf(sql, "pid = %u AND attempt = %u AND host = ", reference->pid,
                      reference->attempt) &&
           sql_quote(sql, reference->host);
}

static void take_reference_step(struct job_summary *summary, struct codec *in, void *context)
{
    struct reference *reference = context;
    const struct reference_step *later = BUFFER_LAST(&reference->steps, struct reference_step);
    struct reference_step step;

    CODEC_NUMBER(in, NULL, step.number);
    CODEC_NUMBER(in, NULL, step.start_ns);
    CODEC_NUMBER(in, NULL, step.wall_ns);
    in->has_failed |= !is_time(step.start_ns);
    if (!later || later->start_ns != step.start_ns)
        in->has_failed |= !buffer_append(&reference->steps, &step, sizeof(step));
}

static bool is_in_window(const struct job_summary *summary, const struct reference_step *step,
                         size_t age)
{
    if (!summary->last_ns)
        return age < WINDOW_STEPS;
    return age < MAX_STEPS && step->start_ns >= summary->latest_ns - summary->last_ns;
}

static size_t count_sample(const struct reference_step *steps, size_t count, unsigned level)
{
    size_t sampled = 0;

    for (size_t i = 0; i < count; i++)
        sampled += step_is_in_sample(steps[i].number, level);
    return sampled;
}

/* Keeps what the step table would. `steps` are those before the window, the latest first. */
static bool find_baseline(struct job_summary *summary, const struct reference_step *steps,
                          size_t count)
{
    size_t between = count - MIN(count, BASELINE_FIRST_STEPS);
    unsigned level = 0;
    bool ok = true;

    while (count_sample(steps, between, level) > BASELINE_SAMPLE_STEPS)
        level++;
    summary->older_steps.size = 0;
    summary->older_ns = count ? steps[count - 1].start_ns : 0;
    for (size_t i = 0; i < count; i++)
        if (i >= between || step_is_in_sample(steps[i].number, level))
            ok &= buffer_append(&summary->older_steps, &steps[i].number, sizeof(uint64_t));
    return ok;
}

int window_find(struct job_summary *summary, struct reference *reference, error_text *error)
{
    struct buffer sql = {0};
    bool ok =
        sql_printf(&sql, "SELECT step, start_ns, wall_ns FROM steps WHERE %s AND rank = %u AND ",
                   TEXT(summary->where), reference->rank) &&
        reference_put_process(&sql, reference) &&
        sql_printf(&sql, " ORDER BY start_ns DESC LIMIT %d", MAX_HISTORY_STEPS);
    int result = job_summary_ask(summary, &sql, ok, take_reference_step, reference, error);
    const struct reference_step *steps = reference->steps.data;
    size_t count = BUFFER_COUNT(&reference->steps, struct reference_step);
    size_t in_lap = count > 0, kept = 0;

    while (in_lap < count && steps[in_lap].number < steps[in_lap - 1].number)
        in_lap++;
    while (kept < in_lap && is_in_window(summary, &steps[kept], kept))
        kept++;
    reference->steps.size = kept * sizeof(*steps);
    summary->has_steps = kept;
    summary->first_step = kept ? steps[kept - 1].number : 0;
    summary->first_ns = summary->from_ns = kept ? steps[kept - 1].start_ns : summary->latest_ns;
    if (!result && kept && !find_baseline(summary, steps + kept, in_lap - kept))
        return fail_memory(error);
    return result;
}

/* When the reference began that step, or would have at its pace. */
static double reference_time_ns(const struct reference *reference, uint64_t number, double pace_ns)
{
    const struct reference_step *steps = reference->steps.data;
    size_t low = 0, high = BUFFER_COUNT(&reference->steps, struct reference_step) - 1;

    while (low < high)
        if (steps[(low + high) / 2].number > number)
            low = (low + high) / 2 + 1;
        else
            high = (low + high) / 2;
    return (double)steps[low].start_ns + ((double)number - (double)steps[low].number) * pace_ns;
}

/*
 * An earlier epoch or run has the same step numbers. So the window's first half must begin near
 * its start, and its second half well after that, each by the rank's own clock.
 */
static bool put_lap(struct job_summary *summary, const struct reference *reference, double pace_ns,
                    double *values)
{
    const struct reference_step *steps = reference->steps.data;
    size_t total = BUFFER_COUNT(&reference->steps, struct reference_step), count = 0;
    const struct reference_step *first = &steps[total - 1], *middle = &steps[total / 2];
    double margin_ns =
        MIN((double)(middle->start_ns - first->start_ns), (double)(first - middle) * pace_ns) / 2;
    struct buffer ranks = {0}, skews = {0}, *sql = &summary->lap;
    bool ok = true;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank_is_compared(rank))
            values[count++] = rank->skew_ns;
    double usual_ns = median_of(values, count);
    count = 0;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank_is_compared(rank) && fabs(rank->skew_ns - usual_ns) > MAX(margin_ns, pace_ns) / 2)
            ok &= sql_printf(&ranks, "%s%u", count++ ? "," : "", rank->rank) &&
                  sql_printf(&skews, "%s%.1f", skews.size ? "," : "",
                             (rank->skew_ns - usual_ns) / MS_NS);
    if (count > MAX_SKEWED)
        ok &= sql_printf(sql, "1");
    else
        ok = ok &&
             (!count || sql_printf(sql, "-1e6 * transform(rank, [%s], [%s], 0.) + ", TEXT(ranks),
                                   TEXT(skews))) &&
             sql_printf(sql, "start_ns >= (step > %" PRIu64 " ? %.1f : %.1f)", middle->number,
                        (double)first->start_ns + usual_ns + margin_ns,
                        (double)first->start_ns + usual_ns - margin_ns - pace_ns);
    buffer_free(&ranks);
    buffer_free(&skews);
    return ok;
}

bool window_close(struct job_summary *summary, const struct reference *reference)
{
    size_t step_count = BUFFER_COUNT(&reference->steps, struct reference_step);
    double *values = calloc(table_count(&summary->ranks) + step_count, sizeof(double));
    int64_t first_ns = summary->from_ns;
    size_t count = 0;

    if (!values)
        return false;
    BUFFER_EACH(const struct reference_step, step, &reference->steps)
        values[count++] = (double)step->wall_ns;
    double pace_ns = MAX(median_of(values, count), 1);
    double slack = MAX(LATE_STEPS, (LATE_NS + 1.5 * (double)summary->flush_ns) / pace_ns);
    count = 0;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank->has_steps)
            values[count++] = -(double)rank->last_step;
    double usual = -median_of(values, count);
    summary->last_step = UINT64_MAX;
    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        rank->skew_ns =
            (double)rank->last_start_ns - reference_time_ns(reference, rank->last_step, pace_ns);
        /* Its peers have gone on, which they could not without it. Its node is late to say so. */
        if (rank->progress && !rank_has_ended(rank) &&
            (double)rank->still_step + LATE_STEPS < usual)
            *rank->state = '\0';
        rank->is_stale = rank->has_steps && ((double)rank->last_step < usual - slack ||
                                             (double)rank->last_step > usual + 2 * slack + 1);
        if (!rank_is_compared(rank))
            continue;
        summary->last_step = MIN(summary->last_step, rank->last_step);
        summary->from_ns =
            MIN(summary->from_ns, whole_ns(MAX(0, (double)first_ns + rank->skew_ns -
                                                      MIN(10 * pace_ns, USUAL_SKEW_NS) - pace_ns)));
    }
    bool ok = put_lap(summary, reference, pace_ns, values);
    free(values);
    return ok;
}

bool window_put(const struct job_summary *summary, struct buffer *sql, uint64_t first_step)
{
    return sql_printf(
        sql,
        " WHERE %s AND start_ns >= %" PRId64 " AND step BETWEEN %" PRIu64 " AND %" PRIu64 " AND %s",
        TEXT(summary->where), summary->from_ns, first_step, summary->last_step, TEXT(summary->lap));
}
