/*
 * Writes the data for the step-time chart and the heat map, whose rows are ranks and columns are
 * steps. In a large job, a cell merges several of each. It then keeps the worst value, with its
 * rank and step, since a mean would hide an outlier. The JSON has no text from users, so it is safe
 * in a script element.
 */
#include "plugin/analysis/tool_output.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/output/rank_summary.h"

#include <inttypes.h>

/* The style sheet gives each row and column at least a pixel or two. */
#define MAX_ROWS 128
#define MAX_COLUMNS 500
#define PAGE_CELLS 32768
#define MIN_COLUMNS 32

/* The metrics are the ledger's parts, and then these. */
enum {
    METRIC_BUSY = PART_COUNT,
    METRIC_WALL
};

/* page.js has the same bits. */
enum mark {
    MARK_FINDING = 1,
    MARK_WARM_UP = 2,
    MARK_PAUSE = 4,
    MARK_LOST = 8
};

struct grid {
    FILE *out;
    const struct verdict *verdict;
    const struct judged_job *job;
    const uint32_t *order;          /* the ranks, role by role */
    size_t row_ranks, column_steps; /* ranks per row, steps per column; the last may have fewer */
};

static void put_item(FILE *out, bool is_first, uint64_t value)
{
    json_raw(out, is_first ? "" : ",");
    json_number(out, value);
}

static uint64_t microseconds(int64_t ns)
{
    return ((uint64_t)MAX(ns, 0) + US_NS / 2) / US_NS;
}

static int64_t value_ns(const struct step_row *row, int metric)
{
    if (metric < PART_COUNT)
        return row->parts[metric];
    return metric == METRIC_BUSY ? rank_summary_busy_ns(row) : row->wall_ns;
}

/* The rank that holds the others up is the one that waits least. */
static bool is_worse(int metric, int64_t ns, int64_t other_ns)
{
    return metric == PART_PEER_WAIT ? ns < other_ns : ns > other_ns;
}

static bool is_warm_up_or_pause(const struct judged_job *job, size_t step)
{
    return job->uses[step] == STEP_WARM_UP || job->uses[step] == STEP_PAUSE;
}

static size_t column_end(const struct grid *grid, size_t first_step)
{
    return MIN(first_step + grid->column_steps, grid->job->step_count);
}

/* A regular step is neither warm-up nor a pause. Those two would dominate a cell or a mean, so
 * callers use them only if the range has no regular step. */
static bool has_regular_step(const struct judged_job *job, size_t first, size_t end)
{
    while (first < end && is_warm_up_or_pause(job, first))
        first++;
    return first < end;
}

/* Writes a cell's worst value and, if the cell is merged, that rank's and step's offsets in it. */
static void write_cell(const struct grid *grid, int metric, size_t first_rank, size_t first_step)
{
    const struct judged_job *job = grid->job;
    size_t rank_end = MIN(first_rank + grid->row_ranks, job->stepping_count);
    size_t end = column_end(grid, first_step), worst_rank = first_rank;
    bool only_regular = has_regular_step(job, first_step, end);
    const struct step_row *worst = NULL;

    for (size_t step = first_step; step < end; step++) {
        if (only_regular && is_warm_up_or_pause(job, step))
            continue;
        for (size_t rank = first_rank; rank < rank_end; rank++) {
            const struct step_row *row = job_row(job, grid->order[rank], step);

            if (!worst || is_worse(metric, value_ns(row, metric), value_ns(worst, metric))) {
                worst = row;
                worst_rank = rank;
            }
        }
    }
    if (!worst)
        return;
    put_item(grid->out, !first_rank && !first_step, microseconds(value_ns(worst, metric)));
    if (grid->row_ranks > 1)
        put_item(grid->out, false, worst_rank - first_rank);
    if (grid->column_steps > 1)
        fprintf(grid->out, ",%" PRId64,
                (int64_t)(worst->number - job_row(job, 0, first_step)->number));
}

/* Writes the worst mean over time among the row's ranks. It reveals a rank that is always a little
 * slow, which other ranks' spikes would hide in the cells. */
static void write_row_mean(const struct grid *grid, int metric, size_t first_rank)
{
    const struct judged_job *job = grid->job;
    size_t end = MIN(first_rank + grid->row_ranks, job->stepping_count), worst_rank = first_rank;
    bool only_regular = has_regular_step(job, 0, job->step_count);
    int64_t worst_ns = 0;

    for (size_t rank = first_rank; rank < end; rank++) {
        __int128 sum_ns = 0;
        int64_t count = 0;

        for (size_t step = 0; step < job->step_count; step++)
            if (!only_regular || !is_warm_up_or_pause(job, step)) {
                sum_ns += value_ns(job_row(job, grid->order[rank], step), metric);
                count++;
            }
        int64_t mean_ns = (int64_t)(sum_ns / MAX(count, 1));
        if (rank == first_rank || is_worse(metric, mean_ns, worst_ns)) {
            worst_ns = mean_ns;
            worst_rank = rank;
        }
    }
    fprintf(grid->out, "%s[%" PRIu64 ",%zu]", first_rank ? "," : "", microseconds(worst_ns),
            worst_rank);
}

static void write_metric(const struct grid *grid, int metric, const char *name)
{
    const struct judged_job *job = grid->job;

    fprintf(grid->out, "%s\"%s\":{\"cells\":[", metric == METRIC_BUSY ? "" : ",", name);
    for (size_t rank = 0; rank < job->stepping_count; rank += grid->row_ranks)
        for (size_t step = 0; step < job->step_count; step += grid->column_steps)
            write_cell(grid, metric, rank, step);
    json_raw(grid->out, "],\"means\":[");
    for (size_t rank = 0; rank < job->stepping_count; rank += grid->row_ranks)
        write_row_mean(grid, metric, rank);
    json_raw(grid->out, "]}");
}

static bool has_part(const struct judged_job *job, int part)
{
    for (size_t i = 0; i < job->step_count * job->stepping_count; i++)
        if (job->rows[i]->parts[part])
            return true;
    return false;
}

static unsigned marks_of(const struct grid *grid, size_t step)
{
    static const unsigned by_use[] = {
        [STEP_WARM_UP] = MARK_WARM_UP, [STEP_PAUSE] = MARK_PAUSE, [STEP_UNSOUND] = MARK_LOST};
    const struct judged_job *job = grid->job;
    unsigned marks = by_use[job->uses[step]];

    for (size_t rank = 0; rank < job->stepping_count; rank++)
        marks |= job_row(job, rank, step)->has_gap ? MARK_LOST : 0;
    BUFFER_EACH(const struct finding, finding, &grid->verdict->findings)
        if (finding->job == job && step >= finding->first_index && step < finding->end_index)
            marks |= MARK_FINDING;
    return marks;
}

/* A step's time is the mean over its ranks. */
static void write_column(const struct grid *grid, size_t first)
{
    const struct judged_job *job = grid->job;
    size_t end = column_end(grid, first), slowest = first;
    __int128 sum_ns = 0, slowest_ns = 0;
    unsigned marks = 0;

    for (size_t step = first; step < end; step++) {
        __int128 wall_ns = 0;

        for (size_t rank = 0; rank < job->stepping_count; rank++)
            wall_ns += job_row(job, rank, step)->wall_ns;
        wall_ns /= (int64_t)MAX(job->stepping_count, 1);
        slowest = wall_ns > slowest_ns ? step : slowest;
        slowest_ns = MAX(slowest_ns, wall_ns);
        sum_ns += wall_ns;
        marks |= marks_of(grid, step);
    }
    fprintf(grid->out, "%s{\"first\":%" PRIu64, first ? "," : "", job_row(job, 0, first)->number);
    json_number_member(grid->out, "last", job_row(job, 0, end - 1)->number);
    json_number_member(grid->out, "mean", microseconds((int64_t)(sum_ns / MAX(end - first, 1))));
    json_number_member(grid->out, "max", microseconds((int64_t)slowest_ns));
    json_number_member(grid->out, "slowest", job_row(job, 0, slowest)->number);
    json_number_member(grid->out, "marks", marks);
    json_number_member(grid->out, "hasRegularStep", has_regular_step(job, first, end));
    json_raw(grid->out, "}");
}

static void order_by_role(const struct judged_job *job, uint32_t *order)
{
    for (uint32_t rank = 0; !job->role_count && rank < job->stepping_count; rank++)
        order[rank] = rank;
    for (size_t i = 0; i < job->role_count; i++) {
        const struct buffer *members = &job->roles[i].members;

        memcpy(order, members->data, members->size);
        order += BUFFER_COUNT(members, *order);
    }
}

static void write_roles(FILE *out, const struct judged_job *job)
{
    size_t first = 0;

    json_raw(out, ",\"roles\":[");
    for (size_t i = 0; job->role_count > 1 && i < MIN(job->role_count, MAX_ROWS); i++) {
        fprintf(out, "%s{\"first\":%zu", i ? "," : "", first);
        json_text_member(out, "name", text_of_role(job, i).text);
        json_raw(out, "}");
        first += BUFFER_COUNT(&job->roles[i].members, uint32_t);
    }
    json_raw(out, "]");
}

bool grid_write(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                size_t charted_jobs)
{
    size_t row_ranks = howmany(job->stepping_count, MAX_ROWS), named = 0;
    size_t columns = PAGE_CELLS / charted_jobs / howmany(job->stepping_count, row_ranks);
    size_t column_steps = howmany(job->step_count, MIN(MAX(columns, MIN_COLUMNS), MAX_COLUMNS));
    uint32_t *order = calloc(job->stepping_count, sizeof(*order));
    const struct grid grid = {out, verdict, job, order, row_ranks, column_steps};

    if (!order)
        return false;
    order_by_role(job, order);
    fprintf(out, "{\"rowRanks\":%zu", grid.row_ranks);
    json_number_member(out, "columnSteps", grid.column_steps);
    json_number_member(out, "median", microseconds((int64_t)job->normal_ns));
    write_roles(out, job);
    json_raw(out, ",\"ranks\":[");
    for (size_t rank = 0; rank < job->stepping_count; rank++)
        put_item(out, !rank, job->stepping[order[rank]]->trainer.rank);
    json_raw(out, "],\"named\":[");
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job && finding->rank)
            put_item(out, !named++, finding->rank->trainer.rank);
    json_raw(out, "],\"columns\":[");
    for (size_t step = 0; step < job->step_count; step += grid.column_steps)
        write_column(&grid, step);
    json_raw(out, "],\"metrics\":{");
    write_metric(&grid, METRIC_BUSY, "busy");
    write_metric(&grid, METRIC_WALL, "wall");
    for (int part = 0; part < PART_COUNT; part++)
        if (has_part(job, part))
            write_metric(&grid, part, ledger_part_names[part]);
    json_raw(out, "}}");
    free(order);
    return true;
}
