/* Reads each rank's steps from traces, runs the stages on each job, and notes missing data. */
#include "plugin/analysis/driver.h"
#include "plugin/verdict/private.h"

struct reading {
    struct verdict *verdict;
    const struct analysis_listener *listener;
    const char *only_path; /* which notes then need not name */
    bool is_cut;
    struct table missing_hosts;
    struct table holes; /* the workers only read it */
};

struct trainer_holes {
    struct entry entry;  /* by the address of its shard's trainer */
    struct buffer holes; /* of struct hole */
};

static int shard_begin(struct rankscope_shard *shard)
{
    const struct reading *reading = shard->analysis->context;
    const struct trainer_holes *found =
        table_find(&reading->holes, &shard->trainer, sizeof(void *));
    struct rank_steps_builder **builder = shard->state;

    *builder = rank_steps_builder_new(shard->trainer, found ? &found->holes : NULL);
    return *builder ? 0 : -ENOMEM;
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    return rank_steps_builder_add(*(struct rank_steps_builder **)shard->state, trainer, activity);
}

static int shard_merge(struct rankscope_shard *shard)
{
    struct reading *reading = shard->analysis->context;
    struct rank_steps *rank =
        rank_steps_builder_finish(*(struct rank_steps_builder **)shard->state);

    reading->is_cut = shard->analysis->input_is_cut;
    /* Where its records stop is not where it stopped. */
    if (rank && table_find(&reading->missing_hosts, rank->trainer.host, strlen(rank->trainer.host)))
        rank->lacks_final_state = true;
    if (rank && buffer_append(&reading->verdict->rank_list, &rank, sizeof(void *)))
        return 0;
    rank_steps_free(rank);
    return -ENOMEM;
}

static void shard_free(struct rankscope_shard *shard)
{
    rank_steps_builder_free(*(struct rank_steps_builder **)shard->state);
}

static const struct rankscope_tool rank_steps_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "why",
    .shard_state_size = sizeof(struct rank_steps_builder *),
    .shard_begin = shard_begin,
    .record = record,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
};

static void on_note(void *context, const char *text)
{
    const struct reading *reading = context;
    size_t length = reading->only_path ? strlen(reading->only_path) : 0;

    if (length && !strncmp(text, reading->only_path, length) && text[length] == ':')
        text += length + strlen(": ");
    /* Traces that have been joined may each say the same. */
    BUFFER_EACH(const struct verdict_note, note, &reading->verdict->notes)
        if (length && !strcmp(note->text, text))
            return;
    verdict_note(reading->verdict, NULL, "%s", text);
}

static void on_missing_host(void *context, const char *host)
{
    struct reading *reading = context;

    if (!table_get(&reading->missing_hosts, host, strlen(host), sizeof(struct entry), SIZE_MAX))
        reading->verdict->is_out_of_memory = true;
}

static void on_hole(void *context, const struct rankscope_trainer *trainer, int64_t from_ns,
                    int64_t to_ns)
{
    struct reading *reading = context;
    struct trainer_holes *found =
        table_get(&reading->holes, &trainer, sizeof(void *), sizeof(*found), SIZE_MAX);

    if (!found ||
        !buffer_append(&found->holes, &(struct hole){from_ns, to_ns}, sizeof(struct hole)))
        reading->verdict->is_out_of_memory = true;
}

static void on_progress(void *context, const char *verb, uint64_t done, uint64_t total)
{
    const struct analysis_listener *listener = ((const struct reading *)context)->listener;

    if (listener && listener->progress)
        listener->progress(listener->context, verb, done, total);
}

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

/* Returns whether a fault could be hiding in what is missing. */
static bool note_missing(struct verdict *verdict, const struct judged_job *job)
{
    struct buffer stepless = {0}, unprobed = {0};
    size_t with_gaps = 0, most_steps = 0;
    bool is_missing = job->rank_count < job->world_size;

    if (is_missing)
        verdict_note(verdict, job, "%zu of %u ranks are not in the trace",
                     job->world_size - job->rank_count, job->world_size + job->unread_count);
    for (size_t r = 0; r < job->rank_count; r++) {
        const struct rank_steps *rank = job->ranks[r];

        if (!rank_steps_count(rank))
            verdict_append(verdict, &stepless, &rank->trainer.rank, sizeof(uint32_t));
        else if (rank->lacks_scheduler || rank->lacks_memory)
            verdict_append(verdict, &unprobed, &rank->trainer.rank, sizeof(uint32_t));
        is_missing |= rank->tail.has_gap;
        most_steps = MAX(most_steps, rank_steps_count(rank));
    }
    /* A window may cut the ranks a step apart at each end. */
    if (most_steps > job->step_count + 2 + job->step_count / 10) {
        verdict_note(verdict, job, "only %zu of %zu steps are there for every rank",
                     job->step_count, most_steps);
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
        with_gaps += has_gap;
    }
    if (with_gaps)
        verdict_note(verdict, job, "%zu step(s) have lost records", with_gaps);
    if (job->stepping_count && job->judged_count < MIN_STEPS)
        verdict_note(verdict, job,
                     "only %zu step(s) that all ranks finished can be judged, and %d are needed",
                     job->judged_count, MIN_STEPS);
    return is_missing || with_gaps || job->judged_count < MIN_STEPS;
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
    hang_find(verdict, job);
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
                    ORDER(b->cost_ns, a->cost_ns), strcmp(a->who, b->who));
}

void verdict_sort(struct verdict *verdict)
{
    buffer_sort(&verdict->findings, sizeof(struct finding), gravest_first);
}

int verdict_read(struct verdict *verdict, const char *const *paths, size_t path_count,
                 unsigned workers, const struct analysis_listener *listener, error_text *error)
{
    struct reading reading = {
        .verdict = verdict, .listener = listener, .only_path = path_count == 1 ? paths[0] : NULL};
    const struct analysis_options options = {
        .paths = paths,
        .path_count = path_count,
        .tools = (const struct rankscope_tool *const[]){&rank_steps_tool},
        .tool_count = 1,
        .workers = workers,
        .listener = {on_note, on_progress, &reading, on_missing_host, on_hole},
        .context = &reading,
    };

    *verdict = (struct verdict){0};
    int result = analysis_run(&options, error);
    if (!result)
        result = verdict_judge(verdict, reading.is_cut, error);
    /* Any job may have a rank on a host that has not answered. */
    if (table_count(&reading.missing_hosts)) {
        verdict->outcome = MAX(verdict->outcome, OUTCOME_INSUFFICIENT);
        BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
            (*job)->outcome = MAX((*job)->outcome, OUTCOME_INSUFFICIENT);
    }
    table_clear(&reading.missing_hosts);
    TABLE_EACH(trainer_holes, found, &reading.holes)
        buffer_free(&found->holes);
    table_clear(&reading.holes);
    return result;
}

int verdict_judge(struct verdict *verdict, bool is_cut, error_text *error)
{
    jobs_drop_earlier_names(verdict);
    jobs_gather(verdict);
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
        judge(verdict, *job, is_cut);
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
    BUFFER_EACH(struct judged_job *, job, &verdict->jobs)
        job_free(*job);
    BUFFER_EACH(struct rank_steps *, rank, &verdict->rank_list)
        rank_steps_free(*rank);
    BUFFER_EACH(char *, text, &verdict->texts)
        free(*text);
    buffer_free(&verdict->findings);
    buffer_free(&verdict->jobs);
    buffer_free(&verdict->rank_list);
    buffer_free(&verdict->notes);
    buffer_free(&verdict->texts);
}
