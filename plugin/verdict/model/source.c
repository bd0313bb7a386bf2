/* Adds up a slowdown's contributions, and follows them from the training thread to a culprit. */
#include "plugin/verdict/private.h"

/* A contributor's mean times in a step: in the slowdown, and outside it. */
struct tally {
    struct entry entry;
    const struct contributor *who;
    double ns[CONTRIBUTION_TYPE_COUNT], usual_ns[CONTRIBUTION_TYPE_COUNT];
};

struct tracing {
    const struct inquiry *inquiry;
    struct table tallies; /* by contributor */
    struct source *source;
};

static bool add_rows(struct tracing *tracing, const struct step_row *const *rows, size_t count,
                     bool is_usual)
{
    for (size_t i = 0; i < count; i++)
        EACH_CONTRIBUTION(item, tracing->inquiry->rank, rows[i]) {
            struct tally *tally = table_get(&tracing->tallies, &item->contributor, sizeof(void *),
                                            sizeof(*tally), SIZE_MAX);

            if (!tally)
                return false;
            tally->who = item->contributor;
            (is_usual ? tally->usual_ns : tally->ns)[item->type] += item->ns / (double)count;
        }
    return true;
}

static double excess_of(const struct tally *tally, unsigned type)
{
    return tally ? tally->ns[type] - tally->usual_ns[type] : 0;
}

typedef bool (*contributor_test)(const struct tracing *tracing, const struct contributor *who);

static bool is_recent(const struct tracing *tracing, const struct contributor *who)
{
    return !who->last_ns || who->last_ns > tracing->inquiry->after_ns;
}

static bool is_stranger(const struct tracing *tracing, const struct contributor *who)
{
    return !who->is_own && !who->job_rank;
}

static bool is_of_other_rank(const struct tracing *tracing, const struct contributor *who)
{
    return !who->is_own && who->job_rank;
}

static bool is_own(const struct tracing *tracing, const struct contributor *who)
{
    return who->is_own;
}

static bool is_sibling(const struct tracing *tracing, const struct contributor *who)
{
    const struct rank_steps *rank = tracing->inquiry->rank;

    return who->pid == rank->trainer.pid && who->tid != rank->tid;
}

static const struct tally *find_most(const struct tracing *tracing, unsigned type,
                                     contributor_test test)
{
    const struct tally *most = NULL;

    TABLE_EACH(tally, tally, &tracing->tallies)
        if (test(tracing, tally->who) && excess_of(tally, type) > excess_of(most, type))
            most = tally;
    return most;
}

void finding_blame(struct finding *finding, const struct contributor *culprit)
{
    finding->culprit_pid = culprit->pid;
    finding->culprit_tid = culprit->tid;
    finding->culprit_rank = culprit->is_own ? finding->rank : culprit->job_rank;
    memcpy(finding->culprit_comm, culprit->comm, sizeof(finding->culprit_comm));
}

void finding_take_source(struct finding *finding, const struct source *source)
{
    finding->cause = source->cause;
    if (source->culprit)
        finding_blame(finding, source->culprit);
}

static void name_holder(struct tracing *tracing, unsigned type, contributor_test test, double of_ns)
{
    const struct tally *holder = find_most(tracing, type, test);

    if (!holder || excess_of(holder, type) < of_ns / 20)
        return;
    tracing->source->culprit = tracing->source->cpu_holder = holder->who;
    tracing->source->held_share = MIN(1, holder->ns[type] / of_ns);
}

/* The threads that the wait is for: the waker, or all of its process if that is a worker. */
static bool works_for(const struct tracing *tracing, const struct contributor *who,
                      const struct contributor *waker, unsigned type)
{
    const struct rank_steps *rank = tracing->inquiry->rank;

    /* A thread of the trainer that only hands batches on stands for all the workers. */
    if (type == CONTRIBUTION_FED && who->is_own && who->pid != rank->trainer.pid)
        return true;
    return who == waker || (who->pid == waker->pid && waker->pid != rank->trainer.pid);
}

static void follow_wait(struct tracing *tracing, unsigned type)
{
    static const enum share stalls[] = {SHARE_MAJOR_FAULTS, SHARE_SWAP, SHARE_RECLAIM,
                                        SHARE_COMPACTION,   SHARE_IO,   SHARE_THROTTLED,
                                        SHARE_STOPPED,      SHARE_IRQ,  SHARE_FOREIGN_CPU};
    const struct inquiry *inquiry = tracing->inquiry;
    const struct tally *waker = find_most(tracing, type, is_recent), *victim = NULL;
    enum share worst = SHARE_WORK;
    double worst_ns = 0;

    if (!waker || excess_of(waker, type) < inquiry->excess_ns / 10)
        return;
    for (size_t i = 0; i < COUNT_OF(stalls); i++) {
        const struct tally *most = NULL;
        double sum_ns = 0, work_ns = 0;

        TABLE_EACH(tally, tally, &tracing->tallies)
            if (works_for(tracing, tally->who, waker->who, type)) {
                sum_ns += excess_of(tally, stalls[i]);
                work_ns += excess_of(tally, SHARE_WORK);
                most = excess_of(tally, stalls[i]) > excess_of(most, stalls[i]) ? tally : most;
            }
        /* A worker that does more also takes more faults. Its time on the CPU includes them. */
        if (most && sum_ns > MAX(worst_ns, MAX(inquiry->excess_ns / 2, work_ns / 2))) {
            worst_ns = sum_ns;
            worst = stalls[i];
            victim = most;
        }
    }
    const struct contributor *source = (victim ? victim : waker)->who;
    if (source->pid != inquiry->rank->trainer.pid && rank_steps_thread(inquiry->rank, source->pid))
        source = rank_steps_thread(inquiry->rank, source->pid);
    tracing->source->culprit = tracing->source->awaited = source;
    if (!victim)
        return;
    tracing->source->cause = share_words[worst].cause;
    tracing->source->stall = worst;
    tracing->source->stall_ns = excess_of(victim, worst);
    if (worst == SHARE_FOREIGN_CPU)
        name_holder(tracing, CONTRIBUTION_HELD_WORKER, is_stranger, worst_ns);
}

static void name_gil_holder(struct tracing *tracing)
{
    const struct tally *holder = find_most(tracing, SHARE_WORK, is_sibling);

    tracing->source->culprit = tracing->source->gil_holder = holder ? holder->who : NULL;
}

/* Of the ranges that grew by about as much as the step did, the shortest is the innermost. */
static void name_range(struct tracing *tracing)
{
    const struct tally *found = NULL;

    TABLE_EACH(tally, tally, &tracing->tallies)
        if (is_recent(tracing, tally->who) &&
            excess_of(tally, CONTRIBUTION_RANGE) >= 0.7 * tracing->inquiry->excess_ns &&
            (!found || tally->ns[CONTRIBUTION_RANGE] < found->ns[CONTRIBUTION_RANGE]))
            found = tally;
    if (found && tracing->inquiry->share != SHARE_DATA)
        tracing->source->range = found->who;
}

static const contributor_test holder_tests[SHARE_COUNT] = {
    [SHARE_FOREIGN_CPU] = is_stranger,
    [SHARE_OWN_CPU] = is_own,
    [SHARE_JOB_CPU] = is_of_other_rank,
};

bool source_find(const struct inquiry *inquiry, struct source *source)
{
    struct tracing tracing = {.inquiry = inquiry, .source = source};
    bool ok = add_rows(&tracing, inquiry->rows, inquiry->row_count, false) &&
              add_rows(&tracing, inquiry->other_rows, inquiry->other_count, true);
    enum cause cause = share_words[inquiry->share].cause;

    *source = (struct source){.cause = cause, .is_per_step = inquiry->row_count > 1};
    if (cause == CAUSE_CPU_CONTENTION)
        name_holder(&tracing, CONTRIBUTION_HELD_CPU, holder_tests[inquiry->share],
                    inquiry->excess_ns);
    else if (cause == CAUSE_GIL)
        name_gil_holder(&tracing);
    else if (inquiry->other_count || inquiry->row_count == 1)
        name_range(&tracing);
    /* The thread that waited may have been the one that hands the work to the device. */
    if (inquiry->share == SHARE_FOREIGN_CPU && !source->culprit)
        name_holder(&tracing, CONTRIBUTION_HELD_WORKER, is_stranger, inquiry->excess_ns);
    if (cause == CAUSE_DATALOADER || cause == CAUSE_BLOCKED)
        follow_wait(&tracing, cause == CAUSE_DATALOADER ? CONTRIBUTION_FED : CONTRIBUTION_WOKE);
    table_clear(&tracing.tallies);
    return ok;
}
