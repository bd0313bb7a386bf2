/* Gives a job's rows to the verdict, and notes which rows the database lacks. */
#include "plugin/clickhouse/fleet.h"

#include "plugin/clickhouse/fetch.h"
#include "plugin/clickhouse/sums.h"
#include "plugin/clickhouse/suspects.h"
#include "plugin/verdict/support.h"
#include "proto/util/host_list.h"

#include <inttypes.h>

#define OLD_NS (600 * SECOND_NS)

static struct judged_job *only_job(const struct verdict *verdict)
{
    return *(struct judged_job **)verdict->jobs.data;
}

static int by_number(const void *left, const void *right)
{
    return ORDER(*(const uint32_t *)left, *(const uint32_t *)right);
}

static void sort_ranks(struct buffer *ranks)
{
    uint32_t *numbers = ranks->data;
    size_t count = BUFFER_COUNT(ranks, uint32_t), kept = 0;

    buffer_sort(ranks, sizeof(*numbers), by_number);
    for (size_t i = 0; i < count; i++)
        if (!kept || numbers[i] != numbers[kept - 1])
            numbers[kept++] = numbers[i];
    ranks->size = kept * sizeof(*numbers);
}

/* Returns whether there were any. Frees both lists. */
static bool note_nodes(struct verdict *verdict, const struct judged_job *job, struct buffer *hosts,
                       struct buffer *ranks, const char *what)
{
    bool has_any = hosts->size || ranks->size;
    char folded[512] = "";

    sort_ranks(ranks);
    const char *noun = ranks->size > sizeof(uint32_t) ? "ranks " : "rank ";
    if (hosts->size)
        host_list_fold(folded, sizeof(folded), hosts->data, BUFFER_COUNT(hosts, void *));
    if (has_any)
        verdict_note(verdict, job, "%s %s%s%s%s", what, folded,
                     hosts->size && ranks->size ? ", with " : "", ranks->size ? noun : "",
                     text_of_ranks(ranks).text);
    buffer_free(hosts);
    buffer_free(ranks);
    return has_any;
}

static bool note_silent(struct verdict *verdict, const struct job_summary *summary,
                        const struct judged_job *job)
{
    struct buffer hosts = {0}, ranks = {0};
    bool has_job_stopped = verdict->outcome >= OUTCOME_HUNG;
    size_t ended = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        ended += rank_has_ended(rank);
    has_job_stopped |= 2 * ended >= table_count(&summary->ranks);
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (!*rank->state && (rank->is_stale || has_job_stopped)) {
            const char *host = rank->host;

            verdict_append(verdict, &hosts, &host, sizeof(host));
            verdict_append(verdict, &ranks, &rank->rank, sizeof(rank->rank));
        }
    return note_nodes(verdict, job, &hosts, &ranks, "the rows end early for");
}

/* A node that has never sent a row has no name in the database. */
static bool note_absent(struct verdict *verdict, const struct job_summary *summary,
                        const struct table *expected, const struct judged_job *job)
{
    struct buffer hosts = {0}, ranks = {0};
    struct table known = {0};

    for (uint32_t rank = 0; rank < summary->world_size; rank++)
        if (!job_summary_rank(summary, rank))
            verdict_append(verdict, &ranks, &rank, sizeof(rank));
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        verdict->is_out_of_memory |= !table_get(&known, rank->host, strcspn(rank->host, "."),
                                                sizeof(struct entry), SIZE_MAX);
    TABLE_EACH(listed_host, host, expected ? expected : &(const struct table){0}) {
        const char *name = host->name;

        if (!table_find(&known, name, strcspn(name, ".")))
            verdict_append(verdict, &hosts, &name, sizeof(name));
    }
    table_clear(&known);
    return note_nodes(verdict, job, &hosts, &ranks, "there are no rows for");
}

/* The count alone would let a doubled row stand in for a missing one. */
static bool has_all_ranks(const struct summary_step *step, uint64_t ranks, uint64_t rank_sum)
{
    return step->rows == ranks ? step->rank_sum == rank_sum : step->rows > ranks;
}

/* A monitor that was away, or whose spool ran over, leaves a hole that no row speaks of. */
static bool note_holes(struct verdict *verdict, const struct job_summary *summary,
                       const struct judged_job *job)
{
    uint64_t ranks = 0, rank_sum = 0, first_whole = UINT64_MAX, leading = 0, holes = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (rank_is_compared(rank)) {
            ranks++;
            rank_sum += rank->rank;
        }
    TABLE_EACH(summary_step, step, &summary->steps)
        if (has_all_ranks(step, ranks, rank_sum))
            first_whole = MIN(first_whole, step->number);
    TABLE_EACH(summary_step, step, &summary->steps) {
        leading += step->number < first_whole;
        holes += step->number > first_whole && !has_all_ranks(step, ranks, rank_sum);
    }
    /* As in a trace, the ranks' records may begin a little apart. */
    holes += leading > 2 + table_count(&summary->steps) / 10 ? leading : 0;
    if (holes)
        verdict_note(verdict, job, "%" PRIu64 " step(s) lack the rows of some ranks", holes);
    return holes;
}

static void note_missing_rows(struct verdict *verdict, const struct job_summary *summary,
                              const struct table *expected, struct judged_job *job)
{
    int64_t now_ns = time(NULL) * SECOND_NS, age_ns = now_ns;
    bool is_missing = note_silent(verdict, summary, job);
    size_t read_count = 0, rank_count = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        rank_count += rank_has_data(rank);
        read_count += rank->is_chosen;
    }
    is_missing |= note_absent(verdict, summary, expected, job);
    is_missing |= note_holes(verdict, summary, job);
    if (read_count < rank_count) {
        uint64_t incomplete = 0;

        TABLE_EACH(summary_step, step, &summary->steps)
            incomplete += step->incomplete;
        if (incomplete)
            verdict_note(verdict, job,
                         "%" PRIu64
                         " row(s) of all the ranks lack kernel events or have lost records",
                         incomplete);
        is_missing |= incomplete > 0;
        verdict_note(verdict, job,
                     "all ranks were compared by their sums, and %zu were read in full; only those "
                     "are listed",
                     read_count);
    }
    for (size_t r = 0; r < job->rank_count; r++)
        age_ns = MIN(age_ns, now_ns - job->ranks[r]->last_ns);
    if (age_ns > OLD_NS)
        verdict_note(verdict, job, "its latest row is %s old", TIME(age_ns));
    if (is_missing)
        job->outcome = MAX(job->outcome, OUTCOME_INSUFFICIENT);
    verdict->outcome = job->outcome;
}

/* Nothing in the rows says which process belongs to which job, so none is judged. */
static void note_clashes(struct verdict *verdict, const struct job_summary *summary)
{
    struct buffer hosts = {0}, ranks = {0};

    BUFFER_EACH(const struct rank_clash, clash, &summary->clashes) {
        const char *names[] = {clash->hosts[0], clash->hosts[1]};

        verdict_append(verdict, &hosts, names, sizeof(names));
        verdict_append(verdict, &ranks, &clash->rank, sizeof(clash->rank));
    }
    verdict->outcome = OUTCOME_INSUFFICIENT;
    verdict_note(
        verdict, NULL,
        "two jobs named %s ran at the same time, and their rows cannot be told apart; give "
        "each its own RANKSCOPE_JOB, or choose a later time with --last",
        summary->job);
    note_nodes(verdict, NULL, &hosts, &ranks, "two processes made steps as one rank on");
}

/* All ranks get the highest of the nodes' attempts, since they are one run. */
static void give_rank(struct verdict *verdict, const struct job_summary *summary,
                      struct rank_steps **rank, uint32_t attempt)
{
    if (!*rank)
        return;
    (*rank)->trainer.attempt = attempt;
    (*rank)->trainer.world_size = summary->world_size - verdict->unread_count;
    if (buffer_append(&verdict->rank_list, rank, sizeof(void *)))
        *rank = NULL;
    else
        verdict->is_out_of_memory = true;
}

static uint32_t highest_attempt(const struct job_summary *summary)
{
    uint32_t attempt = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        attempt = MAX(attempt, rank->attempt);
    return attempt;
}

/* Chooses the ranks to read. `sums` gets the mean rows of a large job. */
static int choose_ranks(struct job_summary *summary, struct verdict *sums, error_text *error)
{
    uint32_t attempt = highest_attempt(summary);
    size_t count = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        count += rank_has_data(rank);
    if (count <= MAX_WHOLE_JOB) {
        TABLE_EACH(summary_rank, rank, &summary->ranks)
            rank->is_chosen = rank_has_data(rank);
        return 0;
    }
    int result = summary->has_steps ? sums_of_ranks(summary, error) : 0;
    if (result)
        return result;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        give_rank(sums, summary, &rank->mean, attempt);
    return sums->is_out_of_memory ? fail_memory(error) : suspects_choose(summary, sums, error);
}

/* The ranks of which nothing was read count as present, so the verdict's world lacks them. */
static void give_ranks(struct verdict *verdict, struct job_summary *summary)
{
    uint32_t attempt = highest_attempt(summary);

    TABLE_EACH(summary_rank, rank, &summary->ranks)
        verdict->unread_count += rank_has_data(rank) && !rank->is_chosen && !rank->rank_steps;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        give_rank(verdict, summary, &rank->rank_steps, attempt);
}

static int read_and_judge(struct verdict *verdict, struct job_summary *summary,
                          const struct verdict *sums, bool with_all_standstills, error_text *error)
{
    int result = fetch_rows(summary, with_all_standstills, &verdict->since_ns, error);

    if (result)
        return result;
    size_t dropped = suspects_drop_unread_turns(summary);
    give_ranks(verdict, summary);
    if (!verdict->rank_list.size)
        return 0;
    verdict->sums = sums->jobs.size ? sums : NULL;
    verdict->has_unread_steps = with_all_standstills && summary->has_steps;
    result = verdict_judge(verdict, false, error);
    verdict->sums = NULL;
    if (!result && dropped)
        verdict_note(
            verdict, only_job(verdict),
            "%zu earlier step(s) are left out, as more ranks came last in turn than can be "
            "read; costs are of the other steps",
            dropped);
    return result;
}

/* Any rank may be what a standstill waits for. */
static bool needs_all_standstills(const struct verdict *verdict, const struct job_summary *summary)
{
    if (!verdict->jobs.size || (verdict->outcome < OUTCOME_HUNG && !only_job(verdict)->is_overdue))
        return false;
    TABLE_EACH(summary_rank, rank, &summary->ranks)
        if (*rank->state && !rank->is_chosen)
            return true;
    return false;
}

static int judge_rows(struct verdict *verdict, struct job_summary *summary,
                      const struct fleet_request *request, error_text *error)
{
    struct verdict sums = {0};
    int result = summary->has_steps ? sums_of_steps(summary, error) : 0;

    if (!result)
        result = choose_ranks(summary, &sums, error);
    if (!result)
        result = read_and_judge(verdict, summary, &sums, false, error);
    if (!result && needs_all_standstills(verdict, summary)) {
        verdict_free(verdict);
        *verdict = (struct verdict){0};
        result = read_and_judge(verdict, summary, &sums, true, error);
    }
    if (!result && verdict->jobs.size) {
        note_missing_rows(verdict, summary, request->hosts, only_job(verdict));
    } else if (!result) {
        verdict->outcome = OUTCOME_INSUFFICIENT;
        verdict_note(verdict, NULL,
                     "the database has no rows of job %s; check the name, and the monitors' logs",
                     request->job);
    }
    verdict_free(&sums);
    return result;
}

int fleet_judge(struct verdict *verdict, struct clickhouse *server,
                const struct fleet_request *request, error_text *error)
{
    struct job_summary summary = {.server = server,
                                  .job = request->job,
                                  .last_ns = request->last_ns,
                                  .flush_ns = request->flush_ns};
    int result = job_summary_take(&summary, error);

    *verdict = (struct verdict){0};
    if (!result && summary.clashes.size)
        note_clashes(verdict, &summary);
    else if (!result)
        result = judge_rows(verdict, &summary, request, error);
    if (!result && summary.part_count > 1)
        verdict_note(verdict, NULL,
                     "job %s has %" PRIu64
                     " Slurm steps or other parts with rows; only the latest, %s, is judged",
                     request->job, summary.part_count, summary.job);
    job_summary_free(&summary);
    return result || !verdict->is_out_of_memory ? result : fail_memory(error);
}
