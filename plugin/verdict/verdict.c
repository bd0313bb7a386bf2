/* Runs the stages on each job, and notes missing data. */
#include "plugin/verdict/model/pause_costs.h"
#include "plugin/verdict/window.h"

static bool note_ranks(struct verdict *verdict, const struct judged_job *job, struct buffer *ranks,
                       const char *what)
{
    bool has_any = ranks->size;

    if (has_any)
        verdict_note(verdict, job, "rank%s %s: %s", ranks->size > sizeof(uint32_t) ? "s" : "",
                     text_of_ranks(ranks).text, what);
    buffer_free(ranks);
    return has_any;
}

/* Ranks may keep different rows from before the window, which hides nothing. */
static size_t count_in_window(const struct rank_steps *rank)
{
    return rank_steps_count(rank) - rank_steps_count_ended(rank, rank->since_ns - 1);
}

static bool step_is_in_window(const struct judged_job *job, size_t step)
{
    for (size_t r = 0; r < job->stepping_count; r++)
        if (row_is_in_window(job->stepping[r], job_row(job, r, step)))
            return true;
    return false;
}

/* Returns whether a fault could be hiding in what is missing. */
static bool note_missing(struct verdict *verdict, const struct judged_job *job)
{
    struct buffer stepless = {0}, unprobed = {0};
    size_t with_gaps = 0, most_steps = 0, common_steps = 0;
    bool is_missing = job->rank_count < job->world_size;

    if (is_missing)
        verdict_note(verdict, job, "%zu of %u ranks are not in the trace",
                     job->world_size - job->rank_count, job->world_size + job->unread_count);
    for (size_t r = 0; r < job->rank_count; r++) {
        const struct rank_steps *rank = job->ranks[r];

        if (!rank_steps_count(rank) && !verdict->has_unread_steps)
            verdict_append(verdict, &stepless, &rank->trainer.rank, sizeof(uint32_t));
        else if (rank->lacks_scheduler || rank->lacks_memory)
            verdict_append(verdict, &unprobed, &rank->trainer.rank, sizeof(uint32_t));
        is_missing |= rank->tail.has_gap;
        most_steps = MAX(most_steps, count_in_window(rank));
    }
    for (size_t s = 0; s < job->step_count; s++)
        common_steps += step_is_in_window(job, s);
    /* A window may cut the ranks a step apart at each end. */
    if (most_steps > common_steps + 2 + common_steps / 10) {
        verdict_note(verdict, job, "only %zu of %zu steps are there for every rank", common_steps,
                     most_steps);
        is_missing = true;
    }
    is_missing |= unlike_steps_are_slower(job);
    is_missing |= note_ranks(verdict, job, &stepless, "no step has ended");
    is_missing |= note_ranks(
        verdict, job, &unprobed,
        "Linux's kernel events are missing, so only step times and waits could be compared");
    for (size_t s = 0; s < job->step_count; s++) {
        bool has_gap = job->uses[s] == STEP_UNSOUND && !step_touches_hole(job, s);
        bool is_unexcused = job->uses[s] == STEP_JUDGED || job->uses[s] == STEP_UNSOUND;

        for (size_t r = 0; r < job->stepping_count; r++)
            has_gap |= is_unexcused && job_row(job, r, s)->has_gap;
        with_gaps += has_gap && step_is_in_window(job, s);
    }
    if (with_gaps)
        verdict_note(verdict, job, "%zu step(s) have lost records", with_gaps);
    if (job->stepping_count && job->judged_count < MIN_STEPS)
        verdict_note(verdict, job,
                     "only %zu step(s) that all ranks finished can be judged, and %d are needed",
                     job->judged_count, MIN_STEPS);
    return is_missing || with_gaps || job->judged_count < MIN_STEPS;
}

static void note_stacks(struct verdict *verdict, const struct judged_job *job)
{
    struct buffer unread = {0}, torn = {0};
    const char *why = "";

    for (size_t r = 0; r < job->rank_count; r++) {
        const struct rank_steps *rank = job->ranks[r];

        if (!rank->sample_count && rank_steps_fact(rank, FACT_NO_STACKS)) {
            why = rank_steps_fact(rank, FACT_NO_STACKS);
            verdict_append(verdict, &unread, &rank->trainer.rank, sizeof(uint32_t));
        } else if (rank->torn_count > rank->sample_count / 10 + SEVERAL) {
            verdict_append(verdict, &torn, &rank->trainer.rank, sizeof(uint32_t));
        }
    }
    note_ranks(verdict, job, &unread, verdict_printf(verdict, "no Python stacks, as %s", why));
    note_ranks(verdict, job, &torn,
               "over a tenth of the stacks changed while they were read, and were dropped");
}

static void judge_pauses_and_habits(struct verdict *verdict, const struct judged_job *job)
{
    struct pause_costs costs;

    pause_costs_find(verdict, job, &costs);
    detect_costly_pauses(verdict, job, &costs);
    detect_crowded_cpus(verdict, job);
    hints_find(verdict, job, &costs);
    pause_costs_free(&costs);
}

static void judge(struct verdict *verdict, struct judged_job *job, bool is_cut)
{
    bool is_unsure = is_cut || job->is_mixed;

    if (job->shares_name)
        verdict_note(verdict, job,
                     "another job ran at the same time with this name, user and ranks%s; "
                     "set RANKSCOPE_JOB to give each its own name",
                     job->is_mixed ? ", so these ranks may be of either and are not compared" : "");
    steps_match(verdict, job, is_cut);
    if (verdict->is_out_of_memory)
        return;
    if (job->judged_count >= MIN_STEPS && !job->is_mixed)
        slowdowns_find(verdict, job);
    if (job->step_count && !job->is_mixed)
        judge_pauses_and_habits(verdict, job);
    hang_find(verdict, job);
    non_finite_find(verdict, job);
    note_stacks(verdict, job);
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job)
            job->outcome = MAX(job->outcome, finding->outcome);
    is_unsure |= job->is_overdue;
    /* The stacks of a hang may come in a later trace, whose hole is not worth a note. */
    if (job->outcome != OUTCOME_HUNG)
        is_unsure |= holes_note(verdict, job);
    is_unsure |= note_missing(verdict, job);
    if (is_unsure)
        job->outcome = MAX(job->outcome, OUTCOME_INSUFFICIENT);
    verdict->outcome = MAX(verdict->outcome, job->outcome);
}

static int gravest_first(const void *left, const void *right)
{
    const struct finding *a = left, *b = right;

    return ORDER_BY(ORDER(b->outcome > OUTCOME_SLOW, a->outcome > OUTCOME_SLOW),
                    ORDER(b->cause == CAUSE_NON_FINITE, a->cause == CAUSE_NON_FINITE),
                    ORDER(b->cost_ns, a->cost_ns), strcmp(a->who, b->who));
}

void verdict_sort(struct verdict *verdict)
{
    buffer_sort(&verdict->findings, sizeof(struct finding), gravest_first);
}

/* Each host chose its window by its own clock. The earliest leaves none of them out. */
static int64_t window_start_ns(const struct judged_job *job)
{
    int64_t start_ns = INT64_MAX;

    for (size_t r = 0; r < job->rank_count; r++)
        start_ns = MIN(start_ns, job->ranks[r]->since_ns);
    return start_ns;
}

int verdict_judge(struct verdict *verdict, bool is_cut, error_text *error)
{
    int64_t since_ns = verdict->since_ns;

    jobs_drop_earlier_names(verdict);
    jobs_gather(verdict);
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs) {
        verdict->since_ns = since_ns ? since_ns : window_start_ns(*job);
        judge(verdict, *job, is_cut);
    }
    verdict->since_ns = since_ns;
    if (!verdict->jobs.size) {
        verdict->outcome = OUTCOME_INSUFFICIENT;
        verdict_note(verdict, NULL, "there is no trainer; see `rankscope ps`");
    }
    if (verdict->is_out_of_memory)
        return fail_memory(error);
    verdict_sort(verdict);
    return 0;
}

void verdict_free(struct verdict *verdict)
{
    BUFFER_EACH(struct finding, finding, &verdict->findings)
        finding_free(finding);
    BUFFER_EACH(struct hint, hint, &verdict->hints)
        buffer_free(&hint->ranks);
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
        job_free(*job);
    BUFFER_EACH(struct rank_steps *, rank, &verdict->rank_list)
        rank_steps_free(*rank);
    BUFFER_EACH(char *, text, &verdict->texts)
        free(*text);
    buffer_free(&verdict->findings);
    buffer_free(&verdict->hints);
    buffer_free(&verdict->jobs);
    buffer_free(&verdict->rank_list);
    buffer_free(&verdict->notes);
    buffer_free(&verdict->texts);
}
