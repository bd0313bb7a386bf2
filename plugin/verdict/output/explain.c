/* Puts a slowdown into words: how slow, who, why, what it was not, and what to do. */
#include "plugin/verdict/private.h"

#include <inttypes.h>

struct telling {
    struct verdict *verdict;
    const struct attribution *attribution;
    const struct judged_job *job;
    const struct slowdown *slowdown;
    struct finding finding;
    const char *per_step;
};

static double mean_ns(const struct telling *telling, size_t rank, enum share share)
{
    return slowdown_excess_ns(telling->attribution, telling->slowdown, rank, share) +
           telling->attribution->baseline.shares[rank][share];
}

static void tell_headline(struct telling *telling)
{
    const struct slowdown *slowdown = telling->slowdown;
    const struct finding *finding = &telling->finding;
    double slow_ns = slowdown->wall_ns / (double)slowdown->step_count;
    double normal_ns = MAX(slow_ns - slowdown->cost_ns / (double)slowdown->step_count, 1);
    error_text when;

    if (slowdown->is_stall && slowdown->step_count == 1) {
        telling->finding.headline = verdict_printf(
            telling->verdict, "one stall of %s in step %" PRIu64 " (%s a step otherwise)",
            TIME(slowdown->cost_ns), finding->first_step,
            TIME(telling->attribution->baseline.wall_ns));
        return;
    }
    if (slowdown->last + 3 >= telling->job->step_count)
        error_format(&when, "since step %" PRIu64, finding->first_step);
    else
        error_format(&when, "in steps %" PRIu64 " to %" PRIu64, finding->first_step,
                     finding->last_step);
    telling->finding.headline = verdict_printf(
        telling->verdict,
        slow_ns < 20 * normal_ns ? "+%.0f%% (%s -> %s a step) %s"
                                 : "%.0f times as long (%s -> %s a step) %s",
        slow_ns < 20 * normal_ns ? 100 * (slow_ns / normal_ns - 1) : slow_ns / normal_ns,
        TIME(normal_ns), TIME(slow_ns), when.text);
}

static void tell_who(struct telling *telling)
{
    const struct slowdown *slowdown = telling->slowdown;
    const struct judged_job *job = telling->job;
    struct finding *finding = &telling->finding;
    const struct rankscope_trainer *trainer = &finding->rank->trainer;
    size_t last = 0;

    for (size_t r = 0; r < job->stepping_count; r++)
        if (r == slowdown->rank || (slowdown->is_hit && slowdown->is_hit[r]))
            verdict_append(telling->verdict, &finding->ranks, &job->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
    finding->hits_every_rank =
        job->stepping_count > 1 && BUFFER_COUNT(&finding->ranks, uint32_t) == job->stepping_count;
    for (size_t s = slowdown->first; s <= slowdown->last; s++)
        last +=
            job->uses[s] == STEP_JUDGED && telling->attribution->last_ranks[s] == slowdown->rank;
    if (BUFFER_COUNT(&finding->ranks, uint32_t) > 1)
        finding->who =
            verdict_printf(telling->verdict, "%s%s; most of all rank %u on %s",
                           finding->hits_every_rank ? "every rank" : "ranks ",
                           finding->hits_every_rank ? "" : text_of_ranks(&finding->ranks).text,
                           trainer->rank, trainer->host);
    else if (job->stepping_count > 1 && slowdown->step_count > 1)
        finding->who =
            verdict_printf(telling->verdict, "rank %u on %s, last to arrive in %zu of %zu steps",
                           trainer->rank, trainer->host, last, slowdown->step_count);
    else
        finding->who =
            verdict_printf(telling->verdict, "rank %u on %s", trainer->rank, trainer->host);
}

static void tell_ruled_out(struct telling *telling)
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
    const struct slowdown *slowdown = telling->slowdown;
    const struct rank_steps *rank_steps = telling->finding.rank;
    struct verdict_text text;

    if (!verdict_text_open(&text, telling->verdict))
        return;
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        bool is_unseen = (rank_steps->lacks_scheduler && groups[i].first != SHARE_GC &&
                          groups[i].first != SHARE_DATA) ||
                         (rank_steps->lacks_memory && groups[i].first == SHARE_MINOR_FAULTS);
        double ns = 0, excess_ns = 0;

        for (enum share share = groups[i].first; share <= groups[i].last; share++) {
            ns += mean_ns(telling, slowdown->rank, share);
            excess_ns += slowdown_excess_ns(telling->attribution, slowdown, slowdown->rank, share);
            is_unseen |= share_words[share].cause == telling->finding.cause;
        }
        if (!is_unseen && excess_ns < slowdown->cost_ns / (double)slowdown->step_count / 4)
            fprintf(text.out, "%s%s %.*f ms", ftell(text.out) ? ", " : "", groups[i].name,
                    ns >= MS_NS / 20 && ns < 10 * MS_NS, ns / MS_NS);
    }
    telling->finding.ruled_out = verdict_text_close(&text);
}

static double peers_ns(const struct telling *telling)
{
    const struct slowdown *slowdown = telling->slowdown;
    struct buffer values = {0};
    double ns;

    for (size_t r = 0; r < telling->job->stepping_count; r++) {
        ns = mean_ns(telling, r, slowdown->share);
        if (r != slowdown->rank && !(slowdown->is_hit && slowdown->is_hit[r]))
            verdict_append(telling->verdict, &values, &ns, sizeof(ns));
    }
    ns = values.size ? median_of(values.data, BUFFER_COUNT(&values, double)) : -1;
    buffer_free(&values);
    return ns;
}

/* The same kernels take longer on a slow device. More of them are more work. */
static void check_kernels(struct telling *telling, const struct inquiry *inquiry, FILE *evidence)
{
    const struct judged_job *job = telling->job;
    const struct slowdown *slowdown = telling->slowdown;
    double kernels = 0, usual = 0;
    size_t others = 0;

    for (size_t i = 0; i < inquiry->row_count; i++)
        kernels += inquiry->rows[i]->kernels / (double)inquiry->row_count;
    for (size_t s = 0; s < job->step_count; s++)
        for (size_t r = 0; job->uses[s] == STEP_JUDGED && r < job->stepping_count; r++)
            if (inquiry->other_count
                    ? r == slowdown->rank && (s < slowdown->first || s > slowdown->last)
                    : r != slowdown->rank) {
                usual += job_row(job, r, s)->kernels;
                others++;
            }
    usual /= (double)MAX(others, 1);
    if (!usual ||
        kernels / usual - 1 <
            inquiry->excess_ns /
                MAX(telling->attribution->baseline.shares[slowdown->rank][SHARE_KERNELS], 1) / 2)
        return;
    telling->finding.cause = CAUSE_MORE_WORK;
    fprintf(evidence, "; %.0f kernels in place of %.0f", kernels, usual);
}

static void tell_evidence(struct telling *telling)
{
    const struct slowdown *slowdown = telling->slowdown;
    const struct judged_job *job = telling->job;
    const struct share_words *words = &share_words[slowdown->share];
    const struct step_row **rows = calloc(job->step_count, sizeof(void *));
    struct inquiry inquiry = {
        .rank_steps = telling->finding.rank,
        .rows = rows,
        .share = slowdown->share,
        .excess_ns = MAX(
            slowdown_excess_ns(telling->attribution, slowdown, slowdown->rank, slowdown->share), 1),
    };
    double peer_ns = peers_ns(telling), usual_ns = 0;
    struct verdict_text text;

    telling->verdict->is_out_of_memory |= !rows;
    for (size_t s = 0; rows && s < job->step_count; s++) {
        const struct step_row *row = job_row(job, slowdown->rank, s);

        if (job->uses[s] != STEP_JUDGED)
            continue;
        if (s >= slowdown->first && s <= slowdown->last) {
            rows[inquiry.row_count++] = row;
        } else {
            rows[job->step_count - ++inquiry.other_count] = row;
            usual_ns += row->shares[slowdown->share];
        }
    }
    usual_ns /= (double)MAX(inquiry.other_count, 1);
    /* A few steps at the edge of a slowdown that fills the trace show nothing of a better time. */
    if (inquiry.other_count < SEVERAL ||
        usual_ns > mean_ns(telling, slowdown->rank, slowdown->share) - inquiry.excess_ns / 2)
        inquiry.other_count = 0;
    if (rows && verdict_text_open(&text, telling->verdict)) {
        inquiry.other_rows = rows + job->step_count - inquiry.other_count;
        fprintf(text.out, "%s %s%s %s", words->verb,
                TIME(mean_ns(telling, slowdown->rank, slowdown->share)), telling->per_step,
                words->rest);
        if (peer_ns >= 0)
            fprintf(text.out, " (peers: %s%s", TIME(peer_ns), inquiry.other_count ? ", " : ")");
        if (inquiry.other_count)
            fprintf(text.out, "%sother steps: %s)", peer_ns >= 0 ? "" : " (", TIME(usual_ns));
        telling->verdict->is_out_of_memory |= !source_find(&inquiry, &telling->finding, text.out);
        if (slowdown->share == SHARE_KERNELS)
            check_kernels(telling, &inquiry, text.out);
        telling->finding.evidence = verdict_text_close(&text);
    }
    free(rows);
}

static void tell_of_nobody(struct telling *telling)
{
    const struct judged_job *job = telling->job;
    struct finding *finding = &telling->finding;
    double transfers_ns = 0;
    double more_ns = telling->slowdown->cost_ns / (double)telling->slowdown->step_count;

    for (size_t s = telling->slowdown->first; s <= telling->slowdown->last; s++)
        transfers_ns += job->uses[s] == STEP_JUDGED
                            ? step_transfer_ns(job, s) - telling->attribution->baseline.transfer_ns
                            : 0;
    if (job->stepping_count == job->world_size && transfers_ns < telling->slowdown->cost_ns / 3) {
        finding->cause = CAUSE_UNKNOWN;
        finding->who = verdict_printf(telling->verdict, "no one rank: all of them waited");
        finding->evidence = verdict_printf(telling->verdict,
                                           "they waited %s more%s for each other, though none was "
                                           "busier and not all transfers took longer",
                                           TIME(more_ns), telling->per_step);
        finding->advice = verdict_printf(
            telling->verdict,
            "look at the slow steps in a timeline, and at the links within each group of ranks");
        return;
    }
    if (job->stepping_count == job->world_size) {
        finding->who = verdict_printf(telling->verdict, "no one rank: all of them waited");
        finding->evidence = verdict_printf(
            telling->verdict, "collectives took %s more%s, even for the last rank to arrive",
            TIME(more_ns), telling->per_step);
        return;
    }
    finding->cause = CAUSE_UNKNOWN;
    finding->who =
        verdict_printf(telling->verdict, "none of the %zu rank(s) here", job->stepping_count);
    finding->evidence = verdict_printf(
        telling->verdict,
        "they waited %s more%s in collectives, for the network or for one of the %zu "
        "rank(s) whose steps are missing",
        TIME(more_ns), telling->per_step, job->world_size - job->stepping_count);
    finding->advice = verdict_printf(telling->verdict, ADVICE_FOR_ABSENT_RANKS);
}

void slowdown_explain(struct verdict *verdict, const struct attribution *attribution,
                      const struct slowdown *slowdown)
{
    const struct judged_job *job = attribution->job;
    struct telling telling = {
        .verdict = verdict,
        .attribution = attribution,
        .job = job,
        .slowdown = slowdown,
        .per_step = slowdown->step_count > 1 ? " a step" : "",
        .finding =
            {
                .job = job,
                .outcome = OUTCOME_SLOW,
                .cause = slowdown->cause,
                .rank = slowdown->rank == NO_RANK ? NULL : job->stepping[slowdown->rank],
                .cost_ns = whole_ns(slowdown->cost_ns),
                .first_step = job_row(job, 0, slowdown->first)->number,
                .last_step = job_row(job, 0, slowdown->last)->number,
                .first_index = slowdown->first,
                .end_index = slowdown->last + 1,
                .culprit_cpu = -1,
            },
    };
    struct finding *finding = &telling.finding;

    tell_headline(&telling);
    if (finding->rank) {
        tell_who(&telling);
        tell_evidence(&telling);
        tell_ruled_out(&telling);
    } else {
        tell_of_nobody(&telling);
    }
    if (finding->culprit_cpu >= 0)
        finding->advice = verdict_printf(
            verdict, "move %s off CPU %d, or give the rank CPUs of its own",
            *finding->culprit_comm ? finding->culprit_comm : "that process", finding->culprit_cpu);
    verdict_add(verdict, finding);
}
