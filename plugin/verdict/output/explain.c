/* Puts a slowdown into words: how slow, who, why, what it was not, and what to do. */
#include "plugin/verdict/model/slowdowns.h"

#include <inttypes.h>
#include <math.h>

static double mean_cost_ns(const struct evidence *evidence)
{
    return evidence->slow->cost_ns / (double)stretch_length(&evidence->slow->stretch);
}

static const char *per_step(const struct evidence *evidence)
{
    const struct stretch *stretch = &evidence->slow->stretch;

    if (stretch->period)
        return " in each of those steps";
    return stretch_length(stretch) > 1 ? " a step" : "";
}

static error_text text_of_when(const struct evidence *evidence, const struct finding *finding)
{
    error_text text;

    if (evidence->is_going_on)
        error_format(&text, "since step %" PRIu64, finding->first_step);
    else
        error_format(&text, "in steps %" PRIu64 " to %" PRIu64, finding->first_step,
                     finding->last_step);
    return text;
}

static const char *headline_of(struct verdict *verdict, const struct evidence *evidence,
                               const struct finding *finding)
{
    const struct slowdown *slow = evidence->slow;
    const struct stretch *stretch = &slow->stretch;
    const error_text when = text_of_when(evidence, finding);
    double cost_ns = mean_cost_ns(evidence), step_ns = evidence->step_ns;
    bool is_hidden = slow->gain_ns < slow->cost_ns / 2;
    /* The step before is shown only where this finding is what changed it. */
    bool is_observed = !is_hidden && evidence->before_ns > 0 &&
                       fabs(step_ns - evidence->before_ns - cost_ns) < cost_ns / 4;
    double other_ns = is_observed
                          ? evidence->before_ns
                          : MAX(1, step_ns - slow->gain_ns / (double)stretch_length(stretch));
    double ratio = is_hidden ? 1 + cost_ns / MAX(MIN(step_ns - cost_ns, evidence->usual_ns), 1)
                             : step_ns / other_ns;
    error_text factor;

    if (stretch_length(stretch) == 1)
        return verdict_printf(verdict, "one stall of %s in step %" PRIu64 " (%s a step otherwise)",
                              TIME(slow->cost_ns), finding->first_step, TIME(evidence->usual_ns));
    if (stretch->period)
        return verdict_printf(verdict, "%s more once in %" PRIu64 " steps (%s a step otherwise) %s",
                              TIME(stretch->hit_ns * slow->cost_ns / stretch->excess_ns),
                              stretch->period, TIME(evidence->usual_ns), when.text);
    if (stretch->is_rising && evidence->after_ns > evidence->before_ns)
        return verdict_printf(verdict, "a steady rise (%s -> %s a step) %s",
                              TIME(evidence->before_ns), TIME(evidence->after_ns), when.text);
    if (ratio < 20)
        error_format(&factor, "+%.0f%%", 100 * (ratio - 1));
    else
        error_format(&factor, "%.0f times as long", ratio);
    if (is_hidden)
        return verdict_printf(verdict,
                              "%s (%s in steps of %s, mostly hidden behind another finding) %s",
                              factor.text, TIME(cost_ns), TIME(step_ns), when.text);
    if (is_observed)
        return verdict_printf(verdict, "%s (%s -> %s a step) %s", factor.text, TIME(other_ns),
                              TIME(step_ns), when.text);
    return verdict_printf(verdict, "%s (%s a step, which would be %s) %s", factor.text,
                          TIME(step_ns), TIME(other_ns), when.text);
}

static void write_stage(const struct judged_job *job, uint32_t rank, FILE *out)
{
    if (job->stage_count > 1)
        fprintf(out, " (stage %u of %u)", job->roles[job->rank_roles[rank]].stage + 1,
                job->stage_count);
}

static bool has_one_role(const struct judged_job *job, const struct slowdown *slow)
{
    BUFFER_EACH(const uint32_t, rank, &slow->members)
        if (job->rank_roles[*rank] != job->rank_roles[slow->worst])
            return false;
    return true;
}

static void write_ranks(const struct finding *finding, FILE *out)
{
    if (finding->hits_every_rank)
        fputs("every rank", out);
    else
        fprintf(out, "rank%s %s", finding->ranks.size > sizeof(uint32_t) ? "s" : "",
                text_of_ranks(&finding->ranks).text);
}

static void write_waiters(const struct finding *finding, FILE *out)
{
    uint32_t count = finding->direct_waiters;

    if (count)
        fprintf(out, "; %u rank%s for %s", count, count > 1 ? "s wait" : " waits",
                finding->ranks.size > sizeof(uint32_t) ? "them" : "it");
    if (finding->indirect_waiters)
        fprintf(out, " directly, and %u through %s", finding->indirect_waiters,
                count > 1 ? "those" : "that one");
}

static void write_who(const struct evidence *evidence, const struct finding *finding, FILE *out)
{
    const struct slowdown *slow = evidence->slow;

    switch (slow->subject) {
    case SUBJECT_RANKS:
    case SUBJECT_WORKER:
        fputs(text_of_blamed(evidence->verdict, finding), out);
        write_stage(finding->job, slow->worst, out);
        break;
    case SUBJECT_STAGE:
        write_ranks(finding, out);
        if (has_one_role(finding->job, slow))
            write_stage(finding->job, slow->worst, out);
        break;
    case SUBJECT_LOAD:
        fputs("no one rank: the slowest changes from step to step, among ", out);
        fprintf(out, "ranks %s", text_of_ranks(&finding->ranks).text);
        break;
    case SUBJECT_LINKS:
        fprintf(out, "no one rank: the %s \"%s\", of ranks %s",
                evidence->link->is_messages ? "link" : "group", finding->group_name,
                text_of_ranks(&finding->group_ranks).text);
        if (slow->named_count > 1)
            fprintf(out, ", and %zu more", slow->named_count - 1);
        break;
    case SUBJECT_JOB:
        if (evidence->is_whole_job)
            fputs("no one rank: all of them waited", out);
        else
            fprintf(out, "none of the %zu rank(s) here", finding->job->stepping_count);
    }
    write_waiters(finding, out);
}

static void write_share(const struct evidence *evidence, const struct finding *finding, FILE *out)
{
    bool is_lock = evidence->slow->share == SHARE_GIL && finding->cause == CAUSE_BLOCKED;
    const struct share_words *words = &share_words[is_lock ? SHARE_LOCK : evidence->slow->share];
    bool has_peers = evidence->peers_ns >= 0, has_earlier = evidence->earlier_ns >= 0;
    bool is_sampled = evidence->slow->share == SHARE_UNSEEN && finding->cause == CAUSE_BLOCKED;

    fprintf(out, "%s %s%s %s", words->verb, TIME(evidence->own_ns), per_step(evidence),
            is_sampled ? "outside collectives" : words->rest);
    if (has_peers)
        fprintf(out, " (peers: %s%s", TIME(evidence->peers_ns), has_earlier ? ", " : ")");
    if (has_earlier)
        fprintf(out, "%sother steps: %s)", has_peers ? "" : " (", TIME(evidence->earlier_ns));
    if (evidence->phase == PHASE_BETWEEN)
        fputs(", between the optimizer and the next forward", out);
    else if (evidence->phase == PHASE_OTHER)
        fputs(", outside the model", out);
    else if (evidence->phase != PHASE_COUNT && evidence->phase != PHASE_DATALOADER &&
             !evidence->source.range)
        fprintf(out, "; in \"%s\"", phase_names[evidence->phase]);
    if (evidence->restarts_workers)
        fputs(", whose workers start anew in each epoch", out);
    source_print(finding->rank, &evidence->source, out);
    if (finding->cause == CAUSE_CPU_CONTENTION && finding->culprit_rank)
        fputs(text_of_threads(finding->rank).text, out);
    if (evidence->kernels)
        fprintf(out, "; %.0f kernels in place of %.0f", evidence->kernels, evidence->usual_kernels);
}

static void write_longer_waits(const struct evidence *evidence, FILE *out)
{
    const struct stretch *stretch = &evidence->slow->stretch;
    double more_ns = stretch->period ? stretch->hit_ns : mean_cost_ns(evidence);

    if (evidence->slow->cause == CAUSE_SLOW_COMMUNICATION)
        fprintf(out, "collectives took %s more%s, even for the last rank to arrive", TIME(more_ns),
                per_step(evidence));
    else if (evidence->is_whole_job)
        fprintf(out,
                "they waited %s more%s for each other, though none was clearly busier and no link "
                "was clearly slower",
                TIME(more_ns), per_step(evidence));
    else
        fprintf(out,
                "they waited %s more%s in collectives, for the network or for a rank whose steps "
                "are missing",
                TIME(more_ns), per_step(evidence));
}

static void write_why(const struct evidence *evidence, const struct finding *finding, FILE *out)
{
    switch (evidence->slow->subject) {
    case SUBJECT_RANKS:
        write_share(evidence, finding, out);
        break;
    case SUBJECT_WORKER:
        fprintf(out, "%s, was busy for %s a step, which is longer than a step would be",
                text_of_contributor(finding->rank, evidence->slow->worker).text,
                TIME(evidence->slow->worker_ns));
        break;
    case SUBJECT_STAGE:
        fprintf(out, "worked for %s in a usual step, and the other ranks for %s",
                TIME(evidence->own_ns), TIME(evidence->peers_ns));
        break;
    case SUBJECT_LOAD:
        fprintf(out,
                "the busiest rank of a step worked for %s on average, and the mean rank for %s",
                TIME(evidence->own_ns), TIME(evidence->peers_ns));
        break;
    case SUBJECT_LINKS:
        fprintf(out, "its %s took %s%s in place of %s, even for the last rank to arrive",
                evidence->link->is_messages ? "messages" : "collectives", TIME(evidence->own_ns),
                per_step(evidence), TIME(evidence->earlier_ns));
        break;
    case SUBJECT_JOB:
        write_longer_waits(evidence, out);
    }
    if (finding->cause == CAUSE_PROFILER)
        fputs("; a profiler ran in those steps", out);
}

static void write_ruled_out(const struct evidence *evidence, const struct finding *finding,
                            FILE *out)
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
    const struct rank_steps *rank = finding->rank;

    for (size_t i = 0; evidence->slow->subject == SUBJECT_RANKS && i < COUNT_OF(groups); i++) {
        bool is_unseen = (rank->lacks_scheduler && groups[i].first != SHARE_GC &&
                          groups[i].first != SHARE_DATA) ||
                         (rank->lacks_memory && groups[i].first == SHARE_MINOR_FAULTS);
        double ns = 0, excess_ns = 0;

        for (enum share share = groups[i].first; share <= groups[i].last; share++) {
            ns += evidence->shares_ns[share];
            excess_ns += evidence->excess_ns[share];
            is_unseen |= share_words[share].cause == finding->cause;
        }
        if (!is_unseen && excess_ns < mean_cost_ns(evidence) / 4)
            fprintf(out, "%s%s %.*f ms", ftell(out) ? ", " : "", groups[i].name,
                    ns >= MS_NS / 20 && ns < 10 * MS_NS, ns / MS_NS);
    }
}

/* NULL for that of advice_for(). */
static const char *advice_of(struct verdict *verdict, const struct evidence *evidence,
                             const struct finding *finding)
{
    const struct contributor *holder = evidence->source.cpu_holder;

    if (finding->cause == CAUSE_UNKNOWN && evidence->slow->subject == SUBJECT_JOB)
        return evidence->is_whole_job ? "look at the slow steps in a timeline"
                                      : ADVICE_FOR_ABSENT_RANKS;
    if (evidence->restarts_workers)
        return ADVICE_FOR_WORKER_RESTARTS;
    if (finding->cause == CAUSE_PAGE_FAULTS && evidence->slow->share == SHARE_MINOR_FAULTS)
        return "it touches fresh memory in each step: reuse buffers, and free what it keeps";
    if (finding->cause != CAUSE_CPU_CONTENTION || !holder || holder->is_own || holder->job_rank)
        return NULL;
    if (evidence->source.held_share < EXPLAINED_SHARE)
        return "give the rank CPUs of its own";
    return verdict_printf(verdict, "move %s off CPU %u, or give the rank CPUs of its own",
                          *holder->comm ? holder->comm : "that process", holder->cpu);
}

static const char *
written(struct verdict *verdict, const struct evidence *evidence, const struct finding *finding,
        void (*write)(const struct evidence *evidence, const struct finding *finding, FILE *out))
{
    struct verdict_text text;

    if (!verdict_text_open(&text, verdict))
        return "";
    write(evidence, finding, text.out);
    return verdict_text_close(&text);
}

void explain_slowdown(struct verdict *verdict, const struct evidence *evidence,
                      struct finding *finding)
{
    finding->headline = headline_of(verdict, evidence, finding);
    finding->who = written(verdict, evidence, finding, write_who);
    finding->evidence = written(verdict, evidence, finding, write_why);
    finding->ruled_out = written(verdict, evidence, finding, write_ruled_out);
    finding->advice = advice_of(verdict, evidence, finding);
}
