/* Sums each run's device kernels by name. Step rows have only their total, so this reads records.
 */
#include "plugin/analysis/driver.h"
#include "plugin/verdict/diff/diff.h"
#include "plugin/verdict/private.h"

#include <math.h>

#define MAX_NAMES 65536

struct kernel {
    struct entry entry; /* by name */
    double ns[2];       /* in a mean step of a rank */
};

struct summing {
    const struct diff *diff;
    int run;
    struct table kernels;
};

struct shard_sums {
    struct table kernels;
    int64_t from_ns, to_ns;
    double weight; /* 0 for a trainer that is not compared */
};

static int shard_begin(struct rankscope_shard *shard)
{
    const struct summing *summing = shard->analysis->context;
    const struct judged_job *job = summing->diff->jobs[summing->run];
    uint32_t rank = job_find_rank(job, shard->trainer->rank), only = summing->diff->rank;
    struct shard_sums *sums = shard->state;
    size_t first = 0;

    if (rank == NO_INDEX || job->stepping[rank]->trainer.pid != shard->trainer->pid ||
        (only != NO_INDEX && only != shard->trainer->rank))
        return 0;
    while (!diff_has_step(job, first))
        first++;
    const struct step_row *last = job_row(job, rank, job->step_count - 1);
    sums->from_ns = job_row(job, rank, first)->start_ns;
    sums->to_ns = last->start_ns + last->wall_ns;
    sums->weight =
        1 / (double)((job->step_count - first) * (only == NO_INDEX ? job->stepping_count : 1));
    return 0;
}

static void add(struct table *kernels, const char *name, int run, double ns)
{
    struct kernel *kernel = table_get(kernels, name, strlen(name), sizeof(*kernel), MAX_NAMES);

    if (kernel)
        kernel->ns[run] += ns;
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *kernel)
{
    struct shard_sums *sums = shard->state;

    if (kernel->start_ns >= sums->from_ns && kernel->start_ns < sums->to_ns)
        add(&sums->kernels, kernel->name, 0,
            sums->weight * (double)(kernel->end_ns - kernel->start_ns));
    return 0;
}

static int shard_merge(struct rankscope_shard *shard)
{
    struct summing *summing = shard->analysis->context;

    TABLE_EACH(kernel, kernel, &((struct shard_sums *)shard->state)->kernels)
        add(&summing->kernels, table_key(kernel), summing->run, kernel->ns[0]);
    return 0;
}

static void shard_free(struct rankscope_shard *shard)
{
    table_clear(&((struct shard_sums *)shard->state)->kernels);
}

static const struct rankscope_tool kernels_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "diff",
    .kinds = KIND_BIT(RANKSCOPE_KERNEL),
    .shard_state_size = sizeof(struct shard_sums),
    .shard_begin = shard_begin,
    .record = record,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
};

static bool has_kernels(const struct judged_job *job)
{
    for (size_t s = 0; s < job->step_count; s++)
        if (job_row(job, 0, s)->kernels)
            return true;
    return false;
}

/* The verdict has given each file's notes already. */
static void ignore_note(void *context, const char *text)
{
}

int diff_add_kernels(struct diff *diff, const char *const paths[2], error_text *error)
{
    struct summing summing = {.diff = diff};
    int result = 0;

    if (!has_kernels(diff->jobs[0]) || !has_kernels(diff->jobs[1]))
        return 0;
    for (; !result && summing.run < 2; summing.run++)
        result = analysis_run(
            &(struct analysis_options){.paths = &paths[summing.run],
                                       .path_count = 1,
                                       .tools =
                                           (const struct rankscope_tool *const[]){&kernels_tool},
                                       .tool_count = 1,
                                       .listener = {.note = ignore_note},
                                       .context = &summing},
            error);
    size_t count = 0;
    TABLE_EACH(kernel, kernel, &summing.kernels) {
        struct change change = {"kernel", .before_ns = kernel->ns[0], .after_ns = kernel->ns[1]};

        if (result ||
            fabs(change.after_ns - change.before_ns) < LEAST_CHANGE_SHARE * diff->steps_ns[0])
            continue;
        /* The phases stood in only for lack of anything finer. */
        if (!count++ && diff->changes.size && !((const struct change *)diff->changes.data)->stack)
            diff->changes.size = 0;
        text_repair(change.name, sizeof(change.name), table_key(kernel));
        result = diff_add_change(diff, &change) ? 0 : fail_memory(error);
    }
    table_clear(&summing.kernels);
    return result;
}
