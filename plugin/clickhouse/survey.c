/*
 * The queries, in SQL that ClickHouse 18.16 and today's both take. Ranks are lined up by step
 * numbers. A time is only ever compared with another of the same host.
 */
#include "plugin/clickhouse/survey.h"

#include "plugin/analysis/verdict/private.h"
#include "plugin/clickhouse/window.h"

#include <inttypes.h>

#define DEFAULT_STEPS 1000
#define MAX_RANKS (1 << 20)
#define MAX_REPLY_BYTES (1024 * MIB)
/* A few ranks, on several nodes, tell cheaply which attempt is the latest. */
#define SCOUTS " AND rank IN (0, 1, 8, 16, 32, 64, 256, 1024, 4096)"

typedef void (*row_fn)(struct survey *survey, struct codec *in, void *context);

/* Frees the SQL, for which `fits` says whether there was memory. */
static int ask(struct survey *survey, struct buffer *sql, bool fits, row_fn on_row, void *context,
               error_text *error)
{
    struct buffer reply = {0};
    int result = fits && sql_printf(sql, " FORMAT RowBinary") ? 0 : fail_memory(error);
    struct codec in;

    if (!result)
        result = clickhouse_query(
            survey->server,
            &(struct clickhouse_query){.sql = sql->data, .max_bytes = MAX_REPLY_BYTES}, &reply,
            error);
    in = codec_reader(&reply);
    while (!result && codec_has_more(&in))
        on_row(survey, &in, context);
    if (!result && in.has_failed)
        result = fail(error, -EBADMSG,
                      "ClickHouse's rows cannot be read, or are too many; check that its tables "
                      "are those of schema.sql");
    buffer_free(&reply);
    buffer_free(sql);
    return result;
}

static void take_attempt(struct survey *survey, struct codec *in, void *context)
{
    struct reference *reference = context;
    uint32_t uid, attempt;

    CODEC_NUMBER(in, NULL, uid);
    CODEC_NUMBER(in, NULL, attempt);
    CODEC_NUMBER(in, NULL, reference->rank);
    CODEC_NUMBER(in, NULL, reference->pid);
    CODEC_NUMBER(in, NULL, survey->latest_ns);
    in->has_failed |= survey->latest_ns < 0 || survey->latest_ns > MAX_TIME_NS ||
                      !sql_printf(&survey->where, "job = ") ||
                      !sql_quote(&survey->where, survey->job) ||
                      !sql_printf(&survey->where, " AND uid = %u AND attempt = %u", uid, attempt);
}

static int find_attempt(struct survey *survey, const char *among, struct reference *reference,
                        error_text *error)
{
    struct buffer sql = {0};
    bool fits = sql_printf(&sql, "SELECT uid, attempt, rank, process, latest FROM (");

    for (int i = 0; i < 2; i++)
        fits &= sql_printf(&sql,
                           "%sSELECT uid, attempt, rank, argMax(pid, start_ns) AS process, "
                           "max(start_ns) AS latest FROM %s WHERE job = ",
                           i ? " UNION ALL " : "", i ? "standstills" : "steps") &&
                sql_quote(&sql, survey->job) &&
                sql_printf(&sql, "%s GROUP BY uid, attempt, rank", among);
    return ask(survey, &sql, fits && sql_printf(&sql, ") ORDER BY latest DESC LIMIT 1"),
               take_attempt, reference, error);
}

static void take_reference_step(struct survey *survey, struct codec *in, void *context)
{
    struct reference *reference = context;
    struct reference_step step;

    CODEC_NUMBER(in, NULL, step.number);
    CODEC_NUMBER(in, NULL, step.start_ns);
    CODEC_NUMBER(in, NULL, step.wall_ns);
    in->has_failed |= step.start_ns < 0 || step.start_ns > MAX_TIME_NS ||
                      !buffer_append(&reference->steps, &step, sizeof(step));
}

/* One rank's latest steps, back to where its process or its count began, are the window. */
static int find_window(struct survey *survey, struct reference *reference, error_text *error)
{
    struct buffer sql = {0};
    bool fits =
        sql_printf(&sql,
                   "SELECT step, start_ns, wall_ns FROM steps WHERE %s AND rank = %u AND pid = %u "
                   "AND start_ns >= %" PRId64 " ORDER BY start_ns DESC LIMIT %d",
                   TEXT(survey->where), reference->rank, reference->pid,
                   survey->last_ns ? survey->latest_ns - survey->last_ns : 0,
                   survey->last_ns ? MAX_STEPS : DEFAULT_STEPS);
    int result = ask(survey, &sql, fits, take_reference_step, reference, error);
    const struct reference_step *steps = reference->steps.data;
    size_t count = BUFFER_COUNT(&reference->steps, struct reference_step), kept = count > 0;

    while (kept < count && (steps[kept].number < steps[kept - 1].number ||
                            steps[kept].start_ns == steps[kept - 1].start_ns))
        kept++;
    reference->steps.size = kept * sizeof(*steps);
    survey->has_steps = kept;
    survey->first_step = kept ? steps[kept - 1].number : 0;
    survey->from_ns = kept ? steps[kept - 1].start_ns : survey->latest_ns;
    return result;
}

/* NULL if the rank has a later process. A rank that is run again keeps its job and attempt. */
static struct surveyed_rank *take_rank(struct survey *survey, struct codec *in, int64_t *start_ns)
{
    struct surveyed_rank given = {0}, *rank;
    uint32_t world_size;

    CODEC_NUMBER(in, NULL, given.rank);
    CODEC_NUMBER(in, NULL, given.pid);
    CODEC_TEXT(in, NULL, given.host);
    CODEC_NUMBER(in, NULL, world_size);
    CODEC_NUMBER(in, NULL, *start_ns);
    rank = *start_ns >= 0 && *start_ns <= MAX_TIME_NS && given.rank < MAX_RANKS
               ? table_get(&survey->ranks, &given.rank, sizeof(given.rank), sizeof(*rank), SIZE_MAX)
               : NULL;
    in->has_failed |= !rank;
    if (!rank || *start_ns < rank->seen_ns)
        return NULL;
    given.entry = rank->entry;
    if (rank->pid != given.pid)
        *rank = given;
    rank->seen_ns = *start_ns;
    rank->world_size = MIN(world_size, MAX_RANKS);
    return rank;
}

static void take_stepping_rank(struct survey *survey, struct codec *in, void *context)
{
    struct surveyed_rank spare, *rank;
    int64_t start_ns;

    rank = take_rank(survey, in, &start_ns);
    rank = rank ? rank : &spare;
    rank->has_steps = true;
    rank->last_start_ns = start_ns;
    CODEC_NUMBER(in, NULL, rank->last_step);
    CODEC_NUMBER(in, NULL, rank->busy_ns);
    CODEC_NUMBER(in, NULL, rank->stall_ns);
    CODEC_NUMBER(in, NULL, rank->running_ns);
    CODEC_NUMBER(in, NULL, rank->arrival_ns);
}

static void take_standing_rank(struct survey *survey, struct codec *in, void *context)
{
    struct surveyed_rank spare, *rank;
    int64_t start_ns;

    rank = take_rank(survey, in, &start_ns);
    rank = rank && start_ns > rank->last_start_ns ? rank : &spare;
    CODEC_TEXT(in, NULL, rank->state);
    CODEC_NUMBER(in, NULL, rank->still_step);
    CODEC_NUMBER(in, NULL, rank->progress);
    CODEC_NUMBER(in, NULL, rank->still_ns);
}

static int find_ranks(struct survey *survey, const char *among, error_text *error)
{
    static const char *const columns[] = {
        ("argMax(step, start_ns), avg(busy_ns), avg(stall_ns), avg(running_ns), avg(arrival_ns) "
         "FROM steps"),
        ("argMax(state, start_ns + wall_ns), argMax(step, start_ns + wall_ns), "
         "argMax(arraySum(collective_last_seqs), start_ns + wall_ns), argMax(wall_ns, start_ns + "
         "wall_ns) FROM standstills"),
    };
    int result = 0;

    for (int i = 0; i < 2 && !result; i++) {
        struct buffer sql = {0};
        bool fits = sql_printf(&sql,
                               "SELECT rank, pid, any(host), any(world_size), max(start_ns), %s "
                               "WHERE %s AND %s GROUP BY rank, pid",
                               columns[i], TEXT(survey->where), among);

        result = ask(survey, &sql, fits, i ? take_standing_rank : take_stepping_rank, NULL, error);
    }
    return result;
}

/* Returns whether the latest run states its size. Ranks beyond that are from a larger one before.
 */
static bool find_world(struct survey *survey, const struct reference *reference)
{
    const struct surveyed_rank *latest =
        table_find(&survey->ranks, &reference->rank, sizeof(uint32_t));
    uint32_t stated = latest && latest->world_size > latest->rank ? latest->world_size : 0;

    survey->world_size = stated;
    TABLE_EACH(surveyed_rank, rank, &survey->ranks)
        if (stated && rank->rank >= stated)
            table_remove(&survey->ranks, rank);
        else
            survey->world_size = MAX(survey->world_size, rank->rank + 1);
    return stated;
}

/* A rank that is not found at once has a clock that is far behind, or a node that fell silent. */
static int take_roll(struct survey *survey, const struct reference *reference, error_text *error)
{
    struct buffer among = {0};
    int result = sql_printf(&among, "start_ns >= %" PRId64, survey->from_ns - USUAL_SKEW_NS)
                     ? find_ranks(survey, among.data, error)
                     : fail_memory(error);
    bool fits = true, is_stated = find_world(survey, reference);

    among.size = 0;
    for (uint32_t rank = 0, first = 0, runs = 0; rank <= survey->world_size && runs < 256; rank++)
        if (rank == survey->world_size || table_find(&survey->ranks, &rank, sizeof(rank))) {
            if (first < rank)
                fits &= sql_printf(&among, "%srank BETWEEN %u AND %u", runs++ ? " OR " : "(", first,
                                   rank - 1);
            first = rank + 1;
        }
    if (!is_stated)
        fits &= sql_printf(&among, "%srank BETWEEN %u AND %u", among.size ? " OR " : "(",
                           survey->world_size, MAX_RANKS - 1);
    if (!result && among.size)
        result = fits && sql_printf(&among, ")") ? find_ranks(survey, among.data, error)
                                                 : fail_memory(error);
    buffer_free(&among);
    return result;
}

static void take_runs(struct survey *survey, struct codec *in, void *context)
{
    int64_t *times_ns = context;

    CODEC_NUMBER(in, NULL, times_ns[0]);
    CODEC_NUMBER(in, NULL, times_ns[1]);
}

/* A rank whose rows end when the reference's earlier process's did has none of the latest run. */
static int drop_earlier_run(struct survey *survey, const struct reference *reference,
                            error_text *error)
{
    struct buffer sql = {0};
    int64_t times_ns[2] = {0}, ended_ns, began_ns;
    bool fits = sql_printf(&sql,
                           "SELECT maxIf(start_ns, pid != %u), minIf(start_ns, pid = %u) FROM "
                           "(SELECT pid, start_ns FROM steps WHERE %s AND rank = %u UNION ALL "
                           "SELECT pid, start_ns FROM standstills WHERE %s AND rank = %u)",
                           reference->pid, reference->pid, TEXT(survey->where), reference->rank,
                           TEXT(survey->where), reference->rank);
    int result = ask(survey, &sql, fits, take_runs, times_ns, error);

    ended_ns = times_ns[0];
    began_ns = times_ns[1];
    TABLE_EACH(surveyed_rank, rank, &survey->ranks)
        if (ended_ns > 0 && rank->seen_ns < began_ns && rank->seen_ns - ended_ns < USUAL_SKEW_NS &&
            ended_ns - rank->seen_ns < USUAL_SKEW_NS &&
            rank->seen_ns - ended_ns < began_ns - rank->seen_ns)
            table_remove(&survey->ranks, rank);
    find_world(survey, reference);
    return result;
}

static bool put_window(const struct survey *survey, struct buffer *sql)
{
    return sql_printf(sql,
                      " WHERE %s AND start_ns >= %" PRId64 " AND step BETWEEN %" PRIu64
                      " AND %" PRIu64 " AND %s",
                      TEXT(survey->where), survey->from_ns, survey->first_step, survey->last_step,
                      TEXT(survey->lap));
}

static void take_step(struct survey *survey, struct codec *in, void *context)
{
    struct surveyed_step *step;
    uint64_t number;

    CODEC_NUMBER(in, NULL, number);
    step = table_get(&survey->steps, &number, sizeof(number), sizeof(*step), MAX_RANKS);
    in->has_failed |= !step;
    if (!step)
        return;
    step->number = number;
    CODEC_NUMBER(in, NULL, step->rows);
    CODEC_NUMBER(in, NULL, step->incomplete);
    CODEC_NUMBER(in, NULL, step->mean_busy_ns);
    CODEC_NUMBER(in, NULL, step->most_busy_ns);
    CODEC_NUMBER(in, NULL, step->rank);
    CODEC_NUMBER(in, NULL, step->stall_ns);
    CODEC_TEXT(in, NULL, step->stall_cause);
}

static int compare_ranks(struct survey *survey, error_text *error)
{
    struct buffer sql = {0};
    bool fits =
        sql_printf(&sql,
                   "SELECT step, count(), countIf(bitAnd(flags, %d) != 0), avg(busy_ns), "
                   "toFloat64(max(busy_ns)), argMax(rank, busy_ns), "
                   "toFloat64(argMax(stall_ns, busy_ns)), argMax(stall_cause, busy_ns) FROM steps",
                   ROW_IS_UNSOUND | ROW_HAS_GAP | ROW_LACKS_SCHEDULER | ROW_LACKS_MEMORY) &&
        put_window(survey, &sql) && sql_printf(&sql, " GROUP BY step");

    return ask(survey, &sql, fits, take_step, NULL, error);
}

static int line_up(struct survey *survey, struct reference *reference, error_text *error)
{
    int result = find_window(survey, reference, error);

    if (!result)
        result = take_roll(survey, reference, error);
    if (!result)
        result = drop_earlier_run(survey, reference, error);
    return result || !survey->has_steps || window_close(survey, reference) ? result
                                                                           : fail_memory(error);
}

/* A node that fell silent long ago still has the latest rows, if its clock is ahead. */
static bool replace_reference(struct survey *survey, struct reference *reference)
{
    const struct surveyed_rank *old =
                                   table_find(&survey->ranks, &reference->rank, sizeof(uint32_t)),
                               *latest = NULL;

    TABLE_EACH(surveyed_rank, rank, &survey->ranks)
        if (rank_is_compared(rank) && (!latest || rank->seen_ns > latest->seen_ns))
            latest = rank;
    if (!old || !old->is_stale || !latest)
        return false;
    reference->rank = latest->rank;
    reference->pid = latest->pid;
    survey->latest_ns = latest->seen_ns;
    reference->steps.size = survey->lap.size = 0;
    table_clear(&survey->ranks);
    return true;
}

int survey_take(struct survey *survey, error_text *error)
{
    struct reference reference = {0};
    int result = find_attempt(survey, SCOUTS, &reference, error);

    if (!result && !survey->where.size)
        result = find_attempt(survey, "", &reference, error);
    if (result || !survey->where.size)
        return result;
    result = line_up(survey, &reference, error);
    if (!result && replace_reference(survey, &reference))
        result = line_up(survey, &reference, error);
    if (!result && survey->has_steps)
        result = compare_ranks(survey, error);
    buffer_free(&reference.steps);
    return result;
}

static struct account *find_account(void *context, const struct rankscope_trainer *trainer)
{
    struct surveyed_rank *rank =
        table_find(&((struct survey *)context)->ranks, &trainer->rank, sizeof(uint32_t));

    if (rank && !rank->account && (rank->account = account_new(trainer)))
        rank->account->lacks_ending = true;
    return rank ? rank->account : NULL;
}

static void take_row(struct survey *survey, struct codec *in, void *table)
{
    rows_take(in, *(const enum row_table *)table, find_account, survey);
}

static bool is_wanted(const struct surveyed_rank *rank, enum row_table table)
{
    return rank->is_chosen && (table == TABLE_STEPS ? rank_is_compared(rank) : *rank->state);
}

/* The list of ranks alone spares the reading of the other columns for their neighbours. */
static int fetch_table(struct survey *survey, enum row_table table, error_text *error)
{
    struct buffer sql = {0}, ranks = {0}, processes = {0};
    bool fits = true, is_steps = table == TABLE_STEPS;

    TABLE_EACH(surveyed_rank, rank, &survey->ranks)
        if (is_wanted(rank, table))
            fits &= sql_printf(&ranks, "%s%u", ranks.size ? ", " : "", rank->rank) &&
                    sql_printf(&processes, "%s%" PRIu64, processes.size ? ", " : "",
                               (uint64_t)rank->rank << 32 | rank->pid);
    if (fits && !ranks.size)
        return 0;
    fits = fits && sql_printf(&sql, "SELECT ") && rows_put_columns(&sql, table) &&
           sql_printf(&sql, " FROM %s PREWHERE rank IN (%s)", is_steps ? "steps" : "standstills",
                      TEXT(ranks)) &&
           (is_steps ? put_window(survey, &sql)
                     : sql_printf(&sql, " WHERE %s", TEXT(survey->where))) &&
           sql_printf(&sql, " AND rank * 4294967296 + pid IN (%s) ORDER BY rank, start_ns%s",
                      TEXT(processes), is_steps ? "" : " DESC, wall_ns DESC LIMIT 1 BY rank");
    buffer_free(&ranks);
    buffer_free(&processes);
    return ask(survey, &sql, fits, take_row, &table, error);
}

int survey_fetch(struct survey *survey, error_text *error)
{
    int result = survey->has_steps ? fetch_table(survey, TABLE_STEPS, error) : 0;

    return result ? result : fetch_table(survey, TABLE_STANDSTILLS, error);
}

void survey_free(struct survey *survey)
{
    buffer_free(&survey->where);
    buffer_free(&survey->lap);
    table_clear(&survey->ranks);
    table_clear(&survey->steps);
}
