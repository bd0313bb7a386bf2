/* Adds up a slowdown's leads, and follows them from the training thread to a culprit. */
#include "plugin/verdict/private.h"

/* An actor's mean times in a step: in the slowdown, and outside it. */
struct tally {
    struct entry entry;
    const struct actor *actor;
    double ns[LEAD_TYPE_COUNT], usual_ns[LEAD_TYPE_COUNT];
};

struct search {
    const struct inquiry *inquiry;
    struct table tallies; /* by actor */
    struct finding *finding;
    FILE *evidence;
};

static bool add_rows(struct search *search, const struct step_row *const *rows, size_t count,
                     bool is_usual)
{
    for (size_t i = 0; i < count; i++)
        EACH_LEAD(lead, search->inquiry->account, rows[i]) {
            struct tally *tally =
                table_get(&search->tallies, &lead->actor, sizeof(void *), sizeof(*tally), SIZE_MAX);

            if (!tally)
                return false;
            tally->actor = lead->actor;
            (is_usual ? tally->usual_ns : tally->ns)[lead->type] += lead->ns / (double)count;
        }
    return true;
}

static double excess_of(const struct tally *tally, unsigned type)
{
    return tally ? tally->ns[type] - tally->usual_ns[type] : 0;
}

typedef bool (*actor_test)(const struct search *search, const struct actor *actor);

static bool is_anyone(const struct search *search, const struct actor *actor)
{
    return true;
}

static bool is_stranger(const struct search *search, const struct actor *actor)
{
    return !actor->is_own;
}

static bool is_own(const struct search *search, const struct actor *actor)
{
    return actor->is_own;
}

static bool is_sibling(const struct search *search, const struct actor *actor)
{
    return actor->pid == search->inquiry->account->trainer.pid;
}

static const struct tally *find_most(const struct search *search, unsigned type, actor_test test)
{
    const struct tally *most = NULL;

    TABLE_EACH(tally, tally, &search->tallies)
        if (test(search, tally->actor) && excess_of(tally, type) > excess_of(most, type))
            most = tally;
    return most;
}

error_text text_of_actor(const struct account *account, const struct actor *actor)
{
    error_text text;

    if (actor->pid == account->trainer.pid)
        error_format(&text, "its thread %s, tid %u",
                     actor->python_name ? actor->python_name : actor->comm, actor->tid);
    else
        error_format(&text, "%s%s, pid %u", actor->is_own ? "its worker " : "",
                     *actor->comm ? actor->comm : "a process", actor->pid);
    return text;
}

void finding_blame(struct finding *finding, const struct actor *culprit)
{
    finding->culprit_pid = culprit->pid;
    finding->culprit_tid = culprit->tid;
    memcpy(finding->culprit_comm, culprit->comm, sizeof(finding->culprit_comm));
}

/* The innermost frame, and the innermost of the program's own if that is another. */
void source_print_stack(const struct actor *thread, FILE *evidence)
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
        fprintf(evidence, ", at %s", last);
    if (own && own != last)
        fprintf(evidence, " under %.*s", own_length, own);
}

static void name_holder(struct search *search, unsigned type, actor_test test, double of_ns)
{
    const struct tally *holder = find_most(search, type, test);
    const struct account *account = search->inquiry->account;

    if (!holder || excess_of(holder, type) < of_ns / 20)
        return;
    finding_blame(search->finding, holder->actor);
    search->finding->culprit_cpu = holder->actor->is_own ? -1 : (int)holder->actor->cpu;
    fprintf(search->evidence, "; %.0f%% of it behind %s, on CPU %u",
            MIN(100, 100 * holder->ns[type] / of_ns),
            holder->actor->pid == account->trainer.pid ? "its other threads"
                                                       : text_of_actor(account, holder->actor).text,
            holder->actor->cpu);
}

/* The threads that the wait is for: the waker, or all of its process if that is a worker. */
static bool works_for(const struct search *search, const struct actor *actor,
                      const struct actor *waker, unsigned type)
{
    const struct account *account = search->inquiry->account;

    /* A thread of the trainer that only hands batches on stands for all the workers. */
    if (type == LEAD_FED && actor->is_own && actor->pid != account->trainer.pid)
        return true;
    return actor == waker || (actor->pid == waker->pid && waker->pid != account->trainer.pid);
}

static void follow_wait(struct search *search, unsigned type)
{
    static const enum share stalls[] = {SHARE_MAJOR_FAULTS, SHARE_SWAP, SHARE_RECLAIM,
                                        SHARE_COMPACTION,   SHARE_IO,   SHARE_THROTTLED,
                                        SHARE_STOPPED,      SHARE_IRQ,  SHARE_FOREIGN_CPU};
    const struct inquiry *inquiry = search->inquiry;
    const struct tally *waker = find_most(search, type, is_anyone), *victim = NULL;
    const struct actor *source;
    enum share worst = SHARE_WORK;
    double worst_ns = 0;

    if (!waker || excess_of(waker, type) < inquiry->excess_ns / 10)
        return;
    for (size_t i = 0; i < COUNT_OF(stalls); i++) {
        const struct tally *most = NULL;
        double sum_ns = 0, work_ns = 0;

        TABLE_EACH(tally, tally, &search->tallies)
            if (works_for(search, tally->actor, waker->actor, type)) {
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
    source = (victim ? victim : waker)->actor;
    if (source->pid != inquiry->account->trainer.pid &&
        account_thread(inquiry->account, source->pid))
        source = account_thread(inquiry->account, source->pid);
    finding_blame(search->finding, source);
    fprintf(search->evidence, "; it waited for %s", text_of_actor(inquiry->account, source).text);
    source_print_stack(source, search->evidence);
    if (!victim)
        return;
    search->finding->cause = share_words[worst].cause;
    fprintf(search->evidence, ", which %s %s more%s %s", share_words[worst].verb,
            TIME(excess_of(victim, worst)), inquiry->row_count > 1 ? " a step" : "",
            share_words[worst].rest);
    if (worst == SHARE_FOREIGN_CPU)
        name_holder(search, LEAD_HELD_WORKER, is_stranger, worst_ns);
}

static void name_gil_holder(struct search *search)
{
    const struct tally *holder = find_most(search, SHARE_WORK, is_sibling);

    if (!holder)
        return;
    finding_blame(search->finding, holder->actor);
    fprintf(search->evidence, "; held by %s",
            text_of_actor(search->inquiry->account, holder->actor).text);
    source_print_stack(holder->actor, search->evidence);
}

/* Of the ranges that grew by about as much as the step did, the shortest is the innermost. */
static void name_range(struct search *search)
{
    const struct tally *found = NULL;

    TABLE_EACH(tally, tally, &search->tallies)
        if (excess_of(tally, LEAD_RANGE) >= 0.7 * search->inquiry->excess_ns &&
            (!found || tally->ns[LEAD_RANGE] < found->ns[LEAD_RANGE]))
            found = tally;
    if (found && search->inquiry->share != SHARE_DATA)
        fprintf(search->evidence, "; in \"%s\"", found->actor->name);
}

bool source_find(const struct inquiry *inquiry, struct finding *finding, FILE *evidence)
{
    struct search search = {.inquiry = inquiry, .finding = finding, .evidence = evidence};
    bool fits = add_rows(&search, inquiry->rows, inquiry->row_count, false) &&
                add_rows(&search, inquiry->other_rows, inquiry->other_count, true);
    enum cause cause = share_words[inquiry->share].cause;

    if (cause == CAUSE_CPU_CONTENTION)
        name_holder(&search, LEAD_HELD_CPU, inquiry->share == SHARE_OWN_CPU ? is_own : is_stranger,
                    inquiry->excess_ns);
    else if (cause == CAUSE_GIL)
        name_gil_holder(&search);
    else if (inquiry->other_count || inquiry->row_count == 1)
        name_range(&search);
    if (cause == CAUSE_DATALOADER || cause == CAUSE_BLOCKED)
        follow_wait(&search, cause == CAUSE_DATALOADER ? LEAD_FED : LEAD_WOKE);
    table_clear(&search.tallies);
    return fits;
}
