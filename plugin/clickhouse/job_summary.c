/*
 * Queries a job's summary, in SQL that works from ClickHouse 18.16 on. Ranks are matched by step
 * number. A time is only ever compared with another of the same host, except to tell runs apart.
 * The attempt tells one process from another, but not one run: each node counts its own restarts.
 */
#include "plugin/clickhouse/job_summary.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/window.h"

#include <inttypes.h>

#define MAX_RANKS (1 << 20)
#define MAX_REPLY_BYTES (1024 * MIB)
/* A few ranks, on several nodes, tell cheaply which run is the latest. */
#define SCOUTS " AND rank IN (0, 1, 8, 16, 32, 64, 256, 1024, 4096)"

int job_summary_ask(struct job_summary *summary, struct buffer *sql, bool ok, summary_row_fn on_row,
                    void *context, error_text *error)
{
    struct buffer reply = {0};

    ok = ok && sql_printf(sql, " FORMAT RowBinary");
    const struct clickhouse_query query = {.sql = sql->data, .max_bytes = MAX_REPLY_BYTES};
    int result = ok ? clickhouse_query(summary->server, &query, &reply, error) : fail_memory(error);
    struct codec in = codec_reader(&reply);
    while (!result && codec_has_more(&in))
        on_row(summary, &in, context);
    if (!result && in.has_failed)
        result = fail(error, -EBADMSG,
                      "ClickHouse's rows cannot be read, or are too many; check that its tables "
                      "are those of schema.sql");
    buffer_free(&reply);
    buffer_free(sql);
    return result;
}

static void take_run(struct job_summary *summary, struct codec *in, void *context)
{
    struct reference *reference = context;
    uint32_t uid, world_size;

    CODEC_NUMBER(in, NULL, uid);
    CODEC_NUMBER(in, NULL, reference->attempt);
    CODEC_NUMBER(in, NULL, reference->rank);
    CODEC_NUMBER(in, NULL, reference->pid);
    CODEC_TEXT(in, NULL, reference->host);
    CODEC_NUMBER(in, NULL, world_size);
    CODEC_NUMBER(in, NULL, summary->latest_ns);
    in->has_failed |= summary->latest_ns < 0 || summary->latest_ns > MAX_TIME_NS ||
                      !sql_printf(&summary->where, "job = ") ||
                      !sql_quote(&summary->where, summary->job) ||
                      !sql_printf(&summary->where, " AND uid = %u", uid);
    if (world_size > reference->rank)
        in->has_failed |= !sql_printf(&summary->where, " AND world_size IN (0, %u)", world_size);
}

static int find_run(struct job_summary *summary, const char *among, struct reference *reference,
                    error_text *error)
{
    struct buffer sql = {0};
    bool ok = sql_printf(&sql, "SELECT uid, attempt, rank, process, node, size, latest FROM (");

    for (int i = 0; i < 2; i++)
        ok &= sql_printf(&sql,
                         "%sSELECT uid, attempt, rank, argMax(pid, start_ns) AS process, "
                         "argMax(host, start_ns) AS node, argMax(world_size, start_ns) AS size, "
                         "max(start_ns) AS latest FROM %s WHERE job = ",
                         i ? " UNION ALL " : "", i ? "standstills" : "steps") &&
              sql_quote(&sql, summary->job) &&
              sql_printf(&sql, "%s GROUP BY uid, attempt, rank", among);
    return job_summary_ask(summary, &sql, ok && sql_printf(&sql, ") ORDER BY latest DESC LIMIT 1"),
                           take_run, reference, error);
}

static void take_part(struct job_summary *summary, struct codec *in, void *context)
{
    CODEC_TEXT(in, NULL, summary->latest_part);
    CODEC_NUMBER(in, NULL, summary->part_count);
}

/* A Slurm job's id stands for the step that has the latest row. */
static int find_part(struct job_summary *summary, error_text *error)
{
    struct buffer sql = {0};
    bool ok = sql_printf(&sql, "SELECT argMax(job, latest), uniqExact(job) FROM (");

    /* The name has only digits and dots, so it needs no quoting. */
    for (int i = 0; i < 2; i++)
        ok &= sql_printf(&sql,
                         "%sSELECT job, max(start_ns) AS latest FROM %s "
                         "WHERE job = '%s' OR job LIKE '%s.%%' GROUP BY job",
                         i ? " UNION ALL " : "", i ? "standstills" : "steps", summary->job,
                         summary->job);
    int result =
        job_summary_ask(summary, &sql, ok && sql_printf(&sql, ")"), take_part, NULL, error);
    if (!result && summary->part_count)
        summary->job = summary->latest_part;
    return result;
}

static struct summary_rank read_process(struct codec *in)
{
    struct summary_rank process = {0};

    CODEC_NUMBER(in, NULL, process.rank);
    CODEC_NUMBER(in, NULL, process.pid);
    CODEC_NUMBER(in, NULL, process.attempt);
    CODEC_TEXT(in, NULL, process.host);
    CODEC_NUMBER(in, NULL, process.world_size);
    CODEC_NUMBER(in, NULL, process.seen_ns);
    return process;
}

static bool is_same_process(const struct summary_rank *a, const struct summary_rank *b)
{
    return a->pid == b->pid && a->attempt == b->attempt && strcmp(a->host, b->host) == 0;
}

/* NULL if the rank has a later process. */
static struct summary_rank *take_rank(struct job_summary *summary, struct codec *in,
                                      struct summary_rank given)
{
    struct summary_rank *rank = NULL;

    if (given.seen_ns >= 0 && given.seen_ns <= MAX_TIME_NS && given.rank < MAX_RANKS)
        rank = table_get(&summary->ranks, &given.rank, sizeof(given.rank), sizeof(*rank), SIZE_MAX);
    in->has_failed |= !rank;
    if (!rank || given.seen_ns < rank->seen_ns)
        return NULL;
    given.entry = rank->entry;
    if (!is_same_process(rank, &given))
        *rank = given;
    rank->seen_ns = given.seen_ns;
    rank->world_size = MIN(given.world_size, MAX_RANKS);
    return rank;
}

/* Notes if its rank has another process that made steps beside it, in the window. */
static bool check_clash(struct job_summary *summary, const struct summary_rank *given)
{
    const struct summary_rank *known = job_summary_rank(summary, given->rank);
    struct rank_clash clash = {.rank = given->rank};

    if (!known || !known->has_steps || is_same_process(known, given))
        return true;
    if (given->first_start_ns >= known->last_start_ns || known->first_start_ns >= given->seen_ns)
        return true;
    if (MIN(given->seen_ns, known->last_start_ns) < summary->from_ns)
        return true;
    memcpy(clash.hosts[0], known->host, sizeof(known->host));
    memcpy(clash.hosts[1], given->host, sizeof(given->host));
    return buffer_append(&summary->clashes, &clash, sizeof(clash));
}

static void take_stepping_rank(struct job_summary *summary, struct codec *in, void *context)
{
    struct summary_rank given = read_process(in), *rank;

    CODEC_NUMBER(in, NULL, given.first_start_ns);
    in->has_failed |= !check_clash(summary, &given);
    rank = take_rank(summary, in, given);
    rank = rank ? rank : &given;
    rank->has_steps = true;
    rank->first_start_ns = given.first_start_ns;
    rank->last_start_ns = given.seen_ns;
    CODEC_NUMBER(in, NULL, rank->last_step);
}

static void take_standing_rank(struct job_summary *summary, struct codec *in, void *context)
{
    struct summary_rank given = read_process(in), *rank = take_rank(summary, in, given);

    rank = rank && given.seen_ns > rank->last_start_ns ? rank : &given;
    CODEC_TEXT(in, NULL, rank->state);
    CODEC_NUMBER(in, NULL, rank->still_step);
    CODEC_NUMBER(in, NULL, rank->progress);
    CODEC_NUMBER(in, NULL, rank->still_ns);
}

static int find_ranks(struct job_summary *summary, const char *among, error_text *error)
{
    static const char *const columns[] = {
        "min(start_ns), argMax(step, start_ns) FROM steps",
        ("argMax(state, start_ns + wall_ns), argMax(step, start_ns + wall_ns), "
         "argMax(arraySum(collective_last_seqs), start_ns + wall_ns), argMax(wall_ns, start_ns + "
         "wall_ns) FROM standstills"),
    };
    int result = 0;

    for (int i = 0; i < 2 && !result; i++) {
        struct buffer sql = {0};
        bool ok = sql_printf(&sql,
                             "SELECT rank, pid, attempt, host, max(world_size), max(start_ns), %s "
                             "WHERE %s AND %s GROUP BY rank, pid, attempt, host ORDER BY rank",
                             columns[i], TEXT(summary->where), among);

        result = job_summary_ask(summary, &sql, ok, i ? take_standing_rank : take_stepping_rank,
                                 NULL, error);
    }
    return result;
}

/* Returns whether the latest run states its size. Ranks beyond it are from an earlier run. */
static bool find_world(struct job_summary *summary, const struct reference *reference)
{
    const struct summary_rank *latest = job_summary_rank(summary, reference->rank);
    uint32_t stated = latest && latest->world_size > latest->rank ? latest->world_size : 0;

    summary->world_size = stated;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (stated && rank->rank >= stated)
            table_remove(&summary->ranks, rank);
        else
            summary->world_size = MAX(summary->world_size, rank->rank + 1);
    return stated;
}

/* A rank that is not found at once has a clock that is far behind, or a node that fell silent. */
static int take_roll(struct job_summary *summary, const struct reference *reference,
                     error_text *error)
{
    struct buffer among = {0};
    int result = sql_printf(&among, "start_ns >= %" PRId64, summary->from_ns - USUAL_SKEW_NS)
                     ? find_ranks(summary, among.data, error)
                     : fail_memory(error);
    bool ok = true, is_stated = find_world(summary, reference);

    among.size = 0;
    for (uint32_t rank = 0, first = 0, runs = 0; rank <= summary->world_size && runs < 256; rank++)
        if (rank == summary->world_size || job_summary_rank(summary, rank)) {
            if (first < rank)
                ok &= sql_printf(&among, "%srank BETWEEN %u AND %u", runs++ ? " OR " : "(", first,
                                 rank - 1);
            first = rank + 1;
        }
    if (!is_stated)
        ok &= sql_printf(&among, "%srank BETWEEN %u AND %u", among.size ? " OR " : "(",
                         summary->world_size, MAX_RANKS - 1);
    if (!result && among.size)
        result = ok && sql_printf(&among, ")") ? find_ranks(summary, among.data, error)
                                               : fail_memory(error);
    buffer_free(&among);
    return result;
}

static void take_runs(struct job_summary *summary, struct codec *in, void *context)
{
    int64_t *times_ns = context;

    CODEC_NUMBER(in, NULL, times_ns[0]);
    CODEC_NUMBER(in, NULL, times_ns[1]);
}

/*
 * Whether the rank's rows are from before the reference's process, which began at `began_ns`.
 * `ended_ns` is when its process before that ended, or 0. As the clocks may differ, it takes more
 * than that the rows end early.
 */
static bool is_of_earlier_run(const struct job_summary *summary, const struct summary_rank *latest,
                              const struct summary_rank *rank, int64_t ended_ns, int64_t began_ns)
{
    int64_t after_end_ns = rank->seen_ns - ended_ns;

    if (rank->seen_ns >= began_ns)
        return false;
    if (ended_ns > 0 && llabs(after_end_ns) < USUAL_SKEW_NS &&
        after_end_ns < began_ns - rank->seen_ns)
        return true;
    if (!latest || rank->attempt == latest->attempt)
        return false;
    if (!rank_has_ended(rank))
        return rank->has_steps && rank->last_step < summary->first_step;
    /* Had it ended beside the reference, that would stand still within a step of it. */
    if (!*latest->state)
        return true;
    return rank->still_step + 1 < latest->still_step || rank->still_step > latest->still_step + 1;
}

/* Leaves out the ranks that have no rows of the latest run. */
static int drop_earlier_run(struct job_summary *summary, const struct reference *reference,
                            error_text *error)
{
    const struct summary_rank *latest = job_summary_rank(summary, reference->rank);
    struct buffer sql = {0};
    int64_t times_ns[2] = {0};
    bool ok = sql_printf(&sql, "SELECT maxIf(start_ns, NOT own), minIf(start_ns, own) FROM (");

    for (int i = 0; i < 2; i++)
        ok &= sql_printf(&sql, "%sSELECT start_ns, ", i ? " UNION ALL " : "") &&
              reference_put_process(&sql, reference) &&
              sql_printf(&sql, " AS own FROM %s WHERE %s AND rank = %u",
                         i ? "standstills" : "steps", TEXT(summary->where), reference->rank);
    int result =
        job_summary_ask(summary, &sql, ok && sql_printf(&sql, ")"), take_runs, times_ns, error);
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank != latest && is_of_earlier_run(summary, latest, rank, times_ns[0], times_ns[1]))
            table_remove(&summary->ranks, rank);
    find_world(summary, reference);
    return result;
}

static int line_up(struct job_summary *summary, struct reference *reference, error_text *error)
{
    int result = window_find(summary, reference, error);

    if (!result)
        result = take_roll(summary, reference, error);
    if (!result)
        result = drop_earlier_run(summary, reference, error);
    return result || !summary->has_steps || window_close(summary, reference) ? result
                                                                             : fail_memory(error);
}

/* A node that fell silent long ago still has the latest rows, if its clock is ahead. */
static bool replace_reference(struct job_summary *summary, struct reference *reference)
{
    const struct summary_rank *old = job_summary_rank(summary, reference->rank), *latest = NULL;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank_is_compared(rank) && (!latest || rank->seen_ns > latest->seen_ns))
            latest = rank;
    if (!old || !old->is_stale || !latest)
        return false;
    reference->rank = latest->rank;
    reference->pid = latest->pid;
    reference->attempt = latest->attempt;
    memcpy(reference->host, latest->host, sizeof(reference->host));
    summary->latest_ns = latest->seen_ns;
    reference->steps.size = summary->lap.size = summary->clashes.size = 0;
    table_clear(&summary->ranks);
    return true;
}

int job_summary_take(struct job_summary *summary, error_text *error)
{
    struct reference reference = {0};
    int result = job_name_has_parts(summary->job) ? find_part(summary, error) : 0;

    if (!result)
        result = find_run(summary, SCOUTS, &reference, error);
    if (!result && !summary->where.size)
        result = find_run(summary, "", &reference, error);
    if (result || !summary->where.size)
        return result;
    result = line_up(summary, &reference, error);
    if (!result && replace_reference(summary, &reference))
        result = line_up(summary, &reference, error);
    buffer_free(&reference.steps);
    return result;
}

void job_summary_free(struct job_summary *summary)
{
    buffer_free(&summary->where);
    buffer_free(&summary->lap);
    buffer_free(&summary->clashes);
    buffer_free(&summary->older_steps);
    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        rank_steps_free(rank->rank_steps);
        rank_steps_free(rank->mean);
    }
    table_clear(&summary->ranks);
    table_clear(&summary->steps);
}
