/* Has the database reduce the window's rows to a line for each step, and a row for each rank. */
#include "plugin/clickhouse/sums.h"

#include "plugin/clickhouse/window.h"

#include <inttypes.h>

#define MAX_STEP_NUMBERS (1 << 20)
/* The mean rows are of so many of the latest rows, but of at least so many steps. */
#define SUMMED_ROWS 2000000
#define MIN_SUMMED_STEPS 20
/* A job's first steps, which may be slow for no fault. */
#define WARM_UP_STEPS 10
/* The steps in which a rank's rise is measured. */
#define RECENT_STEPS 10

static void take_extreme(struct codec *in, struct step_extreme *extreme)
{
    CODEC_NUMBER(in, NULL, extreme->mean_ns);
    CODEC_NUMBER(in, NULL, extreme->most_ns);
    CODEC_NUMBER(in, NULL, extreme->rank);
}

static void take_step(struct job_summary *summary, struct codec *in, void *context)
{
    uint64_t number;

    CODEC_NUMBER(in, NULL, number);
    struct summary_step *step =
        table_get(&summary->steps, &number, sizeof(number), sizeof(*step), MAX_STEP_NUMBERS);
    in->has_failed |= !step;
    if (!step)
        return;
    step->number = number;
    CODEC_NUMBER(in, NULL, step->rows);
    CODEC_NUMBER(in, NULL, step->rank_sum);
    CODEC_NUMBER(in, NULL, step->incomplete);
    take_extreme(in, &step->busy);
    take_extreme(in, &step->stall);
}

int sums_of_steps(struct job_summary *summary, error_text *error)
{
    struct buffer sql = {0};
    bool ok =
        sql_printf(&sql,
                   "SELECT step, count(), sum(rank), countIf(bitAnd(flags, %d) != 0), "
                   "avg(busy_ns), toFloat64(max(busy_ns)), argMax(rank, busy_ns), "
                   "avg(stall_ns), toFloat64(max(stall_ns)), argMax(rank, stall_ns) FROM steps",
                   ROW_IS_UNSOUND | ROW_HAS_GAP | ROW_LACKS_SCHEDULER | ROW_LACKS_MEMORY) &&
        window_put(summary, &sql, summary->first_step) && sql_printf(&sql, " GROUP BY step");

    return job_summary_ask(summary, &sql, ok, take_step, NULL, error);
}

/* The first of the window's last `count` steps, or a later one to leave out the warm-up. */
static uint64_t first_of_last(const struct job_summary *summary, uint64_t count)
{
    uint64_t first = MIN(summary->first_step, summary->last_step);
    uint64_t warm = MIN(WARM_UP_STEPS, first + (summary->last_step - first + 1) / 3);

    return MAX(MAX(first, warm), summary->last_step - MIN(summary->last_step, count - 1));
}

static void take_peak(struct job_summary *summary, struct codec *in, void *context)
{
    struct summary_rank unknown, *rank;
    uint32_t number;

    CODEC_NUMBER(in, NULL, number);
    rank = job_summary_rank(summary, number);
    rank = rank ? rank : &unknown;
    CODEC_NUMBER(in, NULL, rank->peak_ns);
    CODEC_NUMBER(in, NULL, rank->rise_ns);
}

static int find_peaks(struct job_summary *summary, error_text *error)
{
    struct buffer sql = {0};
    bool ok = sql_printf(&sql,
                         "SELECT rank, max(busy_ns) - avg(busy_ns), "
                         "avgIf(busy_ns, step >= %" PRIu64 ") - avg(busy_ns) FROM steps",
                         first_of_last(summary, RECENT_STEPS)) &&
              window_put(summary, &sql, first_of_last(summary, UINT64_MAX)) &&
              sql_printf(&sql, " GROUP BY rank");

    return job_summary_ask(summary, &sql, ok, take_peak, NULL, error);
}

#define MEANS "CAST(avgForEach($) AS Array(Float32))"

/* The first entry that begins a column's name applies. What the sums do not need is not read. */
static const struct reduction {
    const char *prefix;
    const char *sql; /* "$" stands for the column */
} reductions[] = {
    {"rank", "$"},
    {"pid", "$"},
    {"layout", "$"},
    {"job", "''"},
    {"host", "''"},
    {"uid", "any($)"},
    {"attempt", "toUInt32(0)"},
    {"world_size", "toUInt32(0)"},
    {"tid", "any($)"},
    {"step", "max($)"},
    {"wall_ns", "toInt64(avg($))"},
    {"busy_ns", "toFloat32(0)"},
    {"stall_ns", "toFloat32(0)"},
    {"stall_cause", "''"},
    {"kernels", "toUInt32(avg($))"},
    {"calls", "toUInt32(avg($))"},
    {"flags", "bitAnd(groupBitOr($), 12)"},
    {"share_names", "any($)"},
    {"shares_ns", MEANS},
    {"arrival_ns", "toFloat32(avg($))"},
    {"profiled_ns", "toFloat32(avg($))"},
    {"effort_ns", "toFloat32(0)"},
    {"group_names", "any($)"},
    {"group_", "emptyArrayString()"},
    {"collectives_ns", MEANS},
    {"segment_start", MEANS},
    {"segment_end", MEANS},
    {"segment_", "any($)"},
    {"lead_", "emptyArrayUInt8()"},
    {"", "toInt64(0)"},
};

_Static_assert((ROW_LACKS_SCHEDULER | ROW_LACKS_MEMORY) == 12, "the flags of a mean row");

/* Appends an expression of the same type for each column of `steps`. */
static bool put_mean_row(struct buffer *sql)
{
    struct buffer names = {0};
    bool ok = rows_put_columns(&names, TABLE_STEPS) && buffer_append(&names, "", 1);
    char *rest = NULL;

    for (char *name = ok ? strtok_r(names.data, ", ", &rest) : NULL; name;
         name = strtok_r(NULL, ", ", &rest)) {
        const struct reduction *how = reductions;

        while (strncmp(name, how->prefix, strlen(how->prefix)) != 0)
            how++;
        int length = (int)strcspn(how->sql, "$");
        ok &= sql_printf(sql, "%s%.*s", name == names.data ? "" : ", ", length, how->sql);
        if (how->sql[length])
            ok &= sql_printf(sql, "%s%s", name, how->sql + length + 1);
    }
    buffer_free(&names);
    return ok;
}

static int find_mean(void *context, const struct rankscope_trainer *given,
                     const struct step_row *row, struct rank_steps **out)
{
    const struct job_summary *summary = context;
    struct summary_rank *rank = job_summary_rank(summary, given->rank);
    struct rankscope_trainer trainer = *given;

    if (!rank || rank->pid != given->pid || !rank_is_compared(rank) || rank->mean)
        return 0;
    trainer.job = summary->job;
    trainer.host = rank->host;
    *out = rank->mean = rank_steps_new(&trainer);
    return rank->mean ? 0 : -ENOMEM;
}

static void take_mean(struct job_summary *summary, struct codec *in, void *reader)
{
    rows_take(reader, in, TABLE_STEPS);
}

/*
 * Where a rank's steps differ in their segments, only those of the commonest layout are summed. The
 * rows come in order of rank, as the verdict walks through memory much faster then.
 */
static int find_means(struct job_summary *summary, error_text *error)
{
    uint64_t step_count = MAX(MIN_SUMMED_STEPS, SUMMED_ROWS / MAX(summary->world_size, 1));
    struct row_reader reader = {.find = find_mean, .context = summary};
    struct buffer sql = {0};
    bool ok =
        sql_printf(&sql, "SELECT ") && put_mean_row(&sql) && sql_printf(&sql, " FROM steps") &&
        window_put(summary, &sql, first_of_last(summary, step_count)) &&
        sql_printf(&sql, " GROUP BY rank, pid, layout ORDER BY rank, count() DESC, max(step) DESC "
                         "LIMIT 1 BY rank, pid");
    int result = job_summary_ask(summary, &sql, ok, take_mean, &reader, error);

    /* The mean rows stand for one step, which all ranks began together. */
    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        struct step_row *row = rank->mean ? BUFFER_LAST(&rank->mean->steps, struct step_row) : NULL;

        if (!row)
            continue;
        row->number = summary->last_step;
        row->start_ns = rank->mean->first_ns = summary->first_ns;
        rank->mean->last_ns = row->start_ns + row->wall_ns;
        rank->mean->lacks_final_state = true;
    }
    return result;
}

int sums_of_ranks(struct job_summary *summary, error_text *error)
{
    int result = find_peaks(summary, error);

    return result ? result : find_means(summary, error);
}
