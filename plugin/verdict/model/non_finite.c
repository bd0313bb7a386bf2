/* Finds the rank whose loss was the first not to be finite, in a job that has not recovered. */
#include "plugin/verdict/private.h"

#include <inttypes.h>

/* Its exception, or its check of the loss, came of that. A signal has another cause. */
static bool only_noticed(const struct finding *finding, uint64_t step)
{
    return finding->cause == CAUSE_DIED && finding->first_step >= step && finding->rank &&
           (finding->exception || finding->rank->exit.status);
}

/* Takes such a finding out of the verdict, and says what it was. */
static const char *take_death(struct verdict *verdict, const struct judged_job *job, uint64_t step)
{
    BUFFER_EACH(struct finding, finding, &verdict->findings) {
        if (finding->job != job || !only_noticed(finding, step))
            continue;
        const char *text = verdict_printf(
            verdict, "rank %u, which only noticed it, and ended in step %" PRIu64 "%s%s",
            finding->rank->trainer.rank, finding->first_step, finding->exception ? " with " : "",
            finding->exception ? finding->exception->type : "");
        finding_free(finding);
        verdict->findings.size -= sizeof(*finding);
        memmove(finding, (char *)verdict->findings.data + verdict->findings.size, sizeof(*finding));
        return text;
    }
    return NULL;
}

static void explain(struct verdict *verdict, struct finding *finding, size_t later_count)
{
    finding->headline = verdict_printf(verdict, "since step %" PRIu64, finding->first_step);
    if (finding->rank)
        finding->who = verdict_printf(verdict, "rank %u on %s", finding->rank->trainer.rank,
                                      finding->rank->trainer.host);
    else
        finding->who =
            finding->hits_every_rank
                ? "every rank"
                : verdict_printf(verdict, "ranks %s", text_of_ranks(&finding->ranks).text);
    finding->evidence = verdict_printf(
        verdict, "the loss was NaN or infinite in step %" PRIu64 ", and has not recovered%s",
        finding->first_step,
        later_count ? verdict_printf(verdict, "; that of %zu more rank(s) followed", later_count)
                    : "");
    if (!finding->rank)
        finding->advice = "they share their weights, so look at the update before that step: the "
                          "learning rate, gradient clipping and the precision";
}

void non_finite_find(struct verdict *verdict, const struct judged_job *job)
{
    const struct rank_steps *first = NULL;
    bool has_diverged = false;
    size_t count = 0;

    for (size_t r = 0; r < job->rank_count; r++) {
        const struct bad_loss *loss = &job->ranks[r]->bad_loss;

        has_diverged |= loss->has_diverged;
        count += loss->since_ns != 0;
        if (loss->since_ns && (!first || loss->step < first->bad_loss.step))
            first = job->ranks[r];
    }
    if (!first)
        return;
    struct finding finding = {
        .job = job,
        .outcome = OUTCOME_FAILED,
        .cause = CAUSE_NON_FINITE,
        .start_ns = first->bad_loss.since_ns,
        .end_ns = MAX(first->last_ns, first->bad_loss.since_ns),
        .first_step = first->bad_loss.step,
        .last_step = MAX(first->tail.number, first->bad_loss.step),
        .ruled_out = take_death(verdict, job, first->bad_loss.step),
    };
    if (!has_diverged && !finding.ruled_out)
        return;
    finding.cost_ns = finding.end_ns - finding.start_ns;
    for (size_t r = 0; r < job->rank_count; r++)
        if (job->ranks[r]->bad_loss.since_ns && job->ranks[r]->bad_loss.step == finding.first_step)
            verdict_append(verdict, &finding.ranks, &job->ranks[r]->trainer.rank, sizeof(uint32_t));
    size_t first_count = BUFFER_COUNT(&finding.ranks, uint32_t);
    finding.rank = first_count == 1 ? first : NULL;
    finding.hits_every_rank = first_count > 1 && first_count == job->rank_count;
    explain(verdict, &finding, count - first_count);
    verdict_add(verdict, &finding);
}
