/* Fetches rows and final states, and asks again if a hang needs stacks or a rank exited long ago.
 */
#include "plugin/cli/common/live_verdict.h"

#include "plugin/verdict/window.h"

/* Where nothing ran in the default window, `why` is about what exited within this time. */
#define WIDE_LAST_NS (3600 * SECOND_NS)
#define MAX_SAMPLED_RANKS 16

static int judge_rows(struct verdict *verdict, struct temp_trace *trace,
                      struct rankscope_client *client, const char *job, struct step_window window,
                      error_text *error)
{
    const struct rankscope_trace_request request = {.size = sizeof(request),
                                                    .job = job,
                                                    .last_ns = (uint64_t)window.last_ns,
                                                    .min_steps = window.min_steps,
                                                    .step_rows = true,
                                                    .no_records = true};
    int result = temp_trace_fetch(trace, client, &request, error);

    if (!result)
        result = verdict_from_temp_trace(verdict, trace, error);
    temp_trace_free(trace);
    return result;
}

/* A rank that the others wait for may have exited before the window. */
static int64_t reach_ns(const struct verdict *verdict, int64_t last_ns)
{
    int64_t wanted_ns = verdict->jobs.size ? last_ns : WIDE_LAST_NS;

    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs)
        for (size_t r = 0; (*job)->rank_count < (*job)->world_size && r < (*job)->rank_count; r++) {
            int64_t open_ns = (*job)->ranks[r]->tail.wall_ns;

            if (open_ns > last_ns / 2)
                wanted_ns = MAX(wanted_ns, MIN(open_ns + last_ns, WIDE_LAST_NS));
        }
    return wanted_ns;
}

/* The stacks go into the monitor's step table, and the trace has only notes. */
static int sample(struct temp_trace *trace, struct rankscope_client *client, const char *job,
                  const uint32_t *ranks, size_t rank_count, error_text *error)
{
    const struct rankscope_trace_request request = {.size = sizeof(request),
                                                    .job = job,
                                                    .ranks = ranks,
                                                    .rank_count = rank_count,
                                                    .duration_ns = STACKS_MOMENT_NS,
                                                    .stacks = true,
                                                    .no_records = true};

    return temp_trace_fetch(trace, client, &request, error);
}

/* Samples the ranks that the hang names, or the job's first ranks if it names none. */
static int sample_named(struct temp_trace *trace, struct rankscope_client *client,
                        const struct finding *hang, error_text *error)
{
    uint32_t ranks[MAX_SAMPLED_RANKS];
    size_t count = 0;

    if (hang->rank)
        ranks[count++] = hang->rank->trainer.rank;
    BUFFER_EACH(const uint32_t, rank, &hang->ranks)
        if (count < MAX_SAMPLED_RANKS && (!hang->rank || *rank != ranks[0]))
            ranks[count++] = *rank;
    for (size_t r = 0; !hang->rank && !hang->ranks.size && r < hang->job->rank_count; r++)
        if (count < MAX_SAMPLED_RANKS)
            ranks[count++] = hang->job->ranks[r]->trainer.rank;
    return sample(trace, client, hang->job->ranks[0]->trainer.job, ranks, count, error);
}

static int sample_hangs(struct temp_trace *trace, struct rankscope_client *client,
                        const struct live_question *question, const struct verdict *verdict,
                        error_text *error)
{
    int result = 0;

    BUFFER_EACH(const struct finding, finding, &verdict->findings) {
        if (result || finding->outcome != OUTCOME_HUNG)
            continue;
        if (!question->has_hosts)
            return sample(trace, client, question->job, NULL, 0, error);
        result = sample_named(trace, client, finding, error);
    }
    return result;
}

int live_verdict_ask(struct verdict *verdict, struct rankscope_client *client,
                     const struct live_question *question, error_text *error)
{
    /* The rows of a thousand hosts may not fit in memory twice. */
    struct temp_trace trace = {.prefers_disk = question->has_hosts};
    struct step_window window =
        question->last_ns ? (struct step_window){question->last_ns, 0} : DEFAULT_WINDOW;
    int result = judge_rows(verdict, &trace, client, question->job, window, error);

    if (!result && !question->last_ns && reach_ns(verdict, window.last_ns) > window.last_ns) {
        window.last_ns = reach_ns(verdict, window.last_ns);
        result = judge_rows(verdict, &trace, client, question->job, window, error);
    }
    if (!result && question->wants_stacks)
        result = sample_hangs(&trace, client, question, verdict, error);
    if (!result && trace.fds.size)
        result = judge_rows(verdict, &trace, client, question->job, window, error);
    temp_trace_free(&trace);
    return result;
}
