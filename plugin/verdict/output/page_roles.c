/* The report's lists of who waited for whom, and of the roles. Both are short for any job's size.
 */
#include "plugin/verdict/model/wait_graph.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/output/rank_summary.h"
#include "plugin/verdict/private.h"

#define MAX_LEVELS 12
#define MAX_ROLES 64
#define MAX_GROUP_NAMES 3

/* Ranks that are equally far from those that the job waits for. */
struct level {
    struct buffer ranks; /* of uint32_t: their numbers */
    double waited_ns;    /* for the level before, by all of them */
    const char *group_names[MAX_GROUP_NAMES + 1];
};

static void put_ranks(FILE *out, const struct buffer *ranks)
{
    size_t count = BUFFER_COUNT(ranks, uint32_t);

    if (count > 1)
        fprintf(out, "<b>%zu ranks</b> <small>%s</small>", count, text_of_ranks(ranks).text);
    else
        fprintf(out, "<b>rank %s</b>", text_of_ranks(ranks).text);
}

static const struct finding *find_slow_ranks(const struct verdict *verdict,
                                             const struct judged_job *job)
{
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job && finding->direct_waiters)
            return finding;
    return NULL;
}

/* Marks the finding's ranks, or else the one that is waited for longest. Returns the longest wait.
 */
static double mark_awaited(const struct judged_job *job, const struct finding *finding,
                           uint32_t *depths)
{
    uint32_t most = NO_INDEX;
    double longest_ns = 0;

    memset(depths, 0xff, job->stepping_count * sizeof(*depths));
    BUFFER_EACH(const uint32_t, number, finding ? &finding->ranks : &(const struct buffer){0})
        if (job_find_rank(job, *number) != NO_INDEX)
            depths[job_find_rank(job, *number)] = 0;
    TABLE_EACH(wait_edge, edge, &job->waits)
        if (edge->ns > longest_ns && (!finding || !depths[edge->awaited])) {
            longest_ns = edge->ns;
            most = edge->awaited;
        }
    if (most != NO_INDEX)
        depths[most] = 0;
    return longest_ns;
}

static void add_edge(struct level *level, const struct wait_edge *edge)
{
    size_t i = 0;

    level->waited_ns += edge->ns;
    while (i < MAX_GROUP_NAMES && level->group_names[i] &&
           strcmp(level->group_names[i], edge->group_name) != 0)
        i++;
    level->group_names[i] = edge->group_name;
}

static void put_level(FILE *out, const struct level *level, size_t depth)
{
    size_t count = BUFFER_COUNT(&level->ranks, uint32_t);

    fprintf(out, "<li style=\"margin-left:%zupx\">%s", 20 * depth, depth ? "&#8598; " : "");
    put_ranks(out, &level->ranks);
    if (depth)
        fprintf(out, " waited %s a step for the ranks above, in the group%s ",
                TIME(level->waited_ns / (double)count),
                level->group_names[0] && level->group_names[1] ? "s" : "");
    for (size_t i = 0; i < MAX_GROUP_NAMES && level->group_names[i]; i++)
        page_put_text(out, i ? ", <code><bdi>" : "<code><bdi>", level->group_names[i],
                      "</bdi></code>");
    fputs(level->group_names[MAX_GROUP_NAMES] ? " and others\n" : "\n", out);
}

static int put_waits(FILE *out, const struct verdict *verdict, const struct judged_job *job,
                     uint32_t *depths)
{
    const struct finding *finding = find_slow_ranks(verdict, job);
    double least_ns = WAITER_SHARE * mark_awaited(job, finding, depths);
    struct level levels[MAX_LEVELS] = {0};

    if (!least_ns)
        return 0;
    bool ok = wait_edges_follow(&job->waits, least_ns, depths, job->stepping_count);
    for (size_t r = 0; r < job->stepping_count; r++)
        if (depths[r] != NO_INDEX)
            ok &= buffer_append(&levels[MIN(depths[r], MAX_LEVELS - 1)].ranks,
                                &job->stepping[r]->trainer.rank, sizeof(uint32_t));
    TABLE_EACH(wait_edge, edge, &job->waits)
        if (edge->ns >= least_ns && depths[edge->awaited] != NO_INDEX &&
            depths[edge->waiter] == depths[edge->awaited] + 1)
            add_edge(&levels[MIN(depths[edge->waiter], MAX_LEVELS - 1)], edge);
    fprintf(out,
            "<h3>Who waited for whom</h3><p class=\"hint\">It begins with %s. Times are a rank's "
            "mean over all "
            "judged steps, without the transfers.</p>\n<ul class=\"waits\">\n",
            finding ? "the finding's ranks"
                    : "the rank that was waited for longest, which every job has");
    for (size_t depth = 0; depth < MAX_LEVELS; depth++) {
        if (levels[depth].ranks.size)
            put_level(out, &levels[depth], depth);
        buffer_free(&levels[depth].ranks);
    }
    fputs("</ul>\n", out);
    return ok ? 0 : -ENOMEM;
}

static double mean_busy_ns(const struct judged_job *job, size_t rank)
{
    double sum_ns = 0;

    for (size_t step = 0; step < job->step_count; step++)
        if (job->uses[step] == STEP_JUDGED)
            sum_ns += (double)rank_summary_busy_ns(job_row(job, rank, step));
    return sum_ns / (double)MAX(job->judged_count, 1);
}

static bool put_role(FILE *out, const struct judged_job *job, size_t index, double step_ns)
{
    const struct role *role = &job->roles[index];
    double count = (double)role_size(role), mean_ns = 0, most_ns = -1;
    struct buffer ranks = {0};
    uint32_t busiest = 0;
    bool ok = true;

    BUFFER_EACH(const uint32_t, rank, &role->members) {
        double busy_ns = mean_busy_ns(job, *rank);

        mean_ns += busy_ns / count;
        busiest = busy_ns > most_ns ? job->stepping[*rank]->trainer.rank : busiest;
        most_ns = MAX(most_ns, busy_ns);
        ok &= buffer_append(&ranks, &job->stepping[*rank]->trainer.rank, sizeof(uint32_t));
    }
    fprintf(out, "<li><span>%s</span><span>", text_of_role(job, index).text);
    put_ranks(out, &ranks);
    fprintf(
        out,
        "</span><span class=\"load\"><i style=\"width:%.1f%%\"></i><i style=\"width:%.1f%%\"></i>"
        "</span><span>%s",
        100 * MIN(1, mean_ns / step_ns), 100 * MIN(1, (most_ns - mean_ns) / step_ns),
        TIME(mean_ns));
    if (count > 1)
        fprintf(out, "; rank %u: %s", busiest, TIME(most_ns));
    fputs("</span>\n", out);
    buffer_free(&ranks);
    return ok;
}

static int put_roles(FILE *out, const struct judged_job *job)
{
    double step_ns = 1;
    bool ok = true;

    for (size_t step = 0; step < job->step_count; step++)
        step_ns += job->uses[step] == STEP_JUDGED
                       ? step_wall_ns(job, step) / (double)job->judged_count
                       : 0;
    fputs("<h3>Roles</h3><p class=\"hint\">Ranks that make the same operations have one role. A "
          "bar is "
          "the part of a step in which they were busy: dark for their mean, and light for the "
          "busiest.</p>\n<ul class=\"roles\">\n",
          out);
    for (size_t i = 0; i < MIN(job->role_count, MAX_ROLES); i++)
        ok &= put_role(out, job, i, step_ns);
    fputs("</ul>\n", out);
    if (job->role_count > MAX_ROLES)
        fprintf(out,
                "<p class=\"hint\"><code>rankscope why --json</code> has %zu more roles.</p>\n",
                job->role_count - MAX_ROLES);
    return ok ? 0 : -ENOMEM;
}

error_text text_of_role(const struct judged_job *job, size_t index)
{
    error_text text;

    if (job->stage_count == job->role_count)
        error_format(&text, "stage %u", job->roles[index].stage + 1);
    else if (job->stage_count > 1)
        error_format(&text, "role %zu, stage %u", index + 1, job->roles[index].stage + 1);
    else
        error_format(&text, "role %zu", index + 1);
    return text;
}

int page_put_roles(FILE *out, const struct verdict *verdict, const struct judged_job *job)
{
    if (!job->role_count)
        return 0;
    uint32_t *depths = calloc(job->stepping_count, sizeof(*depths));
    int result = depths ? put_waits(out, verdict, job, depths) : -ENOMEM;
    free(depths);
    return result || job->role_count < 2 ? result : put_roles(out, job);
}
