/* Reads the rows of a few ranks at a time, which bounds each query and each reply. */
#include "plugin/clickhouse/fetch.h"

#include "plugin/clickhouse/window.h"
#include "plugin/verdict/support.h"
#include "proto/util/bound.h"

#include <inttypes.h>

#define ROWS_AT_ONCE 100000
/* So many ranks fit in the text of a query. */
#define MAX_RANKS_AT_ONCE 4096
/* Of all groups, as each rank that is read has its own copy. */
#define MAX_MEMBERS BOUND(32 << 20, 1 << 12)

enum part_of_job {
    OLDER_STEPS,
    WINDOW_STEPS,
    STANDSTILLS
};

struct fetch {
    struct job_summary *summary;
    enum part_of_job part;
    struct row_reader reader;

    /* The next query's. */
    struct buffer ranks, processes; /* as SQL */
    size_t rank_count;
    int64_t from_ns;
};

/*
 * Other epochs may have the baseline's step numbers too. Returns false for a row of a later one,
 * and drops the rows of an earlier one.
 */
static bool is_of_baseline(const struct job_summary *summary, struct summary_rank *rank,
                           const struct step_row *row)
{
    struct rank_steps *steps = rank->rank_steps;
    const struct step_row *last = BUFFER_LAST(&steps->steps, const struct step_row);

    if (row->start_ns > rank->last_start_ns || rank->last_step < row->number)
        return false;
    if (last && row->number <= last->number && row->start_ns > last->start_ns) {
        steps->steps.size = 0;
        steps->first_ns = 0;
        steps->saw_start = false;
    }
    return true;
}

static int find_steps(void *context, const struct rankscope_trainer *trainer,
                      const struct step_row *row, struct rank_steps **out)
{
    const struct fetch *fetch = context;
    struct summary_rank *rank = job_summary_rank(fetch->summary, trainer->rank);

    if (!rank)
        return 0;
    if (!rank->rank_steps) {
        rank->rank_steps = rank_steps_new(trainer);
        if (!rank->rank_steps)
            return -ENOMEM;
        rank->rank_steps->lacks_final_state = true;
    }
    if (fetch->part != OLDER_STEPS || is_of_baseline(fetch->summary, rank, row))
        *out = rank->rank_steps;
    return 0;
}

static void take_row(struct job_summary *summary, struct codec *in, void *context)
{
    struct fetch *fetch = context;

    rows_take(&fetch->reader, in, fetch->part == STANDSTILLS ? TABLE_STANDSTILLS : TABLE_STEPS);
}

static bool put_condition(const struct fetch *fetch, struct buffer *sql)
{
    const struct job_summary *summary = fetch->summary;

    if (fetch->part == WINDOW_STEPS)
        return window_put(summary, sql, summary->first_step);
    bool ok =
        sql_printf(sql, " WHERE %s AND start_ns >= %" PRId64, TEXT(summary->where), fetch->from_ns);
    if (fetch->part == STANDSTILLS)
        return ok;
    BUFFER_EACH(const uint64_t, number, &summary->older_steps)
        ok &= sql_printf(sql, "%s%" PRIu64,
                         number == summary->older_steps.data ? " AND step IN (" : ", ", *number);
    return ok && sql_printf(sql, ")");
}

/* The list of ranks alone spares the reading of the other columns for their neighbours. */
static int ask(struct fetch *fetch, error_text *error)
{
    bool is_steps = fetch->part != STANDSTILLS;
    struct buffer sql = {0};
    bool ok = sql_printf(&sql, "SELECT ") &&
              rows_put_columns(&sql, is_steps ? TABLE_STEPS : TABLE_STANDSTILLS) &&
              sql_printf(&sql, " FROM %s PREWHERE rank IN (%s)", is_steps ? "steps" : "standstills",
                         TEXT(fetch->ranks)) &&
              put_condition(fetch, &sql) &&
              sql_printf(&sql, " AND rank * 4294967296 + pid IN (%s) ORDER BY rank, start_ns%s",
                         TEXT(fetch->processes),
                         is_steps ? "" : " DESC, wall_ns DESC, exit_ns DESC LIMIT 1 BY rank");

    fetch->ranks.size = fetch->processes.size = fetch->rank_count = 0;
    return job_summary_ask(fetch->summary, &sql, ok, take_row, fetch, error);
}

static bool add_rank(struct fetch *fetch, const struct summary_rank *rank)
{
    const char *comma = fetch->rank_count ? ", " : "";
    int64_t from_ns = rank->seen_ns;

    if (fetch->part == OLDER_STEPS)
        from_ns = whole_ns((double)fetch->summary->older_ns + rank->skew_ns) - USUAL_SKEW_NS -
                  (fetch->summary->latest_ns - fetch->summary->first_ns);
    fetch->from_ns = fetch->rank_count++ ? MIN(fetch->from_ns, from_ns) : from_ns;
    return sql_printf(&fetch->ranks, "%s%u", comma, rank->rank) &&
           sql_printf(&fetch->processes, "%s%" PRIu64, comma,
                      (uint64_t)rank->rank << 32 | rank->pid);
}

static int fetch_part(struct fetch *fetch, enum part_of_job part, bool of_chosen,
                      size_t rows_of_rank, error_text *error)
{
    size_t at_once = MIN(MAX_RANKS_AT_ONCE, 1 + ROWS_AT_ONCE / MAX(rows_of_rank, 1));
    int result = 0;

    fetch->part = part;
    for (uint32_t number = 0; !result && number < fetch->summary->world_size; number++) {
        const struct summary_rank *rank = job_summary_rank(fetch->summary, number);

        if (!rank || rank->is_chosen != of_chosen)
            continue;
        if (part == STANDSTILLS ? !*rank->state : !rank_is_compared(rank))
            continue;
        if (!add_rank(fetch, rank))
            result = fail_memory(error);
        else if (fetch->rank_count == at_once)
            result = ask(fetch, error);
    }
    return !result && fetch->rank_count ? ask(fetch, error) : result;
}

/* Returns when the rank's window begins, or 0 if it has no baseline. */
static int64_t mark_baseline(const struct job_summary *summary, struct rank_steps *rank)
{
    for (size_t i = 1; i < rank_steps_count(rank); i++) {
        struct step_row *row = rank_steps_at(rank, i);

        if (row[-1].number >= summary->first_step)
            break;
        row->follows_dropped = row->number != row[-1].number + 1;
        if (row->number >= summary->first_step)
            return rank->since_ns = row->start_ns + 1;
    }
    return 0;
}

int fetch_rows(struct job_summary *summary, bool with_all_standstills, int64_t *since_ns,
               error_text *error)
{
    struct fetch fetch = {
        .summary = summary,
        .reader = {.find = find_steps, .context = &fetch, .member_room = MAX_MEMBERS}};
    size_t older_count = BUFFER_COUNT(&summary->older_steps, uint64_t);
    uint32_t least_rank = UINT32_MAX;
    int result = 0;

    if (summary->has_steps && older_count)
        result = fetch_part(&fetch, OLDER_STEPS, true, older_count, error);
    if (!result && summary->has_steps)
        result = fetch_part(&fetch, WINDOW_STEPS, true, table_count(&summary->steps), error);
    if (!result)
        result = fetch_part(&fetch, STANDSTILLS, true, 1, error);
    /* For a hang it is enough that one rank of a group has its members. */
    fetch.reader.member_room = MIN(fetch.reader.member_room, 4 * (size_t)summary->world_size);
    if (!result && with_all_standstills)
        result = fetch_part(&fetch, STANDSTILLS, false, 1, error);
    *since_ns = 0;
    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        int64_t first_ns = rank->rank_steps ? mark_baseline(summary, rank->rank_steps) : 0;

        if (first_ns && rank->rank < least_rank) {
            least_rank = rank->rank;
            *since_ns = first_ns;
        }
    }
    buffer_free(&fetch.ranks);
    buffer_free(&fetch.processes);
    return result;
}
