/* Judges a sample of the ranks as a job of its own, and then corrects for the other ranks. */
#include "plugin/clickhouse/fleet.h"

#include "plugin/clickhouse/job_summary.h"
#include "plugin/verdict/private.h"
#include "proto/util/host_list.h"

#include <inttypes.h>

#define LEAST_SHARE 0.05
#define OLD_NS (600 * SECOND_NS)

/* What the ranks outside the sample cost, in the steps in which one of them was the busiest. */
struct outsiders {
    double wall_ns, lead_ns; /* of all the steps; and over the sample's busiest rank */
    double stalls_ns[CAUSE_COUNT];
    size_t step_count;
};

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

static enum cause cause_named(const char *name)
{
    enum cause cause = CAUSE_COUNT - 1;

    while (cause && strcmp(cause_names[cause], name) != 0)
        cause--;
    return cause;
}

/* With `finding`, it also lists the ranks that had that finding's cause. */
static struct outsiders find_outsiders(struct verdict *verdict, const struct job_summary *summary,
                                       const struct judged_job *job, struct finding *finding)
{
    struct outsiders found = {0};

    for (size_t s = 0; s < job->step_count; s++) {
        uint64_t number = job_row(job, 0, s)->number;
        const struct summary_step *step = table_find(&summary->steps, &number, sizeof(number));
        const struct summary_rank *rank = step ? job_summary_rank(summary, step->rank) : NULL;
        enum cause cause = step ? cause_named(step->stall_cause) : CAUSE_UNKNOWN;
        double busiest_ns = 0;

        if (job->uses[s] != STEP_JUDGED)
            continue;
        found.wall_ns += step_wall_ns(job, s);
        if (!rank || rank->rank_steps || rank->is_stale)
            continue;
        for (size_t r = 0; r < job->stepping_count; r++)
            busiest_ns = MAX(busiest_ns, row_busy_ns(job_row(job, r, s)));
        double lead_ns = MAX(0, step->most_busy_ns - busiest_ns);
        found.lead_ns += lead_ns;
        found.stalls_ns[cause] += MIN(step->stall_ns, lead_ns);
        if (!finding || lead_ns < LEAST_SHARE * job->normal_ns ||
            (finding->cause && cause != finding->cause))
            continue;
        finding->first_step = found.step_count++ ? finding->first_step : number;
        finding->last_step = number;
        verdict_append(verdict, &finding->ranks, &rank->rank, sizeof(rank->rank));
    }
    return found;
}

/* To the sample, a wait for an outsider looks like a slow network. Returns whether any did. */
static bool withdraw_findings(struct verdict *verdict, double lead_ns)
{
    struct finding *findings = verdict->findings.data;
    size_t count = BUFFER_COUNT(&verdict->findings, struct finding), kept = 0;

    for (size_t i = 0; i < count; i++)
        if (findings[i].outcome == OUTCOME_SLOW && !findings[i].rank &&
            lead_ns >= (double)findings[i].cost_ns / 2)
            buffer_free(&findings[i].ranks);
        else
            findings[kept++] = findings[i];
    verdict->findings.size = kept * sizeof(*findings);
    return kept < count;
}

/* Among thousands of ranks, a stall that each has rarely comes in every step. */
static void find_turns(struct verdict *verdict, const struct job_summary *summary,
                       struct judged_job *job)
{
    struct outsiders all = find_outsiders(verdict, summary, job, NULL);
    struct finding finding = {.job = job, .outcome = OUTCOME_SLOW};
    bool had_seemed = withdraw_findings(verdict, all.lead_ns);

    for (enum cause cause = 1; cause < CAUSE_COUNT; cause++)
        if (all.stalls_ns[cause] >= MAX(LEAST_SHARE * all.wall_ns, all.stalls_ns[finding.cause]) &&
            all.wall_ns > 0)
            finding.cause = cause;
    if (!finding.cause && !had_seemed)
        return;
    all = find_outsiders(verdict, summary, job, &finding);
    sort_ranks(&finding.ranks);
    finding.cost_ns = whole_ns(finding.cause ? all.stalls_ns[finding.cause] : all.lead_ns);
    finding.headline = verdict_printf(verdict, "+%.0f%% in steps %" PRIu64 " to %" PRIu64,
                                      100 * (double)finding.cost_ns /
                                          MAX(all.wall_ns - (double)finding.cost_ns, 1),
                                      finding.first_step, finding.last_step);
    finding.who =
        verdict_printf(verdict, "%zu ranks in turn: %s", BUFFER_COUNT(&finding.ranks, uint32_t),
                       text_of_ranks(&finding.ranks).text);
    finding.evidence = verdict_printf(
        verdict, "in %zu steps one of them came last, by %s on average, %s", all.step_count,
        TIME((double)finding.cost_ns / (double)MAX(all.step_count, 1)),
        finding.cause ? "and had lost as much to this cause" : "and no stall shows why");
    if (!finding.cause)
        finding.advice = "even out the ranks' batches, and look at one of these steps in a trace";
    verdict_add(verdict, &finding);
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

static void allow_for_the_rest(struct verdict *verdict, const struct job_summary *summary,
                               const struct table *expected, struct judged_job *job)
{
    int64_t now_ns = time(NULL) * SECOND_NS, age_ns = now_ns;
    bool is_missing = note_silent(verdict, summary, job);

    is_missing |= note_absent(verdict, summary, expected, job);
    is_missing |= note_holes(verdict, summary, job);
    if (job->unread_count) {
        uint64_t incomplete = 0;

        find_turns(verdict, summary, job);
        TABLE_EACH(summary_step, step, &summary->steps)
            incomplete += step->incomplete;
        if (incomplete)
            verdict_note(verdict, job,
                         "%" PRIu64
                         " row(s) of all the ranks lack kernel events or have lost records",
                         incomplete);
        is_missing |= incomplete > 0;
        verdict_note(
            verdict, job,
            "the database compared all ranks, and %zu were read in full; only those are listed",
            job->rank_count);
    }
    for (size_t r = 0; r < job->rank_count; r++)
        age_ns = MIN(age_ns, now_ns - job->ranks[r]->last_ns);
    if (age_ns > OLD_NS)
        verdict_note(verdict, job, "its latest row is %s old", TIME(age_ns));
    if (is_missing)
        job->outcome = MAX(job->outcome, OUTCOME_INSUFFICIENT);
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        job->outcome = MAX(job->outcome, finding->outcome);
    verdict->outcome = job->outcome;
    verdict_sort(verdict);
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

/*
 * The ranks that were compared and not read count as present, so the sample's world lacks them.
 * All get the highest of the nodes' attempts, since they are one run.
 */
static void move_ranks_to_verdict(struct verdict *verdict, const struct job_summary *summary)
{
    uint32_t attempt = 0;

    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        verdict->unread_count += rank_has_data(rank) && !rank->is_chosen;
        attempt = MAX(attempt, rank->attempt);
    }
    TABLE_EACH(summary_rank, rank, &summary->ranks) {
        if (!rank->rank_steps)
            continue;
        rank->rank_steps->trainer.attempt = attempt;
        rank->rank_steps->trainer.world_size = summary->world_size - verdict->unread_count;
        if (!buffer_append(&verdict->rank_list, &rank->rank_steps, sizeof(void *))) {
            verdict->is_out_of_memory = true;
            rank_steps_free(rank->rank_steps);
        }
    }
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
    if (!result && !summary.clashes.size)
        result = sample_choose(&summary) ? job_summary_fetch(&summary, error) : fail_memory(error);
    move_ranks_to_verdict(verdict, &summary);
    if (!result && summary.clashes.size) {
        note_clashes(verdict, &summary);
    } else if (!result && !verdict->rank_list.size) {
        verdict->outcome = OUTCOME_INSUFFICIENT;
        verdict_note(verdict, NULL,
                     "the database has no rows of job %s; check the name, and the monitors' logs",
                     request->job);
    } else if (!result && !(result = verdict_judge(verdict, false, error))) {
        allow_for_the_rest(verdict, &summary, request->hosts,
                           *(struct judged_job **)verdict->jobs.data);
    }
    if (!result && summary.part_count > 1)
        verdict_note(verdict, NULL,
                     "job %s has %" PRIu64
                     " Slurm steps or other parts with rows; only the latest, %s, is judged",
                     request->job, summary.part_count, summary.job);
    job_summary_free(&summary);
    return result || !verdict->is_out_of_memory ? result : fail_memory(error);
}
