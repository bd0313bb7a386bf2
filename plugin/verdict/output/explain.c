/* Puts a slowdown into words: how slow, who, why, what it was not, and what to do. */
#include "plugin/verdict/private.h"

#include <inttypes.h>

/* A finding that is being written, and what it is made from. */
struct draft {
    struct verdict *verdict;
    const struct attribution *losses;
    const struct judged_job *job;
    const struct slowdown *slow;
    struct finding *finding;
    const char *per_step;
};

static double mean_ns(const struct draft *draft, size_t rank, enum share share)
{
    return slowdown_excess_ns(draft->losses, draft->slow, rank, share) +
           draft->losses->baseline.shares[rank][share];
}

static const char *headline_of(const struct draft *draft)
{
    const struct slowdown *slow = draft->slow;
    uint64_t first = draft->finding->first_step, last = draft->finding->last_step;
    double slow_ns = slow->wall_ns / (double)slow->step_count;
    double normal_ns = MAX(slow_ns - slow->cost_ns / (double)slow->step_count, 1);
    error_text factor, when;

    if (slow->is_stall && slow->step_count == 1)
        return verdict_printf(draft->verdict,
                              "one stall of %s in step %" PRIu64 " (%s a step otherwise)",
                              TIME(slow->cost_ns), first, TIME(draft->losses->baseline.wall_ns));
    if (slow_ns < 20 * normal_ns)
        error_format(&factor, "+%.0f%%", 100 * (slow_ns / normal_ns - 1));
    else
        error_format(&factor, "%.0f times as long", slow_ns / normal_ns);
    if (slow->last + 3 >= draft->job->step_count)
        error_format(&when, "since step %" PRIu64, first);
    else
        error_format(&when, "in steps %" PRIu64 " to %" PRIu64, first, last);
    return verdict_printf(draft->verdict, "%s (%s -> %s a step) %s", factor.text, TIME(normal_ns),
                          TIME(slow_ns), when.text);
}

/* Lists the ranks that it hits in the finding, and describes them. */
static const char *list_ranks(const struct draft *draft)
{
    const struct slowdown *slow = draft->slow;
    const struct judged_job *job = draft->job;
    struct finding *finding = draft->finding;
    const struct rankscope_trainer *trainer = &finding->rank->trainer;
    size_t last = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        if (r == slow->rank || (slow->is_hit && slow->is_hit[r]))
            verdict_append(draft->verdict, &finding->ranks, &job->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
    finding->hits_every_rank =
        job->stepping_count > 1 && BUFFER_COUNT(&finding->ranks, uint32_t) == job->stepping_count;
    for (size_t s = slow->first; s <= slow->last; s++)
        last += job->uses[s] == STEP_JUDGED && draft->losses->last_ranks[s] == slow->rank;
    if (BUFFER_COUNT(&finding->ranks, uint32_t) > 1)
        return verdict_printf(draft->verdict, "%s%s; most of all rank %u on %s",
                              finding->hits_every_rank ? "every rank" : "ranks ",
                              finding->hits_every_rank ? "" : text_of_ranks(&finding->ranks).text,
                              trainer->rank, trainer->host);
    if (job->stepping_count > 1 && slow->step_count > 1)
        return verdict_printf(draft->verdict, "rank %u on %s, last to arrive in %zu of %zu steps",
                              trainer->rank, trainer->host, last, slow->step_count);
    return verdict_printf(draft->verdict, "rank %u on %s", trainer->rank, trainer->host);
}

static void write_ruled_out(const struct draft *draft)
{
    static const struct {
        const char *name;
        enum share first, last;
    } groups[] = {
        {"CPU wait", SHARE_FOREIGN_CPU, SHARE_JOB_CPU},
        {"throttling", SHARE_THROTTLED, SHARE_THROTTLED},
        {"interrupts", SHARE_IRQ, SHARE_IRQ},
        {"memory", SHARE_MINOR_FAULTS, SHARE_COMPACTION},
        {"I/O", SHARE_IO, SHARE_IO},
        {"GC", SHARE_GC, SHARE_GC},
        {"GIL", SHARE_GIL, SHARE_GIL},
        {"loader", SHARE_DATA, SHARE_DATA},
    };
    const struct slowdown *slow = draft->slow;
    const struct rank_steps *rank = draft->finding->rank;
    struct verdict_text text;

    if (!verdict_text_open(&text, draft->verdict))
        return;
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        bool is_unseen = (rank->lacks_scheduler && groups[i].first != SHARE_GC &&
                          groups[i].first != SHARE_DATA) ||
                         (rank->lacks_memory && groups[i].first == SHARE_MINOR_FAULTS);
        double ns = 0, excess_ns = 0;

        for (enum share share = groups[i].first; share <= groups[i].last; share++) {
            ns += mean_ns(draft, slow->rank, share);
            excess_ns += slowdown_excess_ns(draft->losses, slow, slow->rank, share);
            is_unseen |= share_words[share].cause == draft->finding->cause;
        }
        if (!is_unseen && excess_ns < slow->cost_ns / (double)slow->step_count / 4)
            fprintf(text.out, "%s%s %.*f ms", ftell(text.out) ? ", " : "", groups[i].name,
                    ns >= MS_NS / 20 && ns < 10 * MS_NS, ns / MS_NS);
    }
    draft->finding->ruled_out = verdict_text_close(&text);
}

static double peers_ns(const struct draft *draft)
{
    const struct slowdown *slow = draft->slow;
    struct buffer values = {0};

    for (size_t r = 0; r < draft->job->stepping_count; r++)
        if (r != slow->rank && !(slow->is_hit && slow->is_hit[r]))
            verdict_append(draft->verdict, &values, &(double){mean_ns(draft, r, slow->share)},
                           sizeof(double));
    double ns = values.size ? median_of(values.data, BUFFER_COUNT(&values, double)) : -1;
    buffer_free(&values);
    return ns;
}

/* The same kernels take longer on a slow device. More of them are more work. */
static void check_kernels(const struct draft *draft, const struct inquiry *inquiry, FILE *evidence)
{
    const struct judged_job *job = draft->job;
    const struct slowdown *slow = draft->slow;
    double kernels = 0, usual = 0;
    size_t others = 0;

    for (size_t i = 0; i < inquiry->row_count; i++)
        kernels += inquiry->rows[i]->kernels / (double)inquiry->row_count;
    for (size_t s = 0; s < job->step_count; s++)
        for (size_t r = 0; job->uses[s] == STEP_JUDGED && r < job->stepping_count; r++)
            if (inquiry->other_count ? r == slow->rank && (s < slow->first || s > slow->last)
                                     : r != slow->rank) {
                usual += job_row(job, r, s)->kernels;
                others++;
            }
    usual /= (double)MAX(others, 1);
    double baseline_ns = draft->losses->baseline.shares[slow->rank][SHARE_KERNELS];
    if (!usual || kernels / usual - 1 < inquiry->excess_ns / MAX(baseline_ns, 1) / 2)
        return;
    draft->finding->cause = CAUSE_MORE_WORK;
    fprintf(evidence, "; %.0f kernels in place of %.0f", kernels, usual);
}

static void write_evidence(const struct draft *draft)
{
    const struct slowdown *slow = draft->slow;
    const struct judged_job *job = draft->job;
    const struct share_words *words = &share_words[slow->share];
    const struct step_row **rows = calloc(job->step_count, sizeof(void *));
    struct inquiry inquiry = {
        .rank = draft->finding->rank,
        .rows = rows,
        .share = slow->share,
        .excess_ns = MAX(slowdown_excess_ns(draft->losses, slow, slow->rank, slow->share), 1),
    };
    double peer_ns = peers_ns(draft), usual_ns = 0;
    struct verdict_text text;

    draft->verdict->is_out_of_memory |= !rows;
    for (size_t s = 0; rows && s < job->step_count; s++) {
        const struct step_row *row = job_row(job, slow->rank, s);

        if (job->uses[s] != STEP_JUDGED)
            continue;
        if (s >= slow->first && s <= slow->last) {
            rows[inquiry.row_count++] = row;
        } else {
            rows[job->step_count - ++inquiry.other_count] = row;
            usual_ns += row->shares[slow->share];
        }
    }
    usual_ns /= (double)MAX(inquiry.other_count, 1);
    /* A few steps at the edge of a slowdown that fills the trace show nothing of a better time. */
    if (inquiry.other_count < SEVERAL ||
        usual_ns > mean_ns(draft, slow->rank, slow->share) - inquiry.excess_ns / 2)
        inquiry.other_count = 0;
    if (rows && verdict_text_open(&text, draft->verdict)) {
        inquiry.other_rows = rows + job->step_count - inquiry.other_count;
        fprintf(text.out, "%s %s%s %s", words->verb, TIME(mean_ns(draft, slow->rank, slow->share)),
                draft->per_step, words->rest);
        if (peer_ns >= 0)
            fprintf(text.out, " (peers: %s%s", TIME(peer_ns), inquiry.other_count ? ", " : ")");
        if (inquiry.other_count)
            fprintf(text.out, "%sother steps: %s)", peer_ns >= 0 ? "" : " (", TIME(usual_ns));
        draft->verdict->is_out_of_memory |= !source_find(&inquiry, draft->finding, text.out);
        if (slow->share == SHARE_KERNELS)
            check_kernels(draft, &inquiry, text.out);
        draft->finding->evidence = verdict_text_close(&text);
    }
    free(rows);
}

static void write_no_culprit(const struct draft *draft)
{
    const struct judged_job *job = draft->job;
    struct finding *finding = draft->finding;
    double transfers_ns = 0;
    double more_ns = draft->slow->cost_ns / (double)draft->slow->step_count;

    for (size_t s = draft->slow->first; s <= draft->slow->last; s++)
        if (job->uses[s] == STEP_JUDGED)
            transfers_ns += step_transfer_ns(job, s) - draft->losses->baseline.transfer_ns;
    if (job->stepping_count == job->world_size && transfers_ns < draft->slow->cost_ns / 3) {
        finding->cause = CAUSE_UNKNOWN;
        finding->who = "no one rank: all of them waited";
        finding->evidence = verdict_printf(draft->verdict,
                                           "they waited %s more%s for each other, though none was "
                                           "busier and not all transfers took longer",
                                           TIME(more_ns), draft->per_step);
        finding->advice =
            "look at the slow steps in a timeline, and at the links within each group of ranks";
    } else if (job->stepping_count == job->world_size) {
        finding->who = "no one rank: all of them waited";
        finding->evidence = verdict_printf(
            draft->verdict, "collectives took %s more%s, even for the last rank to arrive",
            TIME(more_ns), draft->per_step);
    } else {
        finding->cause = CAUSE_UNKNOWN;
        finding->who =
            verdict_printf(draft->verdict, "none of the %zu rank(s) here", job->stepping_count);
        finding->evidence = verdict_printf(
            draft->verdict,
            "they waited %s more%s in collectives, for the network or for one of the %zu "
            "rank(s) whose steps are missing",
            TIME(more_ns), draft->per_step, job->world_size - job->stepping_count);
        finding->advice = ADVICE_FOR_ABSENT_RANKS;
    }
}

void slowdown_explain(struct verdict *verdict, const struct attribution *losses,
                      const struct slowdown *slow)
{
    const struct judged_job *job = losses->job;
    struct finding finding = {
        .job = job,
        .outcome = OUTCOME_SLOW,
        .cause = slow->cause,
        .rank = slow->rank == NO_RANK ? NULL : job->stepping[slow->rank],
        .cost_ns = whole_ns(slow->cost_ns),
        .first_step = job_row(job, 0, slow->first)->number,
        .last_step = job_row(job, 0, slow->last)->number,
        .first_index = slow->first,
        .end_index = slow->last + 1,
        .culprit_cpu = -1,
    };
    const char *per_step = slow->step_count > 1 ? " a step" : "";
    const struct draft draft = {verdict, losses, job, slow, &finding, per_step};

    finding.headline = headline_of(&draft);
    if (finding.rank) {
        finding.who = list_ranks(&draft);
        write_evidence(&draft);
        write_ruled_out(&draft);
    } else {
        write_no_culprit(&draft);
    }
    if (finding.culprit_cpu >= 0)
        finding.advice = verdict_printf(
            verdict, "move %s off CPU %d, or give the rank CPUs of its own",
            *finding.culprit_comm ? finding.culprit_comm : "that process", finding.culprit_cpu);
    verdict_add(verdict, &finding);
}
