/* The live verdict is the one on a file: the monitor's trace is fetched into memory first. */
#include "plugin/cli/common/verdict_source.h"

#include "plugin/cli/common/cli.h"
#include "plugin/cli/common/inputs.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define ENOUGH_STEPS 20
#define MAX_SAMPLED_RANKS 16
#define EMPTY_END_BYTES 2

int judge_files(struct verdict *verdict, char *const *files, error_text *error)
{
    const struct analysis_listener listener = {.progress = cli_progress_of_analysis};
    char **distinct = inputs_distinct(files);
    int result = verdict_read(verdict, (const char *const *)distinct, inputs_count(distinct), 0,
                              &listener, error);

    free(distinct);
    return result;
}

static int append_to_last(struct memory_trace *trace, const void *data, size_t size,
                          error_text *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(trace->last_fd, (const char *)data + done, size - done);

        if (count < 0)
            return fail_errno(error, "cannot hold the trace in memory");
        done += (size_t)count;
    }
    trace->last_size += size;
    return 0;
}

static int add_file(struct memory_trace *trace, error_text *error)
{
    int fd = memfd_create("rankscope-trace", MFD_CLOEXEC);

    if (fd < 0)
        return fail_errno(error, "cannot hold the trace in memory");
    if (!buffer_append(&trace->fds, &fd, sizeof(fd))) {
        close(fd);
        return fail_memory(error);
    }
    trace->last_fd = fd;
    trace->last_size = 0;
    return 0;
}

/* Ends the last file, and begins another, so that each is a whole trace. */
static int roll_over(struct memory_trace *trace, error_text *error)
{
    struct buffer end = {0}, version = {0};
    int result = 0;

    if (!trace_append_end(&end, NULL, 0) || !trace_append_version(&version))
        result = fail_memory(error);
    if (!result)
        result = append_to_last(trace, end.data, end.size, error);
    if (!result)
        result = add_file(trace, error);
    if (!result)
        result = append_to_last(trace, version.data, version.size, error);
    buffer_free(&end);
    buffer_free(&version);
    return result;
}

static int add_page(struct memory_trace *trace, const struct rankscope_page *page,
                    error_text *error)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    int result = 0;

    getrlimit(RLIMIT_FSIZE, &limit);
    if (!trace->fds.size)
        result = add_file(trace, error);
    else if (trace->last_size + page->size + EMPTY_END_BYTES > limit.rlim_cur)
        result = roll_over(trace, error);
    if (result)
        return result;
    return append_to_last(trace, page->data, page->size, error);
}

int memory_trace_fetch(struct memory_trace *trace, struct rankscope_client *client,
                       const struct rankscope_trace_request *request, error_text *error)
{
    const struct rankscope_page *page = NULL;
    int result = rankscope_trace_start(client, request, error);

    while (!result && !(page && page->last)) {
        result = rankscope_trace_next(client, &page, error);
        if (!result)
            result = add_page(trace, page, error);
    }
    return result;
}

void memory_trace_free(struct memory_trace *trace)
{
    BUFFER_EACH(const int, fd, &trace->fds)
        close(*fd);
    buffer_free(&trace->fds);
}

int judge_memory(struct verdict *verdict, const struct memory_trace *trace, error_text *error)
{
    size_t count = BUFFER_COUNT(&trace->fds, int);
    struct short_text *names = calloc(count + 1, sizeof(*names));
    const char **paths = calloc(count + 1, sizeof(*paths));
    int result = names && paths ? 0 : fail_memory(error);

    *verdict = (struct verdict){0};
    for (size_t i = 0; !result && i < count; i++) {
        snprintf(names[i].text, sizeof(names[i].text), "/proc/self/fd/%d",
                 ((const int *)trace->fds.data)[i]);
        paths[i] = names[i].text;
    }
    if (!result)
        result = verdict_read(verdict, paths, count, 0, NULL, error);
    free(names);
    free(paths);
    return result;
}

static int fetch(struct rankscope_client *client, const struct rankscope_trace_request *request,
                 FILE *out, error_text *error)
{
    const struct rankscope_page *page = NULL;
    int result = rankscope_trace_start(client, request, error);

    while (!result && !(page && page->last) &&
           !(result = rankscope_trace_next(client, &page, error)))
        if (page->size && (!fwrite(page->data, page->size, 1, out) || fflush(out)))
            return fail_errno(error, "cannot keep the trace");
    return result;
}

static int judge_fetched(struct verdict *verdict, FILE *trace, error_text *error)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fileno(trace));
    verdict_free(verdict);
    return verdict_read(verdict, (const char *const[]){path}, 1, 0, NULL, error);
}

int judge_monitor(struct verdict *verdict, struct rankscope_client *client, const char *job,
                  int64_t last_ns, bool stacks, error_text *error)
{
    const struct rankscope_trace_request moment = {
        .size = sizeof(moment), .job = job, .duration_ns = STACKS_MOMENT_NS, .stacks = true};
    const struct rankscope_trace_request past = {
        .size = sizeof(past), .job = job, .last_ns = (uint64_t)last_ns};
    struct memory_trace trace = {0};
    int result = stacks ? memory_trace_fetch(&trace, client, &moment, error) : 0;

    *verdict = (struct verdict){0};
    if (!result)
        result = memory_trace_fetch(&trace, client, &past, error);
    if (!result)
        result = judge_memory(verdict, &trace, error);
    memory_trace_free(&trace);
    return result;
}

bool job_wants_more_steps(const struct judged_job *job)
{
    const struct rank_steps *rank = job->ranks[0];

    /* Unless the job is that young, or has no agent. */
    return job->step_count < ENOUGH_STEPS &&
           (rank_steps_count(rank) ? rank_steps_at(rank, 0) : &rank->tail)->number;
}

/* The step in progress, and enough before it. An hour of every node would be far more. */
static int64_t window_for(const struct verdict *verdict, int64_t last_ns)
{
    int64_t wanted_ns = verdict->jobs.size ? 0 : WIDE_LAST_NS;

    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs) {
        int64_t open_ns = 0;

        for (size_t i = 0; i < (*job)->rank_count; i++)
            open_ns = MAX(open_ns, (*job)->ranks[i]->tail.wall_ns);
        if (job_wants_more_steps(*job))
            wanted_ns =
                MAX(wanted_ns,
                    MAX(2 * last_ns, open_ns + (int64_t)(2 * ENOUGH_STEPS * (*job)->normal_ns) +
                                         DEFAULT_LAST_NS));
    }
    return MIN(wanted_ns, WIDE_LAST_NS);
}

/* Only of the ranks that a hang is laid to, and added to what has been fetched. */
static int fetch_stacks(struct rankscope_client *client, const struct finding *hang, FILE *out,
                        error_text *error)
{
    size_t count = hang->rank ? 0 : MIN(hang->job->rank_count, MAX_SAMPLED_RANKS);
    uint32_t ranks[MAX_SAMPLED_RANKS];
    struct rankscope_trace_request moment = {.size = sizeof(moment),
                                             .job = hang->job->ranks[0]->trainer.job,
                                             .ranks = ranks,
                                             .duration_ns = STACKS_MOMENT_NS,
                                             .stacks = true};

    for (size_t i = 0; i < count; i++)
        ranks[i] = hang->job->ranks[i]->trainer.rank;
    if (hang->rank)
        ranks[count++] = hang->rank->trainer.rank;
    moment.rank_count = count;
    return fetch(client, &moment, out, error);
}

int judge_hosts(struct verdict *verdict, struct rankscope_client *client, const char *job,
                int64_t last_ns, error_text *error)
{
    struct rankscope_trace_request past = {.size = sizeof(past), .job = job};
    const char *folder = secure_getenv("TMPDIR") ? secure_getenv("TMPDIR") : "/tmp";
    /* On disk if it can be, since a thousand nodes' records may not fit in memory. */
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600), result = 0;
    FILE *out = fdopen(fd < 0 ? memfd_create("rankscope-trace", MFD_CLOEXEC) : fd, "a");
    int64_t window_ns = last_ns ? last_ns : DEFAULT_LAST_NS;
    bool has_stacks = false;

    *verdict = (struct verdict){0};
    if (!out)
        return fail_errno(error, "cannot keep the trace");
    while (!result && window_ns > (int64_t)past.last_ns) {
        past.last_ns = (uint64_t)window_ns;
        result = ftruncate(fileno(out), 0) ? fail_errno(error, "cannot keep the trace")
                                           : fetch(client, &past, out, error);
        if (!result)
            result = judge_fetched(verdict, out, error);
        if (!last_ns)
            window_ns = window_for(verdict, window_ns);
    }
    BUFFER_EACH(const struct finding, finding, &verdict->findings) {
        if (result || finding->outcome != OUTCOME_HUNG)
            continue;
        result = fetch_stacks(client, finding, out, error);
        has_stacks = true;
    }
    if (!result && has_stacks)
        result = judge_fetched(verdict, out, error);
    fclose(out);
    return result;
}
