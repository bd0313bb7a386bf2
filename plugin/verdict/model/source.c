/* Adds up a slowdown's contributions, and follows them from the training thread to a culprit. */
#include "plugin/verdict/private.h"

/* A contributor's mean times in a step: in the slowdown, and outside it. */
struct tally {
    struct entry entry;
    const struct contributor *who;
    double ns[CONTRIBUTION_TYPE_COUNT], usual_ns[CONTRIBUTION_TYPE_COUNT];
};

struct search {
    const struct inquiry *inquiry;
    struct table tallies; /* by contributor */
    struct finding *finding;
    FILE *out;
};

static bool add_rows(struct search *search, const struct step_row *const *rows, size_t count,
                     bool is_usual)
{
    for (size_t i = 0; i < count; i++)
        EACH_CONTRIBUTION(item, search->inquiry->rank, rows[i]) {
            struct tally *tally = table_get(&search->tallies, &item->contributor, sizeof(void *),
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

typedef bool (*contributor_test)(const struct search *search, const struct contributor *who);

static bool is_recent(const struct search *search, const struct contributor *who)
{
    return !who->last_ns || who->last_ns > search->inquiry->after_ns;
}

static bool is_stranger(const struct search *search, const struct contributor *who)
{
    return !who->is_own;
}

static bool is_own(const struct search *search, const struct contributor *who)
{
    return who->is_own;
}

static bool is_sibling(const struct search *search, const struct contributor *who)
{
    return who->pid == search->inquiry->rank->trainer.pid;
}

static const struct tally *find_most(const struct search *search, unsigned type,
                                     contributor_test test)
{
    const struct tally *most = NULL;

    TABLE_EACH(tally, tally, &search->tallies)
        if (test(search, tally->who) && excess_of(tally, type) > excess_of(most, type))
            most = tally;
    return most;
}

error_text text_of_contributor(const struct rank_steps *rank, const struct contributor *who)
{
    error_text text;

    if (who->pid == rank->trainer.pid)
        error_format(&text, "its thread %s, tid %u",
                     who->python_name ? who->python_name : who->comm, who->tid);
    else
        error_format(&text, "%s%s, pid %u", who->is_own ? "its worker " : "",
                     *who->comm ? who->comm : "a process", who->pid);
    return text;
}

void finding_blame(struct finding *finding, const struct contributor *culprit)
{
    finding->culprit_pid = culprit->pid;
    finding->culprit_tid = culprit->tid;
    memcpy(finding->culprit_comm, culprit->comm, sizeof(finding->culprit_comm));
}

/* The innermost frame, and the innermost of the program's own if that is another. */
void source_print_stack(const struct contributor *thread, FILE *out)
{
    const char *stack = thread ? thread->python_stack : NULL, *own = NULL, *last = NULL;
    int own_length = 0;

    for (const char *at = stack; at; at = strchr(at, ';') ? strchr(at, ';') + 1 : NULL) {
        size_t length = strcspn(at, ";");

        last = at;
        if (!memmem(at, length, "/lib/python", strlen("/lib/python")) &&
            !memmem(at, length, "(<frozen", strlen("(<frozen"))) {
            own = at;
            own_length = (int)length;
        }
    }
    if (last)
        fprintf(out, ", at %s", last);
    if (own && own != last)
        fprintf(out, " under %.*s", own_length, own);
}

static void name_holder(struct search *search, unsigned type, contributor_test test, double of_ns)
{
    const struct tally *holder = find_most(search, type, test);
    const struct rank_steps *rank = search->inquiry->rank;

    if (!holder || excess_of(holder, type) < of_ns / 20)
        return;
    finding_blame(search->finding, holder->who);
    search->finding->culprit_cpu = holder->who->is_own ? -1 : (int)holder->who->cpu;
    fprintf(search->out, "; %.0f%% of it behind %s, on CPU %u",
            MIN(100, 100 * holder->ns[type] / of_ns),
            holder->who->pid == rank->trainer.pid ? "its other threads"
                                                  : text_of_contributor(rank, holder->who).text,
            holder->who->cpu);
}

/* The threads that the wait is for: the waker, or all of its process if that is a worker. */
static bool works_for(const struct search *search, const struct contributor *who,
                      const struct contributor *waker, unsigned type)
{
    const struct rank_steps *rank = search->inquiry->rank;

    /* A thread of the trainer that only hands batches on stands for all the workers. */
    if (type == CONTRIBUTION_FED && who->is_own && who->pid != rank->trainer.pid)
        return true;
    return who == waker || (who->pid == waker->pid && waker->pid != rank->trainer.pid);
}

static void follow_wait(struct search *search, unsigned type)
{
    static const enum share stalls[] = {SHARE_MAJOR_FAULTS, SHARE_SWAP, SHARE_RECLAIM,
                                        SHARE_COMPACTION,   SHARE_IO,   SHARE_THROTTLED,
                                        SHARE_STOPPED,      SHARE_IRQ,  SHARE_FOREIGN_CPU};
    const struct inquiry *inquiry = search->inquiry;
    const struct tally *waker = find_most(search, type, is_recent), *victim = NULL;
    enum share worst = SHARE_WORK;
    double worst_ns = 0;

    if (!waker || excess_of(waker, type) < inquiry->excess_ns / 10)
        return;
    for (size_t i = 0; i < COUNT_OF(stalls); i++) {
        const struct tally *most = NULL;
        double sum_ns = 0, work_ns = 0;

        TABLE_EACH(tally, tally, &search->tallies)
            if (works_for(search, tally->who, waker->who, type)) {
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
    finding_blame(search->finding, source);
    fprintf(search->out, "; it waited for %s", text_of_contributor(inquiry->rank, source).text);
    source_print_stack(source, search->out);
    if (!victim)
        return;
    search->finding->cause = share_words[worst].cause;
    fprintf(search->out, ", which %s %s more%s %s", share_words[worst].verb,
            TIME(excess_of(victim, worst)), inquiry->row_count > 1 ? " a step" : "",
            share_words[worst].rest);
    if (worst == SHARE_FOREIGN_CPU)
        name_holder(search, CONTRIBUTION_HELD_WORKER, is_stranger, worst_ns);
}

static void name_gil_holder(struct search *search)
{
    const struct tally *holder = find_most(search, SHARE_WORK, is_sibling);

    if (!holder)
        return;
    finding_blame(search->finding, holder->who);
    fprintf(search->out, "; held by %s",
            text_of_contributor(search->inquiry->rank, holder->who).text);
    source_print_stack(holder->who, search->out);
}

/* Of the ranges that grew by about as much as the step did, the shortest is the innermost. */
static void name_range(struct search *search)
{
    const struct tally *found = NULL;

    TABLE_EACH(tally, tally, &search->tallies)
        if (is_recent(search, tally->who) &&
            excess_of(tally, CONTRIBUTION_RANGE) >= 0.7 * search->inquiry->excess_ns &&
            (!found || tally->ns[CONTRIBUTION_RANGE] < found->ns[CONTRIBUTION_RANGE]))
            found = tally;
    if (found && search->inquiry->share != SHARE_DATA)
        fprintf(search->out, "; in \"%s\"", found->who->name);
}

bool source_find(const struct inquiry *inquiry, struct finding *finding, FILE *out)
{
    struct search search = {.inquiry = inquiry, .finding = finding, .out = out};
    bool ok = add_rows(&search, inquiry->rows, inquiry->row_count, false) &&
              add_rows(&search, inquiry->other_rows, inquiry->other_count, true);
    enum cause cause = share_words[inquiry->share].cause;

    if (cause == CAUSE_CPU_CONTENTION)
        name_holder(&search, CONTRIBUTION_HELD_CPU,
                    inquiry->share == SHARE_OWN_CPU ? is_own : is_stranger, inquiry->excess_ns);
    else if (cause == CAUSE_GIL)
        name_gil_holder(&search);
    else if (inquiry->other_count || inquiry->row_count == 1)
        name_range(&search);
    if (cause == CAUSE_DATALOADER || cause == CAUSE_BLOCKED)
        follow_wait(&search, cause == CAUSE_DATALOADER ? CONTRIBUTION_FED : CONTRIBUTION_WOKE);
    table_clear(&search.tallies);
    return ok;
}
