/* Reads each rank's steps from trace files: their rows where they have some, or else their records.
 */
#include "plugin/analysis/driver.h"
#include "plugin/verdict/private.h"
#include "plugin/verdict/steps/codec.h"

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

int reading_add_record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                       const activity_t *activity)
{
    return rank_steps_builder_add(*(struct rank_steps_builder **)shard->state, trainer, activity);
}

int reading_take_shard(struct verdict *verdict, struct rankscope_shard *shard)
{
    struct rank_steps *rank =
        rank_steps_builder_finish(*(struct rank_steps_builder **)shard->state);

    if (rank && buffer_append(&verdict->rank_list, &rank, sizeof(void *)))
        return 0;
    rank_steps_free(rank);
    return -ENOMEM;
}

void reading_free_shard(struct rankscope_shard *shard)
{
    rank_steps_builder_free(*(struct rank_steps_builder **)shard->state);
}

static int shard_merge(struct rankscope_shard *shard)
{
    return reading_take_shard(((struct reading *)shard->analysis->context)->verdict, shard);
}

static int begin(struct rankscope_analysis *analysis)
{
    ((struct reading *)analysis->context)->is_cut = analysis->input_is_cut;
    return 0;
}

static const struct rankscope_tool rank_steps_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "why",
    .shard_state_size = sizeof(struct rank_steps_builder *),
    .begin = begin,
    .shard_begin = shard_begin,
    .record = reading_add_record,
    .shard_merge = shard_merge,
    .shard_free = reading_free_shard,
};

void verdict_note_input(struct verdict *verdict, const char *text)
{
    BUFFER_EACH(const struct verdict_note, note, &verdict->notes)
        if (!strcmp(note->text, text))
            return;
    verdict_note(verdict, NULL, "%s", text);
}

static void on_note(void *context, const char *text)
{
    const struct reading *reading = context;
    size_t length = reading->only_path ? strlen(reading->only_path) : 0;

    if (length && !strncmp(text, reading->only_path, length) && text[length] == ':')
        text += length + strlen(": ");
    if (length)
        verdict_note_input(reading->verdict, text);
    else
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

static const struct rankscope_trainer *on_rank_steps(void *context, const void *data, size_t size)
{
    struct verdict *verdict = ((struct reading *)context)->verdict;
    struct rank_steps *rank;
    int result = rank_steps_decode(&rank, data, size);

    if (!result && buffer_append(&verdict->rank_list, &rank, sizeof(void *)))
        return &rank->trainer;
    rank_steps_free(rank);
    if (result == -ENOTSUP)
        verdict_note_input(verdict, "some step rows are of a later rankscope; upgrade this one");
    verdict->is_out_of_memory |= !result || result == -ENOMEM;
    return NULL;
}

static int order_of_trainers(const struct rankscope_trainer *a, const struct rankscope_trainer *b)
{
    return ORDER_BY(strcmp(a->job, b->job), ORDER(a->attempt, b->attempt), ORDER(a->rank, b->rank),
                    strcmp(a->host, b->host), ORDER(a->uid, b->uid), ORDER(a->pid, b->pid));
}

static int64_t first_row_ns(const struct rank_steps *rank)
{
    return rank_steps_count(rank) ? rank_steps_at(rank, 0)->start_ns : INT64_MAX;
}

static int by_trainer_and_time(const void *left, const void *right)
{
    const struct rank_steps *a = *(struct rank_steps *const *)left;
    const struct rank_steps *b = *(struct rank_steps *const *)right;

    return ORDER_BY(order_of_trainers(&a->trainer, &b->trainer), ORDER(a->last_ns, b->last_ns),
                    ORDER(first_row_ns(a), first_row_ns(b)));
}

void verdict_join_ranks(struct verdict *verdict)
{
    struct rank_steps **kept = verdict->rank_list.data;
    size_t count = 0;

    buffer_sort(&verdict->rank_list, sizeof(void *), by_trainer_and_time);
    BUFFER_EACH(struct rank_steps *const, each, &verdict->rank_list) {
        struct rank_steps *rank = *each, *earlier = count ? kept[count - 1] : NULL;

        if (!earlier || order_of_trainers(&earlier->trainer, &rank->trainer)) {
            kept[count++] = rank;
        } else if (!earlier->last_ns && !rank_steps_count(earlier)) {
            rank_steps_free(earlier);
            kept[count - 1] = rank;
        } else {
            verdict->is_out_of_memory |= !rank_steps_join(earlier, rank);
            rank_steps_free(rank);
        }
    }
    verdict->rank_list.size = count * sizeof(void *);
}

/* Where the records of a host that broke off stop is not where its ranks stopped. */
static void allow_for_missing_hosts(struct reading *reading)
{
    BUFFER_EACH(struct rank_steps *const, rank, &reading->verdict->rank_list) {
        const char *host = (*rank)->trainer.host;

        if (table_find(&reading->missing_hosts, host, strlen(host)))
            (*rank)->lacks_final_state = true;
    }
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
        .listener = {on_note, on_progress, &reading, on_missing_host, on_hole, on_rank_steps},
        .context = &reading,
    };

    *verdict = (struct verdict){0};
    int result = analysis_run(&options, error);
    verdict_join_ranks(verdict);
    allow_for_missing_hosts(&reading);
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
